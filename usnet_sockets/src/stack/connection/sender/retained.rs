//! The bytes that have been sent and not yet acknowledged.

use std::ops::Range;

use crate::stack::connection::engine::{Engine, HEADROOM};
use crate::stack::memory::{Account, Block, SMALL};

/// A ring, with room in front for the header that smoltcp writes before its payload.
pub(super) struct Retained {
    block: Block,
    head: usize,
    len: usize,
    /// The most that it has held since it was last trimmed.
    peak: usize,
}

impl Retained {
    pub(super) fn new() -> Self {
        Self {
            block: Block::small(),
            head: 0,
            len: 0,
            peak: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Grows to take `more` bytes if the budget allows, and returns how many of them it can take.
    pub(super) fn reserve(&mut self, account: &Account, more: usize) -> usize {
        let len = self.len + more;
        self.peak = self.peak.max(len);
        if len > self.block.size()
            && let Some(block) = account.larger(self.block.size(), len)
        {
            self.move_to(block);
        }
        more.min(self.block.size() - self.len)
    }

    /// Where in the ring the `len` bytes from `offset` on are.
    fn places(&self, offset: usize, len: usize) -> [Range<usize>; 2] {
        let start = (self.head + offset) % self.block.size();
        let first = len.min(self.block.size() - start);
        [start..start + first, 0..len - first]
    }

    /// Adds the engine's next `len` bytes, for which there is room.
    pub(super) fn pull(&mut self, engine: &mut Engine, len: usize) {
        for place in self.places(self.len, len) {
            engine.pull(&mut self.block[place.start..HEADROOM + place.end]);
        }
        self.len += len;
    }

    pub(super) fn bytes(&self, offset: usize, len: usize) -> [&[u8]; 2] {
        self.places(offset, len)
            .map(|place| &self.block[HEADROOM..][place])
    }

    /// Forgets up to `len` of the oldest bytes.
    pub(super) fn release(&mut self, len: usize) {
        self.len = self.len.saturating_sub(len);
        // The start of the ring is the part that is in the cache.
        self.head = match self.len {
            0 => 0,
            _ => (self.head + len) % self.block.size(),
        };
    }

    pub(super) fn is_large(&self) -> bool {
        self.block.size() > SMALL
    }

    /// Shrinks to what it has needed since the last call.
    pub(super) fn trim(&mut self, account: &Account) {
        let size = account.size_for(std::mem::replace(&mut self.peak, self.len));
        if size < self.block.size()
            && let Some(block) = account.replacement(size)
        {
            self.move_to(block);
        }
    }

    pub(super) fn yield_excess(&mut self, account: &Account) {
        if let Some(block) = account.smaller(self.block.size(), self.len) {
            self.move_to(block);
        }
    }

    fn move_to(&mut self, mut block: Block) {
        let [first, second] = self.bytes(0, self.len);
        block[HEADROOM..][..first.len()].copy_from_slice(first);
        block[HEADROOM..][first.len()..self.len].copy_from_slice(second);
        (self.block, self.head) = (block, 0);
    }
}
