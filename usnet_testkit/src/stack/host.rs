//! A stack that listens, and the far end of its transmit queue.

use std::io::{ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown};
use std::sync::Arc;
use std::task::{Poll, Waker};

use smoltcp::time::{Duration, Instant};
use usnet_devices::queue::{Receive, Transmit, loopback};
use usnet_packet::host::Interface;
use usnet_packet::host::{Addresses, Route, StaticNeighbour};
use usnet_packet::{Batch, Capabilities};
use usnet_packet::{Frame, Pool};
use usnet_packet::{Mac, Tuple, protocol};

use super::{CHUNK, INTERFACE, PORT};
use crate::options::Options;
use crate::stack::table::Kind;
use crate::stack::{Addressing, Arrival, Limits, Listener, Path, Socket, Stack};

/// `None` if it would block.
pub(in crate::stack) type Read = Option<Result<Vec<u8>, ErrorKind>>;

#[derive(Clone, Copy, Debug)]
pub(in crate::stack) struct Setup {
    pub(in crate::stack) capabilities: Capabilities,
    /// Of the transmit queue, in frames.
    pub(in crate::stack) capacity: usize,
    pub(in crate::stack) limits: Limits,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::plain(1500),
            capacity: 8192,
            limits: Limits::default(),
        }
    }
}

pub(in crate::stack) struct Host {
    pub(in crate::stack) stack: Stack,
    pub(in crate::stack) listener: Arc<Listener>,
    pub(in crate::stack) sent: Box<dyn Receive>,
    pub(in crate::stack) address: IpAddr,
    pub(in crate::stack) peer: IpAddr,
    pub(in crate::stack) now: Instant,
    mac: Mac,
    pool: Pool,
}

impl Host {
    /// Every address is on its link, and the peer's Ethernet address is fixed.
    pub(in crate::stack) fn new(
        [address, peer]: [&str; 2],
        [mac, peer_mac]: [Mac; 2],
        setup: Setup,
    ) -> Self {
        let (transmit, sent) = loopback(setup.capabilities, setup.capacity).unwrap();
        let (address, peer) = (address.parse().unwrap(), peer.parse().unwrap());
        let stack = Stack::new(std::iter::once(Waker::noop().clone()), setup.limits);
        let host = Self {
            listener: stack.listen(&[address], PORT, usize::MAX, Options::default()),
            stack,
            sent,
            address,
            peer,
            now: Instant::from_secs(1000),
            mac,
            pool: Pool::default(),
        };
        host.plug_in(transmit);
        let fixed = StaticNeighbour {
            interface: INTERFACE,
            address: peer,
            mac: peer_mac,
        };
        host.set_tables(None, &[fixed]);
        host
    }

    pub(in crate::stack) fn plug_in(&self, queue: Box<dyn Transmit>) {
        let interface = Interface {
            name: "test".into(),
            index: INTERFACE,
            mac: self.mac,
            mtu: 1500,
        };
        self.stack
            .connect_link(self.now, interface, Addressing::Copied, vec![queue]);
    }

    pub(in crate::stack) fn set_tables(
        &self,
        gateway: Option<IpAddr>,
        neighbours: &[StaticNeighbour],
    ) {
        let route = Route {
            network: match self.peer {
                IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            },
            prefix_len: 0,
            interface: INTERFACE,
            gateway,
            metric: 0,
        };
        let addresses = Addresses {
            own: vec![self.address],
            ..Addresses::default()
        };
        self.stack.set_tables(addresses, &[route], neighbours);
    }

    pub(in crate::stack) fn take_sent(&mut self) -> Vec<Frame> {
        let (mut frames, mut batch) = (Vec::new(), Batch::default());
        loop {
            self.sent.dequeue(&mut batch, &mut self.pool).unwrap();
            if batch.is_empty() {
                return frames;
            }
            frames.extend(batch.drain());
        }
    }

    pub(in crate::stack) fn deliver(&mut self, frames: impl IntoIterator<Item = Frame>) {
        let (mut frames, mut batch) = (frames.into_iter().peekable(), Batch::default());
        while frames.peek().is_some() {
            while let Some(frame) = frames.next_if(|_| !batch.is_full()) {
                batch.push(frame);
            }
            self.stack
                .handle_frames(self.now, INTERFACE, &mut batch, &mut self.pool);
        }
    }

    /// Does what is due, and returns when more is. Panics if the stack spins.
    pub(in crate::stack) fn run_timers(&self) -> Option<Instant> {
        let mut deadlines = (0..1000).map(|_| self.stack.handle_timers(0, self.now));
        deadlines
            .find(|deadline| deadline.is_none_or(|due| due > self.now))
            .expect("a timer fires without end")
    }

    /// Lets time pass, stopping at each deadline.
    pub(in crate::stack) fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(deadline) = self.run_timers().filter(|&due| due <= end) {
            self.now = deadline;
        }
        self.now = end;
    }

    pub(in crate::stack) fn wait(&mut self, seconds: u64) {
        self.pass(Duration::from_secs(seconds));
    }

    pub(in crate::stack) fn accept(&self) -> Option<Arc<Socket>> {
        match self
            .listener
            .inbox
            .take(false, || Err::<(), _>(ErrorKind::WouldBlock.into()))
        {
            Ok(Arrival::Wire(socket)) => Some(socket),
            _ => None,
        }
    }

    pub(in crate::stack) fn dial(&self, ports: &[u16]) -> Option<Arc<Socket>> {
        self.dial_to(self.peer, ports).unwrap()
    }

    pub(in crate::stack) fn dial_to(
        &self,
        remote: IpAddr,
        ports: &[u16],
    ) -> std::io::Result<Option<Arc<Socket>>> {
        let tuple = Tuple {
            protocol: protocol::TCP,
            local: self.address,
            local_port: 0,
            remote,
            remote_port: PORT,
        };
        let interface = INTERFACE;
        self.stack.connect(
            self.now,
            Path { interface, tuple },
            ports,
            true,
            Options::default(),
        )
    }

    /// `None` while it is still being dialled.
    pub(in crate::stack) fn connected(&self, socket: &Socket) -> Option<Result<(), ErrorKind>> {
        match socket.poll_connected() {
            Poll::Ready(result) => Some(result.map_err(|error| error.kind())),
            Poll::Pending => None,
        }
    }

    pub(in crate::stack) fn read_into(
        &self,
        socket: &Socket,
        mut buffer: &mut [u8],
    ) -> Option<Result<usize, ErrorKind>> {
        match self
            .stack
            .read(self.now, socket, &mut |bytes| buffer.write(bytes).unwrap())
        {
            Poll::Ready(result) => Some(result.map_err(|error| error.kind())),
            Poll::Pending => None,
        }
    }

    pub(in crate::stack) fn read(&self, socket: &Socket) -> Read {
        let mut bytes = vec![0; CHUNK];
        Some(
            self.read_into(socket, &mut bytes)?
                .map(|len| bytes[..len].to_vec()),
        )
    }

    /// How many bytes were taken without blocking.
    pub(in crate::stack) fn write(
        &self,
        socket: &Socket,
        bytes: &[u8],
    ) -> Result<usize, ErrorKind> {
        match self
            .stack
            .write(self.now, socket, [bytes].into_iter(), false)
        {
            Poll::Ready(result) => result.map_err(|error| error.kind()),
            Poll::Pending => Ok(0),
        }
    }

    /// Ends the socket's writing, unless the connection has ended.
    pub(in crate::stack) fn finish(&self, socket: &Socket) {
        let _ = self.stack.shutdown(self.now, socket, Shutdown::Write);
    }

    pub(in crate::stack) fn close(&self, socket: Arc<Socket>) {
        self.stack.close(self.now, &socket);
    }

    /// Half-open, open and ended.
    pub(in crate::stack) fn counts(&self) -> [usize; 3] {
        [Kind::HalfOpen, Kind::Open, Kind::Ended]
            .map(|kind| self.stack.first().table.lock().count(kind))
    }

    pub(in crate::stack) fn memory(&self) -> usize {
        self.stack.memory.allocated()
    }
}
