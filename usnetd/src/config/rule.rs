//! Ports as the operator writes them, and the endpoints that the configuration makes.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use usnet_devices::control::{Claim, Protocol, Remote};
use usnet_devices::packet::{Prefix, is_peer};

/// Some ports or a whole protocol, on all of the host's addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    protocol: Protocol,
    ports: Option<RangeInclusive<u16>>,
    /// The only peers that it is for.
    pub(super) remote: Option<Prefix>,
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (protocol, ports) = text
            .split_once(':')
            .map_or((text, None), |(protocol, ports)| (protocol, Some(ports)));
        let protocol: Protocol = protocol.trim().parse()?;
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
            ports,
            remote: None,
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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

    /// The same ports, for these peers only.
    pub fn narrowed(self, source: Prefix) -> Result<Self, String> {
        if self.remote.is_some() {
            return Err(format!("{self} names its peers already"));
        }
        if source.is_single() && !is_peer(source.first()) {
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

    /// One for each port and IP version. `icmp` covers ICMPv6 too.
    pub(crate) fn claims(&self) -> impl Iterator<Item = Claim> {
        let versions: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let versions = versions.into_iter().filter(|any| {
            self.remote
                .is_none_or(|remote| remote.first().is_ipv4() == any.is_ipv4())
        });
        versions.flat_map(|address| {
            let protocol = if self.protocol == Protocol::ICMP && address.is_ipv6() {
                Protocol::ICMPV6
            } else {
                self.protocol
            };
            let remote = self.remote.map(|address| Remote {
                address,
                port: None,
            });
            let ports = self
                .ports
                .clone()
                .into_iter()
                .flatten()
                .map(Some)
                .chain(self.ports.is_none().then_some(None));
            ports.map(move |port| Claim {
                protocol,
                port,
                remote,
                address,
            })
        })
    }
}

/// An endpoint that is there from the start, for a program that knows nothing of usnetd.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Static {
    pub(crate) interface: String,
    pub(crate) rules: Vec<Rule>,
    /// Where its Unix socket is. Without one it is a netmap pipe.
    pub(crate) socket: Option<PathBuf>,
}

/// Reads an interface's name.
pub(super) fn interface(text: &str) -> Result<String, String> {
    let name = text.trim();
    let is_barred = |letter: char| letter.is_whitespace() || "/:".contains(letter);
    if !(1..16).contains(&name.len()) || name.contains(is_barred) {
        return Err(format!(
            "{name:?} is not an interface's name: 1 to 15 bytes, with no space, slash or colon"
        ));
    }
    Ok(name.into())
}

impl Static {
    pub(super) fn pipe(text: &str) -> Result<Self, String> {
        let (interface, rules) = text
            .split_once(':')
            .ok_or("expected an interface and rules, as in eth0:tcp:80,udp:53")?;
        let rules = rules.split(',').map(str::parse).collect::<Result<_, _>>()?;
        Ok(Self {
            interface: self::interface(interface)?,
            rules,
            socket: None,
        })
    }

    pub(super) fn socket(text: &str) -> Result<Self, String> {
        let split = text.split_once('@').filter(|(_, path)| !path.is_empty());
        let (rules, path) =
            split.ok_or("expected a path after the rules, as in eth0:udp:53@/run/dns.frames")?;
        Ok(Self {
            socket: Some(path.trim().into()),
            ..Self::pipe(rules)?
        })
    }
}

/// Reads `USER@CIDR`: the addresses that a user's endpoints may have as their own.
pub(super) fn leave(text: &str) -> Result<(String, Prefix), String> {
    let split = text.rsplit_once('@').filter(|(user, _)| !user.is_empty());
    let (user, addresses) =
        split.ok_or("expected a user and addresses, as in web@198.51.100.80")?;
    Ok((user.trim().into(), addresses.trim().parse()?))
}

/// Reads a value that may have spaces around it, as in a list.
pub(crate) fn trimmed<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<T, String> {
    text.trim()
        .parse()
        .map_err(|error: T::Err| error.to_string())
}
