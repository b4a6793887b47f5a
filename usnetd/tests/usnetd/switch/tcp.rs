//! The kernel's TCP flows: flags, windows and endings.

use super::*;

const OUT_OF_WINDOW: Outcome = Err(DropReason::OutOfWindow);

#[test]
fn a_syn_is_answered_only_with_its_own_number() {
    for_both_versions(|mut case| {
        case.send(Link::Kernel, 1, SYN).unwrap();
        for flags in [SYN | ACK, RST | ACK] {
            for wrong in [100, 102] {
                assert_eq!(
                    case.arrives(&case.inbound(1, flags).numbers(500, wrong)),
                    OUT_OF_WINDOW
                );
            }
        }
        assert_eq!(case.wire(1, RST), OUT_OF_WINDOW);
        assert_eq!(
            case.arrives(&case.inbound(1, ACK).payload(b"early")),
            OUT_OF_WINDOW
        );
        // From a peer that still has the tuple's last connection.
        assert_eq!(case.arrives(&case.inbound(1, ACK).numbers(7, 7)), TO_KERNEL);
        assert_eq!(case.wire(1, RST | ACK), TO_KERNEL);
    });
}

#[test]
fn segments_must_lie_in_the_scaled_window_wherever_the_numbers_wrap() {
    for_both_versions(|mut case| {
        for (port, first, peer_scales) in [(1, 0, true), (2, u32::MAX - 1000, true), (3, 0, false)]
        {
            let scaled = |sample| Sample {
                options: vec![1, 3, 3, 4],
                ..sample
            };
            let next = first.wrapping_add(1);
            case.classify(Link::Kernel, scaled(case.outbound(port, SYN)).frame())
                .unwrap();
            let syn_ack = case.inbound(port, SYN | ACK).numbers(first, 101);
            case.arrives(&if peer_scales {
                scaled(syn_ack)
            } else {
                syn_ack
            })
            .unwrap();
            let ack = case
                .outbound(port, ACK)
                .numbers(101, next)
                .payload(&[0; 50]);
            case.classify(Link::Kernel, ack.frame()).unwrap();

            let window = if peer_scales { 65_535 << 4 } else { 65_535 };
            for (offset, acknowledged, expected) in [
                (0, 101, TO_KERNEL),
                (window, 151, TO_KERNEL),
                (-window, 151, TO_KERNEL),
                (window + 2, 151, OUT_OF_WINDOW),
                (-window - 2, 151, OUT_OF_WINDOW),
                (0, 152, OUT_OF_WINDOW),
                (0, 151_u32.wrapping_sub(2_000_000), OUT_OF_WINDOW),
            ] {
                let segment = case
                    .inbound(port, ACK)
                    .numbers(next.wrapping_add_signed(offset), acknowledged);
                assert_eq!(
                    case.arrives(&segment),
                    expected,
                    "{port} {offset} {acknowledged}"
                );
            }
        }
    });
}

#[test]
fn only_the_exact_reset_closes_a_flow() {
    for_both_versions(|mut case| {
        for (port, sequence, passes, later) in [
            (1, 1 << 30, OUT_OF_WINDOW, TO_KERNEL),
            (2, 600, TO_KERNEL, TO_KERNEL),
            (3, 501, TO_KERNEL, UNSOLICITED),
        ] {
            case.kernel_connects(port);
            assert_eq!(
                case.arrives(&case.inbound(port, RST).numbers(sequence, 0)),
                passes
            );
            case.now += 30;
            assert_eq!(case.wire(port, ACK), later);
        }
    });
}

#[test]
fn an_open_connection_lasts_days_and_a_closed_one_minutes() {
    for_both_versions(|mut case| {
        (1..=2).for_each(|port| case.kernel_connects(port));
        case.send(Link::Kernel, 2, FIN | ACK).unwrap();
        case.wire(2, FIN | ACK).unwrap();
        case.now += 119;
        assert_eq!(case.wire(2, FIN | ACK), TO_KERNEL);
        case.now += 120;
        assert_eq!(case.wire(2, FIN | ACK), UNSOLICITED);
        case.now += 4 * 24 * 3600;
        assert_eq!(case.wire(1, ACK), TO_KERNEL);
    });
}

#[test]
fn a_tuple_in_time_wait_is_opened_again_with_new_numbers() {
    for_both_versions(|mut case| {
        case.kernel_connects(1);
        case.send(Link::Kernel, 1, FIN | ACK).unwrap();
        case.wire(1, FIN | ACK).unwrap();
        case.classify(
            Link::Kernel,
            case.outbound(1, SYN).numbers(1 << 30, 0).frame(),
        )
        .unwrap();
        assert_eq!(case.wire(1, SYN | ACK), OUT_OF_WINDOW);
        let syn_ack = case.inbound(1, SYN | ACK).numbers(1 << 31, (1 << 30) + 1);
        assert_eq!(case.arrives(&syn_ack), TO_KERNEL);
    });
}

#[test]
fn a_connection_is_picked_up_in_mid_stream_but_no_flow_opens_a_listening_port() {
    for_both_versions(|mut case| {
        case.send(Link::Kernel, 22, ACK).unwrap();
        assert_eq!(
            case.arrives(&case.inbound(22, ACK).numbers(1 << 29, 1 << 29)),
            TO_KERNEL
        );
        assert_eq!(
            case.verdict(Link::Nic, case.inbound(22, SYN).frame()),
            Verdict::Drop(DropReason::Unsolicited)
        );
        case.send(Link::Kernel, 22, RST).unwrap();
        assert_eq!(
            case.verdict(Link::Nic, case.inbound(22, SYN).frame()),
            Verdict::Answer { refuses: true }
        );
    });
}

#[test]
fn both_ends_may_open_at_once() {
    for_both_versions(|mut case| {
        case.send(Link::Kernel, 1, SYN).unwrap();
        assert_eq!(case.wire(1, SYN), TO_KERNEL);
        case.send(Link::Kernel, 1, SYN | ACK).unwrap();
        assert_eq!(case.wire(1, SYN | ACK), TO_KERNEL);
        case.send(Link::Kernel, 1, ACK).unwrap();
        assert_eq!(
            (case.wire(1, ACK), case.wire(1, SYN)),
            (TO_KERNEL, UNSOLICITED)
        );
    });
}

#[test]
fn a_claim_takes_a_tuple_from_the_kernel_only_once_the_kernel_is_done() {
    for_both_versions(|mut case| {
        case.kernel_connects(80);
        case.claim(ALICE, tcp(case.any, 80));
        assert_eq!(case.send(ALICE, 80, SYN), SPOOFED);
        assert_eq!(case.wire(80, SYN), UNSOLICITED);
        assert_eq!(case.wire(80, RST), TO_KERNEL);
        assert_eq!(
            (case.wire(80, SYN), case.wire(80, ACK)),
            (Ok(ALICE), Ok(ALICE))
        );
    });
}

#[test]
fn no_blind_segment_ends_an_adopted_flow() {
    for_both_versions(|mut case| {
        let tuple = parse_ip(&case.outbound(1, ACK).frame()).outbound();
        case.switch.sync_kernel_flows(
            &[KernelConnection {
                tuple,
                timeout: 9000,
                has_socket: false,
                is_time_wait: false,
            }],
            true,
            case.now,
        );
        for flags in [RST, FIN | ACK] {
            assert_eq!(
                case.arrives(&case.inbound(1, flags).numbers(0, 0)),
                TO_KERNEL
            );
        }
        case.now += 8999;
        assert_eq!(case.wire(1, ACK), TO_KERNEL);
    });
}
