//! The test service's commands that show whether a network works.
//!
//! - `answer ADDRESS` is `serve`, and also echoes datagrams on that port.
//! - `call TO FROM` checks such a server with a stream and a datagram, and prints its own address.
//!   With a further `connected`, it connects the UDP socket.
//! - `idle ADDRESS` connects with `SO_KEEPALIVE`, reads, and prints how that ends.

use std::net::SocketAddr;
use std::{io, thread};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use usnet_tests::pattern::{DATAGRAM_LEN, pattern};
use usnet_tests::rig::TIMEOUT;

use super::super::UdpSocket;
use super::sockets::async_socket;

const STREAM_LEN: usize = 50_000;

pub(super) fn echo_datagrams(address: &str) -> io::Result<()> {
    let (socket, mut buffer) = (UdpSocket::bind(address)?, vec![0; 1 << 16]);
    thread::spawn(move || {
        while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            // There may be no route back.
            let _ = socket.send_to(&buffer[..len], peer);
        }
    });
    Ok(())
}

pub(super) async fn call(to: SocketAddr, from: SocketAddr, connects_udp: bool) -> io::Result<()> {
    let socket = async_socket(to)?;
    if !from.ip().is_unspecified() {
        socket.bind(from)?;
    }
    let (mut stream, sent) = (socket.connect(to).await?, pattern(STREAM_LEN));
    let (local, mut received) = (stream.local_addr()?, vec![0; STREAM_LEN]);
    stream.write_all(b"E").await?;
    let (mut reader, mut writer) = stream.split();
    tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received))?;
    assert!(received == sent, "the echo differs");

    let (socket, sent) = (UdpSocket::bind(from)?, pattern(DATAGRAM_LEN));
    socket.set_read_timeout(Some(TIMEOUT))?;
    if connects_udp {
        socket.connect(to)?;
    }
    socket.send_to(&sent, to)?;
    let len = socket.recv(&mut received)?;
    assert!(received[..len] == sent, "the datagram differs");
    println!("{}", local.ip());
    Ok(())
}

pub(super) async fn idle(address: SocketAddr) -> io::Result<()> {
    let socket = async_socket(address)?;
    socket.set_keepalive(true)?;
    let mut stream = socket.connect(address).await?;
    println!("connected");
    println!("{:?}", stream.read_u8().await.map_err(|error| error.kind()));
    Ok(())
}
