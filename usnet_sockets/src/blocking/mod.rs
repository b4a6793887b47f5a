//! The blocking socket types, with the signatures of `std::net`.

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

/// Lets [`poll`](crate::poll()) wait for these types.
macro_rules! pollable {
    ($($type:ty),+) => {$(
        impl<'a> From<&'a $type> for crate::PollSource<'a> {
            fn from(socket: &'a $type) -> Self {
                Self(socket.socket().waitable())
            }
        }
    )+};
}

/// Implements `Debug` for the types that show no peer.
macro_rules! debug {
    ($($type:ty),+) => {$(
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.socket().describe(f, stringify!($type), None)
            }
        }
    )+};
}

pollable!(TcpListener, TcpStream, UdpSocket);
debug!(TcpListener, TcpSocket, UdpSocket, UnboundUdpSocket);
