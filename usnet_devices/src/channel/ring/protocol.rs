//! One direction of a channel: a ring of records with one producer and one consumer.
//!
//! The other side may overwrite any shared byte at any time. So each side keeps its own index in
//! private memory and never loads it back. It reads the other side's index and each record's header
//! once, and checks them. A frame is copied out before anything parses it.
//!
//! The code is generic over [`RingMemory`] so that the loom model tests the real code.

use std::num::NonZeroU16;
use std::sync::atomic::Ordering;

use usnet_packet::{Batch, Frame, MAX_FRAME_LEN, Offload, Pool, TransportChecksum};

/// The length of a record's header. Records are aligned to it, so no header wraps at the ring's
/// end.
pub(super) const HEADER_LEN: u32 = 16;

/// The words that both sides share, in their order in memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Word {
    /// Bytes produced so far, modulo 2³².
    Head,
    /// Bytes consumed so far, modulo 2³².
    Tail,
    /// Not zero while the consumer wants to be woken.
    Sleeping,
}

/// The shared memory of one ring.
pub(super) trait RingMemory {
    /// The size of the data area, a power of two.
    fn capacity(&self) -> u32;
    fn load(&self, word: Word, order: Ordering) -> u32;
    fn store(&self, word: Word, value: u32, order: Ordering);
    fn swap(&self, word: Word, value: u32, order: Ordering) -> u32;
    /// A sequentially consistent fence.
    fn fence(&self);
    fn read(&self, offset: usize, bytes: &mut [u8]);
    fn write(&mut self, offset: usize, bytes: &[u8]);
}

/// The other process wrote something that no correct producer would.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Corrupt {
    /// The head is more than the ring's size ahead of the tail.
    #[error("the shared ring is corrupt: its head is out of range")]
    HeadOutOfRange,
    /// A record is longer than the bytes that were published.
    #[error("the shared ring is corrupt: a record reaches past its head")]
    RecordPastHead,
    /// A record's length is above [`MAX_FRAME_LEN`].
    #[error("the shared ring is corrupt: a frame is too long")]
    FrameTooLong,
    /// A record's offload fields match no [`Offload`].
    #[error("the shared ring is corrupt: a frame has an unknown checksum state")]
    UnknownOffload,
}

fn record_len(frame_len: usize) -> u32 {
    HEADER_LEN + (frame_len as u32).next_multiple_of(HEADER_LEN)
}

pub(super) struct Producer<M> {
    memory: M,
    head: u32,
    published: u32,
    /// Bytes known to be free. Caching this saves reading the consumer's tail for each frame.
    room: u32,
}

impl<M: RingMemory> Producer<M> {
    pub(super) fn new(memory: M) -> Self {
        Self {
            room: memory.capacity(),
            memory,
            head: 0,
            published: 0,
        }
    }

    /// Copies a frame in, if there is room.
    #[inline(always)]
    pub(super) fn push(&mut self, frame: &Frame) -> bool {
        self.push_parts(&[frame], frame.offload)
    }

    /// As [`Self::push`], for the frame that these parts make together.
    #[inline(always)]
    pub(super) fn push_parts(&mut self, parts: &[&[u8]], offload: Offload) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        let (capacity, needed) = (self.memory.capacity(), record_len(len));
        if needed > self.room {
            // Acquire: the consumer has finished reading what we are about to overwrite. A forged
            // tail only makes the ring look full, or corrupts frames meant for the forger.
            let tail = self.memory.load(Word::Tail, Ordering::Acquire);
            self.room = capacity.saturating_sub(self.head.wrapping_sub(tail));
            if needed > self.room {
                return false;
            }
        }
        let (mask, mut next) = (capacity as usize - 1, self.head as usize);
        self.memory.write(next & mask, &encode(len, offload));
        next += HEADER_LEN as usize;
        for bytes in parts {
            let start = next & mask;
            match bytes.split_at_checked(capacity as usize - start) {
                None => self.memory.write(start, bytes),
                Some(pieces) => self.write_wrapped(start, pieces),
            }
            next += bytes.len();
        }
        self.head = self.head.wrapping_add(needed);
        self.room -= needed;
        true
    }

    #[cold]
    fn write_wrapped(&mut self, start: usize, (first, rest): (&[u8], &[u8])) {
        self.memory.write(start, first);
        self.memory.write(0, rest);
    }

    /// Makes all pushed frames visible to the consumer. Returns whether the consumer must be woken.
    pub(super) fn publish(&mut self) -> bool {
        if self.published == self.head {
            return false;
        }
        self.published = self.head;
        self.memory.store(Word::Head, self.head, Ordering::Release);
        // Pairs with the fence in `prepare_to_sleep`: either we see the consumer's flag, or it sees
        // our head.
        self.memory.fence();
        self.memory.load(Word::Sleeping, Ordering::Relaxed) != 0
            && self.memory.swap(Word::Sleeping, 0, Ordering::Relaxed) != 0
    }
}

pub(super) struct Consumer<M> {
    memory: M,
    tail: u32,
    /// Bytes known to be waiting.
    available: u32,
    announced_sleep: bool,
}

impl<M: RingMemory> Consumer<M> {
    pub(super) fn new(memory: M) -> Self {
        Self {
            memory,
            tail: 0,
            available: 0,
            announced_sleep: false,
        }
    }

    /// Copies frames out until the batch is full. The producer cannot reuse their room before
    /// [`Self::release`].
    #[inline]
    pub(super) fn pop(&mut self, batch: &mut Batch, pool: &mut Pool) -> Result<(), Corrupt> {
        let capacity = self.memory.capacity();
        while !batch.is_full() && self.has_more()? {
            let (offset, mut header) = (self.tail & (capacity - 1), [0; HEADER_LEN as usize]);
            self.memory.read(offset as usize, &mut header);
            let (len, offload) = decode(header)?;
            let used = record_len(len);
            if used > self.available {
                return Err(Corrupt::RecordPastHead);
            }
            let bytes = batch.push_new(len, offload, pool);
            let start = (offset + HEADER_LEN) as usize;
            match bytes.split_at_mut_checked(capacity as usize - start) {
                None => self.memory.read(start, bytes),
                Some(parts) => self.read_wrapped(start, parts),
            }
            self.tail = self.tail.wrapping_add(used);
            self.available -= used;
        }
        Ok(())
    }

    #[cold]
    fn read_wrapped(&self, start: usize, (first, rest): (&mut [u8], &mut [u8])) {
        self.memory.read(start, first);
        self.memory.read(0, rest);
    }

    #[inline]
    fn has_more(&mut self) -> Result<bool, Corrupt> {
        if self.available == 0 {
            let head = self.memory.load(Word::Head, Ordering::Acquire);
            if head.wrapping_sub(self.tail) > self.memory.capacity() {
                return Err(Corrupt::HeadOutOfRange);
            }
            self.available = head.wrapping_sub(self.tail);
        }
        Ok(self.available > 0)
    }

    /// Gives the room of all popped frames back to the producer.
    pub(super) fn release(&mut self) {
        self.memory.store(Word::Tail, self.tail, Ordering::Release);
    }

    /// Asks for a wake-up. Returns `false` if frames are waiting, so the caller must not sleep.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.announced_sleep = true;
        self.memory.swap(Word::Sleeping, 1, Ordering::Relaxed);
        self.memory.fence();
        self.memory.load(Word::Head, Ordering::Relaxed) == self.tail
    }

    /// Withdraws the request for a wake-up. Returns whether the producer has already acted on it.
    pub(super) fn stay_awake(&mut self) -> bool {
        std::mem::take(&mut self.announced_sleep)
            && self.memory.swap(Word::Sleeping, 0, Ordering::Relaxed) == 0
    }
}

#[inline]
fn encode(len: usize, offload: Offload) -> [u8; HEADER_LEN as usize] {
    let (state, start, field, size) = match offload {
        Offload::Verified => (1, 0, 0, 0),
        Offload::Partial(checksum) => (2, checksum.start, checksum.field, 0),
        Offload::Segments(checksum, size) => (2, checksum.start, checksum.field, size.get()),
        _ => (0, 0, 0, 0),
    };
    let half_word = |value: u16, offset: u32| u128::from(value) << (8 * offset);
    let fields =
        half_word(state, 4) | half_word(start, 6) | half_word(field, 8) | half_word(size, 10);
    (len as u128 | fields).to_le_bytes()
}

#[inline]
fn decode(header: [u8; HEADER_LEN as usize]) -> Result<(usize, Offload), Corrupt> {
    let header = u128::from_le_bytes(header);
    let half_word = |offset: u32| (header >> (8 * offset)) as u16;
    let len = header as u32 as usize;
    if len > MAX_FRAME_LEN {
        return Err(Corrupt::FrameTooLong);
    }
    let checksum = TransportChecksum {
        start: half_word(6),
        field: half_word(8),
    };
    let offload = match (half_word(4), NonZeroU16::new(half_word(10))) {
        (0, None) => Offload::Unverified,
        (1, None) => Offload::Verified,
        (2, None) => Offload::Partial(checksum),
        (2, Some(size)) => Offload::Segments(checksum, size),
        _ => return Err(Corrupt::UnknownOffload),
    };
    Ok((len, offload))
}
