//! The relay's TCP: it ends a peer's connection, and makes another one to the kernel. Only payload
//! crosses. `docs/reference/relay.md` states what the kernel can receive.
//!
//! Each connection has two *legs*, one on each [`Side`], whose tuples mirror each other. Until both
//! handshakes are complete it is an `opening`, which has no buffers. It then becomes a `splice`.
//!
//! The relay needs no routes or neighbours. Like a bridge, it sends each leg's frames with the
//! interface and the Ethernet addresses that the other leg's frames arrive with.

mod flood;
mod handshakes;
mod legs;
mod links;
mod opening;
mod splice;

use std::rc::Rc;
use std::sync::Arc;

use nix::errno::Errno;
use smoltcp::time::{Duration, Instant};
use usnet_packet::{Content, Frame, IcmpError, Packet, Side, Transport, Tuple};

use super::info::TcpInfo;
use super::table::{TupleEntry, TupleUse};
use crate::counters::{Counter, Counters};
use crate::ingress::IncomingSegment;
use crate::ip::TransmitQueue;
use crate::memory::MemoryPool;
use crate::options::Congestion;
use handshakes::Handshakes;
use legs::{Handle, Legs, Stage};
use links::Hop;
use splice::Splice;

/// The most timers, and the most blocked legs, that one [`Relay::run`] handles on each side.
const MAX_EVENTS: usize = 256;
/// After a link is attached, [`MAX_EVENTS`] legs on its side announce themselves this often.
const ANNOUNCE_INTERVAL: Duration = Duration::from_millis(5);
/// How soon a full transmit queue is tried again.
const RETRY: Duration = Duration::from_millis(1);

/// All relayed connections. Pass it a batch of frames, and then call [`Self::run`].
pub struct Relay<Q> {
    legs: Legs<Q>,
    handshakes: Handshakes,
    memory: Arc<MemoryPool>,
    /// The connections that have had a frame since the last [`Self::run`].
    touched: Vec<Handle>,
    /// For each side, the table's cursor below which the legs have yet to announce themselves.
    unannounced: [usize; 2],
    next_announcement: Instant,
}

impl<Q: TransmitQueue> Relay<Q> {
    /// The connections are charged to `memory`, and use `congestion` towards their peers.
    pub fn new(memory: Arc<MemoryPool>, congestion: Congestion) -> Self {
        Self {
            legs: Legs::new(),
            handshakes: Handshakes::new(Arc::clone(&memory), congestion),
            memory,
            touched: Vec::new(),
            unannounced: [0; 2],
            next_announcement: Instant::ZERO,
        }
    }

    /// Gives one side of an interface a queue, or with `None` takes it away. Interfaces are numbered
    /// from zero. A new queue may lead to a new switch, so all legs on that side then send a probe.
    pub fn set_link(&mut self, side: Side, interface: u32, queue: Option<Q>) {
        if queue.is_some() {
            self.unannounced[side] = usize::MAX;
        }
        self.legs.links.get_mut().set(side, interface, queue);
    }

    /// Handles a frame that has arrived on one side of an interface.
    pub fn receive(&mut self, now: Instant, side: Side, interface: u32, frame: &mut Frame) {
        let Ok(
            packet @ Packet {
                content: Content::Ip(ip),
                ..
            },
        ) = Packet::parse(frame)
        else {
            return;
        };
        if !ip.has_valid_checksum(frame) {
            return;
        }
        let arrival = Hop::of(side, interface, &packet, &ip, frame);
        if let Some(error) = ip.icmp_error(frame) {
            self.handle_icmp_error(now, side, &error);
        } else if let Transport::Tcp(_) = ip.transport
            && let Some(incoming) = IncomingSegment::parse(interface, &packet, &ip, frame)
        {
            self.legs.count(side, Counter::TcpInSegs);
            self.handle_segment(now, side, arrival, incoming);
        }
    }

    fn handle_segment(
        &mut self,
        now: Instant,
        side: Side,
        arrival: Hop,
        incoming: IncomingSegment,
    ) {
        let tuple = incoming.path.tuple;
        // The tuple's last connection may have ended earlier in this batch.
        if incoming.is_syn()
            && let Some(handle) = self.legs.tables[side].connection(&tuple)
        {
            self.update(now, &handle, |_| ());
        }
        let (legs, handshakes) = (&mut self.legs, &mut self.handshakes);
        let handle = match legs.tables[side].connection(&tuple) {
            Some(handle) => {
                handshakes.advance(now, legs, &handle, (side, arrival), &incoming);
                Some(handle)
            }
            None => handshakes.begin(now, legs, (side, arrival), &incoming),
        };
        if let Some(handle) = handle
            && let Stage::Open(splice) = &mut *handle.borrow_mut()
        {
            splice.receive(now, &legs.links, (side, arrival), incoming);
            if !std::mem::replace(&mut splice.is_touched, true) {
                self.touched.push(Rc::clone(&handle));
            }
        }
    }

    fn handle_icmp_error(&mut self, now: Instant, side: Side, error: &IcmpError) {
        let Some(handle) = self.legs.tables[side].connection(&error.tuple) else {
            return;
        };
        match &mut *handle.borrow_mut() {
            Stage::Opening(opening) => {
                if opening.pass_icmp_error(self.legs.links.get_mut(), side, error) {
                    self.legs.remove(opening);
                }
            }
            Stage::Open(splice) => splice.handle_icmp_error(now, &self.legs.links, side, error),
        }
        self.update(now, &handle, |_| ());
    }

    /// Changes a splice, and sends what follows from that. It does nothing to an opening.
    fn update(&mut self, now: Instant, handle: &Handle, change: impl FnOnce(&mut Splice)) {
        if let Stage::Open(splice) = &mut *handle.borrow_mut() {
            change(splice);
            splice.run(now, &self.legs.links, &mut self.legs.tables);
        }
    }

    /// Moves the received data, runs the timers and flushes the queues. Returns when to be called again.
    pub fn run(&mut self, now: Instant, wakeups: &mut Q::Wakeups) -> Option<Instant> {
        let mut touched = std::mem::take(&mut self.touched);
        for handle in touched.drain(..) {
            self.update(now, &handle, |splice| splice.is_touched = false);
        }
        self.touched = touched;
        for side in Side::BOTH {
            self.handle_timers(now, side);
            self.resume_blocked(now, side);
        }
        let announcement = self.announce(now);
        let is_flushed = self.legs.links.get_mut().flush(wakeups);
        let [wire, kernel] = self.legs.tables.each_ref().map(|it| it.deadline());
        let retry = (!is_flushed).then_some(now + RETRY);
        let deadlines = [wire, kernel, retry, announcement, self.memory.trim(now)];
        deadlines.into_iter().flatten().min()
    }

    fn handle_timers(&mut self, now: Instant, side: Side) {
        for _ in 0..MAX_EVENTS {
            match self.legs.tables[side].pop_expired(now) {
                Some((_, TupleEntry::Open(handle))) => {
                    if let Stage::Opening(opening) = &*handle.borrow() {
                        opening.reset_callee(self.legs.links.get_mut());
                        self.legs.remove(opening);
                    }
                    self.update(now, &handle, |it| it.legs[side].handle_timeout());
                }
                Some((tuple, _)) => self.legs.tables[side].remove(tuple),
                None => break,
            }
        }
    }

    fn resume_blocked(&mut self, now: Instant, side: Side) {
        for _ in 0..MAX_EVENTS {
            let Some(tuple) = self.legs.links.get_mut().pop_unblocked(side) else {
                break;
            };
            if let Some(handle) = self.legs.tables[side].connection(&tuple) {
                self.update(now, &handle, |it| it.legs[side].handle_unblocked());
            }
        }
    }

    /// Has the next legs send a probe. Returns when to go on, if any are left.
    fn announce(&mut self, now: Instant) -> Option<Instant> {
        if self.unannounced != [0; 2] && now >= self.next_announcement {
            self.next_announcement = now + ANNOUNCE_INTERVAL;
            for side in Side::BOTH {
                let page = self.legs.tables[side].page(&mut self.unannounced[side], MAX_EVENTS);
                for (_, usage) in page {
                    if let TupleUse::Connection(handle) = usage {
                        self.update(now, &handle, |it| it.legs[side].announce());
                    }
                }
            }
        }
        (self.unannounced != [0; 2]).then_some(self.next_announcement)
    }

    /// Whether it has no connection, not even one that is being opened.
    pub fn is_idle(&self) -> bool {
        self.legs.tables.iter().all(|it| it.counts.open == 0)
    }

    /// What it has counted on the wire's side.
    pub fn counters(&self) -> Counters {
        self.legs.links.borrow().counters
    }

    /// The legs on the wire's side, [page by page](super::Table::page).
    pub fn page(&self, now: Instant, cursor: &mut usize, count: usize) -> Vec<(Tuple, TcpInfo)> {
        let page = self.legs.tables[Side::Wire].page(cursor, count).into_iter();
        let rows = page.filter_map(|(tuple, usage)| match usage {
            TupleUse::Connection(handle) => Some((tuple, handle.borrow().info(now))),
            _ => None,
        });
        rows.collect()
    }

    /// Resets a connection at both ends. `tuple` is that of its leg on the wire's side.
    pub fn kill(&mut self, now: Instant, tuple: &Tuple) {
        if let Some(handle) = self.legs.tables[Side::Wire].connection(tuple) {
            self.abort(now, &handle);
        }
    }

    /// Resets up to `count` connections at both ends.
    pub fn kill_some(&mut self, now: Instant, count: usize) {
        let all = self.legs.tables.iter().flat_map(|it| it.connections());
        for handle in Vec::from_iter(all.take(count).cloned()) {
            self.abort(now, &handle);
        }
    }

    fn abort(&mut self, now: Instant, handle: &Handle) {
        if let Stage::Opening(opening) = &*handle.borrow() {
            opening.reset_caller(self.legs.links.get_mut());
            opening.reset_callee(self.legs.links.get_mut());
            self.legs.remove(opening);
        }
        let abort = |it: &mut Splice| {
            it.legs
                .iter_mut()
                .for_each(|it| it.abort(Errno::ECONNABORTED))
        };
        self.update(now, handle, abort);
    }
}
