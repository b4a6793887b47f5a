//! The JSON messages of the prototype's protocol. Its clients rely on the variant and field names.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use usnet_control::{Claim, Code, Protocol, Refusal, Remote};

#[derive(Deserialize)]
pub(super) enum LegacyRequest {
    /// The interface, and the pid that the client says it has. We use the one that the kernel reports.
    #[serde(rename = "RequestUDS")]
    AttachSocket(String, IgnoredAny),
    #[serde(rename = "RequestNetmapPipe")]
    AttachPipe(String, IgnoredAny),
    AddMatch(LegacyMatch),
    RemoveMatch(LegacyMatch),
    QueryUsedPorts,
    DeleteClient,
}

/// Each is a protocol number, a local address and a local port.
pub(super) type UsedPorts = BTreeSet<(u8, LegacyAddress, u16)>;

#[derive(Serialize)]
pub(super) enum Answer {
    QueryUsedPortsAnswer {
        listening: UsedPorts,
        connected: UsedPorts,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct LegacyAddress(#[serde(with = "TaggedAddress")] pub(super) IpAddr);

#[derive(Serialize, Deserialize)]
#[serde(remote = "IpAddr")]
enum TaggedAddress {
    #[serde(rename = "Ipv4")]
    V4(Ipv4Addr),
    #[serde(rename = "Ipv6")]
    V6(Ipv6Addr),
}

/// The prototype's claim. `dst` is the local side. Unknown fields are rejected, because a misspelt
/// field would otherwise count as absent, and widen the match.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LegacyMatch {
    dst_addr: LegacyAddress,
    dst_port: Option<u16>,
    src_addr: Option<LegacyAddress>,
    src_port: Option<u16>,
    protocol: u8,
}

impl LegacyMatch {
    pub(super) fn to_claim(&self) -> Result<Claim, Refusal> {
        let address = self.dst_addr.0;
        // The prototype had no wildcards, so an unspecified or missing address is an error.
        if address.is_unspecified() || (self.src_addr.is_none() && self.src_port.is_some()) {
            return Err(Refusal::new(Code::Invalid, "an address is missing"));
        }
        let remote = self.src_addr.map(|address| Remote {
            address: address.0.into(),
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
