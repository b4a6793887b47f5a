//! What the kernel's flows let in, and for how long.

use usnet_testkit::frames::link_control;

use super::*;

#[test]
fn the_kernel_gets_only_answers_to_what_it_sent() {
    for_both_versions(|mut case| {
        assert_eq!(case.wire(22, SYN), UNSOLICITED);
        assert_eq!(case.wire(40_000, SYN | ACK), UNSOLICITED);
        case.kernel_connects(40_000);
        assert_eq!(case.wire(40_001, ACK), UNSOLICITED);
        let mut stranger = case.inbound(40_000, ACK);
        stranger.from.set_ip(case.stranger);
        assert_eq!(case.arrives(&stranger), UNSOLICITED);
    });
}

#[test]
fn a_reset_an_error_or_an_echo_reply_from_the_kernel_opens_nothing() {
    for_both_versions(|mut case| {
        let [_, datagram] = case.exchange(53, Kind::Udp);
        let error = Sample::too_big(case.host, &datagram.frame(), 1300);
        let [reply, _] = case.exchange(
            0,
            Kind::Echo {
                request: false,
                identifier: 1,
            },
        );
        for sample in [case.outbound(22, RST), error.outgoing(), reply] {
            assert_eq!(case.classify(Link::Kernel, sample.frame()), OUT);
        }
        assert_eq!(case.switch.flows.count(), 0);
    });
}

#[test]
fn a_pinged_peer_may_answer_but_its_own_ping_is_not_for_the_kernel() {
    for_both_versions(|mut case| {
        let echo = |case: &Case, request, identifier| {
            case.exchange(
                0,
                Kind::Echo {
                    request,
                    identifier,
                },
            )
        };
        case.classify(Link::Kernel, echo(&case, true, 0)[0].frame())
            .unwrap();
        assert_eq!(case.arrives(&echo(&case, false, 0)[1]), TO_KERNEL);
        assert_eq!(case.arrives(&echo(&case, false, 1)[1]), UNSOLICITED);
        let ping = echo(&case, true, 0)[1].frame();
        assert_eq!(
            case.verdict(Link::Nic, ping),
            Verdict::Answer { refuses: false }
        );
    });
}

#[test]
fn each_kind_of_flow_ends_on_its_timer() {
    for_both_versions(|mut case| {
        let (udp, gre) = (case.exchange(1, Kind::Udp), case.exchange(0, Kind::Raw(47)));
        for ([question, answer], first, later) in [(udp, 30, 120), (gre, 600, 600)] {
            for (waits, last) in [(vec![first - 1, later - 1], later), (vec![], first)] {
                case.classify(Link::Kernel, question.frame()).unwrap();
                for wait in waits {
                    case.now += wait;
                    assert_eq!(case.arrives(&answer), TO_KERNEL);
                }
                case.now += last;
                assert!(!case.switch.sweep(case.now));
                assert_eq!(case.arrives(&answer), UNSOLICITED);
            }
        }
    });
}

#[test]
fn the_ports_of_sctp_tell_its_flows_apart() {
    for_both_versions(|mut case| {
        let [question, answer] = case.exchange(0, Kind::Raw(132));
        let header = |from, to| [0, from, 0, to, 0, 0, 0, 0, 0, 0, 0, 0];
        case.classify(Link::Kernel, question.payload(&header(1, 2)).frame())
            .unwrap();
        assert_eq!(
            case.arrives(&answer.clone().payload(&header(2, 1))),
            TO_KERNEL
        );
        assert_eq!(case.arrives(&answer.payload(&header(2, 3))), UNSOLICITED);
    });
}

#[test]
fn a_flow_lives_while_the_kernel_reports_it_and_only_adoption_makes_one() {
    for_both_versions(|mut case| {
        let [question, answer] = case.exchange(1, Kind::Udp);
        let tuple = parse_ip(&question.frame()).outbound();
        let list = [KernelConnection {
            tuple,
            timeout: 60,
            has_socket: false,
            is_time_wait: false,
        }];
        case.switch.sync_kernel_flows(&list, false, case.now);
        assert_eq!(case.arrives(&answer), UNSOLICITED);
        case.switch.sync_kernel_flows(&list, true, case.now);
        for _ in 0..1000 {
            case.now += 20;
            case.switch.sync_kernel_flows(&list, false, case.now);
        }
        assert_eq!(case.arrives(&answer), TO_KERNEL);
    });
}

#[test]
fn an_answer_may_come_by_another_interface() {
    for_both_versions(|mut case| {
        let (other, [question, answer]) = (InterfaceId(1), case.exchange(1, Kind::Udp));
        case.switch.topology.clear_interface(other);
        let pool = &mut Pool::default();
        case.switch.classify(
            Arrival::new(other, Link::Kernel, case.now),
            &mut question.frame(),
            pool,
        );
        assert_eq!(case.arrives(&answer), TO_KERNEL);
    });
}

#[test]
fn a_full_table_gives_up_unanswered_flows_and_never_an_established_one() {
    for_both_versions(|mut case| {
        (1..=60).for_each(|port| case.kernel_connects(port));
        for port in 1000..2000 {
            assert_eq!(case.send(Link::Kernel, port, SYN), OUT);
        }
        (61..=64).for_each(|port| case.kernel_connects(port));
        assert_eq!(
            case.send(Link::Kernel, 65, SYN),
            Err(DropReason::FlowTableFull)
        );
        assert!((1..=64).all(|port| case.wire(port, ACK) == TO_KERNEL));
    });
}

#[test]
fn an_icmp_error_goes_to_the_stack_whose_live_flow_or_claim_it_quotes() {
    for_both_versions(|mut case| {
        case.claim(ALICE, tcp(case.any, 80));
        case.claim(Link::Kernel, tcp(case.any, 22));
        case.kernel_connects(1);
        let [ping, _] = case.exchange(
            0,
            Kind::Echo {
                request: true,
                identifier: 7,
            },
        );
        let [datagram, _] = case
            .exchange(2, Kind::Udp)
            .map(|sample| sample.payload(&[0; 64]));
        for sample in [&ping, &datagram] {
            case.classify(Link::Kernel, sample.frame()).unwrap();
        }
        let error =
            |case: &Case, cause: &Sample| Sample::too_big(case.stranger, &cause.frame(), 1300);
        let about_a_fragment =
            error(&case, &datagram).payload(&reshape::fragment(&datagram.frame(), 1, 0..16)[14..]);
        assert_eq!(case.arrives(&about_a_fragment), TO_KERNEL);
        for (cause, expected) in [
            (case.outbound(80, ACK), Ok(ALICE)),
            (case.outbound(22, ACK), TO_KERNEL),
            (case.outbound(1, ACK), TO_KERNEL),
            (case.outbound(1, ACK).numbers(1 << 30, 0), UNSOLICITED),
            (case.outbound(81, ACK), UNSOLICITED),
            (ping, TO_KERNEL),
            (datagram.clone(), TO_KERNEL),
        ] {
            assert_eq!(case.arrives(&error(&case, &cause)), expected, "{cause:?}");
        }
        case.now += 30;
        assert_eq!(case.arrives(&error(&case, &datagram)), UNSOLICITED);
    });
}

#[test]
fn not_even_an_open_port_gets_the_kernel_a_damaged_segment() {
    for_both_versions(|mut case| {
        case.claim(Link::Kernel, tcp(case.any, 22));
        let mut frame = case.inbound(22, ACK).payload(b"data").frame();
        *frame.last_mut().unwrap() ^= 1;
        assert_eq!(
            case.classify(Link::Nic, frame),
            Err(DropReason::BadChecksum)
        );
        let with_options = |options: &[u8]| Sample {
            options: options.into(),
            ..case.inbound(22, SYN)
        };
        let options = [[2, 3, 0, 0], [1, 1, 8, 10], [9, 0, 0, 0], [5, 2, 0, 0]]
            .map(|bytes| with_options(&bytes));
        let flags =
            [0, FIN, SYN | FIN, SYN | RST, FIN | RST | ACK].map(|flags| case.inbound(22, flags));
        for sample in options.iter().chain(&flags) {
            assert_eq!(
                case.arrives(sample),
                Err(DropReason::Malformed),
                "{sample:?}"
            );
        }
        let mut frame = case.inbound(22, ACK).frame();
        frame.offload = Offload::Partial(usnet_packet::TransportChecksum {
            start: 14,
            field: 22,
        });
        assert_eq!(case.classify(Link::Nic, frame), Err(DropReason::Malformed));
    });
}

#[test]
fn impossible_sources_are_dropped() {
    for_both_versions(|mut case| {
        case.claim(ALICE, tcp(case.any, 80));
        let sources = match case.host {
            IpAddr::V4(_) => &["127.0.0.1", "255.255.255.255", "198.51.100.255"][..],
            IpAddr::V6(_) => &["::1", "::ffff:127.0.0.1"],
        };
        let sources = sources.iter().map(|source| source.parse().unwrap());
        for source in sources.chain([case.host, case.any, case.group]) {
            let sample = Sample::tcp(&at(source, 999), &at(case.host, 80), SYN);
            assert_eq!(case.arrives(&sample), Err(DropReason::Martian), "{source}");
        }
    });
}

#[test]
fn dhcp_replies_pass_only_while_their_request_is_outstanding() {
    let [mut case, _] = cases();
    let mut to_offered_address = link_control::dhcp(false, 7);
    (to_offered_address.to, to_offered_address.macs.1) =
        ("198.51.100.50:68".parse().unwrap(), HOST_MAC);
    for (request, reply, other) in [
        (
            link_control::dhcp(true, 7),
            link_control::dhcp(false, 7),
            link_control::dhcp(false, 8),
        ),
        (
            link_control::dhcp(true, 7),
            to_offered_address,
            link_control::dhcp_v6(false, 7),
        ),
        (
            link_control::dhcp_v6(true, 7),
            link_control::dhcp_v6(false, 7),
            link_control::dhcp_v6(false, 8),
        ),
    ] {
        assert_eq!(case.receivers(Link::Nic, reply.frame()), []);
        assert_eq!(case.receivers(Link::Kernel, request.frame()), [Link::Nic]);
        assert_eq!(case.receivers(Link::Nic, reply.frame()), [Link::Kernel]);
        assert_eq!(case.receivers(Link::Nic, other.frame()), []);
        let cut_short = reply
            .clone()
            .payload(&reply.payload[..reply.payload.len() - 2]);
        assert_eq!(case.receivers(Link::Nic, cut_short.frame()), []);
        case.now += 60;
    }
}

#[test]
fn without_host_rings_the_kernel_gets_nothing() {
    let settings = SwitchSettings {
        kernel: false,
        flows: 64,
        ..SwitchSettings::default()
    };
    cases_with(settings).into_iter().for_each(|mut case| {
        assert_eq!(case.send(Link::Kernel, 1, SYN), Err(DropReason::NoKernel));
        assert_eq!(
            case.classify(Link::Nic, link_control::eapol(5)),
            Err(DropReason::NoKernel)
        );
        let question = case.solicitation(PEER_MAC, case.stranger);
        assert_eq!(
            case.receivers(Link::Nic, question),
            [ALICE, ALICE_TOO, BOB, ROOT]
        );
    });
}

#[test]
fn a_claim_ends_the_udp_flow_of_a_kernel_socket_and_not_that_of_a_container() {
    for_both_versions(|mut case| {
        for (port, hops, to, sent) in [
            (40_000, 64, Ok(ALICE), OUT),
            (40_001, 63, TO_KERNEL, SPOOFED),
        ] {
            let [out, back] = case.exchange(port, Kind::Udp);
            let out = out.hops(hops);
            assert_eq!(
                (
                    case.classify(Link::Kernel, out.frame()),
                    case.arrives(&back)
                ),
                (OUT, TO_KERNEL)
            );
            case.claim(ALICE, udp(case.any, port));
            assert_eq!(
                (case.arrives(&back), case.classify(ALICE, out.frame())),
                (to, sent)
            );
        }
    });
}
