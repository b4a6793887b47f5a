//! The driver's side of one split virtqueue (§2.7), in memory that the device can change at any time.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use usnet_sys::Mapping;

use super::features::{EVENT_IDX, Features};
use crate::pci::DMA_BASE;

/// The most descriptors that we use of a queue.
pub(super) const MAX_SIZE: u16 = 1024;
/// Where a queue's memory has its three areas, and then its buffers. There is room for [`MAX_SIZE`].
const DESCRIPTORS: usize = 0;
const AVAILABLE: usize = 0x4000;
const USED: usize = 0x5000;
pub(super) const BUFFERS: usize = 0x8000;
/// Each queue is mapped by itself, so it starts on a page of any platform.
const ALIGNMENT: usize = 1 << 16;

/// A descriptor's flags.
pub(super) const HAS_NEXT: u16 = 1;
pub(super) const DEVICE_WRITES: u16 = 2;
/// In the available ring's flags it suppresses interrupts, and in the used ring's it suppresses doorbells.
const SUPPRESS: u16 = 1;

/// A queue's part of the device's memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct RingLayout {
    start: usize,
    pub(super) end: usize,
    /// The number of descriptors, a power of two.
    pub(super) size: u16,
}

impl RingLayout {
    pub(super) const fn new(start: usize, size: u16, buffers_len: usize) -> Self {
        let end = (start + BUFFERS + buffers_len).next_multiple_of(ALIGNMENT);
        Self { start, end, size }
    }

    /// The bus addresses of the descriptor table, the available ring and the used ring.
    pub(super) fn areas(self) -> [u64; 3] {
        [DESCRIPTORS, AVAILABLE, USED].map(|area| DMA_BASE + (self.start + area) as u64)
    }
}

/// Set once the device has broken the protocol on any queue, so that the controller's owner resets it. It is in the
/// same file as the queues, after the part that the device can reach.
pub(super) struct FaultFlag(Mapping);

impl FaultFlag {
    pub(super) const LEN: usize = 4;

    pub(super) fn open(memory: BorrowedFd<'_>, dma_len: usize) -> io::Result<Self> {
        Mapping::shared(memory, dma_len as u64, Self::LEN).map(Self)
    }

    pub(super) fn is_set(&self) -> bool {
        self.0.word(0).load(Ordering::Relaxed) != 0
    }

    /// Returns whether it was clear.
    fn set(&self) -> bool {
        self.0.word(0).swap(1, Ordering::Relaxed) == 0
    }
}

pub(super) struct Ring {
    pub(super) memory: Mapping,
    pub(super) size: u16,
    bus_address: u64,
    has_event_index: bool,
    /// How many buffers we have offered, told the device of, and taken back. They all wrap.
    offered: u16,
    published: u16,
    taken: u16,
    flags: u16,
    has_failed: FaultFlag,
}

impl Ring {
    pub(super) fn open(
        memory: BorrowedFd<'_>,
        layout: RingLayout,
        features: Features,
        dma_len: usize,
    ) -> io::Result<Self> {
        let mut ring = Self {
            memory: Mapping::shared(memory, layout.start as u64, layout.end - layout.start)?,
            size: layout.size,
            bus_address: DMA_BASE + layout.start as u64,
            has_event_index: features.has(EVENT_IDX),
            offered: 0,
            published: 0,
            taken: 0,
            flags: 0,
            has_failed: FaultFlag::open(memory, dma_len)?,
        };
        ring.suppress_interrupts();
        Ok(ring)
    }

    /// The two 16-bit fields at `offset`.
    #[inline]
    fn load(&self, offset: usize) -> [u16; 2] {
        let word = u32::from_le(self.memory.word(offset).load(Ordering::Acquire));
        [word as u16, (word >> 16) as u16]
    }

    #[inline]
    fn store(&self, offset: usize, [first, second]: [u16; 2]) {
        let word = u32::from(second) << 16 | u32::from(first);
        self.memory
            .word(offset)
            .store(word.to_le(), Ordering::Release);
    }

    #[inline]
    pub(super) fn slot(&self, count: u16) -> usize {
        usize::from(count & (self.size - 1))
    }

    /// Makes descriptor `id` refer to `len` bytes at `offset`. With [`HAS_NEXT`], the next id follows it.
    #[inline]
    pub(super) fn describe(&mut self, id: usize, offset: usize, len: usize, flags: u16) {
        let at = DESCRIPTORS + 16 * id;
        let rest = len as u64 | u64::from(flags) << 32 | (id as u64 + 1) << 48;
        let words = [self.bus_address + offset as u64, rest];
        self.memory
            .write(at, words.map(u64::to_le_bytes).as_flattened());
    }

    /// Adds a descriptor to the available ring. The device sees it after [`Self::publish`].
    #[inline]
    pub(super) fn offer(&mut self, id: usize) {
        let at = AVAILABLE + 4 + 2 * self.slot(self.offered);
        self.memory.write(at, &(id as u16).to_le_bytes());
        self.offered = self.offered.wrapping_add(1);
    }

    /// Writes the available ring once and for all, for a queue that uses its descriptors in turn.
    pub(super) fn list_all_in_order(&mut self) {
        (0..self.size.into()).for_each(|id| self.offer(id));
        self.offered = 0;
    }

    /// Offers the next descriptors of [that list](Self::list_all_in_order).
    pub(super) fn offer_again(&mut self, count: u16) {
        self.offered = self.offered.wrapping_add(count);
    }

    /// Whether we have taken back as many buffers as we have offered.
    pub(super) fn is_idle(&self) -> bool {
        self.taken == self.offered
    }

    /// Shows the device what was offered, and returns whether it wants the doorbell rung (§2.7.10).
    pub(super) fn publish(&mut self) -> bool {
        let (new, old) = (
            self.offered,
            std::mem::replace(&mut self.published, self.offered),
        );
        if new == old {
            return false;
        }
        self.store(AVAILABLE, [self.flags, new]);
        // The device asks for the doorbell and then looks at the index, so one of us sees the other.
        fence(Ordering::SeqCst);
        match self.has_event_index {
            true => {
                let [wanted, _] = self.load(USED + 4 + 8 * usize::from(self.size));
                new.wrapping_sub(wanted).wrapping_sub(1) < new.wrapping_sub(old)
            }
            false => self.load(USED)[0] & SUPPRESS == 0,
        }
    }

    /// How many buffers the device has used and we have not taken. It cannot have used more than it was shown.
    pub(super) fn used(&mut self) -> io::Result<u16> {
        match self.load(USED)[1].wrapping_sub(self.taken) {
            _ if self.has_failed.is_set() => Err(self.fault("has broken the protocol")),
            count if count <= self.published.wrapping_sub(self.taken) => Ok(count),
            _ => Err(self.fault("has used more buffers than it was given")),
        }
    }

    /// Takes one of the buffers that [`Self::used`] has counted. Neither its id nor its length is checked yet.
    #[inline]
    pub(super) fn take(&mut self) -> (usize, usize) {
        let element =
            u64::from_le_bytes(self.memory.read_array(USED + 4 + 8 * self.slot(self.taken)));
        self.taken = self.taken.wrapping_add(1);
        (element as u32 as usize, (element >> 32) as usize)
    }

    /// Asks for an interrupt at the next used buffer (§2.7.7). Returns `false` if there is one already.
    pub(super) fn request_interrupt(&mut self) -> bool {
        self.flags = 0;
        match self.has_event_index {
            true => self.store(AVAILABLE + 4 + 2 * usize::from(self.size), [self.taken, 0]),
            false => self.store(AVAILABLE, [0, self.published]),
        }
        fence(Ordering::SeqCst);
        self.has_failed.is_set() || self.load(USED)[1] == self.taken
    }

    /// With an event index there is nothing to do: each request gives one interrupt.
    #[inline]
    pub(super) fn suppress_interrupts(&mut self) {
        if !self.has_event_index && std::mem::replace(&mut self.flags, SUPPRESS) == 0 {
            self.store(AVAILABLE, [SUPPRESS, self.published]);
        }
    }

    /// Gives all queues up until the device is reset.
    #[cold]
    pub(super) fn fault(&mut self, what: &str) -> io::Error {
        if self.has_failed.set() {
            tracing::warn!("the virtio device {what}");
        }
        io::Error::new(io::ErrorKind::InvalidData, format!("the device {what}"))
    }
}
