//! A transmit queue (§5.1.6.2). Frames are copied one after another into a circular arena, so that a frame of
//! any size takes one descriptor. It needs no interrupt: the next flush takes the sent buffers back.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use usnet_packet::{Capabilities, Frame, Pool};

use super::ring::{BUFFERS, Ring};
use crate::backend::vnet::{self, VIRTIO_HEADER_LEN};
use crate::queue::{Doorbell, Flushed, Full, Transmit};

/// Room for 31 of the largest frames.
pub(super) const ARENA_LEN: usize = 2 << 20;
const CACHE_LINE: usize = 64;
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
    /// By id, where the frame starts while the device has it. Positions count up, and wrap in the arena.
    starts: Box<[Option<usize>]>,
    /// The position after the latest frame, and the one that no frame may reach.
    head: usize,
    limit: usize,
    backlog: VecDeque<Frame>,
    backlog_bytes: usize,
}

impl VirtioSender {
    pub(super) fn new(ring: Ring, capabilities: Capabilities, doorbell: OwnedFd) -> Self {
        Self {
            starts: vec![None; ring.size.into()].into(),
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

    /// Copies a frame into the ring, if there is room.
    #[inline(always)]
    fn try_send(&mut self, frame: &Frame) -> bool {
        let len = VIRTIO_HEADER_LEN + frame.len();
        let is_split = self.head % ARENA_LEN + len > ARENA_LEN;
        let start = if is_split {
            self.head.next_multiple_of(ARENA_LEN)
        } else {
            self.head
        };
        if start + len > self.limit || self.next.wrapping_sub(self.oldest) == self.ring.size {
            return false;
        }
        let (id, offset) = (self.ring.slot(self.next), BUFFERS + start % ARENA_LEN);
        let mut header = [0; VIRTIO_HEADER_LEN];
        header[..vnet::LEN].copy_from_slice(&vnet::encode(frame));
        self.ring.memory.write(offset, &header);
        self.ring.memory.write(offset + VIRTIO_HEADER_LEN, frame);
        self.ring.describe(id, offset, len, 0);
        self.ring.offer(id);
        self.starts[id] = Some(start);
        (self.next, self.head) = (
            self.next.wrapping_add(1),
            (start + len).next_multiple_of(CACHE_LINE),
        );
        true
    }

    /// Frees the buffers that the device has sent, in whatever order it returns them.
    fn reclaim(&mut self) -> std::io::Result<()> {
        for _ in 0..self.ring.used()? {
            let (id, _) = self.ring.take();
            if self.starts.get_mut(id).and_then(Option::take).is_none() {
                return Err(self
                    .ring
                    .fault("has returned a buffer that it did not have"));
            }
        }
        while self.oldest != self.next {
            if let Some(start) = self.starts[self.ring.slot(self.oldest)] {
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
            if works && !self.try_send(&frame) {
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

    #[inline(always)]
    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Full> {
        if !self.backlog.is_empty() || !self.try_send(&frame) {
            return self.enqueue_slowly(frame, pool);
        }
        pool.recycle(frame);
        Ok(())
    }

    fn flush(&mut self, pool: &mut Pool) -> Flushed {
        let is_wanted = self.make_room(pool) && self.ring.publish();
        let mut flushed = Flushed::waking(is_wanted, &self.doorbell);
        flushed.unfinished = !self.backlog.is_empty();
        flushed
    }
}
