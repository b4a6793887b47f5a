//! Which stack serves a socket: the kernel's or one of ours, and how to ask ours for a socket.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use usnet_stack::options::Options;

use super::pending::Pending;
use super::traits::{Datagrams, Listener, Stream};
use super::watch::Drive;

#[derive(Clone)]
pub(crate) enum StackRef {
    /// The process-wide stack, as the function that starts it on first use.
    Global(fn() -> io::Result<Option<Arc<dyn UserStack>>>),
    /// One from `StackBuilder`.
    Custom(Arc<dyn UserStack>),
    Kernel,
}

impl StackRef {
    /// `None` if the sockets are the kernel's.
    pub(crate) fn user_stack(&self) -> io::Result<Option<Arc<dyn UserStack>>> {
        match self {
            Self::Global(start) => start(),
            Self::Custom(stack) => Ok(Some(Arc::clone(stack))),
            Self::Kernel => Ok(None),
        }
    }

    /// The stack for a socket with this local address. Loopback traffic never reaches a wire, so it is
    /// left to the kernel.
    pub(crate) fn for_address(
        &self,
        address: SocketAddr,
    ) -> io::Result<Option<Arc<dyn UserStack>>> {
        match address.ip().to_canonical().is_loopback() {
            true => Ok(None),
            false => self.user_stack(),
        }
    }

    /// What a `bind` to `address` would wait for first.
    #[cfg(feature = "tokio")]
    pub(crate) fn before_bind(&self, address: SocketAddr) -> io::Result<Pending> {
        self.for_address(address)?
            .map_or(Ok(None), |it| it.attachment(None))
    }

    /// What a `connect` from `local` would wait for first.
    #[cfg(feature = "tokio")]
    pub(crate) fn before_connect(
        &self,
        local: Option<SocketAddr>,
        peer: SocketAddr,
    ) -> io::Result<Pending> {
        match may_use_wire(local.unwrap_or(any(peer.is_ipv6())), false, peer) {
            true => self
                .user_stack()?
                .map_or(Ok(None), |it| it.attachment(Some(peer))),
            false => Ok(None),
        }
    }
}

/// A running userspace stack, which creates sockets.
pub(crate) trait UserStack: Send + Sync + RefUnwindSafe {
    /// Starts to attach to usnetd, unless that is done, or `peer` is on this host.
    fn attachment(&self, peer: Option<SocketAddr>) -> io::Result<Pending>;

    /// The address to bind a shadow socket to.
    fn shadow_address(&self, address: SocketAddr) -> io::Result<SocketAddr>;

    /// This and the next two do not wait for their [claims](super::Socket::pending).
    fn listen(self: Arc<Self>, bound: Bound, backlog: usize) -> io::Result<Arc<dyn Listener>>;

    fn bind_udp(self: Arc<Self>, bound: Bound) -> io::Result<Arc<dyn Datagrams>>;

    /// As [`Self::bind_udp`] with port 0 and default options, so that any socket from `open` will do.
    fn bind_any_udp(
        self: Arc<Self>,
        address: SocketAddr,
        open: &dyn Fn() -> io::Result<Bound>,
    ) -> io::Result<Arc<dyn Datagrams>>;

    /// Sends a SYN and, unless `options` are non-blocking, waits up to `timeout` for the handshake.
    /// `from` is the local address and its kernel socket, if the program called `bind`.
    fn connect(
        self: Arc<Self>,
        peer: SocketAddr,
        from: Option<(SocketAddr, &socket2::Socket)>,
        options: Options,
        timeout: Option<std::time::Duration>,
    ) -> io::Result<ConnectOutcome>;

    fn needs_driving(&self) -> Option<Arc<dyn Drive>>;
}

/// A bound kernel socket that becomes a shadow socket, and the address that the program asked for.
pub(crate) struct Bound {
    pub(crate) shadow: socket2::Socket,
    pub(crate) address: SocketAddr,
    pub(crate) options: Options,
    /// Whether another process has created the socket, and may use it again after us.
    pub(crate) is_inherited: bool,
}

pub(crate) enum ConnectOutcome {
    Ours(Arc<dyn Stream>),
    /// The kernel must connect to this address: the peer is local, or not routed via our devices.
    Kernel(SocketAddr),
}

/// The wildcard address, with port 0.
pub(super) fn any(ipv6: bool) -> SocketAddr {
    match ipv6 {
        true => (Ipv6Addr::UNSPECIFIED, 0).into(),
        false => (Ipv4Addr::UNSPECIFIED, 0).into(),
    }
}

/// Whether a packet from a socket bound to `local` to `peer` could leave the host. If not, the
/// kernel gets the call, and either serves it or returns the right errno.
pub(crate) fn may_use_wire(local: SocketAddr, only_v6: bool, peer: SocketAddr) -> bool {
    let (from, to) = (local.ip().to_canonical(), peer.ip().to_canonical());
    let versions_agree = match from {
        _ if local.is_ipv4() => peer.is_ipv4(),
        IpAddr::V6(any) if any.is_unspecified() => to.is_ipv6() || !only_v6,
        _ => from.is_ipv4() == to.is_ipv4(),
    };
    versions_agree && !from.is_loopback() && !to.is_loopback() && !to.is_unspecified()
}
