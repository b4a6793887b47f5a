//! What the switch decides about a frame, and why.

use usnet_packet::host::NextHop;
use usnet_packet::offload::Unfit;
use usnet_packet::probe::ProbeResult;
use usnet_packet::{ParseError, Tuple};

use super::{FirewallQuery, Link, Lookup};

/// The result of a step that may drop the frame.
pub(super) type OrDrop<T = Verdict> = Result<T, DropReason>;

/// What the forwarder must do with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Send it to one link.
    Forward {
        /// The link.
        to: Link,
        /// The flow's hash. Frames with the same hash must stay in order.
        hash: u32,
        /// Why, for captures.
        reason: ForwardReason,
    },
    /// Send a copy to each of the [flood targets](super::Switch::flooder).
    Flood,
    /// The switch has replaced the frame with its own answer. Send that back to the sender.
    Answer {
        /// True for a RST or an ICMP port unreachable, false for an echo reply.
        refuses: bool,
    },
    /// As `Answer`, with the RST or ICMP error that a reject rule of the host's firewall calls for.
    Reject {
        /// The flow's hash.
        hash: u32,
    },
    /// Hold it, ask the host's firewall, and classify it again if that
    /// [admits](super::FirewallEvent::Admit) it.
    AskFirewall(FirewallQuery),
    /// It is one of our probes, or the kernel's reaction to one. Do not forward it.
    ProbeResult(ProbeResult),
    /// Discard it: the switch has copied this fragment, and waits for the rest of the datagram.
    FragmentQueued,
    /// Discard it: the switch has copied it, and waits for its port's next listener.
    Parked,
    /// Hold it, and ask the supervisor whether the sending endpoint's user may bind the port. If
    /// so, [add the flow](super::Switch::add_authorised_flow) and classify the frame again.
    AuthoriseBind(Tuple),
    /// Hold it, ask the supervisor, and [classify it again](super::Switch::classify_after_lookup).
    LookUp(Lookup),
    /// Discard it: it is a signal, which asks that the kernel resolve this neighbour.
    Resolve(NextHop),
    /// Give it to the worker with this index, which classifies it.
    HandOff(usize),
    /// Drop it.
    Drop(DropReason),
}

impl Verdict {
    /// Forwards a frame that belongs to no flow, and so has no hash.
    pub(super) fn unhashed(to: Link, reason: ForwardReason) -> Self {
        let hash = 0;
        Self::Forward { to, hash, reason }
    }
}

/// Why a frame is forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForwardReason {
    /// It belongs to a flow.
    Flow,
    /// A claim covers it, or it belongs to an endpoint's connection.
    Claim,
    /// It is an ICMP error that quotes a packet of a flow or a claim.
    IcmpError,
    /// It is addressed to an endpoint's own MAC address.
    EndpointMac,
    /// It is a DHCP reply or EAPOL.
    LinkControl,
    /// It comes from a local stack that may send it.
    Outgoing,
    /// It moves a connection from a listener that has closed.
    Handover,
    /// It is a SYN on a tuple that is taken, and has been replaced by the signal that says so.
    Taken,
    /// It belongs to a relayed connection.
    Relay,
}

impl ForwardReason {
    /// The name in captures.
    pub fn name(self) -> &'static str {
        match self {
            Self::Flow => "flow",
            Self::Claim => "claim",
            Self::IcmpError => "icmp_error",
            Self::EndpointMac => "station",
            Self::LinkControl => "upkeep",
            Self::Outgoing => "outgoing",
            Self::Handover => "handover",
            Self::Taken => "taken",
            Self::Relay => "relay",
        }
    }
}

macro_rules! drop_reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a frame is dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason {
            $($(#[$doc])* $variant,)*
        }

        impl DropReason {
            /// Every reason with its name, indexed by discriminant.
            pub const ALL: &[(Self, &str)] = &[$((Self::$variant, $name),)*];

            /// The name in `usnetctl status`, metrics and captures.
            pub fn name(self) -> &'static str {
                Self::ALL[self as usize].1
            }
        }
    };
}

drop_reasons! {
    /// It belongs to no flow and no claim.
    Unsolicited = "unsolicited",
    /// Its sequence or acknowledgement number is outside the window of its TCP flow.
    OutOfWindow = "out_of_window",
    /// A header is truncated or inconsistent.
    Malformed = "malformed",
    /// A checksum is wrong.
    BadChecksum = "bad_checksum",
    /// No packet from the wire can have its source or destination address.
    Martian = "martian",
    /// It has the tag of a VLAN that the host is not on, or several tags.
    Vlan = "vlan",
    /// It is not IP, ARP or EAPOL.
    Ethertype = "ethertype",
    /// It is a fragment that overlaps or contradicts another, or of a packet that must come whole.
    BadFragment = "bad_fragment",
    /// It is a fragment whose datagram timed out or was evicted.
    Incomplete = "incomplete",
    /// It has an IPv4 source route or an IPv6 routing header.
    SourceRoute = "source_route",
    /// It has an IPv4 or IPv6 option that is not allowed.
    IpOptions = "ip_options",
    /// The sending endpoint has exceeded a rate limit.
    RateLimit = "rate_limit",
    /// A local stack sent it from an address or port that the stack does not hold.
    Spoofed = "spoofed",
    /// The kernel sent this multicast or broadcast from an endpoint's port. The library does that
    /// to reach the kernel's own sockets, and has already sent a copy to the wire.
    Looped = "looped",
    /// Its offload metadata does not match its headers.
    BadOffload = "bad_offload",
    /// It is longer than the MTU.
    TooBig = "too_big",
    /// It is from or for the kernel, which `--no-host-rings` has cut off.
    NoKernel = "no_kernel",
    /// It starts a flow, and the table is full.
    FlowTableFull = "flow_table_full",
    /// The next link's queue was full.
    LinkFull = "link_full",
    /// The next link's device refused it.
    LinkError = "link_error",
    /// It arrived while the switch's own receive queue was full.
    Overrun = "overrun",
    /// The host's firewall, routes or IPsec policies forbid it, or the kernel could not be asked.
    HostFirewall = "host_firewall",
    /// It is for the relay, which is not running or has not attached yet.
    NoRelay = "no_relay",
}

impl From<ParseError> for DropReason {
    fn from(error: ParseError) -> Self {
        match error {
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
    fn from(error: Unfit) -> Self {
        match error {
            Unfit::TooBig => Self::TooBig,
            Unfit::BadOffload => Self::BadOffload,
        }
    }
}
