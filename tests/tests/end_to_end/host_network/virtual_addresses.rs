//! Addresses that several hosts have, or that move between hosts.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::time::Duration;

use usnet_tests::rig::{CLIENT, Host, SECOND, SERVER, Setup, Testbed, wait_until};

use super::site::{Site, default_testbed, on_both_stacks, sh};
use crate::support::{at, echo};

const OTHER_HOST: &str = "02:00:00:00:00:99";

/// Makes the router believe that another host has `address`, until it hears otherwise.
fn give_away(site: &Site, address: IpAddr) {
    let line = format!("ip neighbour replace {address} lladdr {OTHER_HOST} dev wire nud stale");
    site.bed.client.run(&line);
}

#[track_caller]
fn assert_not_taken(site: &Site, address: IpAddr) {
    let entry = site.bed.client.run(&format!("ip neighbour show {address}"));
    assert!(entry.contains(OTHER_HOST), "{entry}");
}

/// A direct-routing balancer forwards frames for its address to a server that has it on `lo`.
pub(super) fn a_balancers_address_stays_with_the_balancer(setup: Setup) {
    on_both_stacks(
        || Testbed::new(setup),
        |site| {
            let (server, router) = (&site.bed.server, &site.bed.client);
            sh(
                server,
                "sysctl -qw net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2",
            );
            let link = server.run("ip -brief link show wire");
            let mac = link.split_whitespace().nth(2).unwrap();
            for (shared, own) in SECOND.into_iter().zip(SERVER) {
                server.run(&format!("ip address add {shared} dev lo"));
                // The router sends no request of its own, so the server has to resolve it.
                router.run(&format!("ip neighbour replace {own} lladdr {mac} dev wire"));
                router.run(&format!("ip route add {shared} via {own}"));
                give_away(site, shared);
            }
            site.take_over("");
            let _service = site.answer("[::]:80".parse().unwrap());
            for shared in SECOND {
                echo(&site.far, at(shared, 80), 1000);
                assert_not_taken(site, shared);
            }
        },
    );
}

/// Docker's macvlan networks: the host reaches its containers through a macvlan of its own.
pub(super) fn a_container_on_a_sibling_ipvlan_is_served_and_called() {
    on_both_stacks(default_testbed, |site| {
        let (container, server) = (Host::default(), &site.bed.server);
        let add = |name| format!("ip link add {name} link wire type ipvlan mode l2");
        server.run(&add("shim"));
        server.run(&add("inside"));
        server.run(&format!("ip link set inside netns {}", container.path()));
        sh(
            server,
            "ip address add 192.0.2.1/24 dev shim; ip link set shim up",
        );
        sh(
            &container,
            "ip address add 192.0.2.2/24 dev inside; ip link set inside up",
        );
        site.take_over("");
        let _service = site.answer("[::]:80".parse().unwrap());
        echo(&container, "192.0.2.1:80".parse().unwrap(), 1000);
        let mut far = container.spawn(&mut site.bed.command("service_kernel", "answer [::]:80"));
        far.wait_for_text("listening");
        let local = site.start("call 192.0.2.2:80 0.0.0.0:0").success();
        assert_eq!(local.trim(), "192.0.2.1");
    });
}

/// As with keepalived, the service binds the address before the host has it.
pub(super) fn a_host_falls_silent_when_its_floating_address_leaves() {
    on_both_stacks(default_testbed, |site| {
        let floating = SECOND[0];
        site.bed.server.sysctl("ipv4/ip_nonlocal_bind", "1");
        site.take_over("");
        let (server, router) = (&site.bed.server, &site.bed.client);
        let _service = site.answer(at(floating, 80));
        server.run(&format!("ip address add {floating}/24 dev wire"));
        site.assert_answers(at(floating, 80));

        let mut download = site.far.connect(at(floating, 80)).unwrap();
        download.write_all(b"O").unwrap();
        download.read_exact(&mut vec![0; 100_000]).unwrap();
        server.run(&format!("ip address delete {floating}/24 dev wire"));
        let chain = "add chain netdev t c { type filter hook ingress device wire priority 0; }";
        router.run(&format!(
            "nft add table netdev t; {chain}; add counter netdev t sent; \
             add rule netdev t c ip saddr {floating} counter name sent; \
             add rule netdev t c arp saddr ip {floating} counter name sent"
        ));
        let sent = || router.nft_counter("netdev t sent");
        download
            .set_read_timeout(Some(Duration::from_millis(500)))
            .unwrap();
        wait_until("the download to stall", || {
            download.read(&mut [0; 1 << 16]).is_err()
        });

        // The service retransmits, and its next hop has to be resolved again.
        let before = sent();
        give_away(site, floating);
        server.run(&format!("ip neighbour flush {}", CLIENT[0]));
        std::thread::sleep(Duration::from_secs(2));
        assert_eq!(sent(), before);
        assert_not_taken(site, floating);
    });
}
