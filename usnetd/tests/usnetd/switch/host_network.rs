//! Virtual IP addresses, and what named stacks ask of the kernel's routing.

use usnet_packet::host::Addresses;
use usnet_packet::signal::{self, SWITCH_MAC};
use usnet_packet::{Cidr, Content, NeighbourKind, Packet, advertisement};

use usnetd::switch::Lookup;

use super::*;

fn named_stack(case: &mut Case, user: u32) -> Link {
    case.attach(Rights {
        stack_id: Some(1),
        ..Rights::of(user)
    })
}

/// The host's address is on the switched interface, and the stranger's is on another.
fn add_virtual_address(case: &mut Case) {
    case.switch.topology[WIRE].index = 2;
    case.switch.topology.host.replace(Addresses {
        own: vec![(case.host, 2), (case.stranger, 1)],
        ..Addresses::default()
    });
}

#[test]
fn no_endpoint_announces_an_address_of_another_interface() {
    for_both_versions(|mut case| {
        add_virtual_address(&mut case);
        let solicitation = case.solicitation(HOST_MAC, case.stranger);
        assert!(case.receivers(ALICE, solicitation).contains(&Link::Nic));
        let Content::Neighbour(sent) = Packet::parse(&case.frame).unwrap().content else {
            panic!("{:?}", case.frame)
        };
        assert_eq!(
            (sent.address, sent.kind),
            (case.host, NeighbourKind::Solicitation(case.peer))
        );
        let announcement = advertisement(HOST_MAC, case.stranger, None, &mut Pool::default());
        assert_eq!(case.classify(ROOT, announcement), SPOOFED);
    });
}

#[test]
fn roots_named_stack_gets_an_address_only_while_the_host_has_it() {
    for_both_versions(|mut case| {
        let (stack, to) = (named_stack(&mut case, 0), at(case.stranger, 80));
        case.claim(stack, tcp(case.stranger, 80));
        let syn = Sample::tcp(&at(case.peer, 999), &to, SYN);
        assert_eq!(case.arrives(&syn), UNSOLICITED);
        add_virtual_address(&mut case);
        assert_eq!(case.arrives(&syn), Ok(stack));
        case.switch.topology.host.replace(Addresses::default());
        let syn_ack = Sample::tcp(&to, &at(case.peer, 999), SYN | ACK).outgoing();
        assert_eq!(case.classify(stack, syn_ack.frame()), SPOOFED);
    });
}

#[test]
fn a_local_routes_range_is_the_hosts() {
    for_both_versions(|mut case| {
        case.claim(ALICE, tcp(case.any, 80));
        let syn = Sample::tcp(&at(case.peer, 999), &at(case.stranger, 80), SYN);
        assert_eq!(case.arrives(&syn), UNSOLICITED);
        let prefix_len = if case.host.is_ipv4() { 24 } else { 64 };
        case.switch.topology.host.replace(Addresses {
            ranges: vec![Cidr::new(case.stranger, prefix_len)],
            ..Addresses::default()
        });
        assert_eq!(case.arrives(&syn), Ok(ALICE));
    });
}

#[test]
fn on_a_host_with_two_links_a_first_reply_gets_one_socket_lookup() {
    for_both_versions(|mut case| {
        assert_eq!(case.wire(40_000, SYN | ACK), UNSOLICITED);
        case.switch.topology.host.replace(Addresses {
            own: vec![(case.host, 2), (case.stranger, 3)],
            ..Addresses::default()
        });
        assert_eq!(
            [SYN, ACK].map(|flags| case.wire(40_000, flags)),
            [UNSOLICITED; 2]
        );
        let verdict = case.verdict(Link::Nic, case.inbound(40_000, SYN | ACK).frame());
        assert_eq!(
            verdict,
            Verdict::LookUp(Lookup::Socket(parse_ip(&case.frame).inbound()))
        );
        let (at, pool) = (
            Arrival::new(WIRE, Link::Nic, case.now),
            &mut Pool::default(),
        );
        let verdict = (case.switch).classify_after_lookup(at, &mut case.frame, pool);
        assert_eq!(verdict, Verdict::Answer { refuses: true });
    });
}

#[test]
fn only_a_named_stack_has_a_neighbour_resolved() {
    for_both_versions(|mut case| {
        let (stack, pool) = (named_stack(&mut case, 1000), &mut Pool::default());
        let hop = (2, case.peer);
        assert_eq!(
            case.verdict(stack, signal::resolve(hop, pool)),
            Verdict::Resolve(hop)
        );
        for (from, hop) in [(ALICE, hop), (Link::Nic, hop), (stack, (2, case.group))] {
            assert_eq!(
                case.classify(from, signal::resolve(hop, pool)),
                Err(DropReason::Ethertype)
            );
        }
    });
}

#[test]
fn the_kernel_sends_on_another_device_only_by_a_confirmed_route_and_from_the_stacks_own_port() {
    for_both_versions(|mut case| {
        let stack = named_stack(&mut case, 1000);
        case.claim(stack, udp(case.any, 53));
        case.claim(ALICE, udp(case.any, 54));
        case.claim(Link::Kernel, udp(case.any, 55));
        let routed = |from: (IpAddr, u16), to: (IpAddr, u16)| {
            let mut sample = Sample::udp(&at(from.0, from.1), &at(to.0, to.1));
            sample.macs = (signal::via_device(9), SWITCH_MAC);
            sample.frame()
        };
        let (host, peer) = (case.host, (case.peer, 999));
        let Verdict::LookUp(Lookup::Route(route)) = case.verdict(stack, routed((host, 53), peer))
        else {
            panic!("the route was not looked up")
        };
        let (at, pool) = (Arrival::new(WIRE, stack, case.now), &mut Pool::default());
        let unconfirmed = (case.switch).classify_after_lookup(at, &mut case.frame, pool);
        assert_eq!(unconfirmed, Verdict::Drop(DropReason::HostFirewall));
        case.switch.topology.routes.confirm(&route, case.now);
        let mut by_another = routed((host, 53), peer);
        by_another[6..12].copy_from_slice(&signal::via_device(1));
        assert!(matches!(
            case.verdict(stack, by_another),
            Verdict::LookUp(_)
        ));
        assert_eq!(case.classify(stack, routed((host, 53), peer)), TO_KERNEL);
        assert_eq!(
            case.frame[..12],
            [SWITCH_MAC, signal::via_device(9)].concat()
        );

        let loopback = ["127.0.0.1", "::1"][usize::from(host.is_ipv6())]
            .parse()
            .unwrap();
        for (from, frame) in [
            (stack, routed((host, 54), peer)),
            (stack, routed((case.stranger, 53), peer)),
            (stack, routed((host, 53), (host, 22))),
            (stack, routed((host, 53), (loopback, 22))),
            (ALICE, routed((host, 54), peer)),
        ] {
            assert_eq!(case.classify(from, frame), SPOOFED);
        }
        let from_wire = routed(peer, (host, 55));
        assert_eq!(
            case.classify(Link::Nic, from_wire),
            Err(DropReason::Martian)
        );
    });
}
