//! The relay, between a peer and a stack that plays the kernel.

use proptest::prelude::*;
use usnet_stack::options::Keepalive;
use usnet_testkit::stack::relay::{self, Grammar, Relayed};

use super::*;

fn established(addresses: [&str; 2]) -> (Script<Relayed>, Rc<Socket>) {
    let mut script = Relayed::script(addresses);
    script.handshake();
    assert_eq!(flags(&script.after(1000)), [ACK]);
    let socket = script.host.kernel.accept().unwrap();
    (script, socket)
}

/// Has the program call the peer, and returns the SYN on the wire.
fn call(addresses: [&str; 2]) -> (Script<Relayed>, Rc<Socket>, SentSegment) {
    let mut script = Relayed::script(addresses);
    script.peer_port = PORT;
    let socket = script.host.kernel.connect(&[PORT]).unwrap();
    let syn = script.take_sent().remove(0);
    script.acknowledge_syn(&syn);
    (script, socket, syn)
}

fn error_of(script: &Script<Relayed>, socket: &Socket) -> Option<ErrorKind> {
    script.host.kernel.read(socket)?.err()
}

#[test]
fn the_kernel_accepts_only_after_the_peers_ack_and_sees_the_peers_address() {
    for addresses in [V4, V6] {
        let mut script = Relayed::script(addresses);
        assert_eq!(flags(&script.syn()), [SYN | ACK]);
        assert!(script.host.kernel.accept().is_none());
        script.send(ACK, b"hello");
        let socket = script.host.kernel.accept().unwrap();
        let tuple = socket.path.tuple;
        assert_eq!(
            (tuple.remote.to_string(), tuple.remote_port),
            (addresses[1].into(), 999)
        );
        assert_eq!(script.host.kernel.read(&socket), Some(Ok(b"hello".into())));
    }
}

#[test]
fn a_closed_port_refuses_and_a_filtered_one_is_silent() {
    let mut script = Relayed::script(V4);
    script.host.is_filtered = true;
    assert!(script.syn().is_empty() && script.after(100_000).is_empty());
    assert!(script.host.relay.is_idle());

    script.host.is_filtered = false;
    script.host.kernel.unlisten();
    let refusal = script.syn();
    assert_eq!(flags(&refusal), [RST | ACK]);
    assert_eq!(refusal[0].acknowledgement, script.sequence);
    assert!(script.host.relay.is_idle());
}

#[test]
fn a_server_may_speak_first_and_each_side_may_close_its_half() {
    let (mut script, socket) = established(V4);
    script.host.kernel.write(&socket, b"banner").unwrap();
    script.host.kernel.shutdown_write(&socket);
    let sent = script.take_sent();
    assert_eq!((flags(&sent), sent[0].len), (vec![FIN], 6));
    script.acknowledge(7);
    script.send(FIN, b"still sending");
    let read = || script.host.kernel.read(&socket).unwrap().unwrap();
    assert_eq!([read(), read()], [&b"still sending"[..], b""]);
    script.after(100);
    assert!(script.host.relay.is_idle());
}

#[test]
fn a_reset_crosses_in_both_directions_after_the_data_before_it() {
    let (mut script, socket) = established(V4);
    script.send(ACK, b"last words");
    script.send(RST, b"");
    script.after(100);
    assert_eq!(
        script.host.kernel.read(&socket),
        Some(Ok(b"last words".into()))
    );
    assert_eq!(error_of(&script, &socket), Some(ErrorKind::ConnectionReset));

    let (mut script, socket) = established(V4);
    script.host.kernel.write(&socket, b"last words").unwrap();
    script.host.kernel.reset(&socket);
    assert_eq!(script.sends_within(0), [(0, 10)]);
    // The peer has lost that segment.
    assert!(
        script
            .sends_within(2000)
            .iter()
            .all(|&range| range == (0, 10))
    );
    script.acknowledge(10);
    assert!(script.send(ACK, b"")[0].flags & RST != 0);
    assert!(script.host.relay.is_idle());
}

#[test]
fn a_peer_that_never_reads_holds_the_program_back_with_bounded_memory() {
    let (mut script, socket) = established(V4);
    script.window = 0;
    script.send(ACK, b"");
    let mut written = 0;
    for _ in 0..200 {
        written += script
            .host
            .kernel
            .write(&socket, pattern(written, CHUNK))
            .unwrap();
        script.after(10);
    }
    assert!(written < 3 << 20, "{written}");
    assert!(script.host.memory.allocated() < 1 << 20);
}

#[test]
fn a_peer_that_never_reads_does_not_outlast_the_programs_socket() {
    let (mut script, socket) = established(V4);
    script.window = 0;
    script.send(FIN, b"request");
    script.host.kernel.read(&socket);
    script.host.kernel.write(&socket, b"response").unwrap();
    script.host.kernel.close(socket);
    for _ in 0..13 {
        script.after(10_000);
        script.send(ACK, b"");
    }
    assert!(script.host.relay.is_idle());
}

#[test]
fn replaying_a_cookie_does_not_let_a_flood_through() {
    let mut script = Relayed::script(V4);
    let flood = |script: &mut Script<Relayed>, port| {
        script.peer_port = port;
        script.syn();
    };
    (1000..2000).for_each(|port| flood(&mut script, port));
    let (cookie, reset) = (script.segment(ACK), script.segment(RST));
    for port in 2000..6000 {
        for _ in 0..2 {
            script.exchange(&cookie);
            script.exchange(&reset);
        }
        flood(&mut script, port);
    }
    let [half_open, ..] = script.host.kernel.counts();
    assert!(half_open <= 1024, "{half_open}");
}

#[test]
fn a_program_that_never_reads_closes_the_peers_window() {
    let (mut script, _socket) = established(V4);
    let mut window = 1;
    while window > 0 {
        let sent = script.sequence.wrapping_sub(script.starts[0]) as usize;
        assert!(sent < 8 << 20 && script.host.memory.allocated() < 4 << 20);
        let mut replies = script.send(ACK, pattern(sent, 1000));
        replies.extend(script.after(1));
        window = replies.last().map_or(window, |it| it.header.window_len);
    }
}

#[test]
fn a_vanished_peer_becomes_an_error_for_a_program_that_has_written() {
    let (mut script, socket) = established(V4);
    script.host.kernel.write(&socket, b"anyone?").unwrap();
    script.after(60_000);
    assert_eq!(error_of(&script, &socket), None);
    script.after(1_000_000);
    assert_eq!(error_of(&script, &socket), Some(ErrorKind::ConnectionReset));
    assert!(script.host.relay.is_idle());
}

#[test]
fn the_programs_keep_alive_tells_a_living_peer_from_a_dead_one() {
    let (mut script, socket) = established(V4);
    script.send(ACK, b"hello");
    script.host.kernel.read(&socket);
    let keepalive = Keepalive {
        enabled: true,
        idle: Some(5),
        interval: Some(1),
        probes: Some(3),
    };
    script
        .host
        .kernel
        .configure(&socket, |it| it.keepalive = keepalive);
    script.after(100);
    for _ in 0..10 {
        assert_eq!(flags(&script.after(5500)), [ACK]);
        script.send(ACK, b"");
    }
    assert_eq!(error_of(&script, &socket), None);
    script.after(10_000);
    assert_eq!(error_of(&script, &socket), Some(ErrorKind::TimedOut));
    assert!(script.host.relay.is_idle());
}

#[test]
fn an_outgoing_connection_is_made_refused_or_unreachable_as_without_the_relay() {
    for (addresses, kind) in [(V4, [3, 1]), (V6, [1, 3])] {
        let (mut script, socket, _) = call(addresses);
        assert_eq!(script.host.kernel.connected(&socket), None);
        assert_eq!(flags(&script.syn_with(ACK)), [ACK]);
        assert_eq!(script.host.kernel.connected(&socket), Some(Ok(())));

        let (mut script, socket, _) = call(addresses);
        script.send(RST | ACK, b"");
        let result = script.host.kernel.connected(&socket);
        assert_eq!(result, Some(Err(ErrorKind::ConnectionRefused)));

        let (mut script, socket, syn) = call(addresses);
        let header = [kind[0], kind[1], 0, 0, 0, 0, 0, 0];
        script.exchange(&Sample::icmp_error(
            script.host.kernel.peer,
            &syn.frame,
            header,
        ));
        let result = script.host.kernel.connected(&socket);
        assert_eq!(result, Some(Err(ErrorKind::HostUnreachable)));
        assert!(script.host.errors.len() == 1 && script.host.relay.is_idle());
    }
}

#[test]
fn the_kernel_sees_only_the_start_of_a_flood_and_a_real_peer_gets_in_by_a_cookie() {
    let mut script = Relayed::script(V4);
    for port in 1000..21_000 {
        script.peer_port = port;
        assert_eq!(flags(&script.syn()), [SYN | ACK]);
    }
    assert_eq!(script.host.grammar.segments, 512);
    script.peer_port = 999;
    script.syn();
    script.send(ACK, b"hello");
    let socket = script.host.kernel.accept().unwrap();
    assert_eq!(script.host.kernel.read(&socket), Some(Ok(b"hello".into())));

    script.after(200_000);
    script.host.kernel.reset(&socket);
    script.after(0);
    assert!(script.host.relay.is_idle());
    script.host.kernel.unlisten();
    script.peer_port = 998;
    assert_eq!(flags(&script.syn()), [RST | ACK]);
}

#[test]
fn both_streams_arrive_intact_through_loss_and_reordering() {
    const LEN: usize = 3_000_000;
    for (seed, addresses @ [server, client]) in [(1, V4), (2, V6)] {
        let (mut host, mut random) = (Relayed::new(addresses), fastrand::Rng::with_seed(seed));
        let mut peer = Host::new([client, server], [PEER_MAC, HOST_MAC], Setup::default());
        let mut impair = |mut frames: Vec<Frame>| {
            frames.retain(|_| random.u32(..100) >= 3);
            frames.chunks_mut(4).for_each(|it| random.shuffle(it));
            frames
        };
        let mut sockets = [peer.connect(&[1]), None];
        let (mut written, mut read) = ([0; 2], [0; 2]);
        while read != [LEN; 2] {
            let (step, mut replies) = (Duration::from_millis(5), Vec::new());
            for frame in impair(peer.take_sent()) {
                replies.extend(host.run(Some(frame), Duration::ZERO));
            }
            replies.extend(host.run(None, step));
            peer.advance(step);
            peer.deliver(impair(replies));
            assert!(peer.now < Instant::from_secs(1600), "stalled at {read:?}");
            sockets[1] = sockets[1].take().or_else(|| host.kernel.accept());
            for (end, stack) in [&peer, &host.kernel].into_iter().enumerate() {
                let Some(socket) = &sockets[end] else {
                    continue;
                };
                written[end] +=
                    (stack.write(socket, pattern(written[end], LEN - written[end]))).unwrap();
                while let Some(bytes) = stack.read(socket).map(Result::unwrap) {
                    assert!(bytes == pattern(read[end], bytes.len()));
                    read[end] += bytes.len();
                }
            }
        }
        assert_eq!(host.grammar.repeated, 0);
    }
}

#[test]
fn the_grammar_refuses_what_a_peer_could_send() {
    let script = Script::default();
    let accepts = |sample: Sample| {
        let frame = sample.frame();
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            Grammar::default().check(&frame)
        }))
        .is_ok()
    };
    assert!(accepts(script.segment(ACK)));
    let hostile = [
        script.sack(&[(1, 2)]),
        script.segment(ACK | 0x20),
        script.segment(ACK).hops(1),
        script.segment(ACK).payload(b"no SYN"),
        Sample {
            options: vec![2, 4, 0, 48, 3, 3, 4, 0],
            ..script.segment(SYN)
        },
    ];
    assert!(!hostile.into_iter().any(accepts));
}

#[test]
fn whatever_the_peer_sends_the_kernel_gets_only_the_grammar() {
    let config = ProptestConfig {
        cases: 1500,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    };
    let read = std::cell::Cell::new(0);
    proptest!(config, |(bytes in prop::collection::vec(any::<u8>(), 0..1500))| {
        read.set(read.get() + relay::fuzz(&bytes));
    });
    assert!(
        read.get() > 1_000_000,
        "the peers got only {read:?} bytes through"
    );
}
