//! Holds frames back for the host's firewall, and carries its rulings out.

use std::sync::mpsc;
use std::time::Duration;

use usnet_packet::probe::Kind;
use usnet_packet::{Content, Mac, Packet, TcpFlags, answer, is_group, nat};
use usnet_packet::{Frame, Offload, Pool};

use super::dispatch::Dispatch;
use super::firewall::{Outcome, Question};
use super::outlet::Lane;
use super::sack::{Errand, Label};
use crate::switch::{
    Admission, Direction, DropReason, FirewallEvent, FirewallQuery, InterfaceId, Link, Seconds,
    Verdict,
};

/// How many connections of dead services are reset in a round.
const RESETS_A_ROUND: usize = 32;

impl Dispatch {
    /// Keeps a frame until the firewall has ruled on it. Gives it back if that cannot be asked.
    pub(super) fn hold(
        &mut self,
        lane: Lane,
        from: Link,
        query: FirewallQuery,
        frame: Frame,
    ) -> Option<Frame> {
        let (Some(firewall), Some(&macs)) = (&mut self.firewall, frame.as_chunks().0.first_chunk())
        else {
            return Some(frame);
        };
        let mut question =
            Question::new(query, self.outlets.label(Errand::Judge, lane, from), macs);
        question.frames.push(frame);
        firewall.ask(question)?.frames.pop()
    }

    /// Asks about a packet that has not come. `macs` are its destination and its source.
    pub(super) fn inquire(
        &mut self,
        interface: InterfaceId,
        query: FirewallQuery,
        macs: [Mac; 2],
    ) -> mpsc::Receiver<Outcome> {
        let (lane, (inquirer, outcome)) = (
            Lane {
                interface,
                tag: None,
            },
            mpsc::channel(),
        );
        let mut question = Question::new(
            query,
            self.outlets.label(Errand::Judge, lane, Link::Nic),
            macs,
        );
        question.inquirer = Some(inquirer);
        self.firewall
            .as_mut()
            .map(|firewall| firewall.ask(question));
        outcome
    }

    /// Carries out what the firewall has answered since the last round.
    pub(super) fn collect_rulings(&mut self, time: Duration) {
        if let Some(firewall) = &mut self.firewall {
            firewall.collect_answers(&mut self.switch, &self.outlets, time);
        }
        self.carry_out_rulings(time.as_secs() as Seconds);
    }

    /// Ends a round: asks the new questions, and resets the peers of dead services.
    pub(super) fn ask_and_reset(&mut self, time: Duration) {
        let now = time.as_secs() as Seconds;
        self.switch.end_admission();
        self.pass_on_notices();
        if let Some(firewall) = &mut self.firewall {
            firewall.send_questions(&self.switch, &mut self.outlets, &mut self.pool, time);
        }
        self.carry_out_rulings(now);
        for _ in 0..RESETS_A_ROUND {
            let Some((interface, to, resets)) = self.switch.next_resets(now, &mut self.pool) else {
                break;
            };
            for reset in resets {
                self.send_own(
                    Lane {
                        interface,
                        tag: None,
                    },
                    to,
                    reset,
                    "reset",
                );
            }
        }
    }

    /// A flow's later frames must not overtake those that were held, so this comes before the next batch.
    #[inline]
    pub(super) fn carry_out_rulings(&mut self, now: Seconds) {
        let Some(firewall) = self.firewall.as_mut().filter(|it| !it.decided.is_empty()) else {
            return;
        };
        for (question, outcome) in std::mem::take(&mut firewall.decided) {
            if let Some(inquirer) = &question.inquirer {
                let _ = inquirer.send(outcome);
            }
            match self.without_redirect_to_kernel(&question, outcome) {
                Outcome::Admitted(admission) => self.admit(question, admission, now),
                outcome => self.turn_away(question, outcome),
            }
        }
        self.switch.end_admission();
        self.pass_on_notices();
    }

    /// NAT opens no further port to the kernel: for the switch that port stays closed.
    fn without_redirect_to_kernel(&self, question: &Question, outcome: Outcome) -> Outcome {
        let (query, interface) = (question.query, question.label.lane.interface);
        match outcome {
            Outcome::Admitted(admission)
                if admission.tuple != query.tuple
                    && self.switch.is_open_to_kernel(interface, &admission.tuple) =>
            {
                match query.credentials {
                    Some(_) => Outcome::Dropped,
                    None => Outcome::Admitted(Admission {
                        tuple: query.tuple,
                        translation: None,
                        ..admission
                    }),
                }
            }
            _ => outcome,
        }
    }

    fn is_still_there(&self, label: Label) -> bool {
        self.outlets.generation(label.lane.interface, label.link) == Some(label.generation)
    }

    fn turn_away(&mut self, question: Question, outcome: Outcome) {
        let (Label { lane, link, .. }, query) = (question.label, question.query);
        if let Some((firewall, _)) = self.firewall.as_mut().zip(question.seen) {
            firewall.forget(query.tuple);
        }
        if !self.is_still_there(question.label) {
            return self.discard(question, DropReason::HostFirewall);
        }
        for frame in question.frames {
            self.handle(lane, link, frame, |_, frame, pool| {
                refuse(frame, query, outcome, pool)
            });
        }
    }

    fn discard(&mut self, question: Question, reason: DropReason) {
        let (interface, count) = (question.label.lane.interface, question.frames.len());
        self.outlets.counts[interface.0].drop(reason, count as u64);
        (question.frames.into_iter()).for_each(|frame| self.pool.recycle(frame));
    }

    fn admit(&mut self, question: Question, mut admission: Admission, now: Seconds) {
        let (Label { lane, link, .. }, query) = (question.label, question.query);
        let is_outbound = query.direction == Direction::Outbound;
        // Conntrack keeps a TCP connection for rules that count connections, and for the next daemon.
        // It keeps a UDP flow only so that NAT gives its port to no other.
        let holds_port = is_outbound && admission.translation.is_some();
        if admission.in_conntrack && query.kind != Kind::Syn && !holds_port {
            admission.in_conntrack = false;
            let wire = admission.wire_tuple();
            self.firewall.iter_mut().for_each(|it| it.forget(wire));
        }
        let worker = self.switch.worker_of(&admission.tuple);
        self.tell(worker, FirewallEvent::Admit(admission));
        let is_there = self.is_still_there(question.label);
        if !is_there && !query.sender_verified {
            return self.discard(question, DropReason::LinkError);
        }
        for frame in question.frames {
            self.handle(lane, link, frame, |switch, frame, pool| {
                if admission.tuple != query.tuple && translate(frame, &admission).is_none() {
                    return Verdict::Drop(DropReason::Malformed);
                }
                match is_there.then(|| switch.classify(lane.interface, link, frame, now, pool)) {
                    Some(Verdict::AskFirewall(_)) => Verdict::Drop(DropReason::HostFirewall),
                    // The sender had the right when it sent the frame, and has since closed or exited.
                    None | Some(Verdict::Drop(DropReason::Spoofed)) if query.sender_verified => {
                        switch.forward_held(lane.interface, frame, &admission, now)
                    }
                    verdict => verdict.unwrap_or(Verdict::Drop(DropReason::LinkError)),
                }
            });
        }
    }

    #[inline]
    pub(super) fn pass_on_notices(&mut self) {
        if self.switch.firewall_events().is_empty() {
            return;
        }
        let mut notices = std::mem::take(self.switch.firewall_events());
        for notice in notices.drain(..) {
            match notice {
                FirewallEvent::DeleteConntrack(wire) => {
                    self.firewall.iter_mut().for_each(|it| it.forget(wire))
                }
                FirewallEvent::RefreshConntrack(wire) => {
                    self.firewall.iter_mut().for_each(|it| it.refresh(wire))
                }
                FirewallEvent::AddNatAlias(wire, _) | FirewallEvent::RemoveNatAlias(wire, _) => {
                    self.tell(self.switch.worker_of(&wire), notice)
                }
                FirewallEvent::Admit(_) => {}
            }
        }
        // The list keeps its memory.
        notices.append(self.switch.firewall_events());
        *self.switch.firewall_events() = notices;
    }

    /// Takes in another worker's notice. A quick peer's answer may have overtaken the alias for it.
    pub(super) fn take_note(&mut self, notice: FirewallEvent, now: Seconds) {
        self.switch.handle_firewall_event(notice);
        if let (FirewallEvent::AddNatAlias(wire, _), Some(firewall)) = (notice, &mut self.firewall)
            && let Some((Label { lane, link, .. }, frames)) = firewall.release(wire)
        {
            for frame in frames {
                self.handle(lane, link, frame, |switch, frame, pool| {
                    switch.classify(lane.interface, link, frame, now, pool)
                });
            }
        }
    }

    /// Gives a notice to a worker, which may be this one. To another it travels as a frame does, and
    /// so keeps its place among those.
    fn tell(&mut self, worker: usize, notice: FirewallEvent) {
        if worker == self.switch.worker() {
            return self.switch.handle_firewall_event(notice);
        }
        let lane = Lane {
            interface: InterfaceId(0),
            tag: None,
        };
        if let Ok(bytes) = postcard::to_stdvec(&notice) {
            let (label, frame) = (
                self.outlets.label(Errand::Note, lane, Link::Nic),
                self.pool.copy(&bytes, Offload::Unverified),
            );
            self.outlets.post(worker, label, frame, &mut self.pool);
        }
    }
}

/// Gives an inbound frame the tuple that its service knows.
fn translate(frame: &mut Frame, admission: &Admission) -> Option<()> {
    let Content::Ip(ip) = Packet::parse(frame).ok()?.content else {
        return None;
    };
    nat::rewrite(frame, &ip, &admission.tuple.reversed()).ok()
}

/// Drops a frame, or puts in its place the answer that the kernel would have given.
fn refuse(frame: &mut Frame, query: FirewallQuery, outcome: Outcome, pool: &mut Pool) -> Verdict {
    let dropped = Verdict::Drop(DropReason::HostFirewall);
    let Ok(
        packet @ Packet {
            content: Content::Ip(ip),
            ..
        },
    ) = Packet::parse(frame)
    else {
        return dropped;
    };
    let segment = ip.tcp(frame);
    if segment.is_some_and(|it| it.flags.has(TcpFlags::RST)) || is_group(packet.destination_mac) {
        return dropped;
    }
    let answer = match (outcome, segment) {
        (Outcome::Reset, Some(segment)) => answer::reset(&packet, &ip, &segment, pool),
        (Outcome::Error(kind), _) => answer::error(&packet, &ip, frame, kind, pool),
        // So that `connect` fails at once, as it does on the kernel.
        (Outcome::Forbidden, _) if query.direction == Direction::Outbound => {
            let prohibited = if ip.source.is_ipv4() { [3, 13] } else { [1, 1] };
            answer::error(&packet, &ip, frame, prohibited, pool)
        }
        _ => return dropped,
    };
    pool.recycle(std::mem::replace(frame, answer));
    Verdict::Reject {
        hash: query.tuple.symmetric_hash(),
    }
}
