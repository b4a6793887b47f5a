//! A connector that lets hyper and tonic clients use this crate's sockets.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll};

use http::Uri;
use hyper_util::rt::TokioIo;

use crate::tokio::TcpStream;

/// A replacement for hyper-util's `HttpConnector`.
///
/// It tries the host's addresses in order, and sets `TCP_NODELAY`. Responses have no `HttpInfo`
/// extension, because only hyper-util can create that type.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use hyper_util::{client::legacy::Client, rt::TokioExecutor};
///
/// let client = Client::builder(TokioExecutor::new()).build::<_, String>(usnet_sockets::hyper::Connector::new());
/// println!("{}", client.get("http://example.org/".parse()?).await?.status());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Connector {
    allows_any_scheme: bool,
}

impl Connector {
    /// Creates a connector that accepts only `http://` URIs, so that an `https://` request is never
    /// sent unencrypted.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether only `http://` URIs are accepted. Pass `false` under a TLS connector.
    pub fn enforce_http(&mut self, is_enforced: bool) {
        self.allows_any_scheme = !is_enforced;
    }

    fn destination(&self, uri: &Uri) -> io::Result<(String, u16)> {
        let message = |why| format!("cannot connect to {uri}: {why}");
        let refuse = |why| io::Error::new(ErrorKind::InvalidInput, message(why));
        let port = match uri.scheme_str() {
            Some("http") => 80,
            _ if !self.allows_any_scheme => return Err(refuse("the scheme is not http")),
            Some("https") => 443,
            _ => uri.port_u16().ok_or_else(|| refuse("it has no port"))?,
        };
        let host = uri.host().ok_or_else(|| refuse("it has no host"))?;
        let host = host.trim_matches(['[', ']']);
        Ok((host.into(), uri.port_u16().unwrap_or(port)))
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let destination = self.destination(&uri);
        Box::pin(async move {
            let stream = TcpStream::connect(destination?).await?;
            stream.set_nodelay(true).map(|()| TokioIo::new(stream))
        })
    }
}

#[cfg(unix)]
impl hyper_util::client::legacy::connect::Connection for TcpStream {
    fn connected(&self) -> hyper_util::client::legacy::connect::Connected {
        hyper_util::client::legacy::connect::Connected::new()
    }
}
