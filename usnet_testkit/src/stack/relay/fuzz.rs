//! Turns any bytes into the actions of a hostile peer, and of a program behind the relay. What reaches the
//! kernel must fit the grammar, the program must read the peer's stream, and nothing may be left over.

use std::rc::Rc;

use usnet_packet::{Frame, TcpFlags};
use usnet_stack::Duration;

use super::Relayed;
use crate::choices::Choices;
use crate::frames::{Sample, parse_ip, repair_checksum};
use crate::stack::host::Socket;
use crate::stack::pattern::{PERIOD, pattern};
use crate::stack::script::{ACK, FIN, OPTIONS, RST, SYN, Script, SentSegment, Subject, V4, V6};

/// More SYNs than the relay passes on.
const FLOOD: u16 = 520;

struct Run {
    script: Script<Relayed>,
    socket: Option<Rc<Socket>>,
    read: usize,
    written: usize,
    /// The relay's RCV.NXT and SND.NXT, as its segments show them.
    received: usize,
    sent: usize,
    latest: Option<Frame>,
}

impl Run {
    fn start(choices: &mut Choices<'_>) -> Self {
        let mut script = Relayed::script(choices.pick(&[V4, V6]));
        if choices.byte() == 255 {
            for port in 2000..2000 + FLOOD {
                script.peer_port = port;
                script.syn();
            }
            script.peer_port = 999;
        }
        let options: [&[u8]; 5] = [
            &OPTIONS,
            &[],
            // An MSS of 48 with SACK; an MSS of 0 and the largest window scale; unknown and TCP Fast Open.
            &[2, 4, 0, 48, 4, 2, 1, 1],
            &[2, 4, 0, 0, 3, 3, 255, 1],
            &[2, 4, 255, 255, 99, 6, 1, 2, 3, 4, 34, 2],
        ];
        script.options = choices.pick(&options).into();
        script.timestamp = choices.pick(&[None, Some([u32::MAX - 5, 0])]);
        script.window = choices.pick(&[u16::MAX, 0, 1, 1000]);
        script.handshake();
        Self {
            script,
            socket: None,
            read: 0,
            written: 0,
            received: 0,
            sent: 0,
            latest: None,
        }
    }

    fn segment(&mut self, choices: &mut Choices<'_>) -> Frame {
        let any = choices.byte() as u8;
        let flags = match any {
            ..200 => ACK,
            200..248 => ACK | choices.pick(&[TcpFlags::URG, TcpFlags::PSH, 0x40, TcpFlags::CWR]),
            _ => choices.pick(&[FIN, FIN, RST, SYN, SYN | ACK, any.reverse_bits()]),
        };
        let start = choices.near(self.received) % (1 << 32);
        let len = choices.size().min(9000) >> choices.pick(&[0, 4, 20]);
        let acknowledged = choices.near(self.sent);
        let blocks = Vec::from_iter((0..choices.byte() % 4).map(|_| {
            let start = choices.near(acknowledged);
            (start, start.wrapping_add(choices.size() / 16))
        }));
        let position = (start as i32 as isize).rem_euclid(PERIOD as isize) as usize;
        let mut sample = Sample {
            acknowledgement: self.script.starts[1].wrapping_add(acknowledged as u32),
            window: choices.pick(&[u16::MAX, u16::MAX, 0, 1, 20]),
            hop_limit: choices.pick(&[64, 1, 255]),
            payload: pattern(position, len).into(),
            ..self.script.data(flags, start..start)
        };
        if !blocks.is_empty() {
            sample.options = self.script.sack(&blocks).options;
        }
        let mut frame = sample.frame();
        let (ip, urgent_pointer) = (parse_ip(&frame), choices.pick(&[0, 0, 1, 255]));
        frame[ip.segment().start + 19] = urgent_pointer;
        repair_checksum(&mut frame, ip.segment().start, 16, ip.protocol);
        frame
    }

    /// An ICMP error of any type about the relay's latest segment.
    fn error(&self, choices: &mut Choices<'_>) -> Option<Frame> {
        let (cause, kind) = (self.latest.as_ref()?, choices.pick(&[1, 2, 3, 3, 4, 11]));
        let header = [
            kind,
            choices.byte() as u8 % 8,
            0,
            0,
            0,
            0,
            choices.pick(&[0, 2, 5]),
            68,
        ];
        Some(Sample::icmp_error(parse_ip(cause).destination, cause, header).frame())
    }

    fn act_as_program(&mut self, choices: &mut Choices<'_>) {
        let kernel = &self.script.host.kernel;
        self.socket = self.socket.take().or_else(|| kernel.accept());
        let Some(socket) = &self.socket else { return };
        match choices.byte() % 16 {
            0 => kernel.shutdown_write(socket),
            1..6 => {
                self.written += kernel
                    .write(socket, pattern(self.written, choices.size()))
                    .unwrap_or(0)
            }
            _ => {
                if let Some(Ok(bytes)) = kernel.read(socket) {
                    assert!(bytes == pattern(self.read, bytes.len()), "a wrong byte");
                    self.read += bytes.len();
                }
            }
        }
    }

    fn observe(&mut self, seen: SentSegment) {
        if seen.flags & (SYN | RST) != 0 || seen.header.dst_port != self.script.peer_port {
            return;
        }
        let (start, end) = self.script.range_of(&seen);
        if seen.len > 0 {
            assert!(
                seen.frame.ends_with(pattern(start, seen.len)),
                "a wrong byte for the peer"
            );
            self.sent = self.sent.max(end);
        }
        self.received = seen.acknowledgement.wrapping_sub(self.script.starts[0]) as usize;
        self.script.echo(&seen);
        self.latest = Some(seen.frame);
    }
}

/// Returns how many bytes the program has read.
pub fn fuzz(bytes: &[u8]) -> usize {
    let choices = &mut Choices(bytes);
    let mut run = Run::start(choices);
    while !choices.0.is_empty() {
        let (frame, wait) = match choices.byte() % 16 {
            0 => (run.error(choices), 0),
            1 => (None, choices.pick(&[1, 50, 300, 5000])),
            2..6 => {
                run.act_as_program(choices);
                (None, 0)
            }
            _ => (Some(run.segment(choices)), 0),
        };
        for frame in run.script.host.run(frame, Duration::from_millis(wait)) {
            run.observe(SentSegment::new(frame));
        }
    }
    let host = &mut run.script.host;
    assert!(host.errors.is_empty(), "the kernel got an ICMP error");
    host.kernel.unlisten();
    run.socket.inspect(|socket| host.kernel.reset(socket));
    host.run(None, Duration::from_secs(1000));
    assert!(
        host.relay.is_idle() && host.memory.allocated() == 0,
        "a leak"
    );
    run.read
}
