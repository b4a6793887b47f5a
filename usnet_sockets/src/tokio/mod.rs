//! Replacements for the TCP and UDP sockets of [`tokio::net`]. Its Unix sockets are re-exported
//! unchanged.
//!
//! They work on the current-thread and the multi-thread runtime, take part in cooperative
//! scheduling, and are cancel safe wherever Tokio's are.
//!
//! `from_std` and `into_std` convert from and to this crate's blocking types, not std's. To use a
//! custom [`Stack`](crate::Stack), create the socket there and pass it to `from_std`.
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

use std::io::Result;
use std::net::SocketAddr;

pub use listener::TcpListener;
pub use socket::TcpSocket;
pub use stream::TcpStream;
pub use tokio::net::{ToSocketAddrs, UnixDatagram, UnixListener, UnixSocket, UnixStream, unix};
pub use udp::UdpSocket;

use crate::global::GLOBAL_STACK;
use crate::resolve::resolve_async;

/// Resolves a host name without blocking. See [`UsnetToSocketAddrs`](crate::UsnetToSocketAddrs) for
/// which resolver is used.
pub async fn lookup_host<T: ToSocketAddrs>(host: T) -> Result<impl Iterator<Item = SocketAddr>> {
    resolve_async(GLOBAL_STACK, host).await
}
