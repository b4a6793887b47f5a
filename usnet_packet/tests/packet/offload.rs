//! Cut frames are read back with smoltcp's parsers, which share no code with the cutting.

use std::num::NonZeroU16;

use proptest::prelude::*;
use smoltcp::wire::{Ipv4Packet, Ipv6Packet, TcpPacket, UdpPacket};
use usnet_packet::offload::*;
use usnet_packet::*;
use usnet_testkit::frames::Sample;

const PLAIN: Capabilities = Capabilities::plain(1500);
const OFFLOADING: Capabilities = Capabilities::offloading(1500);
const PAIRS: [(&str, &str); 2] = [
    ("198.51.100.1:1000", "198.51.100.2:2000"),
    ("[2001:db8::1]:1000", "[2001:db8::2]:2000"),
];

fn fitted(frame: Frame, link: Capabilities) -> Result<Vec<Frame>, Unfit> {
    let mut frames = Vec::new();
    let pool = &mut Pool::default();
    fit(frame, link, pool, |frame, _| frames.push(frame)).map(|()| frames)
}

fn ip_payload(frame: &[u8]) -> &[u8] {
    if frame[14] >> 4 == 4 {
        let packet = Ipv4Packet::new_checked(&frame[14..]).unwrap();
        assert!(packet.verify_checksum());
        assert_eq!(usize::from(packet.total_len()), frame.len() - 14);
        packet.payload()
    } else {
        let packet = Ipv6Packet::new_checked(&frame[14..]).unwrap();
        assert_eq!(packet.total_len(), frame.len() - 14);
        packet.payload()
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

#[test]
fn a_large_tcp_segment_becomes_valid_segments_in_sequence() {
    let payload = pattern(60_001);
    for (from, to) in PAIRS {
        let flags = TcpFlags::ACK | TcpFlags::PSH | TcpFlags::FIN | TcpFlags::CWR;
        let mut sample = Sample::tcp(from, to, flags).payload(&payload);
        sample.sequence = u32::MAX - 5000;
        let pieces = fitted(sample.segments(1400), PLAIN).unwrap();
        assert_eq!(pieces.len(), 43);
        let mut joined = Vec::new();
        for (index, piece) in pieces.iter().enumerate() {
            let tcp = TcpPacket::new_checked(ip_payload(piece)).unwrap();
            assert!(tcp.verify_checksum(&sample.from.ip().into(), &sample.to.ip().into()));
            let expected = sample.sequence.wrapping_add(joined.len() as u32);
            assert_eq!(tcp.seq_number().0 as u32, expected);
            let (first, last) = (index == 0, index == 42);
            assert_eq!((tcp.cwr(), tcp.psh(), tcp.fin()), (first, last, last));
            assert_eq!(piece.offload, Offload::Unverified);
            joined.extend_from_slice(tcp.payload());
        }
        assert_eq!(joined, payload);
    }
}

#[test]
fn a_large_udp_datagram_is_cut_even_for_a_link_that_segments_tcp() {
    let payload = pattern(2500);
    for (from, to) in PAIRS {
        let sample = Sample::udp(from, to).payload(&payload);
        let pieces = fitted(sample.segments(1000), OFFLOADING).unwrap();
        assert_eq!(pieces.len(), 3);
        for (piece, expected) in pieces.into_iter().zip(payload.chunks(1000)) {
            let finished = fitted(piece, PLAIN).unwrap().remove(0);
            let udp = UdpPacket::new_checked(ip_payload(&finished)).unwrap();
            assert!(udp.verify_checksum(&sample.from.ip().into(), &sample.to.ip().into()));
            assert_eq!(udp.payload(), expected);
        }
    }
}

#[test]
fn a_link_with_offloads_gets_the_segment_untouched() {
    let sample = Sample::tcp(PAIRS[0].0, PAIRS[0].1, TcpFlags::ACK).payload(&pattern(9000));
    let (expected, frames) = (
        sample.segments(1400),
        fitted(sample.segments(1400), OFFLOADING),
    );
    let frames = frames.unwrap();
    assert_eq!(frames.len(), 1);
    assert_eq!(
        (&*frames[0], frames[0].offload),
        (&*expected, expected.offload)
    );
}

#[test]
fn what_exceeds_the_mtu_is_refused_on_every_link() {
    let sample = Sample::tcp(PAIRS[0].0, PAIRS[0].1, TcpFlags::ACK);
    for link in [PLAIN, OFFLOADING] {
        let sized = |len| sample.clone().payload(&pattern(len));
        assert!(fitted(sized(1460).frame(), link).is_ok());
        assert_eq!(fitted(sized(1461).frame(), link).err(), Some(Unfit::TooBig));
        assert_eq!(
            fitted(sized(9000).segments(1461), link).err(),
            Some(Unfit::TooBig)
        );
    }
}

proptest! {
    #[test]
    fn false_metadata_never_panics_or_leaks(
        ipv6: bool,
        len in 0..3000_usize,
        start in 0..120_u16,
        field in prop::sample::select(vec![0, 6, 16, 3000, u16::MAX]),
        size in 0..2000_u16,
        scribbles in prop::collection::vec((12..80_usize, any::<u8>()), 0..3),
    ) {
        let (from, to) = PAIRS[usize::from(ipv6)];
        let mut frame = Sample::tcp(from, to, TcpFlags::ACK).payload(&pattern(3000)).frame();
        for (offset, byte) in scribbles {
            frame[offset] = byte;
        }
        let place = TransportChecksum { start, field };
        let offload = NonZeroU16::new(size).map_or(Offload::Partial(place), |size| Offload::Segments(place, size));
        let mut pool = Pool::default();
        let frame = pool.copy(&frame[..len], offload);
        let _ = fit(frame, PLAIN, &mut pool, |frame, pool| {
            assert!(frame.len() <= 1522);
            pool.recycle(frame);
        });
        prop_assert_eq!(pool.outstanding(), 0);
    }
}
