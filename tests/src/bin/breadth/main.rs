//! The servers for the benchmark's table of breadth. Usage: `breadth kernel|usnet SERVER ADDRESS`.

#![forbid(unsafe_code)]
#![expect(
    clippy::duplicate_mod,
    reason = "the servers are built on both sets of sockets"
)]

#[path = "."]
mod kernel {
    use std::net as blocking;

    use mio::net as polled;
    use tokio::net as asynchronous;

    pub(crate) mod servers;
}

#[path = "."]
mod usnet {
    use usnet_sockets::{self as blocking, mio as polled, tokio as asynchronous};

    pub(crate) mod servers;
}

fn main() -> std::io::Result<()> {
    let [_, side, server, address] = &Vec::from_iter(std::env::args())[..] else {
        return Err(std::io::Error::other(
            "usage: breadth kernel|usnet SERVER ADDRESS",
        ));
    };
    let address = address.parse().map_err(std::io::Error::other)?;
    match side.as_str() {
        "kernel" => kernel::servers::run(server, address),
        _ => usnet::servers::run(server, address),
    }
}
