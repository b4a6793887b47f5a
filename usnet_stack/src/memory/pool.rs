//! Accounts for the memory of all connections, and caches freed buffers for reuse.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;
use smoltcp::time::{Duration, Instant};
use usnet_sys::Pages;

/// Larger buffers are powers of two from this size on. They are mapped, so that freeing them returns
/// the memory to the kernel.
pub(super) const MIN_MAPPED_SIZE: usize = 8 * 1024;
/// The budget is recomputed each time that this much new memory has been requested.
const BUDGET_CHECK_BYTES: usize = 8 << 20;
/// What a connection is charged: its state, its table entry and its minimal buffers.
pub(crate) const CONNECTION_COST: usize = 10 * 1024;
/// How often oversized buffers are shrunk, and unused cached buffers are unmapped.
pub(crate) const SHRINK_INTERVAL: Duration = Duration::from_secs(1);
const PAGE_SIZE: usize = 4096;

/// Adds room for a header, and for what smoltcp loses when window scaling rounds its window down.
pub(super) const fn with_slack(size: usize) -> usize {
    size + 64 + (size >> 14)
}

/// The memory that a mapped buffer takes once all its pages have been touched.
const fn cost(size: usize) -> usize {
    with_slack(size).next_multiple_of(PAGE_SIZE)
}

pub(crate) struct MemoryPool {
    usage: Mutex<Usage>,
    /// This and the next field are derived from `usage`, so that each segment can read them without
    /// the lock.
    share: AtomicUsize,
    is_under_pressure: AtomicBool,
    is_check_due: AtomicBool,
    /// Whether a buffer has been cached while no [`Self::trim`] is scheduled.
    needs_trim: AtomicBool,
}

#[derive(Default)]
struct Usage {
    budget: usize,
    connections: usize,
    /// How many mapped buffers are in use.
    buffers: usize,
    /// The memory of the mapped buffers in use, and of those in the free lists.
    bytes_in_use: usize,
    bytes_cached: usize,
    /// The new memory requested since the last budget check.
    unchecked_demand: usize,
    /// Indexed by log₂ of the buffer size.
    free_lists: [FreeList; 32],
    trim_at: Option<Instant>,
}

/// Cached buffers of one size, the most recently freed last.
#[derive(Default)]
struct FreeList {
    buffers: Vec<Pages>,
    /// How many buffers at the front have not been used since the last trim.
    idle: usize,
}

impl Usage {
    fn used(&self) -> usize {
        self.connections * CONNECTION_COST + self.bytes_in_use
    }

    /// Removes the oldest `count` buffers of each free list. The caller can unmap them after
    /// unlocking.
    fn evict(&mut self, count: impl Fn(&FreeList) -> usize) -> Vec<Pages> {
        let mut freed = Vec::new();
        for (class, list) in self.free_lists.iter_mut().enumerate() {
            let count = count(list);
            freed.extend(list.buffers.drain(..count));
            list.idle = list.buffers.len();
            self.bytes_cached -= count * cost(1 << class);
        }
        freed
    }

    /// The memory left for buffers. They get at most half of the budget, so that they cannot lock
    /// out new connections.
    fn available(&self) -> usize {
        (self.budget / 2)
            .saturating_sub(self.bytes_in_use)
            .min(self.budget.saturating_sub(self.used()))
    }
}

impl MemoryPool {
    pub(crate) fn new(budget: usize) -> Arc<Self> {
        let pool = Arc::new(Self {
            usage: Mutex::default(),
            share: AtomicUsize::new(0),
            is_under_pressure: AtomicBool::new(false),
            is_check_due: AtomicBool::new(false),
            needs_trim: AtomicBool::new(false),
        });
        pool.set_budget(budget);
        pool
    }

    pub(crate) fn set_budget(&self, budget: usize) {
        let mut usage = self.usage.lock();
        usage.budget = budget;
        self.rebalance(&mut usage);
    }

    /// Whether the budget should be recomputed. Clears the flag.
    #[inline]
    pub(crate) fn take_budget_check(&self) -> bool {
        let is_due = &self.is_check_due;
        is_due.load(Ordering::Relaxed) && is_due.swap(false, Ordering::Relaxed)
    }

    fn record_demand(&self, usage: &mut Usage, bytes: usize) {
        usage.unchecked_demand += bytes;
        if usage.unchecked_demand >= BUDGET_CHECK_BYTES {
            usage.unchecked_demand = 0;
            self.is_check_due.store(true, Ordering::Relaxed);
        }
    }

    /// Updates the derived fields, and empties the cache if over budget. Call it after each change
    /// to `usage`.
    fn rebalance(&self, usage: &mut Usage) {
        if usage.used() + usage.bytes_cached > usage.budget {
            usage.evict(|list| list.buffers.len());
        }
        let share = (usage.available() / usage.buffers.max(1)).max(MIN_MAPPED_SIZE);
        self.share.store(1 << share.ilog2(), Ordering::Relaxed);
        (self.is_under_pressure).store(usage.bytes_in_use >= usage.budget / 4, Ordering::Relaxed);
    }

    /// The fair size of a buffer: the available memory divided by the buffers in use. Under load all
    /// buffers shrink alike, which leaves room for new connections.
    pub(crate) fn share(&self) -> usize {
        self.share.load(Ordering::Relaxed)
    }

    /// Whether buffers use half of their limit. The rest is kept for connections that make progress.
    pub(crate) fn is_under_pressure(&self) -> bool {
        self.is_under_pressure.load(Ordering::Relaxed)
    }

    /// Whether buffers use three quarters of their limit.
    pub(crate) fn is_nearly_exhausted(&self) -> bool {
        let usage = self.usage.lock();
        usage.bytes_in_use >= usage.budget / 8 * 3
    }

    /// Charges for one more connection. Returns `false` if the budget does not allow it.
    pub(super) fn add_connection(&self) -> bool {
        let mut usage = self.usage.lock();
        self.record_demand(&mut usage, CONNECTION_COST);
        let fits = usage.used() + CONNECTION_COST <= usage.budget;
        if fits {
            usage.connections += 1;
            self.rebalance(&mut usage);
        }
        fits
    }

    pub(super) fn remove_connection(&self) {
        let mut usage = self.usage.lock();
        usage.connections -= 1;
        self.rebalance(&mut usage);
    }

    /// Reuses or maps a buffer. `choose_size` gets the available bytes, and picks a power of two.
    pub(super) fn allocate(
        &self,
        choose_size: impl FnOnce(usize) -> Option<usize>,
    ) -> Option<(usize, Pages)> {
        let mut usage = self.usage.lock();
        let size = choose_size(usage.available())?;
        let list = &mut usage.free_lists[size.ilog2() as usize];
        let cached = list.buffers.pop();
        list.idle = list.idle.min(list.buffers.len());
        match cached {
            Some(_) => usage.bytes_cached -= cost(size),
            None => self.record_demand(&mut usage, cost(size)),
        }
        let pages = cached.or_else(|| Pages::map_anon(with_slack(size)).ok())?;
        usage.bytes_in_use += cost(size);
        usage.buffers += 1;
        self.rebalance(&mut usage);
        Some((size, pages))
    }

    /// Keeps a buffer for reuse.
    pub(super) fn release(&self, size: usize, pages: Pages) {
        let mut usage = self.usage.lock();
        usage.buffers -= 1;
        usage.bytes_in_use -= cost(size);
        usage.bytes_cached += cost(size);
        usage.free_lists[size.ilog2() as usize].buffers.push(pages);
        self.rebalance(&mut usage);
        self.needs_trim
            .store(usage.trim_at.is_none(), Ordering::SeqCst);
    }

    /// Whether the caller must schedule a [`Self::trim`] within [`SHRINK_INTERVAL`].
    pub(crate) fn needs_trim(&self) -> bool {
        self.needs_trim.load(Ordering::SeqCst)
    }

    /// Unmaps the cached buffers that were unused for a whole interval. Returns when to call it
    /// again.
    pub(crate) fn trim(&self, now: Instant) -> Option<Instant> {
        // Declared before the guard, so that the buffers are unmapped after unlocking.
        let mut _freed = Vec::new();
        let mut usage = self.usage.lock();
        if usage.trim_at.is_none_or(|due| due <= now) && usage.bytes_cached > 0 {
            _freed = usage.evict(|list| list.idle);
            usage.trim_at = Some(now + SHRINK_INTERVAL);
        }
        usage.trim_at = usage.trim_at.filter(|_| usage.bytes_cached > 0);
        self.needs_trim.store(false, Ordering::SeqCst);
        usage.trim_at
    }

    /// The memory in use or cached.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn allocated(&self) -> usize {
        let usage = self.usage.lock();
        usage.used() + usage.bytes_cached
    }
}
