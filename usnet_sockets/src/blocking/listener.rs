//! The blocking `TcpListener`, and its iterator.

use std::io;
use std::iter::FusedIterator;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use super::TcpStream;
use crate::global::GLOBAL_STACK;
use crate::resolve::each_address;
use crate::socket::{self, Listener, Socket, StackRef, methods, pending};

/// A TCP server socket, like [`std::net::TcpListener`].
///
/// Remote peers are served by the userspace stack, and peers on this host by a kernel socket on the
/// same port. [`accept`](Self::accept) returns both. To set options before listening, use
/// [`TcpSocket`](crate::TcpSocket).
///
/// ```no_run
/// let listener = usnet_sockets::TcpListener::bind("[::]:8080")?;
/// let (_stream, peer) = listener.accept()?;
/// println!("connection from {peer}");
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct TcpListener(pub(crate) Arc<dyn Listener>);

impl TcpListener {
    /// Binds to `addr` and listens. If `addr` yields several addresses, they are tried in order
    /// until one succeeds.
    ///
    /// Port 0 picks a free port. `[::]` also accepts IPv4, unless the sysctl `net.ipv6.bindv6only`
    /// is set.
    ///
    /// # Errors
    ///
    /// The same as [`std::net::TcpListener::bind`]. Binding an address other than loopback also
    /// fails if `usnetd` cannot be reached; that error names the daemon's control socket.
    pub fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<TcpListener> {
        Self::bind_on(&GLOBAL_STACK, addr)
    }

    pub(super) fn bind_on(stack: &StackRef, addr: impl ToSocketAddrs) -> io::Result<Self> {
        each_address(stack, addr, |it| {
            Self::claimed(socket::listen(stack, it, false)?, false)
        })
    }

    /// Waits for a new listener's claim.
    pub(crate) fn claimed(listener: Arc<dyn Listener>, nonblocking: bool) -> io::Result<Self> {
        pending::wait(listener.pending(), nonblocking).map(|()| Self(listener))
    }

    pub(crate) fn socket(&self) -> &dyn Socket {
        &*self.0
    }

    /// Creates another handle to the same socket. It keeps listening until all handles are dropped.
    pub fn try_clone(&self) -> io::Result<TcpListener> {
        Arc::clone(&self.0).duplicate().map(Self)
    }

    /// Waits for a connection, and returns it with the peer's address.
    ///
    /// # Errors
    ///
    /// Fails with `NetworkDown` once `usnetd` has been unreachable for 60 seconds.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.0.accept().map(|(it, peer)| (TcpStream(it), peer))
    }

    /// Returns an iterator that calls [`accept`](Self::accept) forever.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming { listener: self }
    }

    /// Always fails, as in std, because the socket is already bound.
    #[deprecated = "this option can only be set before the socket is bound; use TcpSocket"]
    pub fn set_only_v6(&self, only_v6: bool) -> io::Result<()> {
        self.socket().ask(|kernel| kernel.set_only_v6(only_v6))
    }

    /// Returns whether the socket is restricted to IPv6 (`IPV6_V6ONLY`).
    #[deprecated = "this option can only be set before the socket is bound; use TcpSocket"]
    pub fn only_v6(&self) -> io::Result<bool> {
        self.socket().ask(|kernel| kernel.only_v6())
    }

    methods!(basics, nonblocking, ttl);
}

/// Takes over a listener from systemd's socket activation, or from a parent process.
///
/// The kernel socket goes on serving the peers on this host. The result is in blocking mode, and has
/// that socket's options. Several processes of one user may take the same socket, and share its
/// connections. After the last has ended, new connections wait up to 30 seconds for the next.
///
/// ```no_run
/// # let inherited = std::net::TcpListener::bind("[::]:8080")?;
/// let listener = usnet_sockets::TcpListener::try_from(inherited)?;
/// # Ok::<(), std::io::Error>(())
/// ```
impl TryFrom<std::net::TcpListener> for TcpListener {
    type Error = io::Error;

    fn try_from(inherited: std::net::TcpListener) -> io::Result<Self> {
        socket::inherit_listener(&GLOBAL_STACK, inherited, false).map(Self)
    }
}

/// An endless iterator that accepts connections on a [`TcpListener`], like [`std::net::Incoming`].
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
