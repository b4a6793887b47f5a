//! One buffer, on the heap or mapped.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use usnet_sys::Pages;

use super::{Memory, SMALL};

const PAGE: usize = 4096;

/// Room for a header, and for what smoltcp loses when it rounds its window down to scale it.
pub(super) const fn with_slack(size: usize) -> usize {
    size + 64 + (size >> 14)
}

/// What a mapped buffer takes once all its pages have been written to.
pub(super) const fn cost(size: usize) -> usize {
    with_slack(size).next_multiple_of(PAGE)
}

/// A buffer for [`Self::size`] bytes, and a little longer. It may hold another connection's old data.
pub(in crate::stack) struct Block {
    size: usize,
    bytes: Bytes,
}

enum Bytes {
    Heap(Box<[u8]>),
    Mapped(Pages, Arc<Memory>),
}

impl Block {
    /// `pages` go back to `memory` when it is dropped.
    pub(super) fn mapped(size: usize, pages: Pages, memory: Arc<Memory>) -> Self {
        let bytes = Bytes::Mapped(pages, memory);
        Self { size, bytes }
    }

    pub(in crate::stack) fn small() -> Self {
        Self {
            size: SMALL,
            bytes: Bytes::Heap(vec![0; with_slack(SMALL)].into()),
        }
    }

    pub(in crate::stack) fn size(&self) -> usize {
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
            memory.take_back(self.size, pages);
        }
    }
}
