//! One transmit queue: enqueues frames on it, adapting them to its link and counting them.

use std::vec::Drain;

use usnet_devices::queue::{Full, Transmit};
use usnet_packet::{Capabilities, Frame, Pool, Tag, offload};

use super::counters::{InterfaceCounters, LinkCounters};
use crate::switch::{DropReason, Link};

/// Where a classified frame goes: the link, and the flow hash that selects one of its queues.
pub(super) type TxTarget = (Link, u32);

#[inline]
pub(super) fn select_queue(hash: u32, queue_count: usize) -> usize {
    match queue_count {
        0 | 1 => 0,
        _ => (hash % queue_count as u32) as usize,
    }
}

/// One of a link's transmit queues, as one worker sees it.
pub(super) enum TxQueue {
    Local(LocalQueue),
    /// The worker with this number owns the queue.
    Remote(usize),
}

pub(super) struct LocalQueue {
    pub(super) queue: Box<dyn Transmit>,
    pub(super) capabilities: Capabilities,
    pub(super) needs_flush: bool,
}

impl TxQueue {
    pub(super) fn local(queue: Box<dyn Transmit>) -> Self {
        Self::Local(LocalQueue {
            capabilities: queue.capabilities(),
            queue,
            needs_flush: false,
        })
    }
}

/// A transmit queue with all that enqueueing needs, looked up once for a run of frames.
pub(super) struct TxWriter<'a> {
    pub(super) queue: &'a mut dyn Transmit,
    pub(super) link: Link,
    pub(super) queue_index: usize,
    pub(super) queue_count: usize,
    pub(super) capabilities: Capabilities,
    /// The VLAN tag to insert.
    pub(super) tag: Option<Tag>,
    pub(super) counters: &'a mut InterfaceCounters,
    pub(super) link_counters: &'a mut LinkCounters,
    pub(super) offered: &'a mut usize,
    pub(super) pool: &'a mut Pool,
}

impl TxWriter<'_> {
    /// Whether the frame needs no tag, checksum or segmentation.
    #[inline(always)]
    pub(super) fn takes_unchanged(&self, frame: &Frame) -> bool {
        self.tag.is_none() && offload::suits(frame, self.capabilities)
    }

    /// How many of the leading frames are for this queue and can be enqueued unchanged.
    #[inline(always)]
    pub(super) fn run_len(&self, targets: &[TxTarget], frames: &[Frame]) -> usize {
        let is_here = |(link, hash)| {
            link == self.link && select_queue(hash, self.queue_count) == self.queue_index
        };
        let fits = |&(&target, frame): &(_, _)| is_here(target) && self.takes_unchanged(frame);
        targets.iter().zip(frames).take_while(fits).count()
    }

    #[inline(always)]
    pub(super) fn enqueue_many(&mut self, frames: &mut Drain<'_, Frame>, count: usize) {
        let enqueued = self.queue.enqueue_many(frames, count, self.pool);
        self.count(count, enqueued);
    }

    #[inline(always)]
    pub(super) fn enqueue(&mut self, frame: Frame) {
        let is_enqueued = enqueue_or_recycle(self.queue, frame, self.pool);
        self.count(1, is_enqueued.into());
    }

    /// Inserts the VLAN tag, does in software the offloads that the link lacks, and enqueues the result.
    #[inline(never)]
    pub(super) fn adapt_and_enqueue(mut self, frame: Frame) {
        let tagged = match self.tag {
            Some(tag) => tag.put(frame, self.pool),
            None => Some(frame),
        };
        let Some(frame) = tagged else {
            return self.counters.count_drops(DropReason::TooBig, 1);
        };
        let (mut offered, mut enqueued) = (0, 0);
        let result = offload::fit(frame, self.capabilities, self.pool, |segment, pool| {
            offered += 1;
            enqueued += usize::from(enqueue_or_recycle(self.queue, segment, pool));
        });
        self.count(offered, enqueued);
        result.unwrap_or_else(|error| self.counters.count_drops(error.into(), 1));
    }

    #[inline(always)]
    fn count(&mut self, offered: usize, enqueued: usize) {
        let (sent, dropped) = (enqueued as u64, (offered - enqueued) as u64);
        *self.offered += offered;
        self.counters.traffic_on(self.link).sent += sent;
        self.counters.count_drops(DropReason::LinkFull, dropped);
        self.link_counters.frames.sent += sent;
        self.link_counters.dropped.sent += dropped;
    }
}

#[inline(always)]
fn enqueue_or_recycle(queue: &mut dyn Transmit, frame: Frame, pool: &mut Pool) -> bool {
    let result = queue.enqueue(frame, pool);
    result.map_err(|Full(frame)| pool.recycle(frame)).is_ok()
}
