//! The layout of one ring in the shared file.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use usnet_sys::Mapping;

use super::protocol::{Memory, Word};

/// The size of the area for the shared words, before the data. It is a multiple of the page size on
/// every architecture.
pub(super) const CONTROL_LEN: usize = 64 * 1024;

/// One ring of a channel's file.
pub(super) struct SharedMemory {
    mapping: Mapping,
    capacity: u32,
}

impl SharedMemory {
    /// Maps the ring with the given index.
    pub(super) fn map(file: BorrowedFd<'_>, index: usize, capacity: u32) -> io::Result<Self> {
        let len = CONTROL_LEN + capacity as usize;
        let mapping = Mapping::shared(file, (index * len) as u64, len)?;
        Ok(Self { mapping, capacity })
    }

    /// Each word has two cache lines to itself, since processors prefetch them in pairs.
    #[inline]
    fn word(&self, word: Word) -> &AtomicU32 {
        self.mapping.word(match word {
            Word::Head => 0,
            Word::Tail => 128,
            Word::Sleeping => 256,
        })
    }
}

impl Memory for SharedMemory {
    #[inline]
    fn capacity(&self) -> u32 {
        self.capacity
    }

    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u32 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u32, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn swap(&self, word: Word, value: u32, order: Ordering) -> u32 {
        self.word(word).swap(value, order)
    }

    #[inline]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    #[inline]
    fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.mapping.read(CONTROL_LEN + offset, bytes);
    }

    #[inline]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.mapping.write(CONTROL_LEN + offset, bytes);
    }
}
