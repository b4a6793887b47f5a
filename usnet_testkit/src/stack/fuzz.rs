//! Fuzz harnesses. They turn any bytes into the actions of a hostile peer and of a program, and
//! check the invariants: no panic, no busy loop, no flood of replies, no wrong byte in either
//! direction, no stall, and no leak.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::rc::Rc;

use usnet_packet::{MAX_FRAME_LEN, Offload, Pool, advertisement, solicitation};
use usnet_stack::Duration;
use usnet_stack::options::Limits;

use super::environment::{INTERFACE, Setup};
use super::host::{PORT, Socket};
use super::pattern::{CHUNK, PERIOD, pattern};
use super::script::{ACK, FIN, OPTIONS, RST, SYN, Script, SentSegment, V4, V6};
use crate::choices::Choices;
use crate::frames::link_control::membership_queries;
use crate::frames::reshape::fragments;
use crate::frames::{PEER_MAC, Sample};

const SMALL_QUEUE: usize = 4;
/// A long segment may cause one duplicate ACK for each this many bytes.
const MIN_MSS: usize = 524;

struct Run {
    script: Script,
    socket: Rc<Socket>,
    /// The bytes that the program has read and written.
    read: usize,
    written: usize,
    /// The stack's RCV.NXT and SND.NXT as its segments show them, and the peer's highest valid ACK.
    received: usize,
    sent: usize,
    acknowledged: usize,
    latest: Option<SentSegment>,
    /// The stream positions at which the peer's segments have started.
    starts: Vec<usize>,
    /// Whether frames may be waiting behind a small queue.
    backlogged: bool,
    longest_wait: u64,
}

impl Run {
    fn start(choices: &mut Choices<'_>) -> Self {
        let limits = Limits {
            max_window: choices.pick(&[4 << 20, 1024, 70_000]),
            memory: choices.pick(&[1 << 30, 1 << 20, 1 << 15]),
            backlog: 2,
            ..Limits::default()
        };
        // A full queue is tried every millisecond, which makes a long wait slow.
        let (capacity, longest_wait) =
            choices.pick(&[(1024, 700_000), (1024, 700_000), (SMALL_QUEUE, 0)]);
        let mut script = Script::with(
            choices.pick(&[V4, V6]),
            Setup {
                limits,
                capacity,
                ..Setup::default()
            },
        );
        script.options = choices
            .pick(&[
                &OPTIONS[..],
                &OPTIONS,
                &OPTIONS[..4],
                &[2, 4, 0, 1, 4, 2, 1, 1],
            ])
            .into();
        script.timestamp = choices.pick(&[None, Some([u32::MAX - 5, 0])]);
        let socket = if choices.pick(&[true, false]) {
            script.open()
        } else {
            script.peer_port = PORT;
            let socket = script.host.connect(&[PORT]).unwrap();
            let syn = script.take_sent().remove(0);
            script.acknowledge_syn(&syn);
            script.syn_with(choices.pick(&[ACK, 0]));
            script.send(ACK, b"");
            socket
        };
        Self {
            script,
            socket,
            read: 0,
            written: 0,
            received: 0,
            sent: 0,
            acknowledged: 0,
            latest: None,
            starts: Vec::new(),
            backlogged: false,
            longest_wait,
        }
    }

    fn segment(&mut self, choices: &mut Choices<'_>) -> Sample {
        let any_flags = choices.byte() as u8;
        let flags = if any_flags < 248 {
            ACK
        } else {
            choices.pick(&[FIN, FIN, FIN, RST, SYN, any_flags & 0x3f])
        };
        let (start, len) = (
            choices.near(self.received) % (1 << 32),
            choices.size().min(65_000) >> choices.pick(&[0, 4, 20]),
        );
        self.starts.push(start);
        let acknowledged = choices.pick(&[self.acknowledged, self.sent]);
        let acknowledged = choices.near(acknowledged);
        if (self.acknowledged..=self.sent).contains(&acknowledged) {
            self.acknowledged = acknowledged;
        }
        // Four blocks leave no room for a timestamp.
        let most_blocks = 4 - usize::from(self.script.timestamp.is_some());
        let blocks: Vec<_> = (0..choices.byte() % (most_blocks + 1))
            .map(|_| choices.near(acknowledged))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|start| (start, start.wrapping_add(choices.size() / 16)))
            .collect();
        let honest = self
            .script
            .timestamp
            .map(|[value, echo]| [value.wrapping_add(1), echo]);
        self.script.timestamp = honest.and_then(|[value, echo]| match choices.byte() % 16 {
            0 => None,
            1 => Some([value.wrapping_sub(choices.size().min(1 << 30) as u32), echo]),
            2 => Some([value, echo.wrapping_add(choices.size() as u32)]),
            3 => Some([value, echo ^ 1 << 31]),
            _ => honest,
        });
        let sample = Sample {
            acknowledgement: self.script.starts[1].wrapping_add(acknowledged as u32),
            window: choices.pick(&[u16::MAX, u16::MAX, 0, 1, 20]),
            options: if blocks.is_empty() {
                self.script.segment(flags).options
            } else {
                self.script.sack(&blocks).options
            },
            // The stack trims what lies before the stream's start, so the pattern must match after
            // that.
            payload: pattern(
                (start as i32 as isize).rem_euclid(PERIOD as isize) as usize,
                len,
            )
            .into(),
            ..self.script.data(flags, start..start)
        };
        self.script.timestamp = honest;
        sample
    }

    fn step(&mut self, choices: &mut Choices<'_>) {
        let (host, socket) = (&mut self.script.host, &self.socket);
        let mut joined = 0;
        match choices.byte() % 32 {
            0..4 => {
                let written = host.write(socket, pattern(self.written, choices.size()));
                assert_ne!(written, Err(ErrorKind::ConnectionAborted));
                self.written += written.unwrap_or(0);
            }
            4..7 => self.read(choices.size().min(CHUNK)),
            7..10 => host.advance(Duration::from_millis(choices.pick(&[
                1,
                3,
                50,
                250,
                1100,
                self.longest_wait,
            ]))),
            10 => match choices.byte() % 8 {
                0 => host.shutdown_write(socket),
                1 => host.close(Rc::clone(socket)),
                2 => host.configure(socket, |options| options.keepalive.enabled ^= true),
                _ => host.configure(socket, |options| options.nodelay ^= true),
            },
            11 => {
                let mtu = choices.pick(&[0, 600, 1300, 1400, 9000]);
                let error = self
                    .latest
                    .as_ref()
                    .map(|seen| Sample::too_big(host.peer, &seen.frame, mtu).frame());
                host.deliver(error);
            }
            kind => {
                let batch: Vec<_> = (0..=kind / 28 * 3)
                    .map(|_| self.segment(choices).frame())
                    .collect();
                joined = batch.iter().map(|frame| frame.len() / MIN_MSS).sum();
                self.script.host.deliver(batch);
            }
        }
        self.check_sent(joined);
    }

    fn read(&mut self, len: usize) {
        let mut bytes = vec![0; len];
        let read = self.script.host.read_into(&self.socket, &mut bytes);
        assert_ne!(read, Some(Err(ErrorKind::ConnectionAborted)));
        if let Some(Ok(len @ 1..)) = read {
            assert!(
                bytes[..len] == *pattern(self.read, len),
                "a wrong byte was read"
            );
            self.read += len;
        }
    }

    /// Checks what the stack has sent. It may have sent `provoked` more ACKs than usual.
    fn check_sent(&mut self, provoked: usize) {
        let seen = self.script.take_sent();
        self.backlogged = seen.len() == SMALL_QUEUE;
        assert!(
            seen.iter().filter(|seen| seen.len == 0).count() < 40 + provoked,
            "too many answers"
        );
        for seen in seen
            .into_iter()
            .filter(|seen| seen.flags & (SYN | RST) == 0)
        {
            let (start, end) = self.script.range_of(&seen);
            if seen.len > 0 {
                assert!(
                    end <= self.written && seen.frame.ends_with(pattern(start, seen.len)),
                    "a wrong byte was sent"
                );
            }
            if end <= self.written {
                self.sent = self.sent.max(end + usize::from(seen.flags == FIN));
            }
            self.received = seen.acknowledgement.wrapping_sub(self.script.starts[0]) as usize;
            self.script.echo(&seen);
            self.latest = Some(seen);
        }
    }

    /// Lets the peer behave correctly from now on. All written data must then be sent.
    fn check_progress(&mut self) {
        // Wait for any delayed ACK.
        self.script.host.advance(Duration::from_millis(500));
        self.check_sent(0);
        let received = self.received as i32;
        // A window update counts only if its sequence number is at least SND.WL1, so try them all.
        self.starts
            .retain(|&start| (1..=4 << 20).contains(&(start as i32).wrapping_sub(received)));
        let mut idle = 0;
        for _ in 0..40 {
            if self.sent >= self.written || self.socket.has_closed() {
                return;
            }
            let (sent, script) = (self.sent, &mut self.script);
            script.acknowledgement = script.starts[1].wrapping_add(sent as u32);
            let acks: Vec<_> = self
                .starts
                .iter()
                .chain([&self.received])
                .map(|&start| script.data(ACK, start..start).frame())
                .collect();
            script.host.deliver(acks);
            // Long enough for pacing, and too short for a timeout.
            script
                .host
                .advance(Duration::from_millis(if idle == 0 { 1 } else { 50 }));
            self.check_sent(self.starts.len());
            idle = if self.sent > sent || self.backlogged {
                0
            } else {
                idle + 1
            };
            assert!(idle < 3, "it has stalled");
        }
    }

    fn end(self) {
        let mut host = self.script.host;
        host.close(Rc::clone(&self.socket));
        host.unlisten();
        host.ip.borrow_mut().detach(INTERFACE);
        host.wait(200);
        assert_ne!(
            host.read(&self.socket),
            Some(Err(ErrorKind::ConnectionAborted))
        );
        drop(self.socket);
        host.wait(3);
        assert_eq!((host.counts(), host.memory()), ([0; 3], 0));
    }
}

/// Well-formed segments with any numbers, on one connection.
pub fn segments(bytes: &[u8]) {
    let mut choices = Choices(bytes);
    let mut run = Run::start(&mut choices);
    while !choices.0.is_empty() {
        run.step(&mut choices);
    }
    run.check_progress();
    run.end();
}

/// Frames of each kind that the stack reads, truncated and corrupted, beside a busy connection.
pub fn frames(bytes: &[u8]) {
    let mut choices = Choices(bytes);
    let mut run = Run::start(&mut choices);
    let _ = run.script.host.write(&run.socket, pattern(0, CHUNK));
    let (sent, pool) = (run.script.take_sent().remove(0).frame, &mut Pool::default());
    run.script.host.set_tables(None, &[]);
    let host = &mut run.script.host;
    let udp = host.bind_udp(host.address);
    let [from, to] = [host.peer, host.address].map(|end| SocketAddr::new(end, PORT).to_string());
    let datagram = Sample::udp(&from, &to).payload(pattern(0, 100)).frame();
    let answer = Sample::udp(&to, &from).frame();
    while !choices.0.is_empty() {
        let (script, peer) = (&mut run.script, PEER_MAC);
        let mut frame = match choices.byte() % 10 {
            6 => pool.copy(&datagram, Offload::Unverified),
            7 => fragments(&datagram, 1, 48).swap_remove(choices.byte() % 3),
            8 => Sample::too_big(script.host.peer, &answer, 1300).frame(),
            9 => membership_queries(1)
                .into_iter()
                .nth(choices.byte() % 2)
                .unwrap(),
            0 => Sample {
                options: OPTIONS.into(),
                ..script.segment(SYN)
            }
            .frame(),
            1 => script.sack(&[(1460, 2920)]).payload(b"data").frame(),
            2 => Sample::too_big(script.host.peer, &sent, 1300).frame(),
            3 => solicitation(peer, script.host.peer, script.host.address, pool).unwrap(),
            4 => advertisement(peer, script.host.peer, None, pool),
            _ => {
                let len = choices.byte().min(choices.0.len());
                pool.copy(choices.0.split_off(..len).unwrap(), Offload::Unverified)
            }
        };
        for _ in 0..choices.byte() % 8 {
            if let (Some(byte), value) = (frame.get_mut(choices.byte()), choices.byte()) {
                *byte = value as u8;
            }
        }
        frame.truncate(
            Some(choices.byte())
                .filter(|&len| len < 128)
                .unwrap_or(MAX_FRAME_LEN),
        );
        // Marked as verified, so that the corruption gets past the checksum.
        frame.offload = Offload::Verified;
        script.host.deliver([frame]);
        script
            .host
            .advance(Duration::from_millis(choices.pick(&[0, 0, 1, 1100])));
        script.host.take_sent();
        udp.borrow_mut().pop();
        assert_ne!(
            script.host.read(&run.socket),
            Some(Err(ErrorKind::ConnectionAborted))
        );
    }
    run.end();
}
