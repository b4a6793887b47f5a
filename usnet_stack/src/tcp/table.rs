//! Every tuple in use, and its timer. Only [`Table::connections`] walks all entries.

use std::collections::{BTreeSet, HashMap};

use smoltcp::time::Instant;
use usnet_packet::Tuple;

use super::connection::TimeWaitRecord;
use super::handshake::Handshake;

/// The table does not shrink below room for this many entries.
const MIN_CAPACITY: usize = 256;

#[derive(Clone)]
pub(super) enum Entry<C> {
    /// SYN-RECEIVED.
    HalfOpen(Box<HalfOpen>),
    /// The user's handle to the connection, and the interface that it came from if it was accepted.
    Open(C, Option<u32>),
    /// Kept for a while, so that old segments are not taken for those of a new connection.
    Closed(TimeWaitRecord),
}

#[derive(Clone)]
pub(super) struct HalfOpen {
    pub(super) interface: u32,
    pub(super) handshake: Handshake,
}

/// The number of tuples in each state.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// In SYN-RECEIVED.
    pub half_open: usize,
    /// With a connection.
    pub open: usize,
    /// With a TIME-WAIT record.
    pub closed: usize,
}

impl Counts {
    fn of<C>(&mut self, entry: &Entry<C>) -> &mut usize {
        match entry {
            Entry::HalfOpen(_) => &mut self.half_open,
            Entry::Open(..) => &mut self.open,
            Entry::Closed(_) => &mut self.closed,
        }
    }
}

pub(super) struct Table<C> {
    /// The hash is SipHash with a random key, so a peer cannot force collisions.
    entries: HashMap<Tuple, (Entry<C>, Option<Instant>)>,
    timers: BTreeSet<(Instant, Tuple)>,
    counts: Counts,
}

impl<C: Clone> Table<C> {
    pub(super) fn new() -> Self {
        Self {
            entries: HashMap::new(),
            timers: BTreeSet::new(),
            counts: Counts::default(),
        }
    }

    pub(super) fn get(&self, tuple: &Tuple) -> Option<&Entry<C>> {
        self.entries.get(tuple).map(|(entry, _)| entry)
    }

    /// The caller must not change the entry's variant.
    pub(super) fn get_mut(&mut self, tuple: &Tuple) -> Option<&mut Entry<C>> {
        self.entries.get_mut(tuple).map(|(entry, _)| entry)
    }

    pub(super) fn counts(&self) -> Counts {
        self.counts
    }

    /// Replaces any entry and timer that the tuple had.
    pub(super) fn insert(&mut self, tuple: Tuple, entry: Entry<C>, timer: Option<Instant>) {
        *self.counts.of(&entry) += 1;
        let replaced = self.entries.insert(tuple, (entry, timer));
        self.clean_up(tuple, replaced);
        self.timers.extend(timer.map(|timer| (timer, tuple)));
    }

    pub(super) fn remove(&mut self, tuple: Tuple) {
        let removed = self.entries.remove(&tuple);
        self.clean_up(tuple, removed);
        let needed = self.entries.len().max(MIN_CAPACITY);
        if self.entries.capacity() > 8 * needed {
            self.entries.shrink_to(2 * needed);
        }
    }

    fn clean_up(&mut self, tuple: Tuple, removed: Option<(Entry<C>, Option<Instant>)>) {
        if let Some((entry, timer)) = removed {
            *self.counts.of(&entry) -= 1;
            if let Some(timer) = timer {
                self.timers.remove(&(timer, tuple));
            }
        }
    }

    /// Sets or moves the tuple's one timer.
    pub(super) fn schedule(&mut self, tuple: Tuple, deadline: Instant) {
        if let Some((_, timer)) = self.entries.get_mut(&tuple) {
            if let Some(old) = timer.replace(deadline) {
                self.timers.remove(&(old, tuple));
            }
            self.timers.insert((deadline, tuple));
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    /// Clears one expired timer, and returns a copy of its entry.
    pub(super) fn pop_expired(&mut self, now: Instant) -> Option<(Tuple, Entry<C>)> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        let (_, tuple) = self.timers.pop_first()?;
        let (entry, timer) = self.entries.get_mut(&tuple)?;
        *timer = None;
        Some((tuple, entry.clone()))
    }

    /// The fields of each [`Entry::Open`], with its tuple.
    pub(super) fn connections(&self) -> impl Iterator<Item = (Tuple, &C, Option<u32>)> {
        (self.entries.iter()).filter_map(|(&tuple, (entry, _))| match entry {
            Entry::Open(connection, accepted_on) => Some((tuple, connection, *accepted_on)),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_wait_is_three_words_beside_its_tuple() {
        assert!(size_of::<Entry<std::sync::Arc<()>>>() <= 24);
    }
}
