//! Fragments in any order, and what is refused.

use proptest::prelude::*;
use usnet_packet::{Content, Packet, Pool, Reassembly, ReassemblyOutcome};
use usnet_testkit::frames::reshape::{fragment, fragments, sealed};
use usnet_testkit::frames::{Sample, parse_ip};

fn datagrams(len: usize) -> [usnet_packet::Frame; 2] {
    let payload = Vec::from_iter((0..len).map(|index| (index % 251) as u8));
    [
        ["198.51.100.2:1", "198.51.100.1:2"],
        ["[2001:db8::2]:1", "[2001:db8::1]:2"],
    ]
    .map(|[from, to]| Sample::udp(from, to).payload(&payload).frame())
}

fn add(table: &mut Reassembly, frame: &[u8], now: u32) -> ReassemblyOutcome {
    let Content::Fragment(piece) = Packet::parse(frame).unwrap().content else {
        panic!("not a fragment");
    };
    table.add(0, &piece, frame, now, &mut Pool::default())
}

proptest! {
    #[test]
    fn fragments_in_any_order_and_with_repeats_give_the_datagram(len in 600..=65_507_usize, each in 65..180_usize, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        for original in datagrams(len) {
            let (mut pieces, mut table) = (fragments(&original, 1, (each * 8).min(len & !7)), Reassembly::new(1 << 20));
            random.shuffle(&mut pieces);
            let last = pieces.pop().unwrap();
            for piece in pieces.iter().chain(random.choice(&pieces)) {
                prop_assert!(matches!(add(&mut table, piece, 0), ReassemblyOutcome::Waiting));
            }
            let ReassemblyOutcome::Whole(whole) = add(&mut table, &last, 29) else { panic!("not whole") };
            let ip = parse_ip(&whole);
            prop_assert_eq!(ip, parse_ip(&original));
            prop_assert!(whole[ip.segment()] == original[ip.segment()] && table.memory() == 0);
        }
    }
}

#[test]
fn a_fragment_that_contradicts_another_ends_the_datagram() {
    for (original, shorter) in datagrams(100).into_iter().zip(datagrams(40)) {
        let mut altered = fragment(&original, 1, 16..32);
        *altered.last_mut().unwrap() ^= 1;
        let overlapping = [8..24, 24..40, 0..48, 16..24].map(|bytes| fragment(&original, 1, bytes));
        let misshapen = [
            fragment(&original, 1, 0..12),
            fragment(&original, 1, 8..8),
            fragment(&shorter, 1, 40..48),
        ];
        for bad in overlapping.iter().chain(&misshapen).chain([&altered]) {
            let mut table = Reassembly::new(1 << 20);
            for bytes in [16..32, 64..108] {
                add(&mut table, &fragment(&original, 1, bytes), 0);
            }
            assert!(matches!(
                add(&mut table, bad, 0),
                ReassemblyOutcome::Refused
            ));
            assert_eq!((table.memory(), table.take_abandoned(0)), (0, 2));
        }
    }
}

#[test]
fn no_datagram_is_longer_than_ip_allows() {
    for original in datagrams(65_507) {
        let long = sealed([&fragment(&original, 1, 65_512..65_515)[..], &[0; 21]].concat());
        assert!(matches!(
            add(&mut Reassembly::new(1 << 20), &long, 0),
            ReassemblyOutcome::Refused
        ));
    }
}

#[test]
fn waiting_is_bounded_in_time_memory_and_pieces() {
    for original in datagrams(2000) {
        let (mut table, pieces) = (Reassembly::new(100_000), fragments(&original, 1, 1400));
        add(&mut table, &pieces[0], 0);
        assert!(matches!(
            add(&mut table, &pieces[1], 30),
            ReassemblyOutcome::Waiting
        ));
        for name in 2..1000 {
            add(&mut table, &fragment(&original, name, 0..1400), 30);
            assert!(table.memory() <= 100_000);
        }
        let newest = fragment(&original, 999, 1400..2008);
        assert!(matches!(
            add(&mut table, &newest, 30),
            ReassemblyOutcome::Whole(_)
        ));
        table.expire(60);
        assert_eq!(table.memory(), 0);
        let tiny = fragments(&original, 1, 8);
        let refused = tiny
            .iter()
            .position(|piece| matches!(add(&mut table, piece, 60), ReassemblyOutcome::Refused));
        assert_eq!(refused, Some(128));
    }
}

#[test]
fn a_mark_of_congestion_on_one_fragment_marks_the_whole() {
    for (original, mark) in datagrams(100).into_iter().zip([0x03, 0x30]) {
        let (mut table, mut second) = (
            Reassembly::new(1 << 20),
            fragment(&original, 1, 64..108).to_vec(),
        );
        second[15] |= mark;
        add(&mut table, &sealed(second), 0);
        let ReassemblyOutcome::Whole(whole) = add(&mut table, &fragment(&original, 1, 0..64), 0)
        else {
            panic!("not whole")
        };
        assert!(whole[15] == mark && Packet::parse(&whole).is_ok());
    }
}
