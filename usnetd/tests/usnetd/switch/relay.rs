//! The ports of the relay, and the two legs of its connections.

use usnet_packet::Side;
use usnetd::permits::Origin;

use super::*;

/// A relay's endpoint on the wire's side, and on the kernel's.
type Endpoints = [Link; 2];

trait RelaySteps {
    fn add_relay(&mut self, stack: u64) -> Endpoints;
    fn relay_port(&mut self, port: u16);
    /// Classifies a segment that a relay sends to the kernel in the peer's name.
    fn as_peer(&mut self, from: Link, port: u16, flags: u8) -> Outcome;
    fn relays_connection(&mut self, relay: Endpoints, port: u16);
}

impl RelaySteps for Case {
    fn add_relay(&mut self, stack: u64) -> Endpoints {
        Side::BOTH.map(|side| {
            let link = self.attach(Rights {
                stack_id: Some(stack),
                relay: Some(side),
                ..Rights::of(65_534)
            });
            self.switch.topology[WIRE].relay[side] = Some(id(link));
            link
        })
    }

    fn relay_port(&mut self, port: u16) {
        let grant = Grant::new(Link::Relay, Origin::Usnetctl, 0);
        self.grant(tcp(self.any, port).into(), grant).unwrap();
    }

    fn as_peer(&mut self, from: Link, port: u16, flags: u8) -> Outcome {
        self.classify(from, self.inbound(port, flags).frame())
    }

    #[track_caller]
    fn relays_connection(&mut self, [wire, kernel]: Endpoints, port: u16) {
        assert_eq!(self.wire(port, SYN), Ok(wire));
        assert_eq!(self.as_peer(kernel, port, SYN), TO_KERNEL);
        assert_eq!(self.send(Link::Kernel, port, SYN | ACK), Ok(kernel));
        assert_eq!(self.send(wire, port, SYN | ACK), OUT);
        assert_eq!(self.wire(port, ACK), Ok(wire));
        assert_eq!(self.as_peer(kernel, port, ACK), TO_KERNEL);
    }
}

#[test]
fn neither_a_segment_nor_an_icmp_error_passes_between_the_peer_and_the_kernel() {
    for_both_versions(|mut case| {
        let relay @ [wire, kernel] = case.add_relay(1);
        case.relay_port(22);
        case.relays_connection(relay, 22);
        for flags in [ACK, SYN, SYN | ACK, FIN | ACK] {
            assert_eq!(case.wire(22, flags), Ok(wire));
            assert_eq!(case.send(Link::Kernel, 22, flags), Ok(kernel));
        }
        let error = Sample::too_big(case.stranger, &case.outbound(22, ACK).frame(), 1300);
        assert_eq!(case.arrives(&error), Ok(wire));
    });
}

#[test]
fn without_a_relay_its_port_does_not_fall_back_to_the_kernel() {
    for_both_versions(|mut case| {
        case.relay_port(22);
        assert_eq!(case.wire(22, SYN), Err(DropReason::NoRelay));
        assert_eq!(case.wire(22, ACK), UNSOLICITED);
        assert_eq!(case.send(Link::Kernel, 22, ACK), UNSOLICITED);
        case.switch.topology.relays_outgoing = true;
        assert_eq!(
            case.send(Link::Kernel, 40_000, SYN),
            Err(DropReason::NoRelay)
        );
    });
}

#[test]
fn a_relay_sends_only_on_the_connections_that_it_was_given() {
    for_both_versions(|mut case| {
        let old @ [wire, kernel] = case.add_relay(1);
        case.relay_port(22);
        assert_eq!(case.as_peer(kernel, 22, SYN), SPOOFED);
        assert_eq!(case.send(wire, 40_000, SYN), SPOOFED);
        case.relays_connection(old, 22);

        let new = case.add_relay(2);
        assert_eq!(case.send(new[0], 22, ACK), SPOOFED);
        assert_eq!(case.as_peer(new[1], 22, ACK), SPOOFED);
        assert_eq!(case.send(ROOT, 22, ACK), SPOOFED);
        assert_eq!(case.wire(22, ACK), Ok(wire));
        case.relay_port(23);
        case.relays_connection(new, 23);
    });
}

#[test]
fn a_services_claim_goes_before_the_relay() {
    for_both_versions(|mut case| {
        let relay = case.add_relay(1);
        case.relay_port(80);
        case.relays_connection(relay, 80);
        case.claim(ALICE, tcp(case.any, 80));
        assert_eq!(case.wire(80, ACK), Ok(relay[0]));
        let other = Sample::tcp(&at(case.peer, 1), &at(case.host, 80), SYN);
        assert_eq!(case.arrives(&other), Ok(ALICE));
    });
}

#[test]
fn only_the_kernels_new_connections_are_relayed_outwards() {
    for_both_versions(|mut case| {
        let [wire, kernel] = case.add_relay(1);
        case.kernel_connects(40_000);
        case.switch.topology.relays_outgoing = true;
        assert_eq!(case.send(Link::Kernel, 40_000, ACK), OUT);
        assert_eq!(case.wire(40_000, ACK), TO_KERNEL);

        assert_eq!(case.send(Link::Kernel, 40_001, SYN), Ok(kernel));
        assert_eq!(case.send(wire, 40_001, SYN), OUT);
        assert_eq!(case.wire(40_001, SYN | ACK), Ok(wire));
        assert_eq!(case.as_peer(kernel, 40_001, SYN | ACK), TO_KERNEL);
    });
}

#[test]
fn a_stray_segment_gets_to_the_relay_only_after_a_flood() {
    for_both_versions(|mut case| {
        let [wire, _] = case.add_relay(1);
        case.relay_port(22);
        assert_eq!(case.wire(22, ACK), UNSOLICITED);
        for port in 1..10 {
            let syn = Sample::tcp(&at(case.stranger, port), &at(case.host, 22), SYN);
            assert_eq!(case.arrives(&syn), Ok(wire));
        }
        assert_eq!(case.wire(22, ACK), Ok(wire));
    });
}

#[test]
fn a_handshake_that_the_relay_has_not_confirmed_is_forgotten() {
    for_both_versions(|mut case| {
        let relay @ [wire, _] = case.add_relay(1);
        for port in [22, 23] {
            case.relay_port(port);
            case.relays_connection(relay, port);
        }
        assert_eq!(case.send(wire, 23, ACK), OUT);
        case.now += 1000;
        assert_eq!(
            [22, 23].map(|port| case.wire(port, ACK)),
            [UNSOLICITED, Ok(wire)]
        );
    });
}

#[test]
fn both_ends_are_reset_when_the_relay_dies() {
    for_both_versions(|mut case| {
        let relay = case.add_relay(1);
        case.relay_port(22);
        case.relays_connection(relay, 22);
        relay
            .iter()
            .for_each(|&link| case.switch.detach(id(link), case.now));
        let next = || case.switch.next_resets(case.now, &mut Pool::default());
        let reset = Vec::from_iter(std::iter::from_fn(next).map(|(_, to, _)| to));
        assert!(reset.len() == 2 && reset.contains(&Link::Nic) && reset.contains(&Link::Kernel));
        assert_eq!(case.wire(22, ACK), UNSOLICITED);
        assert_eq!(case.send(Link::Kernel, 22, ACK), UNSOLICITED);

        let next = case.add_relay(2);
        case.relays_connection(next, 22);
    });
}
