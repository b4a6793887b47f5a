//! The async `TcpListener`.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use tokio::net::ToSocketAddrs;

use super::TcpStream;
use super::macros::conversions;
use crate::global::GLOBAL_STACK;
use crate::reactor::{READABLE, Reactor};
use crate::resolve::{first_success, resolve_nonempty};
use crate::socket::methods;

/// A TCP server socket, like [`tokio::net::TcpListener`]. See the [module](super) for an example.
pub struct TcpListener {
    io: Reactor,
    socket: crate::TcpListener,
}

conversions!(TcpListener, 0);

impl TcpListener {
    /// Binds to `addr` and listens; see [`crate::TcpListener::bind`]. It blocks the thread for one
    /// request to usnetd.
    pub async fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<TcpListener> {
        let addresses = resolve_nonempty(GLOBAL_STACK, addr).await?;
        Self::from_std(first_success(addresses, crate::TcpListener::bind)?)
    }

    fn try_accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, peer) = self.socket.accept()?;
        Ok((TcpStream::from_std(stream)?, peer))
    }

    /// Waits for a connection, and returns it with the peer's address. It is cancel safe.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.io.run(READABLE, || self.try_accept()).await
    }

    /// Polls for [`accept`](Self::accept). Only the task that called last is woken.
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        self.io.poll(cx, READABLE, || self.try_accept())
    }

    methods!(basics, ttl);
}
