//! What the sender sends, and when.

use super::*;

/// A connection with a round trip of 10 ms that has sent its initial window of `len` bytes.
fn sending(options: &[u8], len: usize) -> (Script, Rc<Socket>) {
    let mut script = Script::default();
    script.options = options.into();
    script.syn();
    script.after(10);
    script.send(ACK, b"");
    let socket = script.host.accept().unwrap();
    script.host.write(&socket, pattern(0, len)).unwrap();
    (script, socket)
}

/// Full segments, by their numbers.
fn segments(numbers: impl IntoIterator<Item = usize>) -> Vec<(usize, usize)> {
    numbers
        .into_iter()
        .map(|number| (number * MSS, (number + 1) * MSS))
        .collect()
}

/// Sends a segment, and returns what is sent in the next round trip, over which pacing spreads it.
fn window_after(script: &mut Script, sample: &Sample) -> Vec<(usize, usize)> {
    [script.replies_to(sample), script.sends_within(10)].concat()
}

/// Acknowledges up to this segment, and returns what is sent in the next round trip.
fn acknowledge_to(script: &mut Script, number: usize) -> Vec<(usize, usize)> {
    script.acknowledgement = script.starts[1].wrapping_add((number * MSS) as u32);
    window_after(script, &script.segment(ACK))
}

#[test]
fn the_window_starts_at_ten_segments_and_doubles() {
    let (mut script, _socket) = sending(&OPTIONS, CHUNK);
    assert_eq!(script.sends_within(10), segments(0..10));
    assert_eq!(acknowledge_to(&mut script, 10), segments(10..30));
}

#[test]
fn the_window_neither_grows_unused_nor_survives_an_idle_period() {
    let (mut script, socket) = sending(&OPTIONS, 10 * MSS);
    script.after(10);
    acknowledge_to(&mut script, 10);
    for number in 11..40 {
        script.host.write(&socket, &[0; MSS]).unwrap();
        script.after(10);
        acknowledge_to(&mut script, number);
    }
    script.host.write(&socket, &[0; 20 * MSS]).unwrap();
    script.host.write(&socket, &[0; MSS]).unwrap();
    assert_eq!(script.sends_within(10).len(), 20);
    acknowledge_to(&mut script, 59);
    acknowledge_to(&mut script, 60);
    script.after(1000);
    script.host.write(&socket, pattern(0, CHUNK)).unwrap();
    assert_eq!(script.sends_within(10).len(), 10);
}

#[test]
fn a_second_small_write_waits_for_the_first_unless_nodelay_is_set() {
    let (mut script, socket) = sending(&OPTIONS, 1);
    for _ in 0..2 {
        script.host.write(&socket, b"x").unwrap();
    }
    assert_eq!(script.sends_within(0), [(0, 1)]);
    script.acknowledge(1);
    assert_eq!(script.replies_to(&script.segment(ACK)), [(1, 3)]);
    script.host.write(&socket, b"x").unwrap();
    assert_eq!(script.sends_within(0), []);
    script
        .host
        .configure(&socket, |options| options.nodelay = true);
    script.host.write(&socket, b"x").unwrap();
    assert_eq!(script.sends_within(0), [(3, 4), (4, 5)]);
}

#[test]
fn the_timeout_is_200_ms_above_the_round_trip_and_doubles() {
    let (mut script, _socket) = sending(&OPTIONS[..4], 3 * MSS);
    script.take_sent();
    for timeout in [210, 420] {
        assert_eq!(script.sends_within(timeout - 1), []);
        assert_eq!(script.sends_within(1)[0].0, 0);
    }
}

#[test]
fn a_gap_that_three_segments_have_passed_is_repaired_at_once_and_the_window_falls_to_seven_tenths()
{
    let (mut script, _socket) = sending(&OPTIONS, CHUNK);
    script.after(10);
    assert_eq!(
        script.replies_to(&script.sack(&[(MSS, 4 * MSS)]))[0],
        (0, MSS)
    );
    let sack = script.sack(&[(MSS, 10 * MSS)]);
    let mut sent = window_after(&mut script, &sack);
    assert!(sent.iter().all(|&(start, _)| start >= 10 * MSS));
    let end = sent.last().unwrap().1 / MSS;
    sent = acknowledge_to(&mut script, end);
    assert_eq!(sent, segments(end..end + 7));
}

#[test]
fn a_gap_with_fewer_than_three_later_segments_gets_a_quarter_of_a_round_trip_to_fill() {
    let (mut script, _socket) = sending(&OPTIONS, 2 * MSS);
    script.after(10);
    assert_eq!(script.replies_to(&script.sack(&[(MSS, 2 * MSS)])), []);
    assert_eq!(script.sends_within(2), []);
    assert_eq!(script.sends_within(1), segments([0]));
}

#[test]
fn a_lost_retransmission_is_repeated_without_a_timeout() {
    let (mut script, _socket) = sending(&OPTIONS, CHUNK);
    script.after(10);
    let sack = script.sack(&[(MSS, 10 * MSS)]);
    let sent = window_after(&mut script, &sack);
    let again = script.replies_to(&script.sack(&[(MSS, sent.last().unwrap().1)]));
    assert_eq!((sent[0], again[0]), ((0, MSS), (0, MSS)));
}

#[test]
fn a_lost_tail_is_probed_after_two_round_trips_and_then_retransmitted() {
    let (mut script, _socket) = sending(&OPTIONS, 3 * MSS);
    script.take_sent();
    assert_eq!(script.sends_within(21), []);
    assert_eq!(script.sends_within(1), segments([2]));
    // The probe is lost too, and a second one follows after twice as long.
    assert_eq!(script.sends_within(43), []);
    assert_eq!(script.sends_within(1), segments([2]));
    script.after(10);
    assert_eq!(
        script.replies_to(&script.sack(&[(2 * MSS, 3 * MSS)]))[0],
        (0, MSS)
    );
}

#[test]
fn a_spurious_retransmission_is_undone_and_widens_the_reordering_window() {
    let (mut script, socket) = sending(&OPTIONS, 10 * MSS);
    script.after(10);
    assert_eq!(
        script.replies_to(&script.sack(&[(MSS, 10 * MSS)])),
        segments([0])
    );
    script.acknowledge(10 * MSS);
    script.send(ACK, b"");
    script.exchange(&script.sack(&[(0, MSS)]));
    script.host.write(&socket, &[0; 10 * MSS]).unwrap();
    assert_eq!(script.sends_within(10), segments(10..20));
    script.after(2);
    assert_eq!(script.replies_to(&script.sack(&[(11 * MSS, 14 * MSS)])), []);
}

#[test]
fn what_the_peer_sacked_and_threw_away_is_sent_again() {
    let (mut script, _socket) = sending(&OPTIONS, 4 * MSS);
    script.after(10);
    script.exchange(&script.sack(&[(MSS, 4 * MSS)]));
    let sent = [acknowledge_to(&mut script, 1), script.sends_within(500)];
    assert_eq!(sent.concat(), segments([1]));
}

#[test]
fn without_sack_three_duplicates_and_each_partial_acknowledgement_retransmit_a_segment() {
    let (mut script, _socket) = sending(&OPTIONS[..4], 10 * MSS);
    script.after(10);
    let drawn = [(); 3].map(|()| script.replies_to(&script.segment(ACK)));
    assert_eq!(drawn, [vec![], vec![], segments([0])]);
    (0..5).for_each(|_| drop(script.send(ACK, b"")));
    script.after(10);
    assert_eq!(acknowledge_to(&mut script, 5), segments([5]));
}

#[test]
fn a_closed_window_is_probed_for_as_long_as_the_peer_answers() {
    let mut script = Script::default();
    script.window = 0;
    let socket = script.open();
    script.host.write(&socket, b"hello").unwrap();
    for wait in [200, 400, 800] {
        assert!(script.after(wait - 1).is_empty());
        assert_eq!(
            script.after(1)[0].sequence.wrapping_add(1),
            script.acknowledgement
        );
    }
    for _ in 0..100 {
        assert!(!script.after(120_000).is_empty());
        script.send(ACK, b"");
    }
    assert_eq!(script.host.read(&socket), None);
    script.host.wait(924);
    assert_eq!(script.host.read(&socket), Some(Err(ErrorKind::TimedOut)));
}

#[test]
fn sequence_numbers_wrap_and_change_sign_during_recovery() {
    for edge in [0_u32, 1 << 31] {
        let mut script = Script::default();
        let first = script.syn()[0].sequence;
        script.send(RST, b"");
        let ticks = edge.wrapping_sub(first).wrapping_sub(2000);
        script
            .host
            .advance(Duration::from_micros(4 * u64::from(ticks)));
        let socket = script.open();
        assert_eq!(edge.wrapping_sub(script.starts[1]), 1999);
        script.host.write(&socket, pattern(0, 6 * MSS)).unwrap();
        script.take_sent();
        script.acknowledge(MSS);
        let repair = script.exchange(&script.sack(&[(2 * MSS, 6 * MSS)]));
        assert!(repair.len() == 1 && repair[0].frame.ends_with(pattern(MSS, MSS)));
        script.acknowledge(5 * MSS);
        script.send(ACK, b"");
        assert!(script.after(100_000).is_empty());
    }
}

#[test]
fn sack_blocks_of_one_byte_cannot_cut_the_stream_into_ever_more_pieces() {
    let (mut script, _socket) = sending(&OPTIONS, 10 * MSS);
    script.after(10);
    let mut repairs = 0;
    for start in (1..10 * MSS).step_by(2) {
        repairs += script.replies_to(&script.sack(&[(start, start + 1)])).len();
    }
    repairs += script.after(100).len();
    assert!((1..100).contains(&repairs), "{repairs}");
}

#[test]
fn a_window_that_closes_and_opens_resends_one_segment_and_not_the_whole_flight() {
    let (mut script, _socket) = sending(&OPTIONS, 10 * MSS);
    script.exchange(&Sample {
        window: 0,
        ..script.segment(ACK)
    });
    assert_eq!(script.replies_to(&script.segment(ACK)), segments([0]));
}

#[test]
fn a_late_duplicate_of_other_data_does_not_undo_a_true_loss() {
    let (mut script, socket) = sending(&OPTIONS, 10 * MSS);
    script.after(10);
    script.exchange(&script.sack(&[(MSS, 10 * MSS)]));
    acknowledge_to(&mut script, 10);
    script.exchange(&script.sack(&[(5 * MSS, 6 * MSS)]));
    script.host.write(&socket, pattern(0, CHUNK)).unwrap();
    assert_eq!(script.sends_within(10).len(), 7);
}

#[test]
fn connections_wait_in_line_for_a_full_queue_and_time_out_if_it_stays_full() {
    let mut script = Script::with(
        V4,
        Setup {
            capacity: 4,
            ..Setup::default()
        },
    );
    let sockets = [1, 2, 3, 4].map(|port| {
        script.peer_port = port;
        script.open()
    });
    for socket in &sockets {
        script.host.write(socket, &[0; 9 * MSS]).unwrap();
    }
    let mut ports: Vec<_> = (0..5)
        .flat_map(|_| script.take_sent())
        .map(|seen| seen.header.dst_port)
        .collect();
    ports.dedup();
    assert_eq!(ports, [1, 2, 3]);
    script.host.wait(924);
    assert_eq!(
        script.host.read(&sockets[3]),
        Some(Err(ErrorKind::TimedOut))
    );
}

#[test]
fn the_timeout_stays_doubled_unless_a_retransmission_is_acknowledged_in_the_usual_time() {
    for (answered_after, timeout) in [(10, 210), (100, 420)] {
        let (mut script, socket) = sending(&OPTIONS[..4], MSS);
        assert_eq!(script.sends_within(210 + answered_after), segments([0, 0]));
        script.acknowledge(MSS);
        script.send(ACK, b"");
        script.host.write(&socket, &[0; MSS]).unwrap();
        assert_eq!(script.sends_within(timeout - 1), segments([1]));
        assert_eq!(script.sends_within(1), segments([1]));
    }
}
