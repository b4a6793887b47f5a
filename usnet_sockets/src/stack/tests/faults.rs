//! Segments that make smoltcp on its own panic, spin, stall or lose data.

use std::io::ErrorKind;
use std::net::Shutdown;

use proptest::prelude::*;

use super::*;

fn read_all(host: &Host, socket: &Socket) -> (usize, Option<Result<Vec<u8>, ErrorKind>>) {
    let mut total = 0;
    loop {
        match host.read(socket) {
            Some(Ok(bytes)) if !bytes.is_empty() => total += bytes.len(),
            end => return (total, end),
        }
    }
}

#[test]
fn data_beyond_the_buffer_is_ignored() {
    let (mut script, socket) = Script::established();
    let mut far = script.segment(ACK).payload(&[0; 1000]);
    far.sequence = far.sequence.wrapping_add(BUFFER_LEN as u32 + 1000);
    script.exchange(&far);
    script.send(ACK, b"fine");
    assert_eq!(script.host.read(&socket), Some(Ok(b"fine".into())));
}

#[test]
fn a_fin_acknowledged_with_a_closed_window_leaves_the_connection_quiet() {
    let (mut script, socket) = Script::established();
    script.host.write(&socket, b"ab").unwrap();
    script
        .host
        .stack
        .shutdown(script.host.now, &socket, Shutdown::Write)
        .unwrap();
    for len in [1, 2] {
        script.acknowledge(len);
        script.exchange(&Sample {
            window: 0,
            ..script.segment(ACK)
        });
    }
    script.host.wait(5);
    assert_eq!(script.seen().len(), 0);
}

#[test]
fn data_in_flight_is_resent_after_the_window_closed_and_opened() {
    let (mut script, socket) = Script::established();
    script.host.write(&socket, &[0; 1000]).unwrap();
    script.acknowledge(500);
    script.exchange(&Sample {
        window: 0,
        ..script.segment(ACK)
    });
    script.send(ACK, b"");
    script.host.wait(2);
    assert_eq!(script.seen()[0].len, 500);
}

#[test]
fn a_fin_does_not_end_the_stream_before_all_its_data_has_been_taken() {
    let (mut script, socket) = Script::established();
    for _ in 0..BUFFER_LEN / 1024 - 1 {
        script.send(ACK, &[0; 1024]);
    }
    // Too little for a window update, so the buffer has room that was never offered.
    let host = &script.host;
    assert!(
        host.stack
            .poll_read(host.now, &socket, &mut [0; 500], Waker::noop())
            .is_ready()
    );
    script.send(FIN, &[0; 1400]);
    assert_eq!(read_all(&script.host, &socket), (BUFFER_LEN - 500, None));
}

#[test]
fn all_that_was_ever_offered_is_taken_although_rounding_moves_the_window_back() {
    let (mut script, socket) = Script::established();
    let (start, mut furthest) = (script.sequence, 3000);
    while script.sequence.wrapping_sub(start) < furthest {
        let len = (furthest - script.sequence.wrapping_sub(start)).min(1001);
        script.send(ACK, &vec![0; len as usize]);
        script.host.wait(1);
        for ack in script.seen() {
            furthest = furthest.max(
                ack.acknowledgement.wrapping_sub(start) + (u32::from(ack.window) << WINDOW_SHIFT),
            );
        }
    }
    assert!(furthest as usize > BUFFER_LEN - 100);
    assert_eq!(read_all(&script.host, &socket).0, furthest as usize);
}

#[test]
fn unread_data_outlasts_time_wait() {
    let (mut script, socket) = Script::established();
    script
        .host
        .stack
        .shutdown(script.host.now, &socket, Shutdown::Write)
        .unwrap();
    script.acknowledge(1);
    script.send(FIN, b"answer");
    script.host.wait(300);
    assert_eq!(read_all(&script.host, &socket), (6, Some(Ok(vec![]))));
}

#[test]
fn an_acknowledgement_of_unsent_data_frees_nothing() {
    let (mut script, socket) = Script::established();
    script.host.write(&socket, &[0; 100_000]).unwrap();
    let sent: usize = script.seen().iter().map(|segment| segment.len).sum();
    let early = script.acknowledgement.wrapping_add(50_000);
    script.exchange(&Sample {
        acknowledgement: early,
        ..script.segment(ACK)
    });
    script.acknowledge(sent as u32);
    assert_eq!(script.send(ACK, b"")[0].sequence, script.acknowledgement);
}

#[test]
fn a_window_that_opens_after_both_sides_closed_is_used_at_once() {
    let (mut script, socket) = Script::established();
    script.exchange(&Sample {
        window: 0,
        ..script.segment(FIN)
    });
    script.sequence = script.sequence.wrapping_add(1);
    script.host.write(&socket, b"farewell").unwrap();
    script.host.stack.close(script.host.now, &socket);
    let sent: usize = script
        .seen()
        .iter()
        .chain(&script.send(ACK, b""))
        .map(|segment| segment.len)
        .sum();
    assert!(sent >= 8, "{sent}");
}

#[derive(Clone, Debug)]
enum Step {
    Segment {
        flags: u8,
        sequence: i32,
        acknowledgement: i32,
        window: u16,
        len: usize,
        options: Vec<u8>,
    },
    Write(usize),
    Read,
    Shutdown,
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let offset = || prop_oneof![4 => Just(0), 3 => -3..3000, 1 => 0..1_200_000, 1 => any::<i32>(), 1 => Just(i32::MIN)];
    let flags = prop_oneof![12 => Just(ACK), 2 => Just(FIN), 1 => 0..0x40_u8];
    let window = prop_oneof![Just(0), any::<u16>()];
    let len = prop_oneof![Just(0), 0..1460_usize, Just(60_000)];
    let options = prop_oneof![4 => Just(vec![]), 1 => prop::collection::vec(0..12_u8, 12)];
    let segment = (flags, offset(), offset(), window, len, options).prop_map(
        |(flags, sequence, acknowledgement, window, len, options)| Step::Segment {
            flags,
            sequence,
            acknowledgement,
            window,
            len,
            options,
        },
    );
    prop_oneof![
        12 => segment,
        2 => (0..100_000_usize).prop_map(Step::Write),
        1 => Just(Step::Read),
        1 => Just(Step::Shutdown),
        2 => (0..4_u64).prop_map(Step::Wait),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1500))]

    /// A panic inside smoltcp is caught, and shows as `ConnectionAborted`.
    #[test]
    fn no_peer_panics_or_spins_the_stack_or_keeps_a_dropped_connection(steps in prop::collection::vec(step(), 1..50)) {
        let (mut script, socket) = Script::established();
        for step in steps {
            let host = &mut script.host;
            let mut failure = None;
            match step {
                Step::Segment { flags, sequence, acknowledgement, window, len, options } => {
                    let mut sample = script.segment(flags).payload(&vec![0; len]);
                    sample.sequence = sample.sequence.wrapping_add_signed(sequence);
                    sample.acknowledgement = sample.acknowledgement.wrapping_add_signed(acknowledgement);
                    (sample.window, sample.options) = (window, options);
                    script.host.deliver([sample.frame()]);
                }
                Step::Write(len) => failure = host.write(&socket, &vec![0; len]).err(),
                Step::Read => failure = host.read(&socket).and_then(Result::err),
                Step::Shutdown => drop(host.stack.shutdown(host.now, &socket, Shutdown::Write)),
                Step::Wait(seconds) => host.wait(seconds),
            }
            prop_assert_ne!(failure, Some(ErrorKind::ConnectionAborted));
            let seen = script.seen();
            prop_assert!(seen.iter().filter(|segment| segment.len == 0).count() < 10, "{seen:?}");
            if let Some(last) = seen.last().filter(|last| last.flags & RST == 0) {
                (script.sequence, script.acknowledgement) = (last.acknowledgement, last.sequence);
            }
        }
        prop_assert_ne!(read_all(&script.host, &socket).1, Some(Err(ErrorKind::ConnectionAborted)));
        script.host.stack.close(script.host.now, &socket);
        script.host.wait(200);
        prop_assert_eq!(script.host.counts()[0], 0);
        prop_assert_eq!(script.host.counts()[1], usize::from(accept(&script.listener).is_some()));
    }
}
