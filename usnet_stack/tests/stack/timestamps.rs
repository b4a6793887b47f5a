//! Timestamps and PAWS (RFC 7323).

use super::*;

/// The peer's first TSval. Its clock wraps right after the handshake.
const FIRST: u32 = u32::MAX - 50;

pub(super) fn script_with_timestamps(setup: Setup) -> Script {
    let mut script = Script::with(V4, setup);
    script.timestamp = Some([FIRST, 0]);
    script
}

/// Sets the peer's clock to so many ticks after its first value.
fn set_clock(script: &mut Script, ticks: u32) {
    script.timestamp.as_mut().unwrap()[0] = FIRST.wrapping_add(ticks);
}

fn value(seen: &SentSegment) -> u32 {
    seen.header.timestamp.unwrap().tsval
}

/// In ticks after the peer's first value.
fn echo(seen: &SentSegment) -> u32 {
    seen.header.timestamp.unwrap().tsecr.wrapping_sub(FIRST)
}

#[test]
fn timestamps_are_used_only_if_both_sides_offer_them_and_come_out_of_the_payload() {
    let with_cookies = limited(Limits {
        backlog: 1,
        ..Limits::default()
    });
    for (in_syn, in_ack) in [(true, true), (true, false), (false, false)] {
        for takes_cookie in [false, true] {
            let mut script = script_with_timestamps(with_cookies);
            if takes_cookie {
                script.syn();
                script.peer_port += 1;
            }
            script.timestamp.take_if(|_| !in_syn);
            assert_eq!(script.syn()[0].header.timestamp.is_some(), in_syn);
            script.timestamp.take_if(|_| !in_ack);
            script.send(ACK, b"");
            let socket = script.host.accept().unwrap();
            script.host.write(&socket, &[0; 3000]).unwrap();
            let sent = script.take_sent().remove(0);
            assert_eq!(sent.frame.len(), 1514);
            assert_eq!(sent.len, if in_ack { MSS - 12 } else { MSS });
            assert_eq!(sent.frame[54..58] == [1, 1, 8, 10], in_ack);
        }
    }
}

#[test]
fn the_offset_is_secret_and_a_tuples_next_connection_starts_later() {
    let first = |script: &mut Script, port| {
        script.peer_port = port;
        let first = value(&script.syn()[0]);
        script.send(RST, b"");
        first
    };
    let [mut one, mut other] = [(); 2].map(|()| script_with_timestamps(Setup::default()));
    let before = first(&mut one, 1);
    assert!(before != first(&mut one, 2) && before != first(&mut other, 1));
    one.after(1000);
    assert_eq!(first(&mut one, 1).wrapping_sub(before), 1000);
}

#[test]
fn a_repeated_syn_is_the_one_that_is_echoed() {
    let mut script = script_with_timestamps(Setup::default());
    script.syn();
    script.sequence = script.sequence.wrapping_sub(1);
    set_clock(&mut script, 1000);
    assert_eq!(echo(&script.syn()[0]), 1000);
}

#[test]
fn a_segment_from_before_the_sequence_numbers_wrapped_is_refused() {
    let mut script = script_with_timestamps(Setup::default());
    let socket = script.open();
    set_clock(&mut script, 3400);
    script.send(ACK, b"one ");
    set_clock(&mut script, 0);
    let answer = script.exchange(&script.segment(FIN).payload(b"old"));
    assert_eq!(answer[0].acknowledgement, script.sequence);
    set_clock(&mut script, 3400);
    script.send(ACK, b"new");
    assert_eq!(script.host.read(&socket), Some(Ok(b"one new".into())));

    // Resets are exempt (RFC 7323 §5.2).
    set_clock(&mut script, 0);
    script.send(RST, b"");
    assert_eq!(
        script.host.read(&socket),
        Some(Err(ErrorKind::ConnectionReset))
    );
}

#[test]
fn after_25_idle_days_the_peers_wrapped_clock_is_accepted() {
    let mut script = script_with_timestamps(Setup::default());
    let (socket, seconds) = (script.open(), 25 * 86_400);
    script.host.wait(seconds.into());
    set_clock(&mut script, seconds * 1000);
    script.send(ACK, b"back");
    assert_eq!(echo(&script.after(1)[0]), seconds * 1000);
    assert_eq!(script.host.read(&socket), Some(Ok(b"back".into())));
}

/// The examples of RFC 7323 §4.3.
#[test]
fn the_echo_is_of_the_earliest_unacknowledged_segment_and_of_the_one_that_fills_a_gap() {
    let mut script = script_with_timestamps(Setup::default());
    let _socket = script.open();
    let mut send = |parts: &[(u32, usize)]| {
        let frames = Vec::from_iter(parts.iter().map(|&(ticks, start)| {
            set_clock(&mut script, ticks);
            script.data(ACK, start..start + 10).frame()
        }));
        script.host.deliver(frames);
        script.take_sent().pop().unwrap()
    };
    assert_eq!(echo(&send(&[(100, 0), (110, 10)])), 100);
    let with_gaps = send(&[(120, 30), (130, 50), (140, 70)]);
    assert_eq!(echo(&with_gaps), 100);
    assert!(with_gaps.header.sack_ranges.iter().all(Option::is_some));
    assert_eq!(echo(&send(&[(150, 20)])), 150);
}

#[test]
fn probes_and_resets_carry_timestamps() {
    let mut script = script_with_timestamps(Setup::default());
    let socket = script.open();
    let start = script.timestamp.unwrap()[1];
    let host = &script.host;
    host.configure(&socket, |options| {
        options.keepalive.enabled = true;
        options.keepalive.idle = Some(2);
    });
    assert_eq!(value(&script.after(2000)[0]).wrapping_sub(start), 2000);
    script.window = 0;
    script.send(ACK, b"");
    script.host.write(&socket, b"held up").unwrap();
    assert_eq!(value(&script.after(200)[0]).wrapping_sub(start), 2200);
    script.host.reset(&socket);
    let reset = script.take_sent().remove(0);
    assert_eq!((reset.flags, echo(&reset)), (RST | ACK, 0));
}

#[test]
fn in_time_wait_the_timestamp_decides_before_the_sequence_number() {
    for (ticks, step, answer) in [
        (2000, -5000, SYN | ACK),
        (1000, 5000, SYN | ACK),
        (1000, -5000, ACK),
        (0, 5000, ACK),
    ] {
        let mut script = script_with_timestamps(Setup::default());
        let socket = script.open();
        script.host.close(socket);
        script.acknowledge(1);
        set_clock(&mut script, 1000);
        script.send(FIN, b"");
        set_clock(&mut script, 0);
        script.send(RST, b"");
        assert_eq!(script.host.counts(), [0, 0, 1]);

        set_clock(&mut script, ticks);
        script.sequence = script.sequence.wrapping_add_signed(step);
        let seen = script.syn().remove(0);
        assert_eq!((seen.flags, echo(&seen)), (answer, ticks.max(1000)));
    }
}
