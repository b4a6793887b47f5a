//! Answers `usnetctl explain`: what the switch and the host's firewall would do with a packet.

use std::time::Duration;

use usnet_control::{Code, Explanation, PacketQuery, Refusal, Reply};
use usnet_packet::host::Interface;
use usnet_packet::probe::Kind;
use usnet_packet::{Mac, Tuple, protocol};

use super::registry::Registry;
use crate::dataplane::{Decision, Denial, Workers};
use crate::permits::Origin;
use crate::switch::{
    Action, Cause, Direction, DropReason, FirewallQuery, InterfaceId, Link, Prediction,
};

/// The source address of an inbound probe, since there is no real frame to take one from.
const PEER_MAC: Mac = [2, 0, 0, 0, 0, 0];
/// Only a safeguard: a query to the firewall times out by itself much sooner.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// Explains the packet for each open interface. `viewer` is the uid of the client that asks.
pub(super) fn explain(
    registry: &Registry,
    packet: PacketQuery,
    viewer: u32,
) -> Result<Reply, Refusal> {
    if packet.source.is_ipv4() != packet.destination.is_ipv4() {
        let why = "the source and the destination are of different IP versions";
        return Err(Refusal::new(Code::Invalid, why));
    }
    let workers = registry.workers();
    let explain_on = |(id, interface): (InterfaceId, &Interface)| {
        let prediction = predict(workers, id, packet, viewer);
        let query = firewall_query(workers, &packet, &prediction);
        let Prediction {
            from,
            action,
            cause,
        } = prediction;
        let rule = describe(cause, viewer);
        let (action, rule) = match query {
            None => (action, rule),
            // A probe counts against rate limits and can be logged in the peer's name.
            Some(_) if viewer != 0 => (
                action,
                rule + ", if the host firewall agrees; root can ask that",
            ),
            Some(query) => match ask_firewall(workers, id, interface.mac, query) {
                Ok(admission) if from == Link::Nic && admission.translation.is_some() => {
                    explain_redirect(workers, id, packet, admission.tuple)
                }
                Ok(_) => (action, rule),
                Err(denial) => explain_denial(denial),
            },
        };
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
            interface: interface.name.clone(),
            from: from.into(),
            verdict: verdict.into(),
            to: to.into_iter().map(Into::into).collect(),
            dropped_as: dropped.map(|reason| reason.name().into()),
            rule,
        }
    };
    let explanations = registry.interfaces().open().map(explain_on).collect();
    Ok(Reply::Explanations { explanations })
}

/// The workers' predictions differ only if one of them has the packet's flow, and then that one counts.
fn predict(workers: &Workers, id: InterfaceId, packet: PacketQuery, viewer: u32) -> Prediction {
    let each = workers.each(move |worker, now| worker.switch().explain(id, &packet, viewer, now));
    let best = each.min_by_key(|it| !matches!(it.cause, Cause::Flow(_)));
    best.expect("there is a worker")
}

/// The query that a real packet would cause, if any.
fn firewall_query(
    workers: &Workers,
    packet: &PacketQuery,
    prediction: &Prediction,
) -> Option<FirewallQuery> {
    let inbound = Tuple::from(packet);
    let (tuple, direction, service) = match (prediction.from, &prediction.action) {
        _ if matches!(prediction.cause, Cause::Flow(_)) => return None,
        (Link::Host, _) => return None,
        (Link::Nic, Action::Drop(DropReason::Martian | DropReason::NoKernel)) => return None,
        (Link::Nic, Action::Forward(to)) => {
            let service = *to.iter().find(|&&link| link != Link::Host)?;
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
    workers.one(owner_of(&tuple, workers), move |worker, now| {
        let switch = worker.switch();
        switch.query_for_new_flow(tuple, direction, kind, service, now)
    })
}

fn owner_of(tuple: &Tuple, workers: &Workers) -> usize {
    tuple.symmetric_hash() as usize % workers.count()
}

fn ask_firewall(workers: &Workers, id: InterfaceId, mac: Mac, query: FirewallQuery) -> Decision {
    let decision = workers.one(owner_of(&query.tuple, workers), move |worker, _| {
        worker.query_firewall(id, query, [mac, PEER_MAC])
    });
    decision
        .recv_timeout(MAX_WAIT)
        .unwrap_or(Err(Denial::Dropped))
}

/// Only root can get here.
fn explain_redirect(
    workers: &Workers,
    id: InterfaceId,
    mut packet: PacketQuery,
    translated: Tuple,
) -> (Action, String) {
    let port = translated.local_port;
    (packet.destination, packet.destination_port) = (translated.local, port);
    let Prediction { action, cause, .. } = predict(workers, id, packet, 0);
    let rule = describe(cause, 0);
    let rule = format!("the host firewall redirects it to port {port}, and {rule}");
    (action, rule)
}

fn explain_denial(denial: Denial) -> (Action, String) {
    let dropped = Action::Drop(DropReason::HostFirewall);
    let (action, rule) = match denial {
        Denial::Dropped => (dropped, "the host firewall drops it"),
        Denial::Reset | Denial::IcmpError(_) => (Action::Reject, "the host firewall rejects it"),
        Denial::Forbidden => (
            dropped,
            "the host firewall: a route bans that peer, or an IPsec policy covers it",
        ),
    };
    (action, rule.into())
}

fn describe(cause: Cause, viewer: u32) -> String {
    match cause {
        Cause::Flow(flow) => format!(
            "it belongs to the flow {} {} with {} ({}; ends in {} s if idle)",
            flow.protocol, flow.local, flow.remote, flow.state, flow.expires
        ),
        Cause::Claim(claim, origin, link) => match origin {
            Some(Origin::Configuration) => format!("the configuration allows {claim}"),
            Some(Origin::Usnetctl) => format!("usnetctl has allowed {claim}"),
            // The claim may name a peer, which is not for other users to see.
            None if viewer != 0 => format!("{link} has claimed that port"),
            None => format!("{link} has claimed {claim}"),
        },
        Cause::Other(text) => text.into(),
    }
}
