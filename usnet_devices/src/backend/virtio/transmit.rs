//! A transmit queue (§5.1.6.2). Frames are copied one after another into a circular arena, so that a frame of
//! any size takes one descriptor. It needs no interrupt: the next flush takes the sent buffers back.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::vec::Drain;

use usnet_packet::{Capabilities, Frame, Offload, Pool};

use super::ring::{BUFFERS, Ring};
use crate::backend::vnet::{self, VIRTIO_HEADER_LEN};
use crate::queue::{Doorbell, Flushed, Full, Transmit};

/// Room for 31 of the largest frames.
pub(super) const ARENA_LEN: usize = 2 << 20;
const CACHE_LINE: usize = 64;
/// In place of a frame's start: the device does not have this descriptor.
const RETURNED: usize = usize::MAX;
/// While the ring is full, at most so many frames and bytes wait.
const MAX_BACKLOG: usize = 1024;
const MAX_BACKLOG_BYTES: usize = 4 << 20;

pub(super) struct VirtioSender {
    ring: Ring,
    capabilities: Capabilities,
    doorbell: Arc<Doorbell>,
    /// Descriptors are used in turn. These count the first that is not free again, and the next to use.
    oldest: u16,
    next: u16,
    /// By id, where the frame starts, or [`RETURNED`]. Positions count up, and wrap in the arena.
    starts: Box<[usize]>,
    /// The position after the latest frame, and the one that no frame may reach.
    head: usize,
    limit: usize,
    backlog: VecDeque<Frame>,
    backlog_bytes: usize,
}

impl VirtioSender {
    pub(super) fn new(mut ring: Ring, capabilities: Capabilities, doorbell: OwnedFd) -> Self {
        ring.list_all_in_order();
        Self {
            starts: vec![RETURNED; ring.size.into()].into(),
            ring,
            capabilities,
            doorbell: Arc::new(Doorbell::Event(doorbell)),
            oldest: 0,
            next: 0,
            head: 0,
            limit: ARENA_LEN,
            backlog: VecDeque::with_capacity(MAX_BACKLOG),
            backlog_bytes: 0,
        }
    }

    /// Copies frames into the ring while there is room, and returns how many.
    #[inline(always)]
    fn fill<'a>(&mut self, frames: impl Iterator<Item = &'a Frame>) -> usize {
        let (first, mut next, mut head, limit) = (self.next, self.next, self.head, self.limit);
        let free = self.ring.size - first.wrapping_sub(self.oldest);
        for frame in frames.take(free.into()) {
            let (bytes, mut start) = (&**frame, head);
            let len = VIRTIO_HEADER_LEN + bytes.len();
            if start % ARENA_LEN + len > ARENA_LEN {
                std::hint::cold_path();
                start = start.next_multiple_of(ARENA_LEN);
            }
            if start + len > limit {
                break;
            }
            let (id, offset) = (self.ring.slot(next), BUFFERS + start % ARENA_LEN);
            self.ring.memory.write(offset, &[0; VIRTIO_HEADER_LEN]);
            if let Offload::Partial(_) | Offload::Segments(..) = frame.offload {
                self.ring.memory.write(offset, &vnet::encode(frame));
            }
            self.ring.memory.write(offset + VIRTIO_HEADER_LEN, bytes);
            self.ring.describe(id, offset, len, 0);
            self.starts[id] = start;
            // The next frame starts on a cache line.
            (next, head) = (
                next.wrapping_add(1),
                (start + len + CACHE_LINE - 1) & !(CACHE_LINE - 1),
            );
        }
        (self.next, self.head) = (next, head);
        self.ring.offer_again(next.wrapping_sub(first));
        next.wrapping_sub(first).into()
    }

    /// Frees the buffers that the device has sent, in whatever order it returns them.
    fn reclaim(&mut self) -> std::io::Result<()> {
        for _ in 0..self.ring.used()? {
            let (id, _) = self.ring.take();
            match self.starts.get_mut(id) {
                Some(start) if *start != RETURNED => *start = RETURNED,
                _ => {
                    return Err(self
                        .ring
                        .fault("has returned a buffer that it did not have"));
                }
            }
        }
        // Commonly all are back.
        if self.ring.is_idle() {
            self.oldest = self.next;
        }
        while self.oldest != self.next {
            let start = self.starts[self.ring.slot(self.oldest)];
            if start != RETURNED {
                self.limit = start + ARENA_LEN;
                return Ok(());
            }
            self.oldest = self.oldest.wrapping_add(1);
        }
        // The arena's start is the part that is most likely in the cache.
        (self.head, self.limit) = (0, ARENA_LEN);
        Ok(())
    }

    /// Moves waiting frames into the ring. Returns `false` if the queue is broken.
    fn make_room(&mut self, pool: &mut Pool) -> bool {
        let works = self.reclaim().is_ok();
        while let Some(frame) = self.backlog.pop_front() {
            if works && self.fill([&frame].into_iter()) == 0 {
                self.backlog.push_front(frame);
                break;
            }
            self.backlog_bytes -= frame.len();
            pool.recycle(frame);
        }
        works
    }

    #[cold]
    fn enqueue_slowly(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        if !self.make_room(pool)
            || self.backlog.len() == MAX_BACKLOG
            || self.backlog_bytes >= MAX_BACKLOG_BYTES
        {
            return Err(Full(frame));
        }
        self.backlog_bytes += frame.len();
        self.backlog.push_back(frame);
        Ok(())
    }
}

impl Transmit for VirtioSender {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        if !self.backlog.is_empty() || self.fill([&frame].into_iter()) == 0 {
            return self.enqueue_slowly(frame, pool);
        }
        pool.recycle(frame);
        Ok(())
    }

    fn enqueue_many(&mut self, frames: &mut Drain<Frame>, count: usize, pool: &mut Pool) -> usize {
        let offered =
            frames
                .as_slice()
                .iter()
                .take(if self.backlog.is_empty() { count } else { 0 });
        let mut accepted = self.fill(offered);
        frames.take(accepted).for_each(|frame| pool.recycle(frame));
        for frame in frames.take(count - accepted) {
            match self.enqueue_slowly(frame, pool) {
                Ok(()) => accepted += 1,
                Err(Full(frame)) => pool.recycle(frame),
            }
        }
        accepted
    }

    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        let is_wanted = self.make_room(pool) && self.ring.publish();
        let mut flushed = Flushed::waking(is_wanted, &self.doorbell);
        flushed.unfinished = !self.backlog.is_empty();
        flushed
    }
}
