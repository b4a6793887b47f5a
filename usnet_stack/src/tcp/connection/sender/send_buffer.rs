//! The send buffer: the bytes that have been sent and not yet acknowledged, followed by the unsent ones.

use std::ops::Range;

use crate::memory::{Account, Buffer, MIN_BUFFER_SIZE};

/// A ring buffer. While it is empty it takes no memory, so connections share the pool's few warm buffers.
pub(crate) struct SendBuffer {
    buffer: Buffer,
    head: usize,
    /// The bytes that await their ACK. A FIN does not count.
    pub(crate) unacked: usize,
    pub(crate) unsent: usize,
    /// The most that it was asked to hold since the last [`Self::shrink_to_peak`].
    peak: usize,
    /// Whether the budget has refused the latest write some room.
    is_limited: bool,
}

impl SendBuffer {
    pub(super) fn new() -> Self {
        Self {
            buffer: Buffer::empty(),
            head: 0,
            unacked: 0,
            unsent: 0,
            peak: 0,
            is_limited: false,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.unacked + self.unsent
    }

    /// How many unsent bytes it can hold, as far as is known.
    pub(super) fn capacity(&self) -> usize {
        match self.is_limited {
            true => self.buffer.size.max(MIN_BUFFER_SIZE) - self.unacked,
            false => usize::MAX,
        }
    }

    /// Grows to fit `more` bytes if the budget allows, and returns how many of them fit.
    fn reserve(&mut self, account: &Account, more: usize) -> usize {
        let (len, size) = (self.len() + more, self.buffer.size.max(MIN_BUFFER_SIZE));
        self.peak = self.peak.max(len);
        if len > size
            && let Some(buffer) = account.grow(size, len)
        {
            self.move_to(buffer);
        } else if len > 0 && self.buffer.size == 0 {
            self.buffer = Buffer::default();
        }
        self.is_limited = len > self.buffer.size;
        more.min(self.buffer.size - self.len())
    }

    /// The one or two ranges of the ring that hold `len` bytes from `offset`.
    fn ranges(&self, offset: usize, len: usize) -> [Range<usize>; 2] {
        let start = self.wrap(self.head + offset);
        let first = len.min(self.buffer.size - start);
        [start..start + first, 0..len - first]
    }

    /// Sizes are zero or powers of two.
    fn wrap(&self, index: usize) -> usize {
        index & self.buffer.size.saturating_sub(1)
    }

    /// Queues as many of `bytes` as the budget allows, and returns how many.
    pub(super) fn write(&mut self, account: &Account, bytes: &[u8]) -> usize {
        let len = self.reserve(account, bytes.len());
        let [first, second] = self.ranges(self.len(), len);
        let (front, back) = bytes[..len].split_at(first.len());
        self.buffer[first].copy_from_slice(front);
        self.buffer[second].copy_from_slice(back);
        self.unsent += len;
        len
    }

    /// Lets `fill` write up to `wanted` bytes straight into the buffer. `None` if it is full.
    pub(super) fn write_in_place(
        &mut self,
        account: &Account,
        wanted: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let room = Some(self.reserve(account, wanted)).filter(|&room| room > 0)?;
        let [free, _] = self.ranges(self.len(), room);
        let free = &mut self.buffer[free];
        // The buffer may hold another connection's old data.
        free.fill(0);
        let used = fill(free);
        assert!(used <= free.len(), "more bytes than the slice has");
        self.unsent += used;
        Some(used)
    }

    /// Counts the next `len` unsent bytes as sent.
    pub(super) fn mark_sent(&mut self, len: usize) {
        (self.unacked, self.unsent) = (self.unacked + len, self.unsent - len);
    }

    pub(super) fn bytes(&self, offset: usize, len: usize) -> [&[u8]; 2] {
        self.ranges(offset, len).map(|range| &self.buffer[range])
    }

    /// Drops up to `len` of the oldest sent bytes.
    pub(super) fn release(&mut self, len: usize) {
        let len = len.min(self.unacked);
        (self.head, self.unacked) = (self.wrap(self.head + len), self.unacked - len);
        if self.len() == 0 {
            (self.buffer, self.head, self.peak) = (Buffer::empty(), 0, 0);
        }
    }

    pub(super) fn is_large(&self) -> bool {
        self.buffer.size > MIN_BUFFER_SIZE
    }

    /// Shrinks to the size that was needed since the last call.
    pub(super) fn shrink_to_peak(&mut self, account: &Account) {
        let len = self.len();
        let size = account.size_for(std::mem::replace(&mut self.peak, len));
        if size < self.buffer.size
            && let Some(buffer) = account.replacement(size)
        {
            self.move_to(buffer);
        }
    }

    pub(crate) fn shrink_to_share(&mut self, account: &Account) {
        if let Some(buffer) = account.shrink_to_share(self.buffer.size, self.len()) {
            self.move_to(buffer);
        }
    }

    fn move_to(&mut self, mut buffer: Buffer) {
        let [first, second] = self.bytes(0, self.len());
        buffer[..first.len()].copy_from_slice(first);
        buffer[first.len()..self.len()].copy_from_slice(second);
        (self.buffer, self.head) = (buffer, 0);
    }
}
