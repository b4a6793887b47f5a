//! One smoltcp socket on two buffers, with an `Interface` and a `SocketSet` of its own, so that no
//! poll ever looks at another connection.
//!
//! Its clock stands still, so none of its timers ever fires. It talks to a peer of our making, under
//! addresses that go nowhere.

use std::net::{IpAddr, Ipv4Addr};

use self_cell::{MutBorrow, self_cell};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{ChecksumCapabilities, Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{self, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};
use usnet_packet::{Tuple, protocol};

use crate::options::Marks;
use crate::stack::memory::Block;
use crate::stack::segment::{self, Header};

/// The length of the headers of a packet to or from smoltcp, but for a SYN's options.
pub(in crate::stack::connection) const HEADROOM: usize = 40;
/// Room for any packet of smoltcp's that has no payload.
pub(super) const BARE_LEN: usize = 64;

/// As that peer sees it.
const TUPLE: Tuple = Tuple {
    protocol: protocol::TCP,
    local: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
    local_port: 2,
    remote: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    remote_port: 1,
};

self_cell!(
    struct Sockets {
        owner: MutBorrow<[Block; 2]>,
        #[not_covariant]
        dependent: SocketSet,
    }
);

pub(super) struct Socket {
    interface: Interface,
    sockets: Sockets,
    handle: SocketHandle,
}

impl Socket {
    /// A socket that listens.
    pub(super) fn new(receive: Block, send: Block) -> Self {
        let mut handle = SocketHandle::default();
        let sockets = Sockets::new(MutBorrow::new([receive, send]), |blocks| {
            let [receive, send] = blocks
                .borrow_mut()
                .each_mut()
                .map(|block| SocketBuffer::new(&mut block[..]));
            let mut socket = tcp::Socket::new(receive, send);
            socket.set_nagle_enabled(false);
            socket.set_ack_delay(None);
            socket
                .listen(TUPLE.remote_port)
                .expect("a closed socket and a port");
            let mut sockets = SocketSet::new(Vec::with_capacity(1));
            handle = sockets.add(socket);
            sockets
        });
        let config = Config::new(HardwareAddress::Ip);
        let mut interface = Interface::new(config, &mut Adapter::new(None, &mut []), Instant::ZERO);
        interface
            .update_ip_addrs(|addresses| addresses.extend([IpCidr::new(TUPLE.remote.into(), 32)]));
        Self {
            interface,
            sockets,
            handle,
        }
    }

    pub(super) fn look<T>(&self, look: impl FnOnce(&tcp::Socket<'_>) -> T) -> T {
        self.sockets
            .with_dependent(|_, sockets| look(sockets.get(self.handle)))
    }

    pub(super) fn call<T>(&mut self, call: impl FnOnce(&mut tcp::Socket<'_>) -> T) -> T {
        self.sockets
            .with_dependent_mut(|_, sockets| call(sockets.get_mut(self.handle)))
    }

    /// Gives it the segment that `header` makes when written over the start of `packet`. Any answer
    /// is thrown away.
    pub(super) fn feed(&mut self, header: &Header, packet: &mut [u8]) {
        segment::write(&TUPLE, Marks::default(), header, packet);
        let mut answer = [0; BARE_LEN];
        let mut device = Adapter::new(Some(packet), &mut answer);
        self.sockets.with_dependent_mut(|_, sockets| {
            self.interface
                .poll_ingress_single(Instant::ZERO, &mut device, sockets)
        });
    }

    /// Has it write its next packet into `buffer`, and returns the length of that.
    pub(super) fn emit(&mut self, buffer: &mut [u8]) -> usize {
        let mut device = Adapter::new(None, buffer);
        self.sockets.with_dependent_mut(|_, sockets| {
            self.interface
                .poll_egress(Instant::ZERO, &mut device, sockets)
        });
        device.sent.len
    }
}

/// Stands in for a device during one call.
struct Adapter<'a> {
    arriving: Option<&'a [u8]>,
    sent: Sent<'a>,
}

struct Sent<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

struct Arriving<'a>(&'a [u8]);

impl<'a> Adapter<'a> {
    fn new(arriving: Option<&'a [u8]>, buffer: &'a mut [u8]) -> Self {
        let sent = Sent { buffer, len: 0 };
        Self { arriving, sent }
    }
}

impl<'b> Device for Adapter<'b> {
    type RxToken<'a>
        = Arriving<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Sent<'b>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        Some((Arriving(self.arriving.take()?), &mut self.sent))
    }

    fn transmit(&mut self, _: Instant) -> Option<Self::TxToken<'_>> {
        Some(&mut self.sent)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = 65_535;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

impl RxToken for Arriving<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for &mut Sent<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.len = len;
        fill(&mut self.buffer[..len])
    }
}
