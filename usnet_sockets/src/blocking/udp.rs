//! The blocking `UdpSocket`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use crate::global::GLOBAL_STACK;
use crate::resolve::{each_address, first_address, resolve};
use crate::socket::{self, Datagrams, Group, Socket, StackRef, methods, pending};

/// A UDP socket, like [`std::net::UdpSocket`]. It also has socket2's options.
///
/// Remote peers are served by the userspace stack, and peers on this host by a kernel socket on the
/// same port. To set options before binding, for example to share a port, use
/// [`UnboundUdpSocket`](crate::UnboundUdpSocket).
///
/// ```no_run
/// let (socket, mut buffer) = (usnet_sockets::UdpSocket::bind("[::]:7")?, [0; 65_536]);
/// let (len, peer) = socket.recv_from(&mut buffer)?;
/// socket.send_to(&buffer[..len], peer)?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct UdpSocket {
    pub(crate) inner: Arc<dyn Datagrams>,
    /// The stack that resolves host names.
    pub(crate) stack: StackRef,
}

/// Takes over a bound socket from systemd's socket activation, or from a parent process, as for a
/// [`TcpListener`](crate::TcpListener). Datagrams from the network are refused while no process has it.
impl TryFrom<std::net::UdpSocket> for UdpSocket {
    type Error = io::Error;

    fn try_from(inherited: std::net::UdpSocket) -> io::Result<Self> {
        let (inner, stack) = (
            socket::inherit_udp(&GLOBAL_STACK, inherited, false)?,
            GLOBAL_STACK,
        );
        Ok(Self { inner, stack })
    }
}

impl UdpSocket {
    /// Creates a socket bound to `addr`. If `addr` yields several addresses, they are tried in
    /// order until one succeeds. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// The same as [`std::net::UdpSocket::bind`]. Binding an address other than loopback also fails
    /// if `usnetd` cannot be reached; that error names the daemon's control socket.
    pub fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<UdpSocket> {
        Self::bind_on(&GLOBAL_STACK, addr)
    }

    pub(super) fn bind_on(stack: &StackRef, addr: impl ToSocketAddrs) -> io::Result<Self> {
        each_address(stack, addr, |it| {
            Self::claimed(socket::bind_udp(stack, it, false)?, stack.clone(), false)
        })
    }

    /// Waits for a new socket's claim.
    pub(crate) fn claimed(
        inner: Arc<dyn Datagrams>,
        stack: StackRef,
        nonblocking: bool,
    ) -> io::Result<Self> {
        pending::wait(inner.pending(), nonblocking).map(|()| Self { inner, stack })
    }

    pub(crate) fn socket(&self) -> &dyn Socket {
        &*self.inner
    }

    /// Creates another handle to the same socket.
    pub fn try_clone(&self) -> io::Result<UdpSocket> {
        let (inner, stack) = (Arc::clone(&self.inner).duplicate()?, self.stack.clone());
        Ok(Self { inner, stack })
    }

    /// Sets the destination for [`send`](Self::send) to the first of the addresses with a route.
    ///
    /// A connected socket receives datagrams only from that peer, and reports ICMP errors.
    pub fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<()> {
        each_address(&self.stack, addr, |peer| self.inner.connect(peer))?;
        self.socket().wait_for_claim()
    }

    /// Returns the address that the socket is connected to.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.inner.peer_addr()
    }

    /// Sends a datagram to the connected peer. The limit is 65,507 bytes over IPv4 and 65,527 over
    /// IPv6.
    pub fn send(&self, buf: &[u8]) -> io::Result<usize> {
        self.inner.send(buf, None)
    }

    /// Sends a datagram to `addr`. If that yields several addresses, only the first is used.
    pub fn send_to<A: ToSocketAddrs>(&self, buf: &[u8], addr: A) -> io::Result<usize> {
        self.inner
            .send(buf, Some(first_address(resolve(&self.stack, &addr)?)?))
    }

    fn receive(&self, buf: &mut [u8], peek: bool) -> io::Result<(usize, SocketAddr)> {
        let limit = buf.len();
        let mut put = |bytes: &[u8]| buf[..bytes.len()].copy_from_slice(bytes);
        self.inner.receive(limit, peek, &mut put)
    }

    /// Receives a datagram, and returns the number of bytes read and the sender. Bytes that do not
    /// fit in `buf` are discarded.
    pub fn recv_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buf, false)
    }

    /// Like [`recv_from`](Self::recv_from), but leaves the datagram in the queue.
    pub fn peek_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buf, true)
    }

    /// Like [`recv_from`](Self::recv_from), but returns only the number of bytes.
    pub fn recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buf).map(|(len, _)| len)
    }

    /// Like [`peek_from`](Self::peek_from), but returns only the number of bytes.
    pub fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.peek_from(buf).map(|(len, _)| len)
    }

    /// Joins an IPv4 multicast group on the interface that has the address `interface`. With
    /// `0.0.0.0`, the routing table picks the interface.
    pub fn join_multicast_v4(&self, multiaddr: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        self.inner
            .set_membership(Group::V4(*multiaddr, *interface), true)
    }

    /// Joins an IPv6 multicast group on the interface with the index `interface`. With 0, the
    /// routing table picks the interface.
    pub fn join_multicast_v6(&self, multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.inner
            .set_membership(Group::V6(*multiaddr, interface), true)
    }

    /// Leaves a group joined with [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, multiaddr: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        self.inner
            .set_membership(Group::V4(*multiaddr, *interface), false)
    }

    /// Leaves a group joined with [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&self, multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.inner
            .set_membership(Group::V6(*multiaddr, interface), false)
    }

    methods!(basics, nonblocking, timeouts, buffers, device);
    methods!(ttl, hops, classes, groups);
}
