//! The daemon's listings of endpoints and flows, and its explanation of a hypothetical packet.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use usnet_packet::Tuple;

use crate::{ChannelKind, LinkName, Protocol, Traffic};

/// An attached stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndpointStatus {
    /// The endpoint's number. It is reused after the endpoint detaches.
    pub endpoint: u16,
    /// The interface that it is on.
    pub interface: String,
    /// The kind of its channel.
    pub channel: ChannelKind,
    /// The process that attached the endpoint, or that is connected to a static endpoint.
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
    /// The endpoint's frames that the switch refused (`received`), and the frames for it that its
    /// channel had no room for (`sent`).
    pub dropped: Traffic,
}

/// An entry of the table of flows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowStatus {
    /// The IP protocol.
    pub protocol: Protocol,
    /// This host's end. For an echo the port is the identifier; for a protocol without ports it is
    /// 0.
    pub local: SocketAddr,
    /// The peer's end.
    pub remote: SocketAddr,
    /// The link that gets the flow's packets.
    pub owner: LinkName,
    /// The owner's user id.
    pub user: u32,
    /// `unanswered`, `established` or `closed`.
    pub state: String,
    /// The seconds until the flow expires if no more packets come.
    pub expires: u32,
}

/// A hypothetical packet, for [`Request::Explain`](crate::Request::Explain).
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
    /// The packet's flow, if it is coming to this host.
    fn from(query: &PacketQuery) -> Self {
        Self {
            protocol: query.protocol.0,
            local: query.destination,
            local_port: query.destination_port,
            remote: query.source,
            remote_port: query.source_port,
        }
    }
}

/// What the switch would do with a [`PacketQuery`] on one interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Explanation {
    /// The interface's name.
    pub interface: String,
    /// The link that the packet would come from.
    pub from: LinkName,
    /// `forward`, `answer`, `refuse` or `drop`.
    pub verdict: String,
    /// The links that would get the packet, or the switch's reply to it.
    pub to: Vec<LinkName>,
    /// The drop counter that the packet would increment.
    pub dropped_as: Option<String>,
    /// The rule that decides, as a sentence for people.
    pub rule: String,
}
