//! Accounts for the memory of all connections, and caches freed buffers for reuse.

use std::ops::DerefMut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use smoltcp::time::{Duration, Instant};

/// The smallest buffer that is not on the heap. From here on, sizes are powers of two, and buffers
/// are mapped so that freeing them returns the memory to the kernel.
pub(super) const MIN_MAPPED_SIZE: usize = 8 * 1024;
/// The budget is recomputed each time that this much new memory has been requested.
const BUDGET_CHECK_BYTES: usize = 8 << 20;
/// What a connection is charged: its state, its table entry and its minimal buffers.
pub const CONNECTION_COST: usize = 10 * 1024;
/// How often oversized buffers are shrunk, and unused cached buffers are unmapped.
pub(crate) const SHRINK_INTERVAL: Duration = Duration::from_secs(1);
/// The cache is full at this size, or at that of the buffers in use if that is more. A larger one would
/// mostly hold sizes that are no longer wanted; one of 32 MiB costs a busy web server a quarter of its rate.
const CACHE_SIZE: usize = 80 << 20;
const PAGE_SIZE: usize = 4096;
/// All connections together queue about this much unsent data. More would keep no link busier.
const UNSENT_TOTAL: usize = 32 << 20;
const MIN_UNSENT_SHARE: usize = 32 << 10;
/// The heap is trimmed once the connections have halved, and at least this many have gone.
const MIN_EXODUS: usize = 4096;

/// Adds room for a header, and for what smoltcp loses when window scaling rounds its window down.
pub(super) const fn with_slack(size: usize) -> usize {
    size + 64 + (size >> 14)
}

/// The memory that a mapped buffer takes once all its pages have been touched.
const fn cost(size: usize) -> usize {
    with_slack(size).next_multiple_of(PAGE_SIZE)
}

/// A large buffer's memory.
pub type Pages = Box<dyn DerefMut<Target = [u8]> + Send>;

/// What the user supplies to a [`MemoryPool`]. Neither method is called for each segment, but only
/// when a connection opens or closes, or resizes a buffer.
pub trait Allocator: Send + Sync {
    /// Allocates `len` bytes, ideally in a way that returns them to the kernel when they are
    /// dropped.
    fn allocate(&self, len: usize) -> Option<Pages>;

    /// Returns the heap's free pages to the kernel. It is called after many connections have closed.
    fn trim_heap(&self);

    /// Calls `update` once, with exclusive access to a [`Usage`] that began as the default. The
    /// allocator keeps it, because connections on any thread change it, and this crate has no lock.
    fn with_usage(&self, update: &mut dyn FnMut(&mut Usage));
}

/// The memory budget of a stack's connections and their buffers.
pub struct MemoryPool {
    allocator: Box<dyn Allocator>,
    /// This and the next three fields are derived from the [`Usage`], so that each segment can read
    /// them without exclusive access.
    share: AtomicUsize,
    unsent_share: AtomicUsize,
    is_under_pressure: AtomicBool,
    is_nearly_exhausted: AtomicBool,
    is_check_due: AtomicBool,
    /// Whether a buffer has been cached while no [`Self::trim`] is scheduled.
    needs_trim: AtomicBool,
}

/// A [`MemoryPool`]'s counters and free lists.
#[derive(Default)]
pub struct Usage {
    budget: usize,
    connections: usize,
    /// The most connections since the heap was last trimmed.
    peak_connections: usize,
    /// How many mapped buffers are in use.
    buffers: usize,
    /// The memory of the mapped buffers in use.
    bytes_in_use: usize,
    /// The memory of the buffers in the free lists.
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

    fn has_had_exodus(&self) -> bool {
        self.peak_connections >= (2 * self.connections).max(self.connections + MIN_EXODUS)
    }

    /// Removes the oldest `count` buffers of each list, for the caller to unmap after unlocking.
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
        let for_buffers = (self.budget / 2).saturating_sub(self.bytes_in_use);
        for_buffers.min(self.budget.saturating_sub(self.used()))
    }
}

impl MemoryPool {
    /// A pool with a budget of `budget` bytes.
    pub fn new(budget: usize, allocator: impl Allocator + 'static) -> Arc<Self> {
        let pool = Arc::new(Self {
            allocator: Box::new(allocator),
            is_nearly_exhausted: AtomicBool::new(false),
            share: AtomicUsize::new(0),
            unsent_share: AtomicUsize::new(0),
            is_under_pressure: AtomicBool::new(false),
            is_check_due: AtomicBool::new(false),
            needs_trim: AtomicBool::new(false),
        });
        pool.set_budget(budget);
        pool
    }

    /// Changes the budget. If it is lowered, buffers shrink as they drain.
    pub fn set_budget(&self, budget: usize) {
        self.update(|usage| usage.budget = budget);
    }

    /// Changes the usage, and then [rebalances](Self::rebalance).
    fn update<T: Default>(&self, mut change: impl FnMut(&mut Usage) -> T) -> T {
        let mut result = T::default();
        self.allocator.with_usage(&mut |usage| {
            result = change(usage);
            self.rebalance(usage);
        });
        result
    }

    /// Whether the budget should be recomputed. Clears the flag.
    #[inline]
    pub fn take_budget_check(&self) -> bool {
        let is_due = &self.is_check_due;
        is_due.load(Relaxed) && is_due.swap(false, Relaxed)
    }

    fn record_demand(&self, usage: &mut Usage, bytes: usize) {
        usage.unchecked_demand += bytes;
        if usage.unchecked_demand >= BUDGET_CHECK_BYTES {
            usage.unchecked_demand = 0;
            self.is_check_due.store(true, Relaxed);
        }
    }

    /// Updates the derived fields, and empties the cache if over budget.
    fn rebalance(&self, usage: &mut Usage) {
        if usage.used() + usage.bytes_cached > usage.budget {
            usage.evict(|list| list.buffers.len());
        }
        let share = (usage.available() / usage.buffers.max(1)).max(MIN_MAPPED_SIZE);
        self.share.store(1 << share.ilog2(), Relaxed);
        let unsent_share = (UNSENT_TOTAL / usage.buffers.max(1)).max(MIN_UNSENT_SHARE);
        self.unsent_share.store(1 << unsent_share.ilog2(), Relaxed);
        let (in_use, budget) = (usage.bytes_in_use, usage.budget);
        self.is_under_pressure.store(in_use >= budget / 4, Relaxed);
        (self.is_nearly_exhausted).store(in_use >= budget / 8 * 3, Relaxed);
    }

    /// The fair size of a buffer: the available memory divided by the buffers in use. Under load
    /// all buffers shrink alike, which leaves room for new connections.
    pub(crate) fn share(&self) -> usize {
        self.share.load(Relaxed)
    }

    /// How much unsent data each connection may queue.
    pub(crate) fn unsent_share(&self) -> usize {
        self.unsent_share.load(Relaxed)
    }

    /// Whether buffers use half of their limit. The rest is for connections that make progress.
    pub(crate) fn is_under_pressure(&self) -> bool {
        self.is_under_pressure.load(Relaxed)
    }

    /// Whether buffers use three quarters of their limit.
    pub(crate) fn is_nearly_exhausted(&self) -> bool {
        self.is_nearly_exhausted.load(Relaxed)
    }

    /// Charges for one more connection. Returns `false` if the budget does not allow it.
    pub(super) fn add_connection(&self) -> bool {
        self.update(|usage| {
            self.record_demand(usage, CONNECTION_COST);
            let fits = usage.used() + CONNECTION_COST <= usage.budget;
            usage.connections += usize::from(fits);
            usage.peak_connections = usage.peak_connections.max(usage.connections);
            fits
        })
    }

    pub(super) fn remove_connection(&self) {
        self.update(|usage| {
            usage.connections -= 1;
            if usage.has_had_exodus() && usage.trim_at.is_none() {
                self.needs_trim.store(true, SeqCst);
            }
        });
    }

    /// Reuses or maps a buffer. `choose_size` gets the available bytes, and picks a power of two.
    pub(super) fn allocate(
        &self,
        choose_size: impl Fn(usize) -> Option<usize>,
    ) -> Option<(usize, Pages)> {
        self.update(|usage| {
            let size = choose_size(usage.available())?;
            let list = &mut usage.free_lists[size.ilog2() as usize];
            let cached = list.buffers.pop();
            list.idle = list.idle.min(list.buffers.len());
            match cached {
                Some(_) => usage.bytes_cached -= cost(size),
                None => self.record_demand(usage, cost(size)),
            }
            let pages = cached.or_else(|| self.allocator.allocate(with_slack(size)))?;
            usage.bytes_in_use += cost(size);
            usage.buffers += 1;
            Some((size, pages))
        })
    }

    /// Keeps a buffer for reuse, or unmaps it if the cache is full.
    pub(super) fn release(&self, size: usize, pages: Pages) {
        let mut pages = Some(pages);
        self.update(|usage| {
            usage.buffers -= 1;
            usage.bytes_in_use -= cost(size);
            if usage.bytes_cached >= CACHE_SIZE.max(usage.bytes_in_use) {
                return;
            }
            usage.bytes_cached += cost(size);
            let list = &mut usage.free_lists[size.ilog2() as usize];
            list.buffers.extend(pages.take());
            self.needs_trim.store(usage.trim_at.is_none(), SeqCst);
        });
    }

    /// When to call [`Self::trim`], if a buffer has been cached while no trim is scheduled.
    #[inline]
    pub fn unscheduled_trim(&self, now: Instant) -> Option<Instant> {
        self.needs_trim.load(SeqCst).then(|| now + SHRINK_INTERVAL)
    }

    /// Frees the cached buffers that were idle for a whole interval. Returns when to call again.
    pub fn trim(&self, now: Instant) -> Option<Instant> {
        // They are unmapped after the exclusive access has ended.
        let (mut _freed, mut next, mut trims_heap) = (Vec::new(), None, false);
        self.allocator.with_usage(&mut |usage| {
            let has_work = usage.bytes_cached > 0 || usage.has_had_exodus();
            usage.trim_at = usage.trim_at.filter(|_| has_work);
            if has_work && usage.trim_at.is_none_or(|due| due <= now) {
                _freed = usage.evict(|list| list.idle);
                trims_heap = usage.trim_at.is_some() && usage.has_had_exodus();
                if trims_heap {
                    usage.peak_connections = usage.connections;
                }
                let has_more = usage.bytes_cached > 0 || usage.has_had_exodus();
                usage.trim_at = has_more.then_some(now + SHRINK_INTERVAL);
            }
            self.needs_trim.store(false, SeqCst);
            next = usage.trim_at;
        });
        if trims_heap {
            self.allocator.trim_heap();
        }
        next
    }

    /// The bytes that are in use or cached.
    pub fn allocated(&self) -> usize {
        self.update(|usage| usage.used() + usage.bytes_cached)
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_types, reason = "an allocator needs a lock")]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[derive(Default)]
    struct Heap(Mutex<Usage>);

    impl Allocator for Heap {
        fn allocate(&self, len: usize) -> Option<Pages> {
            Some(Box::new(vec![0; len]))
        }

        fn trim_heap(&self) {}

        fn with_usage(&self, update: &mut dyn FnMut(&mut Usage)) {
            update(&mut self.0.lock().unwrap());
        }
    }

    #[test]
    fn freed_buffers_are_cached_only_up_to_a_bound() {
        let size = 1 << 20;
        // Of 400, the first half is freed while more are still in use.
        for (count, cached) in [(10, 10), (120, CACHE_SIZE.div_ceil(cost(size))), (400, 200)] {
            let pool = MemoryPool::new(1 << 30, Heap::default());
            let buffers =
                Vec::from_iter((0..count).map(|_| pool.allocate(|_| Some(size)).unwrap()));
            for (size, pages) in buffers {
                pool.release(size, pages);
            }
            assert_eq!(pool.allocated(), cached * cost(size));
        }
    }
}
