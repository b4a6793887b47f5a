//! A hash table keyed by tuples. It is chained and never grows its buckets, so no frame waits for a rehash.

mod hash;

use std::hint::black_box;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use usnet_packet::Batch;
use usnet_packet::Tuple;

/// How many entries one sweep looks at.
const SWEEP: usize = 1 << 14;
/// A table with fewer entries stays in the processor's cache.
const CACHED: usize = 2048;

/// An entry's place in the table, counted from 1. It holds until that entry is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot(NonZeroU32);

impl Slot {
    pub(super) fn at(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// So aligned, it never reaches into a third cache line.
#[derive(Debug)]
#[repr(align(32))]
struct Entry<V> {
    tuple: Tuple,
    value: V,
    next: Option<Slot>,
}

#[derive(Debug)]
pub(super) struct Table<V> {
    key: hash::Key,
    /// The first slot of each chain, or 0.
    heads: Vec<u32>,
    /// How many entries have each local port. A frame for a port with none needs no search.
    on_port: Vec<u32>,
    entries: Vec<Option<Entry<V>>>,
    free: Vec<Slot>,
    /// Where [`Self::next_in_turn`] has come to.
    hand: usize,
}

impl<V> Table<V> {
    /// The caller keeps to the capacity.
    pub(super) fn new(capacity: usize) -> Self {
        // Entries land on these pages at random. Written now, they cost no frame a page fault, and
        // the process does not seem to leak while it comes across them.
        let heads = Vec::from_iter((0..capacity.next_power_of_two()).map(|_| black_box(0)));
        Self {
            key: hash::Key::random(),
            heads,
            on_port: vec![0; 1 << u16::BITS],
            entries: Vec::with_capacity(capacity),
            free: Vec::new(),
            hand: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// How many slots have ever been used.
    pub(super) fn extent(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    fn bucket(&self, tuple: &Tuple) -> usize {
        self.key.hash(tuple) as usize & (self.heads.len() - 1)
    }

    /// Where its entry would be, unless there can be none.
    #[inline(always)]
    pub(super) fn likely_bucket(&self, tuple: &Tuple) -> Option<usize> {
        (self.on_port[usize::from(tuple.local_port)] > 0).then(|| self.bucket(tuple))
    }

    /// Whether [`Self::fetch`] is worth its cost.
    pub(super) fn exceeds_cache(&self) -> bool {
        self.len() >= CACHED
    }

    /// Brings the first two entries of each bucket into the cache. The loads of each loop depend on
    /// nothing, so the processor has many under way at once. So many prefetch hints it would drop.
    #[inline]
    pub(super) fn fetch(&self, buckets: impl Iterator<Item = usize>) {
        let mut places = [0; Batch::MAX_FRAMES];
        let count = places
            .iter_mut()
            .zip(buckets)
            .map(|(place, bucket)| *place = bucket)
            .count();
        for place in &mut places[..count] {
            *place = self.heads[*place] as usize;
        }
        for _ in 0..2 {
            for place in &mut places[..count] {
                let entry = self.entries.get(place.wrapping_sub(1));
                let entry = entry.and_then(Option::as_ref);
                let next = entry.and_then(|entry| black_box((entry.next, entry.tuple.protocol)).0);
                *place = next.map_or(0, |next| next.0.get() as usize);
            }
        }
    }

    /// The first entry with this tuple whose value `suits`.
    #[inline(always)]
    pub(super) fn locate(&self, tuple: &Tuple, suits: impl Fn(&V) -> bool) -> Option<(Slot, &V)> {
        let mut slot = Slot(NonZeroU32::new(self.heads[self.likely_bucket(tuple)?])?);
        loop {
            let entry = self.entries[slot.index()].as_ref()?;
            if entry.tuple == *tuple && suits(&entry.value) {
                return Some((slot, &entry.value));
            }
            slot = entry.next?;
        }
    }

    pub(super) fn get(&self, slot: Slot) -> Option<(&Tuple, &V)> {
        let entry = self.entries.get(slot.index())?.as_ref()?;
        Some((&entry.tuple, &entry.value))
    }

    pub(super) fn insert(&mut self, tuple: Tuple, value: V) -> Slot {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            Slot::at(self.entries.len() - 1)
        });
        self.on_port[usize::from(tuple.local_port)] += 1;
        let bucket = self.bucket(&tuple);
        let next = std::mem::replace(&mut self.heads[bucket], slot.0.get());
        let next = NonZeroU32::new(next).map(Slot);
        self.entries[slot.index()] = Some(Entry { tuple, value, next });
        slot
    }

    pub(super) fn remove(&mut self, slot: Slot) -> Option<(Tuple, V)> {
        let Entry { tuple, value, next } = self.entries[slot.index()].take()?;
        let bucket = self.bucket(&tuple);
        if self.heads[bucket] == slot.0.get() {
            self.heads[bucket] = next.map_or(0, |next| next.0.get());
        } else {
            let mut earlier = NonZeroU32::new(self.heads[bucket]).map(Slot);
            while let Some(entry) = earlier.and_then(|it| self.entries[it.index()].as_mut()) {
                earlier = entry.next.filter(|&it| it != slot);
                if earlier.is_none() {
                    entry.next = next;
                }
            }
        }
        self.free.push(slot);
        self.on_port[usize::from(tuple.local_port)] -= 1;
        Some((tuple, value))
    }

    /// The entries in the slots from this index on. `None` stands for a free slot.
    pub(super) fn slots_from(
        &self,
        index: usize,
    ) -> impl Iterator<Item = Option<(Slot, &Tuple, &V)>> {
        (index..self.entries.len()).map(|index| {
            let (tuple, value) = self.get(Slot::at(index))?;
            Some((Slot::at(index), tuple, value))
        })
    }

    /// Goes round all slots, one at each call.
    pub(super) fn next_in_turn(&mut self) -> Slot {
        self.hand = (self.hand + 1) % self.entries.len().max(1);
        Slot::at(self.hand)
    }

    /// The slots in the next part of the table whose entries have expired.
    pub(super) fn sweep(&mut self, has_expired: impl Fn(&V) -> bool) -> Vec<Slot> {
        let count = self.extent().min(SWEEP);
        let next = |_| {
            let slot = self.next_in_turn();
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
        &entry.expect("a slot is used only while it holds").value
    }
}

impl<V> IndexMut<Slot> for Table<V> {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut V {
        let entry = self.entries[slot.index()].as_mut();
        &mut entry.expect("a slot is used only while it holds").value
    }
}
