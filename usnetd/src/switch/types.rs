//! The identifiers and the unit of time that all parts of the switch share.

use std::fmt;

use usnet_control::LinkName;
use usnet_packet::signal::SWITCH_MAC;
use usnet_packet::{Mac, Side};

/// A point in time on a monotonic clock, or a duration.
pub type Seconds = u32;

/// A NIC, or a VLAN on one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfaceId(pub usize);

/// An attached endpoint. Its number is reused after it detaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId(pub u16);

/// A network stack that has named itself in its `attach` request. It has an endpoint on each of its
/// interfaces, and is recognised again after a restart of the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stack {
    /// The uid, so that nobody can pass for another user's stack.
    pub user: u32,
    /// The number that the stack has chosen.
    pub id: u64,
    /// Set for one side of a relay, which no client can pass for.
    pub relay: Option<Side>,
}

/// A MAC address that an endpoint uses instead of the host's, like an entry in a bridge's FDB.
pub type EndpointMac = (InterfaceId, Mac, EndpointId);

/// Where a frame comes from or goes to. Each interface has its own `Nic` and `Kernel` link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// The wire.
    Nic,
    /// The kernel's network stack. Reports call this link `host`.
    Kernel,
    /// A userspace stack.
    Endpoint(EndpointId),
    /// Whichever relay is the newest. It only holds grants: frames go to the relay's endpoints.
    Relay,
}

impl Link {
    /// The link for a frame that leaves this machine for `mac`. The kernel sends those for a route by
    /// [another device](usnet_packet::signal::via_device).
    #[inline(always)]
    pub(super) fn towards(mac: Mac) -> Self {
        match mac {
            SWITCH_MAC => Self::Kernel,
            _ => Self::Nic,
        }
    }
}

/// Where and when a frame came to the switch.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub(super) interface: InterfaceId,
    pub(super) from: Link,
    pub(super) now: Seconds,
    /// Whether the frame has been held for a [lookup](super::Verdict::LookUp).
    pub(super) is_looked_up: bool,
}

impl Arrival {
    /// A frame has come `from` a link of `interface`.
    #[inline(always)]
    pub fn new(interface: InterfaceId, from: Link, now: Seconds) -> Self {
        Self {
            interface,
            from,
            now,
            is_looked_up: false,
        }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nic => f.write_str("the wire"),
            Self::Kernel => f.write_str("the kernel"),
            Self::Relay => f.write_str("the relay"),
            Self::Endpoint(endpoint) => write!(f, "endpoint {}", endpoint.0),
        }
    }
}

impl From<Link> for LinkName {
    fn from(link: Link) -> Self {
        match link {
            Link::Nic => Self::Nic,
            Link::Kernel | Link::Relay => Self::Host,
            Link::Endpoint(endpoint) => Self::Endpoint(endpoint.0),
        }
    }
}
