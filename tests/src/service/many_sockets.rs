//! The test service's commands for many sockets at once. Times are in microseconds.
//!
//! - `hold ADDRESS` listens with `SO_REUSEPORT`, and echoes. On `SIGUSR1` it drops the listener.
//! - `dial ADDRESS COUNT` opens connections to such a server. On each `SIGUSR1` it exchanges a byte
//!   on all of them.
//! - `ask ADDRESS COUNT` asks a UDP echo server, with a new socket for each question.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use super::super::UdpSocket;
use super::sockets::async_socket;

/// How many connections have a byte on its way at once.
const BATCH: usize = 200;

pub(super) async fn hold(address: SocketAddr) -> io::Result<()> {
    let (socket, mut told) = (async_socket(address)?, signal(SignalKind::user_defined1())?);
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    let listener = socket.listen(4096)?;
    println!("listening");
    loop {
        let (mut stream, _) = tokio::select! {
            accepted = listener.accept() => accepted?,
            _ = told.recv() => break,
        };
        tokio::spawn(async move {
            while let Ok(byte) = stream.read_u8().await
                && stream.write_u8(byte).await.is_ok()
            {}
        });
    }
    let start = Instant::now();
    drop(listener);
    println!("dropped {}", start.elapsed().as_micros());
    std::future::pending().await
}

pub(super) async fn dial(address: SocketAddr, count: usize) -> io::Result<()> {
    let mut told = signal(SignalKind::user_defined1())?;
    let (mut streams, mut times) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let start = Instant::now();
        let mut stream = async_socket(address)?.connect(address).await?;
        times.push(start.elapsed().as_micros());
        stream.write_u8(0).await?;
        stream.read_u8().await?;
        streams.push(stream);
    }
    let first = times[0];
    times.sort();
    let (median, p99) = (times[count / 2], times[count * 99 / 100]);
    println!("first {first} median {median} p99 {p99} connected");
    for round in 1..=u8::MAX {
        told.recv().await;
        for batch in streams.chunks_mut(BATCH) {
            for stream in &mut *batch {
                stream.write_u8(round).await?;
            }
            for stream in batch {
                assert_eq!(stream.read_u8().await?, round);
            }
        }
        println!("round {round} answered");
    }
    Ok(())
}

pub(super) fn ask(address: SocketAddr, count: usize) -> io::Result<()> {
    let start = Instant::now();
    for question in (0..count).map(usize::to_be_bytes) {
        let socket = UdpSocket::bind(if address.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        })?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        socket.connect(address)?;
        socket.send(&question)?;
        let mut answer = [0; 16];
        let len = socket.recv(&mut answer)?;
        assert_eq!(answer[..len], question);
    }
    println!("took {}", start.elapsed().as_micros());
    Ok(())
}
