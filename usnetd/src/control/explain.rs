//! Answers `usnetctl explain`: what the switch and the host's firewall would do with a packet.

use std::time::Duration;

use usnet_control::{Code, Explanation, PacketQuery, Refusal, Reply};
use usnet_packet::host::Interface;
use usnet_packet::probe::Kind;
use usnet_packet::{Mac, Tuple, protocol};

use super::registry::Registry;
use super::supervisor_client::OrRefusal;
use crate::dataplane::{Decision, Denial, Worker, Workers};
use crate::permits::Origin;
use crate::switch::{
    Action, Cause, Direction, DropReason, FirewallQuery, InterfaceId, Link, Prediction,
};

/// The source MAC address of an inbound probe, since there is no real frame to take one from.
const PEER_MAC: Mac = [2, 0, 0, 0, 0, 0];
/// Only a safeguard: a query to the firewall times out by itself much sooner.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// Explains the packet for each open interface. `viewer` is the uid of the client that asks.
pub(super) fn explain(registry: &Registry, packet: PacketQuery, viewer: u32) -> OrRefusal<Reply> {
    if packet.source.is_ipv4() != packet.destination.is_ipv4() {
        let why = "the source and the destination are of different IP versions";
        return Err(Refusal::new(Code::Invalid, why));
    }
    let explain_on = |(id, interface)| {
        let explainer = Explainer {
            workers: &registry.workers,
            id,
            interface,
            viewer,
        };
        explainer.explain(packet)
    };
    let explanations = registry.interfaces.open().map(explain_on).collect();
    Ok(Reply::Explanations { explanations })
}

struct Explainer<'a> {
    workers: &'a Workers,
    id: InterfaceId,
    interface: &'a Interface,
    viewer: u32,
}

impl Explainer<'_> {
    fn explain(&self, mut packet: PacketQuery) -> Explanation {
        let prediction = self.predict(packet);
        let (from, query) = (
            prediction.from,
            self.firewall_query(Tuple::from(&packet), &prediction),
        );
        let is_new = !matches!(prediction.cause, Cause::Flow(_) | Cause::Connection(_));
        let (mut action, mut rule) = (prediction.action, describe(prediction.cause, self.viewer));
        if query.is_some() && self.viewer != 0 {
            // Only root may probe: the firewall logs and rate-limits a probe as if the peer had sent it.
            rule += ", if the host firewall agrees; root can ask that";
        } else if let Some(query) = query {
            match self.ask_firewall(query) {
                Ok(admission) if from == Link::Nic && admission.translation.is_some() => {
                    let (address, port) = (admission.tuple.local, admission.tuple.local_port);
                    (packet.destination, packet.destination_port) = (address, port);
                    let redirected = self.predict(packet);
                    let then = describe(redirected.cause, self.viewer);
                    rule = format!("the host firewall redirects it to port {port}, and {then}");
                    action = redirected.action;
                }
                Ok(_) => {}
                Err(denial) => (action, rule) = explain_denial(denial),
            }
        }
        let (verdict, to, dropped) = match action {
            Action::Forward(to) => ("forward", to, None),
            Action::Answer { refuses: true } => {
                ("refuse", vec![from], Some(DropReason::Unsolicited))
            }
            Action::Answer { refuses: false } => ("answer", vec![from], None),
            Action::Reject => ("refuse", vec![from], Some(DropReason::HostFirewall)),
            Action::Drop(reason) => ("drop", Vec::new(), Some(reason)),
        };
        Explanation {
            interface: self.interface.name.clone(),
            from: from.into(),
            verdict: verdict.into(),
            to: to.into_iter().map(Into::into).collect(),
            dropped_as: dropped.map(|reason| reason.name().into()),
            listener: is_new.then_some((packet.destination, packet.destination_port).into()),
            rule,
        }
    }

    /// Asks all workers, and prefers the prediction of the worker that has a flow for the packet.
    fn predict(&self, packet: PacketQuery) -> Prediction {
        let (workers, id, viewer) = (self.workers, self.id, self.viewer);
        let each = workers.each(move |it, now| it.switch().explain(id, &packet, viewer, now));
        let best = each.min_by_key(|it| !matches!(it.cause, Cause::Flow(_) | Cause::Connection(_)));
        best.expect("there is a worker")
    }

    /// The query that a real packet would cause, if any.
    fn firewall_query(&self, inbound: Tuple, prediction: &Prediction) -> Option<FirewallQuery> {
        let (tuple, direction, service) = match (prediction.from, &prediction.action) {
            _ if matches!(prediction.cause, Cause::Flow(_)) => return None,
            // The kernel applies its rules to the relay's packets by itself.
            _ if matches!(prediction.cause, Cause::Claim(.., Link::Relay)) => return None,
            (Link::Kernel, _) => return None,
            (Link::Nic, Action::Drop(DropReason::Martian | DropReason::NoKernel)) => return None,
            (Link::Nic, Action::Forward(to)) => {
                let service = *to.iter().find(|&&link| link != Link::Kernel)?;
                (inbound, Direction::Inbound, Some(service))
            }
            (Link::Nic, _) => (inbound, Direction::Inbound, None),
            (sender, _) => (inbound.reversed(), Direction::Outbound, Some(sender)),
        };
        let kind = match (tuple.protocol, direction) {
            (protocol::TCP, _) => Kind::Syn,
            (protocol::UDP, _) => Kind::Udp,
            (protocol::ICMP | protocol::ICMPV6, Direction::Inbound) => Kind::Echo,
            _ => return None,
        };
        self.workers.one(self.owner_of(tuple), move |worker, now| {
            let switch = worker.switch();
            let query = (switch.topology).firewall_query(tuple, direction, kind, service);
            query.filter(|_| !switch.connections.is_established(&tuple, now))
        })
    }

    fn owner_of(&self, flow: Tuple) -> usize {
        self.workers
            .one(0, move |worker, _| worker.switch().worker_of(&flow))
    }

    fn ask_firewall(&self, query: FirewallQuery) -> Decision {
        let (id, macs) = (self.id, [self.interface.mac, PEER_MAC]);
        let ask = move |worker: &mut Worker, _| worker.query_firewall(id, query, macs);
        let channel = self.workers.one(self.owner_of(query.tuple), ask);
        let decision = channel.recv_timeout(MAX_WAIT);
        decision.unwrap_or(Err(Denial::Dropped))
    }
}

fn explain_denial(denial: Denial) -> (Action, String) {
    let dropped = Action::Drop(DropReason::HostFirewall);
    let by_route = "the host firewall: a route bans that peer, or an IPsec policy covers it";
    match denial {
        Denial::Dropped => (dropped, "the host firewall drops it".into()),
        Denial::Forbidden => (dropped, by_route.into()),
        _ => (Action::Reject, "the host firewall rejects it".into()),
    }
}

fn describe(cause: Cause, viewer: u32) -> String {
    match cause {
        Cause::Flow(flow) => format!(
            "it belongs to the flow {} {} with {} ({}; ends in {} s if idle)",
            flow.protocol, flow.local, flow.remote, flow.state, flow.expires
        ),
        Cause::Claim(claim, origin, link) => match origin {
            Some(Origin::Configuration) if link == Link::Relay => {
                format!("the configuration relays {claim} to the kernel")
            }
            Some(Origin::Usnetctl) if link == Link::Relay => {
                format!("usnetctl has allowed {claim} through the relay")
            }
            Some(Origin::Configuration) => format!("the configuration allows {claim}"),
            Some(Origin::Usnetctl) => format!("usnetctl has allowed {claim}"),
            // The claim may name a peer, which is not for other users to see.
            None if viewer != 0 => format!("{link} has claimed that port"),
            None => format!("{link} has claimed {claim}"),
        },
        Cause::Connection(link) => format!("it belongs to a connection of {link}"),
        Cause::Other(text) => text.into(),
    }
}
