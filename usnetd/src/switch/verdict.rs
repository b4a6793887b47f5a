//! What the switch decides about a frame.

use usnet_control::LinkName;
use usnet_packet::offload::Unfit;
use usnet_packet::probe::ProbeResult;
use usnet_packet::{ParseError, Tuple};

use super::FirewallQuery;

/// A NIC, or a VLAN on one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfaceId(pub usize);

/// An attached endpoint. The number is used again after the endpoint has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId(pub u16);

/// Anything that the switch forwards to. The first two are those of the frame's interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// The wire.
    Nic,
    /// The kernel.
    Host,
    /// A userspace stack.
    Endpoint(EndpointId),
}

impl std::fmt::Display for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Nic => f.write_str("the wire"),
            Self::Host => f.write_str("the kernel"),
            Self::Endpoint(endpoint) => write!(f, "endpoint {}", endpoint.0),
        }
    }
}

impl From<Link> for LinkName {
    fn from(link: Link) -> Self {
        match link {
            Link::Nic => Self::Nic,
            Link::Host => Self::Host,
            Link::Endpoint(endpoint) => Self::Endpoint(endpoint.0),
        }
    }
}

/// Why a frame is forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForwardReason {
    /// It belongs to a flow.
    Flow,
    /// A claim covers it.
    Claim,
    /// It is an ICMP error about a flow or a claim.
    IcmpError,
    /// It is for an endpoint's own Ethernet address.
    EndpointMac,
    /// It is DHCP's or EAPOL's.
    LinkControl,
    /// Its sender may send it.
    Outgoing,
}

impl ForwardReason {
    /// As a capture has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Flow => "flow",
            Self::Claim => "claim",
            Self::IcmpError => "icmp_error",
            Self::EndpointMac => "station",
            Self::LinkControl => "upkeep",
            Self::Outgoing => "outgoing",
        }
    }
}

/// Where a frame goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// To one link. Frames with the same hash must keep their order.
    Forward {
        /// The link.
        to: Link,
        /// The flow's symmetric hash.
        hash: u32,
        /// Why.
        reason: ForwardReason,
    },
    /// To each link of the [audience](super::Switch::flood_targets).
    Flood,
    /// Back to its sender, for it is now the switch's answer.
    Answer {
        /// Whether it says that the port is closed.
        refuses: bool,
    },
    /// The same, for an answer that the host's firewall has called for.
    Reject {
        /// The flow's symmetric hash.
        hash: u32,
    },
    /// It is to be judged again if the host's firewall [admits](super::FirewallEvent::Admit) it.
    AskFirewall(FirewallQuery),
    /// It is the kernel's reaction to a probe, and goes no further.
    ProbeResult(ProbeResult),
    /// The switch has kept a copy of this fragment.
    FragmentQueued,
    /// An endpoint's frame is to be judged again, after the supervisor has said whether its user may
    /// have the port, and the flow has been [permitted](super::Switch::add_authorised_flow).
    AuthoriseBind(Tuple),
    /// It is for the worker with this number to judge.
    HandOff(usize),
    /// Nowhere.
    Drop(DropReason),
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a frame was dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason {
            $($(#[$doc])* $variant,)*
        }

        impl DropReason {
            /// Every reason with its name in `usnetctl status`, in the order of their numbers.
            pub const ALL: &[(Self, &str)] = &[$((Self::$variant, $name),)*];

            /// Its name.
            pub fn name(self) -> &'static str {
                Self::ALL[self as usize].1
            }
        }
    };
}

reasons! {
    /// It belongs to no flow and no claim.
    Unsolicited = "unsolicited",
    /// Its numbers do not fit the TCP connection that has its tuple.
    OutOfWindow = "out_of_window",
    /// A header is cut short or contradicts itself.
    Malformed = "malformed",
    /// A checksum is wrong.
    BadChecksum = "bad_checksum",
    /// No other host can have its source address.
    Martian = "martian",
    /// It has the tag of a VLAN that the host is not on, or several tags.
    Vlan = "vlan",
    /// It carries none of IP, ARP and EAPOL.
    Ethertype = "ethertype",
    /// It is a fragment that overlaps or contradicts another, or holds what may not be fragmented.
    BadFragment = "bad_fragment",
    /// It is a fragment whose datagram was given up.
    Incomplete = "incomplete",
    /// It names routers that it is to pass.
    SourceRoute = "source_route",
    /// It has an IPv4 or IPv6 option that we do not know.
    IpOptions = "ip_options",
    /// An endpoint sent too many of its kind.
    RateLimit = "rate_limit",
    /// An endpoint sent it from an address or port that it does not hold.
    Spoofed = "spoofed",
    /// The kernel sent it to a group from an endpoint's port. That is how the endpoint reaches the
    /// kernel's own members, and the wire has had its copy.
    Looped = "looped",
    /// Its offload metadata does not describe it.
    BadOffload = "bad_offload",
    /// It is longer than the MTU.
    TooBig = "too_big",
    /// It is from or for the kernel, which takes no part.
    NoKernel = "no_kernel",
    /// It opened a flow for which the table has no room.
    FlowTableFull = "flow_table_full",
    /// The next link's queue was full.
    LinkFull = "link_full",
    /// The next link's device refused it.
    LinkError = "link_error",
    /// It arrived while the switch's own receive queue was full.
    Overrun = "overrun",
    /// The host's firewall, routes or IPsec policies keep it out, or the kernel could not be asked.
    HostFirewall = "host_firewall",
}

impl From<ParseError> for DropReason {
    fn from(unparsed: ParseError) -> Self {
        match unparsed {
            ParseError::Malformed => Self::Malformed,
            ParseError::Checksum => Self::BadChecksum,
            ParseError::Vlan => Self::Vlan,
            ParseError::Ethertype => Self::Ethertype,
            ParseError::SourceRoute => Self::SourceRoute,
            ParseError::Options => Self::IpOptions,
        }
    }
}

impl From<Unfit> for DropReason {
    fn from(unfit: Unfit) -> Self {
        match unfit {
            Unfit::TooBig => Self::TooBig,
            Unfit::BadOffload => Self::BadOffload,
        }
    }
}
