//! The blocking `TcpStream`.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use crate::global::GLOBAL_STACK;
use crate::resolve::each_address;
use crate::socket::{Socket, StackRef, Stream, connect, methods, no_copy};

/// A TCP connection, like [`std::net::TcpStream`]. It also has socket2's options.
///
/// The connection is closed when its last handle is dropped.
///
/// ```no_run
/// use std::io::{Read, Write};
///
/// let mut stream = usnet_sockets::TcpStream::connect("198.51.100.2:80")?;
/// stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
/// stream.read_to_string(&mut String::new())?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct TcpStream(pub(crate) Arc<dyn Stream>);

impl TcpStream {
    /// Opens a connection. If `addr` yields several addresses, they are tried in order until one
    /// succeeds.
    ///
    /// The kernel's routing table decides which stack is used. If the route leaves by an interface
    /// that `usnetd` manages, it is the userspace stack. Otherwise, for example for this host's own
    /// addresses, it is a kernel socket.
    ///
    /// # Errors
    ///
    /// The same as [`std::net::TcpStream::connect`]. Connecting to another host also fails if
    /// `usnetd` cannot be reached; that error names the daemon's control socket.
    pub fn connect<A: ToSocketAddrs>(addr: A) -> io::Result<TcpStream> {
        Self::connect_on(&GLOBAL_STACK, addr)
    }

    pub(super) fn connect_on(stack: &StackRef, addr: impl ToSocketAddrs) -> io::Result<Self> {
        each_address(stack, addr, |peer| connect(stack, peer, false, None)).map(Self)
    }

    /// Opens a connection to a single address, or fails with `TimedOut` after `timeout`. A zero
    /// timeout is `InvalidInput`.
    pub fn connect_timeout(addr: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        connect(&GLOBAL_STACK, *addr, false, Some(timeout)).map(Self)
    }

    pub(crate) fn socket(&self) -> &dyn Socket {
        &*self.0
    }

    /// Returns the peer's address, or `NotConnected` once the connection has closed.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.0.peer_addr()
    }

    /// Returns the figures that `usnetctl connections` shows for this connection: its state, queues,
    /// round-trip time, congestion window, retransmissions and byte counts.
    ///
    /// For a kernel socket they come from `TCP_INFO`. On systems other than Linux the error is
    /// `Unsupported`.
    ///
    /// ```no_run
    /// let stream = usnet_sockets::TcpStream::connect("198.51.100.2:80")?;
    /// let info = stream.tcp_info()?;
    /// println!("RTT {:?}, {} segments sent again", info.rtt, info.retransmissions);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn tcp_info(&self) -> io::Result<crate::TcpInfo> {
        self.0.tcp_info()
    }

    /// Shuts down reading, writing or both. This affects all handles, and wakes threads that are
    /// blocked in the affected calls. Data already written is still sent.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.shutdown(how)
    }

    /// Creates another handle to the same connection.
    pub fn try_clone(&self) -> io::Result<TcpStream> {
        Arc::clone(&self.0).duplicate().map(Self)
    }

    /// Like `read`, but leaves the data in the receive buffer.
    pub fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.0.peek(buf)
    }

    /// Returns whether ACKs are sent at once instead of being delayed (`TCP_QUICKACK`).
    ///
    /// In std this method belongs to the sealed trait `TcpStreamExt`.
    #[cfg(target_os = "linux")]
    pub fn quickack(&self) -> io::Result<bool> {
        self.0.quick_ack(None)
    }

    /// Sets `TCP_QUICKACK`. As in Linux, the stack may change it again according to the traffic.
    #[cfg(target_os = "linux")]
    pub fn set_quickack(&self, quickack: bool) -> io::Result<()> {
        self.0.quick_ack(Some(quickack)).map(drop)
    }

    /// Reads without copying: waits like `read`, then calls `f` with the next bytes in the receive
    /// buffer. The slice is empty at end of file.
    ///
    /// `f` returns how many bytes it consumed, and a value that this method returns. Unconsumed
    /// bytes are passed again by the next call. Do not wait for the slice to grow: it ends where
    /// the ring buffer wraps.
    ///
    /// Keep `f` short, because it blocks the stack. Inside `f`, calls on userspace sockets fail
    /// with `Deadlock`.
    ///
    /// On a kernel socket, such as one to a local peer, the data is copied by a peek followed by a
    /// read. Only one thread may then read at a time.
    ///
    /// # Panics
    ///
    /// If `f` returns a count larger than the slice.
    ///
    /// ```no_run
    /// # let stream = usnet_sockets::TcpStream::connect("198.51.100.2:80")?;
    /// let mut lines = 0;
    /// while stream.read_no_copy(|bytes| {
    ///     lines += bytes.iter().filter(|&&byte| byte == b'\n').count();
    ///     (bytes.len(), !bytes.is_empty())
    /// })? {}
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn read_no_copy<R>(&self, f: impl FnOnce(&[u8]) -> (usize, R)) -> io::Result<R> {
        no_copy::read(&*self.0, f)
    }

    /// Writes without copying: waits like `write`, then calls `f` with 1 to 16,384 zeroed bytes of
    /// the send buffer.
    ///
    /// `f` returns how many bytes to send, and a value that this method returns. The restrictions
    /// on `f` and the panic are those of [`read_no_copy`](Self::read_no_copy).
    ///
    /// If a kernel socket accepts only part of what `f` wrote, this method waits until the rest
    /// fits, even in non-blocking mode.
    ///
    /// ```no_run
    /// # let stream = usnet_sockets::TcpStream::connect("198.51.100.2:80")?;
    /// let sent = stream.write_no_copy(|room| {
    ///     room.fill(b'y');
    ///     (room.len(), room.len())
    /// })?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn write_no_copy<R>(&self, f: impl FnOnce(&mut [u8]) -> (usize, R)) -> io::Result<R> {
        no_copy::write(&*self.0, f)
    }

    methods!(basics, nonblocking, timeouts, buffers);
    methods!(nodelay, keepalive, linger, ttl, hops, classes);
}

/// Implements `Read` and `Write` for types that are, or dereference to, a `TcpStream`.
macro_rules! impl_read_and_write {
    ($($type:ty),+) => {$(
        impl Read for $type {
            fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
                self.0.read(buf)
            }

            fn read_vectored(&mut self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                self.0.read_vectored(bufs)
            }
        }

        impl Write for $type {
            /// In blocking mode, waits until all of `buf` is in the send buffer, as the kernel does.
            fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
                self.0.write(buf)
            }

            fn write_vectored(&mut self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
                self.0.write_vectored(bufs)
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
    )+};
}

impl_read_and_write!(TcpStream, &TcpStream);
#[cfg(feature = "mio")]
pub(crate) use impl_read_and_write;

impl fmt::Debug for TcpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket()
            .describe(f, "TcpStream", self.peer_addr().ok())
    }
}
