//! The switch's rules, each for both IP versions.

use std::net::{IpAddr, SocketAddr};

use usnet_devices::control::{Claim, Code, Protocol, Remote};
use usnet_devices::packet::{TcpFlags, solicitation};
use usnet_devices::testing::{HOST_MAC, PEER_MAC, Sample};
use usnet_devices::{Offload, Pool, TransportChecksum};

use super::*;

const SYN: u8 = TcpFlags::SYN;
const ACK: u8 = TcpFlags::ACK;
const ALICE: Holder = Holder {
    link: Link::Endpoint(EndpointId(0)),
    user: 1000,
};
const BOB: Holder = Holder {
    link: Link::Endpoint(EndpointId(1)),
    user: 1001,
};
const TO_ALICE: Result<Link, Reason> = Ok(ALICE.link);
const UNSOLICITED: Result<Link, Reason> = Err(Reason::Unsolicited);

/// A switch, and the addresses of one IP version.
struct Case {
    switch: Switch,
    host: IpAddr,
    peer: IpAddr,
    stranger: IpAddr,
    any: IpAddr,
    now: Seconds,
}

fn for_both_versions(test: impl Fn(Case)) {
    let versions = [
        ["198.51.100.1", "198.51.100.2", "203.0.113.9", "0.0.0.0"],
        ["2001:db8::1", "2001:db8::2", "2001:db8:1::9", "::"],
    ]
    .map(|addresses| addresses.map(|address| address.parse().unwrap()));
    for [host, peer, stranger, any] in versions {
        let mut switch = Switch::new(vec![HOST_MAC], true);
        switch
            .claims
            .set_addresses(&[versions[1][0], versions[0][0]]);
        test(Case {
            switch,
            host,
            peer,
            stranger,
            any,
            now: 0,
        });
    }
}

fn at(address: IpAddr, port: u16) -> String {
    SocketAddr::new(address, port).to_string()
}

fn tcp(address: IpAddr, port: u16) -> Claim {
    Claim::port(Protocol::TCP, address, port)
}

impl Case {
    fn judge(&mut self, from: Link, frame: &Frame) -> Result<Link, Reason> {
        match self.switch.judge(from, frame, self.now) {
            Verdict::Forward { to, .. } => Ok(to),
            Verdict::Drop(reason) => Err(reason),
            Verdict::Flood(_) => panic!("flooded {frame:?}"),
        }
    }

    fn inbound(&self, port: u16, flags: u8) -> Sample {
        Sample::tcp(&at(self.peer, 999), &at(self.host, port), flags)
    }

    fn outbound(&self, port: u16, flags: u8) -> Sample {
        Sample::tcp(&at(self.host, port), &at(self.peer, 999), flags).outgoing()
    }

    fn wire(&mut self, port: u16, flags: u8) -> Result<Link, Reason> {
        self.judge(Link::Nic, &self.inbound(port, flags).frame())
    }

    fn send(&mut self, from: Link, port: u16, flags: u8) -> Result<Link, Reason> {
        self.judge(from, &self.outbound(port, flags).frame())
    }

    fn kernel_connects(&mut self, port: u16) {
        assert_eq!(self.send(Link::Host, port, SYN), Ok(Link::Nic));
        assert_eq!(self.wire(port, SYN | ACK), Ok(Link::Host));
    }

    fn claim(&mut self, claim: Claim, holder: Holder) {
        self.switch.claims.add(claim, holder).unwrap();
    }

    fn narrowed(&self, port: u16) -> Claim {
        Claim {
            remote: Some(Remote {
                address: self.peer,
                port: Some(999),
            }),
            ..tcp(self.host, port)
        }
    }
}

#[test]
fn the_kernel_gets_only_answers_to_what_it_sent() {
    for_both_versions(|mut case| {
        assert_eq!(case.wire(22, SYN), UNSOLICITED);
        assert_eq!(case.wire(40_000, SYN | ACK), UNSOLICITED);
        case.kernel_connects(40_000);
        assert_eq!(case.wire(40_001, ACK), UNSOLICITED);
        let stranger = Sample::tcp(&at(case.stranger, 999), &at(case.host, 40_000), ACK);
        assert_eq!(case.judge(Link::Nic, &stranger.frame()), UNSOLICITED);
    });
}

#[test]
fn no_flow_lets_a_connection_request_reach_the_kernel() {
    for_both_versions(|mut case| {
        case.send(Link::Host, 22, ACK).unwrap();
        assert_eq!(case.wire(22, SYN), UNSOLICITED);
        assert_eq!(case.wire(22, ACK), Ok(Link::Host));
    });
}

#[test]
fn a_reset_from_the_kernel_opens_nothing() {
    for_both_versions(|mut case| {
        assert_eq!(case.send(Link::Host, 22, TcpFlags::RST), Ok(Link::Nic));
        assert_eq!(case.wire(22, ACK), UNSOLICITED);
    });
}

#[test]
fn a_pinged_peer_may_answer_but_not_ping_back() {
    for_both_versions(|mut case| {
        let (host, peer) = (case.host.to_string(), case.peer.to_string());
        case.judge(
            Link::Host,
            &Sample::echo(&host, &peer, true, 0).outgoing().frame(),
        )
        .unwrap();
        let mut arrives =
            |request, id| case.judge(Link::Nic, &Sample::echo(&peer, &host, request, id).frame());
        assert_eq!(arrives(false, 0), Ok(Link::Host));
        assert_eq!(arrives(false, 1), UNSOLICITED);
        assert_eq!(arrives(true, 0), UNSOLICITED);
    });
}

#[test]
fn an_open_connection_outlives_a_closed_one_and_a_datagram() {
    for_both_versions(|mut case| {
        case.kernel_connects(1);
        case.kernel_connects(2);
        case.send(Link::Host, 2, TcpFlags::FIN | ACK).unwrap();
        case.wire(2, TcpFlags::FIN | ACK).unwrap();
        let (host, peer) = (at(case.host, 3), at(case.peer, 53));
        case.judge(Link::Host, &Sample::udp(&host, &peer).outgoing().frame())
            .unwrap();
        let answer = Sample::udp(&peer, &host).frame();
        case.now = 29;
        assert_eq!(case.judge(Link::Nic, &answer), Ok(Link::Host));
        case.now = 3600;
        assert_eq!(case.judge(Link::Nic, &answer), UNSOLICITED);
        assert_eq!(case.wire(2, ACK), UNSOLICITED);
        assert_eq!(case.wire(1, ACK), Ok(Link::Host));
        case.switch.expire(case.now);
        assert_eq!(case.switch.flows().len(), 1);
    });
}

#[test]
fn a_full_flow_table_refuses_new_flows_and_keeps_the_old() {
    for_both_versions(|mut case| {
        case.kernel_connects(1);
        let (host, peer) = (at(case.host, 1), at(case.peer, 1));
        let mut frame = Sample::udp(&host, &peer).outgoing().frame();
        let ports = frame.len() - 8;
        for number in 1..flows::MAX_FLOWS as u32 {
            frame[ports..][..4].copy_from_slice(&number.to_be_bytes());
            assert_eq!(case.judge(Link::Host, &frame), Ok(Link::Nic));
        }
        assert_eq!(case.send(Link::Host, 2, SYN), Err(Reason::FlowTableFull));
        assert_eq!(case.wire(1, ACK), Ok(Link::Host));
        case.now = 30;
        case.switch.expire(case.now);
        case.kernel_connects(2);
    });
}

#[test]
fn a_damaged_answer_does_not_reach_the_kernel() {
    for_both_versions(|mut case| {
        case.kernel_connects(1);
        let mut frame = case.inbound(1, ACK).payload(b"data").frame();
        *frame.last_mut().unwrap() ^= 1;
        assert_eq!(case.judge(Link::Nic, &frame), Err(Reason::BadChecksum));
        frame.truncate(30);
        assert_eq!(case.judge(Link::Nic, &frame), Err(Reason::Malformed));
    });
}

#[test]
fn a_wildcard_claim_covers_the_hosts_own_addresses_until_it_is_released() {
    for_both_versions(|mut case| {
        case.claim(tcp(case.any, 80), ALICE);
        assert_eq!(case.wire(80, SYN), TO_ALICE);
        assert_eq!(case.wire(81, SYN), UNSOLICITED);
        let routed = Sample::tcp(&at(case.peer, 999), &at(case.stranger, 80), SYN);
        assert_eq!(case.judge(Link::Nic, &routed.frame()), UNSOLICITED);
        let datagram = Sample::udp(&at(case.peer, 999), &at(case.host, 80));
        assert_eq!(case.judge(Link::Nic, &datagram.frame()), UNSOLICITED);
        let mut overheard = case.inbound(80, SYN);
        overheard.macs.1 = [2; 6];
        assert_eq!(case.judge(Link::Nic, &overheard.frame()), UNSOLICITED);

        assert!(!case.switch.claims.remove(&tcp(case.any, 80), BOB.link));
        assert!(case.switch.claims.remove(&tcp(case.any, 80), ALICE.link));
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
            case.claim(tcp(first, port), ALICE);
            case.claim(tcp(first, port), ALICE);
            assert_eq!(
                case.switch.claims.add(tcp(second, port), BOB),
                Err(Denied::Held(ALICE.link))
            );
        }
        case.claim(tcp(case.stranger, 4), BOB);
        case.switch.claims.remove_all(ALICE.link);
        case.claim(tcp(any, 1), BOB);
        assert_eq!(case.switch.claims.count(), 2);
    });
}

#[test]
fn the_two_ip_versions_of_a_port_are_claimed_apart() {
    let mut claims = Claims::default();
    claims.add(tcp("::".parse().unwrap(), 80), ALICE).unwrap();
    assert_eq!(claims.add(tcp("0.0.0.0".parse().unwrap(), 80), BOB), Ok(()));
}

#[test]
fn a_narrowed_claim_wins_but_is_not_for_other_users_to_make() {
    for_both_versions(|mut case| {
        case.claim(tcp(case.any, 80), BOB);
        assert_eq!(
            case.switch.claims.add(case.narrowed(80), ALICE),
            Err(Denied::Held(BOB.link))
        );
        case.claim(
            case.narrowed(80),
            Holder {
                user: BOB.user,
                ..ALICE
            },
        );
        assert_eq!(case.wire(80, ACK), TO_ALICE);
        let other = Sample::tcp(&at(case.peer, 1000), &at(case.host, 80), SYN);
        assert_eq!(case.judge(Link::Nic, &other.frame()), Ok(BOB.link));
    });
}

#[test]
fn senseless_claims_and_too_many_are_refused() {
    for_both_versions(|mut case| {
        let whole_protocol = Claim {
            port: None,
            ..tcp(case.host, 80)
        };
        let mut code = |claim| match case.switch.claims.add(claim, ALICE) {
            Err(Denied::Refused(refusal)) => Some(refusal.code),
            _ => None,
        };
        for claim in [
            tcp(case.host, 0),
            tcp("::1".parse().unwrap(), 80),
            whole_protocol,
        ] {
            assert_eq!(code(claim), Some(Code::Invalid));
        }
        assert!((1..=32_768).all(|port| code(tcp(case.host, port)).is_none()));
        assert_eq!(code(tcp(case.host, 32_769)), Some(Code::Limit));
    });
}

#[test]
fn an_endpoint_sends_only_from_what_it_holds() {
    for_both_versions(|mut case| {
        let alice = ALICE.link;
        case.claim(tcp(case.any, 80), ALICE);
        case.claim(tcp(case.any, 81), BOB);
        assert_eq!(case.send(alice, 80, ACK), Ok(Link::Nic));
        assert_eq!(case.send(alice, 81, ACK), Err(Reason::Spoofed));
        assert_eq!(case.send(alice, 82, ACK), Err(Reason::Spoofed));
        let (mut other_mac, mut other_address) = (case.outbound(80, ACK), case.outbound(80, ACK));
        other_mac.macs.0 = PEER_MAC;
        other_address.from.set_ip(case.stranger);
        for sample in [other_mac, other_address] {
            assert_eq!(case.judge(alice, &sample.frame()), Err(Reason::Spoofed));
        }
    });
}

#[test]
fn a_claim_takes_a_tuple_from_the_kernel_only_once_the_kernel_is_done() {
    for_both_versions(|mut case| {
        let alice = ALICE.link;
        case.kernel_connects(80);
        case.claim(tcp(case.any, 80), ALICE);
        assert_eq!(case.send(alice, 80, SYN), Err(Reason::Spoofed));
        assert_eq!(case.wire(80, SYN), UNSOLICITED);
        assert_eq!(case.wire(80, TcpFlags::RST), Ok(Link::Host));
        assert_eq!(case.wire(80, SYN), TO_ALICE);
        assert_eq!(case.wire(80, ACK), TO_ALICE);
    });
}

#[test]
fn offload_metadata_cannot_rewrite_a_checked_header_or_multiply_the_work() {
    for_both_versions(|mut case| {
        let alice = ALICE.link;
        case.claim(tcp(case.any, 80), ALICE);
        let sample = case.outbound(80, ACK).payload(&[0; 9000]);
        assert_eq!(case.judge(alice, &sample.segments(1400)), Ok(Link::Nic));
        assert_eq!(
            case.judge(alice, &sample.segments(47)),
            Err(Reason::BadOffload)
        );
        let mut frame = sample.frame();
        frame.offload = Offload::Partial(TransportChecksum {
            start: 14,
            field: 14,
        });
        assert_eq!(case.judge(alice, &frame), Err(Reason::BadOffload));
    });
}

#[test]
fn impossible_sources_are_dropped() {
    for_both_versions(|mut case| {
        case.claim(tcp(case.any, 80), ALICE);
        let sources = match case.host {
            IpAddr::V4(_) => ["127.0.0.1", "224.0.0.1", "255.255.255.255"],
            IpAddr::V6(_) => ["::1", "ff02::1", "::ffff:127.0.0.1"],
        };
        for source in sources
            .map(|source| source.parse().unwrap())
            .into_iter()
            .chain([case.host, case.any])
        {
            let frame = Sample::tcp(&at(source, 999), &at(case.host, 80), SYN).frame();
            assert_eq!(
                case.judge(Link::Nic, &frame),
                Err(Reason::Martian),
                "{source}"
            );
        }
    });
}

#[test]
fn every_stack_hears_of_neighbours_and_an_endpoint_speaks_only_as_the_host() {
    for_both_versions(|mut case| {
        let ask =
            |mac, source, target| solicitation(mac, source, target, &mut Pool::default()).unwrap();
        assert_eq!(
            case.switch
                .judge(Link::Nic, &ask(PEER_MAC, case.peer, case.host), 0),
            Verdict::Flood(Audience::All)
        );
        let question = ask(HOST_MAC, case.host, case.peer);
        assert_eq!(
            case.switch.judge(ALICE.link, &question, 0),
            Verdict::Flood(Audience::AllButKernel)
        );
        assert_eq!(
            case.judge(ALICE.link, &ask(HOST_MAC, case.stranger, case.peer)),
            Err(Reason::Spoofed)
        );
        if case.host.is_ipv6() {
            let two_options = [&question[..78], &[1, 1], &PEER_MAC, &question[78..]].concat();
            let mut frame = Pool::default().copy(&two_options, Offload::Unverified);
            frame[19] += 8;
            usnet_devices::testing::repair_checksum(&mut frame, 54, 2, 58);
            assert_eq!(case.judge(ALICE.link, &frame), Err(Reason::Spoofed));
        }
    });
}

mod foreign;
