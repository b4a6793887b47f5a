//! TCP, UDP and neighbour discovery on smoltcp, without I/O. Frames and the time go in; frames and
//! events come out. The crate has no lock, thread, clock or system call, which `clippy.toml`
//! enforces.
//!
//! The state is split into parts, so that a threaded user can lock each of them separately:
//!
//! | Part | Holds |
//! |---|---|
//! | [`ip::IpLayer`] | Interfaces, with their transmit queues, addresses, routes and neighbours |
//! | [`tcp::Demux`] | Listeners, half-open and TIME-WAIT connections, and all TCP timers |
//! | [`tcp::Connection`] | One TCP connection |
//! | [`udp::Ports`] | The bound UDP sockets |
//! | [`SocketQueue`] | What a listener has to accept, or a UDP socket to receive |
//!
//! [`tcp::Relay`] is a complete user of the connections, which joins them in pairs.
//!
//! Any other user moves values between the parts, and decides nothing:
//!
//! 1. [`ingress::parse`] says which part a received frame is for.
//! 2. After any change to a connection, call [`tcp::Connection::transmit`], and pass the event that
//!    it returns to [`tcp::Table::handle_event`].
//! 3. Call [`ip::IpLayer::flush`] after a batch of work. It and [`tcp::Table::deadline`] say when
//!    the timers must run next.
//!
//! Where one part needs another for a moment, it takes a closure that borrows it, such as
//! `|| mutex.lock()` or `|| cell.borrow_mut()`. `usnet_testkit::stack::Host` is a complete
//! single-threaded user, and `runtime/stack` in `usnet_sockets` is a threaded one.

#![forbid(unsafe_code)]

mod counters;
mod events;
pub mod ingress;
pub mod ip;
pub mod memory;
pub mod options;
mod path;
mod segment;
mod socket_queue;
pub mod tcp;
pub mod udp;

pub use counters::{Counter, Counters};
pub use events::Events;
pub use path::{AddressType, Path};
pub use smoltcp::time::{Duration, Instant};
pub use socket_queue::{BoundSocket, QueueHandle, SocketQueue};
