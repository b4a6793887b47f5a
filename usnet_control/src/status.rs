//! What the daemon reports about itself, its endpoints, claims and flows, and a queried packet.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use usnet_packet::host::Interface;
use usnet_packet::{Side, Tuple};

use crate::{CaptureCounts, ChannelKind, Claim, LinkName, Protocol};

/// The state of the daemon.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The daemon's release.
    pub release: String,
    /// Seconds since this forwarder started. All counters start from then.
    pub uptime: u64,
    /// The process id of the supervisor.
    #[serde(rename = "keeper")]
    pub supervisor: u32,
    /// The process id of the forwarder.
    pub forwarder: u32,
    /// The user id of the forwarder.
    pub user: u32,
    /// The forwarder's sandbox.
    pub confinement: Confinement,
    /// What becomes of the interfaces if the daemon is killed: `shield`, `open` or `closed`.
    pub on_crash: String,
    /// How often this supervisor has had to replace its forwarder.
    pub crashes: u64,
    /// The number of attached relays, including those that only finish their connections.
    #[serde(default)]
    pub relays: usize,
    /// Whether the connections that the kernel begins go through the relay.
    #[serde(default)]
    pub relay_outgoing: bool,
    /// The number of worker threads.
    pub workers: usize,
    /// The number of flows in the table, which all interfaces share.
    pub flows: usize,
    /// The number of services' TCP connections and UDP flows that the switch tracks, including
    /// recently closed ones.
    #[serde(default)]
    pub connections: usize,
    /// One entry for each interface.
    pub interfaces: Vec<InterfaceStatus>,
    /// The requests on `--prototype-socket`, counted by outcome. Empty without that socket.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prototype: BTreeMap<String, u64>,
    /// The counters of all captures so far.
    pub capture: CaptureCounts,
}

/// The sandboxing that is in force on the forwarder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    /// Whether it has dropped all capabilities.
    pub no_capabilities: bool,
    /// Whether `PR_SET_NO_NEW_PRIVS` is set.
    pub no_new_privileges: bool,
    /// Whether its system calls are filtered.
    pub seccomp: bool,
    /// The Landlock ABI version that denies it all files, if the kernel has Landlock.
    pub landlock: Option<u8>,
}

/// The state of one interface's switch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct InterfaceStatus {
    #[serde(flatten)]
    pub interface: Interface,
    /// The backend's name; `none` while the interface is gone.
    pub backend: String,
    /// The number of queues on the NIC link.
    pub queues: usize,
    pub endpoints: usize,
    pub claims: usize,
    /// Frames to and from `nic`, `host` and `endpoints`.
    pub frames: BTreeMap<String, Traffic>,
    /// The pings, and the packets for closed ports, that the switch has answered itself.
    pub answered: u64,
    /// Dropped frames, by reason.
    pub dropped: BTreeMap<String, u64>,
}

/// Frames that the switch has moved on one kind of link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Frames that the switch received from the link.
    pub received: u64,
    /// Frames that the switch sent on the link.
    pub sent: u64,
}

/// A claim and who has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// The claim.
    #[serde(flatten)]
    pub claim: Claim,
    /// The last port, if the claim is for a range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_port: Option<u16>,
    /// The number of the endpoint; none for the kernel.
    pub endpoint: Option<u32>,
    /// The kind of the endpoint's channel.
    pub channel: Option<ChannelKind>,
    /// The process that attached the endpoint; none for a static endpoint.
    pub process: Option<i32>,
    /// That process's user id.
    pub user: u32,
    /// Where the operator set this claim, if no endpoint made it: `configuration` or `usnetctl`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub granted_by: Option<String>,
    /// Whether the kernel has it through the relay.
    #[serde(
        rename = "relayed",
        default,
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub is_relayed: bool,
}

/// An attached stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct EndpointStatus {
    /// The endpoint's number. It is reused after the endpoint detaches.
    pub endpoint: u16,
    pub interface: String,
    pub channel: ChannelKind,
    /// The process that attached the endpoint, or that is connected to a static endpoint.
    pub process: Option<i32>,
    /// That process's user id.
    pub user: u32,
    /// The path of a static endpoint's socket, or the name of its pipe.
    #[serde(rename = "fixture")]
    pub static_endpoint: Option<String>,
    /// Set if it is a relay's endpoint on this side.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relay: Option<Side>,
    pub claims: usize,
    /// The frames that the switch has received from the endpoint and sent to it.
    pub frames: Traffic,
    /// `received` counts frames from the endpoint that the switch refused. `sent` counts frames to
    /// the endpoint that found its channel full.
    pub dropped: Traffic,
    /// Set if the endpoint can be inspected: the lowest number among its stack's endpoints. A stack has
    /// one on each interface, and all give the same answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_endpoint: Option<u16>,
    /// The stack's [counters](crate::COUNTERS), as it last reported them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: BTreeMap<String, u64>,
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

/// A hypothetical packet, for [`Request::Explain`](crate::Request::Explain). A port may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct PacketQuery {
    pub protocol: Protocol,
    pub source: IpAddr,
    #[serde(default)]
    pub source_port: u16,
    pub destination: IpAddr,
    #[serde(default)]
    pub destination_port: u16,
}

impl From<&PacketQuery> for Tuple {
    /// The packet's flow, with its destination as the local end.
    fn from(query: &PacketQuery) -> Self {
        let local = (query.destination, query.destination_port);
        Self::new(query.protocol.0, local, (query.source, query.source_port))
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
    /// Where a listener must be to get the packet, after any redirection by the host's firewall.
    /// `None` if the packet belongs to a flow or a connection.
    #[serde(default)]
    pub listener: Option<std::net::SocketAddr>,
    /// The rule that decides, as a sentence for people.
    pub rule: String,
}
