//! Spare buffers, so that moving a frame allocates nothing once traffic is steady.

#[cfg(feature = "netmap")]
use usnet_sys::netmap::OwnedBuffer;

use super::frame::Buffer;
use crate::{Frame, MAX_FRAME_LEN, Offload};

const SMALL_LEN: usize = 2048;
/// The most spare buffers kept, 8 MiB of each size. Any more go back to the allocator.
const MAX_SPARE_SMALL: usize = 4096;
const MAX_SPARE_LARGE: usize = 128;

/// Hands out frames and takes their buffers back. The most recently used buffer goes out first,
/// since it is the most likely to be in the CPU cache.
#[derive(Debug, Default)]
pub struct Pool {
    small: Vec<Box<[u8]>>,
    large: Vec<Box<[u8]>>,
    outstanding: i64,
}

#[cold]
fn allocate(size: usize) -> Box<[u8]> {
    vec![0; size].into()
}

impl Pool {
    /// A frame of `len` bytes, all of which the caller must overwrite: they are left over from
    /// earlier frames.
    ///
    /// # Panics
    ///
    /// If `len` is above [`MAX_FRAME_LEN`].
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Frame {
        assert!(len <= MAX_FRAME_LEN, "no frame is {len} bytes long");
        let buffer = match len <= SMALL_LEN {
            true => self.small.pop().unwrap_or_else(|| allocate(SMALL_LEN)),
            false => self.large.pop().unwrap_or_else(|| allocate(MAX_FRAME_LEN)),
        };
        self.outstanding += 1;
        Frame {
            buffer: Buffer::Heap(buffer),
            len,
            offload: Offload::Unverified,
        }
    }

    /// A frame that holds a copy of `bytes`.
    ///
    /// # Panics
    ///
    /// If `bytes` is longer than [`MAX_FRAME_LEN`].
    pub fn copy(&mut self, bytes: &[u8], offload: Offload) -> Frame {
        let mut frame = self.take(bytes.len());
        frame.copy_from_slice(bytes);
        frame.offload = offload;
        frame
    }

    /// Wraps the first `len` bytes of a netmap buffer in a frame.
    #[inline]
    #[cfg(feature = "netmap")]
    #[doc(hidden)]
    pub fn adopt(&mut self, buffer: OwnedBuffer, len: usize) -> Frame {
        self.outstanding += 1;
        Frame {
            buffer: Buffer::Netmap(buffer),
            len,
            offload: Offload::Unverified,
        }
    }

    /// Takes a frame's buffer back. It may have come from another pool.
    #[inline(always)]
    pub fn recycle(&mut self, frame: Frame) {
        self.outstanding -= 1;
        #[allow(clippy::infallible_destructuring_match, reason = "netmap adds an arm")]
        let buffer = match frame.buffer {
            Buffer::Heap(buffer) => buffer,
            // Dropping a netmap buffer returns it to its port.
            #[cfg(feature = "netmap")]
            Buffer::Netmap(_) => return,
        };
        let (spare, limit) = match buffer.len() {
            SMALL_LEN => (&mut self.small, MAX_SPARE_SMALL),
            _ => (&mut self.large, MAX_SPARE_LARGE),
        };
        if spare.len() < limit {
            spare.push(buffer);
        }
    }

    /// The number of frames handed out, minus the number taken back. Tests find leaks with it.
    pub fn outstanding(&self) -> i64 {
        self.outstanding
    }
}
