//! A connector that lets hyper and tonic clients use this crate's sockets.

mod happy_eyeballs;
mod socket_options;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper_util::rt::TokioIo;

use self::happy_eyeballs::Schedule;
use self::socket_options::SocketOptions;
use crate::tokio::{TcpStream, lookup_host};

/// A replacement for hyper-util's `HttpConnector`, with the same setters. It differs in that:
///
/// - `TCP_NODELAY` is on by default.
/// - There is no `set_mark`, `set_tcp_user_timeout` or `new_with_resolver`.
/// - Its error is an [`io::Error`].
/// - Responses have no `HttpInfo` extension, because only hyper-util can create that type.
///
/// The runtime must have its timer enabled, as `#[tokio::main]` does.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use hyper_util::{client::legacy::Client, rt::TokioExecutor};
///
/// let mut connector = usnet_sockets::hyper::Connector::new();
/// connector.set_connect_timeout(Some(std::time::Duration::from_secs(5)));
/// let client = Client::builder(TokioExecutor::new()).build::<_, String>(connector);
/// println!("{}", client.get("http://example.org/".parse()?).await?.status());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Connector {
    allows_any_scheme: bool,
    schedule: Schedule,
    options: SocketOptions,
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

    /// Makes connecting fail with `TimedOut` after this long, not counting the name lookup. By
    /// default only TCP's own limit applies.
    ///
    /// Addresses that are tried one after the other get equal shares of the time. With an
    /// [attempt delay](Self::set_connection_attempt_delay), it is one deadline for all.
    pub fn set_connect_timeout(&mut self, dur: Option<Duration>) {
        self.schedule.connect_timeout = dur;
    }

    /// Sets how long the IP version of the host's first address is tried alone, before the other
    /// version joins in (RFC 6555). The default is 300 ms. With `None`, all addresses are tried one
    /// after the other.
    pub fn set_happy_eyeballs_timeout(&mut self, dur: Option<Duration>) {
        self.schedule.fallback_delay = dur;
    }

    /// Starts an attempt to the next address each time this has passed or an attempt has failed,
    /// alternating between the IP versions (RFC 8305). Unlike the default, this also gets past a
    /// dead address to another of the same version.
    ///
    /// It overrides the [happy eyeballs timeout](Self::set_happy_eyeballs_timeout). The RFC
    /// recommends 250 ms, and less than 10 ms counts as 10 ms.
    pub fn set_connection_attempt_delay(&mut self, dur: Option<Duration>) {
        self.schedule.attempt_delay = dur;
    }

    /// With an [attempt delay](Self::set_connection_attempt_delay), sets how many addresses of the
    /// first IP version precede the other version. The default is 1, and more than 8 counts as 8.
    pub fn set_first_address_family_count(&mut self, count: u8) {
        self.schedule.first_family_count = count;
    }

    /// Turns keep-alive on, with this idle time before the first probe. It is off by default.
    pub fn set_keepalive(&mut self, time: Option<Duration>) {
        self.options.keepalive_time = time;
    }

    /// Turns keep-alive on, with this time between probes.
    pub fn set_keepalive_interval(&mut self, interval: Option<Duration>) {
        self.options.keepalive_interval = interval;
    }

    /// Turns keep-alive on, and ends a connection after this many unanswered probes.
    pub fn set_keepalive_retries(&mut self, retries: Option<u32>) {
        self.options.keepalive_retries = retries;
    }

    /// Sets `TCP_NODELAY`. It is on by default, whereas hyper-util's is off.
    pub fn set_nodelay(&mut self, nodelay: bool) {
        self.options.uses_nagle = !nodelay;
    }

    /// Sets `SO_LINGER`. With zero, closing a connection resets it.
    pub fn set_linger(&mut self, linger: Option<Duration>) {
        self.options.linger = linger;
    }

    /// Sets `SO_SNDBUF`.
    pub fn set_send_buffer_size(&mut self, size: Option<usize>) {
        self.options.before_connect.send_buffer_size = size;
    }

    /// Sets `SO_RCVBUF`.
    pub fn set_recv_buffer_size(&mut self, size: Option<usize>) {
        self.options.before_connect.recv_buffer_size = size;
    }

    /// Connects from this address, and so only to peers of its IP version. With `None`, the default,
    /// the route decides the address.
    pub fn set_local_address(&mut self, addr: Option<IpAddr>) {
        let options = &mut self.options.before_connect;
        (options.local_v4, options.local_v6) = match addr {
            Some(IpAddr::V4(address)) => (Some(address), None),
            Some(IpAddr::V6(address)) => (None, Some(address)),
            None => (None, None),
        };
    }

    /// Connects from whichever of these addresses has the peer's IP version.
    pub fn set_local_addresses(&mut self, addr_ipv4: Ipv4Addr, addr_ipv6: Ipv6Addr) {
        self.options.before_connect.local_v4 = Some(addr_ipv4);
        self.options.before_connect.local_v6 = Some(addr_ipv6);
    }

    /// Sets `SO_REUSEADDR`.
    pub fn set_reuse_address(&mut self, reuse_address: bool) -> &mut Self {
        self.options.before_connect.reuse_address = reuse_address;
        self
    }

    /// Connects only through the interface of this name (`SO_BINDTODEVICE`).
    #[cfg(target_os = "linux")]
    pub fn set_interface<S: Into<String>>(&mut self, interface: S) -> &mut Self {
        self.options.before_connect.interface = Some(interface.into());
        self
    }

    async fn connect(self, uri: Uri) -> io::Result<TokioIo<TcpStream>> {
        let found = lookup_host(self.destination(&uri)?).await?;
        let peers = Vec::from_iter(found.filter(|&it| self.options.before_connect.can_reach(it)));
        let connect = |peer| self.options.connect(peer);
        self.schedule
            .connect(&peers, connect)
            .await
            .map(TokioIo::new)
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
        Box::pin(self.clone().connect(uri))
    }
}

#[cfg(unix)]
impl hyper_util::client::legacy::connect::Connection for TcpStream {
    fn connected(&self) -> hyper_util::client::legacy::connect::Connected {
        hyper_util::client::legacy::connect::Connected::new()
    }
}
