//! Socket options, with Linux's defaults, and the limits of a whole stack.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::events::Events;
use usnet_packet::ECN_MASK;

/// The hop limit where neither the socket nor the kernel's route has one.
pub(crate) const DEFAULT_HOP_LIMIT: u8 = 64;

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
    /// What applies where the options above are not set.
    pub defaults: Defaults,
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
        max.min((self.receive_buffer).map_or(self.defaults.receive_window, |size| size / 2))
    }

    /// The limit that `SO_SNDBUF` sets on data in flight, and also on unsent data, up to `max`.
    pub(crate) fn send_window(&self, max: usize) -> usize {
        max.min((self.send_buffer).map_or(self.defaults.send_window, |size| size / 2))
    }

    /// How long the connection stays silent before the next keep-alive probe.
    pub(crate) fn keepalive_delay(&self, unanswered_probes: u32) -> Duration {
        let (own, defaults) = (&self.keepalive, &self.defaults);
        let seconds = match unanswered_probes {
            0 => own.idle.unwrap_or(defaults.keepalive_idle),
            _ => own.interval.unwrap_or(defaults.keepalive_interval),
        };
        Duration::from_secs(seconds.into())
    }

    /// How many keep-alive probes may go unanswered.
    pub(crate) fn keepalive_probes(&self) -> u32 {
        (self.keepalive.probes).unwrap_or(self.defaults.keepalive_probes)
    }
}

/// The settings that the kernel takes from sysctls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Defaults {
    /// `tcp_keepalive_time`, in seconds.
    pub keepalive_idle: u32,
    /// `tcp_keepalive_intvl`, in seconds.
    pub keepalive_interval: u32,
    /// `tcp_keepalive_probes`.
    pub keepalive_probes: u32,
    /// The largest receive window.
    pub receive_window: usize,
    /// The limit on data in flight, and also on unsent data.
    pub send_window: usize,
    /// `tcp_congestion_control` and `tcp_ecn`.
    pub congestion: Congestion,
}

/// How a connection finds the rate that the network can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Congestion {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// Whether a peer that asks for ECN gets it.
    pub accepts_ecn: bool,
    /// Whether our SYNs ask for ECN.
    pub requests_ecn: bool,
}

/// An algorithm for congestion control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// RFC 9438.
    Cubic,
    /// Version 1, as in Linux.
    Bbr,
}

impl Congestion {
    /// From the text of the two sysctls. Any algorithm that we lack gives CUBIC.
    pub fn from_sysctls(tcp_congestion_control: &str, tcp_ecn: &str) -> Self {
        Self {
            algorithm: match tcp_congestion_control.starts_with("bbr") {
                true => Algorithm::Bbr,
                false => Algorithm::Cubic,
            },
            accepts_ecn: tcp_ecn.trim() != "0",
            // 3 and 4 also ask for accurate ECN, which we lack.
            requests_ecn: matches!(tcp_ecn.trim(), "1" | "3" | "4"),
        }
    }
}

impl Default for Congestion {
    fn default() -> Self {
        Self::from_sysctls("cubic", "2")
    }
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            keepalive_idle: 7200,
            keepalive_interval: 75,
            keepalive_probes: 9,
            receive_window: usize::MAX,
            send_window: usize::MAX,
            congestion: Congestion::default(),
        }
    }
}

/// TCP keep-alive.
#[derive(Clone, Copy, Debug, Default)]
pub struct Keepalive {
    /// `SO_KEEPALIVE`.
    pub enabled: bool,
    /// `TCP_KEEPIDLE`, in seconds.
    pub idle: Option<u32>,
    /// `TCP_KEEPINTVL`, in seconds.
    pub interval: Option<u32>,
    /// `TCP_KEEPCNT`.
    pub probes: Option<u32>,
}

/// The fields of a packet's IP header that a program can set, and where the packet may leave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpSettings {
    /// `IP_TTL` and `IPV6_UNICAST_HOPS`. If one is not set, the route decides.
    pub hop_limit: [Option<u8>; 2],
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

    /// The traffic class by which a packet for `destination` is routed.
    #[inline]
    pub fn routed_class(&self, destination: IpAddr) -> u8 {
        self.traffic_class[usize::from(destination.is_ipv6())] & !ECN_MASK
    }

    #[inline]
    pub(crate) fn or_hop_limit(mut self, default: u8) -> Self {
        self.hop_limit = self.hop_limit.map(|limit| limit.or(Some(default)));
        self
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
