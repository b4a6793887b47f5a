//! Rules as the operator writes them: `tcp:22`, `udp:60000-61000@198.51.100.0/24`, `icmp`, `proto:47`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use usnet_control::{Claim, Protocol, Remote};
use usnet_packet::{Cidr, is_peer};

use crate::port_map::PortRange;

/// Well-known ports below 256. A rule that is only a number means an IP protocol, so an operator
/// who writes one of these, such as `22`, probably means `tcp:22`.
const WELL_KNOWN_PORTS: [u8; 36] = [
    7, 9, 13, 19, 20, 21, 22, 23, 25, 37, 43, 49, 53, 67, 68, 69, 70, 79, 80, 81, 82, 110, 111,
    113, 119, 123, 135, 137, 138, 139, 143, 161, 162, 179, 194, 222,
];

/// A range of ports or a whole IP protocol, on all of the host's addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    protocol: Protocol,
    /// Whether the protocol was written as `proto:NUMBER`, and so is not a mistyped port.
    is_explicit: bool,
    ports: Option<RangeInclusive<u16>>,
    /// Limits the rule to these peers.
    pub(crate) remote: Option<Cidr>,
}

impl Rule {
    /// Parses a rule that has no `@CIDR`.
    pub(crate) fn parse_for_any_peer(text: &str) -> Result<Self, String> {
        let rule = Self::parse_ports_or_protocol(text)?;
        rule.require_ports().map(|()| rule)
    }

    /// As [`FromStr`], but `tcp` needs no port.
    pub fn parse_with_optional_ports(text: &str) -> Result<Self, String> {
        let Some((ports, peers)) = text.split_once('@') else {
            return Self::parse_ports_or_protocol(text);
        };
        let rule = Self::parse_ports_or_protocol(ports)?;
        let peers = peers.trim().parse::<Cidr>();
        rule.restricted_to(peers.map_err(|error| error.to_string())?)
    }

    /// All of TCP, for all peers.
    pub(crate) fn all_tcp() -> Self {
        Self {
            protocol: Protocol::TCP,
            is_explicit: false,
            ports: None,
            remote: None,
        }
    }

    /// A forgotten port must not open the whole protocol.
    pub(super) fn require_ports(&self) -> Result<(), String> {
        match (self.protocol, &self.ports) {
            (protocol @ (Protocol::TCP | Protocol::UDP), None) => Err(format!(
                "{protocol} needs a port or a range, as in {protocol}:53"
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn require_tcp(&self) -> Result<(), String> {
        match self.protocol {
            Protocol::TCP => Ok(()),
            _ => Err(format!(
                "{self} cannot be relayed; the relay carries only TCP, as in tcp:22"
            )),
        }
    }

    pub(super) fn port_count(&self) -> Option<usize> {
        self.ports.as_ref().map(|ports| ports.len())
    }

    fn parse_ports_or_protocol(text: &str) -> Result<Self, String> {
        let (protocol, ports) = text.split_once(':').unzip();
        let protocol = protocol.unwrap_or(text).trim();
        let is_explicit = protocol.eq_ignore_ascii_case("proto");
        let (protocol, ports) = match ports {
            Some(number) if is_explicit => (number.trim(), None),
            _ => (protocol, ports),
        };
        let protocol: Protocol = protocol.parse().map_err(|error| {
            let first = protocol.split('-').next().unwrap_or_default().trim();
            let port = first.parse().ok().filter(|_| !is_explicit);
            port.map_or(error, bare_port_advice)
        })?;
        if ports.is_some() && !protocol.has_ports() {
            return Err(format!("{protocol} has no ports"));
        }
        Ok(Self {
            protocol,
            is_explicit,
            ports: ports.map(parse_ports).transpose()?,
            remote: None,
        })
    }

    /// The same ports, for `peers` only.
    pub fn restricted_to(mut self, peers: Cidr) -> Result<Self, String> {
        if self.remote.is_some() {
            return Err(format!("{self} names its peers already"));
        }
        if peers.is_single() && !is_peer(peers.network()) {
            return Err(format!("no peer has the address {peers}"));
        }
        self.remote = Some(peers);
        Ok(self)
    }

    fn is_bare_port(&self) -> bool {
        !self.is_explicit && WELL_KNOWN_PORTS.contains(&self.protocol.0)
    }

    /// Fails, with advice on what to write, if the rule is just a well-known port's number.
    pub fn reject_bare_port(&self) -> Result<(), String> {
        let advice = (self.is_bare_port()).then(|| bare_port_advice(self.protocol.0.into()));
        advice.map_or(Ok(()), Err)
    }

    /// `tcp:22` for the same peers, if the rule is a bare `22`.
    pub(crate) fn meant_for_ssh(&self) -> Option<Self> {
        (self.is_bare_port() && self.protocol.0 == 22).then(|| Self {
            protocol: Protocol::TCP,
            ports: Some(22..=22),
            ..self.clone()
        })
    }

    /// Whether this rule has the same protocol and peers as `other`, and all of its ports.
    pub(super) fn includes(&self, other: &Self) -> bool {
        let includes_ports = match (&self.ports, &other.ports) {
            (Some(a), Some(b)) => a.contains(b.start()) && a.contains(b.end()),
            (a, b) => a == b,
        };
        (self.protocol, self.remote) == (other.protocol, other.remote) && includes_ports
    }

    /// One range for each IP version that the rule covers. For IPv6, `icmp` means ICMPv6.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = PortRange> {
        let wildcards: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let wildcards = wildcards.into_iter().filter(|wildcard| {
            (self.remote).is_none_or(|peers| peers.network().is_ipv4() == wildcard.is_ipv4())
        });
        wildcards.map(|address| {
            let claim = Claim {
                protocol: match self.protocol {
                    Protocol::ICMP if address.is_ipv6() => Protocol::ICMPV6,
                    protocol => protocol,
                },
                address,
                port: self.ports.as_ref().map(|ports| *ports.start()),
                remote: self.remote.map(|address| Remote {
                    address,
                    port: None,
                }),
            };
            (self.ports.as_ref()).map_or(claim.into(), |ports| PortRange::new(claim, ports))
        })
    }
}

/// Parses `PORT` or `FIRST-LAST`.
fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let port = |text: &str| match text.trim().parse() {
        Ok(port @ 1..) => Ok(port),
        _ => Err(format!("{text:?} is not a port from 1 to 65535")),
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = port(first)?..=port(last)?;
    if ports.is_empty() {
        return Err(format!("the range {first}-{last} runs backwards"));
    }
    Ok(ports)
}

fn bare_port_advice(port: u16) -> String {
    let advice = format!("{port} alone is no port; write tcp:{port} or udp:{port}");
    match port {
        ..256 => format!("{advice}, or proto:{port} for the IP protocol"),
        _ => advice,
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = Self::parse_with_optional_ports(text)?;
        rule.require_ports().map(|()| rule)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_explicit {
            f.write_str("proto:")?;
        }
        self.protocol.fmt(f)?;
        match self.ports.clone().map(RangeInclusive::into_inner) {
            Some((first, last)) if first == last => write!(f, ":{first}")?,
            Some((first, last)) => write!(f, ":{first}-{last}")?,
            None => {}
        }
        self.remote.map_or(Ok(()), |peers| write!(f, "@{peers}"))
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse_with_optional_ports(&text)
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}
