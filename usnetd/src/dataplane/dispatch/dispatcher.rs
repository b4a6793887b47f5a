//! Passes received and handed-off frames through the switch, and executes its verdicts.

use std::mem;
use std::vec::Drain;

use usnet_packet::{Batch, Frame, Offload, Pool, Tag};
use usnet_sys::Notifier;

use super::fast_path::FastPath;
use super::pending_binds::PendingBinds;
use crate::dataplane::capture::{CaptureTap, Trace};
use crate::dataplane::firewall::{HostFirewall, SeenAt};
use crate::dataplane::handoff::{Handoff, Header, Message};
use crate::dataplane::meta::{FrameMeta, LinkRef};
use crate::dataplane::transmit::Transmitter;
use crate::switch::{DropReason, FirewallEvent, InterfaceId, Link, Seconds, Switch, Verdict};

/// How many connections of dead services are reset in one iteration of the event loop.
const RESETS_PER_ITERATION: usize = 32;

/// The switch, and the places where its verdicts can send a frame. Each of these keeps its own
/// invariants, so the worker may use them directly.
pub(in crate::dataplane) struct Dispatcher {
    pub(in crate::dataplane) switch: Switch,
    pub(in crate::dataplane) tx: Transmitter,
    pub(in crate::dataplane) pool: Pool,
    pub(in crate::dataplane) capture: CaptureTap,
    /// `None` until the supervisor has passed the sockets for it.
    pub(in crate::dataplane) firewall: Option<HostFirewall>,
    pub(in crate::dataplane) pending_binds: PendingBinds,
    fast_path: FastPath,
    /// Scratch space for the frames from a hand-off batch.
    unpacked: Vec<Frame>,
}

impl Dispatcher {
    pub(crate) fn new(switch: Switch, handoff: Handoff, bind_notifier: Option<Notifier>) -> Self {
        Self {
            switch,
            tx: Transmitter::new(handoff),
            pool: Pool::default(),
            capture: CaptureTap::default(),
            firewall: None,
            pending_binds: PendingBinds::new(bind_notifier),
            fast_path: FastPath::default(),
            unpacked: Vec::new(),
        }
    }

    /// Forwards a batch from one of `interface`'s links. A NIC's links also carry its VLANs' frames.
    #[inline]
    pub(crate) fn forward(
        &mut self,
        interface: InterfaceId,
        from: Link,
        batch: &mut Batch,
        now: Seconds,
    ) {
        let (meta, mut frames) = (FrameMeta::untagged(interface), batch.drain());
        loop {
            let count = self.try_fast_path(meta, from, &mut frames, now);
            self.tx.counters(interface).traffic_on(from).received += count as u64;
            let Some(frame) = frames.next() else { return };
            self.slow_path(interface, from, frame, now);
        }
    }

    /// Only the slow path feeds the capture tap, so a capture turns the fast path off.
    #[inline(never)]
    fn try_fast_path(
        &mut self,
        meta: FrameMeta,
        from: Link,
        frames: &mut Drain<'_, Frame>,
        now: Seconds,
    ) -> usize {
        if self.capture.is_active() {
            return 0;
        }
        let (switch, tx, pool) = (&mut self.switch, &mut self.tx, &mut self.pool);
        self.fast_path
            .forward(switch, tx, (meta, from), frames, now, pool)
    }

    #[inline(never)]
    fn slow_path(&mut self, parent: InterfaceId, from: Link, mut frame: Frame, now: Seconds) {
        let tag = match from {
            Link::Endpoint(_) => None,
            _ => Tag::take(&mut frame),
        };
        let known = tag.map_or(Some(parent), |tag| self.tx.interface_for_tag(parent, tag));
        let interface = known.unwrap_or(parent);
        self.tx.counters(interface).traffic_on(from).received += 1;
        let meta = FrameMeta { interface, tag };
        self.dispatch_with(meta, from, frame, |switch, frame, pool| match known {
            Some(_) => switch.classify(interface, from, frame, now, pool),
            None => switch.classify_unknown_vlan(from),
        });
    }

    /// Has the switch classify a frame, and executes the verdict.
    fn dispatch(&mut self, meta: FrameMeta, from: Link, frame: Frame, now: Seconds) {
        self.dispatch_with(meta, from, frame, |switch, frame, pool| {
            switch.classify(meta.interface, from, frame, now, pool)
        });
    }

    /// As [`Self::dispatch`], with the verdict from `classify`.
    #[inline]
    pub(super) fn dispatch_with(
        &mut self,
        meta: FrameMeta,
        from: Link,
        mut frame: Frame,
        classify: impl FnOnce(&mut Switch, &mut Frame, &mut Pool) -> Verdict,
    ) {
        // A capture needs a copy: the switch may rewrite the frame, or replace it with an answer.
        let original = (self.capture.is_active()).then(|| self.pool.copy(&frame, frame.offload));
        let verdict = classify(&mut self.switch, &mut frame, &mut self.pool);
        if let Some(mac) = self.switch.take_learned_mac() {
            let header = (Message::AddMac(mac), self.tx.link_ref(meta, from));
            for worker in self.tx.handoff().other_workers() {
                self.tx
                    .hand_off(worker, header, self.pool.take(0), &mut self.pool);
            }
        }
        self.deliver_firewall_events();
        match original {
            None => self.execute(meta, from, verdict, frame),
            Some(original) => self.execute_and_capture(meta, from, verdict, frame, original),
        }
    }

    #[inline]
    fn execute(&mut self, meta: FrameMeta, from: Link, verdict: Verdict, frame: Frame) {
        let (tx, pool) = (&mut self.tx, &mut self.pool);
        match verdict {
            Verdict::Forward { to, hash, .. } => tx.send(meta, (to, hash), frame, pool),
            Verdict::Flood => {
                for &to in self.switch.flood_targets() {
                    tx.send(meta, (to, 0), pool.copy(&frame, frame.offload), pool);
                }
                pool.recycle(frame);
            }
            Verdict::HandOff(worker) => {
                let header = (Message::Classify, tx.link_ref(meta, from));
                tx.hand_off(worker, header, frame, pool);
            }
            Verdict::Answer { refuses } => {
                let counters = tx.counters(meta.interface);
                counters.answered += 1;
                counters.count_drops(DropReason::Unsolicited, refuses.into());
                tx.send(meta, (from, 0), frame, pool);
            }
            Verdict::Reject { hash } => {
                tx.count_refused(meta, from, DropReason::HostFirewall);
                tx.send(meta, (from, hash), frame, pool);
            }
            Verdict::AskFirewall(query) => {
                let refused = match &mut self.firewall {
                    Some(firewall) => firewall.hold(query, tx.link_ref(meta, from), frame),
                    None => Some(frame),
                };
                self.refuse(meta, from, DropReason::HostFirewall, refused);
            }
            Verdict::AuthoriseBind(tuple) => {
                let refused = match from {
                    Link::Endpoint(sender) => self.pending_binds.hold(sender, tuple, frame),
                    _ => Some(frame),
                };
                self.refuse(meta, from, DropReason::RateLimit, refused);
            }
            Verdict::ProbeResult(result) => {
                if let (Some(firewall), Some(&mac)) = (&mut self.firewall, frame.first_chunk()) {
                    firewall.handle_probe_result(result, SeenAt::Egress(mac), tx);
                }
                pool.recycle(frame);
            }
            Verdict::FragmentQueued => pool.recycle(frame),
            Verdict::Drop(reason) => self.refuse(meta, from, reason, Some(frame)),
        }
    }

    #[inline]
    fn refuse(&mut self, meta: FrameMeta, from: Link, reason: DropReason, frame: Option<Frame>) {
        if let Some(frame) = frame {
            self.tx.count_refused(meta, from, reason);
            self.pool.recycle(frame);
        }
    }

    /// Reads any drop reason off the counters, so that the transmit side need not know of captures.
    #[cold]
    fn execute_and_capture(
        &mut self,
        meta: FrameMeta,
        from: Link,
        verdict: Verdict,
        frame: Frame,
        original: Frame,
    ) {
        let is_answer = matches!(verdict, Verdict::Answer { .. } | Verdict::Reject { .. });
        let answer = is_answer.then(|| self.pool.copy(&frame, frame.offload));
        let before = *self.tx.counters(meta.interface);
        self.execute(meta, from, verdict, frame);
        let dropped = self.tx.counters(meta.interface).dropped_since(&before);
        let (capture, pool) = (&mut self.capture, &mut self.pool);
        let trace = Trace::of_verdict(from, &verdict, self.switch.flood_targets(), dropped);
        trace.inspect(|trace| capture.record(meta, trace, &original, pool));
        pool.recycle(original);
        if let Some(answer) = answer {
            capture.record(meta, &Trace::generated(&from, "answer"), &answer, pool);
            pool.recycle(answer);
        }
    }

    /// Handles batches from other workers until they have caused about `budget` frames of work.
    /// Returns whether there were any.
    pub(crate) fn receive_handoffs(&mut self, budget: usize, now: Seconds) -> bool {
        let mut work = 0;
        while work < budget
            && let Some((sender, mut batch)) = self.tx.handoff().receive(&mut self.pool)
        {
            let (mut frames, mut reader) = (mem::take(&mut self.unpacked), batch.reader());
            while let Some(header) = reader.read(&mut frames, &mut self.pool) {
                let count = frames.len();
                self.tx.take_offered();
                self.handle_message(header, frames.drain(..), now);
                work += count.max(self.tx.take_offered());
            }
            self.unpacked = frames;
            self.tx.handoff().give_back(sender, batch);
        }
        work > 0
    }

    fn handle_message(&mut self, header: Header, mut frames: Drain<'_, Frame>, now: Seconds) {
        let (message, link_ref @ LinkRef { meta, link, .. }) = header;
        match message {
            Message::FirewallEvent => {
                for event in frames
                    .as_slice()
                    .iter()
                    .flat_map(|it| postcard::from_bytes(it))
                {
                    self.receive_firewall_event(event, now);
                }
            }
            _ if !self.tx.is_current(link_ref) => {
                let counters = self.tx.counters(meta.interface);
                counters.count_drops(DropReason::LinkError, frames.len() as u64);
            }
            Message::AddMac(mac) => self.switch.add_endpoint_mac(mac),
            Message::Transmit(queue) => {
                let targets = self.fast_path.repeat((link, queue), frames.len());
                self.tx.send_all(meta, targets, &mut frames, &mut self.pool);
            }
            Message::Classify => {
                self.switch.prefetch(link, frames.as_slice());
                loop {
                    self.try_fast_path(meta, link, &mut frames, now);
                    let Some(frame) = frames.next() else { break };
                    self.dispatch(meta, link, frame, now);
                }
            }
        }
        frames.for_each(|frame| self.pool.recycle(frame));
    }

    /// Passes the switch's firewall events to the supervisor, or to the worker that they concern.
    #[inline]
    pub(crate) fn deliver_firewall_events(&mut self) {
        if self.switch.firewall_events().is_empty() {
            return;
        }
        let mut events = mem::take(self.switch.firewall_events());
        for event in events.drain(..) {
            match (event, &mut self.firewall) {
                (FirewallEvent::DeleteConntrack(wire), Some(it)) => it.delete_conntrack(wire),
                (FirewallEvent::RefreshConntrack(wire), Some(it)) => it.refresh_conntrack(wire),
                (
                    FirewallEvent::AddNatAlias(wire, _) | FirewallEvent::RemoveNatAlias(wire, _),
                    _,
                ) => self.send_firewall_event(self.switch.worker_of(&wire), event),
                _ => {}
            }
        }
        // Put the vector back, to reuse its allocation.
        events.append(self.switch.firewall_events());
        *self.switch.firewall_events() = events;
    }

    /// An event for another worker goes through the hand-off queue, and so stays in order with frames.
    pub(super) fn send_firewall_event(&mut self, worker: usize, event: FirewallEvent) {
        if worker == self.switch.worker() {
            self.switch.handle_firewall_event(event);
        } else if let Ok(bytes) = postcard::to_stdvec(&event) {
            let any_link = self
                .tx
                .link_ref(FrameMeta::untagged(InterfaceId(0)), Link::Nic);
            let header = (Message::FirewallEvent, any_link);
            let frame = self.pool.copy(&bytes, Offload::Unverified);
            self.tx.hand_off(worker, header, frame, &mut self.pool);
        }
    }

    fn receive_firewall_event(&mut self, event: FirewallEvent, now: Seconds) {
        self.switch.handle_firewall_event(event);
        // A fast peer's reply can arrive before the NAT alias for its connection, and is then held as
        // a new flow. With the alias in place, it can be classified correctly.
        if let (FirewallEvent::AddNatAlias(wire, _), Some(firewall)) = (event, &mut self.firewall)
            && let Some((origin, frames)) = firewall.take_held_replies(wire)
        {
            for frame in frames {
                self.dispatch(origin.meta, origin.link, frame, now);
            }
        }
    }

    /// Sends RSTs for the TCP connections of services that have died.
    pub(crate) fn send_resets(&mut self, now: Seconds) {
        let pool = &mut self.pool;
        for _ in 0..RESETS_PER_ITERATION {
            let Some((interface, to, resets)) = self.switch.next_resets(now, pool) else {
                break;
            };
            let meta = FrameMeta::untagged(interface);
            for reset in resets {
                if self.capture.is_active() {
                    self.capture
                        .record(meta, &Trace::generated(&to, "reset"), &reset, pool);
                }
                self.tx.send(meta, (to, 0), reset, pool);
            }
        }
    }

    #[inline]
    pub(crate) fn flush(&mut self) {
        self.tx.flush(&mut self.pool);
    }
}
