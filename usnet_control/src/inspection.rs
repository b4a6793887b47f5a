//! What the daemon tells about its endpoints and flows, and about a packet that might come.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use usnet_packet::Tuple;

use crate::{ChannelKind, LinkName, Protocol, Traffic};

/// An attached stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndpointStatus {
    /// Its number, which another may get once it has gone.
    pub endpoint: u16,
    /// The interface that it is on.
    pub interface: String,
    /// The kind of its channel.
    pub channel: ChannelKind,
    /// The process that attached it, or is connected to it.
    pub process: Option<i32>,
    /// That process's user id.
    pub user: u32,
    /// The path of a static endpoint's socket, or the name of its pipe.
    #[serde(rename = "fixture")]
    pub static_endpoint: Option<String>,
    /// How many claims it has.
    pub claims: usize,
    /// The frames that the switch has taken from it and given to it.
    pub frames: Traffic,
    /// Those from it that the switch refused, and those for it that its channel did not take.
    pub dropped: Traffic,
}

/// An entry of the table of flows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowStatus {
    /// The IP protocol.
    pub protocol: Protocol,
    /// This host's end. An echo has its identifier for a port, and other protocols 0.
    pub local: SocketAddr,
    /// The peer's end.
    pub remote: SocketAddr,
    /// Who gets its packets.
    pub owner: LinkName,
    /// The owner's user id.
    pub user: u32,
    /// `unanswered`, `established` or `closed`.
    pub state: String,
    /// In how many seconds it ends, if nothing more happens.
    pub expires: u32,
}

/// A packet that might come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PacketQuery {
    /// Its IP protocol.
    pub protocol: Protocol,
    /// Its source address.
    pub source: IpAddr,
    /// Its source port, or 0.
    #[serde(default)]
    pub source_port: u16,
    /// Its destination address.
    pub destination: IpAddr,
    /// Its destination port, or 0.
    #[serde(default)]
    pub destination_port: u16,
}

impl From<&PacketQuery> for Tuple {
    /// Its flow, if it comes to this host.
    fn from(question: &PacketQuery) -> Self {
        Self {
            protocol: question.protocol.0,
            local: question.destination,
            local_port: question.destination_port,
            remote: question.source,
            remote_port: question.source_port,
        }
    }
}

/// What would become of that packet on one interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Explanation {
    /// The interface's name.
    pub interface: String,
    /// The link that it would come from.
    pub from: LinkName,
    /// `forward`, `answer`, `refuse` or `drop`.
    pub verdict: String,
    /// The links that would get it, or the answer.
    pub to: Vec<LinkName>,
    /// What it would be counted as among the drops.
    pub dropped_as: Option<String>,
    /// Why, for people.
    pub rule: String,
}
