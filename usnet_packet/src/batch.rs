//! The frames that one turn takes from one queue.

use std::ops::Deref;
use std::vec::Drain;

use crate::{Frame, Offload, Pool};

/// A list of frames with two bounds: on their number, so that sources take fair turns, and on
/// their bytes, so that large segments are still in the cache when they are sent on.
#[derive(Debug)]
pub struct Batch {
    frames: Vec<Frame>,
    bytes: usize,
    limit: usize,
}

impl Batch {
    /// The most frames in a batch.
    pub const MAX_FRAMES: usize = 64;
    /// A batch is full once it has this many bytes.
    pub const FULL_BYTES: usize = 192 * 1024;

    /// Makes it full with fewer frames than the most, though with one at least.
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

    /// The same for a frame from `pool`, which the caller must fill. It is made where it will lie,
    /// since moving a frame that has just been written stalls the processor.
    #[inline(always)]
    #[doc(hidden)]
    pub fn push_new(&mut self, len: usize, offload: Offload, pool: &mut Pool) -> &mut [u8] {
        debug_assert!(!self.is_full());
        let place = self.frames.len();
        self.bytes += len;
        self.frames.resize_with(place + 1, || pool.take(len));
        let frame = &mut self.frames[place];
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

impl Deref for Batch {
    type Target = [Frame];

    fn deref(&self) -> &[Frame] {
        &self.frames
    }
}
