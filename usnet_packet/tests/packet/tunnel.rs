//! Offloads of packets inside tunnels.

use proptest::prelude::*;
use usnet_packet::offload::{TunnelSegmentation, complete_inner_checksum};
use usnet_packet::*;
use usnet_testkit::frames::{Kind, Sample, parse_ip, reshape};

const PAIRS: [(&str, &str); 2] = [
    ("198.51.100.1:1000", "198.51.100.2:2000"),
    ("[2001:db8::1]:1000", "[2001:db8::2]:2000"),
];
/// The outer protocol, its header, and how much of the inner Ethernet header is left out.
const TUNNELS: [(Kind, &[u8], usize); 3] = [
    (Kind::Udp, &[8, 0, 0, 0, 0, 0, 1, 0], 0),
    (Kind::Raw(47), &[0x80, 0, 0x65, 0x58, 0, 0, 0, 0], 0),
    (Kind::Raw(4), &[], ETHERNET_HEADER_LEN),
];

/// Returns the frame, and the offset at which an inner Ethernet header would start.
fn wrap(inner: &Frame, (from, to): (&str, &str), tunnel: (Kind, &[u8], usize)) -> (Frame, usize) {
    let payload = [tunnel.1, &inner[tunnel.2..]].concat();
    let mut frame = Sample::new(from, to, tunnel.0).payload(&payload).frame();
    let (Offload::Segments(mut location, size), shift) = (inner.offload, frame.len() - inner.len())
    else {
        panic!("{inner:?}")
    };
    location.start += shift as u16;
    frame.offload = Offload::Segments(location, size);
    (frame, shift)
}

#[test]
fn a_large_segment_in_a_tunnel_becomes_packets_that_are_valid_inside_and_out() {
    let payload = Vec::from_iter((0..5000).map(|it| it as u8));
    for (inside, outside) in PAIRS
        .into_iter()
        .flat_map(|it| PAIRS.map(|other| (it, other)))
    {
        let inner = Sample::tcp(inside.0, inside.1, TcpFlags::ACK).payload(&payload);
        let inner = inner.segments(1200);
        assert!(TunnelSegmentation::of(&inner).is_none());
        for tunnel in TUNNELS {
            let ((whole, shift), mut joined) = (wrap(&inner, outside, tunnel), Vec::<u8>::new());
            let cut = TunnelSegmentation::of(&whole).unwrap();
            for frame in cut.segments(&whole, &mut Pool::default()) {
                let outer = parse_ip(&frame);
                assert_eq!(
                    (outer.validate(&frame), outer.segment().end),
                    (Ok(()), frame.len())
                );
                assert!(outer.protocol != 47 || checksum::sum(&frame[outer.segment()]) == 0xffff);
                let packet = reshape::frame_of(&[&inner[..14], &frame[shift + 14..]].concat());
                let ip = parse_ip(&packet);
                assert_eq!(ip.validate(&packet), Ok(()));
                assert_eq!(ip.tcp(&packet).unwrap().sequence as usize, joined.len());
                joined.extend(&packet[ip.segment()][20..]);
            }
            assert_eq!(joined, payload);
        }
    }
}

#[test]
fn only_an_inner_checksum_is_completed() {
    let sample = Sample::tcp(PAIRS[0].0, PAIRS[0].1, TcpFlags::ACK).payload(b"hello");
    let as_partial = |mut frame: Frame| {
        if let Offload::Segments(location, _) = frame.offload {
            frame.offload = Offload::Partial(location);
        }
        complete_inner_checksum(&mut frame);
        frame
    };
    assert!(matches!(
        as_partial(sample.segments(100)).offload,
        Offload::Partial(_)
    ));
    let (frame, shift) = wrap(&sample.segments(100), PAIRS[0], TUNNELS[2]);
    let frame = as_partial(frame);
    assert_eq!(
        (frame.offload, &frame[shift + 14..]),
        (Offload::Unverified, &sample.frame()[14..])
    );
}

proptest! {
    #[test]
    fn no_offsets_or_bytes_make_the_cutting_panic(
        tunnel in 0..TUNNELS.len(),
        start in 0..150_u16,
        changes in prop::collection::vec((34..150_usize, any::<u8>()), 0..3),
    ) {
        let inner = Sample::tcp(PAIRS[1].0, PAIRS[1].1, 0).payload(&[0x45; 300]).segments(100);
        let (mut frame, _) = wrap(&inner, PAIRS[0], TUNNELS[tunnel]);
        changes.into_iter().for_each(|(at, byte)| frame[at] = byte);
        if let Offload::Segments(location, _) = &mut frame.offload && start % 2 == 0 {
            location.start = start;
        }
        if let Some(cut) = TunnelSegmentation::of(&frame) {
            let segments = cut.segments(&frame, &mut Pool::default());
            prop_assert!(segments.iter().all(|it| it.len() <= frame.len()));
        }
    }
}
