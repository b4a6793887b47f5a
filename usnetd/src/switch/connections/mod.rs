//! The connection table: the TCP connections and UDP flows of endpoints.
//!
//! It is learned from packets alone, so endpoints send no messages about it and need not be
//! trusted. A TCP connection belongs to the endpoint that has opened or accepted it until it ends,
//! whatever becomes of the claims on its port. A UDP flow lasts only as long as its owner's claim.
//! The table also records what the host's firewall has admitted, and whom to reset when an endpoint
//! dies.

mod connection;
mod conntrack;
mod owners;
mod reconcile;
mod resets;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;

use usnet_packet::Tuple;
use usnet_packet::probe::Kind;

use super::table::{Slot, Table};
use super::topology::Topology;
use super::{
    Admission, Arrival, EndpointId, FirewallEvent, InterfaceId, Link, Seconds, Stack, Translation,
};
pub(crate) use connection::Connection;
use connection::ConntrackState;
use conntrack::Conntrack;
pub(crate) use owners::Owner;
pub use owners::OwnerStore;
use owners::Owners;

/// One user's [short-lived](Connection::is_short_lived) connections get 1/16 of the table.
const SHORT_LIVED_SHARE: usize = 16;
/// How many slots a new connection examines to find one to evict from a full table.
const EVICTION_SAMPLE: usize = 32;
/// A relay announces its connections to a new switch well within this time. The others have lost theirs.
const RELAY_TIMEOUT: Seconds = 20;
/// How long a SYN cookie is valid at most.
const COOKIE_LIFETIME: Seconds = 128;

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
    udp_by_port: BTreeSet<(u16, Slot)>,
    by_user: BTreeMap<u32, Usage>,
    last_ticket: u16,
    /// How many entries are legs of relayed connections.
    relayed: usize,
    /// Until when a peer may return a relay's SYN cookie whose entry a flood has evicted.
    pub(crate) stray_cookies_until: Seconds,
    pub(super) conntrack: Conntrack,
    owners: Owners,
    /// When to reset the peers of dead endpoints, and of handovers that nobody may have taken up.
    resets: BTreeSet<(Seconds, Tuple)>,
    /// Each handover's time in `resets`.
    adoption_deadlines: HashMap<Tuple, Seconds>,
}

impl Connections {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            table: Table::new(capacity),
            capacity,
            udp_by_port: BTreeSet::new(),
            by_user: BTreeMap::new(),
            last_ticket: 0,
            relayed: 0,
            stray_cookies_until: 0,
            conntrack: Conntrack::default(),
            owners: Owners::default(),
            resets: BTreeSet::new(),
            adoption_deadlines: HashMap::new(),
        }
    }

    /// From now on, records the owner of each TCP connection in `store`.
    pub fn record_owners_in(&mut self, store: Box<dyn OwnerStore>) {
        self.owners.store = Some(store);
    }

    /// Adds a TCP connection that the previous switch has recorded. It is kept for `stack`.
    pub fn restore(&mut self, tuple: Tuple, stack: Stack, now: Seconds) {
        let (at, owner) = (
            Arrival::new(InterfaceId(0), Link::Nic, now),
            self.owners.awaiting(stack),
        );
        let mut connection = Connection::new(&tuple, owner, stack.user, at).restored();
        connection.relay = stack.relay;
        if let Some(slot) = self.add(tuple, connection) {
            self.owners.record(slot, Some((&tuple, stack)));
            let is_kernel_leg = connection.is_unclaimed_kernel_leg();
            self.resets
                .extend(is_kernel_leg.then_some((now + RELAY_TIMEOUT, tuple)));
        }
    }

    /// The endpoint on this interface that owns the connection, if that is attached.
    #[inline]
    pub(crate) fn owner(
        &self,
        slot: Slot,
        topology: &Topology,
        on: InterfaceId,
    ) -> Option<EndpointId> {
        self.owners.endpoint(self.table[slot].owner, topology, on)
    }

    /// The number of connections, including expired ones that have not been swept.
    pub fn count(&self) -> usize {
        self.table.len()
    }

    /// Whether any entry is a leg of a relayed connection.
    #[inline(always)]
    pub(crate) fn has_relayed(&self) -> bool {
        self.relayed > 0
    }

    /// Whether the kernel's connection with this tuple ends at a relay.
    pub(crate) fn is_relayed(&self, tuple: &Tuple, now: Seconds) -> bool {
        (self.find(&tuple.reversed(), now)).is_some_and(|slot| self.table[slot].relay.is_some())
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

    /// The link that gets a segment in mid-stream, or a datagram, if no flow has this tuple.
    pub fn receiver(
        &self,
        tuple: &Tuple,
        topology: &Topology,
        on: InterfaceId,
        now: Seconds,
    ) -> Option<Link> {
        let owner = self
            .find(tuple, now)
            .and_then(|slot| self.owner(slot, topology, on));
        owner
            .map(Link::Endpoint)
            .or_else(|| topology.receiver(on, tuple))
    }

    pub(crate) fn is_established(&self, tuple: &Tuple, now: Seconds) -> bool {
        (self.find(tuple, now)).is_some_and(|slot| self.table[slot].is_established())
    }

    /// Whether a live endpoint has an established connection with this tuple.
    pub(crate) fn is_live(&self, tuple: &Tuple, now: Seconds) -> bool {
        (self.find(tuple, now)).is_some_and(|slot| self.table[slot].is_live())
    }

    /// Whether an endpoint has a TCP connection with this tuple, even one that is not yet established.
    pub fn is_in_use(&self, tuple: &Tuple, now: Seconds) -> bool {
        let connection = self.find(tuple, now).map(|slot| &self.table[slot]);
        connection.is_some_and(|it| it.is_tcp && it.is_in_use())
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
        self.udp_by_port
            .extend((!connection.is_tcp).then_some((tuple.local_port, slot)));
        self.by_user.entry(user).or_default().count += 1;
        self.relayed += usize::from(connection.relay.is_some());
        self.enqueue_short_lived(slot);
        Some(slot)
    }

    /// Notes that an earlier daemon admitted a connection, and that conntrack still has it.
    pub(crate) fn inherit(&mut self, tuple: Tuple, wire: Tuple, now: Seconds) {
        let at = Arrival::new(InterfaceId(0), Link::Nic, now);
        let slot = match self.find(&tuple, now) {
            Some(slot) => {
                let Connection { owner, relay, .. } = self.table[slot];
                (matches!(owner, Owner::Awaited(_)) && relay.is_none()).then_some(slot)
            }
            None => self.add(tuple, Connection::new(&tuple, Owner::Unknown, 0, at)),
        };
        if let Some(slot) = slot {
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
            if connection.relay.is_some() && !connection.is_closed() {
                self.stray_cookies_until = self.table[slot].admitted + COOKIE_LIFETIME;
            }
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
    pub(crate) fn assign(&mut self, slot: Slot, owner: EndpointId, topology: &Topology) {
        let (on, rights) = (topology[owner].interface, &topology[owner].rights);
        if let Some((tuple, _)) = self.table.get(slot).filter(|(_, it)| it.is_tcp) {
            self.owners.record(slot, Some(tuple).zip(rights.stack()));
        }
        let (connection, user) = (&mut self.table[slot], rights.user);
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

    /// Makes the host's firewall be asked about each of the connection's packets, until it admits one.
    pub(crate) fn ban(&mut self, tuple: &Tuple, now: Seconds) {
        match self.find(tuple, now) {
            Some(slot) if self.table[slot].is_tcp => {
                self.conntrack.delete_entry(&mut self.table[slot], tuple);
                self.table[slot].conntrack = ConntrackState::Banned;
            }
            slot => slot.into_iter().for_each(|slot| self.remove(slot)),
        }
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        if let Some((tuple, mut connection)) = self.table.remove(slot) {
            self.conntrack.delete_entry(&mut connection, &tuple);
            if connection.is_translated {
                self.conntrack.end_translation(&tuple);
            }
            match connection.is_tcp {
                true => self.owners.record(slot, None),
                false => _ = self.udp_by_port.remove(&(tuple.local_port, slot)),
            }
            self.relayed -= usize::from(connection.relay.is_some());
            self.release_quota(connection.user);
        }
    }

    /// Frees the expired connections in the next part of the table.
    pub(crate) fn sweep(&mut self, now: Seconds) {
        self.conntrack.expire_half_open(&mut self.table, now);
        for slot in self.table.sweep(|connection| connection.expires <= now) {
            self.remove(slot);
        }
    }

    /// Services' open connections in a range of slots. `None` beyond the table's end.
    pub(crate) fn page(&self, slots: Range<usize>, now: Seconds) -> Option<Vec<OpenConnection>> {
        let row = |(_, tuple, open): (Slot, &Tuple, &Connection)| {
            let has_entry = open.owns_conntrack_entry() && !open.is_idle_beyond_conntrack(now);
            (!open.is_finished() && open.relay.is_none()).then(|| OpenConnection {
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
