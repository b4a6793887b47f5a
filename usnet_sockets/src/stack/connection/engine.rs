//! One smoltcp socket with an `Interface` and a `SocketSet` of its own, so that no poll ever looks
//! at another connection.

use std::num::NonZeroUsize;

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{CongestionControl, Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};
use usnet_devices::packet::Tuple;

use crate::stack::segment;

/// The window scale that smoltcp derives from the size of its receive buffer.
pub(in crate::stack) fn window_shift(buffer_len: usize) -> u8 {
    (buffer_len.ilog2() as u8 + 1).saturating_sub(16)
}

/// The most payload in a large segment. With its headers it stays under Linux's `gso_max_size`.
const MAX_PAYLOAD: usize = 65_000;

/// Where an engine's packets go.
pub(super) trait Output {
    /// Whether a packet would be taken now.
    fn has_room(&mut self) -> bool;
    /// Has `fill` write an IP packet of `len` bytes, and sends it.
    fn send<R>(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> R) -> R;
}

/// The socket and its buffers, which outlive a connection to be used for the next.
pub(in crate::stack) struct Buffers {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
}

impl Buffers {
    /// Their pages are touched only as they are used.
    pub(in crate::stack) fn new(len: usize) -> Self {
        let buffer = || SocketBuffer::new(vec![0; len]);
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle = sockets.add(Socket::new(buffer(), buffer()));
        Self { sockets, handle }
    }
}

pub(super) struct Engine {
    interface: Interface,
    buffers: Buffers,
}

impl Engine {
    /// An engine that waits for the peer's SYN.
    pub(super) fn listen(buffers: Buffers, tuple: &Tuple, mss: u16, now: Instant) -> Self {
        let mut engine = Self::new(buffers, tuple, mss, now);
        engine
            .socket()
            .listen((tuple.local, tuple.local_port))
            .expect("a closed socket and a port");
        engine
    }

    /// An engine that is about to send a SYN.
    pub(super) fn connect(buffers: Buffers, tuple: &Tuple, mss: u16, now: Instant) -> Self {
        let mut engine = Self::new(buffers, tuple, mss, now);
        let socket = engine
            .buffers
            .sockets
            .get_mut::<Socket<'_>>(engine.buffers.handle);
        let (local, remote) = (
            (tuple.local, tuple.local_port),
            (tuple.remote, tuple.remote_port),
        );
        socket
            .connect(engine.interface.context(), remote, local)
            .expect("a closed socket and a whole tuple");
        engine
    }

    fn new(buffers: Buffers, tuple: &Tuple, mss: u16, now: Instant) -> Self {
        let mut engine = Self {
            interface: interface(tuple, mss, now),
            buffers,
        };
        let socket = engine.socket();
        socket.abort();
        socket.set_nagle_enabled(true);
        socket.set_congestion_control(CongestionControl::Cubic);
        engine
    }

    /// Makes large segments a multiple of `mss`. The interface holds no state of the connection.
    pub(super) fn set_mss(&mut self, tuple: &Tuple, mss: u16, now: Instant) {
        self.interface = interface(tuple, mss, now);
    }

    pub(super) fn into_buffers(self) -> Buffers {
        self.buffers
    }

    pub(super) fn socket(&mut self) -> &mut Socket<'static> {
        self.buffers.sockets.get_mut(self.buffers.handle)
    }

    /// Processes one IP packet.
    pub(super) fn receive(&mut self, now: Instant, packet: &[u8], output: &mut impl Output) {
        let mut device = Adapter {
            packet: Some(packet),
            output,
            max_packet: None,
        };
        self.interface
            .poll_ingress_single(now, &mut device, &mut self.buffers.sockets);
    }

    /// Sends one packet if one is due, and says whether it did.
    pub(super) fn transmit(&mut self, now: Instant, output: &mut impl Output) -> bool {
        // Not left to the device: smoltcp forgets a fast retransmission that it could not send.
        if self.deadline(now).is_none_or(|due| due > now) || !output.has_room() {
            return false;
        }
        let mut device = Adapter {
            packet: None,
            output,
            max_packet: None,
        };
        self.interface
            .poll_egress(now, &mut device, &mut self.buffers.sockets)
            != PollResult::None
    }

    pub(super) fn deadline(&mut self, now: Instant) -> Option<Instant> {
        self.interface.poll_at(now, &self.buffers.sockets)
    }
}

fn interface(tuple: &Tuple, mss: u16, now: Instant) -> Interface {
    struct Nowhere;
    impl Output for Nowhere {
        fn has_room(&mut self) -> bool {
            false
        }
        fn send<R>(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> R) -> R {
            fill(&mut vec![0; len])
        }
    }

    let payload = (MAX_PAYLOAD - MAX_PAYLOAD % usize::from(mss)).max(mss.into());
    let max_packet = NonZeroUsize::new(segment::ip_header_len(tuple) + 20 + payload);
    let mut device = Adapter {
        packet: None,
        output: &mut Nowhere,
        max_packet,
    };
    // Its random numbers go only into sequence numbers that the guard replaces.
    let mut interface = Interface::new(Config::new(HardwareAddress::Ip), &mut device, now);
    let prefix_len = if tuple.local.is_ipv4() { 32 } else { 128 };
    interface.update_ip_addrs(|addresses| {
        addresses.extend([IpCidr::new(tuple.local.into(), prefix_len)])
    });
    interface
}

/// Stands in for a device during one call.
struct Adapter<'a, O> {
    packet: Option<&'a [u8]>,
    output: &'a mut O,
    max_packet: Option<NonZeroUsize>,
}

struct Token<T>(T);

impl<O: Output> Device for Adapter<'_, O> {
    type RxToken<'a>
        = Token<&'a [u8]>
    where
        Self: 'a;
    type TxToken<'a>
        = Token<&'a mut O>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        Some((Token(self.packet.take()?), Token(self.output)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Self::TxToken<'_>> {
        Some(Token(self.output))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        // smoltcp drops an IPv6 packet above its MTU even when it is to be segmented. So it gets
        // the greatest MTU, and the guard puts the true one into the MSS option.
        capabilities.max_transmission_unit = 65_535;
        capabilities.checksum = segment::checksums();
        capabilities.segmentation.tcpv4 = self.max_packet;
        capabilities.segmentation.tcpv6 = self.max_packet;
        capabilities
    }
}

impl RxToken for Token<&[u8]> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl<O: Output> TxToken for Token<&mut O> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.0.send(len, fill)
    }
}
