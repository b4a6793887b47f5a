//! What the parser accepts and refuses.

mod merge;
mod offload;
mod reassembly;
mod tunnel;

use proptest::prelude::*;
use usnet_packet::*;
use usnet_testkit::frames::reshape::{with_extension, with_options};
use usnet_testkit::frames::{PEER_MAC, Sample, parse_ip};

fn tcp_v4() -> Frame {
    Sample::tcp("198.51.100.2:999", "198.51.100.1:80", TcpFlags::SYN).frame()
}

fn tcp_v6() -> Frame {
    Sample::tcp("[2001:db8::2]:999", "[2001:db8::1]:80", TcpFlags::SYN).frame()
}

fn solicit(source: &str, target: &str) -> Frame {
    let (source, target) = (source.parse().unwrap(), target.parse().unwrap());
    solicitation(PEER_MAC, source, target, &mut Pool::default()).unwrap()
}

fn with(mut frame: Frame, offset: usize, bytes: &[u8]) -> Result<Packet, ParseError> {
    frame[offset..offset + bytes.len()].copy_from_slice(bytes);
    Packet::parse(&frame)
}

#[test]
fn both_directions_of_a_flow_give_one_tuple() {
    let request = parse_ip(&tcp_v6());
    let reply = Sample::tcp("[2001:db8::1]:80", "[2001:db8::2]:999", TcpFlags::ACK);
    let reply = parse_ip(&reply.frame());
    assert_eq!(request.inbound(), reply.outbound());
    assert_eq!(request.inbound().local_port, 80);
}

#[test]
fn each_unsupported_frame_names_its_cause() {
    assert_eq!(with(tcp_v4(), 12, &[0x81, 0]), Err(ParseError::Vlan));
    assert_eq!(
        with(tcp_v4(), 12, &[0x88, 0xcc]),
        Err(ParseError::Ethertype)
    );
    assert_eq!(with(tcp_v4(), 22, &[1]), Err(ParseError::Checksum));
    assert_eq!(with(tcp_v4(), 46, &[0xf0]), Err(ParseError::Malformed));
    assert_eq!(with(tcp_v6(), 20, &[43]), Err(ParseError::SourceRoute));
}

#[test]
fn only_options_that_are_understood_and_whole_pass() {
    use ParseError::{Malformed, Options, SourceRoute};
    let port = |frame: Frame| Packet::parse(&frame).map(|_| parse_ip(&frame).destination_port);
    for (options, expected) in [
        (&[1, 1, 148, 4, 0, 0][..], Ok(80)),
        (
            &[7, 7, 8, 0, 0, 0, 0, 68, 12, 5, 1, 0, 0, 0, 0, 0, 0, 0, 0],
            Ok(80),
        ),
        (&[131, 7, 4, 203, 0, 113, 1], Err(SourceRoute)),
        (&[137, 7, 8, 203, 0, 113, 1], Err(SourceRoute)),
        (&[134, 4, 0, 0], Err(Options)),
        (&[7, 8, 4, 0], Err(Malformed)),
        (&[7, 7, 6, 0, 0, 0, 0], Err(Malformed)),
        (&[7, 1, 0, 0], Err(Malformed)),
        (&[148, 4, 0, 0, 148, 4, 0, 0], Err(Malformed)),
    ] {
        assert_eq!(
            port(with_options(&tcp_v4(), options)),
            expected,
            "{options:?}"
        );
    }
    const PADDING: &[u8] = &[1, 4, 0, 0, 0, 0];
    for (chain, expected) in [
        (
            &[(0, &[5, 2, 0, 0, 0, 0][..]), (60, PADDING), (60, PADDING)][..],
            Ok(80),
        ),
        (&[(60, PADDING), (0, PADDING)], Err(Malformed)),
        (&[(60, PADDING); 3], Err(Malformed)),
        (
            &[(60, PADDING), (43, &[4, 0, 0, 0, 0, 0])],
            Err(SourceRoute),
        ),
        (&[(60, &[1, 4, 0, 0, 0, 9])], Err(Malformed)),
        (&[(60, &[1, 5, 0, 0, 0, 0])], Err(Malformed)),
        (&[(60, &[0; 14])], Err(Malformed)),
        (&[(0, &[194, 4, 0, 1, 0, 0])], Err(Options)),
    ] {
        let wrap = |frame: Frame, &(kind, body): &(u8, &[u8])| with_extension(&frame, kind, body);
        assert_eq!(
            port(chain.iter().rev().fold(tcp_v6(), wrap)),
            expected,
            "{chain:?}"
        );
    }
}

#[test]
fn a_prefix_is_read_only_if_it_is_exact() {
    let read = |text: &str| {
        text.parse::<Cidr>()
            .map(|prefix| (prefix.to_string(), prefix.broadcast().to_string()))
    };
    assert_eq!(
        read("198.51.100.0 / 24"),
        Ok(("198.51.100.0/24".into(), "198.51.100.255".into()))
    );
    assert_eq!(
        read("2001:DB8::1/128"),
        Ok(("2001:db8::1".into(), "2001:db8::1".into()))
    );
    for (text, word) in [
        ("198.51.100.7/24", "198.51.100.0/24"),
        ("::/129", "128"),
        ("web", "not an address"),
    ] {
        assert!(read(text).unwrap_err().to_string().contains(word), "{text}");
    }
    use CidrError::{Address, HostBits, PrefixLength};
    assert!(matches!(read("198.51.100.7/24"), Err(HostBits { .. })));
    assert!(matches!(read("::/129"), Err(PrefixLength { max: 128, .. })));
    assert!(matches!(read("web"), Err(Address { .. })));
    assert!(!Cidr::new([0; 4].into(), 0).contains(&std::net::IpAddr::from([0; 16])));
}

#[test]
fn a_changed_byte_fails_the_transport_checksum() {
    for mut frame in [tcp_v4(), tcp_v6()] {
        let ip = parse_ip(&frame);
        assert!(ip.has_valid_checksum(&frame));
        frame[ip.segment().start + 5] ^= 1;
        assert!(!ip.has_valid_checksum(&frame));
    }
}

#[test]
fn a_solicitation_speaks_for_its_sender() {
    for (source, target) in [
        ("198.51.100.2", "198.51.100.1"),
        ("2001:db8::2", "2001:db8::1"),
    ] {
        let expected = Content::Neighbour(Neighbour {
            kind: NeighbourKind::Solicitation(target.parse().unwrap()),
            address: source.parse().unwrap(),
            mac: Some(PEER_MAC),
            overrides: true,
        });
        assert_eq!(
            Packet::parse(&solicit(source, target)).unwrap().content,
            expected
        );
    }
}

#[test]
fn neighbour_discovery_that_crossed_a_router_is_refused() {
    let frame = solicit("2001:db8::2", "2001:db8::1");
    assert_eq!(with(frame, 21, &[254]), Err(ParseError::Malformed));
}

#[test]
fn an_icmp_error_names_the_flow_that_it_quotes_if_that_is_its_receivers() {
    for (router, cause) in [("203.0.113.1", tcp_v4()), ("2001:db8::9", tcp_v6())] {
        let mut sample = Sample::too_big(router.parse().unwrap(), &cause, 1300);
        let read = |sample: &Sample| parse_ip(&sample.frame()).icmp_error(&sample.frame());
        let error = read(&sample).unwrap();
        assert_eq!(error.tuple, parse_ip(&cause).outbound());
        assert_eq!(error.kind, IcmpErrorKind::TooBig(1300));
        sample.to = sample.from;
        assert_eq!(read(&sample), None);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(20_000))]

    #[test]
    fn no_damage_to_a_frame_panics_the_parser(
        which in 0..8_usize,
        len in 0..150_usize,
        scribbles in prop::collection::vec((12..110_usize, any::<u8>()), 0..4),
    ) {
        let mut frame = match which {
            0 => tcp_v4(),
            1 => tcp_v6(),
            2 => Sample::udp("198.51.100.2:1", "198.51.100.1:2").frame(),
            3 => Sample::echo("2001:db8::2", "2001:db8::1", true, 7).frame(),
            6 => Sample::too_big([203, 0, 113, 1].into(), &tcp_v4(), 1300).frame(),
            7 => Sample::too_big("2001:db8::9".parse().unwrap(), &tcp_v6(), 1300).frame(),
            4 => solicit("198.51.100.2", "198.51.100.1"),
            _ => solicit("2001:db8::2", "2001:db8::1"),
        };
        for (offset, byte) in scribbles {
            let offset = offset % frame.len();
            frame[offset] = byte;
        }
        if which == 5 {
            // A right checksum lets the damage reach the options.
            usnet_testkit::frames::repair_checksum(&mut frame, 54, 2, protocol::ICMPV6);
        }
        frame.truncate(len);
        if let Ok(Packet { content: Content::Ip(ip), .. }) = Packet::parse(&frame) {
            prop_assert!(ip.segment().end <= frame.len());
            ip.has_valid_checksum(&frame);
            ip.icmp_error(&frame);
        }
    }
}
