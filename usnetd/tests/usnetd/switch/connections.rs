//! The table of services' connections, and the resets when a service dies.

use super::*;

trait ConnectionSteps {
    /// The sequence number of each reset that is due.
    fn resets(&mut self) -> Vec<u32>;
    fn alice_serves(&mut self);
}

impl ConnectionSteps for Case {
    fn resets(&mut self) -> Vec<u32> {
        let (pool, mut numbers) = (&mut Pool::default(), Vec::new());
        while let Some((_, to, frames)) = self.switch.next_resets(self.now, pool) {
            for frame in frames {
                let (ip, macs) = (parse_ip(&frame), [PEER_MAC, HOST_MAC]);
                let segment = ip.tcp(&frame).unwrap();
                assert_eq!(
                    (to, ip.destination, segment.flags.0),
                    (Link::Nic, self.peer, RST)
                );
                assert!(frame.starts_with(macs.as_flattened()) && ip.validate(&frame).is_ok());
                numbers.push(segment.sequence);
            }
        }
        numbers
    }

    fn alice_serves(&mut self) {
        self.claim(ALICE, tcp(self.any, 80));
        self.peer_connects(ALICE, 80);
    }
}

#[test]
fn a_dead_services_peer_is_reset_twice_at_both_numbers_that_it_may_expect() {
    for_both_versions(|mut case| {
        case.alice_serves();
        let data = case.outbound(80, ACK).payload(&[0; 50]);
        case.classify(ALICE, data.frame()).unwrap();
        case.now += 4 * 24 * 3600;
        case.switch.sweep(case.now);
        case.switch.detach(id(ALICE), case.now);
        assert_eq!([case.resets(), case.resets()], [vec![151, 101], vec![]]);
        case.now += 1;
        assert_eq!(case.resets(), [151, 101]);

        // A peer that has received part of the data sends a challenge ACK, and gets an exact RST.
        case.switch.topology.is_silent = true;
        let challenge = case.inbound(80, ACK).numbers(501, 120).frame();
        assert_eq!(
            case.verdict(Link::Nic, challenge),
            Verdict::Answer { refuses: true }
        );
        assert_eq!(
            parse_ip(&case.frame).tcp(&case.frame).unwrap().sequence,
            120
        );
    });
}

#[test]
fn a_peer_that_has_the_whole_stream_is_not_reset() {
    for (acknowledged, expected) in [(102, vec![]), (101, vec![102, 101])] {
        for_both_versions(|mut case| {
            case.alice_serves();
            case.send(ALICE, 80, FIN | ACK).unwrap();
            case.switch.detach(id(ALICE), case.now);
            assert!(case.resets().is_empty());
            let _ = case.arrives(&case.inbound(80, ACK).numbers(501, acknowledged));
            case.now += 1;
            assert_eq!(case.resets(), expected);
        });
    }
}

#[test]
fn a_blind_reset_does_not_make_the_switch_forget_a_connection() {
    for (sequence, expected) in [(502, vec![101]), (501, vec![])] {
        for_both_versions(|mut case| {
            case.alice_serves();
            let reset = case.inbound(80, RST).numbers(sequence, 0);
            assert_eq!(case.arrives(&reset), Ok(ALICE));
            case.switch.detach(id(ALICE), case.now);
            assert_eq!(case.resets(), expected);
        });
    }
}

#[test]
fn a_flood_of_syns_takes_a_sixteenth_of_the_table_and_no_open_connection() {
    for_both_versions(|mut case| {
        case.alice_serves();
        for port in 1000..2000 {
            let mut syn = case.inbound(80, SYN);
            syn.from.set_port(port);
            assert_eq!(case.arrives(&syn), Ok(ALICE));
        }
        assert_eq!(case.switch.connections.count(), 1 + 64 / 16);
        case.switch.detach(id(ALICE), case.now);
        assert_eq!(case.resets(), [101]);
    });
}

#[test]
fn a_user_has_half_the_table_and_further_connections_still_work() {
    for_both_versions(|mut case| {
        for port in 1..100 {
            case.claim(ALICE, tcp(case.any, port));
            case.peer_connects(ALICE, port);
        }
        assert_eq!(case.switch.connections.count(), 32);
        assert!((1..100).all(|port| case.wire(port, ACK) == Ok(ALICE)));
    });
}

#[test]
fn a_connection_outlives_its_claim_and_stays_with_its_owner() {
    for_both_versions(|mut case| {
        case.alice_serves();
        case.switch.release(id(ALICE), &tcp(case.any, 80));
        case.claim(BOB, tcp(case.any, 80));
        assert_eq!(
            (case.wire(80, ACK), case.send(ALICE, 80, ACK)),
            (Ok(ALICE), OUT)
        );
        assert_eq!(
            [ACK, RST, SYN].map(|flags| case.send(BOB, 80, flags)),
            [SPOOFED; 3]
        );
        // Alice may answer a SYN with a challenge ACK, but may not accept it.
        assert_eq!(
            (case.wire(80, SYN), case.send(ALICE, 80, SYN | ACK)),
            (Ok(ALICE), SPOOFED)
        );
        assert_eq!(case.send(ALICE, 80, RST), OUT);
        assert_eq!(case.wire(80, SYN), Ok(BOB));
    });
}

#[test]
fn a_container_behind_nat_cannot_take_a_services_connection() {
    for_both_versions(|mut case| {
        case.claim(ALICE, tcp(case.any, 40_000));
        case.peer_connects(ALICE, 40_000);
        assert_eq!(case.send(Link::Kernel, 40_000, SYN), SPOOFED);
        assert_eq!(case.wire(40_000, ACK), Ok(ALICE));
    });
}

#[test]
fn an_endpoint_that_leaves_because_its_interface_has_gone_is_not_taken_for_dead() {
    for_both_versions(|mut case| {
        case.alice_serves();
        case.now += 60;
        case.switch.topology.suspend_interface(WIRE, case.now);
        case.switch.detach(id(ALICE), case.now);
        case.now += 2;
        assert!(case.resets().is_empty());
    });
}

#[test]
fn the_answer_to_a_keep_alive_tells_of_data_that_an_earlier_switch_has_carried() {
    for_both_versions(|mut case| {
        case.claim(ALICE, tcp(case.any, 80));
        let keep_alive = case.outbound(80, ACK).numbers(100, 501);
        case.classify(ALICE, keep_alive.frame()).unwrap();
        let answer = case.inbound(80, ACK).numbers(501, 201);
        case.classify(Link::Nic, answer.frame()).unwrap();
        case.switch.detach(id(ALICE), case.now);
        assert_eq!(case.resets(), [201]);
    });
}
