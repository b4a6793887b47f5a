//! What stands behind the public types: a kernel socket or one of ours, with the behaviour of
//! `std::net` either way. The blocking types call it as it is, and the others make it non-blocking.

mod kernel;
pub(crate) mod lending;
mod methods;
pub(crate) mod settings;
mod unbound;

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::os::fd::BorrowedFd;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use socket2::SockRef;

use crate::events::{Events, Key, Waiter};
use crate::options::Options;
pub(crate) use methods::methods;
#[cfg(target_os = "linux")]
pub(crate) use unbound::timed_out;
pub(crate) use unbound::{Unbound, connect};

pub(crate) trait Socket: Send + Sync + RefUnwindSafe {
    fn waitable(&self) -> Waitable<'_>;

    /// The kernel's socket: this one, or its twin.
    fn kernel(&self) -> Option<SockRef<'_>>;

    /// Reads or changes the options that our stack heeds.
    fn configure(&self, _change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        Ok(())
    }

    fn local_addr(&self) -> io::Result<SocketAddr>;

    fn take_error(&self) -> io::Result<Option<io::Error>>;
}

#[derive(Clone, Copy)]
pub(crate) enum Waitable<'a> {
    Descriptor(BorrowedFd<'a>),
    Ours(&'a dyn Watch),
}

/// How one of our sockets is waited for.
pub(crate) trait Watch: Sync {
    /// Returns those of the waiter's events that hold. If none do, it is woken when one does.
    fn watch(&self, waiter: Waiter<'_>) -> Events;

    fn forget(&self, key: Key);

    /// Keeps `events` from waiters until there is more of them, or undoes that.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    fn hush(&self, _events: Events, _hushed: bool) {}

    /// Its stack, if that gets on only while a waiter drives it.
    fn undriven(&self) -> Option<Arc<dyn Drive>>;
}

/// A stack without a background thread.
pub(crate) trait Drive: Send + Sync {
    /// Takes what has arrived and does what is due. `false` once that is no longer up to callers.
    fn turn(&self) -> bool;

    /// Becomes readable when another turn is needed.
    fn readiness(&self) -> BorrowedFd<'_>;

    #[cfg(feature = "mio")]
    fn start_thread(self: Arc<Self>) -> io::Result<()>;
}

pub(crate) trait Stream: Socket {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Stream>>;

    fn peer_addr(&self) -> io::Result<SocketAddr>;

    fn shutdown(&self, how: Shutdown) -> io::Result<()>;

    fn read(&self, buffer: &mut [u8]) -> io::Result<usize>;

    fn read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize>;

    /// Reads up to `limit` bytes, and gives them to `put` in pieces. So the caller's buffer need
    /// not be initialised.
    #[cfg(feature = "tokio")]
    fn read_into(&self, limit: usize, put: &mut dyn FnMut(&[u8])) -> io::Result<usize>;

    /// Shows `take` the next bytes, unless the stream has ended, and reads as many as it returns.
    fn read_in_place(&self, take: &mut dyn FnMut(&[u8]) -> usize) -> io::Result<usize>;

    fn peek(&self, buffer: &mut [u8]) -> io::Result<usize>;

    fn write(&self, bytes: &[u8]) -> io::Result<usize>;

    fn write_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Lends `fill` a buffer, and writes as many of its bytes as it returns.
    fn write_in_place(&self, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> io::Result<usize>;

    /// `TCP_QUICKACK`, after `change` if there is one.
    #[cfg(target_os = "linux")]
    fn quick_ack(&self, change: Option<bool>) -> io::Result<bool>;
}

pub(crate) trait Listener: Socket {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Listener>>;

    fn accept(&self) -> io::Result<(Arc<dyn Stream>, SocketAddr)>;
}

pub(crate) trait Datagrams: Socket {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Datagrams>>;

    fn connect(&self, peer: SocketAddr) -> io::Result<()>;

    fn peer_addr(&self) -> io::Result<SocketAddr>;

    fn send(&self, payload: &[u8], to: Option<SocketAddr>) -> io::Result<usize>;

    /// Gives `put` up to `limit` bytes of the next datagram. Returns how many, and the sender.
    fn receive(
        &self,
        limit: usize,
        peek: bool,
        put: &mut dyn FnMut(&[u8]),
    ) -> io::Result<(usize, SocketAddr)>;

    fn set_member(&self, group: Group, is_member: bool) -> io::Result<()>;
}

/// A multicast group, and the interface as each IP version names it.
#[derive(Clone, Copy)]
pub(crate) enum Group {
    V4(Ipv4Addr, Ipv4Addr),
    V6(Ipv6Addr, u32),
}

/// A stack of ours, which makes sockets.
pub(crate) trait Carrier: Send + Sync + RefUnwindSafe {
    /// Makes sure that it can serve `address`, and returns what the twin is to be bound to.
    fn twin_address(&self, address: SocketAddr) -> io::Result<SocketAddr>;

    fn listen(self: Arc<Self>, bound: Bound, backlog: usize) -> io::Result<Arc<dyn Listener>>;

    fn bind_udp(self: Arc<Self>, bound: Bound) -> io::Result<Arc<dyn Datagrams>>;

    /// Unless the options say not to block, waits for the handshake, until `timeout` is over.
    fn dial(
        self: Arc<Self>,
        peer: SocketAddr,
        from: Option<(SocketAddr, &socket2::Socket)>,
        options: Options,
        timeout: Option<std::time::Duration>,
    ) -> io::Result<Dialled>;

    fn undriven(&self) -> Option<Arc<dyn Drive>>;
}

/// A kernel socket that is to be a twin, and the address that the program has bound.
pub(crate) struct Bound {
    pub(crate) twin: socket2::Socket,
    pub(crate) address: SocketAddr,
    pub(crate) options: Options,
}

pub(crate) enum Dialled {
    Ours(Arc<dyn Stream>),
    /// It is the kernel's to make: the peer is on this host, or behind none of our devices.
    Kernel(SocketAddr),
}

/// No packet from a wire can have this address, so it is the kernel's alone.
pub(crate) fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Whether a packet could go from a socket with the address `local` to `peer`, and cross a wire.
/// If not, the kernel serves the call, or has the right error for it.
pub(crate) fn may_cross(local: SocketAddr, only_v6: bool, peer: SocketAddr) -> bool {
    let (from, to) = (local.ip().to_canonical(), peer.ip().to_canonical());
    let versions_agree = match from {
        _ if local.is_ipv4() => peer.is_ipv4(),
        IpAddr::V6(any) if any.is_unspecified() => to.is_ipv6() || !only_v6,
        _ => from.is_ipv4() == to.is_ipv4(),
    };
    versions_agree && !from.is_loopback() && !to.is_loopback() && !to.is_unspecified()
}
