//! `usnetctl explain`: what the switch and the host's firewall would do with a packet.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use usnet_control::{Code, Explanation, PacketQuery, Refusal, Reply};
use usnet_packet::host::Interface;
use usnet_packet::probe::Kind;
use usnet_packet::{Mac, Tuple, protocol};

use super::firewall::Outcome;
use super::server::Server;
use crate::permits::Origin;
use crate::switch::{
    Action, Cause, Direction, DropReason, FirewallQuery, InterfaceId, Link, Prediction,
};

/// Stands for the Ethernet address of a peer that has sent nothing.
const ANY_MAC: Mac = [2, 0, 0, 0, 0, 0];
/// A question fails by itself long before this.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// What the host's firewall has to do with a packet.
enum Inquiry {
    NotNeeded,
    /// A question counts against rate limits and can be logged, so only root may ask in a peer's name.
    ForRootOnly,
    Asked(Receiver<Outcome>),
}

impl Server {
    pub(super) fn explain(&self, question: PacketQuery, viewer: u32) -> Result<Reply, Refusal> {
        if question.source.is_ipv4() != question.destination.is_ipv4() {
            let why = "the source and the destination are of different IP versions";
            return Err(Refusal::new(Code::Invalid, why));
        }
        let explain = |(id, interface): (InterfaceId, &Interface)| {
            let prospect = self.prospect(id, question, viewer);
            let (from, fate, rule) =
                match self.consult(id, interface.mac, &question, &prospect, viewer) {
                    Inquiry::NotNeeded => (
                        prospect.from,
                        prospect.action,
                        in_words(prospect.cause, viewer),
                    ),
                    Inquiry::ForRootOnly => {
                        let rule = in_words(prospect.cause, viewer);
                        (
                            prospect.from,
                            prospect.action,
                            format!("{rule}, if the host firewall agrees; root can ask that"),
                        )
                    }
                    Inquiry::Asked(outcome) => {
                        let outcome = outcome.recv_timeout(MAX_WAIT).unwrap_or(Outcome::Dropped);
                        self.after_ruling(id, question, prospect, outcome)
                    }
                };
            let (verdict, to, dropped) = match fate {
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
        Ok(Reply::Explanations {
            explanations: self.present().map(explain).collect(),
        })
    }

    fn prospect(&self, id: InterfaceId, question: PacketQuery, viewer: u32) -> Prediction {
        let mut each = (self.workers)
            .each(move |plane, now| plane.switch().explain(id, &question, viewer, now));
        // They differ only where one has a flow.
        let with_flow = each
            .iter()
            .position(|it| matches!(it.cause, Cause::Flow(_)));
        each.swap_remove(with_flow.unwrap_or(0))
    }

    fn consult(
        &self,
        id: InterfaceId,
        mac: Mac,
        question: &PacketQuery,
        prospect: &Prediction,
        viewer: u32,
    ) -> Inquiry {
        let arriving = Tuple::from(question);
        let (tuple, direction, service) = match (prospect.from, &prospect.action, &prospect.cause) {
            (_, _, Cause::Flow(_)) | (Link::Host, ..) => return Inquiry::NotNeeded,
            (Link::Nic, Action::Forward(to), _) => match to.iter().find(|&&it| it != Link::Host) {
                Some(&service) => (arriving, Direction::Inbound, Some(service)),
                None => return Inquiry::NotNeeded,
            },
            (Link::Nic, Action::Drop(DropReason::Martian | DropReason::NoKernel), _) => {
                return Inquiry::NotNeeded;
            }
            (Link::Nic, ..) => (arriving, Direction::Inbound, None),
            (sender, ..) => (arriving.reversed(), Direction::Outbound, Some(sender)),
        };
        let kind = match (tuple.protocol, direction) {
            (protocol::TCP, _) => Kind::Syn,
            (protocol::UDP, _) => Kind::Udp,
            (protocol::ICMP | protocol::ICMPV6, Direction::Inbound) => Kind::Echo,
            _ => return Inquiry::NotNeeded,
        };
        let worker = tuple.symmetric_hash() as usize % self.workers.count();
        self.workers.one(worker, move |plane, now| {
            let query: Option<FirewallQuery> = plane
                .switch()
                .query_for_new_flow(tuple, direction, kind, service, now);
            match query {
                None => Inquiry::NotNeeded,
                Some(_) if viewer != 0 => Inquiry::ForRootOnly,
                Some(query) => Inquiry::Asked(plane.dispatch().inquire(id, query, [mac, ANY_MAC])),
            }
        })
    }

    /// Only root comes here.
    fn after_ruling(
        &self,
        id: InterfaceId,
        question: PacketQuery,
        Prediction {
            from,
            action: fate,
            cause: ground,
        }: Prediction,
        outcome: Outcome,
    ) -> (Link, Action, String) {
        let dropped = Action::Drop(DropReason::HostFirewall);
        let (fate, rule) = match outcome {
            Outcome::Admitted(it) if from == Link::Nic && it.translation.is_some() => {
                let translated = PacketQuery {
                    destination: it.tuple.local,
                    destination_port: it.tuple.local_port,
                    ..question
                };
                let Prediction {
                    action: fate,
                    cause: ground,
                    ..
                } = self.prospect(id, translated, 0);
                let (port, rule) = (it.tuple.local_port, in_words(ground, 0));
                (
                    fate,
                    format!("the host firewall redirects it to port {port}, and {rule}"),
                )
            }
            Outcome::Admitted(_) => (fate, in_words(ground, 0)),
            Outcome::Dropped => (dropped, "the host firewall drops it".into()),
            Outcome::Reset | Outcome::Error(_) => {
                (Action::Reject, "the host firewall rejects it".into())
            }
            Outcome::Forbidden => (
                dropped,
                "the host firewall: a route bans that peer, or an IPsec policy covers it".into(),
            ),
        };
        (from, fate, rule)
    }
}

fn in_words(ground: Cause, viewer: u32) -> String {
    match ground {
        Cause::Flow(flow) => format!(
            "it belongs to the flow {} {} with {} ({}; ends in {} s if idle)",
            flow.protocol, flow.local, flow.remote, flow.state, flow.expires
        ),
        Cause::Claim(claim, origin, link) => match origin {
            Some(Origin::Configuration) => format!("the configuration allows {claim}"),
            Some(Origin::Usnetctl) => format!("usnetctl has allowed {claim}"),
            None if viewer != 0 => format!("{link} has claimed that port"),
            None => format!("{link} has claimed {claim}"),
        },
        Cause::Other(words) => words.into(),
    }
}
