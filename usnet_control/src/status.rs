//! What the daemon reports about itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use usnet_packet::host::Interface;

use crate::{CaptureCounts, ChannelKind, Claim};

/// The state of the daemon.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The daemon's release.
    pub release: String,
    /// Seconds since this forwarder began, and with it all counts.
    pub uptime: u64,
    /// The process id of the supervisor.
    #[serde(rename = "keeper")]
    pub supervisor: u32,
    /// The process id of the forwarder.
    pub forwarder: u32,
    /// The user id of the forwarder.
    pub user: u32,
    /// What the forwarder is confined by.
    pub confinement: Confinement,
    /// What becomes of the interfaces if the daemon is killed: `shield`, `open` or `closed`.
    pub on_crash: String,
    /// How often this supervisor has had to replace its forwarder.
    pub crashes: u64,
    /// The threads that forward.
    pub workers: usize,
    /// The flows in the table, which all interfaces share.
    pub flows: usize,
    /// The TCP connections and UDP flows of services that the switch knows, lately closed ones too.
    #[serde(default)]
    pub connections: usize,
    /// One entry for each interface.
    pub interfaces: Vec<InterfaceStatus>,
    /// What came of the datagrams on the prototype's socket, if that is open.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prototype: BTreeMap<String, u64>,
    /// The frames of all captures so far.
    pub capture: CaptureCounts,
}

/// What keeps the forwarder from the rest of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    /// Whether it has no capability.
    pub no_capabilities: bool,
    /// Whether it can gain no privilege.
    pub no_new_privileges: bool,
    /// Whether its system calls are filtered.
    pub seccomp: bool,
    /// The version of Landlock that keeps it from all files, if the kernel has one.
    pub landlock: Option<u8>,
}

/// The state of one interface's switch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// If it is for a range of ports, the last of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_port: Option<u16>,
    /// The number of the endpoint; none for the kernel.
    pub endpoint: Option<u32>,
    /// The kind of its channel.
    pub channel: Option<ChannelKind>,
    /// The process that attached it; none if the configuration did.
    pub process: Option<i32>,
    /// That process's user id.
    pub user: u32,
    /// `configuration` or `usnetctl`, if the operator has set it aside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub granted_by: Option<String>,
}
