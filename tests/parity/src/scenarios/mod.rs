//! The scenarios. This module is compiled twice, and gets its socket types from its parent.
//!
//! In each scenario `ours` is the socket under test, and `theirs` is the peer's kernel socket.

mod closing;
mod datagrams;
mod listening;
mod local;
mod mio_sockets;
mod multicast;
mod socket_options;
mod streams;
mod tokio_sockets;

use std::io::{self, Read, Write};
use std::time::Duration;

use usnet_tests::pattern::pattern;

use super::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket,
};
use super::{TcpSocket, UnboundUdpSocket, options, poll_state};
use crate::fixture::{Fixture, SHORT_TIMEOUT, reset, spawn_blocked};

/// The peer's end of a connection.
type PeerStream = std::net::TcpStream;

/// Prints each scenario's name and runs it. With `connected:`, each runs twice: on an accepted
/// connection and on an outgoing one.
macro_rules! run_scenarios {
    ($fixture:expr, connected: $($scenario:path),+ $(,)?) => {$(
        for (role, pair) in [("accepted", accepted_pair as fn(&Fixture) -> _), ("connected", connected_pair)] {
            println!("{} ({role})", stringify!($scenario));
            let (ours, theirs) = pair($fixture);
            $scenario($fixture, ours, theirs);
        }
    )+};
    ($fixture:expr, $($scenario:path),+ $(,)?) => {$(
        println!("{}", stringify!($scenario));
        $scenario($fixture);
    )+};
}

use run_scenarios;

pub(crate) fn run(group: &str, ipv6: bool, namespace: &str) {
    let fixture = &Fixture::new(ipv6, namespace, super::idle);
    match group {
        "tcp" => [
            streams::all,
            closing::all,
            listening::all,
            socket_options::all,
        ]
        .iter()
        .for_each(|all| all(fixture)),
        "udp" => [datagrams::all, multicast::all]
            .iter()
            .for_each(|all| all(fixture)),
        "tokio" => tokio_sockets::all(fixture),
        "mio" => mio_sockets::all(fixture),
        "local" => local::all(fixture),
        _ => panic!("no group {group}"),
    }
}

fn accepted_pair(s: &Fixture) -> (TcpStream, PeerStream) {
    let listener = Box::leak(Box::new(TcpListener::bind(s.local_addr(0)).unwrap()));
    let theirs = s.peer_connect(listener.local_addr().unwrap());
    (listener.accept().unwrap().0, theirs)
}

fn connected_pair(s: &Fixture) -> (TcpStream, PeerStream) {
    let (listener, address) = s.peer_listener();
    (
        TcpStream::connect(address).unwrap(),
        s.peer_accept(&listener),
    )
}

fn tcp_socket(s: &Fixture) -> TcpSocket {
    if s.ipv6 {
        TcpSocket::new_v6()
    } else {
        TcpSocket::new_v4()
    }
    .unwrap()
}

fn udp_socket(s: &Fixture) -> UnboundUdpSocket {
    if s.ipv6 {
        UnboundUdpSocket::new_v6()
    } else {
        UnboundUdpSocket::new_v4()
    }
    .unwrap()
}

/// Reads once, and returns the data as text.
fn read(mut stream: impl Read) -> io::Result<String> {
    let mut buffer = [0; 100];
    let len = stream.read(&mut buffer)?;
    Ok(String::from_utf8_lossy(&buffer[..len]).into())
}

/// Receives a datagram, and returns it as text with the sender's IP address.
fn receive(socket: &UdpSocket) -> io::Result<(String, IpAddr)> {
    let mut buffer = [0; 100];
    let (len, from) = socket.recv_from(&mut buffer)?;
    Ok((String::from_utf8_lossy(&buffer[..len]).into(), from.ip()))
}

/// Writes the test pattern until a write fails. Returns the bytes written and the error.
fn fill(mut stream: impl Write) -> (usize, io::Result<()>) {
    let (bytes, mut written) = (pattern(32 << 20), 0);
    loop {
        match stream.write(&bytes[written..]) {
            Ok(len) => written += len,
            Err(error) => return (written, Err(error)),
        }
        assert!(written < bytes.len());
    }
}

/// Asserts that the peer receives `len` bytes of the test pattern, and then end of file.
fn peer_receives(s: &Fixture, mut theirs: &PeerStream, len: usize) -> io::Result<()> {
    let mut all = Vec::new();
    s.on_peer(|| theirs.read_to_end(&mut all))?;
    assert!(all == pattern(len), "{} of {len} bytes", all.len());
    Ok(())
}

fn is_closed(stream: &TcpStream) -> bool {
    stream.peer_addr().is_err()
}
