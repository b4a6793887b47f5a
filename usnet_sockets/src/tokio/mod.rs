//! The sockets of [`tokio::net`], and the rest of that module as it is.
//!
//! They work on both of Tokio's runtimes, take part in its cooperative yielding, and are cancel
//! safe where its own are. Its `std` types are this crate's: `from_std` is also how a socket of a
//! [`Stack`] that was built by hand gets here.
//!
//! ```no_run
//! use tokio::io::copy;
//! use usnet_sockets::tokio::TcpListener; // was tokio::net::TcpListener
//!
//! #[tokio::main]
//! async fn main() -> std::io::Result<()> {
//!     let listener = TcpListener::bind("[::]:7").await?;
//!     loop {
//!         let (mut reader, mut writer) = listener.accept().await?.0.into_split();
//!         tokio::spawn(async move { copy(&mut reader, &mut writer).await });
//!     }
//! }
//! ```

mod driving;
mod listener;
mod reactor;
mod socket;
mod stream;
pub mod tcp;
mod udp;

use std::io;
use std::net::SocketAddr;

pub use listener::TcpListener;
pub use socket::TcpSocket;
pub use stream::TcpStream;
pub use tokio::net::{ToSocketAddrs, UnixDatagram, UnixListener, UnixSocket, UnixStream, unix};
pub use udp::UdpSocket;

use crate::Stack;

/// Resolves a name as [`UsnetToSocketAddrs`](crate::UsnetToSocketAddrs) does, without blocking.
pub async fn lookup_host<T: ToSocketAddrs>(
    host: T,
) -> io::Result<impl Iterator<Item = SocketAddr>> {
    resolve(Stack::global(), host).await
}

async fn resolve<T: ToSocketAddrs>(
    _stack: Stack,
    name: T,
) -> io::Result<impl Iterator<Item = SocketAddr>> {
    #[cfg(all(target_os = "linux", feature = "resolver"))]
    {
        let question = crate::resolver::Question::new(&_stack, &name)?;
        if let Some(question) = question {
            let found = tokio::task::spawn_blocking(|| question.ask()).await??;
            return Ok(None.into_iter().flatten().chain(found));
        }
    }
    Ok(Some(tokio::net::lookup_host(name).await?)
        .into_iter()
        .flatten()
        .chain(Vec::new()))
}

/// The addresses to try in turn. There is at least one.
async fn candidates<T: ToSocketAddrs>(
    stack: Stack,
    name: T,
) -> io::Result<std::vec::IntoIter<SocketAddr>> {
    let found = Vec::from_iter(resolve(stack, name).await?);
    let none = || {
        io::Error::new(
            io::ErrorKind::InvalidInput,
            "could not resolve to any address",
        )
    };
    (!found.is_empty())
        .then(|| found.into_iter())
        .ok_or_else(none)
}

/// Adds the conversions to a type that is made of the blocking one and a `Reactor`.
macro_rules! conversions {
    ($name:ident) => {
        impl $name {
            /// Takes over a blocking socket of this crate, and makes it non-blocking.
            ///
            /// # Panics
            ///
            /// As Tokio's does, outside a runtime that has I/O enabled.
            #[track_caller]
            pub fn from_std(socket: crate::$name) -> std::io::Result<$name> {
                socket.set_nonblocking(true)?;
                let reactor = super::reactor::Reactor::new(socket.shared())?;
                Ok(Self { reactor, socket })
            }

            /// Gives the socket back. It stays non-blocking.
            pub fn into_std(self) -> std::io::Result<crate::$name> {
                Ok(self.socket)
            }

            fn socket(&self) -> &dyn crate::socket::Socket {
                self.socket.socket()
            }
        }

        impl TryFrom<crate::$name> for $name {
            type Error = std::io::Error;

            fn try_from(socket: crate::$name) -> std::io::Result<Self> {
                Self::from_std(socket)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.socket.fmt(f)
            }
        }
    };
}

/// Adds the calls for readiness that streams and UDP sockets have alike.
macro_rules! readiness {
    () => {
        /// Waits until any of `interest` holds, and returns what does.
        pub async fn ready(&self, interest: Interest) -> io::Result<tokio::io::Ready> {
            self.reactor.ready(interest).await
        }

        /// Waits until a `try_` call that receives may succeed.
        pub async fn readable(&self) -> io::Result<()> {
            self.ready(Interest::READABLE).await.map(drop)
        }

        /// Waits until a `try_` call that sends may succeed.
        pub async fn writable(&self) -> io::Result<()> {
            self.ready(Interest::WRITABLE).await.map(drop)
        }

        /// Calls `f` if `interest` holds, and otherwise fails with `WouldBlock`.
        pub fn try_io<R>(
            &self,
            interest: Interest,
            f: impl FnOnce() -> io::Result<R>,
        ) -> io::Result<R> {
            self.reactor.try_if_ready(interest, f)
        }

        /// Calls `f` whenever `interest` holds, until it returns anything but `WouldBlock`.
        pub async fn async_io<R>(
            &self,
            interest: Interest,
            mut f: impl FnMut() -> io::Result<R>,
        ) -> io::Result<R> {
            self.reactor
                .run(interest, || self.reactor.try_if_ready(interest, &mut f))
                .await
        }
    };
}

use {conversions, readiness};
