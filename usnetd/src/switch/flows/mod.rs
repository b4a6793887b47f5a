//! The table of flows: what stacks have sent without a claim, so that they get the answers.
//!
//! All interfaces share it, since an answer to the kernel may come by another than the question left by.

mod flow;
mod tcp;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};
use usnet_control::FlowStatus;
use usnet_packet::{Tuple, protocol};

use super::table::{Slot, Table};
use super::{EndpointId, InterfaceId, Link, Seconds};
pub(super) use flow::Flow;
pub(super) use tcp::{later, within};

/// The most flows. Endpoints get half of them at most, and those of one user a quarter.
pub const MAX_FLOWS: usize = 1 << 20;
/// How many entries a new flow looks at for one that makes room.
const EVICTION_TRIES: usize = 4096;
/// How many entries one page of a listing looks at, and how many flows fit in its message.
const PAGE_REACH: usize = 4096;
const PAGE: usize = 256;

/// The kernel's word that it has a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelConnection {
    /// As it is on the wire.
    pub tuple: Tuple,
    /// How long the word holds.
    pub timeout: Seconds,
    /// Whether it ends on this host, and is not a container's behind NAT.
    pub has_socket: bool,
}

#[derive(Debug)]
pub(super) struct Flows {
    table: Table<Flow>,
    capacity: usize,
    /// The slots of the latest flows, oldest first, less those that an eviction has passed over.
    ages: VecDeque<Slot>,
    /// With the protocol and the local port of each.
    of_endpoints: BTreeSet<(EndpointId, (u8, u16), Slot)>,
    of_users: BTreeMap<u32, usize>,
}

impl Flows {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            table: Table::new(capacity),
            capacity,
            ages: VecDeque::with_capacity(capacity),
            of_endpoints: BTreeSet::new(),
            of_users: BTreeMap::new(),
        }
    }

    pub(super) fn table(&self) -> &Table<Flow> {
        &self.table
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    /// The live flow with this tuple: the kernel's, or that of an endpoint on `interface`.
    #[inline(always)]
    pub(super) fn find(
        &mut self,
        tuple: &Tuple,
        interface: impl Into<Option<InterfaceId>>,
        now: Seconds,
    ) -> Option<Slot> {
        let interface = interface.into();
        let (slot, flow) = self.table.locate(tuple, |it| it.counts_on(interface))?;
        if flow.expires > now {
            return Some(slot);
        }
        self.remove(slot);
        None
    }

    /// As [`Self::find`], but it leaves one that has expired where it is.
    pub(super) fn peek(&self, tuple: &Tuple, on: InterfaceId, now: Seconds) -> Option<&Flow> {
        let (_, flow) = self.table.locate(tuple, |it| it.counts_on(Some(on)))?;
        (flow.expires > now).then_some(flow)
    }

    /// The live flows that `viewer` may see in the next part of the table, and where that ends.
    pub(super) fn page(
        &self,
        from: usize,
        viewer: u32,
        now: Seconds,
    ) -> (Vec<FlowStatus>, Option<usize>) {
        let (mut page, mut next) = (Vec::new(), from);
        for entry in self.table.slots_from(from).take(PAGE_REACH) {
            if page.len() == PAGE {
                break;
            }
            next += 1;
            let shown = entry.filter(|(_, _, flow)| flow.expires > now && flow.is_shown_to(viewer));
            page.extend(shown.map(|(_, tuple, flow)| flow.status(tuple, now)));
        }
        (page, (next < self.table.extent()).then_some(next))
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
        let slot = self.table.insert(tuple, flow);
        if let Link::Endpoint(endpoint) = flow.owner {
            self.of_endpoints
                .insert((endpoint, (tuple.protocol, tuple.local_port), slot));
            *self.of_users.entry(flow.user).or_default() += 1;
        }
        if self.ages.len() == capacity {
            self.ages.pop_front();
        }
        self.ages.push_back(slot);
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
        let found = self
            .table
            .get(slot)
            .is_some_and(|(_, flow)| condition(flow));
        if found {
            self.remove(slot);
        }
        found
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        let Some((tuple, flow)) = self.table.remove(slot) else {
            return;
        };
        let port = (tuple.protocol, tuple.local_port);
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
    pub(super) fn vouch(&mut self, connection: &KernelConnection, adopt: bool, now: Seconds) {
        let until = now.saturating_add(connection.timeout);
        match self.find(&connection.tuple, None, now) {
            Some(slot) => {
                self[slot].expires = self[slot].expires.max(until);
            }
            None if adopt => {
                let mut flow = Flow::adopted(until);
                flow.is_sockets =
                    connection.has_socket && connection.tuple.protocol == protocol::UDP;
                self.add(connection.tuple, flow, now);
            }
            _ => {}
        }
    }

    /// Frees the expired flows in the next part of the table.
    pub(super) fn sweep(&mut self, now: Seconds) {
        for slot in self.table.sweep(|flow| flow.expires <= now) {
            self.remove(slot);
        }
    }

    pub(super) fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.table.slots_from(0).flatten().map(|entry| entry.1)
    }
}

impl Index<Slot> for Flows {
    type Output = Flow;

    #[inline]
    fn index(&self, slot: Slot) -> &Flow {
        &self.table[slot]
    }
}

impl IndexMut<Slot> for Flows {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Flow {
        &mut self.table[slot]
    }
}
