//! Every tuple in use, and its timer. No call for a segment or a timer walks all entries.

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::TcpControl;
use usnet_packet::Tuple;

use super::connection::{TableEvent, TimeWaitRecord};
use super::handshake::Handshake;
use crate::path::Path;
use crate::segment::{Header, Segment};

/// The table does not shrink below room for this many entries.
const MIN_CAPACITY: usize = 256;
/// Linux's `TCP_TIMEWAIT_LEN`.
const TIME_WAIT: Duration = Duration::from_secs(60);
/// Beyond this many TIME-WAIT records, a closed connection is forgotten at once, as in Linux.
const MAX_TIME_WAIT: usize = 65_536;

#[derive(Clone)]
pub(super) enum TupleEntry<C> {
    /// SYN-RECEIVED, with the interface that the SYN came from.
    HalfOpen(Box<Handshake>, u32),
    /// The user's handle to the connection.
    Open(C),
    /// Kept for a while, so that old segments are not taken for those of a new connection.
    Closed(TimeWaitRecord),
}

impl<C> TupleEntry<C> {
    fn connection(&self) -> Option<&C> {
        match self {
            Self::Open(connection) => Some(connection),
            _ => None,
        }
    }
}

/// What a tuple is in use for, as [`Table::page`] reports it.
pub enum TupleUse<C> {
    /// A handshake in SYN-RECEIVED.
    HalfOpen,
    /// The user's handle to a connection.
    Connection(C),
    /// A connection in TIME-WAIT.
    TimeWait,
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
    fn of<C>(&mut self, entry: &TupleEntry<C>) -> &mut usize {
        match entry {
            TupleEntry::HalfOpen(..) => &mut self.half_open,
            TupleEntry::Open(..) => &mut self.open,
            TupleEntry::Closed(_) => &mut self.closed,
        }
    }
}

/// The tuples in use. `C` is the user's handle to a connection.
pub struct Table<C> {
    /// The hash is SipHash with a random key, so a peer cannot force collisions. The entries have
    /// positions, so that a listing can go on where it stopped.
    entries: IndexMap<Tuple, (TupleEntry<C>, Option<Instant>)>,
    timers: BTreeSet<(Instant, Tuple)>,
    /// The tuples in SYN-RECEIVED, so that a closing listener need not search all entries for them.
    half_open: HashSet<Tuple>,
    /// The number of tuples in each state. Only the table may change it.
    pub counts: Counts,
}

impl<C: Clone> Table<C> {
    pub(super) fn new() -> Self {
        Self {
            entries: IndexMap::new(),
            timers: BTreeSet::new(),
            half_open: HashSet::new(),
            counts: Counts::default(),
        }
    }

    pub(super) fn get(&self, tuple: &Tuple) -> Option<&TupleEntry<C>> {
        self.entries.get(tuple).map(|(entry, _)| entry)
    }

    /// The caller must not change the entry's variant.
    pub(super) fn get_mut(&mut self, tuple: &Tuple) -> Option<&mut TupleEntry<C>> {
        self.entries.get_mut(tuple).map(|(entry, _)| entry)
    }

    /// Replaces any entry and timer that the tuple had.
    pub(super) fn insert(&mut self, tuple: Tuple, entry: TupleEntry<C>, timer: Option<Instant>) {
        *self.counts.of(&entry) += 1;
        let is_half_open = matches!(entry, TupleEntry::HalfOpen(..));
        let replaced = self.entries.insert(tuple, (entry, timer));
        self.clean_up(tuple, replaced);
        self.half_open.extend(is_half_open.then_some(tuple));
        self.timers.extend(timer.map(|timer| (timer, tuple)));
    }

    pub(super) fn remove(&mut self, tuple: Tuple) {
        let removed = self.entries.swap_remove(&tuple);
        self.clean_up(tuple, removed);
        let needed = self.entries.len().max(MIN_CAPACITY);
        if self.entries.capacity() > 8 * needed {
            self.entries.shrink_to(2 * needed);
        }
    }

    fn clean_up(&mut self, tuple: Tuple, removed: Option<(TupleEntry<C>, Option<Instant>)>) {
        if let Some((entry, timer)) = removed {
            *self.counts.of(&entry) -= 1;
            if let TupleEntry::HalfOpen(..) = entry {
                self.half_open.remove(&tuple);
            }
            if let Some(timer) = timer {
                self.timers.remove(&(timer, tuple));
            }
        }
    }

    /// When the next timer expires.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    /// Clears one expired timer, and returns a copy of its entry.
    pub(super) fn pop_expired(&mut self, now: Instant) -> Option<(Tuple, TupleEntry<C>)> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        let (_, tuple) = self.timers.pop_first()?;
        let (entry, timer) = self.entries.get_mut(&tuple)?;
        *timer = None;
        Some((tuple, entry.clone()))
    }

    /// Applies an event from the connection with this tuple. Returns the timer that it sets.
    pub fn handle_event(
        &mut self,
        now: Instant,
        tuple: &Tuple,
        event: TableEvent,
    ) -> Option<Instant> {
        match event {
            TableEvent::Schedule(deadline) => {
                let (_, timer) = self.entries.get_mut(tuple)?;
                if let Some(old) = timer.replace(deadline) {
                    self.timers.remove(&(old, *tuple));
                }
                self.timers.insert((deadline, *tuple));
                Some(deadline)
            }
            TableEvent::Close(Some(record)) if self.counts.closed < MAX_TIME_WAIT => {
                // Round up to a whole second, so that one wake-up expires many records.
                let expiry = Instant::from_secs((now + TIME_WAIT).secs() + 1);
                self.insert(*tuple, TupleEntry::Closed(record), Some(expiry));
                Some(expiry)
            }
            TableEvent::Close(_) => {
                self.remove(*tuple);
                None
            }
        }
    }

    /// Whether a new connection may take the tuple. With `may_reuse`, one in TIME-WAIT counts as free.
    pub fn is_free(&self, tuple: &Tuple, may_reuse: bool) -> bool {
        (self.get(tuple)).is_none_or(|entry| may_reuse && matches!(entry, TupleEntry::Closed(_)))
    }

    /// What is kept of the tuple's last connection.
    pub(super) fn record(&self, tuple: &Tuple) -> Option<TimeWaitRecord> {
        match self.get(tuple)? {
            &TupleEntry::Closed(record) => Some(record),
            _ => None,
        }
    }

    /// Handles a segment for a tuple in TIME-WAIT, and returns the ACK for it, if it gets one.
    pub(super) fn answer_in_time_wait(
        &mut self,
        tuple: Tuple,
        record: TimeWaitRecord,
        segment: &Segment<'_>,
    ) -> Option<Header> {
        let header = &segment.header;
        let is_reset = header.control == TcpControl::Rst;
        if is_reset && header.seq_number == record.rcv_nxt && !record.is_old(header) {
            self.remove(tuple);
        }
        // If a pure ACK were answered, two ends in TIME-WAIT would answer each other for ever.
        (!is_reset && segment.sequence_len() > 0)
            .then(|| record.header(TcpControl::None, record.snd_nxt))
    }

    /// The connection that has this tuple.
    pub fn connection(&self, tuple: &Tuple) -> Option<C> {
        self.get(tuple)?.connection().cloned()
    }

    /// All connections that have not closed.
    pub fn connections(&self) -> impl Iterator<Item = &C> {
        self.entries.values().filter_map(|(it, _)| it.connection())
    }

    /// Up to `count` entries before `cursor`, which starts as `usize::MAX` and is 0 after the last page.
    ///
    /// The table may change between pages. A removal only moves the last entry to a lower position, so
    /// an entry that stays is never missed, but it may come twice.
    pub fn page(&self, cursor: &mut usize, count: usize) -> Vec<(Tuple, TupleUse<C>)> {
        let end = self.entries.len().min(*cursor);
        *cursor = end.saturating_sub(count);
        let page =
            self.entries[*cursor..end]
                .iter()
                .filter_map(|(&tuple, (entry, _))| match entry {
                    TupleEntry::HalfOpen(..) => Some((tuple, TupleUse::HalfOpen)),
                    TupleEntry::Open(it) => Some((tuple, TupleUse::Connection(it.clone()))),
                    TupleEntry::Closed(record) => {
                        record.time_wait.then_some((tuple, TupleUse::TimeWait))
                    }
                });
        page.collect()
    }

    /// The handshakes in SYN-RECEIVED.
    pub(super) fn half_open(&self) -> impl Iterator<Item = (Path, &Handshake)> {
        (self.half_open.iter()).filter_map(|&tuple| match self.get(&tuple)? {
            &TupleEntry::HalfOpen(ref it, interface) => Some((Path { interface, tuple }, &**it)),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_miss_no_entry_that_stays_while_others_come_and_go() {
        let address = std::net::IpAddr::from([198, 51, 100, 1]);
        let tuple = |port| Tuple::new(6, (address, 80), (address, port));
        let (mut table, mut random) = (Table::new(), fastrand::Rng::with_seed(1));
        (0..5000).for_each(|port| table.insert(tuple(port), TupleEntry::Open(()), None));
        let (mut cursor, mut seen) = (usize::MAX, HashSet::new());
        while cursor > 0 {
            seen.extend(
                table
                    .page(&mut cursor, 10)
                    .iter()
                    .map(|it| it.0.remote_port),
            );
            (0..30).for_each(|_| table.remove(tuple(random.u16(..4000) * 2 + 1)));
            table.insert(tuple(random.u16(5000..8000)), TupleEntry::Open(()), None);
        }
        assert!((0..5000).step_by(2).all(|port| seen.contains(&port)));
    }

    #[test]
    fn time_wait_is_three_words_beside_its_tuple() {
        assert!(size_of::<TupleEntry<std::sync::Arc<()>>>() <= 24);
    }
}
