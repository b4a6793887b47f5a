//! A peer whose every segment the test writes.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;

use smoltcp::time::Duration;
use usnet_packet::Frame;
use usnet_packet::{ETHERNET_HEADER_LEN, TcpFlags};
use usnet_testkit::frames::{HOST_MAC, PEER_MAC, Sample, parse_ip};

use super::{ACK, FIN, Host, PORT, SYN, Setup, V4, pattern};
use crate::stack::Socket;
use crate::stack::segment::{Header, Segment};

/// An MSS of 1460, a window scale of 7, and SACK.
pub(in crate::stack) const OPTIONS: [u8; 12] = [2, 4, 5, 180, 3, 3, 7, 4, 2, 1, 1, 1];

/// What a script talks to.
pub(in crate::stack) trait Subject {
    /// Takes a frame, if there is one, lets `time` pass, and returns all that it has sent.
    fn run(&mut self, frame: Option<Frame>, time: Duration) -> Vec<Frame>;
}

impl Subject for Host {
    fn run(&mut self, frame: Option<Frame>, time: Duration) -> Vec<Frame> {
        self.deliver(frame);
        self.pass(time);
        self.take_sent()
    }
}

/// A segment that the subject sent.
#[derive(Debug)]
pub(in crate::stack) struct Seen {
    pub(in crate::stack) frame: Frame,
    pub(in crate::stack) header: Header,
    pub(in crate::stack) flags: u8,
    pub(in crate::stack) sequence: u32,
    pub(in crate::stack) acknowledgement: u32,
    pub(in crate::stack) len: usize,
}

impl Seen {
    pub(in crate::stack) fn new(mut frame: Frame) -> Self {
        let ip = parse_ip(&frame);
        assert!(ip.has_valid_checksum(&frame));
        let Segment {
            header,
            payload_len: len,
            ..
        } = Segment::parse(&ip.inbound(), &mut frame[ETHERNET_HEADER_LEN..]).unwrap();
        Self {
            flags: frame[ip.segment()][13] & !TcpFlags::PSH,
            sequence: header.seq_number.0 as u32,
            acknowledgement: header.ack_number.unwrap_or_default().0 as u32,
            frame,
            header,
            len,
        }
    }
}

pub(in crate::stack) fn flags(seen: &[Seen]) -> Vec<u8> {
    seen.iter().map(|segment| segment.flags).collect()
}

pub(in crate::stack) struct Script<S = Host> {
    pub(in crate::stack) host: S,
    addresses: [IpAddr; 2],
    pub(in crate::stack) peer_port: u16,
    /// What the peer's SYN offers, and the window in its segments.
    pub(in crate::stack) options: Vec<u8>,
    pub(in crate::stack) window: u16,
    /// If the peer uses timestamps: its own, and its echo of the subject's.
    pub(in crate::stack) timestamp: Option<[u32; 2]>,
    /// The peer's next sequence number, and what it acknowledges.
    pub(in crate::stack) sequence: u32,
    pub(in crate::stack) acknowledgement: u32,
    /// The numbers of the first byte of the peer's stream, and of the subject's.
    pub(in crate::stack) starts: [u32; 2],
}

impl Script {
    pub(in crate::stack) fn new() -> Self {
        Self::with(V4, Setup::default())
    }

    pub(in crate::stack) fn with(addresses: [&str; 2], setup: Setup) -> Self {
        Self::against(Host::new(addresses, [HOST_MAC, PEER_MAC], setup), addresses)
    }

    pub(in crate::stack) fn established() -> (Self, Arc<Socket>) {
        let mut script = Self::new();
        let socket = script.open();
        (script, socket)
    }

    pub(in crate::stack) fn open(&mut self) -> Arc<Socket> {
        self.handshake();
        self.host.accept().unwrap()
    }
}

impl<S: Subject> Script<S> {
    /// The peer's numbers wrap at once.
    pub(in crate::stack) fn against(host: S, addresses: [&str; 2]) -> Self {
        Self {
            host,
            addresses: addresses.map(|address| address.parse().unwrap()),
            peer_port: 999,
            options: OPTIONS.into(),
            window: u16::MAX,
            timestamp: None,
            sequence: u32::MAX - 2,
            acknowledgement: 0,
            starts: [0; 2],
        }
    }

    /// Sends the peer's SYN, or with [`ACK`] its SYN-ACK.
    pub(in crate::stack) fn syn_with(&mut self, flags: u8) -> Vec<Seen> {
        let answers = self.exchange(&Sample {
            options: [self.timestamp_option(), self.options.clone()].concat(),
            ..self.segment(SYN | flags)
        });
        self.sequence = self.sequence.wrapping_add(1);
        answers.iter().for_each(|answer| self.note_syn(answer));
        self.starts = [self.sequence, self.acknowledgement];
        answers
    }

    pub(in crate::stack) fn syn(&mut self) -> Vec<Seen> {
        self.syn_with(0)
    }

    /// Acknowledges `seen` from now on, if it is a SYN.
    pub(in crate::stack) fn note_syn(&mut self, seen: &Seen) {
        if seen.flags & SYN != 0 {
            self.acknowledgement = seen.sequence.wrapping_add(1);
            self.echo(seen);
        }
    }

    /// Echoes the timestamp of `seen` from now on.
    pub(in crate::stack) fn echo(&mut self, seen: &Seen) {
        if let Some(([_, echo], option)) = self.timestamp.as_mut().zip(seen.header.timestamp) {
            *echo = option.tsval;
        }
    }

    fn timestamp_option(&self) -> Vec<u8> {
        let option = |[value, echo]: [u32; 2]| {
            [[1, 1, 8, 10], value.to_be_bytes(), echo.to_be_bytes()].concat()
        };
        self.timestamp.map_or(Vec::new(), option)
    }

    pub(in crate::stack) fn handshake(&mut self) {
        assert_eq!(flags(&self.syn()), [SYN | ACK]);
        self.send(ACK, b"");
    }

    pub(in crate::stack) fn segment(&self, flags: u8) -> Sample {
        let [to, from] = self.addresses;
        let [to, from] =
            [(to, PORT), (from, self.peer_port)].map(|end| SocketAddr::from(end).to_string());
        Sample {
            sequence: self.sequence,
            acknowledgement: self.acknowledgement,
            window: self.window,
            options: self.timestamp_option(),
            ..Sample::tcp(&from, &to, flags)
        }
    }

    /// A segment with this part of the peer's stream.
    pub(in crate::stack) fn data(&self, flags: u8, range: Range<usize>) -> Sample {
        Sample {
            sequence: self.starts[0].wrapping_add(range.start as u32),
            ..self
                .segment(flags)
                .payload(pattern(range.start, range.len()))
        }
    }

    /// An acknowledgement with a SACK block for each of these parts of the subject's stream.
    pub(in crate::stack) fn sack(&self, blocks: &[(usize, usize)]) -> Sample {
        let edges = blocks.iter().flat_map(|&(start, end)| [start, end]);
        let numbers = edges.flat_map(|edge| self.starts[1].wrapping_add(edge as u32).to_be_bytes());
        Sample {
            options: [1, 1, 5, 2 + 8 * blocks.len() as u8]
                .into_iter()
                .chain(numbers)
                .chain(self.timestamp_option())
                .collect(),
            ..self.segment(ACK)
        }
    }

    /// Sends the next segment in order.
    pub(in crate::stack) fn send(&mut self, flags: u8, payload: &[u8]) -> Vec<Seen> {
        let answers = self.exchange(&self.segment(flags).payload(payload));
        self.sequence = self
            .sequence
            .wrapping_add(payload.len() as u32 + u32::from(flags == FIN));
        answers
    }

    pub(in crate::stack) fn exchange(&mut self, sample: &Sample) -> Vec<Seen> {
        self.host
            .run(Some(sample.frame()), Duration::ZERO)
            .into_iter()
            .map(Seen::new)
            .collect()
    }

    /// What has been sent, and is within so many milliseconds.
    pub(in crate::stack) fn after(&mut self, milliseconds: u64) -> Vec<Seen> {
        self.host
            .run(None, Duration::from_millis(milliseconds))
            .into_iter()
            .map(Seen::new)
            .collect()
    }

    pub(in crate::stack) fn seen(&mut self) -> Vec<Seen> {
        self.after(0)
    }

    pub(in crate::stack) fn acknowledge(&mut self, len: usize) {
        self.acknowledgement = self.acknowledgement.wrapping_add(len as u32);
    }

    /// Where in the subject's stream a segment starts and ends.
    pub(in crate::stack) fn place(&self, seen: &Seen) -> (usize, usize) {
        let start = seen.sequence.wrapping_sub(self.starts[1]) as usize;
        (start, start + seen.len)
    }
}
