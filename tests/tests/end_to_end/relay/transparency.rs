//! Programs and peers notice nothing of the relay.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use usnet_tests::pattern::{BLOCK, check_blocks, pattern};
use usnet_tests::rig::{CLIENT, Host, SERVER, Setup, Testbed, UNASSIGNED, memory_of, wait_until};

use super::site::{Site, TcpInput, pair};
use crate::support::Observed::{Refusal, Service, Silence};
use crate::support::{
    Attempt, add_host_behind_router, at, check, echo, finish_echo, open_echo, ping,
};

const EVERYTHING: &str = "--relay tcp --relay-outgoing";

fn read_all(mut stream: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

/// A connection in each direction and IP version. The server's end comes first.
fn all_pairs(site: &Site) -> impl Iterator<Item = [TcpStream; 2]> {
    (0..2).flat_map(|version| {
        let [peer, ours] = pair(&site.client, &site.server, SERVER[version], 0);
        [
            [ours, peer],
            pair(&site.server, &site.client, CLIENT[version], 0),
        ]
    })
}

pub(super) fn streams_cross_both_ways_and_the_kernel_sees_only_the_relays_segments(setup: Setup) {
    let site = Site(Testbed::new(setup));
    let _daemon = site.daemon_with(EVERYTHING);
    let _services = [&site.server, &site.client].map(|host| site.kernel_service(host, "[::]:80"));
    let input = TcpInput::of(&site.server);
    for version in 0..2 {
        for (from, to) in [
            (&site.client, SERVER[version]),
            (&site.server, CLIENT[version]),
        ] {
            let stream = open_echo(from, at(to, 80));
            ping(&stream);
            assert!(!site.server.run("ss -Hnti").contains("sack"));
            finish_echo(&stream, 3_000_000);
        }
    }
    for [ours, peer] in all_pairs(&site) {
        assert_eq!(ours.peer_addr().unwrap(), peer.local_addr().unwrap());
        assert_eq!(ours.local_addr().unwrap(), peer.peer_addr().unwrap());
    }
    input.check();
    wait_until("the connections' end", || site.relayed() == 0);
}

pub(super) fn the_hosts_rules_refuse_filter_and_see_the_peer() {
    let site = Site::default();
    let _services =
        [80, 81, 82].map(|port| site.kernel_service(&site.server, &format!("[::]:{port}")));
    let rule = "add rule inet host in iifname wire tcp";
    site.server.run(&format!(
        "nft add table inet host; add chain inet host in {{ type filter hook input priority 0; }}; \
         {rule} dport 81 drop; {rule} dport 82 reject; {rule} sport 7 reject with tcp reset"
    ));
    let _daemon = site.daemon_with("--relay tcp");
    for (client, server) in CLIENT.into_iter().zip(SERVER) {
        let cases = [
            (0, 80, Service),
            (0, 81, Silence),
            (0, 82, Refusal),
            (0, 83, Refusal),
            (7, 80, Refusal),
        ];
        check(cases.map(|(from, to, expected)| {
            (
                Attempt::tcp(&site.client, at(client, from), at(server, to)),
                expected,
            )
        }));
    }
}

pub(super) fn half_closes_and_resets_cross() {
    let site = Site::default();
    let _daemon = site.daemon_with(EVERYTHING);
    for first in 0..2 {
        for ends in all_pairs(&site) {
            let (mut speaker, mut listener) = (&ends[first], &ends[1 - first]);
            speaker.write_all(b"first").unwrap();
            speaker.shutdown(Shutdown::Write).unwrap();
            assert_eq!(read_all(listener), b"first");
            listener.write_all(b"second").unwrap();
            listener.shutdown(Shutdown::Write).unwrap();
            assert_eq!(read_all(speaker), b"second");
        }
        for mut ends in all_pairs(&site) {
            ends.swap(0, first);
            let [aborting, mut other] = ends;
            SockRef::from(&aborting)
                .set_linger(Some(Duration::ZERO))
                .unwrap();
            drop(aborting);
            assert_eq!(
                other.read(&mut [0]).unwrap_err().kind(),
                ErrorKind::ConnectionReset
            );
        }
    }
    wait_until("the connections' end", || site.relayed() == 0);
}

/// Writes blocks until nothing more has fitted for a while, and returns their length.
fn fill(mut stream: &TcpStream) -> usize {
    stream
        .set_write_timeout(Some(Duration::from_millis(300)))
        .unwrap();
    let mut total = 0;
    while let Ok(len) = stream.write(&BLOCK[total % BLOCK.len()..]) {
        total += len;
        assert!(total < 200 << 20, "nothing holds the writer back");
    }
    total
}

pub(super) fn what_a_program_wrote_before_it_closed_is_delivered() {
    let site = Site::default();
    // The kernel forgets its closed socket while the relay still has data for the peer.
    site.server.sysctl("ipv4/tcp_fin_timeout", "1");
    let _daemon = site.daemon_with(EVERYTHING);
    let [peer, mut ours] = pair(&site.client, &site.server, SERVER[0], 0);
    ours.write_all(&pattern(250_000)).unwrap();
    drop(ours);
    wait_until("the socket's end", || {
        site.server.run("ss -Hnta dst 198.51.100.2").is_empty()
    });
    assert!(read_all(&peer) == pattern(250_000));

    let [peer, ours] = pair(&site.client, &site.server, SERVER[1], 0);
    let written = fill(&ours);
    drop(ours);
    assert_eq!(check_blocks(&peer, |_| true).unwrap(), written);
}

pub(super) fn a_slow_reader_holds_the_writer_back() {
    let site = Site::default();
    let _daemon = site.daemon_with(EVERYTHING);
    let ends = pair(&site.client, &site.server, SERVER[0], 0);
    let before = memory_of(site.relays()[0]);
    let written = ends.each_ref().map(fill);
    assert!(memory_of(site.relays()[0]) < before + (16 << 20));
    for (writer, len) in written.into_iter().enumerate() {
        ends[writer].shutdown(Shutdown::Write).unwrap();
        assert_eq!(check_blocks(&ends[1 - writer], |_| true).unwrap(), len);
    }
}

pub(super) fn keep_alive_finds_a_dead_peer_and_keeps_a_living_one() {
    let site = Site::default();
    let _daemon = site.daemon_with(EVERYTHING);
    let second = Duration::from_secs(1);
    let keepalive = TcpKeepalive::new()
        .with_time(second)
        .with_interval(second)
        .with_retries(3);
    let pairs = [80, 81].map(|port| pair(&site.client, &site.server, SERVER[0], port));
    site.client.run(
        "nft add table inet dead; add chain inet dead in { type filter hook input priority 0; }; \
         add rule inet dead in tcp sport 81 drop",
    );
    for [_, ours] in &pairs {
        SockRef::from(ours).set_tcp_keepalive(&keepalive).unwrap();
    }
    let [[mut peer, mut living], [_dead_peer, mut dead]] = pairs;
    assert_eq!(dead.read(&mut [0]).unwrap_err().kind(), ErrorKind::TimedOut);
    peer.write_all(b"!").unwrap();
    living.read_exact(&mut [0]).unwrap();
    wait_until("the dead connection's end", || site.relayed() == 1);
}

pub(super) fn outgoing_connections_fail_as_without_the_relay() {
    let site = Site::default();
    let (_far, far) = add_host_behind_router(&site);
    for family in ["ipv4", "ipv6"] {
        site.server
            .sysctl(&format!("{family}/neigh/wire/retrans_time_ms"), "100");
    }
    site.client.run(
        "nft add table inet router; add chain inet router on { type filter hook forward priority 0; }; \
         add rule inet router on tcp dport 1 reject with icmpx host-unreachable; \
         add rule inet router on tcp dport 2 reject with icmpx admin-prohibited; \
         add rule inet router on tcp dport 3 reject with icmpx no-route",
    );
    let errors = || {
        let targets = (0..2).flat_map(|it| [1, 2, 3, 4].map(|port| at(far[it], port)));
        let targets = targets.chain(UNASSIGNED.map(|address| at(address, 80)));
        Vec::from_iter(targets.map(|to| (to, site.server.connect(to).unwrap_err().raw_os_error())))
    };
    let expected = errors();
    let _daemon = site.daemon_with("--relay-outgoing");
    assert_eq!(errors(), expected);
    wait_until("the counter", || site.counter("TcpActiveOpens") >= 8);
}

pub(super) fn connections_from_before_the_rule_are_left_alone() {
    let site = Site::default();
    let _services = [&site.server, &site.client].map(|host| site.kernel_service(host, "[::]:80"));
    let open = || {
        [
            open_echo(&site.client, at(SERVER[0], 80)),
            open_echo(&site.server, at(CLIENT[1], 80)),
        ]
    };
    let old = open();
    old.iter().for_each(ping);
    let _daemon = site.daemon_with(EVERYTHING);
    let new = open();
    old.iter().chain(&new).for_each(ping);
    assert_eq!(site.relayed(), 2);
    (old.iter().chain(&new)).for_each(|stream| finish_echo(stream, 1_000_000));
}

pub(super) fn a_container_is_served_and_calls_through_nat() {
    let (site, container) = (Site::default(), Host::default());
    site.server.add_veth(&container, "inner", 1);
    site.server.sysctl("ipv4/ip_forward", "1");
    site.server.sysctl("ipv6/conf/all/forwarding", "1");
    for (network, len) in [("203.0.113.", 24), ("2001:db8:1::", 64)] {
        site.server
            .run(&format!("ip address add {network}1/{len} dev inner"));
        container.run(&format!("ip address add {network}2/{len} dev inner"));
        container.run(&format!("ip route add default via {network}1"));
    }
    site.server.run(
        "nft add table inet nat; add chain inet nat out { type nat hook postrouting priority 100; }; \
         add rule inet nat out oifname wire masquerade; \
         add chain inet nat in { type nat hook prerouting priority -100; }; \
         add rule inet nat in iifname wire tcp dport 8080 dnat ip to 203.0.113.2:80; \
         add rule inet nat in iifname wire tcp dport 8080 dnat ip6 to [2001:db8:1::2]:80",
    );
    let _daemon = site.daemon_with("--relay tcp:8080 --relay-outgoing");
    let _services = [&container, &site.client].map(|host| site.kernel_service(host, "[::]:80"));
    for version in 0..2 {
        let incoming = open_echo(&site.client, at(SERVER[version], 8080));
        let outgoing = open_echo(&container, at(CLIENT[version], 80));
        [&incoming, &outgoing].into_iter().for_each(ping);
        let (sockets, peer) = (container.run("ss -Hnti"), incoming.local_addr().unwrap());
        assert!(sockets.contains(&format!(":{}", peer.port())) && !sockets.contains("sack"));
        assert!(sockets.contains(&peer.ip().to_string()));
        finish_echo(&incoming, 2_000_000);
        finish_echo(&outgoing, 2_000_000);
    }
}

pub(super) fn a_lossy_and_narrow_path_is_the_relays_problem() {
    let (bed, middle) = Testbed::bridged(Setup::PACKET);
    let site = Site(bed);
    let (far, addresses) = add_host_behind_router(&site);
    site.client.run("ip link set beyond mtu 1300");
    let _daemon = site.daemon_with(EVERYTHING);
    let _service = site.kernel_service(&site.server, "[::]:80");
    for (server, far_address) in SERVER.into_iter().zip(addresses) {
        // It sends short segments, but advertises the MSS of its own link.
        far.run(&format!(
            "ip route add {server} via {} mtu 1300 advmss 1440",
            router_of(far_address)
        ));
        let stream = open_echo(&far, at(server, 80));
        middle.set_tcp_loss(10);
        finish_echo(&stream, 2_000_000);
        middle.run("nft flush ruleset");
    }
    let seen = [
        "TcpExtTCPOFOQueue",
        "IcmpInDestUnreachs",
        "Icmp6InPktTooBigs",
    ];
    assert_eq!(seen.map(|name| site.server.counter(name)), [0; 3]);
    assert!(
        site.client.counter("IcmpOutDestUnreachs") * site.client.counter("Icmp6OutPktTooBigs") > 0
    );
}

fn router_of(far: std::net::IpAddr) -> &'static str {
    if far.is_ipv4() {
        "203.0.113.1"
    } else {
        "2001:db8:1::1"
    }
}

pub(super) fn one_tuple_is_used_again_and_again() {
    let site = Site::default();
    let _daemon = site.daemon_with(EVERYTHING);
    let _services = [&site.server, &site.client].map(|host| site.kernel_service(host, "[::]:80"));
    for (host, from, to) in [
        (&site.client, CLIENT[0], SERVER[0]),
        (&site.server, SERVER[0], CLIENT[0]),
    ] {
        for _ in 0..50 {
            let socket = host
                .inside(|| Socket::new(Domain::IPV4, Type::STREAM, None))
                .unwrap();
            socket.set_reuse_address(true).unwrap();
            socket.bind(&at(from, 20_000).into()).unwrap();
            wait_until("the tuple", || socket.connect(&at(to, 80).into()).is_ok());
            // The server closes first, and so has the TIME-WAIT.
            let mut stream = TcpStream::from(socket);
            stream.write_all(b"A").unwrap();
            assert!(read_all(&stream).ends_with(b":20000"));
        }
    }
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..50).for_each(|_| echo(&site.client, at(SERVER[1], 80), 3000)));
        }
    });
}
