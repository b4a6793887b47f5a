//! A receive queue (§5.1.6.4). Each descriptor has a fixed buffer, and is offered again once that is copied out.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use usnet_packet::{Batch, Frame, MAX_FRAME_LEN, Pool};

use super::features::{Features, MRG_RXBUF};
use super::ring::{BUFFERS, DEVICE_WRITES, Ring};
use crate::backend::vnet::{self, VIRTIO_HEADER_LEN};
use crate::queue::{Doorbell, Receive};

/// With a power of two, the starts of all buffers would compete for a few sets of the CPU's cache.
pub(super) const BUFFER_LEN: usize = 2048 + 64;

pub(super) struct VirtioReceiver {
    ring: Ring,
    /// Whether a frame can span several buffers.
    is_mergeable: bool,
    interrupt: OwnedFd,
    doorbell: Doorbell,
    lost: u64,
}

impl VirtioReceiver {
    pub(super) fn new(
        mut ring: Ring,
        features: Features,
        interrupt: OwnedFd,
        doorbell: OwnedFd,
    ) -> Self {
        for id in 0..ring.size.into() {
            ring.describe(id, BUFFERS + id * BUFFER_LEN, BUFFER_LEN, DEVICE_WRITES);
            ring.offer(id);
        }
        let doorbell = Doorbell::Event(doorbell);
        ring.publish();
        doorbell.ring();
        Self {
            ring,
            is_mergeable: features.has(MRG_RXBUF),
            interrupt,
            doorbell,
            lost: 0,
        }
    }

    /// The offset and the length of the next used buffer. Copy it out before the next `publish`.
    #[inline(always)]
    fn next_buffer(&mut self, min_len: usize) -> io::Result<(usize, usize)> {
        let (id, len) = self.ring.take();
        if id >= self.ring.size.into() || !(min_len..=BUFFER_LEN).contains(&len) {
            return Err(self
                .ring
                .fault("has returned a buffer with a wrong id or length"));
        }
        self.ring.offer(id);
        Ok((BUFFERS + id * BUFFER_LEN, len))
    }

    /// Copies a frame from its first part and from the next buffers, `count` in all. `None` if it is too long.
    #[inline(never)]
    fn gather(
        &mut self,
        first: (usize, usize),
        count: u16,
        pool: &mut Pool,
    ) -> io::Result<Option<Frame>> {
        let (mut frame, mut total) = (
            pool.take(if count == 1 { first.1 } else { MAX_FRAME_LEN }),
            0,
        );
        let copied = (0..count).try_for_each(|index| {
            let (start, len) = if index == 0 {
                first
            } else {
                self.next_buffer(0)?
            };
            if let Some(part) = frame.get_mut(total..total + len) {
                self.ring.memory.read(start, part);
            }
            total += len;
            Ok(())
        });
        if copied.is_err() || total > frame.len() {
            pool.recycle(frame);
            return copied.map(|()| None);
        }
        frame.truncate(total);
        Ok(Some(frame))
    }
}

impl Receive for VirtioReceiver {
    fn dequeue(&mut self, batch: &mut Batch, pool: &mut Pool) -> io::Result<()> {
        self.ring.suppress_interrupts();
        let mut used = self.ring.used()?;
        while used > 0 && !batch.is_full() {
            let (start, len) = self.next_buffer(VIRTIO_HEADER_LEN)?;
            let [header @ .., low, high] = self.ring.memory.read_array::<VIRTIO_HEADER_LEN>(start);
            let count = if self.is_mergeable {
                u16::from_le_bytes([low, high])
            } else {
                1
            };
            let (start, len) = (start + VIRTIO_HEADER_LEN, len - VIRTIO_HEADER_LEN);
            // The device must use all of a frame's buffers at once.
            if !(1..=used).contains(&count) {
                return Err(self
                    .ring
                    .fault("has given a frame a wrong number of buffers"));
            }
            used -= count;
            if let (1, Some(offload)) = (count, vnet::decode_plain(header)) {
                self.ring
                    .memory
                    .read(start, batch.push_new(len, offload, pool));
            } else if let Some(mut frame) = self.gather((start, len), count, pool)? {
                vnet::decode(header, 0, &mut frame);
                batch.push(frame);
            } else {
                self.lost += 1;
            }
        }
        if self.ring.publish() {
            self.doorbell.ring();
        }
        Ok(())
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.ring.request_interrupt()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.interrupt.as_fd()
    }

    fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }
}
