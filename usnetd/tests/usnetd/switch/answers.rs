//! What the switch answers itself, and what it does not.

use usnet_packet::{IcmpErrorKind, Transport};

use super::*;

fn ping(case: &Case) -> Sample {
    case.exchange(
        0,
        Kind::Echo {
            request: true,
            identifier: 7,
        },
    )[1]
    .clone()
}

fn is_answered(case: &mut Case, sample: &Sample) -> bool {
    matches!(
        case.verdict(Link::Nic, sample.frame()),
        Verdict::Answer { .. }
    )
}

#[test]
fn a_ping_a_closed_tcp_port_and_a_closed_udp_port_are_answered_as_linux_would() {
    for_both_versions(|mut case| {
        let [reply, _] = case.exchange(
            0,
            Kind::Echo {
                request: false,
                identifier: 7,
            },
        );
        let reset = |flags, sequence, acknowledged| Sample {
            window: 0,
            ..case.outbound(1, flags).numbers(sequence, acknowledged)
        };
        for (sample, expected) in [
            (ping(&case).payload(b"abc"), reply.payload(b"abc")),
            (
                case.inbound(1, SYN).payload(b"abc"),
                reset(RST | ACK, 0, 504),
            ),
            (case.inbound(1, FIN | ACK), reset(RST, 101, 0)),
        ] {
            assert!(is_answered(&mut case, &sample));
            assert_eq!(*case.frame, *expected.frame());
        }
        let datagram = case.exchange(1, Kind::Udp)[1].clone().payload(&[0; 1400]);
        assert!(is_answered(&mut case, &datagram));
        let ip = parse_ip(&case.frame);
        let error = ip.icmp_error(&case.frame).unwrap();
        assert!(ip.transport == Transport::Icmp && ip.has_valid_checksum(&case.frame));
        assert_eq!(
            error.kind,
            IcmpErrorKind::Undeliverable(nix::errno::Errno::ECONNREFUSED)
        );
        assert_eq!(error.tuple, parse_ip(&datagram.frame()).outbound());
        assert_eq!(
            case.frame.len() - 14,
            if case.host.is_ipv4() { 576 } else { 1280 }
        );
    });
}

#[test]
fn no_broadcast_error_reset_or_damaged_packet_is_answered_and_nothing_when_silent() {
    for_both_versions(|mut case| {
        let answerable = [
            ping(&case),
            case.inbound(1, SYN),
            case.exchange(1, Kind::Udp)[1].clone(),
        ];
        for sample in answerable.clone() {
            let (mut to_group, mut to_another, mut from_all) =
                (sample.clone(), sample.clone(), sample.clone());
            to_group.to.set_ip(case.group);
            to_another.to.set_ip(case.stranger);
            from_all.macs.0 = [0xff; 6];
            let mut damaged = sample.frame();
            *damaged.last_mut().unwrap() ^= 1;
            assert_eq!(
                case.classify(Link::Nic, damaged),
                Err(DropReason::BadChecksum)
            );
            for sample in [to_group, to_another, from_all, sample.broadcast()] {
                assert!(!is_answered(&mut case, &sample), "{sample:?}");
            }
        }
        let error = Sample::too_big(case.peer, &case.outbound(1, ACK).frame(), 1300);
        for sample in [error, case.inbound(1, RST)] {
            assert!(!is_answered(&mut case, &sample));
        }
        case.switch.topology.is_silent = true;
        assert!(
            !answerable
                .iter()
                .any(|sample| is_answered(&mut case, sample))
        );
    });
}

#[test]
fn answers_are_limited_for_each_peer_and_in_all() {
    let [mut case, _] = cases();
    let mut sample = ping(&case);
    assert_eq!(
        (0..2000)
            .filter(|_| is_answered(&mut case, &sample))
            .count(),
        1000
    );
    let others = (0..20_000).filter(|number| {
        sample
            .from
            .set_ip([203, 0, 113, (number % 250) as u8].into());
        is_answered(&mut case, &sample)
    });
    assert_eq!(others.count(), 9000);
    case.now += 1;
    assert!(is_answered(&mut case, &sample));
}

#[test]
fn no_connection_is_reset_while_its_service_may_be_on_its_way_back() {
    for_both_versions(|mut case| {
        for inherited in [false, true] {
            case.switch.topology[WIRE].take_over(inherited, case.now);
            let probes = [case.inbound(1, SYN), case.inbound(1, ACK)];
            for (wait, expected) in [(0, [false; 2]), (5, [!inherited, false]), (1, [true; 2])] {
                case.now += wait;
                assert_eq!(
                    probes.each_ref().map(|probe| is_answered(&mut case, probe)),
                    expected
                );
            }
        }
    });
}

#[test]
fn the_peers_of_a_dead_endpoint_are_reset_whichever_addresses_it_had() {
    for_both_versions(|mut case| {
        case.claim(BOB, tcp(case.any, 79));
        case.switch.topology[WIRE].take_over(false, case.now);
        let [service, addressed, with_own_mac] =
            [1000, 0, 0].map(|user| case.attach(Rights::of(user)));
        case.claim(service, tcp(case.any, 80));
        case.claim(addressed, tcp(case.stranger, 81));
        let [shared, mut own, mut to_own_mac] = [80, 81, 82].map(|port| case.inbound(port, ACK));
        own.to.set_ip(case.stranger);
        to_own_mac.macs.1 = OWN_MAC;
        let mut announcement = case.outbound(1, ACK);
        announcement.macs.0 = OWN_MAC;
        announcement.from.set_ip(case.any);
        case.verdict(with_own_mac, announcement.frame());
        for (link, segment) in [
            (service, shared),
            (addressed, own),
            (with_own_mac, to_own_mac),
        ] {
            assert_eq!(case.arrives(&segment), Ok(link));
            case.switch.detach(id(link), case.now);
            assert!(is_answered(&mut case, &segment), "{link}");
        }
        // Bob was attached before the takeover, so he may be detaching only to attach again.
        case.switch.detach(id(BOB), case.now);
        let segment = case.inbound(79, ACK);
        assert!(!is_answered(&mut case, &segment));
    });
}

#[test]
fn an_endpoint_may_refuse_a_datagram_for_its_own_port_and_send_no_other_error() {
    for_both_versions(|mut case| {
        case.claim(ALICE, udp(case.any, 5000));
        let cause = Sample::udp(&at(case.peer, 999), &at(case.host, 5000)).frame();
        let [kind, code] = if case.host.is_ipv4() { [3, 3] } else { [1, 4] };
        let refusal =
            Sample::icmp_error(case.host, &cause, [kind, code, 0, 0, 0, 0, 0, 0]).outgoing();
        assert_eq!(case.classify(ALICE, refusal.frame()), OUT);
        assert_eq!(case.classify(BOB, refusal.frame()), SPOOFED);
        let too_big = Sample::too_big(case.host, &cause, 1300).outgoing();
        assert_eq!(case.classify(ALICE, too_big.frame()), SPOOFED);
    });
}
