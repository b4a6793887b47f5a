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

mod listener;
mod macros;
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

use crate::global::GLOBAL_STACK;
use crate::resolve::resolve_async;

/// Resolves a name as [`UsnetToSocketAddrs`](crate::UsnetToSocketAddrs) does, without blocking.
pub async fn lookup_host<T: ToSocketAddrs>(
    host: T,
) -> io::Result<impl Iterator<Item = SocketAddr>> {
    resolve_async(GLOBAL_STACK, host).await
}
