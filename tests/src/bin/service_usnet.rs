//! The test service on `usnet_sockets`, with extra commands that only this build has.
//!
//! - `children ADDRESS` accepts a connection, starts a program, forks, and then echoes on that
//!   connection and the next.
//! - `listen-and-fork ADDRESS` has a child that drops the listener, and then sleeps.
//! - `impatient PEER` is described in [`impatient`].
//! - `write-and-end ADDRESS BYTES HOW` is described in [`termination`].
//! - `keep-alive ADDRESS` connects, sets the options, and reads.
//! - `share ADDRESS` listens with `SO_REUSEPORT`, and prints each connection.
//! - `resolve NAME:PORT` prints the addresses.
//! - `udp-echo ADDRESS` sends each datagram back.
//! - `udp-send ADDRESS` sends one datagram, and exits with the socket open.

#![forbid(unsafe_code)]

use std::io::{self, ErrorKind, Read, Write};
use std::process::Command;
use std::time::Duration;

use nix::sys::wait::WaitStatus;
use usnet_sockets::tokio::TcpSocket as AsyncSocket;
use usnet_sockets::{
    TcpKeepalive, TcpListener, TcpSocket, TcpStream, UdpSocket, UsnetToSocketAddrs,
};
use usnet_sys::lifecycle::in_forked_child;

#[path = "../service/impatient.rs"]
mod impatient;
#[path = "../service/mod.rs"]
mod service;
#[path = "../service/termination.rs"]
mod termination;

fn main() -> io::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["children", address] => children(address),
        ["write-and-end", address, bytes, how] => termination::run(address, bytes, how),
        ["listen-and-fork", address] => listen_and_fork(address),
        ["impatient", peer] => impatient::run(peer.parse().map_err(io::Error::other)?),
        ["keep-alive", address] => keep_alive(address),
        ["share", address] => share(address),
        ["resolve", name] => name
            .usnet_to_socket_addrs()
            .map(|all| all.for_each(|one| println!("{one}"))),
        ["udp-echo", address] => udp_echo(address),
        ["udp-send", address] => {
            let socket = UdpSocket::bind("[::]:0")?;
            socket.send_to(b"told", address)?;
            std::process::exit(0)
        }
        _ => service::run(),
    }
}

fn children(address: &str) -> io::Result<()> {
    let inherited = || {
        Command::new("ls")
            .arg("/proc/self/fd")
            .output()
            .map(|ls| ls.stdout)
    };
    let (before, listener) = (inherited()?, service::listen(address)?);
    let mut sockets = Some((listener.accept()?.0, listener));
    assert_eq!(inherited()?, before);
    let status = in_forked_child(|| {
        let (mut stream, listener) = sockets.take().unwrap();
        let errors = [
            stream.write(b"x").err(),
            listener.accept().err(),
            TcpListener::bind("[::]:0").err(),
        ];
        i32::from(
            errors.map(|error| error.map(|error| error.kind()))
                != [Some(ErrorKind::Unsupported); 3],
        )
    })?;
    assert!(matches!(status, WaitStatus::Exited(_, 0)), "{status:?}");
    let (stream, listener) = sockets.unwrap();
    service::server::serve_connection(stream)?;
    service::server::serve_connection(listener.accept()?.0)
}

fn listen_and_fork(address: &str) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    let child = || {
        // The kernel's port is free only once the child has closed its copy, as with any socket.
        drop(listener);
        println!("child {} lives on", std::process::id());
        std::thread::sleep(usnet_tests::rig::TIMEOUT);
        0
    };
    in_forked_child(child).map(drop)
}

fn keep_alive(address: &str) -> io::Result<()> {
    let mut stream = TcpStream::connect(address)?;
    assert_eq!((stream.nodelay()?, stream.keepalive()?), (false, false));
    let (second, params) = (Duration::from_secs(1), TcpKeepalive::new());
    let refusal = stream.set_tcp_keepalive(&params.clone().with_time(second / 2));
    assert_eq!(
        refusal.map_err(|error| error.kind()),
        Err(ErrorKind::InvalidInput)
    );
    stream.set_nodelay(true)?;
    stream.set_tcp_keepalive(
        &params
            .with_time(second)
            .with_interval(second)
            .with_retries(2),
    )?;
    assert_eq!((stream.nodelay()?, stream.keepalive()?), (true, true));
    eprintln!("connected");
    stream.read(&mut [0]).map(drop)
}

fn share(address: &str) -> io::Result<()> {
    let socket = TcpSocket::new_v6()?;
    socket.set_reuse_port(true)?;
    socket.bind(address.parse().map_err(io::Error::other)?)?;
    let listener = socket.listen(1024)?;
    println!("listening");
    loop {
        let (stream, peer) = listener.accept()?;
        println!("accepted {peer}");
        std::thread::spawn(|| service::server::serve_connection(stream));
    }
}

fn udp_echo(address: &str) -> io::Result<()> {
    let (socket, mut buffer) = (UdpSocket::bind(address)?, [0; 65_536]);
    println!("listening");
    loop {
        let (len, peer) = socket.recv_from(&mut buffer)?;
        socket.send_to(&buffer[..len], peer)?;
    }
}
