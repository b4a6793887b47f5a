//! The traits that both the kernel's sockets and ours implement.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::os::fd::BorrowedFd;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use socket2::SockRef;
use usnet_stack::options::Options;

use crate::events::{Events, UniqueKey, Waiter};

/// What all kinds of socket have in common.
pub(crate) trait Socket: Send + Sync + RefUnwindSafe {
    fn waitable(&self) -> Waitable<'_>;

    /// The kernel socket: this one itself, or its shadow socket. Our TCP streams have none.
    fn kernel(&self) -> Option<SockRef<'_>> {
        None
    }

    /// Reads or changes the options that our stack uses.
    fn configure(&self, _change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        Ok(())
    }

    fn local_addr(&self) -> io::Result<SocketAddr>;

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.kernel().map_or(Ok(None), |kernel| kernel.take_error())
    }
}

/// How to wait for a socket: by `poll(2)` on its fd, or by registering a waker.
#[derive(Clone, Copy)]
pub(crate) enum Waitable<'a> {
    Descriptor(BorrowedFd<'a>),
    Ours(&'a dyn Watch),
}

/// Readiness notification for one of our sockets, which have no fd.
pub(crate) trait Watch: Sync {
    /// Returns the waiter's events that are ready. If none is, registers it to be woken.
    fn watch(&self, waiter: Waiter<'_>) -> Events;

    fn unwatch(&self, key: UniqueKey);

    /// Hides `events` from waiters until they occur anew, or undoes that. It stands in for
    /// edge-triggered epoll when Tokio clears a socket's readiness.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    fn suppress(&self, _events: Events, _suppressed: bool) {}

    /// The socket's event loop, if there is no background thread and so the waiter must run it.
    fn needs_driving(&self) -> Option<Arc<dyn Drive>>;
}

/// The event loop of a stack without a background thread, which its callers run.
pub(crate) trait Drive: Send + Sync {
    /// Handles received frames and expired timers. Returns `false` if callers need not do so any
    /// more, because a thread has taken over or the stack has stopped.
    fn run_once(&self) -> bool;

    /// Becomes readable when [`Self::run_once`] has work to do.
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

    /// Reads up to `limit` bytes and passes them to `put` in pieces, so that the caller's buffer
    /// need not be initialised.
    #[cfg(feature = "tokio")]
    fn read_into(&self, limit: usize, put: &mut dyn FnMut(&[u8])) -> io::Result<usize>;

    /// Passes the received bytes to `take`, which returns how many it consumed. At EOF it is not
    /// called.
    fn read_in_place(&self, take: &mut dyn FnMut(&[u8]) -> usize) -> io::Result<usize>;

    fn peek(&self, buffer: &mut [u8]) -> io::Result<usize>;

    fn write(&self, bytes: &[u8]) -> io::Result<usize>;

    fn write_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Passes free buffer space to `fill`, which returns how many bytes it wrote there.
    fn write_in_place(&self, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> io::Result<usize>;

    /// Sets `TCP_QUICKACK` to `change`, if given, and returns its value.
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

    fn set_membership(&self, group: Group, is_member: bool) -> io::Result<()>;
}

/// A multicast group and an interface, which IPv4 names by address and IPv6 by index.
#[derive(Clone, Copy)]
pub(crate) enum Group {
    V4(Ipv4Addr, Ipv4Addr),
    V6(Ipv6Addr, u32),
}
