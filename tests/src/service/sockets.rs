//! Opens the service's Tokio sockets.

use std::io;
use std::net::SocketAddr;

use super::super::AsyncSocket;

pub(super) fn async_socket(address: SocketAddr) -> io::Result<AsyncSocket> {
    match address {
        SocketAddr::V4(_) => AsyncSocket::new_v4(),
        SocketAddr::V6(_) => AsyncSocket::new_v6(),
    }
}
