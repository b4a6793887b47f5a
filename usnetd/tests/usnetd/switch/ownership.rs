//! Named stacks: connections without claims, restarts, handovers, and ports that are open to the
//! kernel too.

use usnet_packet::signal::{self, SWITCH_MAC};

use super::*;

const EPHEMERAL: u16 = 40_000;
const INHERITED: Terms = Terms {
    shared: true,
    has_shadow: true,
    keeps_port: true,
};

trait OwnershipSteps {
    fn stack(&mut self, user: u32, id: u64) -> Link;
    fn listen(&mut self, stack: Link, terms: Terms);
    fn stop_listening(&mut self, stack: Link);
    fn tuple(&self, port: u16) -> Tuple;
    fn hand_over(&mut self, from: Link) -> Verdict;
    fn give_back(&mut self, from: Link, flags: u8) -> Outcome;
    #[track_caller]
    fn assert_taken(&mut self, stack: Link, port: u16);
    fn is_reset(&mut self) -> bool;
}

impl OwnershipSteps for Case {
    fn stack(&mut self, user: u32, id: u64) -> Link {
        self.attach(Rights {
            stack_id: Some(id),
            process: id as u32 + 100,
            ..Rights::of(user)
        })
    }

    fn listen(&mut self, stack: Link, terms: Terms) {
        self.switch
            .claim(id(stack), tcp(self.any, 80), terms)
            .unwrap();
    }

    fn stop_listening(&mut self, stack: Link) {
        assert!(self.switch.release(id(stack), &tcp(self.any, 80)));
    }

    fn tuple(&self, port: u16) -> Tuple {
        parse_ip(&self.inbound(port, ACK).frame()).inbound()
    }

    fn hand_over(&mut self, from: Link) -> Verdict {
        let (kind, pool) = (signal::Kind::Handover, &mut Pool::default());
        self.verdict(
            from,
            signal::build(kind, &self.tuple(80), &[b"state"], pool),
        )
    }

    fn give_back(&mut self, from: Link, flags: u8) -> Outcome {
        let mut frame = self.inbound(80, flags).frame();
        frame[..12].copy_from_slice(&[SWITCH_MAC; 2].concat());
        self.classify(from, frame)
    }

    fn assert_taken(&mut self, stack: Link, port: u16) {
        assert_eq!(self.send(stack, port, SYN), Ok(stack));
        assert_eq!(
            signal::parse(&self.frame),
            Some((signal::Kind::Taken, self.tuple(port)))
        );
    }

    fn is_reset(&mut self) -> bool {
        self.switch
            .next_resets(self.now, &mut Pool::default())
            .is_some()
    }
}

fn receiver(verdict: Verdict) -> Option<Link> {
    match verdict {
        Verdict::Forward { to, .. } => Some(to),
        _ => None,
    }
}

#[test]
fn a_stack_connects_without_a_claim_and_gets_only_that_connection() {
    for_both_versions(|mut case| {
        let (alice, bob) = (case.stack(1000, 1), case.stack(1001, 1));
        assert_eq!(case.send(alice, EPHEMERAL, ACK), SPOOFED);
        assert_eq!(case.send(ALICE, EPHEMERAL, SYN), SPOOFED);
        assert_eq!(case.send(alice, EPHEMERAL, SYN), OUT);
        assert_eq!(case.wire(EPHEMERAL, SYN | ACK), Ok(alice));
        assert_eq!(case.send(alice, EPHEMERAL, ACK), OUT);
        let stranger = Sample::tcp(&at(case.stranger, 999), &at(case.host, EPHEMERAL), SYN);
        assert_eq!(case.arrives(&stranger), UNSOLICITED);

        case.assert_taken(bob, EPHEMERAL);
        assert_eq!(
            [ACK, RST].map(|it| case.send(bob, EPHEMERAL, it)),
            [SPOOFED; 2]
        );
        // Not even a claim on the port takes the connection.
        case.claim(BOB, tcp(case.any, EPHEMERAL));
        assert_eq!(case.send(BOB, EPHEMERAL, ACK), SPOOFED);
        assert_eq!(
            [ACK, SYN].map(|it| case.wire(EPHEMERAL, it)),
            [Ok(alice); 2]
        );
    });
}

#[test]
fn low_ports_listening_ports_and_the_kernels_tuples_are_taken() {
    for_both_versions(|mut case| {
        let alice = case.stack(1000, 1);
        case.claim(BOB, tcp(case.any, EPHEMERAL));
        case.claim(Link::Kernel, tcp(case.any, EPHEMERAL + 1));
        case.kernel_connects(EPHEMERAL + 2);
        for port in [22, 8080, EPHEMERAL, EPHEMERAL + 1, EPHEMERAL + 2] {
            case.assert_taken(alice, port);
        }
        assert_eq!(case.wire(EPHEMERAL + 2, ACK), TO_KERNEL);
    });
}

#[test]
fn a_stack_that_connects_from_a_port_does_not_get_the_clients_of_its_next_listener() {
    for_both_versions(|mut case| {
        let thief = case.stack(1001, 1);
        assert_eq!(case.send(thief, EPHEMERAL, SYN), OUT);
        assert_eq!(case.wire(EPHEMERAL, SYN), UNSOLICITED);
        case.claim(ALICE, tcp(case.any, EPHEMERAL));
        case.peer_connects(ALICE, EPHEMERAL);
    });
}

#[test]
fn a_tuple_is_kept_from_the_first_syn_to_the_last_ack() {
    for_both_versions(|mut case| {
        let (alice, bob) = (case.stack(1000, 1), case.stack(1001, 1));
        assert_eq!(case.send(alice, EPHEMERAL, SYN), OUT);
        assert_eq!(case.send(Link::Kernel, EPHEMERAL, SYN), SPOOFED);
        assert_eq!(case.wire(EPHEMERAL, SYN | ACK), Ok(alice));
        assert_eq!(case.send(alice, EPHEMERAL, ACK), OUT);
        assert_eq!(case.wire(EPHEMERAL, FIN | ACK), Ok(alice));
        assert_eq!(case.send(alice, EPHEMERAL, FIN | ACK), OUT);
        case.assert_taken(bob, EPHEMERAL);
        let last_ack = case.inbound(EPHEMERAL, ACK).numbers(502, 102);
        assert_eq!(
            (case.arrives(&last_ack), case.send(bob, EPHEMERAL, SYN)),
            (Ok(alice), OUT)
        );
    });
}

#[test]
fn a_syn_that_never_came_cannot_be_returned_to_another_listener() {
    for flags in [RST, ACK, SYN, SYN | ACK] {
        for_both_versions(|mut case| {
            let forger = case.stack(1001, 1);
            case.listen(forger, Terms::default());
            assert_eq!(case.send(forger, 80, flags), OUT);
            case.stop_listening(forger);
            case.claim(ALICE, tcp(case.any, 80));
            assert_eq!(case.give_back(forger, SYN), Ok(forger));
        });
    }
}

#[test]
fn what_circles_between_two_leavers_waits_for_a_release() {
    for is_syn in [true, false] {
        for_both_versions(|mut case| {
            let (leavers, pool) = ([1, 2].map(|it| case.stack(1000, it)), &mut Pool::default());
            leavers.iter().for_each(|&it| case.listen(it, INHERITED));
            let mut holder = case.wire(80, SYN).ok();
            while let Some(from) = holder {
                let mut syn = case.inbound(80, SYN).frame();
                syn[..12].copy_from_slice(&[SWITCH_MAC; 2].concat());
                let verdict = if is_syn {
                    case.verdict(from, syn)
                } else {
                    case.hand_over(from)
                };
                holder = receiver(verdict);
                assert!(verdict == Verdict::Parked || holder.is_some_and(|it| it != from));
            }
            let heir = case.stack(1000, 3);
            case.listen(heir, INHERITED);
            leavers.iter().for_each(|&it| case.stop_listening(it));
            let (on, mut frame) = case.switch.parking.next_ready(pool).unwrap();
            let at = Arrival::new(on, Link::Nic, case.now);
            assert_eq!(
                receiver(case.switch.classify_parked(at, &mut frame, pool)),
                Some(heir)
            );
        });
    }
}

#[test]
fn one_user_cannot_fill_the_parking_for_another() {
    for_both_versions(|mut case| {
        for (user, port) in [(1001, 80), (1000, 81)] {
            let stack = case.stack(user, 1);
            case.switch
                .settle_port(id(stack), tcp(case.any, port), true, case.now);
        }
        let mut is_parked =
            |port| case.verdict(Link::Nic, case.inbound(port, SYN).frame()) == Verdict::Parked;
        assert_eq!((0..20_000).filter(|_| is_parked(80)).count(), 16_384);
        assert!(is_parked(81));
    });
}

#[test]
fn a_connection_outlives_its_claim_and_stays_put_when_a_sharer_joins() {
    for_both_versions(|mut case| {
        let old = case.stack(1000, 1);
        case.listen(old, SHARED);
        assert_eq!(case.wire(80, SYN), Ok(old));
        assert_eq!(case.send(old, 80, SYN | ACK), OUT);
        for number in 2..20 {
            let new = case.stack(1000, number);
            case.listen(new, SHARED);
            assert_eq!([SYN, ACK].map(|it| case.wire(80, it)), [Ok(old); 2]);
        }
        case.stop_listening(old);
        assert_eq!(
            (case.wire(80, ACK), case.send(old, 80, ACK)),
            (Ok(old), OUT)
        );
    });
}

#[test]
fn a_restored_connection_waits_for_its_own_stack_and_user() {
    for_both_versions(|mut case| {
        let recorded = [(
            case.tuple(80),
            Stack {
                user: 1000,
                id: 7,
                relay: None,
            },
        )];
        case.switch.topology[WIRE].take_over(true, case.now);
        case.switch.restore_connections(&recorded, case.now);
        let impostor = case.stack(1001, 7);
        assert_eq!(case.send(impostor, 80, ACK), SPOOFED);
        assert_eq!(
            case.verdict(Link::Nic, case.inbound(80, ACK).frame()),
            Verdict::Drop(DropReason::Unsolicited)
        );
        let sharer = case.stack(1000, 8);
        case.listen(sharer, SHARED);
        let owner = case.stack(1000, 7);
        assert_eq!(
            (case.wire(80, ACK), case.send(owner, 80, ACK)),
            (Ok(owner), OUT)
        );
        assert_eq!(case.send(sharer, 80, RST), SPOOFED);
    });
}

#[test]
fn only_the_owner_hands_over_and_the_heir_gets_what_follows() {
    for_both_versions(|mut case| {
        let [old, new] = [1, 2].map(|number| case.stack(1000, number));
        case.listen(old, SHARED);
        case.peer_connects(old, 80);
        case.listen(new, SHARED);
        for thief in [new, BOB, Link::Nic, Link::Kernel] {
            let to = receiver(case.hand_over(thief));
            assert!(![Some(old), Some(new)].contains(&to), "{thief}");
        }
        assert_eq!(case.give_back(BOB, ACK), SPOOFED);

        assert_eq!(receiver(case.hand_over(old)), Some(new));
        assert_eq!(
            (case.wire(80, ACK), case.give_back(old, ACK)),
            (Ok(new), Ok(new))
        );
        assert!(case.frame.starts_with(&HOST_MAC));
        assert_eq!(
            (case.send(old, 80, RST), case.send(new, 80, ACK)),
            (SPOOFED, OUT)
        );
        case.now += 60;
        assert!(!case.is_reset());
    });
}

#[test]
fn a_handshake_moves_even_if_its_syn_ack_still_waits_for_the_neighbour() {
    for_both_versions(|mut case| {
        let [old, new] = [1, 2].map(|number| case.stack(1000, number));
        case.listen(old, SHARED);
        assert_eq!(case.wire(80, SYN), Ok(old));
        case.listen(new, SHARED);
        assert_eq!(receiver(case.hand_over(old)), Some(new));
        assert_eq!(
            [old, new].map(|it| case.send(it, 80, SYN | ACK)),
            [SPOOFED, OUT]
        );
    });
}

#[test]
fn a_handover_that_nobody_takes_up_resets_the_peer() {
    for heirs_user in [None, Some(1001), Some(1000)] {
        for_both_versions(|mut case| {
            let old = case.stack(1000, 1);
            case.listen(old, SHARED);
            case.peer_connects(old, 80);
            case.stop_listening(old);
            let heir = heirs_user.map(|user| case.stack(user, 2));
            heir.inspect(|&heir| case.listen(heir, SHARED));
            let is_passed_on = heirs_user == Some(1000);
            assert_eq!(receiver(case.hand_over(old)), heir.filter(|_| is_passed_on));
            assert_eq!(case.is_reset(), !is_passed_on);
            case.now += 5;
            assert!(case.is_reset());
        });
    }
}

#[test]
fn a_returned_syn_goes_to_another_listener_or_back() {
    for has_sharer in [true, false] {
        for_both_versions(|mut case| {
            let [old, new] = [1, 2].map(|number| case.stack(1000, number));
            case.listen(old, SHARED);
            assert_eq!(case.wire(80, SYN), Ok(old));
            has_sharer.then(|| case.listen(new, SHARED));
            assert_eq!(
                case.give_back(old, SYN),
                Ok(if has_sharer { new } else { old })
            );
            assert_eq!(case.frame.starts_with(&SWITCH_MAC), !has_sharer);
        });
    }
}

#[test]
fn connections_wait_for_the_next_holder_of_an_inherited_listener_but_not_for_ever() {
    for wait in [29, 30] {
        for_both_versions(|mut case| {
            let (old, pool) = (case.stack(1000, 1), &mut Pool::default());
            case.listen(old, INHERITED);
            case.peer_connects(old, 80);
            assert_eq!(case.hand_over(old), Verdict::Parked);
            assert_eq!(
                case.verdict(Link::Nic, case.inbound(80, ACK).frame()),
                Verdict::Parked
            );
            case.switch.detach(id(old), case.now);
            let syn = Sample::tcp(&at(case.stranger, 999), &at(case.host, 80), SYN);
            assert_eq!(case.verdict(Link::Nic, syn.frame()), Verdict::Parked);

            case.now += wait;
            case.switch.sweep(case.now);
            let is_late = wait == 30;
            assert_eq!(case.is_reset(), is_late);
            let new = case.stack(1000, 2);
            case.listen(new, INHERITED);
            let mut delivered = Vec::new();
            while let Some((on, mut frame)) = case.switch.parking.next_ready(pool) {
                let at = Arrival::new(on, Link::Nic, case.now);
                delivered.extend(receiver(case.switch.classify_parked(at, &mut frame, pool)));
            }
            assert_eq!(delivered, vec![new; if is_late { 0 } else { 3 }]);
        });
    }
}

#[test]
fn the_last_sharers_connections_wait_only_if_the_kernel_has_another_listener() {
    for has_listener in [true, false] {
        for_both_versions(|mut case| {
            let (old, pool) = (case.stack(1000, 1), &mut Pool::default());
            let keeps_port = false;
            case.listen(
                old,
                Terms {
                    keeps_port,
                    ..INHERITED
                },
            );
            case.peer_connects(old, 80);
            assert_eq!(case.hand_over(old), Verdict::Parked);
            case.stop_listening(old);
            case.switch
                .settle_port(id(old), tcp(case.any, 80), has_listener, case.now);
            while let Some((on, mut frame)) = case.switch.parking.next_ready(pool) {
                case.switch.classify_parked(
                    Arrival::new(on, Link::Nic, case.now),
                    &mut frame,
                    pool,
                );
            }
            assert_eq!(case.is_reset(), !has_listener);
            let syn = Sample::tcp(&at(case.stranger, 999), &at(case.host, 80), SYN);
            assert_eq!(
                case.verdict(Link::Nic, syn.frame()) == Verdict::Parked,
                has_listener
            );
        });
    }
}

#[test]
fn a_service_goes_before_the_kernel_but_cannot_touch_its_connections() {
    for_both_versions(|mut case| {
        let service = case.stack(1000, 1);
        case.claim(Link::Kernel, tcp(case.any, 80));
        assert!(case.try_claim(service, tcp(case.any, 80)).is_err());
        case.listen(service, INHERITED);
        assert_eq!(
            (case.wire(80, ACK), case.send(Link::Kernel, 80, ACK)),
            (TO_KERNEL, OUT)
        );
        assert_eq!(
            [ACK, RST].map(|it| case.send(service, 80, it)),
            [SPOOFED; 2]
        );

        assert_eq!(case.wire(80, SYN), Ok(service));
        assert_eq!(case.give_back(service, SYN), TO_KERNEL);
        case.peer_connects(service, 80);
        case.stop_listening(service);
        let syn = Sample::tcp(&at(case.stranger, 999), &at(case.host, 80), SYN);
        assert_eq!(
            (case.arrives(&syn), case.wire(80, ACK)),
            (TO_KERNEL, Ok(service))
        );
    });
}
