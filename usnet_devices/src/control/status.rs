//! What the daemon reports about itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ChannelKind, Claim, Interface};

/// The state of the daemon.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The daemon's release.
    pub release: String,
    /// Seconds since forwarding began.
    pub uptime: u64,
    /// The process id of the keeper.
    pub keeper: u32,
    /// The process id of the forwarder.
    pub forwarder: u32,
    /// The user id of the forwarder.
    pub user: u32,
    /// The flows in the table, which all interfaces share.
    pub flows: usize,
    /// One entry for each interface.
    pub interfaces: Vec<InterfaceStatus>,
    /// What came of the datagrams on the prototype's socket, if that is open.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prototype: BTreeMap<String, u64>,
    /// Frames `written` to the capture file and `lost` on the way, if there is one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capture: BTreeMap<String, u64>,
}

/// The state of one interface's switch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InterfaceStatus {
    /// Which interface.
    #[serde(flatten)]
    pub interface: Interface,
    /// The backend's name; `none` while the interface is gone.
    pub backend: String,
    /// The NIC link's queues.
    pub queues: usize,
    /// The attached endpoints.
    pub endpoints: usize,
    /// The claims in force.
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
    /// Taken from it.
    pub received: u64,
    /// Given to it.
    pub sent: u64,
}

/// A claim and who has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// The claim.
    #[serde(flatten)]
    pub claim: Claim,
    /// The number of the endpoint; none for the kernel.
    pub endpoint: Option<u32>,
    /// The kind of its channel.
    pub channel: Option<ChannelKind>,
    /// The process that attached it; none if the configuration did.
    pub process: Option<i32>,
    /// That process's user id.
    pub user: u32,
}
