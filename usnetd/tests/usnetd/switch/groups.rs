//! Broadcasts, multicasts and link control: IGMP, MLD, router advertisements and EAPOL.

use usnet_testkit::frames::link_control;

use super::*;

const EVERYONE: [Link; 5] = [Link::Kernel, ALICE, ALICE_TOO, BOB, ROOT];

fn to_group(case: &Case, group: IpAddr, port: u16) -> Frame {
    Sample::udp(&at(case.peer, 999), &at(group, port))
        .broadcast()
        .frame()
}

#[test]
fn a_multicast_goes_to_all_who_have_the_port_or_have_joined() {
    for_both_versions(|mut case| {
        let group = case.group;
        assert_eq!(case.receivers(Link::Nic, to_group(&case, group, 5000)), []);
        case.claim(ALICE, udp(case.any, 5000));
        case.claim(ALICE_TOO, udp(group, 5000));
        case.claim(BOB, udp(group, 5000));
        case.claim(BOB, udp(case.host, 5001));
        case.claim(ROOT, whole(Protocol::ANY, case.any));
        case.claim(Link::Kernel, udp(case.any, 5353));
        for (port, expected) in [
            (5000, &[ALICE, ALICE_TOO, BOB][..]),
            (5001, &[ROOT]),
            (5353, &[Link::Kernel]),
        ] {
            assert_eq!(
                case.receivers(Link::Nic, to_group(&case, group, port)),
                expected
            );
        }
        let own = Sample::udp(&at(case.host, 5000), &at(group, 5000))
            .outgoing()
            .broadcast();
        assert_eq!(
            case.receivers(ALICE, own.frame()),
            [Link::Nic, ALICE_TOO, BOB]
        );
        assert!(
            case.switch
                .claims(WIRE)
                .groups()
                .all(|joined| joined == group)
        );
    });
}

#[test]
fn a_broadcast_reaches_the_kernel_only_where_that_is_allowed() {
    let [mut case, _] = cases();
    case.claim(ALICE, udp(case.any, 5000));
    case.claim(Link::Kernel, udp(case.any, 67));
    case.classify(Link::Kernel, case.exchange(53, Kind::Udp)[0].frame())
        .unwrap();
    for address in [[255; 4], [198, 51, 100, 255]] {
        for (port, expected) in [(5000, &[ALICE][..]), (67, &[Link::Kernel]), (53, &[])] {
            assert_eq!(
                case.receivers(Link::Nic, to_group(&case, address.into(), port)),
                expected
            );
        }
    }
    assert_eq!(
        case.receivers(Link::Nic, link_control::dhcp(true, 1).frame()),
        [Link::Kernel]
    );
    // A unicast packet in a broadcast frame.
    assert_eq!(
        case.receivers(Link::Nic, to_group(&case, case.host, 53)),
        []
    );
}

#[test]
fn queries_and_router_advertisements_pass_only_from_the_link_and_well_formed() {
    let [mut case, _] = cases();
    for (query, routed) in link_control::membership_queries(1)
        .into_iter()
        .zip(link_control::membership_queries(63))
    {
        let mut damaged = reshape::frame_of(&query);
        *damaged.last_mut().unwrap() ^= 1;
        assert_eq!(case.receivers(Link::Nic, query), EVERYONE);
        assert_eq!(case.receivers(Link::Nic, routed), []);
        assert_eq!(case.receivers(Link::Nic, damaged), []);
    }
    let mtu = [5, 1, 0, 0, 0, 0, 5, 220];
    assert_eq!(
        case.receivers(Link::Nic, link_control::router_advertisement(&mtu).frame()),
        EVERYONE
    );
    let good = link_control::router_advertisement(&mtu);
    let global = Sample {
        from: "[2001:db8::2]:0".parse().unwrap(),
        ..good.clone()
    };
    let options = [
        [5, 0, 0, 0, 0, 0, 0, 0],
        [5, 2, 0, 0, 0, 0, 0, 0],
        [3, 1, 64, 0, 0, 0, 0, 0],
    ];
    let bad = options.map(|option| link_control::router_advertisement(&option));
    for sample in bad.into_iter().chain([good.clone().hops(254), global]) {
        assert_eq!(
            case.arrives(&sample),
            Err(DropReason::Malformed),
            "{sample:?}"
        );
    }
    let mut to_be_cut = good.frame();
    let place = usnet_packet::TransportChecksum {
        start: 62,
        field: 6,
    };
    to_be_cut.offload = Offload::Segments(place, 4.try_into().unwrap());
    assert_eq!(
        case.classify(Link::Nic, to_be_cut),
        Err(DropReason::BadOffload)
    );
    let alone = reshape::fragment(&good.frame(), 1, 0..1000);
    assert_eq!(
        case.classify(Link::Nic, alone),
        Err(DropReason::BadFragment)
    );
}

#[test]
fn eapol_is_for_the_kernel_alone() {
    let [mut case, _] = cases();
    assert_eq!(case.classify(Link::Nic, link_control::eapol(5)), TO_KERNEL);
    assert_eq!(
        case.classify(Link::Nic, link_control::eapol(6)),
        Err(DropReason::Malformed)
    );
    assert_eq!(case.classify(Link::Kernel, link_control::eapol(5)), OUT);
    assert!(case.classify(ALICE, link_control::eapol(5)).is_err());
}

#[test]
fn what_the_kernel_loops_back_for_an_endpoint_goes_no_further() {
    for_both_versions(|mut case| {
        case.claim(ALICE, udp(case.any, 5000));
        let copy = Sample::udp(&at(case.host, 5000), &at(case.group, 5000));
        let outcome = case.classify(Link::Kernel, copy.outgoing().broadcast().frame());
        assert_eq!(outcome, Err(DropReason::Looped));
    });
}

#[test]
fn a_multicast_that_is_for_this_host_only_crosses_no_wire() {
    let [_, mut case] = cases();
    let local = "ff01::db8:0:1".parse().unwrap();
    case.claim(ALICE, udp(case.any, 5000));
    case.claim(BOB, udp(case.any, 5001));
    for (group, hops) in [(case.group, 0), (local, 1)] {
        let own = Sample::udp(&at(case.host, 5000), &at(group, 5001)).hops(hops);
        assert_eq!(
            case.receivers(ALICE, own.outgoing().broadcast().frame()),
            [BOB]
        );
    }
    assert_eq!(
        case.classify(Link::Nic, to_group(&case, local, 5001)),
        Err(DropReason::Martian)
    );
}
