//! `impatient PEER` opens every kind of Tokio and mio socket on one thread. It says when that thread
//! is still running with the awaited calls unfinished, and then when they have finished.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use usnet_sockets::{mio, tokio as ours};

#[tokio::main(flavor = "current_thread")]
pub(super) async fn run(peer: SocketAddr) -> io::Result<()> {
    let any = |port| SocketAddr::from(([0; 4], port));
    let socket = ours::TcpSocket::new_v4()?;
    socket.bind(any(80))?;
    let _not_awaited = (
        socket.listen(1)?,
        mio::TcpListener::bind(any(81))?,
        mio::UdpSocket::bind(any(81))?,
        mio::TcpStream::connect(peer)?,
    );
    let mut awaited = std::pin::pin!(async {
        tokio::try_join!(
            ours::TcpListener::bind(any(82)),
            ours::UdpSocket::bind(any(82)),
            ours::TcpStream::connect(peer),
        )
    });
    let early = tokio::time::timeout(Duration::from_millis(50), &mut awaited).await;
    assert!(early.is_err(), "{early:?}");
    println!("still running");
    let _sockets = awaited.await?;
    println!("all ready");
    std::future::pending().await
}
