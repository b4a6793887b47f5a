//! What a program may set on one of our sockets, with Linux's defaults.

use std::net::Ipv4Addr;
use std::time::Duration;

use crate::events::Events;

/// The widest window of a connection each way, unless `SOCKET_BUFFER` says otherwise.
pub(crate) const WINDOW: usize = 4 << 20;

/// A connection inherits its listener's.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) nonblocking: bool,
    pub(crate) read_timeout: Option<Duration>,
    pub(crate) write_timeout: Option<Duration>,
    pub(crate) nodelay: bool,
    pub(crate) keepalive: Keepalive,
    pub(crate) linger: Option<Duration>,
    /// As the kernel reports them, which is twice what they hold.
    pub(crate) receive_buffer: Option<usize>,
    pub(crate) send_buffer: Option<usize>,
    pub(crate) marks: Marks,
    pub(crate) broadcast: bool,
    pub(crate) multicast: Multicast,
}

impl Options {
    /// How long a call waits for `interest`.
    pub(crate) fn timeout(&self, interest: Events) -> Option<Duration> {
        match () {
            () if self.nonblocking => Some(Duration::ZERO),
            () if interest.contains(Events::WRITABLE) => self.write_timeout,
            () => self.read_timeout,
        }
    }

    /// How far the peer may get ahead of the reader.
    pub(crate) fn window(&self, most: usize) -> usize {
        self.receive_buffer.map_or(most, |size| most.min(size / 2))
    }

    /// How much may be in flight, and how much may wait for that.
    pub(crate) fn send_window(&self, most: usize) -> usize {
        self.send_buffer.map_or(most, |size| most.min(size / 2))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Keepalive {
    pub(crate) enabled: bool,
    pub(crate) idle: Duration,
    pub(crate) interval: Duration,
    pub(crate) probes: u32,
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

/// What goes into a packet's IP header, and where the packet may leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Marks {
    /// For IPv4 and for IPv6, as is the next.
    pub(crate) hop_limit: [u8; 2],
    pub(crate) traffic_class: [u8; 2],
    /// The index of the one interface that the socket uses.
    pub(crate) device: Option<u32>,
}

impl Marks {
    pub(crate) fn allow(&self, interface: u32) -> bool {
        self.device.is_none_or(|device| device == interface)
    }
}

impl Default for Marks {
    fn default() -> Self {
        Self {
            hop_limit: [64; 2],
            traffic_class: [0; 2],
            device: None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Multicast {
    /// For IPv4 and for IPv6, as is the next.
    pub(crate) hop_limit: [u8; 2],
    pub(crate) loops: [bool; 2],
    /// Where datagrams leave. With zeros, the routes decide.
    pub(crate) interface_v4: Ipv4Addr,
    pub(crate) interface_v6: u32,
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
