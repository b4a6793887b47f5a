//! A server that can be replaced under load: `deploy ADDRESS`. It answers each request with its pid.
//! See `docs/guides/deploy.md`.

use std::error::Error;
use std::io;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use usnet_sockets::tokio::{TcpListener, TcpSocket, TcpStream};

/// Takes the listener that systemd or a parent has passed, or else shares the port.
fn listen(address: &str) -> Result<TcpListener, Box<dyn Error>> {
    if let Some(inherited) = listenfd::ListenFd::from_env().take_tcp_listener(0)? {
        return Ok(TcpListener::try_from(inherited)?);
    }
    let socket = TcpSocket::new_v6()?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(true)?;
    socket.bind(address.parse()?)?;
    Ok(socket.listen(1024)?)
}

async fn answer(stream: TcpStream) -> io::Result<()> {
    let mut lines = BufReader::new(stream).lines();
    while lines.next_line().await?.is_some_and(|it| !it.is_empty()) {}
    let response = format!("HTTP/1.0 200 OK\r\n\r\n{}\n", std::process::id());
    lines.get_mut().write_all(response.as_bytes()).await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = listen(&std::env::args().nth(1).unwrap_or("[::]:8080".into()))?;
    println!("listening on {}", listener.local_addr()?);
    let mut requests = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => drop(requests.spawn(answer(accepted?.0))),
            Some(_) = requests.join_next() => {}
            _ = terminate.recv() => break,
        }
    }
    // What has not been accepted goes to the port's next listener.
    drop(listener);
    requests.join_all().await;
    Ok(())
}
