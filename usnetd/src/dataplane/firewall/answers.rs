//! Matches what the kernel and the supervisor report to the questions that it answers.

use std::time::Duration;

use usnet_packet::probe::{Kind, ProbeResult};
use usnet_packet::{Mac, Tuple};

use super::{Firewall, Outcome, Question, QuestionId, check};
use crate::forwarder::outlet::Outlets;
use crate::ipc::firewall::Reply;
use crate::switch::Direction::{Inbound, Outbound};
use crate::switch::{Admission, FirewallQuery, Switch, Translation};

/// How many packets are read from a raw socket in a round.
const READS_A_ROUND: usize = 4 * super::QUESTIONS_A_ROUND;

/// Where a probe, or the kernel's answer to one, was seen.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::forwarder) enum Sighted {
    /// On a raw socket, so after the input rules.
    OnRawSocket,
    /// On its way to this Ethernet address, so after the output rules.
    Leaving(Mac),
}

impl Firewall {
    /// Reads the answers that have come, and gives up the questions that have had their time.
    pub(in crate::forwarder) fn collect_answers(
        &mut self,
        switch: &mut Switch,
        outlets: &Outlets,
        time: Duration,
    ) {
        let readable = std::mem::take(&mut self.readable);
        while readable & 1 != 0
            && let Some(replies) = self.supervisor.receive()
        {
            for reply in replies {
                self.take_reply(reply, switch, time);
            }
        }
        for place in (0..self.probe_sockets.len()).filter(|place| readable & 2 << place != 0) {
            let has_more = self.read_witness(place, READS_A_ROUND, outlets);
            self.readable |= u64::from(has_more) << (place + 1);
        }
        for questions in &mut self.questions {
            let failed = std::iter::from_fn(|| questions.take_failed(time));
            self.decided.extend(failed.map(|it| (it, Outcome::Dropped)));
        }
    }

    /// Reads at most `count` packets. Returns whether the socket may have more.
    pub(super) fn read_witness(&mut self, place: usize, count: usize, outlets: &Outlets) -> bool {
        for _ in 0..count {
            let (witness, socket) = &self.probe_sockets[place];
            match witness.receive(std::os::fd::AsFd::as_fd(socket)) {
                Ok(Some(evidence)) => self.take_evidence(evidence, Sighted::OnRawSocket, outlets),
                Ok(None) => {}
                Err(_) => return false,
            }
        }
        true
    }

    fn take_reply(&mut self, reply: Reply, switch: &mut Switch, time: Duration) {
        match reply {
            Reply::Rules(rules) => {
                if std::mem::replace(&mut self.rules, rules).route_changes != rules.route_changes {
                    self.review.check_routes();
                }
                switch.set_firewall_active(rules.filters || rules.routes);
            }
            Reply::Passed(token) => {
                if let Some((id, question)) = self.question_with(token)
                    && !question.awaits_probe
                {
                    let admission = admission(question, None);
                    self.decide(id, Outcome::Admitted(admission));
                }
            }
            // A rule that rejects TCP also drops the probe, and its answer may still come.
            Reply::Dropped(token) => {
                if let Some((id, question)) = self.question_with(token)
                    && question.query.kind == Kind::Udp
                {
                    self.decide(id, Outcome::Dropped);
                }
            }
            Reply::Forbidden(token) => {
                if let Some((id, _)) = self.question_with(token) {
                    self.decide(id, Outcome::Forbidden);
                }
            }
            Reply::Disconnect(tuple) => switch.remove_connection(&tuple, time.as_secs() as _),
        }
    }

    pub(in crate::forwarder) fn take_evidence(
        &mut self,
        evidence: ProbeResult,
        sighted: Sighted,
        outlets: &Outlets,
    ) {
        let found = match evidence {
            ProbeResult::Probe { token, .. }
            | ProbeResult::EchoReply { token }
            | ProbeResult::Error { token, .. } => self.question_with(token),
            ProbeResult::Reset(tuple) | ProbeResult::SynAck(tuple) => {
                self.answered_by(tuple, sighted)
            }
        };
        let Some((id, &mut Question { query, .. })) = found else {
            return;
        };
        match (evidence, query.direction, sighted) {
            (ProbeResult::Probe { tuple, .. }, Inbound, Sighted::OnRawSocket) => {
                self.pass(id, tuple.reversed(), None, outlets)
            }
            (ProbeResult::Probe { tuple, .. }, Outbound, Sighted::Leaving(next_hop)) => {
                self.pass(id, tuple, Some(next_hop), outlets)
            }
            (ProbeResult::EchoReply { .. } | ProbeResult::SynAck(_), Inbound, _) => {
                self.pass(id, query.tuple, None, outlets)
            }
            (ProbeResult::Reset(_), ..) => self.decide(id, Outcome::Reset),
            (ProbeResult::Error { kind, .. }, ..) => {
                // "Time exceeded" is about our hop limit, and nothing that the peer should hear.
                let unreachable = if query.tuple.local.is_ipv4() { 3 } else { 1 };
                match kind[0] == unreachable {
                    true => self.decide(id, Outcome::Error(kind)),
                    false => self.decide(id, Outcome::Dropped),
                }
            }
            _ => {}
        }
    }

    /// The question whose probe has drawn a TCP segment with this tuple. The kernel sends its answers to
    /// an inbound probe to the wire, and loops those to an outbound one back.
    fn answered_by(
        &mut self,
        tuple: Tuple,
        sighted: Sighted,
    ) -> Option<(QuestionId, &mut Question)> {
        let (direction, tuple) = match sighted {
            Sighted::Leaving(_) => (Inbound, tuple),
            Sighted::OnRawSocket => (Outbound, tuple.reversed()),
        };
        let questions = &mut self.questions[direction as usize];
        let serial = [Kind::Syn, Kind::Ack]
            .into_iter()
            .find_map(|kind| questions.serial_of(tuple, kind))?;
        Some(((direction, serial), questions.get_mut(serial)?))
    }

    /// The probe has come through, with the tuple `seen`.
    fn pass(&mut self, id: QuestionId, seen: Tuple, next_hop: Option<Mac>, outlets: &Outlets) {
        let (token, (direction, serial)) = (self.token(id), id);
        let Some(question) = self.questions[direction as usize].get_mut(serial) else {
            return;
        };
        let family = |tuple: Tuple| (tuple.protocol, tuple.local.is_ipv4());
        if family(seen) != family(question.query.tuple) || !question.awaits_probe {
            return;
        }
        (question.awaits_probe, question.seen) = (false, Some(seen));
        if direction == Inbound && self.rules.routes {
            self.supervisor
                .request(check(question, token, None, outlets));
        } else {
            let admission = admission(question, next_hop);
            self.decide(id, Outcome::Admitted(admission));
        }
    }
}

/// `next_hop` is where the kernel has sent an outbound probe.
fn admission(question: &Question, next_hop: Option<Mac>) -> Admission {
    let FirewallQuery {
        tuple: asked,
        direction,
        kind,
        ..
    } = question.query;
    let seen = question.seen.unwrap_or(asked);
    let (tuple, wire) = match direction {
        Inbound => (seen, asked),
        Outbound => (asked, seen),
    };
    let next_hop = next_hop.filter(|_| wire.remote != tuple.remote);
    Admission {
        tuple,
        kind,
        translation: (wire != tuple).then_some(Translation { wire, next_hop }),
        in_conntrack: question.seen.is_some(),
    }
}
