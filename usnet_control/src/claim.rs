//! A claim: which packets an endpoint or the kernel is to get.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use usnet_packet::{Cidr, protocol, serde_as_text};

/// A local port, on one address or on all of the host's addresses of one IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Claim {
    /// The IP protocol.
    pub protocol: Protocol,
    /// The local port. `None` claims every port that no other claim on the protocol covers.
    pub port: Option<u16>,
    /// Narrows the claim to one peer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote: Option<Remote>,
    /// The local address. `0.0.0.0` and `::` stand for all addresses of their IP version. A
    /// multicast address joins that group.
    pub address: IpAddr,
}

impl Claim {
    /// Whether the address is a multicast group. Any number of stacks may claim the same group.
    pub fn joins_group(&self) -> bool {
        self.address.is_multicast()
    }

    /// A claim on one port, for any peer.
    pub fn port(protocol: Protocol, address: IpAddr, port: u16) -> Self {
        Self {
            protocol,
            port: Some(port),
            remote: None,
            address,
        }
    }
}

/// A claim in an [update](crate::Request::Update), with its terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WantedClaim {
    /// The claim.
    #[serde(flatten)]
    pub claim: Claim,
    /// Whether the same user's other endpoints may claim the port too and split its flows, as with
    /// `SO_REUSEPORT`.
    #[serde(default)]
    pub shared: bool,
    /// The index of its shadow socket among the attached descriptors.
    #[serde(default)]
    pub socket: Option<usize>,
    /// Whether that socket outlives the endpoint, as under socket activation. When the claim ends,
    /// new connections then wait for the next one.
    #[serde(default)]
    pub keep: bool,
}

impl From<Claim> for WantedClaim {
    fn from(claim: Claim) -> Self {
        Self {
            claim,
            shared: false,
            socket: None,
            keep: false,
        }
    }
}

/// The peer to which a claim is narrowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Remote {
    /// The peer's address, or a range of addresses.
    pub address: Cidr,
    /// The peer's port. `None` matches any.
    pub port: Option<u16>,
}

/// An IP protocol. In text it is a name or a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Protocol(pub u8);

#[allow(missing_docs, reason = "the names are plain")]
impl Protocol {
    pub const TCP: Self = Self(protocol::TCP);
    pub const UDP: Self = Self(protocol::UDP);
    pub const ICMP: Self = Self(protocol::ICMP);
    pub const ICMPV6: Self = Self(protocol::ICMPV6);

    /// Every protocol that no other claim covers. IANA has reserved the number.
    pub const ANY: Self = Self(255);

    const NAMES: [(&str, u8); 14] = [
        ("icmp", 1),
        ("igmp", 2),
        ("tcp", 6),
        ("udp", 17),
        ("dccp", 33),
        ("gre", 47),
        ("esp", 50),
        ("ah", 51),
        ("icmpv6", 58),
        ("ospf", 89),
        ("vrrp", 112),
        ("sctp", 132),
        ("udplite", 136),
        ("any", 255),
    ];

    /// Whether the protocol has ports that the switch reads.
    pub fn has_ports(self) -> bool {
        protocol::has_ports(self.0)
    }
}

serde_as_text!(Protocol);

impl FromStr for Protocol {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut names = Self::NAMES.iter();
        let named = names.find(|(name, _)| name.eq_ignore_ascii_case(text));
        let number = named.map_or_else(|| text.parse(), |&(_, number)| Ok(number));
        let unknown = |_| format!("{text:?} is not an IP protocol's name or number");
        number.map(Self).map_err(unknown)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.iter().find(|&&(_, number)| number == self.0) {
            Some((name, _)) => f.write_str(name),
            None => self.0.fmt(f),
        }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (address, port) = (self.address.into(), self.port);
        write!(f, "{} {}", self.protocol, Remote { address, port })?;
        self.remote
            .map_or(Ok(()), |remote| write!(f, " from {remote}"))
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address.network() {
            IpAddr::V4(_) => write!(f, "{}:", self.address)?,
            IpAddr::V6(_) => write!(f, "[{}]:", self.address)?,
        }
        match self.port {
            Some(port) => port.fmt(f),
            None => f.write_str("*"),
        }
    }
}
