//! The table of the TCP connections and UDP flows on the ports that endpoints have claimed.
//!
//! It is learned from the packets alone, so it costs a service no message and trusts none. It says
//! which flows the host's firewall has let in, which sharer of a port has a connection, and whom to
//! reset when a service dies. Claims decide who may send and receive; a connection only remembers.

mod connection;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::{Index, IndexMut};

use usnet_packet::Tuple;

use super::firewall::{Admission, FirewallEvent, Translation};
use super::table::{Slot, Table};
use super::{EndpointId, InterfaceId, Seconds};
use connection::Conntrack;
pub(super) use connection::{Connection, Owner};

/// How many of a user's connections can be half open, closed or short-lived, as a part of the table.
const SHORT_LIVED_PART: usize = 16;
/// How many connections that are not established keep their entries in conntrack, and how long.
const MAX_OPENING_IN_CONNTRACK: usize = 1024;
const OPENING_IN_CONNTRACK: Seconds = 2;
/// Of so many connections, the one that was idle longest makes room in a full table.
const EVICTION_SAMPLE: usize = 32;

/// A row of [`Switch::connection_page`](super::Switch::connection_page).
pub struct OpenConnection {
    /// As its service knows it.
    pub tuple: Tuple,
    /// That service's user.
    pub user: u32,
    /// The interface that it last sent on.
    pub interface: InterfaceId,
    /// Its tuple on the wire, if conntrack has it.
    pub in_conntrack: Option<Tuple>,
}

#[derive(Debug, Default)]
struct Usage {
    count: usize,
    /// Connections as they were opened or closed, each with its ticket. At the front, one that has not
    /// become lasting makes room.
    short_lived: VecDeque<(Slot, u16)>,
}

#[derive(Debug)]
pub(super) struct Connections {
    table: Table<Connection>,
    /// A user other than root gets half of it at most.
    capacity: usize,
    by_port: BTreeSet<(u16, Slot)>,
    users: BTreeMap<u32, Usage>,
    last_ticket: u16,
    translations: HashMap<Tuple, Translation>,
    /// The connections that have lately got an entry in conntrack, oldest first.
    opening: VecDeque<(Slot, Seconds)>,
    /// The connections of dead endpoints that are due for a reset at once, and at a later second.
    resets: Vec<Tuple>,
    later_resets: VecDeque<(Tuple, Seconds)>,
    pub(super) notices: Vec<FirewallEvent>,
}

impl Connections {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            table: Table::new(capacity),
            capacity,
            by_port: BTreeSet::new(),
            users: BTreeMap::new(),
            last_ticket: 0,
            translations: HashMap::new(),
            opening: VecDeque::new(),
            resets: Vec::new(),
            later_resets: VecDeque::new(),
            notices: Vec::new(),
        }
    }

    pub(super) fn table(&self) -> &Table<Connection> {
        &self.table
    }

    /// The slot of a connection that has not expired.
    #[inline(always)]
    pub(super) fn find(&self, tuple: &Tuple, now: Seconds) -> Option<Slot> {
        let (slot, connection) = self.table.locate(tuple, |_| true)?;
        (connection.expires > now).then_some(slot)
    }

    pub(super) fn translation(&self, tuple: &Tuple) -> Option<Translation> {
        self.translations.get(tuple).copied()
    }

    /// The tuple that a connection has on the wire.
    pub(super) fn on_wire(&self, tuple: &Tuple) -> Tuple {
        self.translation(tuple).map_or(*tuple, |it| it.wire)
    }

    /// Adds a connection in place of any with that tuple. `None` if there is no room.
    pub(super) fn add(&mut self, tuple: Tuple, connection: Connection) -> Option<Slot> {
        if let Some((slot, _)) = self.table.locate(&tuple, |_| true) {
            // A new probe may just have used that entry.
            self.table[slot].conntrack = Conntrack::None;
            self.remove(slot);
        }
        let user = connection.user;
        let own = self.users.get(&user).map_or(0, |usage| usage.count);
        let is_full = self.table.len() >= self.capacity || (user != 0 && own >= self.capacity / 2);
        if is_full {
            self.evict(user)?;
        }
        let slot = self.table.insert(tuple, connection);
        self.by_port.insert((tuple.local_port, slot));
        self.users.entry(user).or_default().count += 1;
        self.queue(slot);
        Some(slot)
    }

    fn evict(&mut self, user: u32) -> Option<()> {
        let sample = (0..EVICTION_SAMPLE).filter_map(|_| {
            let slot = self.table.next_in_turn();
            let (_, connection) = self.table.get(slot)?;
            (connection.user == user).then_some((connection.expires, slot))
        });
        sample.min().map(|(_, slot)| self.remove(slot))
    }

    /// Puts a connection at the back of its user's short-lived ones.
    fn queue(&mut self, slot: Slot) {
        self.last_ticket = self.last_ticket.wrapping_add(1);
        self.table[slot].ticket = self.last_ticket;
        let user = self.table[slot].user;
        let queue = &mut self.users.entry(user).or_default().short_lived;
        queue.push_back((slot, self.last_ticket));
        let is_full = queue.len() > (self.capacity / SHORT_LIVED_PART).max(1);
        if let Some((oldest, ticket)) = queue.pop_front_if(|_| is_full)
            && let Some((_, connection)) = self.table.get(oldest)
            && (connection.ticket, connection.user) == (ticket, user)
            && !connection.is_lasting()
            && oldest != slot
        {
            self.remove(oldest);
        }
    }

    /// Takes note of what the host's firewall has said about the connection.
    pub(super) fn admit(&mut self, slot: Slot, admission: &Admission, now: Seconds) {
        let tuple = admission.tuple;
        self.table[slot].admitted = now;
        if self.translation(&tuple) != admission.translation {
            self.end_translation(&tuple);
            self.translations
                .extend(admission.translation.map(|it| (tuple, it)));
            let alias = admission
                .translation
                .map(|it| FirewallEvent::AddNatAlias(it.wire, tuple));
            self.notices.extend(alias);
        }
        self.table[slot].is_translated = admission.translation.is_some();
        if self.table[slot].conntrack == Conntrack::Deleted {
            self.table[slot].conntrack = Conntrack::None;
        }
        if admission.in_conntrack {
            self.table[slot].conntrack = Conntrack::Kept;
            if self.table[slot].owner != Owner::Unknown {
                self.opening.push_back((slot, now));
            }
            self.limit_opening(now);
        }
    }

    /// Keeps a flood of SYNs from filling conntrack. The entry of a connection that has opened gets a
    /// longer life, since conntrack takes it for unanswered.
    fn limit_opening(&mut self, now: Seconds) {
        while let Some(&(slot, since)) = self.opening.front()
            && (self.opening.len() > MAX_OPENING_IN_CONNTRACK || since + OPENING_IN_CONNTRACK < now)
        {
            self.opening.pop_front();
            match self.table.get(slot).filter(|it| it.1.holds_conntrack()) {
                Some((&tuple, it)) if it.is_established() => {
                    self.notices
                        .push(FirewallEvent::RefreshConntrack(self.on_wire(&tuple)));
                }
                Some((&tuple, _)) => self.leave_conntrack(slot, &tuple),
                None => {}
            }
        }
    }

    fn leave_conntrack(&mut self, slot: Slot, tuple: &Tuple) {
        if self.table[slot].holds_conntrack() {
            self.table[slot].conntrack = Conntrack::Deleted;
            self.notices
                .push(FirewallEvent::DeleteConntrack(self.on_wire(tuple)));
        }
    }

    fn end_translation(&mut self, tuple: &Tuple) {
        let ended = self.translations.remove(tuple);
        self.notices
            .extend(ended.map(|it| FirewallEvent::RemoveNatAlias(it.wire, *tuple)));
    }

    /// Changes a connection in a way that may close it.
    pub(super) fn update(
        &mut self,
        slot: Slot,
        tuple: &Tuple,
        change: impl FnOnce(&mut Connection),
    ) {
        let was_closed = self.table[slot].is_closed();
        change(&mut self.table[slot]);
        if self.table[slot].is_closed() && !was_closed {
            self.leave_conntrack(slot, tuple);
            self.queue(slot);
        }
    }

    /// Gives a connection to an endpoint.
    pub(super) fn assign(
        &mut self,
        slot: Slot,
        owner: EndpointId,
        user: u32,
        interface: InterfaceId,
    ) {
        let connection = &mut self.table[slot];
        (connection.owner, connection.interface) = (Owner::Endpoint(owner), interface.0 as u8);
        let before = std::mem::replace(&mut connection.user, user);
        if before != user {
            self.users.entry(user).or_default().count += 1;
            self.uncount(before);
        }
    }

    fn uncount(&mut self, user: u32) {
        let usage = self.users.entry(user).or_default();
        usage.count -= 1;
        if usage.count == 0 {
            self.users.remove(&user);
        }
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        let Some((&tuple, &connection)) = self.table.get(slot) else {
            return;
        };
        self.leave_conntrack(slot, &tuple);
        if connection.is_translated {
            self.end_translation(&tuple);
        }
        self.table.remove(slot);
        self.by_port.remove(&(tuple.local_port, slot));
        self.uncount(connection.user);
    }

    /// The connections on a local port, or on all.
    pub(super) fn on_port(&self, port: Option<u16>) -> Vec<(Slot, Tuple)> {
        let [first, last] = port.map_or([0, u16::MAX], |port| [port; 2]);
        let from = self.by_port.range((first, Slot::at(0))..);
        let slots = from.take_while(|(port, _)| *port <= last);
        Vec::from_iter(slots.filter_map(|&(_, slot)| Some((slot, *self.table.get(slot)?.0))))
    }

    /// Has the peers of a dead endpoint reset now, and once more in case that is lost.
    pub(super) fn orphan(&mut self, owner: EndpointId, now: Seconds) {
        let all = self.table.slots_from(0).flatten();
        let owned = all.filter(|(_, _, it)| it.owner == Owner::Endpoint(owner));
        for (slot, tuple) in Vec::from_iter(owned.map(|(slot, &tuple, _)| (slot, tuple))) {
            let connection = &mut self.table[slot];
            if !connection.leaves_peer_waiting() {
                self.remove(slot);
                continue;
            }
            connection.owner = Owner::Dead;
            connection.renew(now);
            self.resets
                .extend((!connection.has_sent_fin()).then_some(tuple));
            self.later_resets.push_back((tuple, now + 1));
            self.leave_conntrack(slot, &tuple);
        }
    }

    /// Leaves an endpoint's connections to whoever sends on them next.
    pub(super) fn disown(&mut self, owner: EndpointId) {
        for (slot, _) in self.on_port(None) {
            if self.table[slot].owner == Owner::Endpoint(owner) {
                self.table[slot].owner = Owner::Unknown;
            }
        }
    }

    #[inline]
    pub(super) fn has_resets_due(&self, now: Seconds) -> bool {
        !self.resets.is_empty() || self.later_resets.front().is_some_and(|it| it.1 <= now)
    }

    /// The next connection whose peer is due for a reset.
    pub(super) fn next_to_reset(&mut self, now: Seconds) -> Option<(Tuple, Connection)> {
        loop {
            let later = || Some(self.later_resets.pop_front_if(|it| it.1 <= now)?.0);
            let tuple = self.resets.pop().or_else(later)?;
            let is_due = |it: &Connection| it.owner == Owner::Dead && it.leaves_peer_waiting();
            if let Some((_, &connection)) = self.table.locate(&tuple, is_due) {
                return Some((tuple, connection));
            }
        }
    }

    /// Frees the expired connections in the next part of the table.
    pub(super) fn sweep(&mut self, now: Seconds) {
        self.limit_opening(now);
        for slot in self.table.sweep(|connection| connection.expires <= now) {
            self.remove(slot);
        }
    }

    /// The open connections in `count` slots from this index on. `None` beyond the table's end.
    pub(super) fn page(
        &self,
        index: usize,
        count: usize,
        now: Seconds,
    ) -> Option<Vec<OpenConnection>> {
        let all = self.table.slots_from(index).take(count).flatten();
        let live = all.filter(|(_, _, it)| !it.is_over());
        let row = |(_, tuple, it): (Slot, &Tuple, &Connection)| OpenConnection {
            tuple: *tuple,
            user: it.user,
            interface: it.interface(),
            in_conntrack: (it.holds_conntrack() && !it.is_stale(now)).then(|| self.on_wire(tuple)),
        };
        (index < self.table.extent()).then(|| live.map(row).collect())
    }
}

impl Index<Slot> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, slot: Slot) -> &Connection {
        &self.table[slot]
    }
}

impl IndexMut<Slot> for Connections {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Connection {
        &mut self.table[slot]
    }
}
