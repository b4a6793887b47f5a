//! The budget for all connections and their buffers, and the buffers that are kept for reuse.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use smoltcp::time::{Duration, Instant};
use usnet_devices::os::Pages;

/// The size of a buffer on the heap. A connection's three start at it, and come back to it.
pub(super) const SMALL: usize = 2048;
/// Larger ones are powers of two from this on, and are mapped so that the kernel gets them back.
const SMALLEST_MAPPED: usize = 32 * 1024;
/// What a connection is charged: its state, its entry in the table and its small buffers.
pub(super) const CONNECTION_COST: usize = 10 * 1024;
/// How long a buffer may be larger than it need be, and how long a spare one is kept.
pub(super) const LEASE: Duration = Duration::from_secs(1);

/// The size of the smallest buffer that holds `len` bytes.
pub(super) fn size_for(len: usize) -> usize {
    match len {
        ..=SMALL => SMALL,
        _ => len.next_power_of_two().max(SMALLEST_MAPPED),
    }
}

pub(super) struct Memory {
    budget: usize,
    ledger: Mutex<Ledger>,
    /// Whether a buffer has become spare with no time set for [`Self::trim`].
    trim_owed: AtomicBool,
}

#[derive(Default)]
struct Ledger {
    connections: usize,
    /// The sizes of the mapped buffers in use, and of the spare ones.
    lent: usize,
    kept: usize,
    /// By the logarithm of their size, the latest last.
    spare: [Shelf; 32],
    trim_at: Option<Instant>,
}

#[derive(Default)]
struct Shelf {
    buffers: Vec<Pages>,
    /// How many of the first have lain here since the last trim.
    untouched: usize,
}

impl Ledger {
    fn used(&self) -> usize {
        self.connections * CONNECTION_COST + self.lent
    }

    /// Takes out the spare buffers that `count` picks, for the caller to unmap without the lock.
    fn clear(&mut self, count: impl Fn(&Shelf) -> usize) -> Vec<Pages> {
        let mut freed = Vec::new();
        for (class, shelf) in self.spare.iter_mut().enumerate() {
            let count = count(shelf);
            freed.extend(shelf.buffers.drain(..count));
            shelf.untouched = shelf.buffers.len();
            self.kept -= count << class;
        }
        freed
    }

    fn keep_within(&mut self, budget: usize) {
        if self.used() + self.kept > budget {
            self.clear(|shelf| shelf.buffers.len());
        }
    }
}

impl Memory {
    pub(super) fn new(budget: usize) -> Arc<Self> {
        Arc::new(Self {
            budget,
            ledger: Mutex::default(),
            trim_owed: AtomicBool::new(false),
        })
    }

    /// Charges for one more connection, if the budget allows.
    pub(super) fn admit(self: &Arc<Self>) -> Option<Account> {
        let mut ledger = self.ledger.lock();
        (ledger.used() + CONNECTION_COST <= self.budget).then(|| {
            ledger.connections += 1;
            ledger.keep_within(self.budget);
            Account(Arc::clone(self))
        })
    }

    /// Whether [`Self::trim`] must be called within [`LEASE`], although it has not asked to be.
    pub(super) fn is_trim_owed(&self) -> bool {
        self.trim_owed.load(Ordering::SeqCst)
    }

    /// Frees the spare buffers that nobody has wanted for a while. Returns when to be called again.
    pub(super) fn trim(&self, now: Instant) -> Option<Instant> {
        let mut _freed = Vec::new();
        let mut ledger = self.ledger.lock();
        if ledger.trim_at.is_none_or(|due| due <= now) && ledger.kept > 0 {
            _freed = ledger.clear(|shelf| shelf.untouched);
            ledger.trim_at = Some(now + LEASE);
        }
        ledger.trim_at = ledger.trim_at.filter(|_| ledger.kept > 0);
        self.trim_owed.store(false, Ordering::SeqCst);
        ledger.trim_at
    }

    /// How much of the budget is taken.
    #[cfg(any(test, fuzzing))]
    pub(super) fn taken(&self) -> usize {
        let ledger = self.ledger.lock();
        ledger.used() + ledger.kept
    }
}

/// One connection's share of the budget, from which it draws its buffers.
pub(super) struct Account(Arc<Memory>);

impl Account {
    /// The largest buffer that the budget allows of those above `size` and up to one for `len` bytes.
    ///
    /// Buffers get at most half of the budget, so that they cannot keep new connections out. None
    /// gets more than a quarter of what is left of that, so that latecomers get some too.
    pub(super) fn larger(&self, size: usize, len: usize) -> Option<Block> {
        let Memory { budget, ledger, .. } = &*self.0;
        let mut ledger = ledger.lock();
        let free = (budget / 2)
            .saturating_sub(ledger.lent)
            .min(budget.saturating_sub(ledger.used()));
        let granted = size_for(len).min(1 << (free / 4).checked_ilog2()?);
        (granted > size && granted >= SMALLEST_MAPPED).then(|| self.map(&mut ledger, granted))?
    }

    /// Whether half of what buffers may have is taken. The rest is for connections that are getting on.
    pub(super) fn is_scarce(&self) -> bool {
        self.0.ledger.lock().lent >= self.0.budget / 4
    }

    /// A buffer to take the place of one that is no smaller. Only the kernel can refuse it.
    pub(super) fn replacement(&self, size: usize) -> Option<Block> {
        match size {
            SMALL => Some(Block::small()),
            _ => self.map(&mut self.0.ledger.lock(), size),
        }
    }

    fn map(&self, ledger: &mut Ledger, size: usize) -> Option<Block> {
        let shelf = &mut ledger.spare[size.ilog2() as usize];
        let spare = shelf.buffers.pop();
        shelf.untouched = shelf.untouched.min(shelf.buffers.len());
        ledger.kept -= spare.as_ref().map_or(0, |_| size);
        let pages = spare.or_else(|| Pages::new(with_slack(size)).ok())?;
        ledger.lent += size;
        ledger.keep_within(self.0.budget);
        Some(Block {
            size,
            bytes: Bytes::Mapped(pages, Arc::clone(&self.0)),
        })
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.0.ledger.lock().connections -= 1;
    }
}

/// Room for a header, and for what smoltcp loses when it rounds its window down to scale it.
const fn with_slack(size: usize) -> usize {
    size + 64 + (size >> 14)
}

/// A buffer for [`Self::size`] bytes, and a little longer. It may hold another connection's old data.
pub(super) struct Block {
    size: usize,
    bytes: Bytes,
}

enum Bytes {
    Heap(Box<[u8]>),
    Mapped(Pages, Arc<Memory>),
}

impl Block {
    pub(super) fn small() -> Self {
        Self {
            size: SMALL,
            bytes: Bytes::Heap(vec![0; with_slack(SMALL)].into()),
        }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Heap(bytes) => bytes,
            Bytes::Mapped(pages, _) => pages,
        }
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.bytes {
            Bytes::Heap(bytes) => bytes,
            Bytes::Mapped(pages, _) => pages,
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let bytes = std::mem::replace(&mut self.bytes, Bytes::Heap(Box::default()));
        if let Bytes::Mapped(pages, memory) = bytes {
            let mut ledger = memory.ledger.lock();
            ledger.lent -= self.size;
            ledger.kept += self.size;
            ledger.spare[self.size.ilog2() as usize].buffers.push(pages);
            ledger.keep_within(memory.budget);
            memory
                .trim_owed
                .store(ledger.trim_at.is_none(), Ordering::SeqCst);
        }
    }
}
