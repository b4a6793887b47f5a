//! Lets `axum::serve` use our Tokio listener.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use axum::serve::{Listener, ListenerExt, TapIo};

use crate::tokio::{TcpListener, TcpStream};

/// axum's `accept` cannot fail, so an error is logged, and the call is retried after this delay.
const ACCEPT_ERROR_DELAY: Duration = Duration::from_secs(1);

impl Listener for TcpListener {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        loop {
            match Self::accept(self).await {
                Ok(accepted) => return accepted,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::error!("cannot accept on {self:?}: {error}");
                    tokio::time::sleep(ACCEPT_ERROR_DELAY).await;
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Self::local_addr(self)
    }
}

impl TcpListener {
    /// Wraps the listener so that axum handlers can extract `ConnectInfo<SocketAddr>`. Rust's
    /// orphan rule prevents this crate from implementing that for the listener itself.
    ///
    /// ```no_run
    /// # async fn example() -> std::io::Result<()> {
    /// use axum::{Router, extract::ConnectInfo, routing::get};
    /// use std::net::SocketAddr;
    ///
    /// let greet = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| format!("Hello, {peer}");
    /// let app = Router::new().route("/", get(greet));
    /// let listener = usnet_sockets::tokio::TcpListener::bind("[::]:8080").await?;
    /// axum::serve(
    ///     listener.with_connect_info(),
    ///     app.into_make_service_with_connect_info::<SocketAddr>(),
    /// )
    /// .await
    /// # }
    /// ```
    pub fn with_connect_info(self) -> TapIo<Self, fn(&mut TcpStream)> {
        self.tap_io(|_| ())
    }
}
