//! The frames that one call takes from a queue.

use std::vec::Drain;

use crate::{Frame, Offload, Pool};

/// A list of frames, limited in number so that queues get fair turns, and in bytes so that large
/// segments are still in the CPU cache when they are forwarded.
#[derive(Debug, derive_more::Deref)]
pub struct Batch {
    #[deref(forward)]
    frames: Vec<Frame>,
    bytes: usize,
    limit: usize,
}

impl Batch {
    /// The most frames in a batch.
    pub const MAX_FRAMES: usize = 64;
    /// A batch is full once it has this many bytes.
    pub const FULL_BYTES: usize = 192 * 1024;

    /// Lowers the number of frames at which the batch is full. It is clamped to `1..=MAX_FRAMES`.
    pub fn limit_to(&mut self, frames: usize) {
        self.limit = frames.clamp(1, Self::MAX_FRAMES);
    }

    /// Whether no more frames may be added.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.frames.len() >= self.limit || self.bytes >= Self::FULL_BYTES
    }

    /// How many more frames of up to `len` bytes may be added.
    #[doc(hidden)]
    pub fn room_for(&self, len: usize) -> usize {
        let by_bytes = Self::FULL_BYTES.saturating_sub(self.bytes).div_ceil(len);
        by_bytes.min(self.limit.saturating_sub(self.frames.len()))
    }

    /// Adds a frame to a batch that is not full.
    #[inline]
    pub fn push(&mut self, frame: Frame) {
        debug_assert!(!self.is_full());
        self.bytes += frame.len();
        self.frames.push(frame);
    }

    /// Adds a frame from `pool`, and returns its bytes for the caller to fill. The frame is built
    /// in place, because moving a value that was just written causes a store-forwarding stall.
    #[inline(always)]
    #[doc(hidden)]
    pub fn push_new(&mut self, len: usize, offload: Offload, pool: &mut Pool) -> &mut [u8] {
        debug_assert!(!self.is_full());
        let index = self.frames.len();
        self.bytes += len;
        self.frames.resize_with(index + 1, || pool.take(len));
        let frame = &mut self.frames[index];
        frame.offload = offload;
        frame
    }

    /// Takes all frames out, in order.
    #[inline]
    pub fn drain(&mut self) -> Drain<'_, Frame> {
        self.bytes = 0;
        self.frames.drain(..)
    }
}

impl Default for Batch {
    fn default() -> Self {
        Self {
            frames: Vec::with_capacity(Self::MAX_FRAMES),
            bytes: 0,
            limit: Self::MAX_FRAMES,
        }
    }
}
