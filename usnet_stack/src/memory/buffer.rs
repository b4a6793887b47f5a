//! One socket buffer: on the heap if it is small, and mapped from the pool otherwise.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::pool::{MemoryPool, Pages, with_slack};

/// The size of a heap buffer. A connection's two buffers start at it, and shrink back to it.
pub(crate) const MIN_BUFFER_SIZE: usize = 2048;

/// A buffer for `size` bytes, plus some slack. It may hold another connection's old data.
pub(crate) struct Buffer {
    pub(crate) size: usize,
    pub(super) bytes: Storage,
}

pub(super) enum Storage {
    Heap(Box<[u8]>),
    /// The pages return to the pool when the buffer is dropped.
    Mapped(Pages, Arc<MemoryPool>),
}

impl Buffer {
    /// A buffer without any memory.
    pub(crate) fn empty() -> Self {
        let bytes = Storage::Heap(Box::default());
        Self { size: 0, bytes }
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self {
            size: MIN_BUFFER_SIZE,
            bytes: Storage::Heap(vec![0; with_slack(MIN_BUFFER_SIZE)].into()),
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.bytes {
            Storage::Heap(bytes) => bytes,
            Storage::Mapped(pages, _) => pages,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.bytes {
            Storage::Heap(bytes) => bytes,
            Storage::Mapped(pages, _) => pages,
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let bytes = std::mem::replace(&mut self.bytes, Storage::Heap(Box::default()));
        if let Storage::Mapped(pages, pool) = bytes {
            pool.release(self.size, pages);
        }
    }
}
