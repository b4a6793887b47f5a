//! The blocking socket types, with the signatures of `std::net`, and the stacks that make them.

mod listener;
mod stack;
mod stream;
mod udp;
mod unbound;

pub use listener::{Incoming, TcpListener};
pub use stack::{Stack, StackBuilder};
pub use stream::TcpStream;
#[cfg(feature = "mio")]
pub(crate) use stream::impl_read_and_write;
pub use udp::UdpSocket;
pub use unbound::{TcpSocket, UnboundUdpSocket};

/// Lets [`poll`](crate::poll()) wait for a type.
macro_rules! pollable {
    ($($kind:ty),+) => {$(
        impl<'a> From<&'a $kind> for crate::PollSource<'a> {
            fn from(socket: &'a $kind) -> Self {
                Self(socket.socket().waitable())
            }
        }
    )+};
}

pollable!(TcpListener, TcpStream, UdpSocket);
