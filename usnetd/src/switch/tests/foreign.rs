//! What the configuration's and the prototype's stacks add: wider claims, flows and addresses.

use super::*;

const ROOT: Rights = Rights {
    root: true,
    learns: true,
};
const OWN_MAC: Mac = [2, 0, 0, 0, 0, 7];

fn root(link: Link) -> Holder {
    Holder { link, user: 0 }
}

#[test]
fn a_port_that_is_opened_to_the_kernel_is_reached_without_flows_and_is_nobody_elses() {
    for_both_versions(|mut case| {
        let from_peer = Some(Remote {
            address: case.peer,
            port: None,
        });
        case.claim(
            Claim {
                remote: from_peer,
                ..tcp(case.any, 22)
            },
            root(Link::Host),
        );
        assert_eq!(case.wire(22, SYN), Ok(Link::Host));
        assert_eq!(case.send(Link::Host, 22, SYN | ACK), Ok(Link::Nic));
        assert_eq!(case.switch.flows().len(), 0);
        let stranger = Sample::tcp(&at(case.stranger, 999), &at(case.host, 22), SYN);
        assert_eq!(case.judge(Link::Nic, &stranger.frame()), UNSOLICITED);
        assert_eq!(
            case.switch.claims.add(case.narrowed(22), ALICE),
            Err(Denied::Held(Link::Host))
        );
    });
}

#[test]
fn a_whole_protocol_takes_what_no_port_does() {
    for_both_versions(|mut case| {
        case.claim(
            Claim {
                port: None,
                ..tcp(case.any, 1)
            },
            root(BOB.link),
        );
        case.claim(tcp(case.host, 80), ALICE);
        assert_eq!(
            (case.wire(80, SYN), case.wire(81, SYN)),
            (TO_ALICE, Ok(BOB.link))
        );
    });
}

#[test]
fn a_narrowed_claim_cannot_lie_in_wait_for_another_users_port() {
    for_both_versions(|mut case| {
        case.claim(case.narrowed(80), ALICE);
        assert_eq!(
            case.switch.claims.add(tcp(case.any, 80), BOB),
            Err(Denied::Held(ALICE.link))
        );
    });
}

#[test]
fn a_stack_that_learns_gets_answers_on_ports_that_nobody_has() {
    for_both_versions(|mut case| {
        let endpoint = case.switch.attach(Rights {
            learns: true,
            root: false,
        });
        case.claim(tcp(case.any, 80), BOB);
        case.kernel_connects(40_000);
        case.send(Link::Host, 40_002, SYN).unwrap();
        let error =
            Sample::echo(&case.host.to_string(), &case.peer.to_string(), false, 1).outgoing();
        assert_eq!(case.judge(ALICE.link, &error.frame()), Err(Reason::Spoofed));
        for port in [80, 40_000, 40_002] {
            assert_eq!(case.send(ALICE.link, port, SYN), Err(Reason::Spoofed));
        }
        assert_eq!(case.send(ALICE.link, 40_001, SYN), Ok(Link::Nic));
        assert_eq!(case.wire(40_001, SYN | ACK), TO_ALICE);
        case.switch.detach(endpoint);
        assert_eq!(case.wire(40_001, ACK), UNSOLICITED);
    });
}

#[test]
fn only_root_has_an_address_of_its_own_and_no_wildcard_is_in_its_way() {
    for_both_versions(|mut case| {
        case.switch.attach(ROOT);
        let to_own = Sample::tcp(&at(case.peer, 999), &at(case.stranger, 80), SYN).frame();
        case.claim(tcp(case.stranger, 80), BOB);
        assert_eq!(case.judge(Link::Nic, &to_own), UNSOLICITED);
        case.switch.claims.remove_all(BOB.link);
        case.claim(tcp(case.any, 80), BOB);
        case.claim(tcp(case.stranger, 80), root(ALICE.link));
        assert_eq!(
            (case.judge(Link::Nic, &to_own), case.wire(80, SYN)),
            (TO_ALICE, Ok(BOB.link))
        );
    });
}

#[test]
fn a_station_gets_its_frames_and_broadcasts_and_meets_the_host_within_the_switch() {
    for_both_versions(|mut case| {
        case.switch.attach(ROOT);
        case.switch.attach(Rights::default());
        case.claim(tcp(case.any, 80), BOB);
        let mut to_host = Sample::tcp(&at(case.stranger, 999), &at(case.host, 80), SYN);
        to_host.macs = (OWN_MAC, HOST_MAC);
        assert_eq!(case.judge(BOB.link, &to_host.frame()), Err(Reason::Spoofed));
        assert_eq!(case.judge(ALICE.link, &to_host.frame()), Ok(BOB.link));

        let mut inbound = case.inbound(1, SYN);
        inbound.macs.1 = OWN_MAC;
        assert_eq!(case.judge(Link::Nic, &inbound.frame()), TO_ALICE);
        inbound.macs.1 = [0xff; 6];
        assert_eq!(
            case.switch.judge(Link::Nic, &inbound.frame(), 0),
            Verdict::Flood(Audience::Stations)
        );
        assert!(
            case.switch
                .audience(Audience::Stations, Link::Nic)
                .eq([ALICE.link])
        );
        assert!(case.switch.audience(Audience::All, BOB.link).eq([
            Link::Nic,
            Link::Host,
            ALICE.link
        ]));
    });
}

#[test]
fn a_further_mac_is_the_hosts_and_a_kernel_that_takes_no_part_gets_nothing() {
    for_both_versions(|mut case| {
        case.switch = Switch::new(vec![HOST_MAC, OWN_MAC], false);
        case.switch.claims.set_addresses(&[case.host]);
        case.claim(tcp(case.any, 80), ALICE);
        let mut inbound = case.inbound(80, SYN);
        inbound.macs.1 = OWN_MAC;
        assert_eq!(case.judge(Link::Nic, &inbound.frame()), TO_ALICE);
        assert_eq!(case.send(Link::Host, 1, SYN), Err(Reason::NoKernel));
        assert_eq!(case.switch.audience(Audience::All, Link::Nic).count(), 0);
    });
}

#[test]
fn an_icmp_error_goes_to_the_endpoint_whose_packet_it_quotes_and_never_to_the_kernel() {
    for_both_versions(|mut case| {
        case.claim(tcp(case.any, 80), ALICE);
        case.kernel_connects(40_000);
        for (port, expected) in [(80, TO_ALICE), (81, UNSOLICITED), (40_000, UNSOLICITED)] {
            let error = Sample::too_big(case.stranger, &case.outbound(port, ACK).frame(), 1300);
            assert_eq!(case.judge(Link::Nic, &error.frame()), expected);
        }
    });
}
