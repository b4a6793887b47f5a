//! A worker's receive side: gives each active queue a turn, and shares the worker's time fairly between
//! endpoints.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use usnet_devices::queue::{BusyPoll, Receive};
use usnet_packet::Batch;
use usnet_sys::Poller;

use super::dispatch::Dispatcher;
use super::held_frames;
use super::meta::FrameMeta;
use crate::switch::{EndpointId, InterfaceId, Link, Seconds};

/// The most batches in a NIC's turn; other links get one. A burst that overruns the NIC's queue costs all
/// services frames, and not only the one that it is for.
const NIC_BATCHES: usize = 16;
/// A token bucket limits the batches after the first of a turn, so that a lasting flood leaves time for
/// replies. It gains one token in this time, and fills in [`BUCKET_FILL_TIME`].
const TOKEN_INTERVAL: Duration = Duration::from_millis(1);
const BUCKET_FILL_TIME: Duration = Duration::from_secs(8);
/// The most batches that one drain takes from a link.
const MAX_DRAIN_BATCHES: usize = 64;
/// While a hand-off queue is congested, an endpoint that causes hand-offs is polled only this often.
const THROTTLE_INTERVAL: Duration = Duration::from_millis(1);

/// Called on a worker thread when an endpoint's channel fails.
pub type OnFailure = Arc<dyn Fn(io::Error) + Send + Sync>;

#[derive(Clone, Copy)]
enum Polled {
    Empty,
    PartialBatch,
    FullBatch,
    Throttled,
}

struct RxQueue {
    meta: FrameMeta,
    queue: Box<dyn Receive>,
    /// Whether it is in [`Receiver::active`].
    is_active: bool,
    /// For an endpoint, the most frames in its next batch. If its frames multiply, by segmentation or
    /// flooding, the quota shrinks until they make about one batch of output.
    quota: usize,
    /// For an endpoint, the time of its last batch if that put frames in a hand-off queue.
    handed_off_at: Option<Duration>,
    /// For a NIC, when its token bucket will be full again.
    bucket_full_at: Duration,
    busy_poll: BusyPoll,
}

impl RxQueue {
    /// Takes the queue's turn. An endpoint's frames can wait in its ring while another worker catches
    /// up, whereas the wire's would be lost.
    fn poll(
        &mut self,
        batch: &mut Batch,
        dispatcher: &mut Dispatcher,
        time: Duration,
    ) -> io::Result<Polled> {
        let now = time.as_secs() as Seconds;
        match self.meta.link {
            Link::Endpoint(_) => {}
            Link::Nic => return self.poll_nic(batch, dispatcher, time),
            _ => return self.forward_batch(batch, Batch::MAX_FRAMES, dispatcher, now),
        }
        let (handoff, is_recent) = (&dispatcher.tx.handoff, |at| time < at + THROTTLE_INTERVAL);
        if self.handed_off_at.is_some_and(is_recent) && handoff.is_congested() {
            return Ok(Polled::Throttled);
        }
        let before = handoff.bytes_in_flight();
        let polled = self.forward_batch(batch, self.quota, dispatcher, now);
        self.handed_off_at = (dispatcher.tx.handoff.bytes_in_flight() > before).then_some(time);
        polled
    }

    /// A batch that causes hand-offs ends the turn, since the other workers' turns are not longer.
    fn poll_nic(
        &mut self,
        batch: &mut Batch,
        dispatcher: &mut Dispatcher,
        time: Duration,
    ) -> io::Result<Polled> {
        let (now, before) = (
            time.as_secs() as Seconds,
            dispatcher.tx.handoff.bytes_in_flight(),
        );
        let mut polled = self.forward_batch(batch, Batch::MAX_FRAMES, dispatcher, now)?;
        for _ in 1..NIC_BATCHES {
            if !matches!(polled, Polled::FullBatch)
                || self.bucket_full_at >= time + BUCKET_FILL_TIME
                || dispatcher.tx.handoff.bytes_in_flight() > before
            {
                break;
            }
            self.bucket_full_at = self.bucket_full_at.max(time) + TOKEN_INTERVAL;
            match self.forward_batch(batch, Batch::MAX_FRAMES, dispatcher, now)? {
                Polled::FullBatch => {}
                _ => polled = Polled::PartialBatch,
            }
        }
        Ok(polled)
    }

    fn forward_batch(
        &mut self,
        batch: &mut Batch,
        limit: usize,
        dispatcher: &mut Dispatcher,
        now: Seconds,
    ) -> io::Result<Polled> {
        batch.limit_to(limit);
        let result = self.queue.dequeue(batch, &mut dispatcher.tx.pool);
        let (polled, count) = match (batch.is_full(), batch.len()) {
            (_, 0) => return result.map(|()| Polled::Empty),
            (true, count) => (Polled::FullBatch, count),
            (false, count) => (Polled::PartialBatch, count),
        };
        let (interface, link) = (self.meta.interface, self.meta.link);
        dispatcher.switch.prefetch(link, batch);
        let counters = dispatcher.tx.link_counters(interface, link);
        counters.frames.received += count as u64;
        dispatcher.tx.offered = 0;
        dispatcher.forward(self.meta, batch, now);
        held_frames::apply_firewall_decisions(dispatcher, now);
        dispatcher.tx.flush();
        // The quota falls at once but rises by only one frame per batch, so that an endpoint gains
        // nothing by alternating cheap and expensive frames.
        if let Some(fair) = (Batch::MAX_FRAMES * count).checked_div(dispatcher.tx.offered) {
            self.quota = fair.clamp(1, self.quota + 1).min(Batch::MAX_FRAMES);
        }
        result.map(|()| polled)
    }
}

/// The receive queues that one worker owns.
pub(super) struct Receiver {
    pub(super) poller: Poller,
    /// A queue's index is its epoll token.
    queues: Vec<Option<RxQueue>>,
    /// The queues that are being polled. The others cost nothing until epoll reports them.
    pub(super) active: Vec<usize>,
    pub(super) on_failure: BTreeMap<EndpointId, OnFailure>,
    batch: Batch,
    /// The initial busy-poll state of each new queue.
    busy_poll: BusyPoll,
}

impl Receiver {
    pub(super) fn new(poller: Poller, busy_poll: BusyPoll) -> Self {
        Self {
            poller,
            queues: Vec::new(),
            active: Vec::new(),
            on_failure: BTreeMap::new(),
            batch: Batch::default(),
            busy_poll,
        }
    }

    pub(super) fn add_queue(&mut self, meta: FrameMeta, queue: Box<dyn Receive>) -> io::Result<()> {
        let free = self.queues.iter().position(Option::is_none);
        let index = free.unwrap_or_else(|| {
            self.queues.push(None);
            self.queues.len() - 1
        });
        self.poller.watch(queue.readiness(), index as u64)?;
        self.queues[index] = Some(RxQueue {
            meta,
            queue,
            is_active: false,
            quota: Batch::MAX_FRAMES,
            handed_off_at: None,
            bucket_full_at: Duration::ZERO,
            busy_poll: self.busy_poll,
        });
        self.activate(index);
        Ok(())
    }

    pub(super) fn remove_queues(&mut self, meta: FrameMeta) -> Vec<Box<dyn Receive>> {
        let mut removed = Vec::new();
        for slot in &mut self.queues {
            if let Some(rx) = slot.take_if(|rx| rx.meta == meta) {
                self.poller.unwatch(rx.queue.readiness());
                removed.push(rx.queue);
            }
        }
        self.active.retain(|&index| self.queues[index].is_some());
        removed
    }

    pub(super) fn activate(&mut self, index: usize) {
        if let Some(Some(rx)) = self.queues.get_mut(index)
            && !mem::replace(&mut rx.is_active, true)
        {
            self.active.push(index);
        }
    }

    /// Forwards a batch from each active queue, or several from a NIC's. Deactivates the queues that have
    /// run empty and are past their busy-poll window. Returns whether a queue had frames and has more.
    pub(super) fn poll(&mut self, dispatcher: &mut Dispatcher, time: Duration) -> bool {
        let (mut is_busy, now) = (false, time.as_secs() as Seconds);
        self.active.retain(|&index| {
            let Some(rx) = &mut self.queues[index] else {
                return false;
            };
            rx.is_active = match (rx.poll(&mut self.batch, dispatcher, time), rx.meta.link) {
                (Ok(polled), _) => {
                    let had_frames = matches!(polled, Polled::PartialBatch | Polled::FullBatch);
                    let keeps_polling = rx.busy_poll.should_poll(had_frames, time);
                    let has_more = matches!(polled, Polled::FullBatch | Polled::Throttled)
                        || (!keeps_polling && !rx.queue.prepare_to_sleep());
                    is_busy |= had_frames && has_more;
                    has_more || keeps_polling
                }
                (Err(error), Link::Endpoint(id)) => {
                    match self.on_failure.remove(&id) {
                        Some(on_failure) => on_failure(error),
                        // A static or legacy endpoint may stay attached for ever. Remove its flows,
                        // which would block other users' claims on their ports.
                        None => dispatcher.switch.remove_flows(id, now),
                    }
                    false
                }
                // The device is down or gone. The supervisor learns that from netlink.
                (Err(error), link) => {
                    tracing::debug!("reading from {link}: {error}");
                    false
                }
            };
            rx.is_active
        });
        is_busy
    }

    /// Forwards what is waiting on a link, ignoring its quota. Returns `false` if it stopped early
    /// because a hand-off queue is congested.
    pub(super) fn drain(&mut self, link: Link, dispatcher: &mut Dispatcher, now: Seconds) -> bool {
        let mut budget = 0..MAX_DRAIN_BATCHES;
        for index in 0..self.queues.len() {
            if !matches!(&self.queues[index], Some(rx) if rx.meta.link == link) {
                continue;
            }
            self.activate(index);
            // An error can be ignored here, because the next `poll` gets it again.
            while budget.next().is_some()
                && let Some(rx) = &mut self.queues[index]
                && let Ok(Polled::FullBatch) =
                    rx.forward_batch(&mut self.batch, Batch::MAX_FRAMES, dispatcher, now)
            {
                if dispatcher.tx.handoff.is_congested() {
                    return false;
                }
            }
        }
        true
    }

    /// How many frames the interface's queues have lost to overruns since the last call.
    pub(super) fn take_lost(&mut self, interface: InterfaceId) -> u64 {
        let all = self.queues.iter_mut().flatten();
        let own = all.filter(|rx| rx.meta.interface == interface);
        own.map(|rx| rx.queue.take_lost()).sum()
    }
}
