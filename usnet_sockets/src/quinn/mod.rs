//! QUIC endpoints of [quinn] on this crate's UDP sockets. HTTP/3 runs on them with h3-quinn.
//!
//! They send and receive in batches, set and read ECN, reply from the address that the peer has
//! used, and never fragment, so quinn's path MTU discovery stays on. They need Tokio.
//!
//! ```no_run
//! # async fn example(config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
//! // Was quinn::Endpoint::server(config, address)?
//! let endpoint = usnet_sockets::quinn::server(config, "[::]:443".parse()?).await?;
//! while let Some(incoming) = endpoint.accept().await {
//!     println!("a connection from {}", incoming.await?.remote_address());
//! }
//! # Ok(()) }
//! ```
//!
//! This crate selects no crypto provider. Like the constructors that they replace, [`server`] and
//! [`client`] can be called only if one of quinn's features selects one, as its default does.

mod socket;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use nix::errno::Errno;
use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, ServerConfig, TokioRuntime};
use socket2::Type;

use crate::UdpSocket;
use crate::global::GLOBAL_STACK;
use crate::reactor;
use crate::socket::{Socket, Unbound};
use socket::QuinnSocket;

/// Replaces `Endpoint::server`. It is `async` because it waits for usnetd to grant the port.
///
/// # Errors
///
/// Those of [`UdpSocket::bind`].
pub async fn server(config: ServerConfig, addr: SocketAddr) -> io::Result<Endpoint>
where
    // With `for`, the compiler checks this at the call, and so the crate builds without a provider.
    for<'a> EndpointConfig: Default,
{
    let socket = crate::tokio::UdpSocket::bind(addr).await?.into_std()?;
    endpoint(EndpointConfig::default(), Some(config), socket)
}

/// Replaces `Endpoint::client`. As there, an endpoint on `[::]` reaches IPv4 too, whatever the
/// host's default.
///
/// # Errors
///
/// Those of [`UdpSocket::bind`].
pub async fn client(addr: SocketAddr) -> io::Result<Endpoint>
where
    for<'a> EndpointConfig: Default,
{
    reactor::answer(GLOBAL_STACK.before_bind(addr)?).await?;
    let unbound = Unbound::new(&GLOBAL_STACK, addr.is_ipv6(), Type::DGRAM)?;
    (&unbound as &dyn Socket).set_nonblocking(true)?;
    if let Some(kernel) = unbound.kernel().filter(|_| addr.is_ipv6()) {
        // Where the system has no dual-stack sockets, IPv6 still works.
        let _ = kernel.set_only_v6(false);
    }
    unbound.bind(addr)?;
    let (inner, stack) = (unbound.into_datagrams()?, GLOBAL_STACK);
    reactor::answer(inner.pending()).await?;
    endpoint(EndpointConfig::default(), None, UdpSocket { inner, stack })
}

/// Replaces `Endpoint::new`, for a socket that has options of its own, was inherited, or is on a
/// custom [`Stack`](crate::Stack).
///
/// # Panics
///
/// If it is called outside a Tokio runtime that has I/O enabled.
#[track_caller]
pub fn endpoint(
    config: EndpointConfig,
    server_config: Option<ServerConfig>,
    socket: UdpSocket,
) -> io::Result<Endpoint> {
    let socket = wrap_udp_socket(socket)?;
    Endpoint::new_with_abstract_socket(config, server_config, socket, Arc::new(TokioRuntime))
}

/// Makes a socket into what [`Endpoint::rebind_abstract`] and [`Endpoint::new_with_abstract_socket`]
/// take. A kernel socket, as under `USNET_SOCKETS=host`, gets quinn's own implementation.
///
/// # Panics
///
/// If it is called outside a Tokio runtime that has I/O enabled.
#[track_caller]
pub fn wrap_udp_socket(socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
    socket.set_nonblocking(true)?;
    let kernel = socket.inner.kernel().ok_or(Errno::ENOTSOCK)?;
    match Arc::clone(&socket.inner).batches() {
        Some(ours) => Ok(Arc::new(QuinnSocket::new(ours, &kernel)?)),
        None => TokioRuntime.wrap_udp_socket(kernel.try_clone()?.into()),
    }
}
