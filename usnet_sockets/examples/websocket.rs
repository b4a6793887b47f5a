//! An axum server. `/` shows the client's address, and `/echo` is a WebSocket echo service.
//!
//! Usage: `websocket [ADDRESS:PORT]`, by default port 8080 of every address.

use std::net::SocketAddr;
use std::{env, io};

use axum::Router;
use axum::extract::ConnectInfo;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::routing::{any, get};
use usnet_sockets::tokio::TcpListener;

#[tokio::main]
async fn main() -> io::Result<()> {
    let app = Router::new().route("/", get(greet)).route(
        "/echo",
        any(async |upgrade: WebSocketUpgrade| upgrade.on_upgrade(echo)),
    );
    let listener = TcpListener::bind(env::args().nth(1).unwrap_or("[::]:8080".into())).await?;
    println!("listening on {}", listener.local_addr()?);
    axum::serve(
        listener.with_connect_info(),
        app.into_make_service_with_connect_info::<SocketAddr>(),
    )
    .await
}

async fn greet(ConnectInfo(peer): ConnectInfo<SocketAddr>) -> String {
    format!("Hello, {}, from axum.\n", peer.ip().to_canonical())
}

async fn echo(mut socket: WebSocket) {
    while let Some(Ok(message)) = socket.recv().await {
        if matches!(message, Message::Text(_) | Message::Binary(_))
            && socket.send(message).await.is_err()
        {
            return;
        }
    }
}
