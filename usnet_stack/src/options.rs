//! Socket options, with Linux's defaults, and the limits of a whole stack.

use std::net::Ipv4Addr;
use std::time::Duration;

use crate::events::Events;

/// The default for [`Limits::max_window`].
pub const MAX_WINDOW: usize = 4 << 20;

/// The settings of a whole stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The largest send window, and the largest receive window, of a connection.
    pub max_window: usize,
    /// The initial budget for all connections and their buffers, in bytes.
    pub memory: usize,
    /// The longest accept queue, and the most half-open connections before SYN cookies are used.
    pub backlog: usize,
    /// Bytes left unused in each packet, for a tunnel on the path.
    pub mtu_reduction: usize,
    /// Whether timers may run long after they expire, as they do without a background thread.
    pub has_lazy_timers: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_window: MAX_WINDOW,
            memory: 1 << 30,
            // Linux's default `somaxconn`.
            backlog: 4096,
            mtu_reduction: 0,
            has_lazy_timers: false,
        }
    }
}

/// The options of one socket. An accepted connection inherits its listener's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// `O_NONBLOCK`.
    pub nonblocking: bool,
    /// `SO_RCVTIMEO`.
    pub read_timeout: Option<Duration>,
    /// `SO_SNDTIMEO`.
    pub write_timeout: Option<Duration>,
    /// `TCP_NODELAY`.
    pub nodelay: bool,
    /// `SO_KEEPALIVE` and its times.
    pub keepalive: Keepalive,
    /// `SO_LINGER`.
    pub linger: Option<Duration>,
    /// `SO_RCVBUF` as the kernel reports it, which is twice the payload that it holds.
    pub receive_buffer: Option<usize>,
    /// `SO_SNDBUF`, likewise doubled.
    pub send_buffer: Option<usize>,
    /// What the IP layer needs for each packet.
    pub ip: IpSettings,
    /// `SO_BROADCAST`.
    pub broadcast: bool,
    /// For datagrams to multicast groups.
    pub multicast: Multicast,
}

impl Options {
    /// How long a blocking call waits for `interest`.
    #[inline]
    pub fn timeout(&self, interest: Events) -> Option<Duration> {
        if self.nonblocking {
            Some(Duration::ZERO)
        } else if interest.contains(Events::WRITABLE) {
            self.write_timeout
        } else {
            self.read_timeout
        }
    }

    /// The largest receive window that `SO_RCVBUF` allows, up to `max`.
    pub(crate) fn receive_window(&self, max: usize) -> usize {
        self.receive_buffer.map_or(max, |size| max.min(size / 2))
    }

    /// The limit that `SO_SNDBUF` sets on data in flight, and also on unsent data, up to `max`.
    pub(crate) fn send_window(&self, max: usize) -> usize {
        self.send_buffer.map_or(max, |size| max.min(size / 2))
    }
}

/// TCP keep-alive.
#[derive(Clone, Copy, Debug)]
pub struct Keepalive {
    /// `SO_KEEPALIVE`.
    pub enabled: bool,
    /// `TCP_KEEPIDLE`.
    pub idle: Duration,
    /// `TCP_KEEPINTVL`.
    pub interval: Duration,
    /// `TCP_KEEPCNT`.
    pub probes: u32,
}

impl Default for Keepalive {
    fn default() -> Self {
        Self {
            enabled: false,
            idle: Duration::from_secs(7200),
            interval: Duration::from_secs(75),
            probes: 9,
        }
    }
}

/// The fields of a packet's IP header that a program can set, and where the packet may leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpSettings {
    /// `IP_TTL` and `IPV6_UNICAST_HOPS`.
    pub hop_limit: [u8; 2],
    /// `IP_TOS` and `IPV6_TCLASS`.
    pub traffic_class: [u8; 2],
    /// `SO_BINDTODEVICE`, as an interface index.
    pub device: Option<u32>,
}

impl IpSettings {
    #[inline]
    pub(crate) fn allows(&self, interface: u32) -> bool {
        self.device.is_none_or(|device| device == interface)
    }
}

impl Default for IpSettings {
    fn default() -> Self {
        Self {
            hop_limit: [64; 2],
            traffic_class: [0; 2],
            device: None,
        }
    }
}

/// How multicast datagrams are sent.
#[derive(Clone, Copy, Debug)]
pub struct Multicast {
    /// `IP_MULTICAST_TTL` and `IPV6_MULTICAST_HOPS`.
    pub hop_limit: [u8; 2],
    /// `IP_MULTICAST_LOOP` and `IPV6_MULTICAST_LOOP`.
    pub loops: [bool; 2],
    /// `IP_MULTICAST_IF`. If it is unspecified, the routes decide.
    pub interface_v4: Ipv4Addr,
    /// `IPV6_MULTICAST_IF`. If it is zero, the routes decide.
    pub interface_v6: u32,
}

impl Default for Multicast {
    fn default() -> Self {
        Self {
            hop_limit: [1; 2],
            loops: [true; 2],
            interface_v4: Ipv4Addr::UNSPECIFIED,
            interface_v6: 0,
        }
    }
}
