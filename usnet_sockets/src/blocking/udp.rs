//! `UdpSocket`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::{fmt, io};

use crate::global::GLOBAL_STACK;
use crate::resolve::{each_address, first_address, resolve};
use crate::socket::{self, Datagrams, Group, Socket, StackRef, methods};

/// A UDP socket, as [`std::net::UdpSocket`], with socket2's options for one.
///
/// Peers on the wire are served by the userspace stack, and local ones by a kernel socket on the
/// same port. To share a port, see [`UnboundUdpSocket`](crate::UnboundUdpSocket).
///
/// ```no_run
/// let (socket, mut buffer) = (usnet_sockets::UdpSocket::bind("[::]:7")?, [0; 65_536]);
/// let (len, peer) = socket.recv_from(&mut buffer)?;
/// socket.send_to(&buffer[..len], peer)?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct UdpSocket {
    pub(crate) inner: Arc<dyn Datagrams>,
    /// For looking names up.
    pub(crate) stack: StackRef,
}

impl UdpSocket {
    /// Binds the first of the addresses that can be bound. Port 0 asks for a free port.
    ///
    /// # Errors
    ///
    /// Those of [`std::net::UdpSocket::bind`]. For any address but a loopback address, also one
    /// that names `usnetd` and its control socket if the daemon cannot be reached.
    pub fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<UdpSocket> {
        Self::bind_on(&GLOBAL_STACK, addr)
    }

    pub(super) fn bind_on(stack: &StackRef, addr: impl ToSocketAddrs) -> io::Result<Self> {
        Ok(Self {
            inner: each_address(stack, addr, |address| socket::bind_udp(stack, address))?,
            stack: stack.clone(),
        })
    }

    pub(crate) fn socket(&self) -> &dyn Socket {
        &*self.inner
    }

    /// Another handle on the same socket.
    pub fn try_clone(&self) -> io::Result<UdpSocket> {
        let (inner, stack) = (Arc::clone(&self.inner).duplicate()?, self.stack.clone());
        Ok(Self { inner, stack })
    }

    /// Sets the peer for [`send`](Self::send) to the first of the addresses that there is a way to.
    /// From then on only its datagrams are taken, and ICMP errors are reported.
    pub fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<()> {
        each_address(&self.stack, addr, |peer| self.inner.connect(peer))
    }

    /// The address that it is connected to.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.inner.peer_addr()
    }

    /// Sends one datagram to the peer, of up to 65,507 bytes, or 65,527 over IPv6.
    pub fn send(&self, buf: &[u8]) -> io::Result<usize> {
        self.inner.send(buf, None)
    }

    /// Sends one datagram to the first of the addresses.
    pub fn send_to<A: ToSocketAddrs>(&self, buf: &[u8], addr: A) -> io::Result<usize> {
        self.inner
            .send(buf, Some(first_address(resolve(&self.stack, &addr)?)?))
    }

    pub(crate) fn receive(&self, buf: &mut [u8], peek: bool) -> io::Result<(usize, SocketAddr)> {
        self.inner.receive(buf.len(), peek, &mut |bytes| {
            buf[..bytes.len()].copy_from_slice(bytes)
        })
    }

    /// Waits for a datagram, and returns its length and sender. What does not fit is thrown away.
    pub fn recv_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buf, false)
    }

    /// As [`recv_from`](Self::recv_from), but leaves the datagram to be received again.
    pub fn peek_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buf, true)
    }

    /// As [`recv_from`](Self::recv_from), without the sender.
    pub fn recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buf).map(|(len, _)| len)
    }

    /// As [`peek_from`](Self::peek_from), without the sender.
    pub fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.peek_from(buf).map(|(len, _)| len)
    }

    /// Joins a group on the interface with this address. With `0.0.0.0` the routes choose one.
    pub fn join_multicast_v4(&self, multiaddr: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        self.inner
            .set_membership(Group::V4(*multiaddr, *interface), true)
    }

    /// Joins a group on the interface with this index. With 0 the routes choose one.
    pub fn join_multicast_v6(&self, multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.inner
            .set_membership(Group::V6(*multiaddr, interface), true)
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, multiaddr: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        self.inner
            .set_membership(Group::V4(*multiaddr, *interface), false)
    }

    /// Undoes [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&self, multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.inner
            .set_membership(Group::V6(*multiaddr, interface), false)
    }

    methods!(
        basics,
        nonblocking,
        timeouts,
        ttl,
        hops,
        classes,
        groups,
        buffers,
        device
    );
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket().describe(f, "UdpSocket", None)
    }
}
