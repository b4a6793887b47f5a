//! The control protocol of the 2019 prototype: text datagrams on a Unix socket.
//!
//! The supervisor owns the `socket`, and passes each datagram to the `server` in the forwarder.

mod messages;
mod server;
mod socket;
mod unread;

pub(crate) use server::OUTCOMES;
pub use server::serve;
pub(crate) use socket::LegacySocket;
