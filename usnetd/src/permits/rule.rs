//! Ports as the operator writes them, and the endpoints that the configuration makes.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use usnet_control::{Claim, Protocol, Remote};
use usnet_packet::{Cidr, is_peer};

use crate::port_map::PortRange;

/// The ports of well-known services, as far as an IP protocol can have the same number.
const SERVICE_PORTS: [u8; 36] = [
    7, 9, 13, 19, 20, 21, 22, 23, 25, 37, 43, 49, 53, 67, 68, 69, 70, 79, 80, 81, 82, 110, 111,
    113, 119, 123, 135, 137, 138, 139, 143, 161, 162, 179, 194, 222,
];

fn bare_port_advice(port: u16) -> String {
    let advice = format!("{port} alone is no port; write tcp:{port} or udp:{port}");
    match port {
        ..256 => format!("{advice}, or proto:{port} for the IP protocol"),
        _ => advice,
    }
}

/// Some ports or a whole protocol, on all of the host's addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    protocol: Protocol,
    /// Whether the protocol was written as `proto:NUMBER`.
    is_explicit: bool,
    ports: Option<RangeInclusive<u16>>,
    /// The only peers that it is for.
    pub(crate) remote: Option<Cidr>,
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (protocol, ports) = text
            .split_once(':')
            .map_or((text, None), |(protocol, ports)| (protocol, Some(ports)));
        let is_explicit = protocol.trim().eq_ignore_ascii_case("proto");
        let (protocol, ports) = match ports {
            Some(number) if is_explicit => (number, None),
            _ => (protocol, ports),
        };
        let protocol: Protocol = protocol.trim().parse().map_err(|fault| {
            let first = protocol.split('-').next().unwrap_or_default().trim();
            let port = first.parse().ok().filter(|_| !is_explicit);
            port.map_or(fault, bare_port_advice)
        })?;
        let port = |text: &str| {
            text.trim()
                .parse()
                .ok()
                .filter(|&port| port != 0)
                .ok_or(format!("{text:?} is not a port from 1 to 65535"))
        };
        let ports = match ports.map(|ports| ports.split_once('-').unwrap_or((ports, ports))) {
            // A forgotten port must not open them all.
            None if [Protocol::TCP, Protocol::UDP].contains(&protocol) => {
                return Err(format!(
                    "{protocol} needs a port or a range, as in {protocol}:53"
                ));
            }
            None => None,
            Some(_) if !protocol.has_ports() => return Err(format!("{protocol} has no ports")),
            Some((first, last)) if port(first)? > port(last)? => {
                return Err(format!("the range {first}-{last} runs backwards"));
            }
            Some((first, last)) => Some(port(first)?..=port(last)?),
        };
        Ok(Self {
            protocol,
            is_explicit,
            ports,
            remote: None,
        })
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
        Self::with_source(&text)
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl Rule {
    /// Reads a rule that may end in `@` and the peers that it is for.
    pub fn with_source(text: &str) -> Result<Self, String> {
        match text.split_once('@') {
            Some((rule, source)) => rule.parse::<Self>()?.narrowed(source.trim().parse()?),
            None => text.parse(),
        }
    }

    /// The port that the operator probably meant, if the rule is only the number of one.
    fn bare_port(&self) -> Option<u16> {
        let number = self.protocol.0;
        (!self.is_explicit && SERVICE_PORTS.contains(&number)).then_some(number.into())
    }

    /// `tcp:22` for the same peers, if the rule is a bare `22`.
    pub(crate) fn meant_for_ssh(&self) -> Option<Self> {
        let port = self.bare_port().filter(|&port| port == 22)?;
        Some(Self {
            protocol: Protocol::TCP,
            ports: Some(port..=port),
            ..self.clone()
        })
    }

    /// Fails if the rule is only the number of a well-known port.
    pub fn refuse_bare_port(&self) -> Result<(), String> {
        self.bare_port().map(bare_port_advice).map_or(Ok(()), Err)
    }

    /// The same ports, for these peers only.
    pub fn narrowed(self, source: Cidr) -> Result<Self, String> {
        if self.remote.is_some() {
            return Err(format!("{self} names its peers already"));
        }
        if source.is_single() && !is_peer(source.network()) {
            return Err(format!("no peer has the address {source}"));
        }
        Ok(Self {
            remote: Some(source),
            ..self
        })
    }

    /// Whether it has all of `other`'s claims.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        let within = |(ours, theirs): (&RangeInclusive<u16>, &RangeInclusive<u16>)| {
            ours.contains(theirs.start()) && ours.contains(theirs.end())
        };
        let both = self.ports.as_ref().zip(other.ports.as_ref());
        (self.protocol, self.remote) == (other.protocol, other.remote)
            && both.map_or(self.ports == other.ports, within)
    }

    /// One for each IP version. `icmp` covers ICMPv6 too.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = PortRange> {
        let versions: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let versions = versions.into_iter().filter(|any| {
            self.remote
                .is_none_or(|remote| remote.network().is_ipv4() == any.is_ipv4())
        });
        versions.map(|address| {
            let protocol = if self.protocol == Protocol::ICMP && address.is_ipv6() {
                Protocol::ICMPV6
            } else {
                self.protocol
            };
            let remote = self.remote.map(|address| Remote {
                address,
                port: None,
            });
            let claim = Claim {
                protocol,
                port: self.ports.as_ref().map(|ports| *ports.start()),
                remote,
                address,
            };
            (self.ports.as_ref()).map_or(claim.into(), |ports| PortRange::new(claim, ports))
        })
    }
}
