//! What the switch decides about a frame.

use usnet_devices::offload::Unfit;
use usnet_devices::packet::Unparsed;

/// An attached endpoint. The number is used again after the endpoint has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EndpointId(pub u16);

/// Anything that the switch forwards to.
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

/// Who gets a flooded frame. Its sender never does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// The wire, the kernel and every endpoint.
    All,
    /// The wire and every endpoint.
    AllButKernel,
    /// The endpoints that have an Ethernet address of their own.
    Stations,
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
    },
    /// To several links.
    Flood(Audience),
    /// Nowhere.
    Drop(Reason),
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Why a frame was dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            /// Every reason with its name in `usnetctl status`, in the order of their numbers.
            pub const ALL: &[(Self, &str)] = &[$((Self::$variant, $name),)*];
        }
    };
}

reasons! {
    /// It belongs to no flow and no claim.
    Unsolicited = "unsolicited",
    /// A header is cut short or contradicts itself.
    Malformed = "malformed",
    /// A checksum is wrong.
    BadChecksum = "bad_checksum",
    /// No other host can have its source address.
    Martian = "martian",
    /// It has a VLAN tag.
    Vlan = "vlan",
    /// It carries neither IP nor ARP.
    Ethertype = "ethertype",
    /// It is a fragment.
    Fragment = "fragment",
    /// It has IPv4 options or IPv6 extension headers.
    IpOptions = "ip_options",
    /// An endpoint sent it from an address or port that it does not hold.
    Spoofed = "spoofed",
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
}

impl From<Unparsed> for Reason {
    fn from(unparsed: Unparsed) -> Self {
        match unparsed {
            Unparsed::Malformed => Self::Malformed,
            Unparsed::Checksum => Self::BadChecksum,
            Unparsed::Vlan => Self::Vlan,
            Unparsed::Ethertype => Self::Ethertype,
            Unparsed::Fragment => Self::Fragment,
            Unparsed::Options => Self::IpOptions,
        }
    }
}

impl From<Unfit> for Reason {
    fn from(unfit: Unfit) -> Self {
        match unfit {
            Unfit::TooBig => Self::TooBig,
            Unfit::BadOffload => Self::BadOffload,
        }
    }
}
