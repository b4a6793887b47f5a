//! Drop-in replacements for the sockets of [`std::net`], Tokio and mio, on a memory-safe TCP/IP
//! stack that runs inside your process.
//!
//! Change the import, and packets from the network reach your service through the `usnetd` daemon
//! and smoltcp, without passing through the kernel's TCP. The service keeps the host's IP
//! addresses, and local programs can still connect to it.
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
//! # Which stack is used
//!
//! No configuration is needed. The first socket that is not for a loopback address attaches to
//! `usnetd` and starts one background thread. If the daemon is not running, the call fails: the
//! library never silently falls back to the kernel's stack. Kernel sockets are used only for peers
//! on this host, and for interfaces that `usnetd` does not manage.
//!
//! - `USNETD_SOCKET` sets the path of the daemon's control socket. The default is
//!   `/run/usnetd/control`.
//! - `USNET_SOCKETS` selects other devices, with or without the daemon. `USNET_SOCKETS=host` uses
//!   kernel sockets for everything.
//! - [`Stack::builder`] creates additional stacks.
//!
//! # What replaces what
//!
//! | Instead of | Use | Feature |
//! |---|---|---|
//! | `std::net` | [`net`] | |
//! | socket2's `Socket` | [`TcpSocket`], [`UnboundUdpSocket`] | |
//! | `poll(2)` | [`poll()`] | |
//! | `tokio::net` | `tokio` | `tokio`; `axum` and `tonic` add support for those servers |
//! | hyper-util's `HttpConnector` | `hyper::Connector` | `hyper` |
//! | `mio::net` | `mio` | `mio` |
//! | quinn's `Endpoint::server` and `Endpoint::client` | `quinn` | `quinn` |
//!
//! Three more features change a default:
//!
//! - `resolver` sends DNS queries over this stack; see [`UsnetToSocketAddrs`].
//! - `host` uses kernel sockets unless `USNET_SOCKETS` says otherwise.
//! - `single` runs without the background thread; see [`StackBuilder::background_thread`].
//!
//! # Other platforms
//!
//! On other Unix systems, all sockets are kernel sockets. On Windows the types are re-exports of
//! std's and Tokio's, and the only modules are `net`, `tokio` and `hyper`.

#![forbid(unsafe_code)]
// Parts of the socket traits are used only by the userspace stack.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

/// Everything in [`std::net`], with this crate's socket types instead of std's.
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
mod poll;
#[cfg(all(unix, feature = "quinn"))]
pub mod quinn;
#[cfg(all(unix, feature = "tokio"))]
mod reactor;
#[cfg(unix)]
mod resolve;
#[cfg(target_os = "linux")]
mod runtime;
#[cfg(unix)]
mod socket;
#[cfg(all(unix, feature = "tokio"))]
pub mod tokio;
#[cfg(all(unix, feature = "tonic"))]
mod tonic;
#[cfg(unix)]
mod wake_group;

/// Queues and frames, for implementing a custom device. See [`StackBuilder::queues`].
#[cfg(target_os = "linux")]
pub use usnet_devices as devices;
#[cfg(unix)]
pub use {
    blocking::{
        Incoming, Stack, StackBuilder, TcpListener, TcpSocket, TcpStream, UdpSocket,
        UnboundUdpSocket,
    },
    keepalive::TcpKeepalive,
    poll::{PollEntry, PollSource, poll},
    resolve::UsnetToSocketAddrs,
    usnet_stack::Events,
    usnet_stack::tcp::{TcpInfo, TcpState},
};
