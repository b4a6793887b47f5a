//! The table of flows: what stacks have sent without a claim, so that they get the answers.
//!
//! All interfaces share it, since an answer to the kernel may come by another than the question left by. It is a
//! chained hash table that never grows its buckets, so no frame waits for a rehash.

mod flow;
mod hash;
mod tcp;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hint::black_box;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};
use usnet_devices::control::FlowStatus;
use usnet_devices::packet::Tuple;
use usnet_devices::queue::Batch;

use super::{EndpointId, InterfaceId, Link, Seconds};
pub(super) use flow::Flow;

/// The most flows. Endpoints get half of them at most, and those of one user a quarter.
pub const MAX_FLOWS: usize = 1 << 20;
/// How many entries a new flow looks at for one that makes room.
const EVICTION_TRIES: usize = 4096;
/// How many entries one sweep looks at.
const SWEEP: usize = 1 << 14;
/// How many entries one page of a listing looks at, and how many flows fit in its message.
const PAGE_REACH: usize = 4096;
const PAGE: usize = 256;

/// The kernel's word that it has a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    /// As it is on the wire.
    pub tuple: Tuple,
    /// How long the word holds.
    pub life: Seconds,
}

/// A flow's place in the table, counted from 1. It holds until the table is next changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot(NonZeroU32);

impl Slot {
    fn at(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// So aligned, it never reaches into a third cache line.
#[derive(Debug)]
#[repr(align(32))]
struct Entry {
    tuple: Tuple,
    flow: Flow,
    next: Option<Slot>,
}

#[derive(Debug)]
pub(super) struct Flows {
    key: hash::Key,
    capacity: usize,
    /// The first slot of each chain, or 0.
    heads: Vec<u32>,
    /// How many flows have each local port. That of a service has none, so its frames need no search.
    on_port: Vec<u32>,
    entries: Vec<Option<Entry>>,
    free: Vec<Slot>,
    /// The slots of the latest flows, oldest first, less those that an eviction has passed over.
    ages: VecDeque<Slot>,
    /// Where the last sweep stopped.
    hand: usize,
    /// With the protocol and the local port of each.
    of_endpoints: BTreeSet<(EndpointId, (u8, u16), Slot)>,
    of_users: BTreeMap<u32, usize>,
}

impl Flows {
    pub(super) fn new(capacity: usize) -> Self {
        // Flows land on these pages at random. Written now, they cost no frame a page fault, and
        // the process does not seem to leak while it comes across them.
        let heads = Vec::from_iter((0..capacity.next_power_of_two()).map(|_| black_box(0)));
        Self {
            key: hash::Key::random(),
            capacity,
            heads,
            on_port: vec![0; 1 << u16::BITS],
            entries: Vec::with_capacity(capacity),
            free: Vec::new(),
            ages: VecDeque::with_capacity(capacity),
            hand: 0,
            of_endpoints: BTreeSet::new(),
            of_users: BTreeMap::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    #[inline(always)]
    fn bucket(&self, tuple: &Tuple) -> usize {
        self.key.hash(tuple) as usize & (self.heads.len() - 1)
    }

    /// Where its flow would be, unless there can be none.
    #[inline(always)]
    pub(super) fn likely_bucket(&self, tuple: &Tuple) -> Option<usize> {
        (self.on_port[usize::from(tuple.local_port)] > 0).then(|| self.bucket(tuple))
    }

    /// Brings the first two flows of each bucket into the cache. The loads of each loop depend on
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

    #[inline]
    fn chain(&self, bucket: usize) -> impl Iterator<Item = (Slot, &Entry)> {
        let visit = |slot: Option<Slot>| Some((slot?, self.entries[slot?.index()].as_ref()?));
        let first = NonZeroU32::new(self.heads[bucket]).map(Slot);
        std::iter::successors(visit(first), move |(_, entry)| visit(entry.next))
    }

    #[inline(always)]
    fn locate(&self, tuple: &Tuple, interface: Option<InterfaceId>) -> Option<(Slot, &Entry)> {
        let mut slot = Slot(NonZeroU32::new(self.heads[self.likely_bucket(tuple)?])?);
        loop {
            let entry = self.entries[slot.index()].as_ref()?;
            if entry.tuple == *tuple && entry.flow.counts_on(interface) {
                return Some((slot, entry));
            }
            slot = entry.next?;
        }
    }

    /// The live flow with this tuple: the kernel's, or that of an endpoint on `interface`.
    #[inline(always)]
    pub(super) fn find(
        &mut self,
        tuple: &Tuple,
        interface: impl Into<Option<InterfaceId>>,
        now: Seconds,
    ) -> Option<Slot> {
        let (slot, entry) = self.locate(tuple, interface.into())?;
        if entry.flow.expires > now {
            return Some(slot);
        }
        self.remove(slot);
        None
    }

    /// As [`Self::find`], but it leaves one that has expired where it is.
    pub(super) fn peek(&self, tuple: &Tuple, on: InterfaceId, now: Seconds) -> Option<&Flow> {
        let (_, entry) = self.locate(tuple, Some(on))?;
        (entry.flow.expires > now).then_some(&entry.flow)
    }

    /// The live flows that `viewer` may see in the next part of the table, and where that ends.
    pub(super) fn page(
        &self,
        from: usize,
        viewer: u32,
        now: Seconds,
    ) -> (Vec<FlowStatus>, Option<usize>) {
        let (mut page, mut next) = (Vec::new(), from);
        for entry in self.entries.iter().skip(from).take(PAGE_REACH) {
            if page.len() == PAGE {
                break;
            }
            next += 1;
            let shown = entry
                .iter()
                .filter(|entry| entry.flow.expires > now && entry.flow.is_shown_to(viewer));
            page.extend(shown.map(|entry| entry.flow.status(&entry.tuple, now)));
        }
        (page, (next < self.entries.len()).then_some(next))
    }

    /// Adds a flow for a tuple that [`Self::find`] has not found. `None` if there is no room.
    pub(super) fn add(&mut self, tuple: Tuple, flow: Flow, now: Seconds) -> Option<Slot> {
        let capacity = self.capacity;
        let has_room = match flow.owner {
            Link::Endpoint(_) => {
                let own = self.of_users.get(&flow.user).copied().unwrap_or(0);
                self.len() < capacity
                    && self.of_endpoints.len() < capacity / 2
                    && (own < capacity / 4 || flow.user == 0)
            }
            _ => self.len() < capacity || self.evict(now),
        };
        has_room.then_some(())?;
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            Slot::at(self.entries.len() - 1)
        });
        if let Link::Endpoint(endpoint) = flow.owner {
            self.of_endpoints
                .insert((endpoint, (tuple.protocol, tuple.local_port), slot));
            *self.of_users.entry(flow.user).or_default() += 1;
        }
        if self.ages.len() == capacity {
            self.ages.pop_front();
        }
        self.ages.push_back(slot);
        self.on_port[usize::from(tuple.local_port)] += 1;
        let bucket = self.bucket(&tuple);
        let next = std::mem::replace(&mut self.heads[bucket], slot.0.get());
        let next = NonZeroU32::new(next).map(Slot);
        self.entries[slot.index()] = Some(Entry { tuple, flow, next });
        Some(slot)
    }

    /// Removes the oldest flow that is over, or was never answered. An established one never makes
    /// room, and is not looked at again: once it closes, its timer ends it.
    fn evict(&mut self, now: Seconds) -> bool {
        let is_spare = |flow: &Flow| flow.expires <= now || !flow.is_established();
        (0..self.ages.len().min(EVICTION_TRIES)).any(|_| {
            let oldest = self.ages.pop_front();
            oldest.is_some_and(|slot| self.remove_if(slot, is_spare))
        })
    }

    fn remove_if(&mut self, slot: Slot, condition: impl Fn(&Flow) -> bool) -> bool {
        let entry = self.entries[slot.index()].as_ref();
        let found = entry.is_some_and(|entry| condition(&entry.flow));
        if found {
            self.remove(slot);
        }
        found
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        let Some(Entry { tuple, flow, next }) = &self.entries[slot.index()] else {
            return;
        };
        let port = (tuple.protocol, tuple.local_port);
        let (bucket, flow, next) = (self.bucket(tuple), *flow, *next);
        let before = self
            .chain(bucket)
            .find(|(_, entry)| entry.next == Some(slot))
            .map(|(before, _)| before);
        match before.and_then(|before| self.entries[before.index()].as_mut()) {
            Some(before) => before.next = next,
            None => self.heads[bucket] = next.map_or(0, |next| next.0.get()),
        }
        self.entries[slot.index()] = None;
        self.free.push(slot);
        self.on_port[usize::from(port.1)] -= 1;
        if let Link::Endpoint(endpoint) = flow.owner {
            self.of_endpoints.remove(&(endpoint, port, slot));
            self.of_users.entry(flow.user).and_modify(|own| *own -= 1);
        }
    }

    /// One of an endpoint's flows: on this protocol and local port, or on any.
    pub(super) fn any_of(&self, owner: EndpointId, port: Option<(u8, u16)>) -> Option<Slot> {
        let first = (owner, port.unwrap_or_default(), Slot::at(0));
        let &(next, its_port, slot) = self.of_endpoints.range(first..).next()?;
        (next == owner && port.is_none_or(|port| port == its_port)).then_some(slot)
    }

    pub(super) fn remove_all(&mut self, owner: EndpointId, port: Option<(u8, u16)>) {
        while let Some(slot) = self.any_of(owner, port) {
            self.remove(slot);
        }
    }

    /// Keeps the kernel's flow alive, and with `adopt` makes it if there is none.
    pub(super) fn vouch(&mut self, connection: &Connection, adopt: bool, now: Seconds) {
        let until = now.saturating_add(connection.life);
        match self.find(&connection.tuple, None, now) {
            Some(slot) => {
                self[slot].expires = self[slot].expires.max(until);
            }
            None if adopt => drop(self.add(connection.tuple, Flow::adopted(until), now)),
            _ => {}
        }
    }

    /// Frees the expired flows in the next part of the table.
    pub(super) fn sweep(&mut self, now: Seconds) {
        for _ in 0..self.entries.len().min(SWEEP) {
            self.hand = (self.hand + 1) % self.entries.len();
            self.remove_if(Slot::at(self.hand), |flow| flow.expires <= now);
        }
    }

    pub(super) fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.entries.iter().flatten().map(|entry| &entry.tuple)
    }
}

impl Index<Slot> for Flows {
    type Output = Flow;

    #[inline]
    fn index(&self, slot: Slot) -> &Flow {
        let entry = self.entries[slot.index()].as_ref();
        &entry.expect("a slot is used only while it holds").flow
    }
}

impl IndexMut<Slot> for Flows {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Flow {
        let entry = self.entries[slot.index()].as_mut();
        &mut entry.expect("a slot is used only while it holds").flow
    }
}
