//! The flow table: the tuples that stacks have sent on without a claim, so that they get replies.
//!
//! All interfaces share it, because a reply to the kernel may arrive on another interface than the
//! request left by.

mod flow;
mod tcp;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use usnet_control::FlowStatus;
use usnet_packet::{Tuple, protocol};

use super::table::{Slot, Table};
use super::{EndpointId, InterfaceId, Link, Seconds};
pub(crate) use flow::Flow;

/// The default capacity. All endpoints get at most half, and those of one user a quarter.
pub const MAX_FLOWS: usize = 1 << 20;
/// How many old flows a new one examines to find one to evict.
const EVICTION_TRIES: usize = 4096;
/// One page of a listing ends after this many slots, or this many flows, which fill a message.
const PAGE_SLOTS: usize = 4096;
const PAGE_FLOWS: usize = 256;

/// A connection that the kernel has, according to its socket list or conntrack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelConnection {
    /// The tuple on the wire.
    pub tuple: Tuple,
    /// The minimum remaining lifetime of its flow.
    pub timeout: Seconds,
    /// Whether it ends at a socket of the host, and not in a container behind NAT.
    pub has_socket: bool,
    /// Whether it is in TIME-WAIT, so that another stack may be using its tuple by now.
    pub is_time_wait: bool,
}

#[derive(Debug)]
pub struct Flows {
    /// Entries are added and removed only by the methods below, which keep the indices.
    pub(super) table: Table<Flow>,
    capacity: usize,
    /// The slots of the latest flows, oldest first.
    eviction_queue: VecDeque<Slot>,
    /// The endpoints' flows by owner, protocol and local port.
    by_endpoint: BTreeSet<(EndpointId, u8, u16, Slot)>,
    count_by_user: BTreeMap<u32, usize>,
}

impl Flows {
    pub(crate) fn new(capacity: usize) -> Self {
        Self {
            table: Table::new(capacity),
            capacity,
            eviction_queue: VecDeque::with_capacity(capacity),
            by_endpoint: BTreeSet::new(),
            count_by_user: BTreeMap::new(),
        }
    }

    /// The number of flows, including expired ones that have not been swept.
    pub fn count(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.table.iter().map(|(_, tuple, _)| tuple)
    }

    /// The flow with this tuple: the kernel's, or that of an endpoint on `interface`. One that has
    /// expired is removed instead.
    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        tuple: &Tuple,
        interface: Option<InterfaceId>,
        now: Seconds,
    ) -> Option<Slot> {
        let (slot, flow) = self.table.find(tuple, |flow| flow.is_valid_on(interface))?;
        if flow.expires > now {
            return Some(slot);
        }
        self.remove(slot);
        None
    }

    /// As [`Self::find`], without removing anything.
    pub(crate) fn peek(&self, tuple: &Tuple, on: InterfaceId, now: Seconds) -> Option<&Flow> {
        let (_, flow) = self.table.find(tuple, |flow| flow.is_valid_on(Some(on)))?;
        (flow.expires > now).then_some(flow)
    }

    /// Adds a flow for a tuple that [`Self::find`] has not found. `None` if there is no room.
    /// Only the kernel's flows evict others.
    pub(crate) fn add(&mut self, tuple: Tuple, flow: Flow, now: Seconds) -> Option<Slot> {
        let (capacity, is_full) = (self.capacity, self.table.len() >= self.capacity);
        let has_room = match flow.owner {
            Link::Endpoint(_) => {
                let own = self.count_by_user.get(&flow.user).copied().unwrap_or(0);
                let is_within_quota = own < capacity / 4 || flow.user == 0;
                !is_full && self.by_endpoint.len() < capacity / 2 && is_within_quota
            }
            _ => !is_full || self.evict(now),
        };
        let slot = has_room.then(|| self.table.insert(tuple, flow))?;
        if let Link::Endpoint(id) = flow.owner {
            (self.by_endpoint).insert((id, tuple.protocol, tuple.local_port, slot));
            *self.count_by_user.entry(flow.user).or_default() += 1;
        }
        if self.eviction_queue.len() == capacity {
            self.eviction_queue.pop_front();
        }
        self.eviction_queue.push_back(slot);
        Some(slot)
    }

    /// Removes the oldest flow that is expired, closed or unanswered. Older, established flows leave the
    /// eviction queue, and end only by their timeouts.
    fn evict(&mut self, now: Seconds) -> bool {
        let oldest = std::iter::from_fn(|| self.eviction_queue.pop_front());
        let victim = oldest.take(EVICTION_TRIES).find(|&slot| {
            let entry = self.table.get(slot);
            entry.is_some_and(|(_, flow)| flow.expires <= now || !flow.is_established())
        });
        victim.inspect(|&slot| self.remove(slot)).is_some()
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        if let Some((tuple, flow)) = self.table.remove(slot)
            && let Link::Endpoint(id) = flow.owner
        {
            (self.by_endpoint).remove(&(id, tuple.protocol, tuple.local_port, slot));
            (self.count_by_user.entry(flow.user)).and_modify(|count| *count -= 1);
        }
    }

    pub(crate) fn remove_all(&mut self, id: EndpointId) {
        let first = (id, 0, 0, Slot::at(0));
        while let Some(&(owner, .., slot)) = self.by_endpoint.range(first..).next()
            && owner == id
        {
            self.remove(slot);
        }
    }

    /// Whether an endpoint has a flow on this local port.
    pub(crate) fn uses_port(&self, id: EndpointId, protocol: u8, port: u16) -> bool {
        let first = (id, protocol, port, Slot::at(0));
        let next = self.by_endpoint.range(first..).next();
        next.is_some_and(|next| (next.0, next.1, next.2) == (id, protocol, port))
    }

    /// Extends the flow of a kernel connection. With `adopt`, adds it if it is missing.
    pub(crate) fn sync(&mut self, connection: &KernelConnection, adopt: bool, now: Seconds) {
        let (tuple, expires) = (connection.tuple, now.saturating_add(connection.timeout));
        if let Some(slot) = self.find(&tuple, None, now) {
            self.table[slot].expires = self.table[slot].expires.max(expires);
        } else if adopt {
            let is_udp_socket = connection.has_socket && tuple.protocol == protocol::UDP;
            self.add(tuple, Flow::adopted(expires, is_udp_socket), now);
        }
    }

    /// Frees the expired flows in the next part of the table.
    pub(crate) fn sweep(&mut self, now: Seconds) {
        for slot in self.table.sweep(|flow| flow.expires <= now) {
            self.remove(slot);
        }
    }

    /// The live flows that `viewer` may see from slot `start` on, and where the next page starts.
    pub(crate) fn page(
        &self,
        start: usize,
        viewer: u32,
        now: Seconds,
    ) -> (Vec<FlowStatus>, Option<usize>) {
        let (mut page, mut next) = (Vec::new(), start);
        while next < self.table.slot_count() && next - start < PAGE_SLOTS && page.len() < PAGE_FLOWS
        {
            let entry = self.table.get(Slot::at(next));
            let visible =
                entry.filter(|(_, flow)| flow.expires > now && flow.is_visible_to(viewer));
            page.extend(visible.map(|(tuple, flow)| flow.status(tuple, now)));
            next += 1;
        }
        (page, (next < self.table.slot_count()).then_some(next))
    }
}
