//! The stack on a virtual clock: against itself over a simulated link, and against scripts.

mod faults;
mod lifecycle;
mod transfer;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::{Poll, Wake};

use smoltcp::time::Duration;
use smoltcp::wire::TcpPacket;
use usnet_devices::packet::{Mac, TcpFlags, protocol};
use usnet_devices::queue::{Batch, Capabilities, Receive, loopback};
use usnet_devices::testing::{Faults, HOST_MAC, Lossy, PEER_MAC, Sample, parse_ip};
use usnet_devices::{Frame, Pool};

use super::table::Kind;
use super::*;

const INTERFACE: u32 = 7;
const V4: [&str; 2] = ["198.51.100.1", "198.51.100.2"];
const V6: [&str; 2] = ["2001:db8::1", "2001:db8::2"];
const PORT: u16 = 80;
/// What the default limits come to.
const BUFFER_LEN: usize = 1 << 20;
const WINDOW_SHIFT: u8 = 5;
const BACKLOG: usize = 4096;
const SYN: u8 = TcpFlags::SYN;
const ACK: u8 = TcpFlags::ACK;
const FIN: u8 = TcpFlags::FIN | ACK;
const RST: u8 = TcpFlags::RST;

/// A waker that counts.
#[derive(Default)]
struct Counter(AtomicUsize);

impl Wake for Counter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// How a host's frames travel.
#[derive(Clone, Copy)]
struct Medium {
    capabilities: Capabilities,
    capacity: usize,
    faults: Faults,
    seed: u64,
    limits: Limits,
}

impl Default for Medium {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::plain(1500),
            capacity: 4096,
            faults: Faults::default(),
            seed: 0,
            limits: Limits::default(),
        }
    }
}

/// A stack, and the far end of its transmit queue.
struct Host {
    stack: Stack,
    sent: Box<dyn Receive>,
    address: IpAddr,
    peer: IpAddr,
    now: Instant,
}

impl Host {
    fn new([address, peer]: [&str; 2], [mac, peer_mac]: [Mac; 2], medium: Medium) -> Self {
        let (transmit, sent) = loopback(medium.capabilities, medium.capacity).unwrap();
        let stack = Stack::new(Waker::noop().clone(), medium.limits);
        let interface = Interface {
            name: "test".into(),
            index: INTERFACE,
            mac,
            mtu: 1500,
        };
        let queue = Box::new(Lossy::new(transmit, medium.faults, medium.seed));
        stack.connect_link(Instant::ZERO, interface, Addressing::Copied, queue);
        let (address, peer) = (address.parse().unwrap(), peer.parse().unwrap());
        let host = Self {
            stack,
            sent,
            address,
            peer,
            now: Instant::from_secs(1000),
        };
        host.set_neighbours(&[StaticNeighbour {
            interface: INTERFACE,
            address: peer,
            mac: peer_mac,
        }]);
        host
    }

    fn set_neighbours(&self, neighbours: &[StaticNeighbour]) {
        let prefix_len = if self.peer.is_ipv4() { 32 } else { 128 };
        let route = Route {
            network: self.peer,
            prefix_len,
            interface: INTERFACE,
            gateway: None,
            metric: 0,
        };
        self.stack
            .set_tables(vec![self.address], &[route], neighbours);
    }

    fn take_sent(&mut self) -> Vec<Frame> {
        let (mut frames, mut batch) = (Vec::new(), Batch::default());
        loop {
            self.sent.dequeue(&mut batch, &mut Pool::default()).unwrap();
            if batch.is_empty() {
                return frames;
            }
            frames.extend(batch.drain());
        }
    }

    fn deliver(&self, frames: impl IntoIterator<Item = Frame>) {
        let (mut frames, mut batch) = (frames.into_iter().peekable(), Batch::default());
        while frames.peek().is_some() {
            while let Some(frame) = frames.next_if(|_| !batch.is_full()) {
                batch.push(frame);
            }
            self.stack
                .handle_frames(self.now, INTERFACE, &mut batch, &mut Pool::default());
        }
    }

    /// Lets time pass, stopping at each deadline.
    fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while let Some(deadline) = self.stack.handle_timers(self.now).filter(|&due| due <= end) {
            self.now = self.now.max(deadline);
        }
        self.now = end;
    }

    fn dial(&self, ports: &[u16]) -> Option<Arc<Socket>> {
        let tuple = Tuple {
            protocol: protocol::TCP,
            local: self.address,
            local_port: 0,
            remote: self.peer,
            remote_port: PORT,
        };
        self.stack
            .connect(
                self.now,
                Path {
                    interface: INTERFACE,
                    tuple,
                },
                ports,
            )
            .unwrap()
    }

    /// `None` if it would block.
    fn read(&self, socket: &Socket) -> Option<Result<Vec<u8>, io::ErrorKind>> {
        let mut bytes = vec![0; 100_000];
        let Poll::Ready(result) = self
            .stack
            .poll_read(self.now, socket, &mut bytes, Waker::noop())
        else {
            return None;
        };
        Some(
            result
                .map(|len| bytes[..len].to_vec())
                .map_err(|error| error.kind()),
        )
    }

    /// How many bytes were taken without blocking.
    fn write(&self, socket: &Socket, bytes: &[u8]) -> Result<usize, io::ErrorKind> {
        let mut written = 0;
        match self
            .stack
            .poll_write_all(self.now, socket, bytes, &mut written, Waker::noop())
        {
            Poll::Ready(Err(error)) => Err(error.kind()),
            _ => Ok(written),
        }
    }

    /// Half-open, open and ended.
    fn counts(&self) -> [usize; 3] {
        [Kind::HalfOpen, Kind::Open, Kind::Ended].map(|kind| self.stack.table.lock().count(kind))
    }
}

fn accept(listener: &Listener) -> Option<Arc<Socket>> {
    match listener.poll_accept(Waker::noop()) {
        Poll::Ready(Ok(Arrival::Wire(socket))) => Some(socket),
        _ => None,
    }
}

/// What a script needs to know of a segment that the stack sent.
#[derive(Debug)]
struct Seen {
    flags: u8,
    sequence: u32,
    acknowledgement: u32,
    window: u16,
    options: Vec<u8>,
    len: usize,
}

/// A listening host, and a peer whose every segment the test writes.
struct Script {
    host: Host,
    listener: Arc<Listener>,
    peer_port: u16,
    /// The peer's next sequence number, and what it acknowledges.
    sequence: u32,
    acknowledgement: u32,
}

impl Script {
    fn new() -> Self {
        let host = Host::new(V4, [HOST_MAC, PEER_MAC], Medium::default());
        let listener = host.stack.listen(&[host.address], PORT);
        Self {
            host,
            listener,
            peer_port: 999,
            sequence: u32::MAX - 2,
            acknowledgement: 0,
        }
    }

    fn established() -> (Self, Arc<Socket>) {
        let mut script = Self::new();
        script.handshake();
        let socket = accept(&script.listener).unwrap();
        (script, socket)
    }

    /// Offers an MSS of 1460 and a window scale of 7.
    fn syn(&mut self) -> Vec<Seen> {
        let mut syn = self.segment(SYN);
        syn.options = vec![2, 4, 5, 180, 1, 3, 3, 7];
        let answers = self.exchange(&syn);
        self.sequence = self.sequence.wrapping_add(1);
        self.acknowledgement = answers
            .first()
            .map_or(0, |answer| answer.sequence.wrapping_add(1));
        answers
    }

    fn handshake(&mut self) {
        assert_eq!(flags(&self.syn()), [SYN | ACK]);
        self.send(ACK, b"");
    }

    fn segment(&self, flags: u8) -> Sample {
        let from = SocketAddr::new(self.host.peer, self.peer_port).to_string();
        let mut sample = Sample::tcp(
            &from,
            &SocketAddr::new(self.host.address, PORT).to_string(),
            flags,
        );
        (sample.sequence, sample.acknowledgement) = (self.sequence, self.acknowledgement);
        sample
    }

    /// Sends the next segment in order.
    fn send(&mut self, flags: u8, payload: &[u8]) -> Vec<Seen> {
        let answers = self.exchange(&self.segment(flags).payload(payload));
        self.sequence = self
            .sequence
            .wrapping_add(payload.len() as u32 + u32::from(flags == FIN));
        answers
    }

    fn exchange(&mut self, sample: &Sample) -> Vec<Seen> {
        self.host.deliver([sample.frame()]);
        self.seen()
    }

    fn seen(&mut self) -> Vec<Seen> {
        let see = |frame: Frame| {
            let ip = parse_ip(&frame);
            assert!(ip.checksum_holds(&frame));
            let tcp = TcpPacket::new_checked(&frame[ip.segment()]).unwrap();
            Seen {
                flags: frame[ip.segment()][13] & !TcpFlags::PSH,
                sequence: tcp.seq_number().0 as u32,
                acknowledgement: tcp.ack_number().0 as u32,
                window: tcp.window_len(),
                options: tcp.options().to_vec(),
                len: tcp.payload().len(),
            }
        };
        self.host.take_sent().into_iter().map(see).collect()
    }

    fn acknowledge(&mut self, len: u32) {
        self.acknowledgement = self.acknowledgement.wrapping_add(len);
    }
}

fn flags(seen: &[Seen]) -> Vec<u8> {
    seen.iter().map(|segment| segment.flags).collect()
}
