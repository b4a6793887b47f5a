//! The host's sysctls for sockets. The TTL is among the configurations.

use std::io::Write;
use std::time::Duration;

use usnet_tests::rig::{SERVER, number_after, wait_for};

use super::site::{default_testbed, on_both_stacks, sh};
use crate::support::{Attempt, Observed, at, check};

pub(super) fn keep_alive_has_the_hosts_times() {
    on_both_stacks(default_testbed, |site| {
        for setting in ["time", "intvl", "probes"] {
            (site.bed.server).sysctl(&format!("ipv4/tcp_keepalive_{setting}"), "1");
        }
        site.take_over("");
        let _far = site.answer_far();
        let mut idle = site.start(&format!("idle {}:80", site.far_addresses[0]));
        idle.wait_for_text("connected");
        site.far.run("ip link set beyond down");
        site.bed.client.run("ip route add blackhole 203.0.113.2");
        assert!(idle.success().contains("TimedOut"));
    });
}

pub(super) fn somaxconn_and_tcp_rmem_limit_what_a_listener_takes() {
    on_both_stacks(default_testbed, |site| {
        site.bed.server.sysctl("core/somaxconn", "2");
        site.bed.server.sysctl("ipv4/tcp_rmem", "4096 8192 16384");
        site.take_over("");
        let (client, server) = (&site.bed.client, at(SERVER[0], 80));
        let mut service = site.start(&format!("serve-later {server} /nonexistent"));
        service.wait_for_text("listening");
        let streams = [(); 3].map(|()| client.connect(server).unwrap());
        // Once its data is acknowledged, the last connection is in the accept queue.
        (&streams[2]).write_all(&[0; 40_000]).unwrap();
        let acknowledged = wait_for("the window to close", || {
            let report = client.run("ss -tinoH state established");
            report.contains("persist").then(|| {
                let counts = report.split("bytes_acked").skip(1);
                let counts = counts.map(|rest| number_after::<usize>(":", rest));
                counts.max().unwrap()
            })
        });
        assert!((2000..=16_385).contains(&acknowledged), "{acknowledged}");
        let fourth = Attempt::tcp(client, "0.0.0.0:0".parse().unwrap(), server);
        assert_eq!(
            fourth.outcome(Duration::from_millis(300)),
            Observed::Silence
        );
    });
}

/// Strict mode wants the route back to be by the same interface, and loose mode wants there to be one.
pub(super) fn rp_filter_drops_what_it_would_for_the_kernel() {
    for (mode, route) in [
        ("1", "replace default via 192.0.2.2"),
        ("2", "delete default"),
    ] {
        on_both_stacks(default_testbed, |site| {
            let (server, router) = (&site.bed.server, &site.bed.client);
            server.add_veth(router, "side", 1);
            router.run("ip address add 192.0.2.2/24 dev side");
            sh(
                server,
                &format!("ip address add 192.0.2.1/24 dev side; ip route {route}"),
            );
            server.sysctl("ipv4/conf/wire/rp_filter", mode);
            site.take_over("");
            let (_service, to) = (site.answer(at(SERVER[0], 80)), at(SERVER[0], 80));
            let from = |host| Attempt::udp(host, "0.0.0.0:0".parse().unwrap(), to);
            check([
                (from(&site.far), Observed::Silence),
                (from(&site.bed.client), Observed::Service),
            ]);
            assert!(site.bed.server.counter("TcpExtIPReversePathFilter") > 0);
        });
    }
}
