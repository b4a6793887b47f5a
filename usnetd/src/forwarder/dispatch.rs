//! Takes frames past the switch, and carries the verdicts out.

use std::collections::BTreeMap;
use std::hint::black_box;

use usnet_devices::control::LinkName;
use usnet_devices::os::Alarm;
use usnet_devices::packet::{Tag, Tuple};
use usnet_devices::queue::Batch;
use usnet_devices::{Frame, Pool};

use super::capture::{Captures, Sighting};
use super::mail::{Errand, Parcel};
use super::outlet::{Hop, Lane, Outlets};
use crate::switch::{EndpointId, InterfaceId, Link, Reason, Seconds, Switch, Verdict};

/// The most frames of one endpoint that wait for the keeper's word on their ports.
const MAX_ASKING: usize = 32;

/// The switch, and all that its verdicts need.
pub(super) struct Dispatch {
    pub(super) switch: Switch,
    pub(super) outlets: Outlets,
    pub(super) pool: Pool,
    pub(super) captures: Captures,
    /// Where the frames go that have been judged and not yet sent.
    pub(super) hops: Vec<Hop>,
    /// No list is empty.
    pub(super) asking: BTreeMap<EndpointId, Vec<(Tuple, Frame)>>,
    /// Tells the control thread of those.
    pub(super) on_asking: Option<Alarm>,
}

impl Dispatch {
    /// Forwards a batch from one of `interface`'s links. A NIC's links carry its VLANs too.
    ///
    /// The frames that have a shortcut are judged where they lie, and then sent together.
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
            self.hops.clear();
            for frame in frames
                .as_slice()
                .iter()
                .take_while(|_| !self.captures.is_on())
            {
                self.hops
                    .push(match self.switch.shortcut(interface, from, frame, now) {
                        Some(Verdict::Forward { to, hash, .. }) => Hop::Link(to, hash),
                        Some(Verdict::Elsewhere(worker)) => Hop::Worker(worker as u32),
                        _ => break,
                    });
            }
            self.outlets.counts[interface.0].on(from).received += self.hops.len() as u64;
            let lane = Lane { interface, tag };
            self.outlets
                .send_all((lane, from), &self.hops, &mut frames, &mut self.pool);
            match frames.next() {
                Some(frame) => self.forward_any(interface, from, frame, now),
                None => return,
            }
        }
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
            Some(found) => switch.judge(found, from, frame, now, pool),
            None => switch.judge_stray(from),
        });
    }

    /// Has a frame judged, and carries the verdict out.
    #[inline]
    fn handle(
        &mut self,
        lane: Lane,
        from: Link,
        mut frame: Frame,
        judge: impl FnOnce(&mut Switch, &mut Frame, &mut Pool) -> Verdict,
    ) {
        // Judging may put another frame in its place, and sending gives it away.
        let seen = (self.captures.is_on()).then(|| self.pool.copy(&frame, frame.offload));
        let verdict = judge(&mut self.switch, &mut frame, &mut self.pool);
        if let Some(station) = self.switch.take_new_station() {
            for worker in self.outlets.mail.others() {
                let nothing = self.pool.take(0);
                self.outlets.post(
                    worker,
                    Errand::Learn(station),
                    (lane, from),
                    nothing,
                    &mut self.pool,
                );
            }
        }
        match seen {
            None => self.carry_out(lane, from, verdict, frame),
            Some(seen) => self.carry_out_and_record(lane, from, verdict, frame, seen),
        }
    }

    /// Does what other workers have asked in up to so many sacks, and says whether there were any.
    pub(super) fn read_mail(&mut self, most: usize, now: Seconds) -> bool {
        let mut count = 0;
        while count < most
            && let Some(mut sack) = self.outlets.mail.collect(&mut self.pool)
        {
            // They are in another core's cache, and come sooner if all are asked for at once.
            for Parcel { frame, .. } in &sack.parcels {
                black_box((frame.first().copied(), frame.get(63).copied()));
            }
            for parcel in &mut sack.parcels {
                let &mut Parcel {
                    errand,
                    lane,
                    link,
                    generation,
                    ..
                } = parcel;
                if self.outlets.generation(lane.interface, link) != Some(generation) {
                    self.outlets.counts[lane.interface.0].drop(Reason::LinkError, 1);
                    continue;
                }
                let mut take = || {
                    let spare = self.pool.take(parcel.frame.len());
                    std::mem::replace(&mut parcel.frame, spare)
                };
                match errand {
                    Errand::Learn(station) => self.switch.add_station(station),
                    Errand::Send(hash) => {
                        self.outlets.send(lane, link, hash, take(), &mut self.pool)
                    }
                    Errand::Judge => {
                        let frame = take();
                        self.handle(lane, link, frame, |switch, frame, pool| {
                            switch.judge(lane.interface, link, frame, now, pool)
                        });
                    }
                }
            }
            self.outlets.mail.send_back(sack);
            count += 1;
        }
        count > 0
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
        let is_answer = matches!(verdict, Verdict::Answer { .. });
        let answer = is_answer.then(|| self.pool.copy(&frame, frame.offload));
        let before = self.outlets.counts[lane.interface.0];
        self.carry_out(lane, from, verdict, frame);
        let dropped = self.outlets.counts[lane.interface.0].dropped_since(&before);
        let (to, verdict) = match (&verdict, dropped) {
            (Verdict::Forward { to, basis, .. }, _) => {
                (std::slice::from_ref(to), ("forward", basis.name()))
            }
            (Verdict::Flood, _) => (self.switch.audience(), ("forward", "group")),
            (Verdict::Answer { refuses: true }, _) => (&[][..], ("refuse", "unsolicited")),
            (Verdict::Answer { .. }, _) => (&[][..], ("answer", "echo")),
            (Verdict::Hold, _) => (&[][..], ("hold", "fragment")),
            (_, Some(reason)) => (&[][..], ("drop", reason.name())),
            // It is recorded once the keeper has ruled on it, or by the other worker.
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
            let sighting = Sighting {
                lane,
                from: LinkName::Switch,
                to: &[from],
                verdict: ("forward", "answer"),
                dropped: None,
            };
            self.captures.record(&sighting, answer, &mut self.pool);
        }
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
                counts.drop(Reason::Unsolicited, refuses.into());
                return outlets.send(lane, from, 0, frame, pool);
            }
            (Verdict::Flood, _) => {
                for &to in self.switch.audience() {
                    outlets.send(lane, to, 0, pool.copy(&frame, frame.offload), pool);
                }
            }
            (Verdict::Elsewhere(worker), _) => {
                return outlets.post(worker, Errand::Judge, (lane, from), frame, pool);
            }
            (Verdict::Hold, _) => {}
            (Verdict::Ask(tuple), Link::Endpoint(sender))
                if self.asking.get(&sender).map_or(0, Vec::len) < MAX_ASKING =>
            {
                self.asking.entry(sender).or_default().push((tuple, frame));
                return self.on_asking.iter().for_each(Alarm::ring);
            }
            (Verdict::Ask(_), _) => outlets.refuse(lane, from, Reason::RateLimit),
            (Verdict::Drop(reason), _) => outlets.refuse(lane, from, reason),
        }
        pool.recycle(frame);
    }

    /// Sends or drops the frames that wait for the keeper's word on `tuple`.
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
            self.switch.permit(sender, tuple, now);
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
                match switch.judge(interface, from, frame, now, pool) {
                    Verdict::Ask(_) if permitted => Verdict::Drop(Reason::FlowTableFull),
                    Verdict::Ask(_) => Verdict::Drop(Reason::Spoofed),
                    verdict => verdict,
                }
            });
        }
        self.outlets.flush(&mut self.pool);
    }
}
