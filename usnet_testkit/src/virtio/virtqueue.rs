//! The device's side of a split virtqueue.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{Ordering, fence};

use usnet_devices::pci::DMA_BASE;
use usnet_sys::Mapping;

/// One descriptor's buffer.
pub(super) struct Buffer {
    pub(super) offset: usize,
    pub(super) len: usize,
    pub(super) is_writable: bool,
}

/// The settings and the state of one queue.
#[derive(Default)]
pub struct Virtqueue {
    pub(super) size: u16,
    pub(super) vector: u16,
    pub(super) is_enabled: bool,
    /// The bus addresses of the descriptor table, the available ring and the used ring.
    pub(super) areas: [u64; 3],
    pub(super) doorbell: Option<OwnedFd>,
    next_available: u16,
    next_used: u16,
    /// The available index when it was last read.
    seen_available: u16,
}

/// Panics for an address that the IOMMU would refuse, here or at the access.
fn offset(address: u64) -> usize {
    address
        .checked_sub(DMA_BASE)
        .expect("the address is not mapped") as usize
}

fn load(memory: &Mapping, at: usize) -> u16 {
    (memory.word(at & !3).load(Ordering::SeqCst) >> (8 * (at & 2))) as u16
}

fn store(memory: &Mapping, at: usize, value: u16) {
    let (word, shift) = (memory.word(at & !3), 8 * (at & 2));
    word.store(
        word.load(Ordering::SeqCst) & !(0xffff << shift) | u32::from(value) << shift,
        Ordering::SeqCst,
    );
}

impl Virtqueue {
    pub(super) fn of_size(size: u16) -> Self {
        Self {
            size,
            ..Self::default()
        }
    }
    /// Where the used ring is in the memory.
    pub fn used_ring(&self) -> usize {
        offset(self.areas[2])
    }

    /// The eventfd that the driver signals.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.doorbell.as_ref().unwrap().as_fd()
    }

    /// How many chains the driver has made available.
    pub(super) fn available(&mut self, memory: &Mapping) -> u16 {
        self.seen_available = load(memory, offset(self.areas[1]) + 2);
        let count = self.seen_available.wrapping_sub(self.next_available);
        assert!(self.is_enabled && count <= self.size);
        count
    }

    /// The id and the buffers of the available chain that comes after `skipped` others.
    pub(super) fn peek(&self, memory: &Mapping, skipped: u16) -> (u16, Vec<Buffer>) {
        let slot = usize::from(self.next_available.wrapping_add(skipped) % self.size);
        let head = load(memory, offset(self.areas[1]) + 4 + 2 * slot);
        let (mut next, mut chain) = (Some(head), Vec::new());
        while let Some(id) = next {
            assert!(id < self.size && chain.len() < self.size.into());
            let at = offset(self.areas[0]) + 16 * usize::from(id);
            let flags = load(memory, at + 12);
            chain.push(Buffer {
                offset: offset(u64::from_le_bytes(memory.read_array(at))),
                len: u32::from_le_bytes(memory.read_array(at + 8)) as usize,
                is_writable: flags & 2 != 0,
            });
            next = (flags & 1 != 0).then(|| load(memory, at + 14));
        }
        (head, chain)
    }

    pub(super) fn consume(&mut self, count: usize) {
        self.next_available = self.next_available.wrapping_add(count as u16);
    }

    /// Adds ids and lengths to the used ring. Returns whether the driver wants an interrupt.
    pub(super) fn mark_used(
        &mut self,
        memory: &mut Mapping,
        used: &[[u32; 2]],
        has_event_index: bool,
    ) -> bool {
        let (before, available) = (self.next_used, offset(self.areas[1]));
        for element in used {
            let at = self.used_ring() + 4 + 8 * usize::from(self.next_used % self.size);
            memory.write(at, element.map(u32::to_le_bytes).as_flattened());
            self.next_used = self.next_used.wrapping_add(1);
        }
        store(memory, self.used_ring() + 2, self.next_used);
        match has_event_index {
            true => {
                usize::from(
                    load(memory, available + 4 + 2 * usize::from(self.size)).wrapping_sub(before),
                ) < used.len()
            }
            false => load(memory, available) & 1 == 0,
        }
    }

    /// Says whether the driver is to ring for its next chain. Returns `false` if one has come since the last look.
    pub(super) fn set_doorbell(
        &mut self,
        memory: &Mapping,
        is_wanted: bool,
        has_event_index: bool,
    ) -> bool {
        match has_event_index {
            true if is_wanted => store(
                memory,
                self.used_ring() + 4 + 8 * usize::from(self.size),
                self.seen_available,
            ),
            true => {}
            false => store(memory, self.used_ring(), (!is_wanted).into()),
        }
        fence(Ordering::SeqCst);
        load(memory, offset(self.areas[1]) + 2) == self.seen_available
    }
}
