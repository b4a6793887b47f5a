//! One connection's charge against the budget, and the rules for resizing its buffers.

use std::ops::Deref;
use std::sync::Arc;

use super::buffer::{Buffer, MIN_BUFFER_SIZE, Storage};
use super::pool::{MIN_MAPPED_SIZE, MemoryPool};

/// While memory is plentiful, a buffer grows straight to this size, since each step costs a copy.
const FIRST_GROWTH: usize = 32 * 1024;

/// Keeps one connection charged to the pool until it is dropped.
pub(crate) struct Account(Arc<MemoryPool>);

impl Account {
    /// `None` if the budget has no room for another connection.
    pub(crate) fn open(pool: &Arc<MemoryPool>) -> Option<Self> {
        pool.add_connection().then(|| Self(Arc::clone(pool)))
    }

    /// Rounds `len` up to a buffer size: the minimum, or else a power of two. A buffer that grows at
    /// all gets at least `FIRST_GROWTH`, or the connection's share of the budget if that is smaller.
    pub(crate) fn size_for(&self, len: usize) -> usize {
        match len {
            ..=MIN_BUFFER_SIZE => MIN_BUFFER_SIZE,
            _ => len.next_power_of_two().max(self.share().min(FIRST_GROWTH)),
        }
    }

    /// Allocates a buffer larger than `size`, for `len` bytes or as many as the budget allows. No
    /// buffer gets more than a quarter of the available memory.
    pub(crate) fn grow(&self, size: usize, len: usize) -> Option<Buffer> {
        self.allocate(|available| {
            let granted = (self.size_for(len)).min(1 << (available / 4).checked_ilog2()?);
            (granted > size && granted >= MIN_MAPPED_SIZE).then_some(granted)
        })
    }

    /// Allocates a buffer of the fair share, if `size` is more than twice that and `len` bytes fit. While
    /// memory is plentiful, that share is the connection's limit on unsent data.
    pub(crate) fn shrink_to_share(&self, size: usize, len: usize) -> Option<Buffer> {
        let share = if self.is_under_pressure() {
            self.share()
        } else {
            self.unsent_share()
        };
        (size / 2 > share && len <= share).then(|| self.replacement(share))?
    }

    /// Allocates a buffer to replace one that is at least as large, so it ignores the budget. Fails
    /// only if `mmap` does.
    pub(crate) fn replacement(&self, size: usize) -> Option<Buffer> {
        match size {
            MIN_BUFFER_SIZE => Some(Buffer::default()),
            _ => self.allocate(|_| Some(size)),
        }
    }

    fn allocate(&self, choose_size: impl Fn(usize) -> Option<usize>) -> Option<Buffer> {
        let (size, pages) = self.0.allocate(choose_size)?;
        let bytes = Storage::Mapped(pages, Arc::clone(&self.0));
        Some(Buffer { size, bytes })
    }
}

impl Deref for Account {
    type Target = MemoryPool;

    fn deref(&self) -> &MemoryPool {
        &self.0
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.0.remove_connection();
    }
}
