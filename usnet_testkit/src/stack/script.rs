//! A peer whose every segment the test writes.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::rc::Rc;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{TcpPacket, TcpRepr};
use usnet_packet::{Frame, TcpFlags};
use usnet_stack::Duration;

use super::environment::Setup;
use super::host::{Host, PORT, Socket};
use super::pattern::pattern;
use crate::frames::{HOST_MAC, PEER_MAC, Sample, parse_ip};

/// The host's IPv4 address and the peer's.
pub const V4: [&str; 2] = ["198.51.100.1", "198.51.100.2"];
/// The host's IPv6 address and the peer's.
pub const V6: [&str; 2] = ["2001:db8::1", "2001:db8::2"];
/// The SYN flag.
pub const SYN: u8 = TcpFlags::SYN;
/// The ACK flag.
pub const ACK: u8 = TcpFlags::ACK;
/// The FIN flag, which always comes with ACK.
pub const FIN: u8 = TcpFlags::FIN | ACK;
/// The RST flag.
pub const RST: u8 = TcpFlags::RST;
/// An MSS of 1460, a window scale of 7, and SACK.
pub const OPTIONS: [u8; 12] = [2, 4, 5, 180, 3, 3, 7, 4, 2, 1, 1, 1];

/// The TCP implementation under test.
pub trait Subject {
    /// Takes a frame, if there is one, lets `time` pass, and returns all that it has sent.
    fn run(&mut self, frame: Option<Frame>, time: Duration) -> Vec<Frame>;
}

impl Subject for Host {
    fn run(&mut self, frame: Option<Frame>, time: Duration) -> Vec<Frame> {
        self.deliver(frame);
        self.advance(time);
        self.take_sent()
    }
}

/// A segment that the subject sent.
#[derive(Debug)]
pub struct SentSegment {
    /// The whole frame.
    pub frame: Frame,
    /// The TCP header, without the payload.
    pub header: TcpRepr<'static>,
    /// The flags, without PSH.
    pub flags: u8,
    /// SEG.SEQ.
    pub sequence: u32,
    /// SEG.ACK, or zero.
    pub acknowledgement: u32,
    /// The length of the payload.
    pub len: usize,
}

impl SentSegment {
    /// Panics unless `frame` is a valid TCP segment.
    pub fn new(frame: Frame) -> Self {
        let ip = parse_ip(&frame);
        assert!(ip.has_valid_checksum(&frame));
        let tcp = TcpPacket::new_checked(&frame[ip.segment()]).unwrap();
        let (from, to) = (ip.source.into(), ip.destination.into());
        let parsed = TcpRepr::parse(&tcp, &from, &to, &ChecksumCapabilities::ignored()).unwrap();
        let (len, header) = (
            parsed.payload.len(),
            TcpRepr {
                payload: &[],
                ..parsed
            },
        );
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

/// The flags of each segment.
pub fn flags(seen: &[SentSegment]) -> Vec<u8> {
    seen.iter().map(|segment| segment.flags).collect()
}

/// The peer's side of one connection at a time.
pub struct Script<S = Host> {
    /// The subject.
    pub host: S,
    addresses: [IpAddr; 2],
    /// The peer's port. Change it to start another connection.
    pub peer_port: u16,
    /// The TCP options of the peer's SYN.
    pub options: Vec<u8>,
    /// The window field of the peer's segments.
    pub window: u16,
    /// If the peer uses timestamps: its TSval and TSecr.
    pub timestamp: Option<[u32; 2]>,
    /// The peer's next sequence number.
    pub sequence: u32,
    /// The ACK number of the peer's segments.
    pub acknowledgement: u32,
    /// The sequence numbers of the first byte of the peer's stream, and of the subject's.
    pub starts: [u32; 2],
}

impl Default for Script {
    fn default() -> Self {
        Self::with(V4, Setup::default())
    }
}

impl Script {
    /// Against a new [`Host`].
    pub fn with(addresses: [&str; 2], setup: Setup) -> Self {
        Self::against(Host::new(addresses, [HOST_MAC, PEER_MAC], setup), addresses)
    }

    /// A default script with one accepted connection.
    pub fn established() -> (Self, Rc<Socket>) {
        let mut script = Self::default();
        let socket = script.open();
        (script, socket)
    }

    /// Completes a handshake, and accepts the connection.
    pub fn open(&mut self) -> Rc<Socket> {
        self.handshake();
        self.host.accept().unwrap()
    }
}

impl<S: Subject> Script<S> {
    /// Against any subject. The peer's sequence numbers wrap right after the handshake.
    pub fn against(host: S, addresses: [&str; 2]) -> Self {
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
    pub fn syn_with(&mut self, flags: u8) -> Vec<SentSegment> {
        let answers = self.exchange(&Sample {
            options: [self.timestamp_option(), self.options.clone()].concat(),
            ..self.segment(SYN | flags)
        });
        self.sequence = self.sequence.wrapping_add(1);
        answers
            .iter()
            .for_each(|answer| self.acknowledge_syn(answer));
        self.starts = [self.sequence, self.acknowledgement];
        answers
    }

    /// Sends the peer's SYN.
    pub fn syn(&mut self) -> Vec<SentSegment> {
        self.syn_with(0)
    }

    /// Acknowledges `seen` from now on, if it is a SYN.
    pub fn acknowledge_syn(&mut self, seen: &SentSegment) {
        if seen.flags & SYN != 0 {
            self.acknowledgement = seen.sequence.wrapping_add(1);
            self.echo(seen);
        }
    }

    /// Echoes the timestamp of `seen` from now on.
    pub fn echo(&mut self, seen: &SentSegment) {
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

    /// Sends a SYN, expects a SYN-ACK, and sends the ACK.
    pub fn handshake(&mut self) {
        assert_eq!(flags(&self.syn()), [SYN | ACK]);
        self.send(ACK, b"");
    }

    /// An empty segment with the peer's current numbers.
    pub fn segment(&self, flags: u8) -> Sample {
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
    pub fn data(&self, flags: u8, range: Range<usize>) -> Sample {
        Sample {
            sequence: self.starts[0].wrapping_add(range.start as u32),
            ..self
                .segment(flags)
                .payload(pattern(range.start, range.len()))
        }
    }

    /// An acknowledgement with a SACK block for each of these parts of the subject's stream.
    pub fn sack(&self, blocks: &[(usize, usize)]) -> Sample {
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
    pub fn send(&mut self, flags: u8, payload: &[u8]) -> Vec<SentSegment> {
        let answers = self.exchange(&self.segment(flags).payload(payload));
        self.sequence = self
            .sequence
            .wrapping_add(payload.len() as u32 + u32::from(flags == FIN));
        answers
    }

    /// Sends a segment, and returns the subject's immediate replies.
    pub fn exchange(&mut self, sample: &Sample) -> Vec<SentSegment> {
        self.host
            .run(Some(sample.frame()), Duration::ZERO)
            .into_iter()
            .map(SentSegment::new)
            .collect()
    }

    /// Advances the clock, and returns all that the subject has sent.
    pub fn after(&mut self, milliseconds: u64) -> Vec<SentSegment> {
        self.host
            .run(None, Duration::from_millis(milliseconds))
            .into_iter()
            .map(SentSegment::new)
            .collect()
    }

    /// Returns all that the subject has sent.
    pub fn take_sent(&mut self) -> Vec<SentSegment> {
        self.after(0)
    }

    /// Acknowledges `len` more bytes in the following segments.
    pub fn acknowledge(&mut self, len: usize) {
        self.acknowledgement = self.acknowledgement.wrapping_add(len as u32);
    }

    /// Sends a segment, and returns the ranges of the subject's stream that are sent in reply.
    pub fn replies_to(&mut self, sample: &Sample) -> Vec<(usize, usize)> {
        let seen = self.exchange(sample);
        seen.iter().map(|seen| self.range_of(seen)).collect()
    }

    /// Advances the clock, and returns the ranges of the subject's stream that it has sent.
    pub fn sends_within(&mut self, milliseconds: u64) -> Vec<(usize, usize)> {
        let seen = self.after(milliseconds);
        seen.iter().map(|seen| self.range_of(seen)).collect()
    }

    /// Where in the subject's stream a segment starts and ends.
    pub fn range_of(&self, seen: &SentSegment) -> (usize, usize) {
        let start = seen.sequence.wrapping_sub(self.starts[1]) as usize;
        (start, start + seen.len)
    }
}
