//! `TcpSocket` and `UnboundUdpSocket`, for the options that must be set before a socket is used.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::Type;

use super::{TcpListener, TcpStream, UdpSocket};
use crate::global::GLOBAL_STACK;
use crate::socket::{Socket, Unbound, methods};

/// A TCP socket that is not yet listening or connected, like socket2's `Socket`.
///
/// Use it to set options first. Accepted connections inherit the options of their listener.
///
/// ```no_run
/// let socket = usnet_sockets::TcpSocket::new_v6()?;
/// socket.set_only_v6(false)?;
/// socket.set_reuse_port(true)?;
/// socket.set_keepalive(true)?;
/// socket.bind("[::]:8080".parse()?)?;
/// let listener = socket.listen(1024)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct TcpSocket(pub(crate) Unbound);

impl TcpSocket {
    /// Creates an IPv4 socket.
    pub fn new_v4() -> io::Result<TcpSocket> {
        Unbound::new(&GLOBAL_STACK, false, Type::STREAM).map(Self)
    }

    /// Creates an IPv6 socket. It also handles IPv4-mapped addresses, unless
    /// [`set_only_v6`](Self::set_only_v6) is set.
    pub fn new_v6() -> io::Result<TcpSocket> {
        Unbound::new(&GLOBAL_STACK, true, Type::STREAM).map(Self)
    }

    pub(super) fn socket(&self) -> &dyn Socket {
        &self.0
    }

    /// Binds the local address, to listen on or to connect from. The errors are those of
    /// [`TcpListener::bind`].
    pub fn bind(&self, addr: SocketAddr) -> io::Result<()> {
        self.0.bind(addr)
    }

    /// Starts listening. `backlog` limits the connections that wait to be accepted, and is capped
    /// by the environment variable `SOCKET_BACKLOG`.
    pub fn listen(self, backlog: u32) -> io::Result<TcpListener> {
        let nonblocking = self.0.is_nonblocking();
        TcpListener::claimed(self.0.listen(backlog)?, nonblocking)
    }

    /// Connects to `addr`.
    ///
    /// A non-blocking socket returns at once. The stream becomes writable when the handshake has
    /// finished, and [`TcpStream::take_error`] then tells whether it failed.
    pub fn connect(self, addr: SocketAddr) -> io::Result<TcpStream> {
        self.0.connect(addr, None).map(TcpStream)
    }

    /// Connects to `addr`, or fails with `TimedOut` after `timeout`. A zero timeout is
    /// `InvalidInput`. The returned stream is always in blocking mode.
    pub fn connect_timeout(self, addr: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        self.0.connect(addr, Some(timeout)).map(TcpStream)
    }

    methods!(basics, nonblocking, nodelay, keepalive, linger, buffers);
    methods!(only_v6, ttl, hops, classes, device);
    methods!(@reuse set_reuse_address reuse_address set_reuse_port reuse_port);
}

/// A UDP socket that is not yet bound. Use it to set the options that must precede `bind`.
///
/// ```no_run
/// let socket = usnet_sockets::UnboundUdpSocket::new_v4()?;
/// socket.set_reuse_address(true)?;
/// let socket = socket.bind("0.0.0.0:5353".parse()?)?;
/// socket.join_multicast_v4(&"224.0.0.251".parse()?, &"0.0.0.0".parse()?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct UnboundUdpSocket(pub(crate) Unbound);

impl UnboundUdpSocket {
    /// Creates an IPv4 socket.
    pub fn new_v4() -> io::Result<UnboundUdpSocket> {
        Unbound::new(&GLOBAL_STACK, false, Type::DGRAM).map(Self)
    }

    /// Creates an IPv6 socket. It also handles IPv4-mapped addresses, unless
    /// [`set_only_v6`](Self::set_only_v6) is set.
    pub fn new_v6() -> io::Result<UnboundUdpSocket> {
        Unbound::new(&GLOBAL_STACK, true, Type::DGRAM).map(Self)
    }

    pub(super) fn socket(&self) -> &dyn Socket {
        &self.0
    }

    /// Binds the socket. See [`UdpSocket::bind`].
    pub fn bind(self, addr: SocketAddr) -> io::Result<UdpSocket> {
        self.0.bind(addr)?;
        let stack = self.0.stack.clone();
        UdpSocket::claimed(self.0.into_datagrams()?, stack, false)
    }

    methods!(only_v6, device);
    methods!(@reuse set_reuse_address reuse_address set_reuse_port reuse_port);
}
