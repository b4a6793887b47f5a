//! `StackBuilder`.

use std::path::PathBuf;
use std::{fmt, io};

#[cfg(target_os = "linux")]
use usnet_devices::queue::Queues;

use super::Stack;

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
    named: Vec<String>,
    #[cfg(target_os = "linux")]
    given: (Vec<Queues>, Vec<String>),
    control_socket: Option<PathBuf>,
    thread: Option<bool>,
}

impl StackBuilder {
    /// Adds devices, named as in `USNET_SOCKETS`. Without any, the stack is on all of usnetd's
    /// interfaces, or with the feature `host` it is the kernel's.
    pub fn devices(mut self, devices: &str) -> Self {
        self.named.push(devices.into());
        self
    }

    /// Adds a device of your own, which carries Ethernet frames. `options` are those of
    /// `USNET_SOCKETS`: `address=`, and perhaps `gateway=` and `mac=`, with commas between them.
    #[cfg(target_os = "linux")]
    pub fn queues(mut self, queues: Queues, options: &str) -> Self {
        self.given.0.push(queues);
        self.given.1.push(options.into());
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
            let mut config = crate::config::Config::by_hand(&self.named, &self.given.1)?;
            config.thread = self.thread.unwrap_or(config.thread);
            config.control_socket = self.control_socket.unwrap_or(config.control_socket);
            let user_stack = crate::runtime::start_custom(config, self.given.0)?;
            Ok(Stack(super::stack::Choice::Chosen(user_stack)))
        }
        #[cfg(not(target_os = "linux"))]
        Ok(Stack::KERNEL)
    }
}

impl fmt::Debug for StackBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StackBuilder")
            .field("devices", &self.named)
            .finish_non_exhaustive()
    }
}
