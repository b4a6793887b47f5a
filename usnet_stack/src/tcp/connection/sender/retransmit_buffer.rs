//! The retransmission buffer: the bytes that have been sent and not yet acknowledged.

use std::ops::Range;

use crate::memory::{Account, Buffer, MIN_BUFFER_SIZE};
use crate::tcp::connection::smol_socket::HEADROOM;
use crate::tcp::connection::streams::ByteStreams;

/// A ring buffer, with [`HEADROOM`] in front for the headers that smoltcp writes before a payload.
#[derive(Default)]
pub(crate) struct RetransmitBuffer {
    buffer: Buffer,
    head: usize,
    /// The bytes held. A FIN does not count.
    pub(crate) len: usize,
    /// The highest `len` since the last [`Self::shrink_to_peak`].
    peak: usize,
}

impl RetransmitBuffer {
    /// Grows to fit `more` bytes if the budget allows, and returns how many of them fit.
    pub(super) fn reserve(&mut self, account: &Account, more: usize) -> usize {
        let len = self.len + more;
        self.peak = self.peak.max(len);
        if len > self.buffer.size
            && let Some(buffer) = account.grow(self.buffer.size, len)
        {
            self.move_to(buffer);
        }
        more.min(self.buffer.size - self.len)
    }

    /// The one or two ranges of the ring that hold `len` bytes from `offset`.
    fn ranges(&self, offset: usize, len: usize) -> [Range<usize>; 2] {
        let start = (self.head + offset) % self.buffer.size;
        let first = len.min(self.buffer.size - start);
        [start..start + first, 0..len - first]
    }

    /// Moves the next `len` unsent bytes here from `streams`. Room must have been reserved.
    pub(super) fn pull(&mut self, streams: &mut ByteStreams, len: usize) {
        for range in self.ranges(self.len, len) {
            streams.pull(&mut self.buffer[range.start..HEADROOM + range.end]);
        }
        self.len += len;
    }

    pub(super) fn bytes(&self, offset: usize, len: usize) -> [&[u8]; 2] {
        let ring = &self.buffer[HEADROOM..];
        self.ranges(offset, len).map(|range| &ring[range])
    }

    /// Drops up to `len` of the oldest bytes.
    pub(super) fn release(&mut self, len: usize) {
        self.len = self.len.saturating_sub(len);
        // When empty, restart at the front, which is likely to be in the CPU cache.
        self.head = match self.len {
            0 => 0,
            _ => (self.head + len) % self.buffer.size,
        };
    }

    pub(super) fn is_large(&self) -> bool {
        self.buffer.size > MIN_BUFFER_SIZE
    }

    /// Shrinks to the size that was needed since the last call.
    pub(super) fn shrink_to_peak(&mut self, account: &Account) {
        let size = account.size_for(std::mem::replace(&mut self.peak, self.len));
        if size < self.buffer.size
            && let Some(buffer) = account.replacement(size)
        {
            self.move_to(buffer);
        }
    }

    pub(crate) fn shrink_to_share(&mut self, account: &Account) {
        if let Some(buffer) = account.shrink_to_share(self.buffer.size, self.len) {
            self.move_to(buffer);
        }
    }

    fn move_to(&mut self, mut buffer: Buffer) {
        let [first, second] = self.bytes(0, self.len);
        buffer[HEADROOM..][..first.len()].copy_from_slice(first);
        buffer[HEADROOM..][first.len()..self.len].copy_from_slice(second);
        (self.buffer, self.head) = (buffer, 0);
    }
}
