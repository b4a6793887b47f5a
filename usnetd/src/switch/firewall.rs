//! What the switch and the forwarder tell each other about the host's firewall.
//!
//! The switch returns a [`FirewallQuery`] for a new flow. The forwarder holds the frame, asks the
//! kernel with a probe, gives the switch an [`Admission`], and has the frame classified again.

use serde::{Deserialize, Serialize};
use usnet_packet::probe::Kind;
use usnet_packet::{Mac, Tuple};

/// Which of the host's rules apply to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Direction {
    /// The input rules.
    Inbound,
    /// The output rules.
    Outbound,
}

/// A packet that may pass only if the host's firewall admits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FirewallQuery {
    /// The packet's tuple, before any NAT.
    pub tuple: Tuple,
    /// Whether the packet arrives or leaves.
    pub direction: Direction,
    /// The kind of probe to ask with.
    pub kind: Kind,
    /// The uid and gid of the endpoint that sends or would receive the packet, if there is one.
    pub credentials: Option<(u32, u32)>,
    /// Whether the sender is known to hold the source port. A sender without a claim is checked only
    /// when the frame is classified again.
    pub sender_verified: bool,
    /// Whether the packet starts a flow to an endpoint's port that is also open to the kernel.
    pub is_open_to_kernel: bool,
}

/// How the host's NAT rules change a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Translation {
    /// The tuple on the wire.
    pub wire: Tuple,
    /// The destination MAC address, if NAT has changed the route.
    pub next_hop: Option<Mac>,
}

/// The firewall's permission for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    /// The tuple as the endpoint sees it.
    pub tuple: Tuple,
    /// The kind of probe that passed.
    pub kind: Kind,
    /// What NAT does to the flow.
    pub translation: Option<Translation>,
    /// Whether the probe left a conntrack entry, which the switch must delete in the end.
    pub in_conntrack: bool,
}

impl Admission {
    /// The tuple that the flow has on the wire.
    pub fn wire_tuple(&self) -> Tuple {
        self.translation.map_or(self.tuple, |nat| nat.wire)
    }
}

/// A message from a switch to conntrack, or to the switch of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FirewallEvent {
    /// Delete the conntrack entry with this wire tuple.
    DeleteConntrack(Tuple),
    /// Extend the timeout of the conntrack entry with this wire tuple.
    RefreshConntrack(Tuple),
    /// The worker of the first tuple (the wire's) must translate it to the second (the endpoint's).
    AddNatAlias(Tuple, Tuple),
    /// Undoes `AddNatAlias`.
    RemoveNatAlias(Tuple, Tuple),
    /// The frames that the worker classifies next have this permission.
    Admit(Admission),
}
