//! The async `UdpSocket`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::task::{Context, Poll};

use bytes::BufMut;
use tokio::io::{Interest, ReadBuf};
use tokio::net::ToSocketAddrs;

use super::macros::{conversions, readiness_methods};
use crate::global::GLOBAL_STACK;
use crate::reactor::{self, READABLE, READABLE_OR_ERROR, Reactor, WRITABLE};
use crate::resolve::{each_address_async, first_address, resolve_async};
use crate::socket::{self, methods};

/// A UDP socket, like [`tokio::net::UdpSocket`].
///
/// Any number of tasks may wait in its `async` methods, which are cancel safe. The `poll_*` methods
/// wake only the task that called last in each direction.
///
/// ```no_run
/// # async fn example() -> std::io::Result<()> {
/// let socket = usnet_sockets::tokio::UdpSocket::bind("[::]:7").await?;
/// let mut buffer = [0; 1500];
/// let (len, peer) = socket.recv_from(&mut buffer).await?;
/// socket.send_to(&buffer[..len], peer).await?;
/// # Ok(()) }
/// ```
pub struct UdpSocket {
    io: Reactor,
    socket: crate::UdpSocket,
}

conversions!(UdpSocket, inner);

/// Adds the `async`, `try_*` and `poll_*` forms of a receive method, with and without the sender.
macro_rules! receive_methods {
    ($peek:literal, $from:ident $try_from:ident $poll_from:ident, $plain:ident $try:ident $poll:ident) => {
        #[doc = concat!("The async form of [`crate::UdpSocket::", stringify!($from), "`].")]
        pub async fn $from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
            self.io.run(READABLE_OR_ERROR, || self.socket.$from(buf)).await
        }

        #[doc = concat!("Like [`Self::", stringify!($from), "`], but fails with `WouldBlock` instead of waiting.")]
        pub fn $try_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
            self.io.try_now(READABLE, || self.socket.$from(buf))
        }

        #[doc = concat!("Polls for [`Self::", stringify!($from), "`].")]
        pub fn $poll_from(&self, cx: &mut Context, buf: &mut ReadBuf) -> Poll<io::Result<SocketAddr>> {
            let receive = || self.socket.inner.receive(buf.remaining(), $peek, &mut |it| buf.put_slice(it));
            self.io.poll(cx, READABLE_OR_ERROR, receive).map_ok(|(_, from)| from)
        }

        #[doc = concat!("The async form of [`crate::UdpSocket::", stringify!($plain), "`].")]
        pub async fn $plain(&self, buf: &mut [u8]) -> io::Result<usize> {
            self.$from(buf).await.map(|(len, _)| len)
        }

        #[doc = concat!("Like [`Self::", stringify!($plain), "`], but fails with `WouldBlock` instead of waiting.")]
        pub fn $try(&self, buf: &mut [u8]) -> io::Result<usize> {
            self.$try_from(buf).map(|(len, _)| len)
        }

        #[doc = concat!("Polls for [`Self::", stringify!($plain), "`].")]
        pub fn $poll(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
            self.$poll_from(cx, buf).map_ok(drop)
        }
    };
}

/// Takes over an inherited socket, as for a [`TcpListener`](super::TcpListener).
impl TryFrom<std::net::UdpSocket> for UdpSocket {
    type Error = io::Error;

    fn try_from(inherited: std::net::UdpSocket) -> io::Result<Self> {
        let (inner, stack) = (
            socket::inherit_udp(&GLOBAL_STACK, inherited, true)?,
            GLOBAL_STACK,
        );
        Self::from_std(crate::UdpSocket { inner, stack })
    }
}

impl UdpSocket {
    /// Creates a socket bound to `addr`; see [`crate::UdpSocket::bind`].
    pub async fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<UdpSocket> {
        let bind = |address| async move {
            reactor::answer(GLOBAL_STACK.before_bind(address)?).await?;
            let (inner, stack) = (
                socket::bind_udp(&GLOBAL_STACK, address, true)?,
                GLOBAL_STACK,
            );
            reactor::answer(inner.pending()).await?;
            Self::from_std(crate::UdpSocket { inner, stack })
        };
        each_address_async(GLOBAL_STACK, addr, bind).await
    }

    /// The async form of [`crate::UdpSocket::connect`].
    pub async fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<()> {
        let connect = |peer| std::future::ready(self.socket.inner.connect(peer));
        each_address_async(self.socket.stack.clone(), addr, connect).await?;
        reactor::answer(self.socket.inner.pending()).await
    }

    /// Returns the address that the socket is connected to.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr()
    }

    /// The async form of [`crate::UdpSocket::send`].
    pub async fn send(&self, buf: &[u8]) -> io::Result<usize> {
        self.io.run(WRITABLE, || self.socket.send(buf)).await
    }

    /// Like [`Self::send`], but fails with `WouldBlock` instead of waiting.
    pub fn try_send(&self, buf: &[u8]) -> io::Result<usize> {
        self.io.try_now(WRITABLE, || self.socket.send(buf))
    }

    /// Polls for [`Self::send`].
    pub fn poll_send(&self, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.io.poll(cx, WRITABLE, || self.socket.send(buf))
    }

    /// The async form of [`crate::UdpSocket::send_to`].
    pub async fn send_to<A: ToSocketAddrs>(&self, buf: &[u8], addr: A) -> io::Result<usize> {
        let target = first_address(resolve_async(self.socket.stack.clone(), addr).await?)?;
        let send = || self.socket.send_to(buf, target);
        self.io.run(WRITABLE, send).await
    }

    /// Like [`Self::send_to`], but fails with `WouldBlock` instead of waiting.
    pub fn try_send_to(&self, buf: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.io
            .try_now(WRITABLE, || self.socket.send_to(buf, target))
    }

    /// Polls for [`Self::send_to`].
    pub fn poll_send_to(
        &self,
        cx: &mut Context<'_>,
        buf: &[u8],
        target: SocketAddr,
    ) -> Poll<io::Result<usize>> {
        self.io
            .poll(cx, WRITABLE, || self.socket.send_to(buf, target))
    }

    /// Polls for [`Self::writable`].
    pub fn poll_send_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.poll_ready(cx, WRITABLE)
    }

    /// Polls for [`Self::readable`].
    pub fn poll_recv_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.poll_ready(cx, READABLE)
    }

    receive_methods!(false, recv_from try_recv_from poll_recv_from, recv try_recv poll_recv);
    receive_methods!(true, peek_from try_peek_from poll_peek_from, peek try_peek poll_peek);

    fn receive_buf(&self, buf: &mut impl BufMut) -> io::Result<(usize, SocketAddr)> {
        let limit = buf.chunk_mut().len();
        (self.socket.inner).receive(limit, false, &mut |bytes| buf.put_slice(bytes))
    }

    /// Like [`Self::recv_from`], but advances the cursor of `buf`.
    pub async fn recv_buf_from<B: BufMut>(&self, buf: &mut B) -> io::Result<(usize, SocketAddr)> {
        let receive = || self.receive_buf(buf);
        self.io.run(READABLE_OR_ERROR, receive).await
    }

    /// Like [`Self::recv_buf_from`], but fails with `WouldBlock` instead of waiting.
    pub fn try_recv_buf_from<B: BufMut>(&self, buf: &mut B) -> io::Result<(usize, SocketAddr)> {
        self.io.try_now(READABLE, || self.receive_buf(buf))
    }

    /// Like [`Self::recv`], but advances the cursor of `buf`.
    pub async fn recv_buf<B: BufMut>(&self, buf: &mut B) -> io::Result<usize> {
        self.recv_buf_from(buf).await.map(|(len, _)| len)
    }

    /// Like [`Self::recv_buf`], but fails with `WouldBlock` instead of waiting.
    pub fn try_recv_buf<B: BufMut>(&self, buf: &mut B) -> io::Result<usize> {
        self.try_recv_buf_from(buf).map(|(len, _)| len)
    }

    /// Waits for a datagram and returns its sender, without removing it from the queue.
    pub async fn peek_sender(&self) -> io::Result<SocketAddr> {
        self.peek_from(&mut []).await.map(|(_, from)| from)
    }

    /// Like [`Self::peek_sender`], but fails with `WouldBlock` instead of waiting.
    pub fn try_peek_sender(&self) -> io::Result<SocketAddr> {
        self.try_peek_from(&mut []).map(|(_, from)| from)
    }

    /// Polls for [`Self::peek_sender`].
    pub fn poll_peek_sender(&self, cx: &mut Context<'_>) -> Poll<io::Result<SocketAddr>> {
        self.poll_peek_from(cx, &mut ReadBuf::new(&mut []))
    }

    /// See [`crate::UdpSocket::join_multicast_v4`].
    pub fn join_multicast_v4(&self, multiaddr: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.socket.join_multicast_v4(&multiaddr, &interface)
    }

    /// See [`crate::UdpSocket::join_multicast_v6`].
    pub fn join_multicast_v6(&self, multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.socket.join_multicast_v6(multiaddr, interface)
    }

    /// See [`crate::UdpSocket::leave_multicast_v4`].
    pub fn leave_multicast_v4(&self, multiaddr: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.socket.leave_multicast_v4(&multiaddr, &interface)
    }

    /// See [`crate::UdpSocket::leave_multicast_v6`].
    pub fn leave_multicast_v6(&self, multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.socket.leave_multicast_v6(multiaddr, interface)
    }

    readiness_methods!();
    methods!(basics, ttl, hops, classes, groups, buffers, device);
}
