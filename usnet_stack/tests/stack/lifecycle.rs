//! Opening and closing, as a peer and as the program see them.

use super::*;

#[test]
fn after_a_reset_the_data_is_read_and_then_the_error_once() {
    let (mut script, socket) = Script::established();
    script.send(ACK, b"last words");
    script.send(RST, b"");
    let host = &script.host;
    assert_eq!(host.read(&socket), Some(Ok(b"last words".into())));
    assert_eq!(host.read(&socket), Some(Err(ErrorKind::ConnectionReset)));
    assert_eq!(host.read(&socket), Some(Ok(vec![])));
    assert_eq!(host.write(&socket, b"x"), Err(ErrorKind::BrokenPipe));
    assert_eq!(host.counts(), [0, 0, 0]);
}

#[test]
fn data_that_nobody_will_read_resets_the_peer() {
    let (mut script, socket) = Script::established();
    script.send(ACK, b"unread");
    script.host.close(Rc::clone(&socket));
    assert_eq!(flags(&script.take_sent()), [RST | ACK]);

    let (mut script, socket) = Script::established();
    script.host.close(Rc::clone(&socket));
    assert_eq!(flags(&script.take_sent()), [FIN]);
    script.acknowledge(1);
    assert_eq!(flags(&script.send(ACK, b"late")), [RST | ACK]);
}

#[test]
fn a_silent_peer_is_given_up_on_only_while_data_is_unacknowledged() {
    let (mut script, socket) = Script::established();
    script.peer_port = PORT;
    let outgoing = script.host.connect(&[PORT]).unwrap();
    let syn = script.take_sent().remove(0);
    script.acknowledge_syn(&syn);
    script.send(SYN | ACK, b"");
    script.host.wait(100_000);
    assert_eq!(
        (script.host.read(&socket), script.host.read(&outgoing)),
        (None, None)
    );
    script.host.write(&socket, b"anyone there?").unwrap();
    script.host.wait(925);
    assert_eq!(script.host.read(&socket), Some(Err(ErrorKind::TimedOut)));

    assert_eq!(script.host.counter("TcpExtTCPAbortOnTimeout"), 1);

    script.host.close(Rc::clone(&outgoing));
    script.host.wait(121);
    assert_eq!(script.host.counts()[1], 0);
}

#[test]
fn a_connect_is_refused_or_times_out() {
    let mut script = Script::default();
    script.peer_port = PORT;
    let (refused, ignored) = (
        script.host.connect(&[PORT]).unwrap(),
        script.host.connect(&[81]).unwrap(),
    );
    let syn = script.take_sent().remove(0);
    script.acknowledge_syn(&syn);
    script.send(RST | ACK, b"");
    assert_eq!(
        script.host.connected(&refused),
        Some(Err(ErrorKind::ConnectionRefused))
    );
    script.host.wait(126);
    assert_eq!(script.host.connected(&ignored), None);
    script.host.wait(2);
    assert_eq!(
        script.host.connected(&ignored),
        Some(Err(ErrorKind::TimedOut))
    );
}

#[test]
fn a_port_is_outgoing_from_again_only_after_its_connection_ended_and_with_higher_numbers() {
    let mut script = Script::default();
    let socket = script.host.connect(&[1]).unwrap();
    let first = script.take_sent()[0].sequence;
    assert!(script.host.connect(&[1]).is_none());
    script.host.close(Rc::clone(&socket));
    script.take_sent();
    script.host.connect(&[1]).unwrap();
    assert_eq!(script.take_sent()[0].sequence.wrapping_sub(first), 65_538);
}

#[test]
fn two_syns_that_cross_make_one_connection() {
    for last in [ACK, SYN | ACK] {
        let mut script = Script::default();
        script.peer_port = PORT;
        let socket = script.host.connect(&[PORT]).unwrap();
        let ours = script.take_sent().remove(0);
        let answer = script.syn().remove(0);
        assert_eq!((answer.flags, answer.sequence), (SYN | ACK, ours.sequence));
        let sequence = script.sequence.wrapping_sub(u32::from(last & SYN != 0));
        script.exchange(&Sample {
            sequence,
            ..script.segment(last)
        });
        assert_eq!(script.host.connected(&socket), Some(Ok(())));
        script.send(ACK, b"hello");
        assert_eq!(script.host.read(&socket), Some(Ok(b"hello".into())));
    }
}

#[test]
fn two_fins_that_cross_end_in_time_wait() {
    let (mut script, socket) = Script::established();
    script.host.shutdown_write(&socket);
    assert_eq!(flags(&script.take_sent()), [FIN]);
    assert_eq!(flags(&script.send(FIN, b"")), [ACK]);
    assert_eq!(flags(&script.after(200)), [FIN]);
    script.acknowledge(1);
    script.send(ACK, b"");
    assert_eq!(
        (script.host.read(&socket), script.host.counts()),
        (Some(Ok(vec![])), [0, 0, 1])
    );
}

#[test]
fn what_was_written_is_delivered_before_unread_data_resets_the_peer() {
    let mut script = Script::default();
    script.window = 0;
    let socket = script.open();
    script.send(ACK, b"unread");
    script.host.write(&socket, b"farewell").unwrap();
    script.host.close(socket);
    assert_eq!(flags(&script.send(ACK, b"more")), [ACK]);
    script.window = 1000;
    assert_eq!(script.replies_to(&script.segment(ACK)), [(0, 8)]);
    script.acknowledge(8);
    assert_eq!(flags(&script.send(ACK, b"")), [RST | ACK]);
}

#[test]
fn a_window_that_opens_after_both_sides_closed_is_used_at_once() {
    let (mut script, socket) = Script::established();
    script.window = 0;
    script.send(FIN, b"");
    script.host.write(&socket, b"farewell").unwrap();
    script.host.close(socket);
    script.window = 1000;
    let sent = script.send(ACK, b"");
    assert_eq!((flags(&sent), sent[0].len), (vec![FIN], 8));
}

#[test]
fn a_connection_dropped_against_a_peer_that_never_reads_is_freed_after_two_minutes() {
    let mut script = Script::default();
    script.window = 0;
    let socket = script.open();
    script.host.write(&socket, pattern(0, CHUNK)).unwrap();
    script.host.close(socket);
    for _ in 0..119 {
        script.after(1000);
        script.send(ACK, b"");
    }
    assert_eq!(script.host.counts(), [0, 1, 0]);
    assert_eq!(flags(&script.after(1000)).last(), Some(&(RST | ACK)));
    script.host.wait(3);
    assert_eq!((script.host.counts(), script.host.memory()), ([0; 3], 0));
}

#[test]
fn keep_alive_spares_a_peer_that_answers_and_finds_one_that_is_gone() {
    let (mut script, socket) = Script::established();
    let host = &script.host;
    host.configure(&socket, |options| options.keepalive.enabled = true);
    assert!(script.after(7_199_999).is_empty());
    let probe = script.after(1).remove(0);
    assert_eq!(probe.sequence.wrapping_add(1), script.acknowledgement);
    script.send(ACK, b"");
    assert_eq!(flags(&script.after(7_200_000 + 9 * 75_000 - 1)), [ACK; 9]);
    assert_eq!(script.host.read(&socket), None);
    script.after(1);
    assert_eq!(script.host.read(&socket), Some(Err(ErrorKind::TimedOut)));
}

#[test]
fn an_exit_has_nothing_to_wait_for_but_what_is_unacknowledged() {
    let (mut script, socket) = Script::established();
    script.host.write(&socket, b"hello").unwrap();
    script.host.close(Rc::clone(&socket));
    for (len, expected) in [(4, [false, false]), (1, [true, false]), (1, [true, true])] {
        script.acknowledge(len);
        script.send(ACK, b"");
        let is_past = |milestone| socket.events().contains(milestone);
        assert_eq!([Events::DELIVERED, Events::FINISHED].map(is_past), expected);
    }
}

#[test]
fn a_reset_suits_the_peer_whether_or_not_the_data_in_flight_has_reached_it() {
    let (mut script, socket) = Script::established();
    script.host.write(&socket, b"hello").unwrap();
    script.take_sent();
    script.host.reset(&socket);
    assert_eq!(script.sends_within(0), [(5, 5), (0, 0)]);
}

#[test]
fn an_ack_from_the_peers_time_wait_is_reset_and_the_syn_repeated_at_once_but_not_for_ever() {
    let mut script = Script::default();
    script.peer_port = PORT;
    let socket = script.host.connect(&[PORT]).unwrap();
    let syn = script.take_sent().remove(0);
    script.acknowledgement = syn.sequence.wrapping_add(1_000_000);
    for _ in 0..3 {
        assert_eq!(flags(&script.send(ACK, b"")), [RST, SYN]);
    }
    assert_eq!(flags(&script.send(ACK, b"")), [RST]);
    let before = script.host.counter("TcpExtTCPSynRetrans");
    assert_eq!(flags(&script.after(1000)), [SYN]);
    assert_eq!(script.host.counter("TcpExtTCPSynRetrans"), before + 1);
    script.acknowledge_syn(&syn);
    script.syn_with(ACK);
    assert_eq!(script.host.connected(&socket), Some(Ok(())));
}
