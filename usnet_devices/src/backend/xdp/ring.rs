//! One of the four rings that an `AF_XDP` socket shares with the kernel.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use usnet_sys::{Mapping, socket};

/// The entries in every ring, and so the chunks for each direction.
pub(super) const ENTRIES: u32 = 2048;

/// In the order of `struct xdp_mmap_offsets`.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Receive,
    Transmit,
    Fill,
    Completion,
}

/// A ring of `N`-byte entries. We are either its producer or its consumer, as its kind says.
///
/// There are as many chunks as entries, so a producer that holds a chunk always finds room.
pub(super) struct Ring<const N: usize> {
    mapping: Mapping,
    ours: usize,
    theirs: usize,
    entries: usize,
    flags: usize,
    /// Our index, which the kernel sees only after [`Self::publish`].
    index: u32,
}

impl<const N: usize> Ring<N> {
    pub(super) fn new(socket: BorrowedFd<'_>, kind: Kind) -> io::Result<Self> {
        let (option, page) = match kind {
            Kind::Receive => (libc::XDP_RX_RING, libc::XDP_PGOFF_RX_RING as u64),
            Kind::Transmit => (libc::XDP_TX_RING, libc::XDP_PGOFF_TX_RING as u64),
            Kind::Fill => (libc::XDP_UMEM_FILL_RING, libc::XDP_UMEM_PGOFF_FILL_RING),
            Kind::Completion => (
                libc::XDP_UMEM_COMPLETION_RING,
                libc::XDP_UMEM_PGOFF_COMPLETION_RING,
            ),
        };
        socket::set_option(socket, libc::SOL_XDP, option, [ENTRIES])?;
        let offsets: [u8; 128] = socket::option(socket, libc::SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
        let offsets = &offsets.as_chunks().0[4 * kind as usize..];
        let [producer, consumer, entries, flags] =
            std::array::from_fn(|field| u64::from_ne_bytes(offsets[field]) as usize);
        let (ours, theirs) = match kind {
            Kind::Transmit | Kind::Fill => (producer, consumer),
            Kind::Receive | Kind::Completion => (consumer, producer),
        };
        let mapping = Mapping::shared(socket, page, entries + N * ENTRIES as usize)?;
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

    /// Only after [`Self::outstanding`] has shown that there is an entry.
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
