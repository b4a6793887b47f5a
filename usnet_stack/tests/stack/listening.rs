//! Handshakes that peers begin, the backlog, SYN cookies and TIME-WAIT.

use super::*;

/// The default of `Limits::backlog`.
const BACKLOG: usize = 4096;

/// A listener whose SYN queue is full.
fn flooded() -> Script {
    let mut script = Script::with(
        V4,
        limited(Limits {
            backlog: 8,
            ..Limits::default()
        }),
    );
    for port in 1..=8 {
        script.peer_port = port;
        script.syn();
    }
    script.peer_port = 999;
    script
}

#[test]
fn a_syn_is_answered_with_the_options_that_it_offered() {
    let mut script = Script::default();
    let options = |seen: Vec<SentSegment>| {
        let header = seen[0].header;
        (
            header.max_seg_size,
            header.window_scale,
            header.sack_permitted,
        )
    };
    assert_eq!(options(script.syn()), (Some(1460), Some(7), true));
    (script.peer_port, script.options) = (1000, Vec::new());
    assert_eq!(options(script.syn()), (Some(1460), None, false));
    script.host.connect(&[1]).unwrap();
    assert_eq!(options(script.take_sent()), (Some(1460), Some(7), true));
}

#[test]
fn a_closed_port_answers_with_a_reset_and_a_reset_with_nothing() {
    let mut script = Script::default();
    script.host.unlisten();
    assert_eq!(flags(&script.syn()), [RST | ACK]);
    assert_eq!(flags(&script.send(ACK, b"")), [RST]);
    assert!(script.send(RST, b"").is_empty());
}

#[test]
fn an_unanswered_syn_ack_is_retransmitted_and_then_given_up() {
    let mut script = Script::default();
    script.syn();
    script.host.wait(64);
    assert_eq!(flags(&script.take_sent()), [SYN | ACK; 5]);
    assert_eq!(script.host.counts(), [0, 0, 0]);
}

#[test]
fn connections_queue_in_order_up_to_the_backlog_and_the_next_waits_its_turn() {
    let mut script = Script::default();
    for port in 1..BACKLOG as u16 {
        script.peer_port = port;
        script.handshake();
    }
    script.peer_port = 9000;
    script.syn();
    let waiting = script.segment(ACK);
    script.peer_port = 9001;
    script.handshake();
    script.exchange(&waiting);
    script.peer_port = 9002;
    assert!(script.syn().is_empty());
    assert_eq!(script.host.counts(), [1, BACKLOG, 0]);

    assert_eq!(script.host.accept().unwrap().path.tuple.remote_port, 1);
    script.exchange(&waiting);
    assert_eq!(script.host.counts(), [0, BACKLOG + 1, 0]);
}

#[test]
fn time_wait_answers_a_repeated_fin_gives_way_to_a_new_syn_and_expires() {
    for reused in [false, true] {
        let (mut script, socket) = Script::established();
        script.host.close(Rc::clone(&socket));
        script.take_sent();
        script.acknowledge(1);
        let fin = script.segment(FIN);
        assert_eq!(flags(&script.send(FIN, b"")), [ACK]);
        assert_eq!(script.host.counts(), [0, 0, 1]);
        assert_eq!(script.exchange(&fin)[0].acknowledgement, script.sequence);
        if reused {
            script.sequence = script.sequence.wrapping_add(1000);
            script.handshake();
        }
        script.host.wait(62);
        assert_eq!(script.host.counts(), [0, reused.into(), 0]);
    }
}

#[test]
fn a_flood_of_syns_takes_no_memory_beyond_the_backlog_and_keeps_nobody_out() {
    let mut script = Script::default();
    for port in 1000..30_000 {
        script.peer_port = port;
        assert_eq!(flags(&script.syn()), [SYN | ACK]);
    }
    assert_eq!(
        (script.host.counts(), script.host.memory()),
        ([BACKLOG, 0, 0], 0)
    );

    // The cookie has kept the MSS, the window scale and SACK.
    (script.peer_port, script.window) = (999, 30);
    let socket = script.open();
    let cookies = ["Sent", "Recv"].map(|it| script.host.counter(&format!("TcpExtSyncookies{it}")));
    assert_eq!(cookies, [29_001 - BACKLOG as u64, 1]);
    script.host.write(&socket, &[0; 10_000]).unwrap();
    assert_eq!(script.sends_within(0), [(0, MSS), (MSS, 2 * MSS)]);
    assert!(
        script.exchange(&script.data(ACK, 10..20))[0]
            .header
            .sack_ranges[0]
            .is_some()
    );
}

#[test]
fn a_cookie_that_is_altered_expired_or_for_another_tuple_opens_nothing() {
    let mut script = flooded();
    script.syn();
    let good = script.segment(ACK);
    let mut bad: Vec<_> = (0..32)
        .map(|bit| Sample {
            acknowledgement: good.acknowledgement ^ 1 << bit,
            ..good.clone()
        })
        .collect();
    bad.push(Sample {
        sequence: good.sequence.wrapping_add(1),
        ..good.clone()
    });
    script.peer_port += 1;
    bad.push(script.segment(ACK));
    for sample in &bad {
        assert_eq!(flags(&script.exchange(sample)), [RST]);
    }
    script.after(128_000);
    assert_eq!(flags(&script.exchange(&good)), [RST]);
    assert_eq!(script.host.counts(), [0, 0, 0]);
}

#[test]
fn a_stream_whose_first_segments_are_lost_survives_on_a_cookie() {
    let mut script = flooded();
    script.syn();
    script.after(60_000);
    assert!(script.exchange(&script.data(ACK, 100..200)).is_empty());
    script.exchange(&script.data(ACK, 0..100));
    let socket = script.host.accept().unwrap();
    assert_eq!(script.host.read(&socket), Some(Ok(pattern(0, 100).into())));
}

#[test]
fn health_checks_by_the_thousand_leave_no_trace() {
    let mut script = Script::default();
    for port in 1..6000 {
        script.peer_port = port;
        script.syn();
        if port % 3 > 0 {
            script.send(ACK, b"");
        }
        script.send(if port % 3 == 1 { FIN } else { RST }, b"");
        script
            .host
            .accept()
            .into_iter()
            .for_each(|socket| script.host.close(socket));
        if flags(&script.take_sent()) == [FIN] {
            script.acknowledge(1);
            script.send(ACK, b"");
        }
    }
    assert_eq!((script.host.counts(), script.host.memory()), ([0; 3], 0));
    assert_eq!(script.host.run_timers(), None);
}

#[test]
fn a_syn_in_the_batch_that_ends_the_tuples_last_connection_is_answered() {
    for flags_of_last in [FIN, RST] {
        let (mut script, socket) = Script::established();
        script.host.shutdown_write(&socket);
        script.acknowledge(1);
        script.host.deliver([
            script.segment(flags_of_last).frame(),
            script.data(SYN, 1000..1000).frame(),
        ]);
        assert_eq!(flags(&script.take_sent()).last(), Some(&(SYN | ACK)));
    }
}

#[test]
fn a_connection_that_takes_over_a_tuple_gets_none_of_the_last_ones_data() {
    let mut script = Script::default();
    script.window = 0;
    let old = script.open();
    script.host.write(&old, b"for the first").unwrap();
    script.send(RST, b"");
    script.window = 1000;
    let new = script.open();
    script.host.write(&new, b"new").unwrap();
    assert_eq!(script.sends_within(0), [(0, 3)]);
    assert_eq!(
        script.host.read(&old),
        Some(Err(ErrorKind::ConnectionReset))
    );
}
