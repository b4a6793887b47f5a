//! Routers, routes and neighbours that change while a service runs.

use std::net::{Ipv6Addr, SocketAddrV6};

use socket2::{Domain, Protocol, Socket, Type};
use usnet_tests::rig::{CLIENT, Host, SERVER, Setup, Testbed, UNASSIGNED, memory_of, wait_until};

use super::site::{Site, default_testbed, on_both_stacks, sh};
use crate::support::{Attempt, at, open_echo, ping};

const HIGH_PREFERENCE: u8 = 0x08;

/// Sends router advertisements from `router` until the server has a route that matches `expected`.
fn advertise(site: &Site, router: &Host, flags: u8, options: &[u8], expected: &str) {
    let header = [134, 0, 0, 0, 64, flags, 0x07, 0x08, 0, 0, 0, 0, 0, 0, 0, 0];
    wait_until("the router's route", || {
        router.inside(|| {
            let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)).unwrap();
            socket.set_multicast_hops_v6(255).unwrap();
            let all_nodes = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
            let link = nix::net::if_::if_nametoindex("wire").unwrap();
            let to = SocketAddrV6::new(all_nodes, 0, 0, link);
            // It fails until the link-local address is there.
            let _ = socket.send_to(&[&header, options].concat(), &to.into());
        });
        site.bed
            .server
            .run("ip -6 route show default")
            .contains(expected)
    });
}

pub(super) fn the_second_router_is_used_when_the_first_dies() {
    for is_usnet in [false, true] {
        let ((bed, middle), first) = (Testbed::bridged(Setup::PACKET), Host::default());
        let mut site = Site::new(bed, is_usnet);
        first.join_bridge(&middle, "first", 1);
        let forwarding = "sysctl -qw net.ipv6.conf.all.forwarding=1
            ip address add 2001:db8::3/64 dev wire nodad; ip route add default via 2001:db8::2";
        sh(&first, forwarding);
        let quick = "ip -6 route delete default; cd /proc/sys/net/ipv6
            echo 0 >conf/wire/accept_redirects; cd neigh/wire
            echo 500 >base_reachable_time_ms; echo 1 >delay_first_probe_time; echo 300 >retrans_time_ms";
        sh(&site.bed.server, quick);
        site.take_over("");
        advertise(&site, &site.bed.client, 0, &[], "pref medium");
        advertise(&site, &first, HIGH_PREFERENCE, &[], "pref high");

        let _service = site.answer(at(SERVER[1], 80));
        let stream = open_echo(&site.far, at(SERVER[1], 80));
        wait_until("traffic through the first router", || {
            ping(&stream);
            first.counter("Ip6OutForwDatagrams") > 0
        });
        first.run("ip link set wire down");
        ping(&stream);
        site.assert_answers(at(SERVER[1], 80));
    }
}

pub(super) fn a_routers_advertised_mtu_applies() {
    on_both_stacks(default_testbed, |site| {
        sh(
            &site.bed.server,
            "ip -6 route delete default; ethtool -K wire tso off gso off",
        );
        let chain = "add chain netdev t c { type filter hook ingress device wire priority 0; }";
        let rule = "add rule netdev t c meta length > 1400 drop";
        (site.bed.client).run(&format!("nft add table netdev t; {chain}; {rule}"));
        site.take_over("");
        let (_service, _far) = (site.answer(at(SERVER[1], 80)), site.answer_far());
        let mtu = [5, 1, 0, 0, 0, 0, 0x05, 0x78];
        advertise(site, &site.bed.client, 0, &mtu, "mtu 1400");
        site.assert_answers(at(SERVER[1], 80));
        assert_eq!(site.call(SERVER[1]), (SERVER[1], !site.is_usnet));
    });
}

pub(super) fn a_changed_permanent_neighbour_is_followed() {
    on_both_stacks(default_testbed, |site| {
        site.take_over("");
        let (server, router) = (&site.bed.server, &site.bed.client);
        let _service = site.answer(at(SERVER[0], 80));
        let stream = open_echo(&site.far, at(SERVER[0], 80));
        for (number, state) in (1..).zip(["permanent", "permanent", "reachable", "permanent"]) {
            let mac = format!("02:00:00:00:01:0{number}");
            router.run(&format!("ip link set wire address {mac}"));
            let entry = format!("{} lladdr {mac} dev wire nud {state}", CLIENT[0]);
            server.run(&format!("ip neighbour replace {entry}"));
            ping(&stream);
        }
        assert!(server.run("ip -4 neighbour").contains("PERMANENT"));
    });
}

pub(super) fn a_port_rule_by_a_link_that_is_not_held_is_logged() {
    let site = Site::new(default_testbed(), true);
    let (server, router) = (&site.bed.server, &site.bed.client);
    server.add_veth(router, "side", 1);
    router.run("ip address add 192.0.2.2/24 dev side");
    let reroute = "ip address add 192.0.2.1/24 dev side
        ip route add default via 192.0.2.2 table 100; ip rule add sport 80 lookup 100";
    sh(server, reroute);
    let (mut daemon, _service) = (site.bed.daemon(), site.answer(at(SERVER[0], 80)));
    let _attempt = Attempt::tcp(&site.far, at(site.far_addresses[0], 0), at(SERVER[0], 80));
    daemon.wait_for_text("services cannot answer 203.0.113.2");
}

pub(super) fn an_open_connection_follows_a_new_rule() {
    on_both_stacks(default_testbed, |site| {
        site.take_over("");
        let _service = site.answer(at(SERVER[0], 80));
        let stream = open_echo(&site.far, at(SERVER[0], 80));
        ping(&stream);
        let (server, router) = (&site.bed.server, &site.bed.client);
        server.add_veth(router, "side", 1);
        router.run("ip address add 192.0.2.2/24 dev side");
        let reroute = "ip address add 192.0.2.1/24 dev side
            ip route add default via 192.0.2.2 table 100; ip rule add to 203.0.113.0/24 lookup 100";
        sh(server, reroute);
        let chain = "add chain netdev t c { type filter hook ingress device wire priority 0; }";
        router.run(&format!(
            "nft add table netdev t; {chain}; add rule netdev t c ip protocol tcp drop"
        ));
        ping(&stream);
    });
}

pub(super) fn a_dead_neighbour_is_reported_as_unreachable() {
    on_both_stacks(default_testbed, |site| {
        site.bed
            .server
            .sysctl("ipv4/neigh/wire/retrans_time_ms", "100");
        site.take_over("");
        let error = site.start(&format!("idle {}:80", UNASSIGNED[0])).failure();
        assert!(error.contains("No route to host"), "{error}");
    });
}

pub(super) fn a_large_routing_table_costs_a_service_no_memory() {
    let mut site = Site::new(default_testbed(), true);
    site.take_over("");
    let service = site.answer(at(SERVER[1], 80));
    let stream = open_echo(&site.far, at(SERVER[1], 80));
    ping(&stream);
    let before = memory_of(service.id());
    site.bed.add_unused_routes(50_000);
    for number in 0..5 {
        let line = format!("ip address add 2001:db8:e::{number}/128 dev lo");
        site.bed.server.run(&line);
        ping(&stream);
    }
    site.assert_answers(at(SERVER[1], 80));
    let after = memory_of(service.id());
    assert!(after < before + (4 << 20), "from {before} to {after} bytes");
}
