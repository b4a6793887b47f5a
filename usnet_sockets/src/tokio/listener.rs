//! The async `TcpListener`.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use tokio::net::ToSocketAddrs;

use super::TcpStream;
use super::macros::conversions;
use crate::global::GLOBAL_STACK;
use crate::reactor::{self, READABLE, Reactor};
use crate::resolve::each_address_async;
use crate::socket::{self, methods};

/// A TCP server socket, like [`tokio::net::TcpListener`]. See the [module](super) for an example.
pub struct TcpListener {
    io: Reactor,
    socket: crate::TcpListener,
}

conversions!(TcpListener, 0);

/// Takes over an inherited listener, as for the [blocking one](crate::TcpListener). It waits for usnetd
/// only as [`TcpSocket::listen`](super::TcpSocket::listen) does.
impl TryFrom<std::net::TcpListener> for TcpListener {
    type Error = io::Error;

    fn try_from(inherited: std::net::TcpListener) -> io::Result<Self> {
        let listener = socket::inherit_listener(&GLOBAL_STACK, inherited, true)?;
        Self::from_std(crate::TcpListener(listener))
    }
}

impl TcpListener {
    /// Binds to `addr` and listens; see [`crate::TcpListener::bind`].
    pub async fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<TcpListener> {
        let bind = |address| async move {
            reactor::answer(GLOBAL_STACK.before_bind(address)?).await?;
            let listener = socket::listen(&GLOBAL_STACK, address, true)?;
            reactor::answer(listener.pending()).await?;
            Self::from_std(crate::TcpListener(listener))
        };
        each_address_async(GLOBAL_STACK, addr, bind).await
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
