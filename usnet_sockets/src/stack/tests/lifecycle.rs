//! Opening and closing, as a peer and as the program see them.

use std::io::ErrorKind;
use std::net::Shutdown;

use usnet_devices::os::Poller;
use usnet_devices::packet::{Content, NeighbourKind, Packet, solicitation};

use super::*;

#[test]
fn the_syn_ack_offers_the_links_mss_and_the_scale_that_smoltcp_will_use() {
    let mut script = Script::new();
    let offered = script.syn().remove(0).options;
    assert_eq!(offered[..7], [2, 4, 5, 180, 3, 3, WINDOW_SHIFT]);
    script.host.dial(&[1]).unwrap();
    assert_eq!(script.seen()[0].options[..7], offered[..7]);
}

#[test]
fn a_closed_port_answers_with_a_reset_and_a_reset_with_nothing() {
    let mut script = Script::new();
    script
        .host
        .stack
        .unlisten(script.host.now, &script.listener);
    assert_eq!(flags(&script.syn()), [RST | ACK]);
    assert_eq!(flags(&script.send(ACK, b"")), [RST]);
    assert!(script.send(RST, b"").is_empty());
}

#[test]
fn a_segment_with_a_wrong_checksum_is_ignored() {
    let mut script = Script::new();
    let mut frame = script.segment(SYN).frame();
    frame[40] ^= 1;
    script.host.deliver([frame]);
    assert_eq!((script.seen().len(), script.host.counts()), (0, [0, 0, 0]));
}

#[test]
fn an_unconfirmed_handshake_is_repeated_and_then_forgotten() {
    let mut script = Script::new();
    script.syn();
    script.host.wait(64);
    assert_eq!(flags(&script.seen()), [SYN | ACK; 5]);
    assert_eq!(script.host.counts(), [0, 0, 0]);
}

#[test]
fn connections_queue_in_order_up_to_the_backlog_and_the_next_waits_its_turn() {
    let mut script = Script::new();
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

    assert_eq!(accept(&script.listener).unwrap().path.tuple.remote_port, 1);
    script.exchange(&waiting);
    assert_eq!(script.host.counts(), [0, BACKLOG + 1, 0]);
}

#[test]
fn a_segment_wakes_only_the_reader_of_its_own_socket() {
    let (mut script, first) = Script::established();
    script.peer_port += 1;
    script.handshake();
    let sockets = [first, accept(&script.listener).unwrap()];
    let counters = sockets.each_ref().map(|socket| {
        let counter = Arc::<Counter>::default();
        let read = script.host.stack.poll_read(
            script.host.now,
            socket,
            &mut [0],
            &Arc::clone(&counter).into(),
        );
        assert!(read.is_pending());
        counter
    });
    script.send(ACK, b"hello");
    assert_eq!(
        counters.map(|counter| counter.0.load(Ordering::Relaxed)),
        [0, 1]
    );
}

#[test]
fn a_write_wakes_the_switch_before_it_returns() {
    let (mut script, socket) = Script::established();
    let poller = Poller::new().unwrap();
    poller.watch(script.host.sent.readiness(), 0).unwrap();
    let wakeups = || {
        poller
            .wait(Some(std::time::Duration::ZERO))
            .unwrap()
            .count()
    };
    assert!(script.host.sent.prepare_to_sleep() && wakeups() == 0);
    script.host.write(&socket, b"x").unwrap();
    assert_eq!(wakeups(), 1);
}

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
    script.host.stack.close(script.host.now, &socket);
    assert_eq!(flags(&script.seen()), [RST | ACK]);

    let (mut script, socket) = Script::established();
    script.host.stack.close(script.host.now, &socket);
    assert_eq!(flags(&script.seen()), [FIN]);
    assert_eq!(flags(&script.send(ACK, b"late")), [RST | ACK]);
}

#[test]
fn time_wait_answers_a_repeated_fin_gives_way_to_a_new_syn_and_expires() {
    for reused in [false, true] {
        let (mut script, socket) = Script::established();
        script.host.stack.close(script.host.now, &socket);
        script.seen();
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
fn dropping_a_listener_resets_its_queue_and_spares_what_was_accepted() {
    let (mut script, socket) = Script::established();
    let reset = script.segment(RST);
    script.peer_port += 1;
    script.handshake();
    assert_eq!(
        script
            .host
            .stack
            .unlisten(script.host.now, &script.listener),
        [socket.path]
    );
    assert_eq!(flags(&script.seen()), [RST | ACK]);
    assert_eq!(script.host.stack.take_ended_survivors(), []);
    script.exchange(&reset);
    assert_eq!(script.host.stack.take_ended_survivors(), [socket.path]);
}

#[test]
fn a_silent_peer_is_given_up_on_only_while_it_owes_an_answer() {
    let (mut script, socket) = Script::established();
    script.peer_port = PORT;
    let dialled = script.host.dial(&[PORT]).unwrap();
    script.acknowledgement = script.seen()[0].sequence.wrapping_add(1);
    script.send(SYN | ACK, b"");
    script.host.wait(100_000);
    assert_eq!(
        (script.host.read(&socket), script.host.read(&dialled)),
        (None, None)
    );
    script.host.write(&socket, b"anyone there?").unwrap();
    script.host.wait(925);
    assert_eq!(script.host.read(&socket), Some(Err(ErrorKind::TimedOut)));

    script.host.stack.close(script.host.now, &dialled);
    script.host.wait(121);
    assert_eq!(script.host.counts()[1], 0);
}

#[test]
fn a_dial_is_refused_or_times_out() {
    let outcome = |script: &Script, socket| {
        script
            .host
            .stack
            .poll_connected(socket, Waker::noop())
            .map_err(|error| error.kind())
    };
    let mut script = Script::new();
    script.peer_port = PORT;
    let (refused, ignored) = (
        script.host.dial(&[PORT]).unwrap(),
        script.host.dial(&[81]).unwrap(),
    );
    script.acknowledgement = script.seen()[0].sequence.wrapping_add(1);
    script.send(RST | ACK, b"");
    assert_eq!(
        outcome(&script, &refused),
        Poll::Ready(Err(ErrorKind::ConnectionRefused))
    );
    script.host.wait(126);
    assert_eq!(outcome(&script, &ignored), Poll::Pending);
    script.host.wait(2);
    assert_eq!(
        outcome(&script, &ignored),
        Poll::Ready(Err(ErrorKind::TimedOut))
    );
}

#[test]
fn a_port_is_dialled_from_again_only_after_its_connection_ended_and_with_higher_numbers() {
    let mut script = Script::new();
    let socket = script.host.dial(&[1]).unwrap();
    let first = script.seen()[0].sequence;
    assert!(script.host.dial(&[1]).is_none());
    script.host.stack.close(script.host.now, &socket);
    assert_eq!(script.host.dial(&[1, 2]).unwrap().path.tuple.local_port, 2);
    script.seen();
    assert_eq!(script.host.dial(&[1, 2]).unwrap().path.tuple.local_port, 1);
    assert_eq!(script.seen()[0].sequence.wrapping_sub(first), 65_538);
}

#[test]
fn shutdown_wakes_a_blocked_reader_and_refuses_later_writes() {
    let (script, socket) = Script::established();
    let (host, counter) = (&script.host, Arc::<Counter>::default());
    assert!(
        host.stack
            .poll_read(host.now, &socket, &mut [0], &Arc::clone(&counter).into())
            .is_pending()
    );
    host.stack
        .shutdown(host.now, &socket, Shutdown::Both)
        .unwrap();
    assert_eq!(counter.0.load(Ordering::Relaxed), 1);
    assert_eq!(host.read(&socket), Some(Ok(vec![])));
    assert_eq!(host.write(&socket, b"x"), Err(ErrorKind::BrokenPipe));
}

#[test]
fn the_first_packet_waits_for_its_neighbour() {
    for addresses in [V4, V6] {
        let mut host = Host::new(addresses, [HOST_MAC, PEER_MAC], Medium::default());
        host.set_neighbours(&[]);
        host.dial(&[1]).unwrap();
        let asked: Vec<_> = host
            .take_sent()
            .iter()
            .map(|frame| Packet::parse(frame).unwrap().content)
            .collect();
        assert!(
            matches!(asked[..], [Content::Neighbour(question)] if question.kind == NeighbourKind::Solicitation(host.peer))
        );

        host.deliver(solicitation(
            PEER_MAC,
            host.peer,
            host.address,
            &mut Pool::default(),
        ));
        let [answer, syn] = <[Frame; 2]>::try_from(host.take_sent()).unwrap();
        let Content::Neighbour(said) = Packet::parse(&answer).unwrap().content else {
            panic!("{answer:?}")
        };
        assert_eq!(
            (said.kind, said.address, said.mac),
            (NeighbourKind::Advertisement, host.address, Some(HOST_MAC))
        );
        assert_eq!(
            (&syn[..6], parse_ip(&syn).destination_port),
            (&PEER_MAC[..], PORT)
        );
    }
}

#[test]
fn without_the_switch_what_is_for_another_host_or_from_none_draws_no_answer() {
    let mut script = Script::new();
    let mut samples = [(); 4].map(|()| script.segment(SYN));
    samples[0].macs.1 = [2; 6];
    samples[1].to.set_ip([198, 51, 100, 9].into());
    samples[2].from.set_ip([127, 0, 0, 1].into());
    samples[3].from.set_ip(script.host.address);
    assert!(
        samples
            .iter()
            .all(|sample| script.exchange(sample).is_empty())
    );
    assert_eq!(script.host.counts(), [0, 0, 0]);
}
