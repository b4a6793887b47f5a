//! The control protocol of the 2019 prototype: text datagrams on a Unix socket.

mod socket;
mod unread;

pub(crate) use socket::LegacySocket;
