//! TCP exchanges with the test service.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};

use nix::sys::socket::{setsockopt, sockopt};
use usnet_tests::pattern::{check_echo, pattern};
use usnet_tests::rig::{Host, SERVER, Testbed};

pub(crate) fn at(address: IpAddr, port: u16) -> SocketAddr {
    SocketAddr::new(address, port)
}

/// Opens a connection in the test service's echo mode.
pub(crate) fn open_echo(from: &Host, to: SocketAddr) -> TcpStream {
    let mut stream = from.connect(to).unwrap();
    stream.write_all(b"E").unwrap();
    stream
}

pub(crate) fn finish_echo(stream: &TcpStream, len: usize) {
    check_echo(stream, len, |stream| {
        stream.shutdown(Shutdown::Write).unwrap()
    });
}

pub(crate) fn echo(from: &Host, to: SocketAddr, len: usize) {
    finish_echo(&open_echo(from, to), len);
}

/// One short exchange that leaves the connection open.
pub(crate) fn ping(mut stream: &TcpStream) {
    let (sent, mut received) = (pattern(100), [0; 100]);
    stream.write_all(&sent).unwrap();
    stream.read_exact(&mut received).unwrap();
    assert_eq!(sent, received);
}

/// Asserts that the peer is gone. A late ACK of ours may have triggered the RST before this writes.
pub(crate) fn assert_reset(mut stream: &TcpStream) {
    let outcome = stream
        .write_all(b"still there?")
        .and_then(|()| stream.read(&mut [0]));
    assert_eq!(
        outcome.unwrap_err().kind(),
        std::io::ErrorKind::ConnectionReset
    );
}

/// Whether the switch lets a connection to this port of the server through.
pub(crate) fn is_open(bed: &Testbed, port: u16) -> bool {
    match bed.client.connect(at(SERVER[0], port)) {
        Ok(_) => true,
        Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => false,
        Err(error) => panic!("port {port}: {error}"),
    }
}

/// More than fits in the receive buffer of `small_buffer_listener`, and less than fits in the
/// library's send buffer.
pub(crate) const WRITE_LEN: usize = 100_000;

pub(crate) fn small_buffer_listener(host: &Host) -> TcpListener {
    let listener = host.inside(|| TcpListener::bind("[::]:80")).unwrap();
    setsockopt(&listener, sockopt::RcvBuf, &4096).unwrap();
    listener
}
