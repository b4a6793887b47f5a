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
    /// The requests on the prototype's socket, counted by outcome. Empty if that socket is not
    /// open.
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
pub struct InterfaceStatus {
    /// Which interface.
    #[serde(flatten)]
    pub interface: Interface,
    /// The backend's name; `none` while the interface is gone.
    pub backend: String,
    /// The number of queues on the NIC link.
    pub queues: usize,
    /// The number of attached endpoints.
    pub endpoints: usize,
    /// The number of claims.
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
    /// The kind of its channel.
    pub channel: Option<ChannelKind>,
    /// The process that attached the endpoint; none for a static endpoint.
    pub process: Option<i32>,
    /// That process's user id.
    pub user: u32,
    /// `configuration` or `usnetctl`, if the claim is a rule of the operator's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub granted_by: Option<String>,
}
