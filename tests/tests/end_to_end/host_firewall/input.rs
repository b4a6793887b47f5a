//! Netfilter's rules for incoming packets.

use std::net::Ipv4Addr;

use nix::sys::signal::Signal;
use usnet_tests::rig::{CLIENT, IS_PROBE, SECOND, SERVER, Setup, Testbed, wait_until};
use usnet_tests::syn_flood::SynFlood;

use super::{nft, on_both_stacks};
use crate::support::Observed::{Refusal, Service, Silence, Unreachable};
use crate::support::{
    Attempt, assert_has, assert_reset, at, build_stack, check, echo, finish_echo, open_echo, ping,
};

const RULES: &str = "
    flush ruleset
    table inet host {
        set banned { type ipv4_addr; elements = { 198.51.100.7 } }
        chain early {
            type filter hook prerouting priority -150
            th sport { 20004, 20104 } drop
        }
        chain ports {
            type nat hook prerouting priority -100
            meta l4proto { tcp, udp } th dport 80 redirect to :8080
        }
        chain input {
            type filter hook input priority 0; policy drop
            ct state established,related accept
            ct state invalid drop
            meta l4proto ipv6-icmp accept
            ip saddr @banned drop
            ip6 saddr 2001:db8::7 drop
            th sport { 20001, 20101 } drop
            tcp sport { 20002, 20102 } reject with tcp reset
            udp sport { 20002, 20102 } reject
            th sport { 20003, 20103 } reject with icmpx admin-prohibited
            tcp sport { 20010-20019, 20110-20119 } meta nfproto ipv4 limit rate 1/hour burst 2 packets accept
            tcp sport { 20010-20019, 20110-20119 } meta nfproto ipv6 limit rate 1/hour burst 2 packets accept
            th sport { 20010-20019, 20110-20119 } drop
            iifname != lo th dport { 8080, 9000 } accept
        }
    }";

const REDIRECT: &str = "
    table inet host {
        chain ports {
            type nat hook prerouting priority -100
            tcp dport 80 redirect to :8080
        }
        chain input {
            type filter hook input priority 0; policy drop
            ct state established,related accept
            meta l4proto ipv6-icmp accept
            tcp dport 8080 tcp flags syn accept
        }
    }";

pub(crate) fn nftables_decides_as_for_the_kernels_sockets(setup: Setup) {
    let bed = Testbed::new(setup);
    for (second, bits) in SECOND.into_iter().zip(["24", "64 nodad"]) {
        bed.client
            .run(&format!("ip address add {second}/{bits} dev wire"));
    }
    bed.server.sysctl("ipv4/icmp_ratelimit", "0");
    bed.server.sysctl("ipv6/icmp/ratelimit", "0");
    let table = [
        (CLIENT, 20_001, 8080, Silence),
        (CLIENT, 20_004, 8080, Silence),
        (SECOND, 20_000, 8080, Silence),
        (CLIENT, 20_005, 9001, Silence),
        (CLIENT, 20_000, 8080, Service),
        (CLIENT, 20_002, 8080, Refusal),
        (CLIENT, 20_003, 8080, Unreachable),
        (CLIENT, 20_006, 80, Service),
        (CLIENT, 20_001, 80, Silence),
        (CLIENT, 20_007, 9000, Refusal),
    ];
    let test = |offset: u16| {
        for version in 0..2 {
            let ends = |from: [_; 2], port: u16, to| {
                (at(from[version], port + offset), at(SERVER[version], to))
            };
            for begin in [Attempt::tcp, Attempt::udp] {
                check(table.map(|(from, port, to, expected)| {
                    let (from, to) = ends(from, port, to);
                    (begin(&bed.client, from, to), expected)
                }));
            }
            for (port, expected) in (20_010..).zip([Service, Service, Silence]) {
                let (from, to) = ends(CLIENT, port, 8080);
                check([(Attempt::tcp(&bed.client, from, to), expected)]);
            }
        }
    };
    on_both_stacks(&bed, || nft(&bed.server, RULES), test);
}

pub(crate) fn a_redirected_connection_carries_bulk_and_outlives_the_daemon(setup: Setup) {
    let bed = Testbed::new(setup);
    nft(&bed.server, REDIRECT);
    let arrivals = bed.server.count_arrivals(CLIENT);
    let (mut daemon, mut service) = (bed.daemon(), bed.service("serve [::]:8080"));
    let streams = Vec::from_iter((0..8).map(|it| open_echo(&bed.client, at(SERVER[it % 2], 80))));
    streams.iter().for_each(ping);
    assert_eq!(arrivals(), 0);

    daemon.stop(Signal::SIGKILL);
    let _daemon = bed.daemon();
    streams[2..]
        .iter()
        .for_each(|stream| finish_echo(stream, 1_000_000));
    streams[..2].iter().for_each(ping);
    service.stop(Signal::SIGKILL);
    for stream in &streams[..2] {
        wait_until("the reset", || stream.peer_addr().is_err());
        assert_reset(stream);
    }
}

pub(crate) fn no_kernel_socket_gets_a_probe_on_a_host_with_nat() {
    let bed = Testbed::new(Setup::PACKET);
    let rules = "table inet host {
        chain ports { type nat hook prerouting priority -100; tcp dport 80 redirect to :8080; }
    }";
    nft(&bed.server, rules);
    let _listener = bed.kernel_service(&bed.server, "[::]:22");
    let socket = bed.server.udp("[::]:53".parse().unwrap());
    let _daemon = bed.daemon();
    // A closed port is refused only once its probe has passed the rules.
    for (client, server) in CLIENT.into_iter().zip(SERVER) {
        let from = at(client, 0);
        check([
            (Attempt::udp(&bed.client, from, at(server, 53)), Refusal),
            (Attempt::tcp(&bed.client, from, at(server, 22)), Refusal),
        ]);
    }
    socket.set_nonblocking(true).unwrap();
    assert!(socket.recv(&mut [0]).is_err());
    assert_eq!(bed.server.counter("TcpOutSegs"), 0);
}

pub(crate) fn a_redirect_opens_no_further_port_to_the_kernel() {
    let bed = Testbed::new(Setup::PACKET);
    nft(&bed.server, REDIRECT);
    let _server = bed.kernel_service(&bed.server, "[::]:8080");
    let _daemon = bed.daemon_with("--allow-kernel tcp:8080");
    let attempt = |port| Attempt::tcp(&bed.client, at(CLIENT[0], 0), at(SERVER[0], port));
    check([(attempt(80), Refusal), (attempt(8080), Service)]);
    bed.ctl("allow tcp:80");
    check([(attempt(80), Service)]);
}

pub(crate) fn a_flood_of_syns_leaves_conntrack_nearly_empty(setup: Setup) {
    let bed = Testbed::new(setup);
    nft(&bed.server, REDIRECT);
    let mut flood = SynFlood::new(&bed, at(SERVER[0], 8080));
    let (_daemon, _service) = (bed.daemon(), bed.service("serve [::]:8080"));
    let (open, mut most) = (open_echo(&bed.client, at(SERVER[1], 8080)), 0);
    for round in 1..=120 {
        flood.send(100);
        ping(&open);
        wait_until("an answer to each", || flood.replies() >= round * 100);
        most = most.max(bed.server.conntrack_entries());
    }
    // Each worker keeps 1,024 half-open entries, and the supervisor deletes older ones shortly
    // after.
    assert!(
        (100..1024 * setup.threads.0 as u32 + 2000).contains(&most),
        "{most}"
    );
    echo(&bed.client, at(SERVER[0], 8080), 1000);
    drop(open);
    wait_until("an empty table", || bed.server.conntrack_entries() == 0);
}

pub(crate) fn a_limit_on_connections_counts_those_of_services() {
    let bed = Testbed::new(Setup::PACKET);
    let rules = "
        flush ruleset
        table inet host {
            chain input {
                type filter hook input priority 0
                tcp dport 8080 ct state new ct count over 2 reject with tcp reset
            }
        }";
    let (from, to) = (at(CLIENT[0], 0), at(SERVER[0], 8080));
    on_both_stacks(
        &bed,
        || nft(&bed.server, rules),
        |_| {
            let open = [(); 2].map(|()| open_echo(&bed.client, to));
            open.iter().for_each(ping);
            check([(Attempt::tcp(&bed.client, from, to), Refusal)]);
            open.iter().for_each(|stream| finish_echo(stream, 10));
            wait_until("room", || bed.client.connect(to).is_ok());
            wait_until("the ends", || !bed.client.run("ss -tn").contains("8080"));
        },
    );
}

pub(crate) fn rules_apply_to_multicast_broadcast_and_pings() {
    let bed = Testbed::new(Setup::PACKET);
    nft(
        &bed.server,
        "table inet host { chain input { type filter hook input priority 0
        udp sport 1 drop
        ip protocol icmp drop
    }; }",
    );
    bed.client.run("ip route add 224.0.0.0/4 dev wire");
    let (_daemon, group) = (bed.daemon(), Ipv4Addr::new(233, 252, 0, 1));
    let ours = bed.server.inside(|| {
        let ours = build_stack(&bed, "usnetd")
            .bind_udp("0.0.0.0:5000")
            .unwrap();
        ours.join_multicast_v4(&group, &[198, 51, 100, 1].into())
            .map(|()| ours)
    });
    let ours = ours.unwrap();
    ours.set_read_timeout(Some(usnet_tests::rig::TIMEOUT))
        .unwrap();
    let senders = [1, 2].map(|port| bed.client.udp(at(CLIENT[0], port)));
    for to in [group, Ipv4Addr::BROADCAST, [198, 51, 100, 255].into()] {
        for theirs in &senders {
            theirs.set_broadcast(true).unwrap();
            theirs.send_to(b"?", (to, 5000)).unwrap();
        }
        assert_eq!(ours.recv_from(&mut [0]).unwrap().1.port(), 2, "{to}");
    }
    let is_answered = |server| {
        bed.client
            .start(&format!("ping -c1 -W1 {server}"))
            .wait()
            .success()
    };
    wait_until("a reply", || is_answered(SERVER[1]));
    assert!(!is_answered(SERVER[0]));
}

pub(crate) fn explain_counters_and_captures_name_the_host_firewall() {
    let bed = Testbed::new(Setup::PACKET);
    nft(&bed.server, RULES);
    bed.server.run(&format!("nft add counter inet host probes; insert rule inet host early {IS_PROBE} counter name probes"));
    let file = bed.directory.path().join("all.pcapng");
    let mut daemon = bed.daemon_with(&format!("--pcap {}", file.display()));
    let _service = bed.service("serve [::]:8080");
    for (ends, expected) in [
        (
            "20001 198.51.100.1:8080",
            ["drop", "host_firewall", "the host firewall drops it"],
        ),
        (
            "20002 198.51.100.1:8080",
            ["refuse", "host_firewall", "the host firewall rejects it"],
        ),
        (
            "20000 198.51.100.1:80",
            ["forward", "endpoint 0", "redirects it to port 8080"],
        ),
        (
            "20000 198.51.100.1:8080",
            ["forward", "endpoint 0", "has claimed"],
        ),
    ] {
        assert_has(
            &bed.ctl(&format!("explain tcp 198.51.100.2:{ends}")),
            &expected,
        );
    }
    // Only root's `explain` sends a probe, because a probe counts against the peer's rate limits.
    let probes = || bed.server.nft_counter("inet host probes");
    assert_eq!((bed.applies_host_firewall(), probes()), (true, 4));

    let attempt = |port| Attempt::tcp(&bed.client, at(CLIENT[0], port), at(SERVER[0], 8080));
    check([(attempt(20_001), Silence), (attempt(20_002), Refusal)]);
    wait_until("the count", || bed.status().dropped["host_firewall"] == 2);
    daemon.stop(Signal::SIGTERM);
    let capture = String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned();
    assert_has(&capture, &["drop: host_firewall", "refuse: host_firewall"]);
}
