//! `Stack`: where sockets come from.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

#[cfg(target_os = "linux")]
use usnet_devices::queue::Queues;

use super::{TcpListener, TcpSocket, TcpStream, UdpSocket, UnboundUdpSocket};
use crate::events::{Events, Key, Waiter};
use crate::global::GLOBAL_STACK;
use crate::poll::wait_for;
use crate::socket::{Drive, StackRef, UserStack, Waitable, Watch};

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
pub struct Stack(StackRef);

impl Stack {
    /// The process-wide stack. Its first socket that is not for loopback starts it.
    pub const fn global() -> Self {
        Self(GLOBAL_STACK)
    }

    /// Begins to describe another stack.
    pub fn builder() -> StackBuilder {
        StackBuilder::default()
    }

    /// [`TcpListener::bind`] on this stack.
    pub fn listen<A: ToSocketAddrs>(&self, addr: A) -> io::Result<TcpListener> {
        TcpListener::bind_on(&self.0, addr)
    }

    /// [`TcpStream::connect`] on this stack.
    pub fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<TcpStream> {
        TcpStream::connect_on(&self.0, addr)
    }

    /// [`TcpStream::connect_timeout`] on this stack.
    pub fn connect_timeout(&self, addr: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        crate::socket::connect(&self.0, *addr, false, Some(timeout)).map(TcpStream)
    }

    /// [`UdpSocket::bind`] on this stack.
    pub fn bind_udp<A: ToSocketAddrs>(&self, addr: A) -> io::Result<UdpSocket> {
        UdpSocket::bind_on(&self.0, addr)
    }

    /// [`TcpSocket::new_v4`] on this stack.
    pub fn tcp_v4(&self) -> io::Result<TcpSocket> {
        TcpSocket::new_on(&self.0, false)
    }

    /// [`TcpSocket::new_v6`] on this stack.
    pub fn tcp_v6(&self) -> io::Result<TcpSocket> {
        TcpSocket::new_on(&self.0, true)
    }

    /// [`UnboundUdpSocket::new_v4`] on this stack.
    pub fn udp_v4(&self) -> io::Result<UnboundUdpSocket> {
        UnboundUdpSocket::new_on(&self.0, false)
    }

    /// [`UnboundUdpSocket::new_v6`] on this stack.
    pub fn udp_v6(&self) -> io::Result<UnboundUdpSocket> {
        UnboundUdpSocket::new_on(&self.0, true)
    }

    /// Sleeps for `time`, and keeps a stack without a background thread going meanwhile. With zero,
    /// it takes what has arrived and does what is due, as every call on a socket does.
    pub fn drive(&self, time: Duration) -> io::Result<()> {
        let never_ready = NeverReady(self.0.user_stack()?);
        wait_for(Waitable::Ours(&never_ready), Events::NONE, Some(time)).map(drop)
    }
}

/// A socket that nothing ever happens to.
struct NeverReady(Option<Arc<dyn UserStack>>);

impl Watch for NeverReady {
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
            StackRef::Global(_) => "Stack(global)",
            StackRef::Custom(_) => "Stack(by hand)",
            StackRef::Kernel => "Stack(host)",
        })
    }
}

/// Describes a [`Stack`] apart from the process-wide one. `USNET_SOCKETS` does not apply to it, and
/// the variables for tuning do.
///
/// ```
/// use usnet_sockets::Stack;
/// use usnet_sockets::devices::queue::{Capabilities, Queues, loopback};
///
/// // Two stacks on a wire in memory.
/// let (to_b, from_a) = loopback(Capabilities::plain(1500), 256)?;
/// let (to_a, from_b) = loopback(Capabilities::plain(1500), 256)?;
/// let build = |receive, transmit, options| {
///     let queues = Queues { receive: vec![receive], transmit: vec![transmit] };
///     Stack::builder().queues(queues, options).build()
/// };
/// let a = build(from_b, to_b, "address=203.0.113.1/24")?;
/// let b = build(from_a, to_a, "address=203.0.113.2/24")?;
///
/// let server = a.bind_udp("203.0.113.1:0")?;
/// b.bind_udp("203.0.113.2:0")?.send_to(b"hello", server.local_addr()?)?;
/// assert_eq!(server.recv(&mut [0; 100])?, 5);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct StackBuilder {
    devices: Vec<String>,
    #[cfg(target_os = "linux")]
    queues: Vec<Queues>,
    /// The options for each of `queues`.
    queue_options: Vec<String>,
    control_socket: Option<PathBuf>,
    thread: Option<bool>,
}

impl StackBuilder {
    /// Adds devices, named as in `USNET_SOCKETS`. Without any, the stack is on all of usnetd's
    /// interfaces, or with the feature `host` it is the kernel's.
    pub fn devices(mut self, devices: &str) -> Self {
        self.devices.push(devices.into());
        self
    }

    /// Adds a device of your own, which carries Ethernet frames. `options` are those of
    /// `USNET_SOCKETS`: `address=`, and perhaps `gateway=` and `mac=`, with commas between them.
    #[cfg(target_os = "linux")]
    pub fn queues(mut self, queues: Queues, options: &str) -> Self {
        self.queues.push(queues);
        self.queue_options.push(options.into());
        self
    }

    /// Where usnetd is, in the place of `USNETD_SOCKET`.
    pub fn control_socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.control_socket = Some(path.into());
        self
    }

    /// Whether a thread takes frames and runs the timers, in the place of `USNET_SOCKETS_THREAD`.
    ///
    /// Without it the callers do that: each call on a socket, [`poll`](crate::poll()) and
    /// [`Stack::drive`], and for Tokio's types a task on their runtime. In between, nothing is
    /// acknowledged or sent again. Registering a socket with mio starts the thread after all.
    pub fn background_thread(mut self, thread: bool) -> Self {
        self.thread = Some(thread);
        self
    }

    /// Opens the devices, attaches to usnetd and waits for DHCP, as far as the devices need that.
    /// Off Linux the result is the kernel's stack.
    pub fn build(self) -> io::Result<Stack> {
        #[cfg(target_os = "linux")]
        {
            let mut config =
                crate::config::Config::for_builder(&self.devices, &self.queue_options)?;
            config.thread = self.thread.unwrap_or(config.thread);
            config.control_socket = self.control_socket.unwrap_or(config.control_socket);
            let user_stack = crate::runtime::start_custom(config, self.queues)?;
            Ok(Stack(user_stack.map_or(StackRef::Kernel, StackRef::Custom)))
        }
        #[cfg(not(target_os = "linux"))]
        Ok(Stack(StackRef::Kernel))
    }
}

impl fmt::Debug for StackBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StackBuilder")
            .field("devices", &self.devices)
            .finish_non_exhaustive()
    }
}
