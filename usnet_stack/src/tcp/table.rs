//! Every tuple in use and its timer, and the listeners. No call here walks all connections, but
//! for [`Table::sockets`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;

use smoltcp::time::Instant;
use usnet_packet::Tuple;

use super::connection::TimeWaitRecord;
use super::cookie::Cookies;
use super::handshake::Handshake;
use super::listener::Listener;
use super::socket::Socket;
use super::{Path, wildcard};

/// Room for this many entries is kept when a crowd has gone.
const SMALLEST: usize = 256;

/// What a tuple is used for.
#[derive(Clone)]
pub(super) enum Entry {
    HalfOpen(Box<HalfOpen>),
    Open(Arc<Socket>),
    /// Kept for a while after the end, so that old segments are not taken for a new connection's.
    Ended(TimeWaitRecord),
}

/// A connection that a peer has asked for and not yet confirmed.
#[derive(Clone)]
pub(super) struct HalfOpen {
    pub(super) interface: u32,
    pub(super) handshake: Handshake,
}

/// The kinds of [`Entry`].
#[derive(Clone, Copy)]
pub(super) enum Kind {
    HalfOpen,
    Open,
    Ended,
}

impl Entry {
    fn kind(&self) -> Kind {
        match self {
            Self::HalfOpen(_) => Kind::HalfOpen,
            Self::Open(_) => Kind::Open,
            Self::Ended(_) => Kind::Ended,
        }
    }
}

#[derive(Default)]
pub(super) struct Table {
    /// Hashed by SipHash with a random key, so a peer cannot aim at it.
    entries: HashMap<Tuple, (Entry, Option<Instant>)>,
    timers: BTreeSet<(Instant, Tuple)>,
    counts: [usize; 3],
    /// By port and address, which may be a wildcard.
    pub(super) listeners: BTreeMap<(u16, IpAddr), Vec<Arc<Listener>>>,
    pub(super) cookies: Cookies,
}

impl Table {
    pub(super) fn get(&self, tuple: &Tuple) -> Option<&Entry> {
        self.entries.get(tuple).map(|(entry, _)| entry)
    }

    /// The entry must stay of its kind.
    pub(super) fn get_mut(&mut self, tuple: &Tuple) -> Option<&mut Entry> {
        self.entries.get_mut(tuple).map(|(entry, _)| entry)
    }

    pub(super) fn socket(&self, tuple: &Tuple) -> Option<Arc<Socket>> {
        match self.get(tuple)? {
            Entry::Open(socket) => Some(Arc::clone(socket)),
            _ => None,
        }
    }

    pub(super) fn count(&self, kind: Kind) -> usize {
        self.counts[kind as usize]
    }

    /// Puts `entry` in the place of whatever the tuple had.
    pub(super) fn insert(&mut self, tuple: Tuple, entry: Entry, timer: Option<Instant>) {
        self.counts[entry.kind() as usize] += 1;
        let replaced = self.entries.insert(tuple, (entry, timer));
        self.forget(tuple, replaced);
        self.timers.extend(timer.map(|timer| (timer, tuple)));
    }

    pub(super) fn remove(&mut self, tuple: Tuple) {
        let removed = self.entries.remove(&tuple);
        self.forget(tuple, removed);
        if self.entries.capacity() > 8 * self.entries.len().max(SMALLEST) {
            self.entries.shrink_to(2 * self.entries.len().max(SMALLEST));
        }
    }

    fn forget(&mut self, tuple: Tuple, slot: Option<(Entry, Option<Instant>)>) {
        if let Some((entry, timer)) = slot {
            self.counts[entry.kind() as usize] -= 1;
            if let Some(timer) = timer {
                self.timers.remove(&(timer, tuple));
            }
        }
    }

    /// Moves the tuple's one timer.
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

    /// Clears one timer that has run out, and returns what it was for.
    pub(super) fn pop_due(&mut self, now: Instant) -> Option<(Tuple, Entry)> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        let (_, tuple) = self.timers.pop_first()?;
        let (entry, timer) = self.entries.get_mut(&tuple)?;
        *timer = None;
        Some((tuple, entry.clone()))
    }

    /// Who gets a new connection: of those on its address, or else on the wildcard, one by a hash.
    pub(super) fn listener(&self, Path { interface, tuple }: &Path) -> Option<&Arc<Listener>> {
        [tuple.local, wildcard(tuple.local)]
            .into_iter()
            .find_map(|address| {
                let sharers = self.listeners.get(&(tuple.local_port, address))?;
                let first = match sharers.len() {
                    1 => 0,
                    count => self.entries.hasher().hash_one(tuple) as usize % count,
                };
                let mut in_turn = sharers[first..].iter().chain(&sharers[..first]);
                in_turn.find(|listener| listener.options().marks.allow(*interface))
            })
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = &Arc<Socket>> {
        self.entries.values().filter_map(|(entry, _)| match entry {
            Entry::Open(socket) => Some(socket),
            _ => None,
        })
    }
}
