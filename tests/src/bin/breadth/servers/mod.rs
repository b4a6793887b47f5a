//! One small server for each kind of work. The parent module imports the socket types.
//!
//! A server's name is its interface and its work, such as `mio-udp`. `dial` waits for a first peer, and
//! then makes requests to that peer's server on the same port.

mod on_mio;
mod on_threads;
mod on_tokio;

use std::io;
use std::net::SocketAddr;

const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\nHello, world\n";
const REQUEST: &[u8] = b"GET / HTTP/1.0\r\n\r\n";
/// How many outgoing requests run at once.
const DIALLERS: usize = 16;

/// A response of 200 KB.
fn page() -> &'static [u8] {
    let body = "x".repeat(200_000);
    let response = format!(
        "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    response.leak().as_bytes()
}

fn listening<T>(socket: io::Result<T>) -> io::Result<T> {
    socket.inspect(|_| println!("listening"))
}

fn unknown(server: &str) -> io::Error {
    io::Error::other(format!("no such server: {server}"))
}

pub(crate) fn run(server: &str, address: SocketAddr) -> io::Result<()> {
    match server.split_once('-') {
        Some(("blocking", work)) => on_threads::run(work, address),
        Some(("mio", work)) => on_mio::run(work, address),
        Some(("tokio", work)) => on_tokio::run(work, address),
        _ => Err(unknown(server)),
    }
}
