//! Opens one connection with the connector's socket options.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

#[cfg(not(unix))]
use socket2::TcpKeepalive;

#[cfg(unix)]
use crate::TcpKeepalive;
use crate::tokio::{TcpSocket, TcpStream};

/// What is set on each socket. The default sets nothing but `TCP_NODELAY`.
#[derive(Clone, Debug, Default)]
pub(super) struct SocketOptions {
    pub(super) before_connect: BeforeConnect,
    pub(super) uses_nagle: bool,
    pub(super) linger: Option<Duration>,
    pub(super) keepalive_time: Option<Duration>,
    pub(super) keepalive_interval: Option<Duration>,
    pub(super) keepalive_retries: Option<u32>,
}

/// The options that need a `TcpSocket`. That costs a kernel socket, which a plain
/// `TcpStream::connect` does not open.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct BeforeConnect {
    pub(super) local_v4: Option<Ipv4Addr>,
    pub(super) local_v6: Option<Ipv6Addr>,
    pub(super) reuse_address: bool,
    pub(super) send_buffer_size: Option<usize>,
    pub(super) recv_buffer_size: Option<usize>,
    #[cfg(target_os = "linux")]
    pub(super) interface: Option<String>,
}

impl SocketOptions {
    pub(super) async fn connect(&self, peer: SocketAddr) -> io::Result<TcpStream> {
        let stream = match self.before_connect == BeforeConnect::default() {
            true => TcpStream::connect(peer).await?,
            false => {
                self.before_connect
                    .socket_for(peer)
                    .await?
                    .connect(peer)
                    .await?
            }
        };
        self.apply(&stream);
        Ok(stream)
    }

    fn apply(&self, stream: &TcpStream) {
        warn_on_error("TCP_NODELAY", stream.set_nodelay(!self.uses_nagle));
        // Tokio's own stream leaves the other options to socket2.
        #[cfg(not(unix))]
        let stream = socket2::SockRef::from(stream);
        if self.linger.is_some() {
            warn_on_error("SO_LINGER", stream.set_linger(self.linger));
        }
        if let Some(keepalive) = self.keepalive() {
            warn_on_error("keep-alive", stream.set_tcp_keepalive(&keepalive));
        }
    }

    /// Any one of the three parameters turns keep-alive on.
    fn keepalive(&self) -> Option<TcpKeepalive> {
        let (time, interval) = (self.keepalive_time, self.keepalive_interval);
        if (time, interval, self.keepalive_retries) == (None, None, None) {
            return None;
        }
        let mut keepalive = TcpKeepalive::new();
        if let Some(time) = time {
            keepalive = keepalive.with_time(time);
        }
        if let Some(interval) = interval {
            keepalive = keepalive.with_interval(interval);
        }
        if let Some(retries) = self.keepalive_retries {
            keepalive = keepalive.with_retries(retries);
        }
        Some(keepalive)
    }
}

impl BeforeConnect {
    /// A local address of only one IP version rules out the peers of the other.
    pub(super) fn can_reach(&self, peer: SocketAddr) -> bool {
        self.local_address_for(peer).is_some() || (self.local_v4, self.local_v6) == (None, None)
    }

    fn local_address_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        match peer {
            SocketAddr::V4(_) => self.local_v4.map(IpAddr::V4),
            SocketAddr::V6(_) => self.local_v6.map(IpAddr::V6),
        }
    }

    async fn socket_for(&self, peer: SocketAddr) -> io::Result<TcpSocket> {
        let socket = match peer {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        let saturate = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
        if self.reuse_address {
            warn_on_error("SO_REUSEADDR", socket.set_reuseaddr(true));
        }
        if let Some(size) = self.send_buffer_size {
            warn_on_error("SO_SNDBUF", socket.set_send_buffer_size(saturate(size)));
        }
        if let Some(size) = self.recv_buffer_size {
            warn_on_error("SO_RCVBUF", socket.set_recv_buffer_size(saturate(size)));
        }
        #[cfg(target_os = "linux")]
        if let Some(name) = &self.interface {
            let bound = socket.bind_device(Some(name.as_bytes()));
            bound.map_err(|error| cannot_bind(&format!("the interface {name:?}"), &error))?;
        }
        if let Some(address) = self.local_address_for(peer) {
            let local = SocketAddr::new(address, 0);
            // `bind` would otherwise block the thread while the stack attaches.
            #[cfg(unix)]
            crate::reactor::answer(crate::global::GLOBAL_STACK.before_bind(local)?).await?;
            let bound = socket.bind(local);
            bound.map_err(|error| cannot_bind(&format!("the local address {address}"), &error))?;
        }
        Ok(socket)
    }
}

fn cannot_bind(to: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot bind to {to}: {error}"))
}

/// As in hyper-util, an option that only tunes the connection does not make it fail.
fn warn_on_error(option: &str, outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("cannot set {option} on an HTTP connection: {error}");
    }
}
