//! The test service on `usnet_sockets`.

#![forbid(unsafe_code)]

use usnet_sockets::{TcpListener, TcpStream};

#[path = "../service/mod.rs"]
mod service;

fn main() -> std::io::Result<()> {
    service::run()
}
