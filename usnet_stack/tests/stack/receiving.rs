//! Reassembly, the window, and when and what the receiver acknowledges.

use super::*;

/// What an acknowledgement says, as positions in the peer's stream.
fn says(script: &Script, ack: &SentSegment) -> (usize, Vec<(usize, usize)>) {
    let position = |number: u32| number.wrapping_sub(script.starts[0]) as usize;
    let blocks = ack.header.sack_ranges.iter().flatten();
    (
        position(ack.acknowledgement),
        blocks
            .map(|&(start, end)| (position(start), position(end)))
            .collect(),
    )
}

fn read_all(host: &Host, socket: &Socket) -> Vec<u8> {
    std::iter::from_fn(|| host.read(socket)?.ok().filter(|bytes| !bytes.is_empty()))
        .flatten()
        .collect()
}

#[test]
fn a_batch_is_acknowledged_once() {
    let (mut script, _socket) = Script::established();
    let batch: Vec<_> = (0..20)
        .map(|index| script.data(ACK, index * MSS..(index + 1) * MSS).frame())
        .collect();
    script.host.deliver(batch);
    let acks = script.take_sent();
    assert_eq!(
        (acks.len(), says(&script, &acks[0])),
        (1, (20 * MSS, vec![]))
    );
}

#[test]
fn merged_out_of_order_segments_each_cause_a_duplicate_ack_only_without_sack() {
    for (options, duplicates) in [(&OPTIONS[..4], 5), (&OPTIONS, 1)] {
        let mut script = Script::default();
        script.options = options.into();
        let _socket = script.open();
        let batch = (1..=5).map(|index| script.data(ACK, index * MSS..(index + 1) * MSS).frame());
        script.host.deliver(Vec::from_iter(batch));
        let acknowledged =
            Vec::from_iter(script.take_sent().iter().map(|ack| says(&script, ack).0));
        assert_eq!(acknowledged, vec![0; duplicates]);
    }
}

#[test]
fn for_a_second_after_a_loss_a_batch_of_several_is_acknowledged_twice() {
    let (mut script, _socket) = Script::established();
    script.exchange(&script.data(ACK, 10..20));
    assert_eq!(script.exchange(&script.data(ACK, 0..10)).len(), 1);
    for (start, acks) in [(20, 2), (40, 1)] {
        script
            .host
            .deliver([start, start + 10].map(|start| script.data(ACK, start..start + 10).frame()));
        assert_eq!(script.after(1000).len(), acks);
    }
}

#[test]
fn data_that_goes_out_does_not_take_the_place_of_sack_blocks() {
    let (mut script, socket) = Script::established();
    script.host.write(&socket, pattern(0, CHUNK)).unwrap();
    script.exchange(&script.data(ACK, 10..20));
    script.acknowledge(MSS);
    let sent = script.exchange(&script.data(ACK, 20..30));
    assert_eq!(
        (sent[0].len, says(&script, sent.last().unwrap())),
        (MSS, (0, vec![(10, 30)]))
    );
}

#[test]
fn acknowledgements_wait_40_ms_for_an_answer_only_while_the_program_gives_one() {
    let (mut script, socket) = Script::established();
    // The first ACK is delayed by only 1 ms.
    assert!(script.send(ACK, b"question").is_empty());
    assert_eq!(script.after(1).len(), 1);
    script.host.write(&socket, b"answer").unwrap();
    script.take_sent();
    script.acknowledge(6);
    assert!(script.send(ACK, b"question").is_empty() && script.after(39).is_empty());
    assert_eq!(script.after(1)[0].acknowledgement, script.sequence);
    assert_eq!(script.send(ACK, b"question").len(), 1);
}

#[test]
fn each_segment_out_of_order_is_answered_at_once_with_the_latest_blocks_first() {
    let (mut script, socket) = Script::established();
    let mut answer = |range| {
        let acks = script.exchange(&script.data(ACK, range));
        says(&script, &acks[0])
    };
    assert_eq!(answer(10..20), (0, vec![(10, 20)]));
    assert_eq!(answer(50..60), (0, vec![(50, 60), (10, 20)]));
    assert_eq!(answer(20..30), (0, vec![(10, 30), (50, 60)]));
    // A D-SACK block comes first.
    assert_eq!(answer(52..55), (0, vec![(52, 55), (50, 60), (10, 30)]));
    assert_eq!(answer(0..10), (30, vec![(50, 60)]));
    assert_eq!(answer(0..10), (30, vec![(0, 10), (50, 60)]));
    assert_eq!(read_all(&script.host, &socket), pattern(0, 30));
}

#[test]
fn data_and_a_fin_beyond_gaps_are_kept_while_the_buffer_grows_and_shrinks() {
    let (mut script, socket) = Script::established();
    for start in (1000..60_000).step_by(2000) {
        let flags = if start == 59_000 { FIN } else { ACK };
        script.exchange(&script.data(flags, start..start + 1000));
        script.host.wait(3);
    }
    for start in (0..60_000).step_by(2000) {
        script.exchange(&script.data(ACK, start..start + 1000));
        assert_eq!(
            script.host.read(&socket).unwrap().unwrap(),
            pattern(start, 2000)
        );
        script.host.wait(3);
    }
    assert_eq!(script.host.read(&socket), Some(Ok(vec![])));
}

#[test]
fn a_33rd_gap_is_not_kept_and_is_not_said_to_be() {
    let (mut script, socket) = Script::established();
    for index in 0..40 {
        let acks = script.exchange(&script.data(ACK, 2 * index + 1..2 * index + 2));
        assert_eq!(says(&script, &acks[0]).1[0].0, 2 * index.min(31) + 1);
    }
    script.exchange(&script.data(ACK, 0..63));
    assert_eq!(read_all(&script.host, &socket), pattern(0, 64));
}

#[test]
fn all_of_an_advertised_window_is_accepted_although_rounding_moves_the_window_back() {
    let (mut script, socket) = Script::established();
    let (mut sent, mut furthest) = (0, 3000);
    while sent < furthest {
        let end = furthest.min(sent + 1001);
        for ack in script.exchange(&script.data(ACK, sent..end)) {
            furthest =
                furthest.max(says(&script, &ack).0 + (usize::from(ack.header.window_len) << 7));
        }
        sent = end;
    }
    assert!(furthest > 65_400);
    assert_eq!(read_all(&script.host, &socket).len(), furthest);
}

#[test]
fn a_full_window_answers_probes_and_opens_by_no_less_than_a_segment() {
    let (mut script, socket) = Script::established();
    script.send(ACK, &[0; 60_000]);
    assert_eq!(script.send(ACK, &[0; 5535])[0].header.window_len, 0);
    let probe = script.exchange(&script.data(ACK, 65_535..65_536)).remove(0);
    assert_eq!(
        (probe.acknowledgement, probe.header.window_len),
        (script.sequence, 0)
    );
    script.host.read_into(&socket, &mut [0; MSS - 1]);
    assert!(script.take_sent().is_empty());
    script.host.read_into(&socket, &mut [0; 1]);
    assert_eq!(
        usize::from(script.take_sent()[0].header.window_len),
        MSS >> 7
    );
}
