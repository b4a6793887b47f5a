//! Takes frames past the switch, and carries the verdicts out.

use std::collections::BTreeMap;
use std::mem;
use std::vec::Drain;

use usnet_control::LinkName;
use usnet_packet::Batch;
use usnet_packet::{Frame, Pool};
use usnet_packet::{Tag, Tuple};
use usnet_sys::Notifier;

use super::capture::{Captures, Sighting};
use super::firewall::{Firewall, Sighted};
use super::outlet::{Hop, Lane, Outlets};
use super::sack::{Errand, Label};
use crate::switch::{DropReason, EndpointId, InterfaceId, Link, Seconds, Switch, Verdict};

/// The most frames of one endpoint that wait for the supervisor's word on their ports.
const MAX_ASKING: usize = 32;

/// The switch, and all that its verdicts need.
pub(super) struct Dispatch {
    pub(super) switch: Switch,
    pub(super) outlets: Outlets,
    pub(super) pool: Pool,
    pub(super) captures: Captures,
    /// `None` until the supervisor has handed it over.
    pub(super) firewall: Option<Firewall>,
    /// Where the frames go that have been judged and not yet sent.
    pub(super) hops: Vec<Hop>,
    /// For the frames among those that are another worker's: their places, and its number.
    pub(super) strays: Vec<(u32, u32)>,
    /// Empty between calls: the frames that stay when those have gone, and the frames from a sack.
    pub(super) staying: Vec<Frame>,
    pub(super) unpacked: Vec<Frame>,
    /// No list is empty.
    pub(super) asking: BTreeMap<EndpointId, Vec<(Tuple, Frame)>>,
    /// Tells the control thread of those.
    pub(super) on_asking: Option<Notifier>,
}

impl Dispatch {
    /// Forwards a batch from one of `interface`'s links. A NIC's links carry its VLANs too.
    #[inline]
    pub(super) fn forward(
        &mut self,
        interface: InterfaceId,
        from: Link,
        batch: &mut Batch,
        now: Seconds,
    ) {
        let (mut frames, tag) = (batch.drain(), None);
        loop {
            let count = self.take_shortcuts(Lane { interface, tag }, from, &mut frames, now);
            self.outlets.counts[interface.0].on(from).received += count as u64;
            match frames.next() {
                Some(frame) => self.forward_any(interface, from, frame, now),
                None => return,
            }
        }
    }

    /// Forwards the frames up to the first that has no shortcut, and returns how many. They are judged
    /// where they lie, and then sent together.
    #[inline(never)]
    fn take_shortcuts(
        &mut self,
        lane: Lane,
        from: Link,
        frames: &mut Drain<'_, Frame>,
        now: Seconds,
    ) -> usize {
        if self.captures.is_on() {
            return 0;
        }
        self.hops.clear();
        self.strays.clear();
        for (place, frame) in (0..).zip(frames.as_slice()) {
            match self.switch.fast_path(lane.interface, from, frame, now) {
                Some(Verdict::Forward { to, hash, .. }) => self.hops.push((to, hash)),
                Some(Verdict::HandOff(worker)) => self.strays.push((place, worker as u32)),
                _ => break,
            }
        }
        let (outlets, pool) = (&mut self.outlets, &mut self.pool);
        let count = self.hops.len() + self.strays.len();
        if self.strays.is_empty() {
            outlets.send_all(lane, &self.hops, frames, pool);
            return count;
        }
        let (label, mut place) = (outlets.label(Errand::Judge, lane, from), 0);
        for &(stray, worker) in &self.strays {
            self.staying.extend(frames.take((stray - place) as usize));
            let Some(frame) = frames.next() else { break };
            outlets.post(worker as usize, label, frame, pool);
            place = stray + 1;
        }
        self.staying.extend(frames.take(count - place as usize));
        outlets.send_all(lane, &self.hops, &mut self.staying.drain(..), pool);
        count
    }

    #[inline(never)]
    fn forward_any(&mut self, interface: InterfaceId, from: Link, mut frame: Frame, now: Seconds) {
        let tag = match from {
            Link::Endpoint(_) => None,
            _ => Tag::take(&mut frame),
        };
        let found = tag.map_or(Some(interface), |tag| {
            self.outlets.interface_of(interface, tag)
        });
        let lane = Lane {
            interface: found.unwrap_or(interface),
            tag,
        };
        self.outlets.counts[lane.interface.0].on(from).received += 1;
        self.handle(lane, from, frame, |switch, frame, pool| match found {
            Some(found) => switch.classify(found, from, frame, now, pool),
            None => switch.classify_unknown_vlan(from),
        });
    }

    /// Has a frame judged, and carries the verdict out.
    #[inline]
    pub(super) fn handle(
        &mut self,
        lane: Lane,
        from: Link,
        mut frame: Frame,
        judge: impl FnOnce(&mut Switch, &mut Frame, &mut Pool) -> Verdict,
    ) {
        // Judging may put another frame in its place, and sending gives it away.
        let seen = (self.captures.is_on()).then(|| self.pool.copy(&frame, frame.offload));
        let verdict = judge(&mut self.switch, &mut frame, &mut self.pool);
        if let Some(station) = self.switch.take_learned_mac() {
            for worker in self.outlets.mail.others() {
                let label = self.outlets.label(Errand::Learn(station), lane, from);
                let nothing = self.pool.take(0);
                self.outlets.post(worker, label, nothing, &mut self.pool);
            }
        }
        self.pass_on_notices();
        match seen {
            None => self.carry_out(lane, from, verdict, frame),
            Some(seen) => self.carry_out_and_record(lane, from, verdict, frame, seen),
        }
    }

    /// Does what other workers have asked, until that has made about so many frames. Says whether
    /// there was anything.
    pub(super) fn read_mail(&mut self, most: usize, now: Seconds) -> bool {
        let mut work = 0;
        while work < most
            && let Some(mut parcel) = self.outlets.mail.collect(&mut self.pool)
        {
            let (mut frames, mut sack) = (mem::take(&mut self.unpacked), parcel.sack.open());
            while let Some(label) = sack.unpack(&mut frames, &mut self.pool) {
                let count = frames.len();
                self.outlets.offered = 0;
                self.run_errand(label, frames.drain(..), now);
                work += count.max(self.outlets.offered);
            }
            self.unpacked = frames;
            self.outlets.mail.send_back(parcel);
        }
        work > 0
    }

    fn run_errand(&mut self, label: Label, mut frames: Drain<'_, Frame>, now: Seconds) {
        let Label { lane, link, .. } = label;
        match label.errand {
            Errand::Note => {
                let notices = frames
                    .as_slice()
                    .iter()
                    .flat_map(|it| postcard::from_bytes(it));
                notices.for_each(|notice| self.take_note(notice, now));
            }
            _ if self.outlets.generation(lane.interface, link) != Some(label.generation) => {
                self.outlets.counts[lane.interface.0]
                    .drop(DropReason::LinkError, frames.len() as u64)
            }
            Errand::Learn(station) => self.switch.add_endpoint_mac(station),
            Errand::Send(queue) => {
                self.hops.clear();
                self.hops.resize(frames.len(), (link, queue));
                (self.outlets).send_all(lane, &self.hops, &mut frames, &mut self.pool);
            }
            Errand::Judge => {
                self.switch.prefetch(link, frames.as_slice());
                loop {
                    self.take_shortcuts(lane, link, &mut frames, now);
                    let Some(frame) = frames.next() else { break };
                    self.handle(lane, link, frame, |switch, frame, pool| {
                        switch.classify(lane.interface, link, frame, now, pool)
                    });
                }
            }
        }
        frames.for_each(|frame| self.pool.recycle(frame));
    }

    /// What was dropped is read off the counts, so that nothing else need know of captures.
    #[cold]
    fn carry_out_and_record(
        &mut self,
        lane: Lane,
        from: Link,
        verdict: Verdict,
        frame: Frame,
        seen: Frame,
    ) {
        let is_answer = matches!(verdict, Verdict::Answer { .. } | Verdict::Reject { .. });
        let answer = is_answer.then(|| self.pool.copy(&frame, frame.offload));
        let before = self.outlets.counts[lane.interface.0];
        self.carry_out(lane, from, verdict, frame);
        let dropped = self.outlets.counts[lane.interface.0].dropped_since(&before);
        let (to, verdict) = match (&verdict, dropped) {
            (Verdict::Forward { to, reason, .. }, _) => {
                (std::slice::from_ref(to), ("forward", reason.name()))
            }
            (Verdict::Flood, _) => (self.switch.flood_targets(), ("forward", "group")),
            (Verdict::Answer { refuses: true }, _) => (&[][..], ("refuse", "unsolicited")),
            (Verdict::Answer { .. }, _) => (&[][..], ("answer", "echo")),
            (Verdict::Reject { .. }, _) => (&[][..], ("refuse", DropReason::HostFirewall.name())),
            (Verdict::FragmentQueued, _) => (&[][..], ("hold", "fragment")),
            (_, Some(reason)) => (&[][..], ("drop", reason.name())),
            // It is recorded once the supervisor or the firewall has ruled on it, or by the other worker.
            (_, None) => return self.pool.recycle(seen),
        };
        let sighting = Sighting {
            lane,
            from: from.into(),
            to,
            verdict,
            dropped,
        };
        self.captures.record(&sighting, seen, &mut self.pool);
        if let Some(answer) = answer {
            self.record_own(lane, from, answer, "answer");
        }
    }

    fn record_own(&mut self, lane: Lane, to: Link, frame: Frame, reason: &'static str) {
        let sighting = Sighting {
            lane,
            from: LinkName::Switch,
            to: &[to],
            verdict: ("forward", reason),
            dropped: None,
        };
        self.captures.record(&sighting, frame, &mut self.pool);
    }

    /// Sends a frame that the switch has made of its own accord.
    pub(super) fn send_own(&mut self, lane: Lane, to: Link, frame: Frame, reason: &'static str) {
        if self.captures.is_on() {
            let copy = self.pool.copy(&frame, frame.offload);
            self.record_own(lane, to, copy, reason);
        }
        self.outlets.send(lane, to, 0, frame, &mut self.pool);
    }

    #[inline]
    fn carry_out(&mut self, lane: Lane, from: Link, verdict: Verdict, frame: Frame) {
        let (outlets, pool) = (&mut self.outlets, &mut self.pool);
        let counts = &mut outlets.counts[lane.interface.0];
        match (verdict, from) {
            (Verdict::Forward { to, hash, .. }, _) => {
                return outlets.send(lane, to, hash, frame, pool);
            }
            (Verdict::Answer { refuses }, _) => {
                counts.answered += 1;
                counts.drop(DropReason::Unsolicited, refuses.into());
                return outlets.send(lane, from, 0, frame, pool);
            }
            (Verdict::Flood, _) => {
                for &to in self.switch.flood_targets() {
                    outlets.send(lane, to, 0, pool.copy(&frame, frame.offload), pool);
                }
            }
            (Verdict::HandOff(worker), _) => {
                return outlets.post(
                    worker,
                    outlets.label(Errand::Judge, lane, from),
                    frame,
                    pool,
                );
            }
            (Verdict::Reject { hash }, _) => {
                outlets.refuse(lane, from, DropReason::HostFirewall);
                return outlets.send(lane, from, hash, frame, pool);
            }
            (Verdict::AskFirewall(query), _) => {
                if let Some(frame) = self.hold(lane, from, query, frame) {
                    self.outlets.refuse(lane, from, DropReason::HostFirewall);
                    self.pool.recycle(frame);
                }
                return;
            }
            (Verdict::ProbeResult(evidence), _) => {
                if let Some((firewall, &mac)) = self.firewall.as_mut().zip(frame.first_chunk()) {
                    firewall.take_evidence(evidence, Sighted::Leaving(mac), outlets);
                }
            }
            (Verdict::FragmentQueued, _) => {}
            (Verdict::AuthoriseBind(tuple), Link::Endpoint(sender))
                if self.asking.get(&sender).map_or(0, Vec::len) < MAX_ASKING =>
            {
                self.asking.entry(sender).or_default().push((tuple, frame));
                return self.on_asking.iter().for_each(Notifier::notify);
            }
            (Verdict::AuthoriseBind(_), _) => outlets.refuse(lane, from, DropReason::RateLimit),
            (Verdict::Drop(reason), _) => outlets.refuse(lane, from, reason),
        }
        pool.recycle(frame);
    }

    /// Sends or drops the frames that wait for the supervisor's word on `tuple`.
    pub(super) fn settle(
        &mut self,
        interface: InterfaceId,
        sender: EndpointId,
        tuple: Tuple,
        permitted: bool,
        now: Seconds,
    ) {
        let waiting = self.asking.remove(&sender).into_iter().flatten();
        let (these, others): (Vec<_>, Vec<_>) = waiting.partition(|(of, _)| *of == tuple);
        self.asking
            .extend((!others.is_empty()).then_some((sender, others)));
        if permitted && !these.is_empty() {
            self.switch.add_authorised_flow(sender, tuple, now);
        }
        let (from, lane) = (
            Link::Endpoint(sender),
            Lane {
                interface,
                tag: None,
            },
        );
        for (_, frame) in these {
            self.handle(lane, from, frame, |switch, frame, pool| {
                match switch.classify(interface, from, frame, now, pool) {
                    Verdict::AuthoriseBind(_) if permitted => {
                        Verdict::Drop(DropReason::FlowTableFull)
                    }
                    Verdict::AuthoriseBind(_) => Verdict::Drop(DropReason::Spoofed),
                    verdict => verdict,
                }
            });
        }
        self.outlets.flush(&mut self.pool);
    }
}
