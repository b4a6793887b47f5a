//! The scenarios. They are compiled twice, and name their sockets only through the parent module.

mod asynchronous;
mod datagrams;
mod endings;
mod evented;
mod groups;
mod listening;
mod local;
mod settings;
mod streams;

use std::io::{self, Read, Write};
use std::time::Duration;

use usnet_tests::pattern::pattern;

use super::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket,
};
use super::{TcpSocket, UnboundUdpSocket, options, state};
use crate::scene::{BRIEF, Scene, blocked, reset};

/// The far end of a connection.
type Far = std::net::TcpStream;

macro_rules! play {
    ($scene:expr, connected: $($scenario:path),+ $(,)?) => {$(
        for (role, pair) in [("accepted", accepted as fn(&Scene) -> _), ("dialled", dialled)] {
            println!("{} ({role})", stringify!($scenario));
            let (ours, theirs) = pair($scene);
            $scenario($scene, ours, theirs);
        }
    )+};
    ($scene:expr, $($scenario:path),+ $(,)?) => {$(
        println!("{}", stringify!($scenario));
        $scenario($scene);
    )+};
}

use play;

pub(crate) fn run(group: &str, ipv6: bool, namespace: &str) {
    let scene = &Scene::new(ipv6, namespace, super::idle);
    match group {
        "tcp" => [streams::all, endings::all, listening::all, settings::all]
            .iter()
            .for_each(|all| all(scene)),
        "udp" => [datagrams::all, groups::all]
            .iter()
            .for_each(|all| all(scene)),
        "tokio" => asynchronous::all(scene),
        "mio" => evented::all(scene),
        "local" => local::all(scene),
        _ => panic!("no group {group}"),
    }
}

fn accepted(s: &Scene) -> (TcpStream, Far) {
    let listener = Box::leak(Box::new(TcpListener::bind(s.here(0)).unwrap()));
    let theirs = s.far_connect(listener.local_addr().unwrap());
    (listener.accept().unwrap().0, theirs)
}

fn dialled(s: &Scene) -> (TcpStream, Far) {
    let (listener, address) = s.far_listener();
    (
        TcpStream::connect(address).unwrap(),
        s.far_accept(&listener),
    )
}

fn tcp_socket(s: &Scene) -> TcpSocket {
    if s.ipv6 {
        TcpSocket::new_v6()
    } else {
        TcpSocket::new_v4()
    }
    .unwrap()
}

fn udp_socket(s: &Scene) -> UnboundUdpSocket {
    if s.ipv6 {
        UnboundUdpSocket::new_v6()
    } else {
        UnboundUdpSocket::new_v4()
    }
    .unwrap()
}

/// One read, as text.
fn read(mut stream: impl Read) -> io::Result<String> {
    let mut buffer = [0; 100];
    let len = stream.read(&mut buffer)?;
    Ok(String::from_utf8_lossy(&buffer[..len]).into())
}

/// One datagram, as text, and the address that it is from.
fn receive(socket: &UdpSocket) -> io::Result<(String, IpAddr)> {
    let mut buffer = [0; 100];
    let (len, from) = socket.recv_from(&mut buffer)?;
    Ok((String::from_utf8_lossy(&buffer[..len]).into(), from.ip()))
}

/// Writes the pattern until a write fails. Returns how much was taken, and the error.
fn fill(mut stream: impl Write) -> (usize, io::Result<()>) {
    let (bytes, mut taken) = (pattern(32 << 20), 0);
    loop {
        match stream.write(&bytes[taken..]) {
            Ok(len) => taken += len,
            Err(error) => return (taken, Err(error)),
        }
        assert!(taken < bytes.len());
    }
}

/// The far end must get `len` bytes of the pattern, and then the end of the stream.
fn delivers(s: &Scene, mut theirs: &Far, len: usize) -> io::Result<()> {
    let mut all = Vec::new();
    s.far(|| theirs.read_to_end(&mut all))?;
    assert!(all == pattern(len), "{} of {len} bytes", all.len());
    Ok(())
}

fn has_ended(stream: &TcpStream) -> bool {
    stream.peer_addr().is_err()
}
