//! What would become of a well-formed packet, without anything being changed.
//!
//! On a flow it is taken to fit that flow, and otherwise to begin an exchange: a SYN, or a ping. The
//! switch is taken to have settled. The tests hold this against the verdicts on real frames.

use usnet_control::{FlowStatus, PacketQuery};
use usnet_packet::{Tuple, protocol};

use super::claims::Scope;
use super::{DropReason, InterfaceId, Link, Seconds, Switch};
use crate::permits::Origin;
use crate::port_map::PortRange;

/// What the switch would do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// It would go to these links.
    Forward(Vec<Link>),
    /// The switch would answer it.
    Answer {
        /// Whether to say that the port is closed.
        refuses: bool,
    },
    /// The host's firewall would have it answered with an error. The switch alone never says so.
    Reject,
    /// It would go nowhere.
    Drop(DropReason),
}

/// What decides that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It belongs to this flow.
    Flow(FlowStatus),
    /// This link's claim covers it, or a grant with this origin.
    Claim(PortRange, Option<Origin>, Link),
    /// Anything else, in words.
    Other(&'static str),
}

/// The link that a packet would come from, what would become of it, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prediction {
    /// The link that the packet would come from.
    pub from: Link,
    /// What the switch would do with it.
    pub action: Action,
    /// Why.
    pub cause: Cause,
}

impl Switch {
    /// Flows that `viewer` may not see are left out of account.
    pub fn explain(
        &self,
        interface: InterfaceId,
        question: &PacketQuery,
        viewer: u32,
        now: Seconds,
    ) -> Prediction {
        let arriving = Tuple::from(question);
        let flow = |tuple: &Tuple| {
            let flow = self.flows.peek(tuple, interface, now)?;
            let counts = flow.is_shown_to(viewer) && !self.is_superseded(flow, tuple, interface);
            counts.then(|| (flow.owner, Cause::Flow(flow.status(tuple, now))))
        };
        let leaves = self.is_here(interface, question.source)
            && !self.is_here(interface, question.destination);
        let (from, (fate, ground)) = if leaves {
            let tuple = arriving.reversed();
            let (from, ground) = flow(&tuple).unwrap_or_else(|| self.sender(interface, &tuple));
            (from, (Action::Forward(vec![Link::Nic]), ground))
        } else {
            (Link::Nic, self.receiver(interface, &arriving, flow))
        };
        let needs_kernel = from == Link::Host || fate == Action::Forward(vec![Link::Host]);
        let (action, cause) = match needs_kernel && !self.settings.kernel {
            true => (
                Action::Drop(DropReason::NoKernel),
                Cause::Other("the kernel takes no part"),
            ),
            false => (fate, ground),
        };
        Prediction {
            from,
            action,
            cause,
        }
    }

    fn claimant(&self, interface: InterfaceId, tuple: &Tuple) -> Option<(Link, Scope, Cause)> {
        let found = self.lookup(interface, tuple)?;
        let (range, origin) = self.claims(interface).describe(tuple, found);
        let link = found.pick(tuple).link;
        Some((link, found.scope, Cause::Claim(range, origin, link)))
    }

    /// The stack that may send on a tuple which has no flow.
    fn sender(&self, interface: InterfaceId, tuple: &Tuple) -> (Link, Cause) {
        match self.claimant(interface, tuple) {
            Some((link, Scope::Port, ground)) => (link, ground),
            _ => (
                Link::Host,
                Cause::Other("nobody has claimed that port, so it starts a flow of the kernel's"),
            ),
        }
    }

    fn receiver(
        &self,
        interface: InterfaceId,
        tuple: &Tuple,
        flow: impl Fn(&Tuple) -> Option<(Link, Cause)>,
    ) -> (Action, Cause) {
        let unsolicited = |why| (Action::Drop(DropReason::Unsolicited), Cause::Other(why));
        let to_group = self.host.is_group(tuple.local);
        if self.is_martian(tuple.remote, tuple.local, to_group) {
            let why = "no packet from the wire can have those addresses";
            return (Action::Drop(DropReason::Martian), Cause::Other(why));
        }
        if to_group {
            let members = self.claims(interface).members(tuple);
            let mut members = Vec::from_iter(members.filter(|_| tuple.protocol != protocol::TCP));
            members.sort_unstable();
            members.dedup();
            return match members.is_empty() {
                true => unsolicited("nobody has claimed that port for a group's packets"),
                false => (
                    Action::Forward(members),
                    Cause::Other("each has a claim that covers the group"),
                ),
            };
        }
        let claimant = || {
            self.claimant(interface, tuple)
                .map(|(link, _, ground)| (link, ground))
        };
        if let Some((link, ground)) = flow(tuple).or_else(claimant) {
            return (Action::Forward(vec![link]), ground);
        }
        let answer = |refuses, why| (Action::Answer { refuses }, Cause::Other(why));
        let echo = match tuple.local.is_ipv4() {
            true => protocol::ICMP,
            false => protocol::ICMPV6,
        };
        match tuple.protocol {
            _ if !self.is_here(interface, tuple.local) => {
                unsolicited("no flow has it, and the destination is no address of this host's")
            }
            _ if self.settings.silent => {
                unsolicited("no flow and no claim has it, and the switch is silent")
            }
            protocol::TCP => answer(true, "no flow and no claim has it, so it gets a reset"),
            protocol::UDP => answer(
                true,
                "no flow and no claim has it, so it gets \"port unreachable\"",
            ),
            other if other == echo => {
                answer(false, "nobody has claimed pings, so the switch replies")
            }
            _ => unsolicited("no flow and no claim has it"),
        }
    }
}
