//! The blocking socket types, with the signatures of `std::net`.

mod listener;
mod stream;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

pub use listener::{Incoming, TcpListener};
pub use stream::TcpStream;

/// Tries each address in turn, and returns the first success or the last error.
fn each_address<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut failure = None;
    for address in addresses.to_socket_addrs()? {
        match attempt(address) {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.unwrap_or_else(|| {
        io::Error::new(
            io::ErrorKind::InvalidInput,
            "could not resolve to any addresses",
        )
    }))
}

/// No packet from a wire can have this address, so it is the kernel's alone.
fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
