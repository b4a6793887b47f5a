//! The JSON messages of the prototype's protocol. Its clients fix the names of all variants and fields.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use usnet_control::{Claim, Code, Protocol, Refusal, Remote};

#[derive(Deserialize)]
pub(super) enum Request {
    /// The interface, and the pid that the client says it has. We use the one that the kernel reports.
    #[serde(rename = "RequestUDS")]
    AttachSocket(String, IgnoredAny),
    #[serde(rename = "RequestNetmapPipe")]
    AttachPipe(String, IgnoredAny),
    AddMatch(Match),
    RemoveMatch(Match),
    QueryUsedPorts,
    DeleteClient,
}

/// Each is a protocol number, a local address and a local port.
pub(super) type UsedPorts = BTreeSet<(u8, Address, u16)>;

#[derive(Serialize)]
pub(super) enum Answer {
    QueryUsedPortsAnswer {
        listening: UsedPorts,
        connected: UsedPorts,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Address {
    Ipv4(Ipv4Addr),
    Ipv6(Ipv6Addr),
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        match address {
            Address::Ipv4(address) => address.into(),
            Address::Ipv6(address) => address.into(),
        }
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::Ipv4(address),
            IpAddr::V6(address) => Self::Ipv6(address),
        }
    }
}

/// The prototype's claim. `dst` is the local side. Unknown fields are rejected, because a misspelt
/// field would otherwise count as absent, and widen the match.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Match {
    dst_addr: Address,
    dst_port: Option<u16>,
    src_addr: Option<Address>,
    src_port: Option<u16>,
    protocol: u8,
}

impl Match {
    pub(super) fn to_claim(&self) -> Result<Claim, Refusal> {
        let address = IpAddr::from(self.dst_addr);
        // The prototype had no wildcard addresses, so neither case may be taken for one.
        if address.is_unspecified() || (self.src_addr.is_none() && self.src_port.is_some()) {
            return Err(Refusal::new(Code::Invalid, "an address is missing"));
        }
        let remote = self.src_addr.map(|address| Remote {
            address: IpAddr::from(address).into(),
            port: self.src_port,
        });
        Ok(Claim {
            protocol: Protocol(self.protocol),
            port: self.dst_port,
            remote,
            address,
        })
    }
}
