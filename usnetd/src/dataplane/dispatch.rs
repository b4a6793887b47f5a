//! Passes received and handed-off frames through the switch, and executes its verdicts.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::vec::Drain;

use usnet_packet::offload::TunnelSegmentation;
use usnet_packet::{Batch, Frame, Offload, Pool, Tag, Tuple};
use usnet_sys::Notifier;

use super::capture::{CaptureTap, Trace};
use super::firewall::{HostFirewall, PendingQuery, SeenAt};
use super::handoff::{Handoff, Header, Message};
use super::meta::{FrameMeta, LinkRef};
use super::transmit::Transmitter;
use super::tx_queue::TxTarget;
use crate::switch::{DropReason, EndpointId, FirewallEvent, InterfaceId};
use crate::switch::{Link, Seconds, Switch, Verdict};

/// How many connections of dead services are reset in one iteration of the event loop.
const RESETS_PER_ITERATION: usize = 32;
/// The most frames of one endpoint that wait for a bind authorisation.
const MAX_PENDING_BINDS: usize = 32;

/// The switch, and the places where its verdicts can send a frame.
pub(super) struct Dispatcher {
    pub(super) switch: Switch,
    pub(super) tx: Transmitter,
    pub(super) capture: CaptureTap,
    /// All questions for the supervisor go through it: about rules, but also sockets, routes and
    /// neighbours. `None` until the supervisor has passed the sockets for it.
    pub(super) firewall: Option<HostFirewall>,
    /// Static and legacy endpoints may send from a port that they have not claimed. Such frames wait
    /// here while the control thread, woken by the notifier, asks whether the user may bind the port.
    pub(super) pending_binds: BTreeMap<EndpointId, Vec<(Tuple, Frame)>>,
    notifier: Option<Arc<Notifier>>,
    scratch: Scratch,
}

/// Vectors that are kept between calls, so that forwarding allocates nothing.
#[derive(Default)]
struct Scratch {
    /// The target of each fast-path frame that this worker forwards itself.
    targets: Vec<TxTarget>,
    /// For each fast-path frame that is handed off: its index, and the worker that owns its flow.
    handoffs: Vec<(u32, u32)>,
    /// The frames for `targets`, without the handed-off frames.
    local: Vec<Frame>,
    /// The frames from a hand-off batch.
    unpacked: Vec<Frame>,
}

impl Dispatcher {
    pub(super) fn new(switch: Switch, handoff: Handoff, notifier: Option<Arc<Notifier>>) -> Self {
        Self {
            switch,
            tx: Transmitter::new(handoff),
            capture: CaptureTap::default(),
            firewall: None,
            pending_binds: BTreeMap::new(),
            notifier,
            scratch: Scratch::default(),
        }
    }

    /// Forwards a batch from one link. A NIC's links also carry the frames of its VLANs.
    #[inline]
    pub(super) fn forward(&mut self, meta: FrameMeta, batch: &mut Batch, now: Seconds) {
        let mut frames = batch.drain();
        loop {
            let count = self.fast_path(meta, &mut frames, now);
            let counters = self.tx.counters(meta.interface);
            counters.traffic_on(meta.link).received += count as u64;
            let Some(frame) = frames.next() else { return };
            self.slow_path(meta, frame, now);
        }
    }

    /// Classifies frames in place up to the first that needs the slow path, and then moves them to
    /// their queues together. Returns their number. Only the slow path feeds the capture tap.
    #[inline(never)]
    fn fast_path(&mut self, meta: FrameMeta, frames: &mut Drain<'_, Frame>, now: Seconds) -> usize {
        if self.capture.is_active() {
            return 0;
        }
        let (tx, run) = (&mut self.tx, &mut self.scratch);
        run.targets.clear();
        run.handoffs.clear();
        for (index, frame) in (0..).zip(frames.as_slice()) {
            match self.switch.fast_path(meta.arrival(now), frame) {
                Some(Verdict::Forward { to, hash, .. }) => run.targets.push((to, hash)),
                Some(Verdict::HandOff(worker)) => run.handoffs.push((index, worker as u32)),
                _ => break,
            }
        }
        let count = run.targets.len() + run.handoffs.len();
        if run.handoffs.is_empty() {
            tx.send_all(meta, &run.targets, frames);
            return count;
        }
        let (header, mut taken) = ((Message::Classify, tx.link_ref(meta)), 0);
        for &(index, worker) in &run.handoffs {
            run.local.extend(frames.take((index - taken) as usize));
            let Some(frame) = frames.next() else { break };
            tx.hand_off(worker as usize, header, frame);
            taken = index + 1;
        }
        run.local.extend(frames.take(count - taken as usize));
        tx.send_all(meta, &run.targets, &mut run.local.drain(..));
        count
    }

    /// Strips any VLAN tag, which selects the interface, and dispatches the frame.
    #[inline(never)]
    fn slow_path(&mut self, mut meta: FrameMeta, mut frame: Frame, now: Seconds) {
        if let Link::Nic | Link::Kernel = meta.link {
            meta.tag = Tag::take(&mut frame);
        }
        let known = match meta.tag {
            Some(tag) => self.tx.interface_for_tag(meta.interface, tag),
            None => Some(meta.interface),
        };
        meta.interface = known.unwrap_or(meta.interface);
        let counters = self.tx.counters(meta.interface);
        counters.traffic_on(meta.link).received += 1;
        match known {
            Some(_) => self.dispatch(meta, frame, now),
            None => self.dispatch_with(meta, frame, |it, _, _| it.classify_unknown_vlan(meta.link)),
        }
    }

    fn dispatch(&mut self, meta: FrameMeta, frame: Frame, now: Seconds) {
        if meta.link == Link::Nic
            && let Some(tunnel) = TunnelSegmentation::of(&frame)
        {
            for segment in tunnel.segments(&frame, &mut self.tx.pool) {
                self.dispatch(meta, segment, now);
            }
            return self.tx.pool.recycle(frame);
        }
        self.dispatch_with(meta, frame, |switch, frame, pool| {
            switch.classify(meta.arrival(now), frame, pool)
        });
    }

    /// Gets a frame's verdict from `classify`, and executes it.
    #[inline]
    pub(super) fn dispatch_with(
        &mut self,
        meta: FrameMeta,
        mut frame: Frame,
        classify: impl FnOnce(&mut Switch, &mut Frame, &mut Pool) -> Verdict,
    ) {
        // A capture needs a copy: the switch may rewrite the frame, or replace it with an answer.
        let copy = (self.capture.is_active()).then(|| self.tx.pool.copy(&frame, frame.offload));
        let verdict = classify(&mut self.switch, &mut frame, &mut self.tx.pool);
        if let Some(mac) = self.switch.topology.learned_mac.take() {
            let header = (Message::AddMac(mac), self.tx.link_ref(meta));
            for worker in self.tx.handoff.other_workers() {
                let empty = self.tx.pool.take(0);
                self.tx.hand_off(worker, header, empty);
            }
        }
        self.deliver_firewall_events();
        match copy {
            None => self.execute(meta, verdict, frame),
            Some(copy) => self.execute_captured(meta, verdict, frame, copy),
        }
    }

    #[inline]
    fn execute(&mut self, meta: FrameMeta, verdict: Verdict, frame: Frame) {
        let tx = &mut self.tx;
        match verdict {
            Verdict::Forward { to, hash, .. } => tx.send(meta, (to, hash), frame),
            Verdict::Flood => {
                for &to in &self.switch.flooder.targets {
                    let copy = tx.pool.copy(&frame, frame.offload);
                    tx.send(meta, (to, 0), copy);
                }
                tx.pool.recycle(frame);
            }
            Verdict::HandOff(worker) => {
                tx.hand_off(worker, (Message::Classify, tx.link_ref(meta)), frame)
            }
            Verdict::Answer { refuses } => {
                let counters = tx.counters(meta.interface);
                counters.answered += 1;
                counters.count_drops(DropReason::Unsolicited, refuses.into());
                tx.send(meta, (meta.link, 0), frame);
            }
            Verdict::Reject { hash } => {
                tx.count_refused(meta, DropReason::HostFirewall);
                tx.send(meta, (meta.link, hash), frame);
            }
            Verdict::AskFirewall(query) => {
                let macs = frame.as_chunks().0.first_chunk();
                let (Some(firewall), Some(&macs)) = (&mut self.firewall, macs) else {
                    return tx.refuse(meta, DropReason::HostFirewall, frame);
                };
                let mut pending = PendingQuery::new(query, tx.link_ref(meta), macs);
                pending.frames.push(frame);
                for frame in firewall.hold(pending).into_iter().flat_map(|it| it.frames) {
                    tx.refuse(meta, DropReason::HostFirewall, frame);
                }
            }
            Verdict::AuthoriseBind(tuple) => self.hold_for_bind(meta, tuple, frame),
            Verdict::ProbeResult(result) => {
                if let (Some(firewall), Some(&mac)) = (&mut self.firewall, frame.first_chunk()) {
                    firewall.handle_result(result, SeenAt::Egress(mac), tx);
                }
                tx.pool.recycle(frame);
            }
            Verdict::LookUp(lookup) => match &mut self.firewall {
                Some(firewall) => firewall.look_up(lookup, tx.link_ref(meta), frame),
                None => tx.refuse(meta, DropReason::Unsolicited, frame),
            },
            Verdict::Resolve(hop) => {
                self.firewall.iter_mut().for_each(|it| it.resolve(hop));
                tx.pool.recycle(frame);
            }
            Verdict::FragmentQueued | Verdict::Parked => tx.pool.recycle(frame),
            Verdict::Drop(reason) => tx.refuse(meta, reason, frame),
        }
    }

    fn hold_for_bind(&mut self, meta: FrameMeta, tuple: Tuple, frame: Frame) {
        if let Link::Endpoint(sender) = meta.link
            && let waiting = self.pending_binds.entry(sender).or_default()
            && waiting.len() < MAX_PENDING_BINDS
        {
            waiting.push((tuple, frame));
            return self.notifier.iter().for_each(|it| it.notify());
        }
        self.tx.refuse(meta, DropReason::RateLimit, frame);
    }

    /// Executes a verdict and captures `copy`, the frame as it was received. The reason for any drop is
    /// read off the counters, so that the transmit side need not know of captures.
    #[cold]
    fn execute_captured(&mut self, meta: FrameMeta, verdict: Verdict, frame: Frame, copy: Frame) {
        let is_answer = matches!(verdict, Verdict::Answer { .. } | Verdict::Reject { .. });
        let answer = is_answer.then(|| self.tx.pool.copy(&frame, frame.offload));
        let before = *self.tx.counters(meta.interface);
        self.execute(meta, verdict, frame);
        let dropped = self.tx.counters(meta.interface).dropped_since(&before);
        let (capture, pool) = (&mut self.capture, &mut self.tx.pool);
        let trace = Trace::of_verdict(meta, &verdict, &self.switch.flooder.targets, dropped);
        trace.inspect(|trace| capture.record(trace, &copy, pool));
        pool.recycle(copy);
        if let Some(answer) = answer {
            capture.record(&Trace::generated(&meta, "answer"), &answer, pool);
            pool.recycle(answer);
        }
    }

    /// Handles batches from other workers until they have caused about `budget` frames of work.
    /// Returns whether there were any.
    pub(super) fn receive_handoffs(&mut self, budget: usize, now: Seconds) -> bool {
        let mut work = 0;
        while work < budget
            && let Some((sender, mut batch)) = self.tx.handoff.receive(&mut self.tx.pool)
        {
            let (mut frames, mut reader) = (mem::take(&mut self.scratch.unpacked), batch.reader());
            while let Some(header) = reader.read(&mut frames, &mut self.tx.pool) {
                let count = frames.len();
                self.tx.offered = 0;
                self.handle_message(header, frames.drain(..), now);
                work += count.max(self.tx.offered);
            }
            self.scratch.unpacked = frames;
            self.tx.handoff.give_back(sender, batch);
        }
        work > 0
    }

    fn handle_message(&mut self, header: Header, mut frames: Drain<'_, Frame>, now: Seconds) {
        let (message, link_ref @ LinkRef { meta, .. }) = header;
        match message {
            Message::FirewallEvent => {
                let encoded = frames.as_slice().iter();
                let events = encoded.flat_map(|it| postcard::from_bytes(it));
                events.for_each(|event| self.receive_firewall_event(event, now));
            }
            _ if !self.tx.is_current(link_ref) => {
                let counters = self.tx.counters(meta.interface);
                counters.count_drops(DropReason::LinkError, frames.len() as u64);
            }
            Message::AddMac((on, mac, id)) => self.switch.topology[on].set_endpoint_mac(id, mac),
            Message::Transmit(queue) => {
                let targets = &mut self.scratch.targets;
                targets.clear();
                targets.resize(frames.len(), (meta.link, queue));
                self.tx.send_all(meta, targets, &mut frames);
            }
            Message::Classify => {
                self.switch.prefetch(meta.link, frames.as_slice());
                loop {
                    self.fast_path(meta, &mut frames, now);
                    let Some(frame) = frames.next() else { break };
                    self.dispatch(meta, frame, now);
                }
            }
        }
        frames.for_each(|frame| self.tx.pool.recycle(frame));
    }

    /// Passes the switch's firewall events to the supervisor, or to the worker that they concern.
    #[inline]
    pub(super) fn deliver_firewall_events(&mut self) {
        while let Some(event) = self.switch.connections.next_firewall_event() {
            match (event, &mut self.firewall) {
                (FirewallEvent::DeleteConntrack(wire), Some(it)) => it.delete_conntrack(wire),
                (FirewallEvent::RefreshConntrack(wire), Some(it)) => it.refresh_conntrack(wire),
                (FirewallEvent::AddNatAlias(wire, _), _)
                | (FirewallEvent::RemoveNatAlias(wire, _), _) => {
                    self.send_firewall_event(self.switch.worker_of(&wire), event)
                }
                _ => {}
            }
        }
    }

    /// An event for another worker goes through the hand-off queue, and so stays in order with frames.
    pub(super) fn send_firewall_event(&mut self, worker: usize, event: FirewallEvent) {
        if worker == self.switch.worker.index {
            self.switch.connections.handle_firewall_event(event);
        } else if let Ok(bytes) = postcard::to_stdvec(&event) {
            let unused = FrameMeta::untagged(InterfaceId(0), Link::Nic);
            let header = (Message::FirewallEvent, self.tx.link_ref(unused));
            let frame = self.tx.pool.copy(&bytes, Offload::Unverified);
            self.tx.hand_off(worker, header, frame);
        }
    }

    fn receive_firewall_event(&mut self, event: FirewallEvent, now: Seconds) {
        self.switch.connections.handle_firewall_event(event);
        // A fast peer's reply can arrive before the NAT alias for its connection, and is then held as
        // a new flow. With the alias in place, it can be classified correctly.
        if let (FirewallEvent::AddNatAlias(wire, _), Some(firewall)) = (event, &mut self.firewall)
            && let Some((origin, frames)) = firewall.take_held_replies(wire)
        {
            for frame in frames {
                self.dispatch(origin.meta, frame, now);
            }
        }
    }

    /// Forwards a batch of the frames that have waited for their port's next listener.
    pub(super) fn forward_parked(&mut self, now: Seconds) {
        for _ in 0..Batch::MAX_FRAMES {
            let next = self.switch.parking.next_ready(&mut self.tx.pool);
            let Some((on, frame)) = next else { break };
            let meta = FrameMeta::untagged(on, Link::Nic);
            self.dispatch_with(meta, frame, |switch, frame, pool| {
                switch.classify_parked(meta.arrival(now), frame, pool)
            });
        }
    }

    /// Sends RSTs for the TCP connections of services that have died.
    pub(super) fn send_resets(&mut self, now: Seconds) {
        for _ in 0..RESETS_PER_ITERATION {
            let next = self.switch.next_resets(now, &mut self.tx.pool);
            let Some((on, to, resets)) = next else { break };
            let meta = FrameMeta::untagged(on, to);
            for reset in resets {
                if self.capture.is_active() {
                    let trace = Trace::generated(&meta, "reset");
                    self.capture.record(&trace, &reset, &mut self.tx.pool);
                }
                self.tx.send(meta, (to, 0), reset);
            }
        }
    }
}
