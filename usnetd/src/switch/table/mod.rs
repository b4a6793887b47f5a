//! The hash table that stores flows and connections. It chains its entries and has a fixed number of
//! buckets, so no frame waits for a rehash.

mod hash;

use std::hint::black_box;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut, Range};

use usnet_packet::{Batch, Tuple};

/// How many slots one sweep examines.
const SWEEP_SLOTS: usize = 1 << 14;
/// A table with fewer entries stays in the CPU's cache.
const FITS_IN_CACHE: usize = 2048;
const SLOT_IN_USE: &str = "a slot is used only while its entry exists";

/// An entry's index plus 1. It is valid until that entry is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(NonZeroU32);

impl Slot {
    pub(crate) fn at(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    pub(crate) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// Aligned so that it spans at most two cache lines.
#[derive(Debug)]
#[repr(align(32))]
struct ChainEntry<V> {
    tuple: Tuple,
    value: V,
    next: Option<Slot>,
}

#[derive(Debug)]
pub(crate) struct Table<V> {
    key: hash::HashKey,
    /// The first slot of each chain.
    heads: Vec<Option<Slot>>,
    /// How many entries have each local port. A lookup for a port with none skips the hash.
    count_by_port: Vec<u32>,
    entries: Vec<Option<ChainEntry<V>>>,
    free: Vec<Slot>,
    /// The position of [`Self::advance_cursor`].
    cursor: usize,
}

impl<V> Table<V> {
    /// The caller must keep within `capacity`.
    pub(crate) fn new(capacity: usize) -> Self {
        // Touch every page now, which `vec![0; n]` would not. Otherwise frames would pay for the
        // page faults, and the slowly growing RSS would look like a leak.
        let heads = Vec::from_iter((0..capacity.next_power_of_two()).map(|_| black_box(None)));
        Self {
            key: hash::HashKey::random(),
            heads,
            count_by_port: vec![0; 1 << u16::BITS],
            entries: Vec::with_capacity(capacity),
            free: Vec::new(),
            cursor: 0,
        }
    }

    /// The number of entries, including expired ones that have not been swept.
    pub(crate) fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// How many slots have ever been used.
    pub(crate) fn slot_count(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    fn bucket(&self, tuple: &Tuple) -> usize {
        self.key.hash(tuple) as usize & (self.heads.len() - 1)
    }

    /// The tuple's bucket, unless no entry has its local port.
    #[inline(always)]
    pub(crate) fn bucket_to_search(&self, tuple: &Tuple) -> Option<usize> {
        (self.count_by_port[usize::from(tuple.local_port)] > 0).then(|| self.bucket(tuple))
    }

    /// Whether [`Self::prefetch`] is worth its cost.
    pub(crate) fn exceeds_cache(&self) -> bool {
        self.len() >= FITS_IN_CACHE
    }

    /// Loads the first two entries of each bucket into the cache. The loads within one loop are
    /// independent, so their misses overlap. It uses real loads, because the CPU would drop that many
    /// prefetch instructions.
    #[inline]
    pub(crate) fn prefetch(&self, buckets: impl Iterator<Item = usize>) {
        // Each cursor holds a bucket at first, and then a slot or 0.
        let mut cursors = [0; Batch::MAX_FRAMES];
        let pairs = cursors.iter_mut().zip(buckets);
        let count = pairs.map(|(cursor, bucket)| *cursor = bucket).count();
        for cursor in &mut cursors[..count] {
            *cursor = self.heads[*cursor].map_or(0, |head| head.0.get() as usize);
        }
        for _ in 0..2 {
            for cursor in &mut cursors[..count] {
                let entry = self.entries.get(cursor.wrapping_sub(1));
                let entry = entry.and_then(Option::as_ref);
                let next = entry.and_then(|entry| black_box((entry.next, entry.tuple.protocol)).0);
                *cursor = next.map_or(0, |next| next.0.get() as usize);
            }
        }
    }

    /// The first entry with this tuple whose value is accepted.
    #[inline(always)]
    pub(crate) fn find(&self, tuple: &Tuple, accept: impl Fn(&V) -> bool) -> Option<(Slot, &V)> {
        let mut slot = self.heads[self.bucket_to_search(tuple)?]?;
        loop {
            let entry = self.entries[slot.index()].as_ref()?;
            if entry.tuple == *tuple && accept(&entry.value) {
                return Some((slot, &entry.value));
            }
            slot = entry.next?;
        }
    }

    pub(crate) fn get(&self, slot: Slot) -> Option<(&Tuple, &V)> {
        let entry = self.entries.get(slot.index())?.as_ref()?;
        Some((&entry.tuple, &entry.value))
    }

    pub(crate) fn insert(&mut self, tuple: Tuple, value: V) -> Slot {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            Slot::at(self.entries.len() - 1)
        });
        self.count_by_port[usize::from(tuple.local_port)] += 1;
        let bucket = self.bucket(&tuple);
        let next = self.heads[bucket].replace(slot);
        self.entries[slot.index()] = Some(ChainEntry { tuple, value, next });
        slot
    }

    pub(crate) fn remove(&mut self, slot: Slot) -> Option<(Tuple, V)> {
        let ChainEntry { tuple, value, next } = self.entries[slot.index()].take()?;
        let bucket = self.bucket(&tuple);
        if self.heads[bucket] == Some(slot) {
            self.heads[bucket] = next;
        } else {
            let mut earlier = self.heads[bucket];
            while let Some(entry) = earlier.and_then(|at| self.entries[at.index()].as_mut()) {
                earlier = entry.next.filter(|&next| next != slot);
                if earlier.is_none() {
                    entry.next = next;
                }
            }
        }
        self.free.push(slot);
        self.count_by_port[usize::from(tuple.local_port)] -= 1;
        Some((tuple, value))
    }

    /// The entries in a range of slot indices, which may reach beyond the table.
    pub(crate) fn range(&self, indices: Range<usize>) -> impl Iterator<Item = (Slot, &Tuple, &V)> {
        let slots = (indices.start..indices.end.min(self.slot_count())).map(Slot::at);
        slots.filter_map(|slot| self.get(slot).map(|(tuple, value)| (slot, tuple, value)))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Slot, &Tuple, &V)> {
        self.range(0..self.slot_count())
    }

    /// Returns the next slot, round-robin.
    pub(crate) fn advance_cursor(&mut self) -> Slot {
        self.cursor = (self.cursor + 1) % self.entries.len().max(1);
        Slot::at(self.cursor)
    }

    /// The slots in the next part of the table whose entries have expired.
    pub(crate) fn sweep(&mut self, has_expired: impl Fn(&V) -> bool) -> Vec<Slot> {
        let count = self.slot_count().min(SWEEP_SLOTS);
        let next = |_| {
            let slot = self.advance_cursor();
            has_expired(self.get(slot)?.1).then_some(slot)
        };
        (0..count).filter_map(next).collect()
    }
}

impl<V> Index<Slot> for Table<V> {
    type Output = V;

    #[inline]
    fn index(&self, slot: Slot) -> &V {
        let entry = self.entries[slot.index()].as_ref();
        &entry.expect(SLOT_IN_USE).value
    }
}

impl<V> IndexMut<Slot> for Table<V> {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut V {
        let entry = self.entries[slot.index()].as_mut();
        &mut entry.expect(SLOT_IN_USE).value
    }
}
