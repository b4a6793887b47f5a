//! The async `TcpStream`.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BufMut;
use tokio::io::{Interest, ReadBuf};
use tokio::net::ToSocketAddrs;

use super::macros::{conversions, readiness_methods};
use crate::global::GLOBAL_STACK;
use crate::reactor::{self, READABLE, Reactor, WRITABLE, impl_async_read, impl_async_write};
use crate::resolve::each_address_async;
use crate::socket::{self, Stream, methods};

/// A TCP connection, like [`tokio::net::TcpStream`].
///
/// ```no_run
/// # async fn example() -> std::io::Result<()> {
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// let mut stream = usnet_sockets::tokio::TcpStream::connect("198.51.100.2:80").await?;
/// stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
/// stream.read_to_end(&mut Vec::new()).await?;
/// # Ok(()) }
/// ```
pub struct TcpStream {
    io: Reactor,
    socket: crate::TcpStream,
}

conversions!(TcpStream, 0);

impl TcpStream {
    /// Opens a connection; see [`crate::TcpStream::connect`]. Dropping the future cancels it.
    pub async fn connect<A: ToSocketAddrs>(addr: A) -> io::Result<TcpStream> {
        let connect = |peer| async move {
            reactor::answer(GLOBAL_STACK.before_connect(None, peer)?).await?;
            let connecting = socket::connect(&GLOBAL_STACK, peer, true, None)?;
            Self::finish_connect(crate::TcpStream(connecting)).await
        };
        each_address_async(GLOBAL_STACK, addr, connect).await
    }

    /// Waits for the handshake of a non-blocking `connect`.
    pub(super) async fn finish_connect(connecting: crate::TcpStream) -> io::Result<TcpStream> {
        let stream = Self::from_std(connecting)?;
        stream.io.connected().await.map(|()| stream)
    }

    /// Returns the peer's address.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr()
    }

    /// Returns the connection's state and figures; see [`crate::TcpStream::tcp_info`].
    pub fn tcp_info(&self) -> io::Result<crate::TcpInfo> {
        self.socket.tcp_info()
    }

    /// Waits for data, and copies it to `buf` without consuming it. It is cancel safe.
    pub async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.io.run(READABLE, || self.socket.peek(buf)).await
    }

    /// Polls for [`peek`](Self::peek). Only the task that called last is woken.
    pub fn poll_peek(&self, cx: &mut Context, buf: &mut ReadBuf) -> Poll<io::Result<usize>> {
        let peek = || self.socket.peek(buf.initialize_unfilled());
        let len = ready!(self.io.poll(cx, READABLE, peek))?;
        buf.advance(len);
        Poll::Ready(Ok(len))
    }

    /// Polls for [`readable`](Self::readable). Only the task that called last is woken.
    pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.poll_ready(cx, READABLE)
    }

    /// Polls for [`writable`](Self::writable). Only the task that called last is woken.
    pub fn poll_write_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io.poll_ready(cx, WRITABLE)
    }

    /// Reads without waiting. Fails with `WouldBlock` if no data is available.
    pub fn try_read(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.io.try_now(READABLE, || self.socket.0.read(buf))
    }

    /// Like [`try_read`](Self::try_read), but into several buffers.
    pub fn try_read_vectored(&self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.io
            .try_now(READABLE, || self.socket.0.read_vectored(bufs))
    }

    /// Like [`try_read`](Self::try_read), but advances the cursor of `buf`.
    pub fn try_read_buf<B: BufMut>(&self, buf: &mut B) -> io::Result<usize> {
        let read = || (self.socket.0).read_into(buf.chunk_mut().len(), &mut |it| buf.put_slice(it));
        self.io.try_now(READABLE, read)
    }

    /// Writes without waiting. Fails with `WouldBlock` if the send buffer is full.
    pub fn try_write(&self, buf: &[u8]) -> io::Result<usize> {
        self.io.try_now(WRITABLE, || self.socket.0.write(buf))
    }

    /// Like [`try_write`](Self::try_write), but from several buffers.
    pub fn try_write_vectored(&self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
        self.io
            .try_now(WRITABLE, || self.socket.0.write_vectored(bufs))
    }

    /// Returns whether ACKs are sent at once instead of being delayed (`TCP_QUICKACK`).
    #[cfg(target_os = "linux")]
    pub fn quickack(&self) -> io::Result<bool> {
        self.socket.quickack()
    }

    /// Sets `TCP_QUICKACK`. As in Linux, the stack may change it again according to the traffic.
    #[cfg(target_os = "linux")]
    pub fn set_quickack(&self, quickack: bool) -> io::Result<()> {
        self.socket.set_quickack(quickack)
    }

    readiness_methods!();
    methods!(basics, nodelay, keepalive, linger, buffers);
    methods!(ttl, hops, classes);

    pub(super) fn parts(&self) -> (&Reactor, &dyn Stream) {
        (&self.io, &*self.socket.0)
    }
}

impl AsRef<Self> for TcpStream {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl_async_read!(TcpStream);
impl_async_write!(TcpStream);
