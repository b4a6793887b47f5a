//! One smoltcp socket, and the simulated peer that it talks to.
//!
//! Each socket has its own `Interface` and `SocketSet`, so that a poll never visits another
//! connection. Its clock stands still, so none of smoltcp's timers fires. Its packets never reach a
//! real device.

use std::net::{IpAddr, Ipv4Addr};

use self_cell::{MutBorrow, self_cell};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{ChecksumCapabilities, Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{self, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr, TcpControl, TcpPacket, TcpSeqNumber};
use usnet_packet::{Tuple, protocol};

use crate::memory::Buffer;
use crate::options::IpSettings;
use crate::segment::{self, Header, Position, ip_header_len};

/// The IPv4 and TCP headers of a packet to or from smoltcp, without options.
pub(super) const HEADROOM: usize = 40;
/// Enough for any packet from smoltcp that has no payload.
const CONTROL_PACKET_LEN: usize = 64;

/// smoltcp's clock.
const NOW: Instant = Instant::ZERO;

/// Documentation addresses. `local` is the simulated peer, and `remote` is smoltcp.
const TUPLE: Tuple = Tuple {
    protocol: protocol::TCP,
    local: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
    local_port: 2,
    remote: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    remote_port: 1,
};

self_cell!(
    struct Sockets {
        owner: MutBorrow<Buffer>,
        #[not_covariant]
        dependent: SocketSet,
    }
);

pub(super) struct SmolSocket {
    interface: Interface,
    sockets: Sockets,
    handle: SocketHandle,
    /// The ACK number of the simulated peer, in smoltcp's own sequence space.
    pub(super) ack: TcpSeqNumber,
}

impl SmolSocket {
    /// An established socket whose received stream starts at `start`.
    pub(super) fn new(buffer: Buffer, start: Position) -> Self {
        let mut socket = Self::listening(buffer);
        let syn = Header {
            window_scale: Some(0),
            ..segment::header(TcpControl::Syn, TcpSeqNumber((start - 1) as i32), None)
        };
        let (mut packet, ip_len) = ([0; CONTROL_PACKET_LEN], ip_header_len(&TUPLE));
        socket.feed(&syn, &mut packet[..ip_len + syn.header_len()]);
        socket.emit(&mut packet);
        socket.ack = TcpPacket::new_unchecked(&packet[ip_len..]).seq_number() + 1;
        socket.inject(TcpControl::None, start);
        socket
    }

    fn listening(buffer: Buffer) -> Self {
        let mut handle = SocketHandle::default();
        let sockets = Sockets::new(MutBorrow::new(buffer), |buffer| {
            let buffers = [&mut buffer.borrow_mut()[..], &mut []];
            let [receive, send] = buffers.map(SocketBuffer::new);
            let mut socket = tcp::Socket::new(receive, send);
            socket.set_ack_delay(None);
            socket.listen(TUPLE.remote_port).expect("a new socket");
            let mut sockets = SocketSet::new(Vec::with_capacity(1));
            handle = sockets.add(socket);
            sockets
        });
        let device = &mut OneShotDevice::default();
        let mut interface = Interface::new(Config::new(HardwareAddress::Ip), device, NOW);
        interface.update_ip_addrs(|list| list.extend([IpCidr::new(TUPLE.remote.into(), 32)]));
        Self {
            interface,
            sockets,
            handle,
            ack: TcpSeqNumber(0),
        }
    }

    pub(super) fn inspect<T>(&self, inspect: impl FnOnce(&tcp::Socket<'_>) -> T) -> T {
        self.sockets
            .with_dependent(|_, sockets| inspect(sockets.get(self.handle)))
    }

    pub(super) fn modify<T>(&mut self, modify: impl FnOnce(&mut tcp::Socket<'_>) -> T) -> T {
        self.sockets
            .with_dependent_mut(|_, sockets| modify(sockets.get_mut(self.handle)))
    }

    /// Delivers the payload that follows [`HEADROOM`] spare bytes in `packet`.
    pub(super) fn inject_data(&mut self, start: Position, packet: &mut [u8]) {
        self.feed(&self.header(TcpControl::None, start), packet);
    }

    /// Delivers an ACK or FIN without payload.
    pub(super) fn inject(&mut self, control: TcpControl, position: Position) {
        self.feed(&self.header(control, position), &mut [0; HEADROOM]);
    }

    /// Closes the socket, and discards the FIN that smoltcp sends.
    pub(super) fn close(&mut self) {
        self.modify(|socket| socket.close());
        self.emit(&mut [0; CONTROL_PACKET_LEN]);
    }

    fn header(&self, control: TcpControl, position: Position) -> Header {
        segment::header(control, TcpSeqNumber(position as i32), Some(self.ack))
    }

    /// Writes `header` over the start of `packet` and passes that to smoltcp. Discards any reply.
    fn feed(&mut self, header: &Header, packet: &mut [u8]) {
        segment::write_headers(&TUPLE, IpSettings::default(), header, packet);
        let mut device = OneShotDevice {
            rx: Some(packet),
            tx: &mut [0; CONTROL_PACKET_LEN],
        };
        self.sockets.with_dependent_mut(|_, set| {
            self.interface.poll_ingress_single(NOW, &mut device, set);
        });
    }

    /// Lets smoltcp write its next packet into `tx`.
    fn emit(&mut self, tx: &mut [u8]) {
        let mut device = OneShotDevice { rx: None, tx };
        self.sockets
            .with_dependent_mut(|_, set| self.interface.poll_egress(NOW, &mut device, set));
    }
}

/// A device that receives at most one packet, and transmits into one buffer.
#[derive(Default)]
struct OneShotDevice<'a> {
    rx: Option<&'a [u8]>,
    tx: &'a mut [u8],
}

struct RxPacket<'a>(&'a [u8]);

impl Device for OneShotDevice<'_> {
    type RxToken<'a>
        = RxPacket<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Self
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        Some((RxPacket(self.rx.take()?), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<Self::TxToken<'_>> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = 65_535;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

impl RxToken for RxPacket<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for &mut OneShotDevice<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        fill(&mut self.tx[..len])
    }
}
