//! The TCP sockets of [`std::net`], on a memory-safe stack in your own process.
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
//! devices, with or without the daemon.

#![forbid(unsafe_code)]

mod blocking;
mod config;
mod driver;
mod keepalive;
mod stack;

pub use blocking::{Incoming, TcpListener, TcpStream};
pub use keepalive::TcpKeepalive;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use stack::rig::hostile;
