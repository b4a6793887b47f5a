//! Predicts the verdict on a well-formed packet for `usnetctl explain`, without changing anything.
//!
//! It assumes that a flow's packet is within the window, that any other packet is a SYN, a datagram or a
//! ping, and that the grace period is over. A test compares predictions with real verdicts.

use usnet_control::FlowStatus;
use usnet_packet::protocol::{ICMP, ICMPV6, TCP, UDP};
use usnet_packet::{Side, Tuple};

use super::claims::Scope;
use super::connections::Connections;
use super::flows::Flows;
use super::topology::Topology;
use super::{DropReason, InterfaceId, Link, Seconds};
use crate::permits::Origin;
use crate::port_map::PortRange;

/// What would become of a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prediction {
    /// The link that the packet would come from.
    pub from: Link,
    /// What the switch would do with it.
    pub action: Action,
    /// The flow, claim or rule that decides the action.
    pub cause: Cause,
}

/// A predicted verdict.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The packet would go to these links.
    Forward(Vec<Link>),
    /// The switch would answer it.
    Answer {
        /// Whether the answer says that the port is closed.
        refuses: bool,
    },
    /// The host's firewall would reject it. Only the forwarder, which can ask, predicts this.
    Reject,
    /// It would be dropped.
    Drop(DropReason),
}

/// What decides an [`Action`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The packet belongs to this flow.
    Flow(FlowStatus),
    /// The packet belongs to a TCP connection of this endpoint.
    Connection(Link),
    /// This link's claim covers the packet. The origin is set if it is a grant.
    Claim(PortRange, Option<Origin>, Link),
    /// Anything else, in words.
    Other(&'static str),
}

pub(crate) struct Predictor<'a> {
    pub(crate) topology: &'a Topology,
    pub(crate) flows: &'a Flows,
    pub(crate) connections: &'a Connections,
    pub(crate) interface: InterfaceId,
    pub(crate) viewer: u32,
    pub(crate) now: Seconds,
}

impl Predictor<'_> {
    /// `tuple` has the packet's destination as its local end.
    pub(crate) fn predict(&self, tuple: Tuple) -> Prediction {
        let is_local = |address| self.topology.is_local(self.interface, address);
        let (from, (mut action, mut cause)) = if is_local(tuple.remote) && !is_local(tuple.local) {
            self.leaving(&tuple.reversed())
        } else {
            (Link::Nic, self.arriving(&tuple))
        };
        if action == Action::Forward(vec![Link::Relay]) {
            let side = if from == Link::Nic {
                Side::Wire
            } else {
                Side::Kernel
            };
            action = match self.topology[self.interface].relay[side] {
                Some(relay) => Action::Forward(vec![Link::Endpoint(relay)]),
                None => Action::Drop(DropReason::NoRelay),
            };
        }
        let needs_kernel = from == Link::Kernel || action == Action::Forward(vec![Link::Kernel]);
        if needs_kernel && !self.topology.kernel_enabled {
            action = Action::Drop(DropReason::NoKernel);
            cause = Cause::Other("--no-host-rings cuts the kernel off");
        }
        Prediction {
            from,
            action,
            cause,
        }
    }

    /// The flow, or else the endpoint's live TCP connection.
    fn flow(&self, tuple: &Tuple) -> Option<(Link, Cause)> {
        self.entry_in_flows(tuple).or_else(|| {
            let slot = self
                .connections
                .find(tuple, self.now)
                .filter(|_| tuple.protocol == TCP)?;
            let connection = &self.connections.table[slot];
            let owner = Link::Endpoint(self.connections.owner(
                slot,
                self.topology,
                self.interface,
            )?);
            let is_own = connection.user == self.viewer && connection.relay.is_none();
            (connection.is_live() && (is_own || self.viewer == 0))
                .then_some((owner, Cause::Connection(owner)))
        })
    }

    fn entry_in_flows(&self, tuple: &Tuple) -> Option<(Link, Cause)> {
        let flow = self.flows.peek(tuple, self.interface, self.now)?;
        (flow.is_visible_to(self.viewer) && !flow.is_stale(self.topology, self.interface, tuple))
            .then(|| (flow.owner, Cause::Flow(flow.status(tuple, self.now))))
    }

    /// The most specific claim for `tuple`, unless it is wider than `widest`.
    fn claim(&self, tuple: &Tuple, widest: Scope) -> Option<(Link, Cause)> {
        let claim = self.topology.claim_for(self.interface, tuple)?;
        let (range, origin) = self.topology[self.interface].claims.source(tuple, claim);
        let link = claim.pick(tuple).link;
        (claim.shape.scope <= widest).then_some((link, Cause::Claim(range, origin, link)))
    }

    /// The stack that may send on `tuple`, and where its packet goes.
    fn leaving(&self, tuple: &Tuple) -> (Link, (Action, Cause)) {
        let to = |link| Action::Forward(vec![link]);
        if self.connections.is_relayed(tuple, self.now)
            && let Some((relay, cause)) = self.flow(&tuple.reversed())
        {
            return (Link::Kernel, (to(relay), cause));
        }
        let claim = || {
            self.claim(tuple, Scope::Port)
                .filter(|it| it.0 != Link::Relay)
        };
        let is_relayed = self.topology.relays_outgoing && tuple.protocol == TCP;
        let (next, why) = match self.flow(tuple).or_else(claim) {
            None | Some((Link::Kernel, Cause::Claim(..))) if is_relayed => (
                Link::Relay,
                "the connections that the kernel begins go through the relay",
            ),
            Some((sender, cause)) => return (sender, (to(Link::Nic), cause)),
            None => (
                Link::Nic,
                "nobody has claimed that port, so the kernel sends it and starts a flow",
            ),
        };
        (Link::Kernel, (to(next), Cause::Other(why)))
    }

    fn arriving(&self, tuple: &Tuple) -> (Action, Cause) {
        const UNSOLICITED: Action = Action::Drop(DropReason::Unsolicited);
        const REFUSE: Action = Action::Answer { refuses: true };
        let host = &self.topology.host;
        let icmp = if tuple.local.is_ipv4() { ICMP } else { ICMPV6 };
        let (action, why) = if host.is_martian(tuple.remote, tuple.local) {
            let why = "no packet from the wire can have those addresses";
            (Action::Drop(DropReason::Martian), why)
        } else if host.is_group(tuple.local) {
            let claims = &self.topology[self.interface].claims;
            let mut members = Vec::from_iter(claims.group_members(tuple));
            members.sort_unstable();
            members.dedup();
            if members.is_empty() || tuple.protocol == TCP {
                let why = "nobody has claimed that port for multicast or broadcast";
                (UNSOLICITED, why)
            } else {
                let why = "each receiver has a claim that covers the group";
                (Action::Forward(members), why)
            }
        } else if let Some((to, cause)) = self.flow(tuple).or_else(|| self.claim(tuple, Scope::Any))
        {
            return (Action::Forward(vec![to]), cause);
        } else if !self.topology.is_local(self.interface, tuple.local) {
            let why = "no flow matches it, and the destination is not on this host";
            (UNSOLICITED, why)
        } else if self.topology.is_silent {
            let why = "no flow and no claim matches it, and the switch is silent";
            (UNSOLICITED, why)
        } else if tuple.protocol == TCP {
            (
                REFUSE,
                "no flow and no claim matches it, so it gets a reset",
            )
        } else if tuple.protocol == UDP {
            let why = "no flow and no claim matches it, so it gets \"port unreachable\"";
            (REFUSE, why)
        } else if tuple.protocol == icmp {
            let why = "nobody has claimed pings, so the switch replies";
            (Action::Answer { refuses: false }, why)
        } else {
            (UNSOLICITED, "no flow and no claim matches it")
        };
        (action, Cause::Other(why))
    }
}
