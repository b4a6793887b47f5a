//! What an endpoint may send, and in whose name.

use usnet_packet::TransportChecksum;
use usnet_packet::advertisement;

use super::*;

fn learner(user: u32) -> Rights {
    Rights {
        learns_flows: true,
        ..Rights::of(user)
    }
}

#[test]
fn an_endpoint_sends_only_from_what_it_holds() {
    for_both_versions(|mut case| {
        case.claim(ALICE, tcp(case.any, 80));
        case.claim(BOB, tcp(case.any, 81));
        assert_eq!(
            [80, 81, 82].map(|port| case.send(ALICE, port, ACK)),
            [OUT, SPOOFED, SPOOFED]
        );
        assert_eq!(case.send(ROOT, 82, ACK), SPOOFED);
        let (mut other_mac, mut other_address) = (case.outbound(80, ACK), case.outbound(80, ACK));
        other_mac.macs.0 = PEER_MAC;
        other_address.from.set_ip(case.stranger);
        for sample in [other_mac, other_address] {
            assert_eq!(case.classify(ALICE, sample.frame()), SPOOFED);
        }
        let tagged = reshape::tagged(&case.outbound(80, ACK).frame(), 0x8100, 7);
        assert_eq!(case.classify(ALICE, tagged), Err(DropReason::Vlan));
    });
}

#[test]
fn the_kernel_takes_from_a_claimed_port_only_a_new_connection_on_an_ephemeral_one() {
    for_both_versions(|mut case| {
        case.claim(ALICE, tcp(case.any, 80));
        case.claim(ALICE, udp(case.any, 80));
        let [datagram, answer] = case.exchange(80, Kind::Udp);
        assert_eq!(
            (
                case.classify(Link::Kernel, datagram.frame()),
                case.arrives(&answer)
            ),
            (SPOOFED, Ok(ALICE))
        );
        assert_eq!(
            (case.send(Link::Kernel, 80, ACK), case.wire(80, ACK)),
            (SPOOFED, Ok(ALICE))
        );
        assert_eq!(case.send(Link::Kernel, 80, SYN), SPOOFED);
        case.claim(ALICE, tcp(case.any, 40_000));
        case.send(Link::Kernel, 40_000, SYN).unwrap();
        assert_eq!(case.wire(40_000, SYN), Ok(ALICE));
        case.kernel_connects(40_000);
    });
}

#[test]
fn a_stack_that_learns_gets_ports_that_nobody_has_once_the_supervisor_agrees() {
    for_both_versions(|mut case| {
        let carol = case.attach(learner(1002));
        case.claim(BOB, tcp(case.any, 80));
        case.kernel_connects(40_000);
        case.send(Link::Kernel, 40_002, SYN).unwrap();
        let [gre, _] = case.exchange(0, Kind::Raw(47));
        assert_eq!(case.classify(carol, gre.frame()), SPOOFED);
        assert_eq!(
            [80, 40_000, 40_002].map(|port| case.send(carol, port, SYN)),
            [SPOOFED; 3]
        );

        let Verdict::AuthoriseBind(tuple) = case.verdict(carol, case.outbound(40_001, SYN).frame())
        else {
            panic!("the supervisor was not asked");
        };
        assert_eq!(case.wire(40_001, SYN | ACK), UNSOLICITED);
        case.switch.add_authorised_flow(id(carol), tuple, case.now);
        assert_eq!(
            (case.send(carol, 40_001, SYN), case.wire(40_001, SYN | ACK)),
            (OUT, Ok(carol))
        );
        assert_eq!(
            case.try_claim(BOB, tcp(case.any, 40_001)),
            Err(ClaimError::Conflict(carol))
        );
        case.switch.detach(id(carol), case.now);
        assert_eq!(case.wire(40_001, ACK), UNSOLICITED);
    });
}

#[test]
fn a_user_gets_a_quarter_of_the_flows_and_all_endpoints_half() {
    for_both_versions(|mut case| {
        for (identifiers, user, expected) in
            [(0..50, 1002, 16), (50..100, 1002, 0), (100..150, 0, 16)]
        {
            let link = case.attach(learner(user));
            let sent = identifiers.filter(|&identifier| {
                let [ping, _] = case.exchange(
                    0,
                    Kind::Echo {
                        request: true,
                        identifier,
                    },
                );
                case.classify(link, ping.frame()) == OUT
            });
            assert_eq!(sent.count(), expected);
        }
        case.kernel_connects(1);
    });
}

#[test]
fn an_own_address_needs_root_or_permission_and_no_wildcard_conflicts_with_it() {
    for_both_versions(|mut case| {
        let addresses = vec![case.stranger.into()];
        let carol = case.attach(Rights {
            addresses,
            ..Rights::of(1002)
        });
        for (port, link, allowed) in [(80, BOB, false), (81, ROOT, true), (82, carol, true)] {
            let (mut inbound, mut outbound) = (case.inbound(port, SYN), case.outbound(port, ACK));
            inbound.to.set_ip(case.stranger);
            outbound.from.set_ip(case.stranger);
            assert_eq!(
                case.receivers(link, case.solicitation(HOST_MAC, case.stranger)),
                []
            );
            case.claim(link, tcp(case.stranger, port));
            assert_eq!(case.arrives(&inbound) == Ok(link), allowed);
            assert_eq!(case.classify(link, outbound.frame()) == OUT, allowed);
            let heard = case.receivers(link, case.solicitation(HOST_MAC, case.stranger));
            assert_eq!(heard.contains(&Link::Kernel), allowed);
            assert_eq!(case.try_claim(ALICE, tcp(case.any, port)).is_ok(), allowed);
        }
    });
}

#[test]
fn an_endpoint_with_its_own_mac_gets_its_frames_and_reaches_the_other_local_stacks() {
    for_both_versions(|mut case| {
        case.claim(BOB, tcp(case.any, 80));
        case.claim(Link::Kernel, tcp(case.any, 22));
        let from_own_mac = |case: &Case, source, port| {
            let sample = Sample::tcp(&at(source, 999), &at(case.host, port), SYN);
            Sample {
                macs: (OWN_MAC, HOST_MAC),
                ..sample
            }
            .frame()
        };
        assert_eq!(
            case.classify(ALICE, from_own_mac(&case, case.stranger, 80)),
            SPOOFED
        );
        let reached =
            [80, 22, 23].map(|port| case.classify(ROOT, from_own_mac(&case, case.stranger, port)));
        assert_eq!(reached, [Ok(BOB), TO_KERNEL, UNSOLICITED]);
        assert_eq!(
            case.classify(ROOT, from_own_mac(&case, case.host, 80)),
            SPOOFED
        );
        assert_eq!(
            case.classify(ROOT, case.solicitation(OWN_MAC, case.host)),
            SPOOFED
        );

        for (from, mut sample) in [
            (Link::Nic, case.inbound(1, SYN)),
            (BOB, case.outbound(80, ACK)),
        ] {
            sample.macs.1 = OWN_MAC;
            assert_eq!(case.classify(from, sample.frame()), Ok(ROOT));
        }
        assert_eq!(
            case.receivers(Link::Nic, case.inbound(80, SYN).broadcast().frame()),
            [ROOT]
        );
    });
}

#[test]
fn every_stack_gets_neighbour_messages_and_an_endpoint_cannot_forge_them() {
    for_both_versions(|mut case| {
        let question = case.solicitation(PEER_MAC, case.stranger);
        assert_eq!(
            case.receivers(Link::Nic, question),
            [Link::Kernel, ALICE, ALICE_TOO, BOB, ROOT]
        );
        let question = case.solicitation(HOST_MAC, case.host);
        assert_eq!(
            case.receivers(ALICE, question),
            [Link::Nic, ALICE_TOO, BOB, ROOT]
        );

        let mut elsewhere = case.solicitation(PEER_MAC, case.host);
        elsewhere[6..12].copy_from_slice(&HOST_MAC);
        let as_the_router = advertisement(HOST_MAC, case.peer, None, &mut Pool::default());
        for forged in [
            elsewhere,
            as_the_router,
            case.solicitation(HOST_MAC, case.stranger),
        ] {
            assert_eq!(case.classify(ROOT, reshape::frame_of(&forged)), SPOOFED);
            assert_eq!(case.classify(ALICE, forged), SPOOFED);
        }
        let passed = (0..10_000).filter(|_| {
            case.verdict(BOB, case.solicitation(HOST_MAC, case.host)) == Verdict::Flood
        });
        assert_eq!(passed.count(), 8192);
    });
}

#[test]
fn offload_metadata_cannot_rewrite_a_checked_header_or_multiply_the_work() {
    for_both_versions(|mut case| {
        case.claim(ALICE, tcp(case.any, 80));
        let sample = case.outbound(80, ACK).payload(&[0; 9000]);
        assert_eq!(case.classify(ALICE, sample.segments(1400)), OUT);
        assert_eq!(
            case.classify(ALICE, sample.segments(47)),
            Err(DropReason::BadOffload)
        );
        let mut frame = sample.frame();
        frame.offload = Offload::Partial(TransportChecksum {
            start: 14,
            field: 14,
        });
        assert_eq!(case.classify(ALICE, frame), Err(DropReason::BadOffload));
    });
}

#[test]
fn a_user_causes_only_so_many_tiny_segments_and_copies() {
    for_both_versions(|mut case| {
        for link in [ALICE, ALICE_TOO, BOB] {
            case.claim(link, udp(case.group, 7));
        }
        case.claim(ALICE, udp(case.any, 7));
        let unicast = case.exchange(7, Kind::Udp)[0].clone().payload(&[0; 48_000]);
        let mut multicast = unicast.clone().broadcast();
        multicast.to = SocketAddr::new(case.group, 7);
        for (sample, size, expected) in [
            (&unicast, 48, 32),
            (&multicast, 1400, 1394),
            (&unicast, 1400, 2000),
        ] {
            let passes = |_: &u16| {
                !matches!(
                    case.verdict(ALICE, sample.segments(size)),
                    Verdict::Drop(DropReason::RateLimit)
                )
            };
            assert_eq!((0..2000).filter(passes).count(), expected);
        }
    });
}

#[test]
fn a_multicast_over_the_limit_that_the_kernel_may_not_get_counts_as_that_refusal() {
    let settings = SwitchSettings {
        kernel: false,
        flows: 64,
        ..SwitchSettings::default()
    };
    for mut case in cases_with(settings) {
        case.claim(ALICE, udp(case.any, 7));
        case.claim(BOB, udp(case.group, 8));
        case.claim(Link::Kernel, udp(case.any, 8));
        let sample = Sample::udp(&at(case.host, 7), &at(case.group, 8));
        let sample = sample.outgoing().broadcast().payload(&[0; 48_000]);
        let verdicts =
            Vec::from_iter((0..3000).map(|_| case.verdict(ALICE, sample.segments(1400))));
        assert_eq!(verdicts[0], Verdict::Flood);
        assert_eq!(verdicts[2999], Verdict::Drop(DropReason::NoKernel));
    }
}
