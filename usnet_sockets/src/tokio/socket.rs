//! The async `TcpSocket`.

use std::net::SocketAddr;
use std::{fmt, io};

use super::{TcpListener, TcpStream};
use crate::reactor;
use crate::socket::{Socket, methods};

/// A TCP socket that is not yet listening or connected, like [`tokio::net::TcpSocket`]. It also has
/// the options of [`crate::TcpSocket`].
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let socket = usnet_sockets::tokio::TcpSocket::new_v4()?;
/// socket.bind("198.51.100.1:0".parse()?)?;
/// let stream = socket.connect("198.51.100.2:80".parse()?).await?;
/// # Ok(()) }
/// ```
pub struct TcpSocket(crate::TcpSocket);

impl TcpSocket {
    /// Creates an IPv4 socket.
    pub fn new_v4() -> io::Result<TcpSocket> {
        crate::TcpSocket::new_v4().map(Self)
    }

    /// Creates an IPv6 socket.
    pub fn new_v6() -> io::Result<TcpSocket> {
        crate::TcpSocket::new_v6().map(Self)
    }

    fn socket(&self) -> &dyn Socket {
        &self.0.0
    }

    /// Binds the local address, to listen on or to connect from.
    pub fn bind(&self, addr: SocketAddr) -> io::Result<()> {
        self.0.set_nonblocking(true)?;
        self.0.bind(addr)
    }

    /// Starts listening. `backlog` limits the connections that wait to be accepted, and is capped
    /// by the environment variable `SOCKET_BACKLOG`.
    ///
    /// If usnetd has not answered within 100 ms, it returns a listener that starts to accept later, or
    /// then reports why it cannot.
    pub fn listen(self, backlog: u32) -> io::Result<TcpListener> {
        self.0.set_nonblocking(true)?;
        TcpListener::from_std(self.0.listen(backlog)?)
    }

    /// Connects to `addr`. Dropping the future cancels the attempt.
    pub async fn connect(self, addr: SocketAddr) -> io::Result<TcpStream> {
        self.0.set_nonblocking(true)?;
        reactor::answer(self.0.0.before_connect(addr)?).await?;
        TcpStream::finish_connect(self.0.connect(addr)?).await
    }

    methods!(basics, nodelay, keepalive, linger, device);
    methods!(only_v6, ttl, hops, classes);
    methods!(@sizes u32);
    methods!(@reuse set_reuseaddr reuseaddr set_reuseport reuseport);
}

impl From<crate::TcpSocket> for TcpSocket {
    fn from(socket: crate::TcpSocket) -> Self {
        Self(socket)
    }
}

impl fmt::Debug for TcpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
