//! `TcpListener` and `Incoming`.

use std::iter::FusedIterator;
use std::net::{self, SocketAddr, ToSocketAddrs};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{fmt, io};

use super::{TcpStream, each_address, is_loopback};
use crate::driver::{Accepted, Driver, Listening, block_on, kernel_listener};

/// A TCP server socket, as [`std::net::TcpListener`].
///
/// Peers on the wire are served by the userspace stack, and local ones by a kernel socket on the
/// same port. Both arrive through [`accept`](Self::accept).
pub struct TcpListener(Inner);

enum Inner {
    Loopback(net::TcpListener),
    Switched(Arc<Listening>),
}

impl TcpListener {
    /// Listens on the first of the addresses that can be bound. Port 0 asks for a free port, and
    /// `[::]` takes IPv4 too unless `net.ipv6.bindv6only` is set.
    ///
    /// # Errors
    ///
    /// Those of [`std::net::TcpListener::bind`]. For any address but a loopback address, also one
    /// that names `usnetd` and its control socket if the daemon cannot be reached.
    pub fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<TcpListener> {
        Self::listen(addr, false)
    }

    /// As [`bind`](Self::bind), with `SO_REUSEPORT`: other processes of the same user that bind in
    /// this way listen there too, and each gets a share of the connections.
    ///
    /// # Errors
    ///
    /// Also `AddrInUse` if this process listens there already.
    pub fn bind_reuse_port<A: ToSocketAddrs>(addr: A) -> io::Result<TcpListener> {
        Self::listen(addr, true)
    }

    fn listen<A: ToSocketAddrs>(addr: A, shared: bool) -> io::Result<TcpListener> {
        each_address(addr, |address| {
            if is_loopback(address) {
                return kernel_listener(address, shared).map(Inner::Loopback);
            }
            Ok(Inner::Switched(Arc::new(Listening::bind(
                Driver::get()?,
                address,
                shared,
            )?)))
        })
        .map(Self)
    }

    /// The address that this listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Inner::Loopback(listener) => listener.local_addr(),
            Inner::Switched(listening) => Ok(listening.bound),
        }
    }

    /// Another handle on the same socket. It listens until all handles are dropped.
    pub fn try_clone(&self) -> io::Result<TcpListener> {
        Ok(Self(match &self.0 {
            Inner::Loopback(listener) => Inner::Loopback(listener.try_clone()?),
            Inner::Switched(listening) => Inner::Switched(Arc::clone(listening)),
        }))
    }

    /// Waits for a connection, and returns it with the peer's address.
    ///
    /// # Errors
    ///
    /// `NetworkDown` once `usnetd` has been gone for 60 seconds.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, peer) = match &self.0 {
            Inner::Loopback(listener) => listener.accept()?,
            Inner::Switched(listening) => match block_on(|waker| listening.poll_accept(waker))? {
                Accepted::Kernel(stream, peer) => (stream, peer),
                Accepted::Wire(socket) => {
                    let stream =
                        TcpStream::switched(listening.driver, socket, listening.bound.is_ipv6());
                    let peer = stream.peer_addr()?;
                    return Ok((stream, peer));
                }
            },
        };
        Ok((TcpStream::kernel(stream), peer))
    }

    /// An endless iterator that calls [`accept`](Self::accept).
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming { listener: self }
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Inner::Loopback(listener) => listener.fmt(f),
            Inner::Switched(listening) => f
                .debug_struct("TcpListener")
                .field("addr", &listening.bound)
                .finish(),
        }
    }
}

// As std's: no call runs the program's code while it holds a lock.
impl UnwindSafe for TcpListener {}
impl RefUnwindSafe for TcpListener {}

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
