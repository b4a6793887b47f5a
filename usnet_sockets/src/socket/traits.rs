//! The traits that both the kernel's sockets and ours implement.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

#[cfg(feature = "quinn")]
use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use socket2::SockRef;
use usnet_stack::options::Options;
use usnet_stack::tcp::TcpInfo;

use super::pending::Pending;
use super::watch::Waitable;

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

    /// The answer to the latest claim that the socket has made, by a `bind` or a UDP `connect`.
    fn pending(&self) -> Pending {
        None
    }

    fn local_addr(&self) -> io::Result<SocketAddr>;

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.kernel().map_or(Ok(None), |kernel| kernel.take_error())
    }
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

    fn tcp_info(&self) -> io::Result<TcpInfo> {
        let message = "`tcp_info` is implemented only on Linux";
        Err(io::Error::new(io::ErrorKind::Unsupported, message))
    }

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

    /// `None` for a kernel socket, which quinn can drive itself.
    #[cfg(feature = "quinn")]
    fn batches(self: Arc<Self>) -> Option<Arc<dyn Batches>> {
        None
    }
}

/// What `sendmsg` and `recvmmsg` do for quinn, on one of our UDP sockets. No call blocks. `shadow` is
/// quinn's state for the shadow socket.
#[cfg(feature = "quinn")]
pub(crate) trait Batches: Socket {
    /// Whether the socket is writable. Unlike a waiter, this makes no system call.
    fn may_send(&self) -> bool;

    fn send_batch(&self, shadow: &UdpSocketState, transmit: &Transmit<'_>) -> io::Result<()>;

    /// Returns how many of `buffers` and `metas` it has filled.
    fn receive_batch(
        &self,
        shadow: &UdpSocketState,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize>;
}

/// A multicast group and an interface, which IPv4 names by address and IPv6 by index.
#[derive(Clone, Copy)]
pub(crate) enum Group {
    V4(Ipv4Addr, Ipv4Addr),
    V6(Ipv6Addr, u32),
}
