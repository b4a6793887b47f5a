//! Which segments are joined, and which are left apart.

use usnet_packet::offload::{absorb_fin, merge};
use usnet_packet::{Batch, Frame, Offload, Pool, TcpFlags};
use usnet_testkit::frames::{Sample, parse_ip};

fn merged(frames: impl IntoIterator<Item = Frame>) -> Vec<Frame> {
    let (mut batch, mut all) = (Batch::default(), Vec::new());
    frames.into_iter().for_each(|frame| batch.push(frame));
    merge(&mut batch, &mut Pool::default(), |frame, _| all.push(frame));
    all
}

#[test]
fn a_run_becomes_the_one_segment_that_could_have_been_sent() {
    let bytes = Vec::from_iter((0..64_000_u32).map(|place| (place % 251) as u8));
    for [from, to] in [
        ["198.51.100.2:1", "198.51.100.1:2"],
        ["[2001:db8::2]:1", "[2001:db8::1]:2"],
    ] {
        let part = |start: usize, len| {
            let sample =
                Sample::tcp(from, to, TcpFlags::ACK).numbers((start as u32).wrapping_sub(1500), 7);
            sample.payload(&bytes[start..][..len]).frame()
        };
        let [whole] = &merged((0..64).map(|place| part(1000 * place, 1000)))[..] else {
            panic!("they are not joined")
        };
        let (mut expected, ip) = (part(0, 64_000), parse_ip(whole));
        let checksum = ip.checksum_location().unwrap().position();
        expected[checksum..][..2].copy_from_slice(&whole[checksum..][..2]);
        assert!(**whole == *expected && ip.has_valid_checksum(whole));
    }
}

#[test]
fn only_the_bare_fin_that_follows_unfinished_data_is_absorbed() {
    let segment = |port: u16, flags, sequence, payload: &[u8]| {
        let sample = Sample::tcp(&format!("[2001:db8::1]:{port}"), "[2001:db8::2]:2", flags);
        sample.numbers(sequence, 7).payload(payload).frame()
    };
    let (ack, fin) = (TcpFlags::ACK, TcpFlags::ACK | TcpFlags::FIN);
    let (mut data, its_fin) = (segment(1, ack, 0, b"abc"), segment(1, fin, 3, b""));
    assert!(!absorb_fin(&mut data, &its_fin));
    data.offload = Offload::Partial(parse_ip(&data).checksum_location().unwrap());
    for other in [
        segment(9, fin, 3, b""),
        segment(1, fin, 4, b""),
        segment(1, fin, 3, b"d"),
        segment(1, ack, 3, b""),
    ] {
        assert!(!absorb_fin(&mut data, &other));
    }
    assert!(absorb_fin(&mut data, &its_fin));
    assert_eq!(parse_ip(&data).tcp(&data).unwrap().flags.0, fin);
}

#[test]
fn nothing_is_joined_across_a_gap_a_difference_or_a_bad_checksum() {
    let segment = |port: u16, flags, sequence, acknowledged| {
        let sample = Sample::tcp(&format!("198.51.100.2:{port}"), "198.51.100.1:2", flags);
        sample
            .numbers(sequence, acknowledged)
            .payload(&[1; 1000])
            .frame()
    };
    let (ack, mut damaged) = (TcpFlags::ACK, segment(1, TcpFlags::ACK, 1000, 7));
    damaged[100] ^= 1;
    let others = [
        (1, ack, 1001, 7),
        (9, ack, 1000, 7),
        (1, ack, 1000, 8),
        (1, ack | TcpFlags::FIN, 1000, 7),
    ];
    let others = others.map(|(port, flags, sequence, acked)| segment(port, flags, sequence, acked));
    for second in others.into_iter().chain([damaged]) {
        let bytes = second.to_vec();
        assert_eq!(*merged([segment(1, ack, 0, 7), second])[1], bytes);
    }
}
