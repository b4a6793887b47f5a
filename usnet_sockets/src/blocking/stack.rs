//! `Stack`, which creates sockets, and `StackBuilder`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use socket2::Type;
#[cfg(target_os = "linux")]
use usnet_devices::queue::Queues;

use super::{TcpListener, TcpSocket, TcpStream, UdpSocket, UnboundUdpSocket};
use crate::events::{Events, UniqueKey, Waiter};
use crate::global::GLOBAL_STACK;
use crate::poll::wait_for;
use crate::socket::{Drive, StackRef, Unbound, UserStack, Waitable, Watch};

/// A handle to a TCP/IP stack.
///
/// Most programs do not need this type: [`TcpListener::bind`] and the other constructors use the
/// [process-wide stack](Self::global). Use [`Stack::builder`] to create another one, on devices of
/// your choice.
///
/// Such a stack lives until all its clones and sockets are dropped. The last drop waits for written
/// data to be delivered, as a process exit does, and then closes the devices.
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
    /// Returns the process-wide stack. It starts when the first socket for an address other than
    /// loopback needs it.
    pub const fn global() -> Self {
        Self(GLOBAL_STACK)
    }

    /// Returns a builder for a separate stack.
    pub fn builder() -> StackBuilder {
        StackBuilder::default()
    }

    /// Like [`TcpListener::bind`], on this stack.
    pub fn listen<A: ToSocketAddrs>(&self, addr: A) -> io::Result<TcpListener> {
        TcpListener::bind_on(&self.0, addr)
    }

    /// Like [`TcpStream::connect`], on this stack.
    pub fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<TcpStream> {
        TcpStream::connect_on(&self.0, addr)
    }

    /// Like [`TcpStream::connect_timeout`], on this stack.
    pub fn connect_timeout(&self, addr: &SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
        crate::socket::connect(&self.0, *addr, false, Some(timeout)).map(TcpStream)
    }

    /// Like [`UdpSocket::bind`], on this stack.
    pub fn bind_udp<A: ToSocketAddrs>(&self, addr: A) -> io::Result<UdpSocket> {
        UdpSocket::bind_on(&self.0, addr)
    }

    /// Like [`TcpSocket::new_v4`], on this stack.
    pub fn tcp_v4(&self) -> io::Result<TcpSocket> {
        Unbound::new(&self.0, false, Type::STREAM).map(TcpSocket)
    }

    /// Like [`TcpSocket::new_v6`], on this stack.
    pub fn tcp_v6(&self) -> io::Result<TcpSocket> {
        Unbound::new(&self.0, true, Type::STREAM).map(TcpSocket)
    }

    /// Like [`UnboundUdpSocket::new_v4`], on this stack.
    pub fn udp_v4(&self) -> io::Result<UnboundUdpSocket> {
        Unbound::new(&self.0, false, Type::DGRAM).map(UnboundUdpSocket)
    }

    /// Like [`UnboundUdpSocket::new_v6`], on this stack.
    pub fn udp_v6(&self) -> io::Result<UnboundUdpSocket> {
        Unbound::new(&self.0, true, Type::DGRAM).map(UnboundUdpSocket)
    }

    /// Sleeps for `time`. If the stack has no background thread, it processes packets and timers
    /// meanwhile, so use it instead of [`std::thread::sleep`].
    ///
    /// With a zero `time` it processes what is pending and returns.
    pub fn drive(&self, time: Duration) -> io::Result<()> {
        let never_ready = NeverReady(self.0.user_stack()?);
        wait_for(Waitable::Ours(&never_ready), Events::NONE, Some(time)).map(drop)
    }
}

/// A dummy socket. Waiting for it runs the stack's event loop until the timeout.
struct NeverReady(Option<Arc<dyn UserStack>>);

impl Watch for NeverReady {
    fn watch(&self, _: Waiter<'_>) -> Events {
        Events::NONE
    }

    fn unwatch(&self, _: UniqueKey) {}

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

/// Configures a [`Stack`] that is separate from the process-wide one.
///
/// `USNET_SOCKETS` does not apply to it. The tuning variables, such as `SOCKET_BUFFER`, do.
///
/// ```
/// use usnet_sockets::Stack;
/// use usnet_sockets::devices::queue::{Capabilities, Queues, loopback};
///
/// // Two stacks, joined by an in-memory link.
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
    /// Adds devices, in the syntax of `USNET_SOCKETS`.
    ///
    /// If no device is added, the stack uses all of usnetd's interfaces, or kernel sockets with the
    /// feature `host`.
    pub fn devices(mut self, devices: &str) -> Self {
        self.devices.push(devices.into());
        self
    }

    /// Adds a custom device whose queues carry Ethernet frames.
    ///
    /// `options` is a comma-separated list as in `USNET_SOCKETS`. `address=` is required;
    /// `gateway=` and `mac=` are optional.
    #[cfg(target_os = "linux")]
    pub fn queues(mut self, queues: Queues, options: &str) -> Self {
        self.queues.push(queues);
        self.queue_options.push(options.into());
        self
    }

    /// Sets the path of usnetd's control socket, overriding `USNETD_SOCKET`.
    pub fn control_socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.control_socket = Some(path.into());
        self
    }

    /// Sets whether a background thread processes packets and timers, overriding
    /// `USNET_SOCKETS_THREAD`.
    ///
    /// Without the thread, that work is done inside socket calls, [`poll`](crate::poll()) and
    /// [`Stack::drive`], or by a task on the Tokio runtime. Between those calls nothing is
    /// acknowledged or retransmitted. Registering a socket with mio always starts the thread.
    pub fn background_thread(mut self, thread: bool) -> Self {
        self.thread = Some(thread);
        self
    }

    /// Starts the stack. Depending on the devices, it attaches to usnetd and waits for DHCP.
    ///
    /// On systems other than Linux, the returned stack uses kernel sockets.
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
