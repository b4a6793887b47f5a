//! The sockets of [`std::net`] and of Tokio, on a memory-safe stack in your own process.
//!
//! Swap the import, and packets from the wire reach your service through `usnetd` and smoltcp
//! without the kernel's TCP seeing them. The service keeps the host's addresses, and local programs
//! still reach it.
//!
//! ```no_run
//! use std::io::Write;
//! use usnet_sockets::TcpListener; // was std::net::TcpListener
//!
//! fn main() -> std::io::Result<()> {
//!     for stream in TcpListener::bind("[::]:8080")?.incoming() {
//!         stream?.write_all(b"hello\n")?;
//!     }
//!     Ok(())
//! }
//! ```
//!
//! Nothing needs configuring. The first socket that needs `usnetd` attaches to it at
//! `/run/usnetd/control`, or where `USNETD_SOCKET` says, and starts one background thread. If no
//! daemon is there the call fails: the kernel's stack is never used in its place. It carries only
//! local traffic, and that of interfaces which `usnetd` was not given. `USNET_SOCKETS` chooses other
//! devices, with or without the daemon, and `USNET_SOCKETS=host` the kernel's sockets for everything.
//!
//! | In the place of | Use | Feature |
//! |---|---|---|
//! | `std::net` | [`net`] | |
//! | socket2's `Socket` | [`TcpSocket`], [`UnboundUdpSocket`] | |
//! | `poll(2)` | [`poll()`] | |
//! | `tokio::net` | `tokio` | `tokio`; `axum` and `tonic` let those servers take its types |
//! | hyper-util's `HttpConnector` | `hyper::Connector` | `hyper` |
//! | `mio::net` | `mio` | `mio` |
//!
//! Three features change a default: `resolver` ([`UsnetToSocketAddrs`]), `host`, and `single`, which
//! does without the background thread ([`StackBuilder::background_thread`]).
//!
//! Off Linux all sockets are the kernel's. Off Unix the types are std's and Tokio's own, and only
//! `net`, `tokio` and `hyper` are there.

#![forbid(unsafe_code)]
// What only our own stack uses.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

/// Everything in [`std::net`], with our sockets in the place of its own.
///
/// ```no_run
/// use usnet_sockets::net::{Ipv4Addr, Shutdown, TcpStream}; // was std::net
///
/// TcpStream::connect((Ipv4Addr::new(198, 51, 100, 2), 80))?.shutdown(Shutdown::Write)?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub mod net {
    pub use std::net::*;

    #[cfg(unix)]
    pub use crate::{Incoming, TcpListener, TcpStream, UdpSocket};
}

#[cfg(not(unix))]
pub use std::net::{Incoming, TcpListener, TcpStream, UdpSocket};

#[cfg(all(not(unix), feature = "tokio"))]
pub use ::tokio::net as tokio;

#[cfg(all(unix, feature = "axum"))]
mod axum;
#[cfg(unix)]
mod blocking;
#[cfg(target_os = "linux")]
mod config;
#[cfg(unix)]
mod events;
#[cfg(unix)]
mod fd;
#[cfg(unix)]
mod global;
#[cfg(feature = "hyper")]
pub mod hyper;
#[cfg(unix)]
mod keepalive;
#[cfg(all(unix, feature = "mio"))]
pub mod mio;
#[cfg(unix)]
mod options;
#[cfg(unix)]
mod poll;
#[cfg(all(unix, feature = "tokio"))]
mod reactor;
#[cfg(unix)]
mod resolve;
#[cfg(target_os = "linux")]
mod runtime;
#[cfg(unix)]
mod socket;
#[cfg(target_os = "linux")]
mod stack;
#[cfg(all(unix, feature = "tokio"))]
pub mod tokio;
#[cfg(all(unix, feature = "tonic"))]
mod tonic;

#[cfg(fuzzing)]
#[doc(hidden)]
pub use stack::rig::hostile;
/// The queues and frames of a device of your own, for [`StackBuilder::queues`].
#[cfg(target_os = "linux")]
pub use usnet_devices as devices;
#[cfg(unix)]
pub use {
    blocking::{
        Incoming, Stack, StackBuilder, TcpListener, TcpSocket, TcpStream, UdpSocket,
        UnboundUdpSocket,
    },
    events::Events,
    keepalive::TcpKeepalive,
    poll::{PollEntry, PollSource, poll},
    resolve::UsnetToSocketAddrs,
};
