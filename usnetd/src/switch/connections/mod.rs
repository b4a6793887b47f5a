//! The connection table: the TCP connections and UDP flows on endpoints' claimed ports.
//!
//! It is learned from packets alone, so endpoints send no messages about it and need not be
//! trusted. It records which flows the host's firewall has admitted, which sharer of a port has
//! each, and whom to reset when an endpoint dies. Only claims decide who may send and receive.

mod connection;
mod conntrack;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use usnet_control::Claim;
use usnet_packet::probe::Kind;
use usnet_packet::{Tuple, protocol};

use super::table::{Slot, Table};
use super::topology::Topology;
use super::{
    Admission, Arrival, EndpointId, FirewallEvent, InterfaceId, Link, Seconds, Translation,
};
use connection::ConntrackState;
pub(crate) use connection::{Connection, Owner};
use conntrack::Conntrack;

/// One user's [short-lived](Connection::is_short_lived) connections get 1/16 of the table.
const SHORT_LIVED_SHARE: usize = 16;
/// How many slots a new connection examines to find one to evict from a full table.
const EVICTION_SAMPLE: usize = 32;

/// A row of a listing of the connection table.
pub struct OpenConnection {
    /// The tuple as the endpoint sees it.
    pub tuple: Tuple,
    /// The endpoint's uid.
    pub user: u32,
    /// The endpoint's interface.
    pub interface: InterfaceId,
    /// The tuple on the wire, if the connection has a conntrack entry to refresh.
    pub in_conntrack: Option<Tuple>,
}

#[derive(Debug, Default)]
struct Usage {
    count: usize,
    /// A connection is queued, with its `ticket`, when it is created and when it closes. On overflow the
    /// oldest is removed if it is still short-lived, so a flood evicts no established connection.
    short_lived: VecDeque<(Slot, u16)>,
}

#[derive(Debug)]
pub struct Connections {
    /// Entries are added and removed only by the methods below, which keep the indices.
    pub(super) table: Table<Connection>,
    /// A user other than root gets at most half of the capacity.
    capacity: usize,
    by_port: BTreeSet<(u16, Slot)>,
    by_user: BTreeMap<u32, Usage>,
    last_ticket: u16,
    pub(super) conntrack: Conntrack,
    /// The connections of dead endpoints that are due for a RST now.
    resets: Vec<Tuple>,
    /// Those that are due for one later, each with its time.
    delayed_resets: VecDeque<(Tuple, Seconds)>,
}

impl Connections {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            table: Table::new(capacity),
            capacity,
            by_port: BTreeSet::new(),
            by_user: BTreeMap::new(),
            last_ticket: 0,
            conntrack: Conntrack::default(),
            resets: Vec::new(),
            delayed_resets: VecDeque::new(),
        }
    }

    /// The number of connections, including expired ones that have not been swept.
    pub fn count(&self) -> usize {
        self.table.len()
    }

    /// Applies an event that is addressed to this worker.
    pub fn handle_firewall_event(&mut self, event: FirewallEvent) {
        self.conntrack.handle(event);
    }

    /// Ends the last admission, and deletes its probe's conntrack entry if no connection took that.
    #[inline]
    pub fn end_admission(&mut self) {
        self.conntrack.end_admission();
    }

    /// The events that the data plane has yet to deliver, oldest first.
    pub fn firewall_events(&self) -> &VecDeque<FirewallEvent> {
        &self.conntrack.events
    }

    #[inline]
    pub fn next_firewall_event(&mut self) -> Option<FirewallEvent> {
        self.conntrack.events.pop_front()
    }

    /// The connection with this tuple, unless it has expired.
    #[inline(always)]
    pub(crate) fn find(&self, tuple: &Tuple, now: Seconds) -> Option<Slot> {
        let (slot, connection) = self.table.find(tuple, |_| true)?;
        (connection.expires > now).then_some(slot)
    }

    pub(crate) fn is_established(&self, tuple: &Tuple, now: Seconds) -> bool {
        (self.find(tuple, now)).is_some_and(|slot| self.table[slot].is_established())
    }

    /// Whether a live endpoint has an established connection with this tuple.
    pub fn is_live(&self, tuple: &Tuple, now: Seconds) -> bool {
        (self.find(tuple, now)).is_some_and(|slot| self.table[slot].is_live())
    }

    /// Adds a connection, in place of any with that tuple. `None` if there is no room.
    pub(crate) fn add(&mut self, tuple: Tuple, connection: Connection) -> Option<Slot> {
        if let Some((slot, _)) = self.table.find(&tuple, |_| true) {
            // Leave the conntrack entry: the new connection's probe may just have reused it.
            self.table[slot].conntrack = ConntrackState::None;
            self.remove(slot);
        }
        let user = connection.user;
        let own = self.by_user.get(&user).map_or(0, |usage| usage.count);
        if self.table.len() >= self.capacity || (user != 0 && own >= self.capacity / 2) {
            self.evict(user)?;
        }
        let slot = self.table.insert(tuple, connection);
        self.by_port.insert((tuple.local_port, slot));
        self.by_user.entry(user).or_default().count += 1;
        self.enqueue_short_lived(slot);
        Some(slot)
    }

    /// Adds a connection that an earlier daemon admitted, and that conntrack still has.
    pub(crate) fn inherit(&mut self, tuple: Tuple, wire: Tuple, now: Seconds) {
        let at = Arrival::new(InterfaceId(0), Link::Nic, now);
        if self.find(&tuple, now).is_none()
            && let Some(slot) = self.add(tuple, Connection::new(&tuple, Owner::Unknown, 0, at))
        {
            let next_hop = None;
            let admission = Admission {
                tuple,
                kind: Kind::Syn,
                translation: (wire != tuple).then_some(Translation { wire, next_hop }),
                in_conntrack: true,
            };
            self.conntrack.admit(&mut self.table, slot, &admission, now);
        }
    }

    /// Samples some slots, and removes the connection of `user` among them that would expire first.
    fn evict(&mut self, user: u32) -> Option<()> {
        let sample = (0..EVICTION_SAMPLE).filter_map(|_| {
            let slot = self.table.advance_cursor();
            let (_, connection) = self.table.get(slot)?;
            (connection.user == user).then_some((connection.expires, slot))
        });
        sample.min().map(|(_, slot)| self.remove(slot))
    }

    fn enqueue_short_lived(&mut self, slot: Slot) {
        self.last_ticket = self.last_ticket.wrapping_add(1);
        self.table[slot].ticket = self.last_ticket;
        let user = self.table[slot].user;
        let queue = &mut self.by_user.entry(user).or_default().short_lived;
        queue.push_back((slot, self.last_ticket));
        let is_full = queue.len() > (self.capacity / SHORT_LIVED_SHARE).max(1);
        if let Some((oldest, ticket)) = queue.pop_front_if(|_| is_full)
            && let Some((_, connection)) = self.table.get(oldest)
            && (connection.ticket, connection.user) == (ticket, user)
            && connection.is_short_lived()
            && oldest != slot
        {
            self.remove(oldest);
        }
    }

    /// Gives the connection the firewall's current admission, if that is for its tuple.
    pub(crate) fn apply_admission(&mut self, slot: Slot, tuple: &Tuple, now: Seconds) {
        if let Some(admission) = self.conntrack.use_admission(tuple) {
            self.conntrack.admit(&mut self.table, slot, &admission, now);
        }
    }

    /// Applies a change that may close the connection.
    pub(crate) fn update(&mut self, slot: Slot, tuple: &Tuple, edit: impl FnOnce(&mut Connection)) {
        let connection = &mut self.table[slot];
        let was_closed = connection.is_closed();
        edit(connection);
        if connection.is_closed() && !was_closed {
            self.conntrack.delete_entry(connection, tuple);
            self.enqueue_short_lived(slot);
        }
    }

    /// Gives a connection to an endpoint, and moves it to the quota of that endpoint's user.
    pub(crate) fn assign(&mut self, slot: Slot, owner: EndpointId, user: u32, on: InterfaceId) {
        let connection = &mut self.table[slot];
        (connection.owner, connection.interface) = (Owner::Endpoint(owner), on.0 as u8);
        let previous = std::mem::replace(&mut connection.user, user);
        if previous != user {
            self.by_user.entry(user).or_default().count += 1;
            self.release_quota(previous);
        }
    }

    fn release_quota(&mut self, user: u32) {
        let usage = self.by_user.entry(user).or_default();
        usage.count -= 1;
        if usage.count == 0 {
            self.by_user.remove(&user);
        }
    }

    /// Removes a connection, so that the host's firewall is asked about its next packet.
    pub(crate) fn forget(&mut self, tuple: &Tuple, now: Seconds) {
        self.find(tuple, now).inspect(|&slot| self.remove(slot));
    }

    fn remove(&mut self, slot: Slot) {
        if let Some((tuple, mut connection)) = self.table.remove(slot) {
            self.conntrack.delete_entry(&mut connection, &tuple);
            if connection.is_translated {
                self.conntrack.end_translation(&tuple);
            }
            self.by_port.remove(&(tuple.local_port, slot));
            self.release_quota(connection.user);
        }
    }

    /// Removes the connections whose owner has lost the port, and spreads UDP flows over the port's
    /// current sharers. `claim` is the claim that has changed, or `None` if the grants have.
    pub(crate) fn reconcile(
        &mut self,
        topology: &Topology,
        on: InterfaceId,
        claim: Option<&Claim>,
    ) {
        for (slot, tuple) in self.candidates(claim) {
            let connection = &self.table[slot];
            let Owner::Endpoint(owner) = connection.owner else {
                continue;
            };
            // An endpoint with its own MAC address needs no claims.
            let has_own_mac = topology[on].endpoint_with_mac(connection.macs[0]).is_some();
            if connection.interface() != on || has_own_mac {
                continue;
            }
            let held = topology.claim_for(on, &tuple);
            match held.filter(|held| held.held_by(Link::Endpoint(owner)).is_some()) {
                None => self.remove(slot),
                Some(held) if tuple.protocol == protocol::UDP => {
                    let holder = held.pick(&tuple);
                    if let Link::Endpoint(id) = holder.link {
                        self.assign(slot, id, holder.user, on);
                    }
                }
                Some(_) => {}
            }
        }
    }

    /// A superset of the connections that `claim` covers. Without a claim, all connections.
    fn candidates(&self, claim: Option<&Claim>) -> Vec<(Slot, Tuple)> {
        if let Some(tuple) = claim.and_then(single_tuple) {
            return Vec::from_iter(self.find(&tuple, 0).map(|slot| (slot, tuple)));
        }
        let port = claim.and_then(|claim| claim.port);
        let from_port = self.by_port.range((port.unwrap_or(0), Slot::at(0))..);
        let slots = from_port.take_while(|(local, _)| port.is_none_or(|port| port == *local));
        Vec::from_iter(slots.filter_map(|&(_, slot)| Some((slot, *self.table.get(slot)?.0))))
    }

    fn owned_by(&self, id: EndpointId) -> Vec<(Slot, Tuple)> {
        let all = self.table.iter();
        let owned = all.filter(|(_, _, connection)| connection.owner == Owner::Endpoint(id));
        owned.map(|(slot, &tuple, _)| (slot, tuple)).collect()
    }

    /// Leaves an endpoint's connections to whoever sends on them next.
    pub(crate) fn disown(&mut self, id: EndpointId) {
        for (slot, _) in self.owned_by(id) {
            self.table[slot].owner = Owner::Unknown;
        }
    }

    /// Schedules RSTs for the peers of a dead endpoint: one now, and another 1 s later in case the first
    /// is lost. After a FIN only the later RST is sent, since the ACK for the FIN may be on its way.
    pub(crate) fn orphan(&mut self, id: EndpointId, now: Seconds) {
        for (slot, tuple) in self.owned_by(id) {
            let connection = &mut self.table[slot];
            if !connection.leaves_peer_waiting() {
                self.remove(slot);
                continue;
            }
            connection.owner = Owner::Dead;
            connection.restart_timeout(now);
            if !connection.has_sent_fin() {
                self.resets.push(tuple);
            }
            self.delayed_resets.push_back((tuple, now + 1));
            self.conntrack.delete_entry(connection, &tuple);
        }
    }

    #[inline]
    pub(crate) fn has_resets_due(&self, now: Seconds) -> bool {
        let next = self.delayed_resets.front();
        !self.resets.is_empty() || next.is_some_and(|&(_, due)| due <= now)
    }

    pub(crate) fn next_to_reset(&mut self, now: Seconds) -> Option<(Tuple, Connection)> {
        loop {
            let delayed = || Some(self.delayed_resets.pop_front_if(|next| next.1 <= now)?.0);
            let tuple = self.resets.pop().or_else(delayed)?;
            if let Some((_, &connection)) = self.table.find(&tuple, Connection::leaves_peer_waiting)
                && connection.owner == Owner::Dead
            {
                return Some((tuple, connection));
            }
        }
    }

    /// Frees the expired connections in the next part of the table.
    pub(crate) fn sweep(&mut self, now: Seconds) {
        self.conntrack.expire_half_open(&mut self.table, now);
        for slot in self.table.sweep(|connection| connection.expires <= now) {
            self.remove(slot);
        }
    }

    /// The open connections in a range of slots. `None` beyond the table's end.
    pub(crate) fn page(&self, slots: Range<usize>, now: Seconds) -> Option<Vec<OpenConnection>> {
        let row = |(_, tuple, open): (Slot, &Tuple, &Connection)| {
            let has_entry = open.owns_conntrack_entry() && !open.is_idle_beyond_conntrack(now);
            (!open.is_finished()).then(|| OpenConnection {
                tuple: *tuple,
                user: open.user,
                interface: open.interface(),
                in_conntrack: has_entry.then(|| self.conntrack.wire_tuple(tuple)),
            })
        };
        let is_in_table = slots.start < self.table.slot_count();
        is_in_table.then(|| self.table.range(slots).filter_map(row).collect())
    }
}

/// The tuple of a claim that covers exactly one.
fn single_tuple(claim: &Claim) -> Option<Tuple> {
    let remote = claim.remote.filter(|_| !claim.address.is_unspecified())?;
    Some(Tuple {
        protocol: claim.protocol.0,
        local: claim.address,
        local_port: claim.port?,
        remote: remote.address.network(),
        remote_port: remote.port?,
    })
}
