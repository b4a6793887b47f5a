//! Connections that move from a listener that closes to another stack's. The test plays the switch.

use usnet_packet::signal::{self, SWITCH_MAC};

use super::*;

fn behind_switch(addresses: [&str; 2]) -> Script {
    let setup = Setup {
        has_switch: true,
        capabilities: Capabilities::offloading(1500),
        ..Setup::default()
    };
    Script::with(addresses, setup)
}

/// Closes the listener, and returns the one signal that this causes.
fn leave(script: &mut Script) -> Frame {
    script.host.unlisten();
    let mut sent = script.host.take_sent();
    assert_eq!((sent.len(), script.host.counts()[0]), (1, 0));
    assert_eq!(signal::parse(&sent[0]).unwrap().0, signal::Kind::Handover);
    sent.remove(0)
}

/// Makes the script's peer talk to a new stack, which gets the signal. Returns what that sends.
fn pass_on(script: &mut Script, addresses: [&str; 2], signal: Frame) -> Vec<SentSegment> {
    script.host = behind_switch(addresses).host;
    script.host.deliver([signal]);
    script.take_sent()
}

fn assert_answers(script: &mut Script, socket: &Socket) {
    script.take_sent();
    script.host.write(socket, pattern(0, 2 * MSS)).unwrap();
    let sent = script.take_sent();
    assert_eq!(script.range_of(&sent[0]).0, 0);
    assert_eq!(sent[0].acknowledgement, script.sequence);
    assert_eq!(
        sent[0].header.timestamp.is_some(),
        script.timestamp.is_some()
    );
}

#[test]
fn a_handshake_is_completed_by_the_heir() {
    for addresses in [V4, V6] {
        let mut script = behind_switch(addresses);
        let first = script.syn().remove(0);
        let signal = leave(&mut script);
        let again = pass_on(&mut script, addresses, signal);
        assert_eq!(
            (flags(&again), again[0].sequence),
            (vec![SYN | ACK], first.sequence)
        );
        script.send(ACK, b"request");
        let socket = script.host.accept().unwrap();
        assert_eq!(script.host.read(&socket), Some(Ok(b"request".into())));
        assert_answers(&mut script, &socket);
    }
}

#[test]
fn what_waits_to_be_accepted_moves_with_its_data_its_options_and_its_fin() {
    for (len, last, timestamp) in [(0, ACK, None), (50_000, ACK, Some([7, 0])), (9, FIN, None)] {
        let mut script = behind_switch(V6);
        script.timestamp = timestamp;
        script.handshake();
        for chunk in pattern(0, len).chunks(1000) {
            script.send(ACK, chunk);
        }
        script.send(last, b"");
        script.after(500);
        let signal = leave(&mut script);
        // The heir speaks at once, which tells the switch that it has taken the connection up.
        assert_eq!(flags(&pass_on(&mut script, V6, signal)), [ACK]);
        let (socket, mut read) = (script.host.accept().unwrap(), Vec::new());
        while let Some(Ok(bytes)) = script.host.read(&socket)
            && !bytes.is_empty()
        {
            read.extend(bytes);
        }
        assert_eq!(read, pattern(0, len));
        assert_eq!(script.host.read(&socket).is_some(), last != ACK);
        assert_answers(&mut script, &socket);
    }
}

#[test]
fn a_connection_with_too_much_data_to_move_is_reset() {
    let links = [Capabilities::offloading(1500), Capabilities::plain(1500)];
    for (capabilities, len) in links.into_iter().zip([61_000, 2000]) {
        let setup = Setup {
            has_switch: true,
            capabilities,
            ..Setup::default()
        };
        let mut script = Script::with(V4, setup);
        script.handshake();
        for chunk in pattern(0, len).chunks(1000) {
            script.send(ACK, chunk);
        }
        script.after(500);
        script.host.unlisten();
        assert_eq!(flags(&script.take_sent()), [RST | ACK]);
    }
}

#[test]
fn late_segments_are_returned_and_reset_only_if_they_come_back() {
    for late in [SYN, ACK] {
        let mut script = behind_switch(V4);
        script.host.unlisten();
        script.host.deliver([script.segment(late).frame()]);
        let returned = script.host.take_sent().remove(0);
        let ip = parse_ip(&returned);
        assert!(returned.starts_with(&SWITCH_MAC) && ip.validate(&returned).is_ok());
        assert_eq!((ip.source, ip.destination_port), (script.host.peer, PORT));
        script.host.deliver([returned]);
        assert_eq!(flags(&script.take_sent())[0] & RST, RST);
    }
}

#[test]
fn a_stack_without_a_switch_takes_no_handover() {
    let mut script = behind_switch(V4);
    script.handshake();
    let (signal, mut alone) = (leave(&mut script), Script::default());
    alone.host.deliver([signal]);
    assert!(alone.host.accept().is_none() && alone.take_sent().is_empty());
}

#[test]
fn no_damage_to_a_handover_panics_or_leaks() {
    let mut script = behind_switch(V4);
    script.timestamp = Some([7, 0]);
    script.handshake();
    script.send(ACK, b"data");
    script.after(500);
    let (signal, pool) = (leave(&mut script), &mut Pool::default());
    let mut adopted = 0;
    for (offset, value) in (0..signal.len()).flat_map(|at| [0, 1, 0x80, 0xff].map(|it| (at, it))) {
        let mut host = behind_switch(V4).host;
        let mut damaged = pool.copy(&signal, signal.offload);
        damaged[offset] = value;
        host.deliver([pool.copy(&signal[..offset], signal.offload), damaged]);
        while let Some(socket) = host.accept() {
            adopted += 1;
            let _ = host.write(&socket, pattern(0, 5000));
            host.wait(1);
            host.reset(&socket);
        }
        host.wait(200);
        assert_eq!((host.counts(), host.memory()), ([0; 3], 0));
    }
    assert!(adopted > 100, "{adopted}");
}
