//! One `struct netmap_ring`. We own the slots from `head` up to `tail`.

use std::io::{self, ErrorKind::InvalidData};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use netmap_sys::netmap::{netmap_ring, netmap_slot};
use usnet_sys::netmap::{Buffers, OwnedBuffer, Region};

pub(super) struct NetmapRing {
    pub(super) region: Arc<Region>,
    start: usize,
    slots: u32,
    pub(super) buffers: Buffers,
    /// Our position. The kernel sees it only after [`Self::publish`].
    head: u32,
}

impl NetmapRing {
    pub(super) fn new(region: &Arc<Region>, start: usize) -> io::Result<Self> {
        let invalid = || io::Error::new(InvalidData, "netmap's rings are not laid out as expected");
        let slots_start = start
            .checked_add(offset_of!(netmap_ring, slot))
            .filter(|&end| end <= region.size() && start.is_multiple_of(8))
            .ok_or_else(invalid)?;
        let word = |field| region.word(start + field).load(Relaxed);
        let slots = word(offset_of!(netmap_ring, num_slots));
        let head = word(offset_of!(netmap_ring, head));
        let len = word(offset_of!(netmap_ring, nr_buf_size)) as usize;
        let distance = region.read_array(start + offset_of!(netmap_ring, buf_ofs));
        let first = start.wrapping_add(u64::from_ne_bytes(distance) as usize);
        let fits = slots_start + slots as usize * size_of::<netmap_slot>() <= region.size()
            && first < region.size();
        if !fits || head >= slots || len == 0 || !(len | first).is_multiple_of(4) {
            return Err(invalid());
        }
        let buffers = Buffers {
            start: first,
            len,
            count: (region.size() - first) / len,
        };
        Ok(Self {
            region: Arc::clone(region),
            start,
            slots,
            buffers,
            head,
        })
    }

    fn word(&self, field: usize) -> &AtomicU32 {
        self.region.word(self.start + field)
    }

    /// How many slots are ours: frames to read, or room to write.
    #[inline]
    pub(super) fn space(&self) -> u32 {
        let tail = self.word(offset_of!(netmap_ring, tail)).load(Acquire);
        let tail = tail.min(self.slots - 1);
        if tail >= self.head {
            tail - self.head
        } else {
            tail + self.slots - self.head
        }
    }

    /// Whether the kernel still has frames of this transmit ring to send.
    pub(super) fn has_unsent(&self) -> bool {
        self.space() + 1 < self.slots
    }

    /// A 32-bit word of the slot at `head`. The word at the `len` field also holds `flags`.
    #[inline]
    fn slot_word(&self, field: usize) -> &AtomicU32 {
        let slot = offset_of!(netmap_ring, slot) + self.head as usize * size_of::<netmap_slot>();
        self.word(slot + field)
    }

    /// The length and flags of the slot at `head`.
    #[inline]
    pub(super) fn len_and_flags(&self) -> (usize, u16) {
        let word = self.slot_word(offset_of!(netmap_slot, len)).load(Relaxed);
        let [a, b, c, d] = word.to_ne_bytes();
        let [len, flags] = [[a, b], [c, d]].map(u16::from_ne_bytes);
        (len.into(), flags)
    }

    /// The offset of the buffer at `head`, if its index is valid and it has room for `len` bytes.
    #[inline]
    pub(super) fn buffer(&self, len: usize) -> Option<usize> {
        let index = self.slot_word(offset_of!(netmap_slot, buf_idx));
        let offset = self.buffers.offset(index.load(Relaxed));
        offset.filter(|_| len <= self.buffers.len)
    }

    /// Swaps `buffer` with the buffer at `head`. Returns `false` if that is not possible.
    #[inline]
    pub(super) fn swap(&self, buffer: &mut OwnedBuffer) -> bool {
        let index = self.slot_word(offset_of!(netmap_slot, buf_idx));
        buffer.swap(&self.region, index)
    }

    /// Writes `len` and `flags` to the slot at `head`, and moves on to the next slot.
    #[inline]
    pub(super) fn advance(&mut self, len: usize, flags: u16) {
        let ([a, b], [c, d]) = ((len as u16).to_ne_bytes(), flags.to_ne_bytes());
        self.slot_word(offset_of!(netmap_slot, len))
            .store(u32::from_ne_bytes([a, b, c, d]), Relaxed);
        self.head += 1;
        if self.head == self.slots {
            self.head = 0;
        }
    }

    /// Shows the kernel our position. `cur` goes first: a `head` beyond `cur` resets the ring.
    pub(super) fn publish(&self) {
        for field in [offset_of!(netmap_ring, cur), offset_of!(netmap_ring, head)] {
            self.word(field).store(self.head, Release);
        }
    }
}
