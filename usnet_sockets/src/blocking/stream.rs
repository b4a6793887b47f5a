//! `TcpStream`.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use crate::global::GLOBAL_STACK;
use crate::resolve::each_address;
use crate::socket::{self, Socket, StackRef, Stream, methods, no_copy};

/// A TCP connection, as [`std::net::TcpStream`], with socket2's options for one. It is closed when
/// its last handle is dropped.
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
    /// Connects to the first of the addresses that accepts.
    ///
    /// The kernel's routes decide how: through `usnetd` where they lead out of one of its
    /// interfaces, and otherwise, as for this host's own addresses, by a kernel socket.
    ///
    /// # Errors
    ///
    /// Those of [`std::net::TcpStream::connect`]. For a peer on another host, also one that names
    /// `usnetd` and its control socket if the daemon cannot be reached.
    pub fn connect<A: ToSocketAddrs>(addr: A) -> io::Result<TcpStream> {
        Self::connect_on(&GLOBAL_STACK, addr)
    }

    pub(super) fn connect_on(stack: &StackRef, addr: impl ToSocketAddrs) -> io::Result<Self> {
        each_address(stack, addr, |peer| {
            socket::connect(stack, peer, false, None)
        })
        .map(Self)
    }

    /// Connects to one address, or fails with `TimedOut` after `timeout`, which must not be zero.
    pub fn connect_timeout(addr: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        socket::connect(&GLOBAL_STACK, *addr, false, Some(timeout)).map(Self)
    }

    pub(crate) fn socket(&self) -> &dyn Socket {
        &*self.0
    }

    /// The address of the other end. `NotConnected` once the connection has ended.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.0.peer_addr()
    }

    /// Ends reading, writing or both, for all handles, and wakes the threads that are blocked in
    /// them. What was written before is still sent.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.shutdown(how)
    }

    /// Another handle on the same connection.
    pub fn try_clone(&self) -> io::Result<TcpStream> {
        Arc::clone(&self.0).duplicate().map(Self)
    }

    /// As `read`, but leaves the bytes to be read again.
    pub fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.0.peek(buf)
    }

    /// Whether acknowledgements go out without waiting for an answer: `TCP_QUICKACK`. In std it
    /// belongs to the sealed trait `TcpStreamExt`.
    #[cfg(target_os = "linux")]
    pub fn quickack(&self) -> io::Result<bool> {
        self.0.quick_ack(None)
    }

    /// Sets that, until the traffic shows otherwise.
    #[cfg(target_os = "linux")]
    pub fn set_quickack(&self, quickack: bool) -> io::Result<()> {
        self.0.quick_ack(Some(quickack)).map(drop)
    }

    /// Waits as `read` does, and shows `f` the next bytes where they lie in the socket's buffer; at
    /// the end of the stream, none. `f` returns how many it has used, and a value to pass on. What
    /// it leaves is shown again, and need not grow: a piece ends where the buffer wraps.
    ///
    /// The stack waits while `f` runs, so keep it short. Within it, calls on our stack's sockets
    /// fail with `Deadlock`. On a kernel socket, as for a local peer, the bytes are copied after all,
    /// and only one thread may read at a time: they are peeked at, and then read.
    ///
    /// # Panics
    ///
    /// If `f` says that it has used more than it was given.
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

    /// Waits for room as `write` does, and lends `f` from 1 to 16,384 zeroed bytes of the socket's
    /// buffer. `f` returns how many of them are to be sent, and a value to pass on. The rest is as
    /// for [`read_no_copy`](Self::read_no_copy). A kernel socket that turns out to have less room than
    /// it said waits for the rest, even if it is non-blocking.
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

    methods!(
        basics,
        nonblocking,
        timeouts,
        nodelay,
        ttl,
        hops,
        classes,
        keepalive,
        linger,
        buffers
    );
}

/// For a type that is a `TcpStream` or derefs to one.
macro_rules! impl_read_and_write {
    ($($kind:ty),+) => {$(
        impl Read for $kind {
            fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
                self.0.read(buf)
            }

            fn read_vectored(&mut self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                self.0.read_vectored(bufs)
            }
        }

        impl Write for $kind {
            /// Blocks until all of `buf` is in the socket's buffer, as a kernel socket does.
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
