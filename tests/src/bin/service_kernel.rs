//! The test service on the kernel's sockets.

#![forbid(unsafe_code)]

use std::net::{TcpListener, TcpStream, UdpSocket};

use tokio::net::TcpSocket as AsyncSocket;

#[path = "../service/mod.rs"]
mod service;

fn main() -> std::io::Result<()> {
    service::run()
}
