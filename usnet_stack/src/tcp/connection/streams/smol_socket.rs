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
use smoltcp::wire::{
    HardwareAddress, IPV4_HEADER_LEN, IpCidr, TcpControl, TcpPacket, TcpSeqNumber,
};
use usnet_packet::{Tuple, protocol};

use crate::memory::Buffer;
use crate::options::IpSettings;
use crate::segment::{self, Header, MAX_PAYLOAD, Position};

/// The IPv4 and TCP headers of a packet to or from smoltcp, without options.
pub(crate) const HEADROOM: usize = 40;
/// Enough for any packet from smoltcp that has no payload.
const CONTROL_PACKET_LEN: usize = 64;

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
        owner: MutBorrow<[Buffer; 2]>,
        #[not_covariant]
        dependent: SocketSet,
    }
);

pub(super) struct SmolSocket {
    interface: Interface,
    sockets: Sockets,
    handle: SocketHandle,
    /// The ACK number of the simulated peer, in smoltcp's own sequence space.
    ack: TcpSeqNumber,
}

impl SmolSocket {
    /// An established socket whose received stream starts at `start`.
    pub(super) fn new(receive: Buffer, send: Buffer, start: Position) -> Self {
        let mut socket = Self::listening(receive, send);
        let syn = Header {
            max_seg_size: Some(MAX_PAYLOAD as u16),
            window_scale: Some(0),
            ..segment::header(TcpControl::Syn, TcpSeqNumber((start - 1) as i32), None)
        };
        let mut packet = [0; CONTROL_PACKET_LEN];
        socket.feed(&syn, &mut packet[..IPV4_HEADER_LEN + syn.header_len()]);
        socket.emit(&mut packet);
        socket.ack = TcpPacket::new_unchecked(&packet[IPV4_HEADER_LEN..]).seq_number() + 1;
        socket.inject_control(TcpControl::None, start, 0);
        socket
    }

    fn listening(receive: Buffer, send: Buffer) -> Self {
        let mut handle = SocketHandle::default();
        let sockets = Sockets::new(MutBorrow::new([receive, send]), |buffers| {
            let [receive, send] = buffers
                .borrow_mut()
                .each_mut()
                .map(|buffer| SocketBuffer::new(&mut buffer[..]));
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
        let mut interface = Interface::new(
            config,
            &mut OneShotDevice::new(None, &mut []),
            Instant::ZERO,
        );
        interface
            .update_ip_addrs(|addresses| addresses.extend([IpCidr::new(TUPLE.remote.into(), 32)]));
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

    /// Makes all later segments acknowledge `len` more sequence numbers.
    pub(super) fn advance_ack(&mut self, len: usize) {
        self.ack += len;
    }

    /// Delivers the payload that follows [`HEADROOM`] spare bytes in `packet`.
    pub(super) fn inject_data(&mut self, start: Position, packet: &mut [u8]) {
        self.feed(&self.header(TcpControl::None, start), packet);
    }

    /// Delivers an ACK or FIN without payload.
    pub(super) fn inject_control(
        &mut self,
        control: TcpControl,
        position: Position,
        window_len: u16,
    ) {
        let header = Header {
            window_len,
            ..self.header(control, position)
        };
        self.feed(&header, &mut [0; HEADROOM]);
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
        let mut answer = [0; CONTROL_PACKET_LEN];
        let mut device = OneShotDevice::new(Some(packet), &mut answer);
        self.sockets.with_dependent_mut(|_, sockets| {
            self.interface
                .poll_ingress_single(Instant::ZERO, &mut device, sockets)
        });
    }

    /// Lets smoltcp write its next packet into `buffer`, and returns the packet's length.
    pub(super) fn emit(&mut self, buffer: &mut [u8]) -> usize {
        let mut device = OneShotDevice::new(None, buffer);
        self.sockets.with_dependent_mut(|_, sockets| {
            self.interface
                .poll_egress(Instant::ZERO, &mut device, sockets)
        });
        device.tx.len
    }
}

/// A device that receives at most one packet, and transmits into one buffer.
struct OneShotDevice<'a> {
    rx: Option<&'a [u8]>,
    tx: TxBuffer<'a>,
}

struct TxBuffer<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

struct RxPacket<'a>(&'a [u8]);

impl<'a> OneShotDevice<'a> {
    fn new(rx: Option<&'a [u8]>, buffer: &'a mut [u8]) -> Self {
        let tx = TxBuffer { buffer, len: 0 };
        Self { rx, tx }
    }
}

impl<'b> Device for OneShotDevice<'b> {
    type RxToken<'a>
        = RxPacket<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut TxBuffer<'b>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        Some((RxPacket(self.rx.take()?), &mut self.tx))
    }

    fn transmit(&mut self, _: Instant) -> Option<Self::TxToken<'_>> {
        Some(&mut self.tx)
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

impl TxToken for &mut TxBuffer<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.len = len;
        fill(&mut self.buffer[..len])
    }
}
