//! `TcpListener` and `Incoming`.

use std::iter::FusedIterator;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::{fmt, io};

use socket2::Type;

use super::TcpStream;
use crate::global::GLOBAL_STACK;
use crate::resolve::each_address;
use crate::socket::{Listener, Socket, StackRef, Unbound, methods, retry_if_daemon_lost};

/// A TCP server socket, as [`std::net::TcpListener`].
///
/// Peers on the wire are served by the userspace stack, and local ones by a kernel socket on the
/// same port. Both arrive through [`accept`](Self::accept). For options that must be set before
/// listening, see [`TcpSocket`](crate::TcpSocket).
///
/// ```no_run
/// let listener = usnet_sockets::TcpListener::bind("[::]:8080")?;
/// let (_stream, peer) = listener.accept()?;
/// println!("{peer} has come");
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct TcpListener(pub(crate) Arc<dyn Listener>);

impl TcpListener {
    /// Listens on the first of the addresses that can be bound. Port 0 asks for a free port, and
    /// `[::]` takes IPv4 too unless `net.ipv6.bindv6only` is set.
    ///
    /// # Errors
    ///
    /// Those of [`std::net::TcpListener::bind`]. For any address but a loopback address, also one
    /// that names `usnetd` and its control socket if the daemon cannot be reached.
    pub fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<TcpListener> {
        Self::bind_on(&GLOBAL_STACK, addr)
    }

    pub(super) fn bind_on(stack: &StackRef, addr: impl ToSocketAddrs) -> io::Result<Self> {
        let listen = |address: SocketAddr| {
            let socket = Unbound::new(stack, address.is_ipv6(), Type::STREAM)?;
            (&socket as &dyn Socket).ask(|kernel| kernel.set_reuse_address(true))?;
            socket.bind(address)?;
            socket.listen(u32::MAX).map(Self)
        };
        each_address(stack, addr, |address| {
            retry_if_daemon_lost(|| listen(address))
        })
    }

    pub(crate) fn socket(&self) -> &dyn Socket {
        &*self.0
    }

    /// Another handle on the same socket. It listens until all handles are dropped.
    pub fn try_clone(&self) -> io::Result<TcpListener> {
        Arc::clone(&self.0).duplicate().map(Self)
    }

    /// Waits for a connection, and returns it with the peer's address.
    ///
    /// # Errors
    ///
    /// `NetworkDown` once `usnetd` has been gone for 60 seconds.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.0
            .accept()
            .map(|(stream, peer)| (TcpStream(stream), peer))
    }

    /// An endless iterator that calls [`accept`](Self::accept).
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming { listener: self }
    }

    /// Fails, as std's does: the socket is bound already.
    #[deprecated = "this option can only be set before the socket is bound; use TcpSocket"]
    pub fn set_only_v6(&self, only_v6: bool) -> io::Result<()> {
        self.socket().ask(|kernel| kernel.set_only_v6(only_v6))
    }

    /// Whether it leaves IPv4 alone.
    #[deprecated = "this option can only be set before the socket is bound; use TcpSocket"]
    pub fn only_v6(&self) -> io::Result<bool> {
        self.socket().ask(|kernel| kernel.only_v6())
    }

    methods!(basics, nonblocking, ttl);
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket().describe(f, "TcpListener", None)
    }
}

/// The connections of a [`TcpListener`], as [`std::net::Incoming`]. It never ends.
#[derive(Debug)]
#[must_use = "iterators are lazy and do nothing unless consumed"]
pub struct Incoming<'a> {
    listener: &'a TcpListener,
}

impl Iterator for Incoming<'_> {
    type Item = io::Result<TcpStream>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.listener.accept().map(|(stream, _)| stream))
    }
}

impl FusedIterator for Incoming<'_> {}
