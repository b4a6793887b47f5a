//! Who may have a claim, and what it covers.

use usnet_packet::Cidr;

use super::*;

fn code(outcome: Result<(), ClaimError>) -> Option<Code> {
    match outcome {
        Err(ClaimError::Refused(refusal)) => Some(refusal.code),
        _ => None,
    }
}

#[test]
fn a_wildcard_claim_covers_the_hosts_own_addresses_until_it_is_released() {
    for_both_versions(|mut case| {
        case.claim(ALICE, tcp(case.any, 80));
        assert_eq!(
            (case.wire(80, SYN), case.wire(81, SYN)),
            (Ok(ALICE), UNSOLICITED)
        );
        let (mut routed, mut overheard) = (case.inbound(80, SYN), case.inbound(80, SYN));
        routed.to.set_ip(case.stranger);
        overheard.macs.1 = [2; 6];
        for sample in [routed, overheard, case.exchange(80, Kind::Udp)[1].clone()] {
            assert_eq!(case.arrives(&sample), UNSOLICITED);
        }
        assert!(!case.switch.release(id(BOB), &tcp(case.any, 80)));
        assert!(case.switch.release(id(ALICE), &tcp(case.any, 80)));
        assert_eq!(case.wire(80, SYN), UNSOLICITED);
    });
}

#[test]
fn overlapping_claims_go_to_the_first_endpoint_until_it_is_gone() {
    for_both_versions(|mut case| {
        let (any, host) = (case.any, case.host);
        for (port, first, second) in [
            (1, any, any),
            (2, any, host),
            (3, host, any),
            (4, host, host),
        ] {
            case.claim(ALICE, tcp(first, port));
            case.claim(ALICE, tcp(first, port));
            for other in [ALICE_TOO, BOB, ROOT] {
                assert_eq!(
                    case.try_claim(other, tcp(second, port)),
                    Err(ClaimError::Conflict(ALICE))
                );
            }
        }
        case.switch.detach(id(ALICE), case.now);
        case.claim(BOB, tcp(any, 1));
        assert_eq!(case.switch.claims(WIRE).count(), 1);
    });
}

#[test]
fn the_two_ip_versions_of_a_port_are_claimed_apart() {
    let [mut case, other] = cases();
    case.claim(ALICE, tcp(other.any, 80));
    assert_eq!(case.try_claim(BOB, tcp(case.any, 80)), Ok(()));
}

#[test]
fn a_narrowed_claim_wins_but_is_only_for_the_same_user_or_root_to_make() {
    for_both_versions(|mut case| {
        for (port, inner) in [(80, ALICE_TOO), (81, ROOT)] {
            case.claim(ALICE, tcp(case.any, port));
            assert_eq!(
                case.try_claim(BOB, case.narrowed(port)),
                Err(ClaimError::Conflict(ALICE))
            );
            case.claim(inner, case.narrowed(port));
            let mut other = case.inbound(port, SYN);
            other.from.set_port(1000);
            assert_eq!(
                (case.wire(port, ACK), case.arrives(&other)),
                (Ok(inner), Ok(ALICE))
            );
            assert_eq!(case.send(ALICE, port, ACK), SPOOFED);
        }
        // A narrowed claim also keeps another user from claiming the whole port later.
        case.claim(BOB, case.narrowed(82));
        assert_eq!(
            case.try_claim(ALICE, tcp(case.any, 82)),
            Err(ClaimError::Conflict(BOB))
        );
    });
}

#[test]
fn a_port_is_opened_to_the_kernel_for_a_prefix_and_needs_no_flows() {
    for_both_versions(|mut case| {
        let address = Cidr::new(case.peer, if case.peer.is_ipv4() { 24 } else { 64 });
        let remote = Some(Remote {
            address,
            port: None,
        });
        case.claim(
            Link::Kernel,
            Claim {
                remote,
                ..tcp(case.any, 22)
            },
        );
        assert_eq!(case.wire(22, SYN), TO_KERNEL);
        assert_eq!(case.send(Link::Kernel, 22, SYN | ACK), OUT);
        assert_eq!(case.switch.flows.count(), 0);
        let mut stranger = case.inbound(22, SYN);
        stranger.from.set_ip(case.stranger);
        assert_eq!(case.arrives(&stranger), UNSOLICITED);
        assert_eq!(
            case.try_claim(ALICE, case.narrowed(22)),
            Err(ClaimError::Conflict(Link::Kernel))
        );
    });
}

#[test]
fn a_range_is_one_grant_that_covers_each_of_its_ports() {
    for_both_versions(|mut case| {
        let range = |ports| PortRange::new(tcp(case.any, 1), &ports);
        let (free, taken) = (range(1000..=60_000), range(70..=90));
        case.claim(ALICE, tcp(case.any, 80));
        assert_eq!(case.open_to_kernel(taken), Err(ClaimError::Conflict(ALICE)));
        case.open_to_kernel(free).unwrap();
        assert_eq!(case.switch.claims(WIRE).count(), 2);
        assert_eq!(
            [999, 1000, 30_000, 60_000, 60_001].map(|port| case.wire(port, SYN)),
            [UNSOLICITED, TO_KERNEL, TO_KERNEL, TO_KERNEL, UNSOLICITED]
        );
        assert_eq!(
            case.try_claim(ALICE, tcp(case.host, 30_000)),
            Err(ClaimError::Conflict(Link::Kernel))
        );
    });
}

#[test]
fn root_may_claim_a_whole_protocol_or_all_that_nothing_else_matches() {
    for_both_versions(|mut case| {
        let rest = case.attach(Rights::of(0));
        for (link, claim) in [
            (ROOT, whole(Protocol::TCP, case.any)),
            (rest, whole(Protocol::ANY, case.any)),
        ] {
            assert_eq!(code(case.try_claim(ALICE, claim)), Some(Code::Denied));
            case.claim(link, claim);
        }
        case.claim(ALICE, tcp(case.host, 80));
        case.kernel_connects(1);
        assert_eq!(
            [80, 81, 1].map(|port| case.wire(port, ACK)),
            [Ok(ALICE), Ok(ROOT), TO_KERNEL]
        );
        assert_eq!(
            [80, 81, 1].map(|port| case.send(ROOT, port, ACK)),
            [SPOOFED, OUT, SPOOFED]
        );
        let [question, answer] = case.exchange(0, Kind::Raw(47));
        assert_eq!(
            (case.classify(rest, question.frame()), case.arrives(&answer)),
            (OUT, Ok(rest))
        );
    });
}

#[test]
fn invalid_claims_are_refused_and_a_user_has_only_so_many() {
    for_both_versions(|mut case| {
        let ports_of_gre = Claim::port(Protocol(47), case.any, 1);
        for claim in [
            tcp(case.host, 0),
            tcp("::1".parse().unwrap(), 80),
            tcp(case.group, 80),
            ports_of_gre,
        ] {
            assert_eq!(code(case.try_claim(ROOT, claim)), Some(Code::Invalid));
        }
        for port in 1..=32_768 {
            case.claim(ALICE, tcp(case.host, port));
            case.claim(ALICE_TOO, udp(case.host, port));
        }
        assert_eq!(
            code(case.try_claim(ALICE, tcp(case.host, 32_769))),
            Some(Code::Limit)
        );
        case.claim(BOB, tcp(case.host, 32_769));
    });
}

#[test]
fn a_shared_port_is_split_by_flow_and_a_connection_stays_where_it_is() {
    for_both_versions_with_room(|mut case| {
        let (claim, from) = (tcp(case.any, 80), |case: &mut Case, port, flags| {
            let mut sample = case.inbound(80, flags);
            sample.from.set_port(port);
            case.arrives(&sample).unwrap()
        });
        case.switch.claim(id(ALICE), claim, SHARED).unwrap();
        assert!((1..=10).all(|port| from(&mut case, port, ACK) == ALICE));
        assert_eq!(
            case.switch.claim(id(BOB), claim, SHARED),
            Err(ClaimError::Conflict(ALICE))
        );
        assert_eq!(
            case.try_claim(ALICE_TOO, claim),
            Err(ClaimError::Conflict(ALICE))
        );
        case.switch.claim(id(ALICE_TOO), claim, SHARED).unwrap();

        assert!((1..=10).all(|port| from(&mut case, port, ACK) == ALICE));
        let shares: Vec<_> = (1000..2000)
            .map(|port| from(&mut case, port, SYN))
            .collect();
        assert!((400..600).contains(&shares.iter().filter(|&&link| link == ALICE).count()));
        assert!(
            (1000..2000)
                .zip(shares)
                .all(|(port, link)| from(&mut case, port, ACK) == link)
        );
        case.switch.detach(id(ALICE), case.now);
        assert!((1..2000).all(|port| from(&mut case, port, SYN) == ALICE_TOO));
    });
}

#[test]
fn after_a_restart_no_sharer_resets_the_connections_of_another() {
    for_both_versions(|mut case| {
        case.switch.topology[WIRE].take_over(true, case.now);
        case.switch
            .claim(id(ALICE), tcp(case.any, 80), SHARED)
            .unwrap();
        assert_eq!(
            (case.wire(80, ACK), case.send(ALICE, 80, RST)),
            (Ok(ALICE), UNSOLICITED)
        );
        case.switch
            .claim(id(ALICE_TOO), tcp(case.any, 80), SHARED)
            .unwrap();
        assert_eq!(
            (case.send(ALICE_TOO, 80, ACK), case.wire(80, ACK)),
            (OUT, Ok(ALICE_TOO))
        );
    });
}

#[test]
fn no_flow_and_no_other_interface_is_a_way_to_another_users_port() {
    for_both_versions(|mut case| {
        let claim = tcp(case.any, 80);
        case.switch.claim(id(BOB), claim, SHARED).unwrap();
        case.send(BOB, 80, SYN).unwrap();
        case.switch.release(id(BOB), &claim);
        case.claim(ALICE, claim);
        assert_eq!(
            (case.send(BOB, 80, SYN), case.wire(80, SYN)),
            (SPOOFED, Ok(ALICE))
        );

        case.switch.topology.clear_interface(InterfaceId(1));
        for (user, expected) in [(1001, Err(ClaimError::Conflict(ALICE))), (1000, Ok(()))] {
            let there = case
                .switch
                .topology
                .attach(InterfaceId(1), Rights::of(user));
            assert_eq!(
                case.switch.claim(there, claim, Default::default()),
                expected
            );
        }
    });
}

#[test]
fn a_user_joins_64_groups_and_256_endpoints_share_a_claim() {
    let [mut case, _] = cases();
    let joined = (1..100).filter(|&last| {
        case.try_claim(ALICE, udp([233, 252, 0, last].into(), 1))
            .is_ok()
    });
    assert_eq!(joined.count(), 64);
    let shared = (0..300).filter(|_| {
        let endpoint = case.switch.topology.attach(WIRE, Rights::of(0));
        case.switch
            .claim(endpoint, tcp(case.any, 80), SHARED)
            .is_ok()
    });
    assert_eq!(shared.count(), 256);
}

#[test]
fn all_who_share_a_udp_port_may_send_from_it_whoever_has_narrowed_their_claim() {
    for_both_versions(|mut case| {
        let narrowed = Claim {
            protocol: Protocol::UDP,
            ..case.narrowed(5000)
        };
        for (link, claim) in [(ALICE, udp(case.any, 5000)), (ALICE_TOO, narrowed)] {
            case.switch.claim(id(link), claim, SHARED).unwrap();
        }
        let [out, back] = case.exchange(5000, Kind::Udp);
        assert_eq!(case.arrives(&back), Ok(ALICE_TOO));
        assert_eq!(
            [ALICE, ALICE_TOO, BOB].map(|link| case.classify(link, out.frame())),
            [OUT, OUT, SPOOFED]
        );

        case.switch
            .claim(id(ALICE), udp(case.any, 5001), SHARED)
            .unwrap();
        case.switch
            .claim(
                id(ROOT),
                Claim {
                    port: Some(5001),
                    ..narrowed
                },
                SHARED,
            )
            .unwrap();
        assert_eq!(
            case.classify(ALICE, case.exchange(5001, Kind::Udp)[0].frame()),
            SPOOFED
        );
    });
}
