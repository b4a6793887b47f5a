//! One of the four rings that an `AF_XDP` socket shares with the kernel.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use usnet_sys::Mapping;
use usnet_sys::socket::xdp::{self, RingKind};

/// The number of entries in every ring, which is also the number of chunks for each direction.
pub(super) const ENTRIES: u32 = 2048;

/// A ring of `N`-byte entries. We are either its producer or its consumer, as its kind says.
///
/// There are as many chunks as entries, so a producer that holds a chunk always finds room.
pub(super) struct Ring<const N: usize> {
    mapping: Mapping,
    /// The offsets in `mapping` of our index, the kernel's index, the entries and the flags.
    ours: usize,
    theirs: usize,
    entries: usize,
    flags: usize,
    /// Our index, which the kernel sees only after [`Self::publish`].
    index: u32,
}

impl<const N: usize> Ring<N> {
    pub(super) fn new(socket: BorrowedFd<'_>, kind: RingKind) -> io::Result<Self> {
        let (mapping, [producer, consumer, entries, flags]) =
            xdp::add_ring(socket, kind, ENTRIES, N)?;
        let (ours, theirs) = match kind {
            RingKind::Transmit | RingKind::Fill => (producer, consumer),
            RingKind::Receive | RingKind::Completion => (consumer, producer),
        };
        Ok(Self {
            mapping,
            ours,
            theirs,
            entries,
            flags,
            index: 0,
        })
    }

    fn next_entry(&mut self) -> usize {
        let offset = self.entries + N * (self.index % ENTRIES) as usize;
        self.index = self.index.wrapping_add(1);
        offset
    }

    fn kernel_index(&self) -> &AtomicU32 {
        self.mapping.word(self.theirs)
    }

    /// The entries between the kernel's index and ours: produced, and not yet consumed.
    pub(super) fn outstanding(&self) -> u32 {
        let difference = self
            .index
            .wrapping_sub(self.kernel_index().load(Ordering::Acquire));
        (difference as i32).unsigned_abs()
    }

    pub(super) fn push(&mut self, entry: [u8; N]) {
        let offset = self.next_entry();
        self.mapping.write(offset, &entry);
    }

    /// Call this only after [`Self::outstanding`] has shown that there is an entry.
    pub(super) fn pop(&mut self) -> [u8; N] {
        let offset = self.next_entry();
        self.mapping.read_array(offset)
    }

    pub(super) fn publish(&self) {
        self.mapping
            .word(self.ours)
            .store(self.index, Ordering::Release);
    }

    /// Whether the driver has stopped looking at this ring until it gets a system call.
    pub(super) fn needs_wakeup(&self) -> bool {
        std::sync::atomic::fence(Ordering::SeqCst);
        self.mapping.word(self.flags).load(Ordering::Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }
}
