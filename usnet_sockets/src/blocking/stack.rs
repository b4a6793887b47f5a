//! `Stack`: where sockets come from.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use socket2::Type;

use super::{StackBuilder, TcpListener, TcpSocket, TcpStream, UdpSocket, UnboundUdpSocket};
use crate::events::{Events, Key, Waiter};
use crate::names::each_address;
use crate::poll::wait_for;
use crate::socket::{self, Drive, Unbound, UserStack, Waitable, Watch};

/// A TCP/IP stack: the process-wide one that [`TcpListener::bind`] and its like use, or one that is
/// built by hand.
///
/// One that is built by hand lives until all its clones and sockets are dropped. The last of them
/// waits for what was written to be delivered, as an exit does, and then closes the devices.
///
/// ```no_run
/// use usnet_sockets::Stack;
///
/// let stack = Stack::builder()
///     .devices("tap,address=203.0.113.2/24,kernel=203.0.113.1")
///     .build()?;
/// let (_stream, peer) = stack.listen("203.0.113.2:80")?.accept()?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct Stack(pub(super) Choice);

#[derive(Clone)]
pub(super) enum Choice {
    ProcessWide,
    /// `None` is the kernel's.
    Chosen(Option<Arc<dyn UserStack>>),
}

impl Stack {
    pub(crate) const KERNEL: Self = Self(Choice::Chosen(None));

    /// The process-wide stack. Its first socket that is not for loopback starts it.
    pub const fn global() -> Self {
        Self(Choice::ProcessWide)
    }

    /// Begins to describe another stack.
    pub fn builder() -> StackBuilder {
        StackBuilder::default()
    }

    /// `None` if the sockets are the kernel's.
    pub(crate) fn user_stack(&self) -> io::Result<Option<Arc<dyn UserStack>>> {
        match &self.0 {
            #[cfg(target_os = "linux")]
            Choice::ProcessWide => crate::runtime::process_wide(),
            #[cfg(not(target_os = "linux"))]
            Choice::ProcessWide => Ok(None),
            Choice::Chosen(user_stack) => Ok(user_stack.clone()),
        }
    }

    /// [`TcpListener::bind`] on this stack.
    pub fn listen<A: ToSocketAddrs>(&self, addr: A) -> io::Result<TcpListener> {
        self.bind_any(addr, |address| {
            let socket = self.tcp(address.is_ipv6())?;
            socket.set_reuse_address(true)?;
            socket.bind(address)?;
            socket.listen(u32::MAX)
        })
    }

    /// [`TcpStream::connect`] on this stack.
    pub fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<TcpStream> {
        each_address(self, addr, |peer| socket::connect(self, peer, false, None)).map(TcpStream)
    }

    /// [`TcpStream::connect_timeout`] on this stack.
    pub fn connect_timeout(&self, addr: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        socket::connect(self, *addr, false, Some(timeout)).map(TcpStream)
    }

    /// [`UdpSocket::bind`] on this stack.
    pub fn bind_udp<A: ToSocketAddrs>(&self, addr: A) -> io::Result<UdpSocket> {
        self.bind_any(addr, |address| self.udp(address.is_ipv6())?.bind(address))
    }

    /// If the daemon ends during an attempt, its socket is closed, and the next waits for a new daemon.
    fn bind_any<T>(
        &self,
        addr: impl ToSocketAddrs,
        attempt: impl Fn(SocketAddr) -> io::Result<T>,
    ) -> io::Result<T> {
        each_address(self, addr, |address| {
            attempt(address).or_else(|error| match error.kind() {
                io::ErrorKind::NotConnected => attempt(address),
                _ => Err(error),
            })
        })
    }

    fn tcp(&self, ipv6: bool) -> io::Result<TcpSocket> {
        Unbound::new(self, ipv6, Type::STREAM).map(TcpSocket)
    }

    fn udp(&self, ipv6: bool) -> io::Result<UnboundUdpSocket> {
        Unbound::new(self, ipv6, Type::DGRAM).map(UnboundUdpSocket)
    }

    /// [`TcpSocket::new_v4`] on this stack.
    pub fn tcp_v4(&self) -> io::Result<TcpSocket> {
        self.tcp(false)
    }

    /// [`TcpSocket::new_v6`] on this stack.
    pub fn tcp_v6(&self) -> io::Result<TcpSocket> {
        self.tcp(true)
    }

    /// [`UnboundUdpSocket::new_v4`] on this stack.
    pub fn udp_v4(&self) -> io::Result<UnboundUdpSocket> {
        self.udp(false)
    }

    /// [`UnboundUdpSocket::new_v6`] on this stack.
    pub fn udp_v6(&self) -> io::Result<UnboundUdpSocket> {
        self.udp(true)
    }

    /// Sleeps for `time`, and keeps a stack without a background thread going meanwhile. With zero,
    /// it takes what has arrived and does what is due, as every call on a socket does.
    pub fn drive(&self, time: Duration) -> io::Result<()> {
        wait_for(
            Waitable::Ours(&Idle(self.user_stack()?)),
            Events::NONE,
            Some(time),
        )
        .map(drop)
    }
}

/// A socket that nothing ever happens to.
struct Idle(Option<Arc<dyn UserStack>>);

impl Watch for Idle {
    fn watch(&self, _: Waiter<'_>) -> Events {
        Events::NONE
    }

    fn unwatch(&self, _: Key) {}

    fn needs_driving(&self) -> Option<Arc<dyn Drive>> {
        self.0.as_ref()?.needs_driving()
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Choice::ProcessWide => "Stack(global)",
            Choice::Chosen(Some(_)) => "Stack(by hand)",
            Choice::Chosen(None) => "Stack(host)",
        })
    }
}
