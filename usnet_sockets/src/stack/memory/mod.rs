//! The budget for all connections and their buffers, and the buffers that are kept for reuse.

mod block;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use smoltcp::time::{Duration, Instant};
use usnet_sys::Pages;

pub(super) use block::Block;
use block::{cost, with_slack};

/// The size of a buffer on the heap. A connection's three start at it, and come back to it.
pub(super) const SMALL: usize = 2048;
/// Larger ones are powers of two from this on, and are mapped so that the kernel gets them back.
const SMALLEST_MAPPED: usize = 8 * 1024;
/// While there is room, a buffer grows to this at once, since each step costs a copy.
const FIRST_STEP: usize = 32 * 1024;
/// The budget is checked each time that this much new memory has been asked for.
const CHECK_EVERY: usize = 8 << 20;
/// What a connection is charged: its state, its entry in the table and its small buffers.
pub(super) const CONNECTION_COST: usize = 10 * 1024;
/// How long a buffer may be larger than it need be, and how long a spare one is kept.
pub(super) const LEASE: Duration = Duration::from_secs(1);

pub(super) struct Memory {
    ledger: Mutex<Ledger>,
    /// These two follow from the ledger, and are read for each segment without its lock.
    share: AtomicUsize,
    is_scarce: AtomicBool,
    is_check_due: AtomicBool,
    /// Whether a buffer has become spare with no time set for [`Self::trim`].
    trim_owed: AtomicBool,
}

#[derive(Default)]
struct Ledger {
    budget: usize,
    connections: usize,
    /// How many mapped buffers are in use.
    buffers: usize,
    /// What those cost, and what the spare ones do.
    lent: usize,
    kept: usize,
    /// The new memory that has been asked for since a check of the budget last fell due.
    unchecked: usize,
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
            self.kept -= count * cost(1 << class);
        }
        freed
    }

    /// What is left for buffers. They get at most half of the budget, so that they cannot keep new
    /// connections out.
    fn free(&self) -> usize {
        (self.budget / 2)
            .saturating_sub(self.lent)
            .min(self.budget.saturating_sub(self.used()))
    }
}

impl Memory {
    pub(super) fn new(budget: usize) -> Arc<Self> {
        let memory = Arc::new(Self {
            ledger: Mutex::default(),
            share: AtomicUsize::new(0),
            is_scarce: AtomicBool::new(false),
            is_check_due: AtomicBool::new(false),
            trim_owed: AtomicBool::new(false),
        });
        memory.set_budget(budget);
        memory
    }

    pub(super) fn set_budget(&self, budget: usize) {
        let mut ledger = self.ledger.lock();
        ledger.budget = budget;
        self.rebalance(&mut ledger);
    }

    #[inline]
    pub(super) fn take_budget_check(&self) -> bool {
        let is_due = &self.is_check_due;
        is_due.load(Ordering::Relaxed) && is_due.swap(false, Ordering::Relaxed)
    }

    fn note_demand(&self, ledger: &mut Ledger, bytes: usize) {
        ledger.unchecked += bytes;
        if ledger.unchecked >= CHECK_EVERY {
            ledger.unchecked = 0;
            self.is_check_due.store(true, Ordering::Relaxed);
        }
    }

    /// Follows each change to the ledger.
    fn rebalance(&self, ledger: &mut Ledger) {
        if ledger.used() + ledger.kept > ledger.budget {
            ledger.clear(|shelf| shelf.buffers.len());
        }
        let share = (ledger.free() / ledger.buffers.max(1)).max(SMALLEST_MAPPED);
        self.share.store(1 << share.ilog2(), Ordering::Relaxed);
        (self.is_scarce).store(ledger.lent >= ledger.budget / 4, Ordering::Relaxed);
    }

    /// Charges for one more connection, if the budget allows.
    pub(super) fn admit(self: &Arc<Self>) -> Option<Account> {
        let mut ledger = self.ledger.lock();
        self.note_demand(&mut ledger, CONNECTION_COST);
        (ledger.used() + CONNECTION_COST <= ledger.budget).then(|| {
            ledger.connections += 1;
            self.rebalance(&mut ledger);
            Account(Arc::clone(self))
        })
    }

    /// Keeps a buffer for reuse.
    fn take_back(&self, size: usize, pages: Pages) {
        let mut ledger = self.ledger.lock();
        ledger.buffers -= 1;
        ledger.lent -= cost(size);
        ledger.kept += cost(size);
        ledger.spare[size.ilog2() as usize].buffers.push(pages);
        self.rebalance(&mut ledger);
        self.trim_owed
            .store(ledger.trim_at.is_none(), Ordering::SeqCst);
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
    /// How much each of its buffers should hold at most: what is left, divided by the buffers in use.
    /// So under a crowd all shrink alike, and latecomers find room.
    pub(super) fn share(&self) -> usize {
        self.0.share.load(Ordering::Relaxed)
    }

    /// A buffer of the fair size, if one of `size` is far above that and its `len` bytes would fit.
    /// Others are waiting for the memory, so this does not wait for the end of a [`LEASE`].
    pub(super) fn smaller(&self, size: usize, len: usize) -> Option<Block> {
        let share = self.share();
        (size / 2 > share && len <= share).then(|| self.replacement(share))?
    }

    /// The size of a buffer for `len` bytes.
    pub(super) fn size_for(&self, len: usize) -> usize {
        match len {
            ..=SMALL => SMALL,
            _ => len.next_power_of_two().max(self.share().min(FIRST_STEP)),
        }
    }

    /// The largest buffer that the budget allows of those above `size` and up to one for `len` bytes.
    /// None gets more than a quarter of what is left.
    pub(super) fn larger(&self, size: usize, len: usize) -> Option<Block> {
        let mut ledger = self.0.ledger.lock();
        let granted = self
            .size_for(len)
            .min(1 << (ledger.free() / 4).checked_ilog2()?);
        (granted > size && granted >= SMALLEST_MAPPED).then(|| self.map(&mut ledger, granted))?
    }

    /// Whether half of what buffers may have is taken. The rest is for connections that are getting on.
    pub(super) fn is_scarce(&self) -> bool {
        self.0.is_scarce.load(Ordering::Relaxed)
    }

    /// Whether three quarters are taken.
    pub(super) fn is_nearly_spent(&self) -> bool {
        let ledger = self.0.ledger.lock();
        ledger.lent >= ledger.budget / 8 * 3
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
        match spare {
            Some(_) => ledger.kept -= cost(size),
            None => self.0.note_demand(ledger, cost(size)),
        }
        let pages = spare.or_else(|| Pages::new(with_slack(size)).ok())?;
        ledger.lent += cost(size);
        ledger.buffers += 1;
        self.0.rebalance(ledger);
        Some(Block::mapped(size, pages, Arc::clone(&self.0)))
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let mut ledger = self.0.ledger.lock();
        ledger.connections -= 1;
        self.0.rebalance(&mut ledger);
    }
}
