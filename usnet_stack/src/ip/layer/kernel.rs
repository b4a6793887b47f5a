//! Hands out the questions for the kernel, and takes in its addresses, routes and neighbours.

use std::sync::Arc;

use smoltcp::time::Instant;
use usnet_packet::host::{NeighbourState, NextHop, RouteQuery};

use super::IpLayer;
use crate::ip::interface::IpInterface;
use crate::ip::{HostAddresses, OutgoingSegment, RouteAnswer, TransmitQueue};

impl<Q: TransmitQueue> IpLayer<Q> {
    /// Replaces the copy of the host's addresses.
    pub fn set_host_addresses(&mut self, host: &Arc<HostAddresses>) {
        self.host = Arc::clone(host);
        (self.ifaces.iter_mut()).for_each(|iface| iface.addresses.set_host(host));
    }

    /// Whether there are [routes](crate::ip::RouteCache::take_queries) or
    /// [neighbours](Self::take_neighbour_queries) to ask the kernel for. It says so once, until the
    /// neighbours have been taken.
    #[inline]
    pub fn take_has_new_queries(&mut self) -> bool {
        let has_queries = self.routes.has_queries()
            || (self.ifaces.iter()).any(|it| !it.neighbour_queries.is_empty());
        has_queries && !std::mem::replace(&mut self.has_reported_queries, true)
    }

    /// Stores the kernel's answer to a query in [its cached form](crate::ip::RouteCache::key), and sends the
    /// segments that were waiting for it.
    pub fn set_route(&mut self, now: Instant, query: RouteQuery, answer: RouteAnswer) {
        for (path, header, settings) in self.routes.insert(now, query, answer) {
            self.send_segment(now, &path, &OutgoingSegment::empty(&header, settings));
        }
    }

    /// Unblocks the flows that wait for a route. Call it after a batch of answers.
    pub fn resume_routed_flows(&mut self) {
        self.unblocked.append(&mut self.routes.blocked);
    }

    /// Takes the neighbours to look up in the kernel's table, for [`Self::set_neighbour`].
    pub fn take_neighbour_queries(&mut self) -> Vec<NextHop> {
        self.has_reported_queries = false;
        let take = |iface: &mut IpInterface<Q>| std::mem::take(&mut iface.neighbour_queries);
        self.ifaces.iter_mut().flat_map(take).collect()
    }

    /// Follows an entry of the kernel's neighbour table.
    pub fn set_neighbour(&mut self, now: Instant, hop: NextHop, state: NeighbourState) {
        let was_permanent = match state {
            NeighbourState::Permanent(mac) => self.permanent_neighbours.insert(hop, mac),
            _ => self.permanent_neighbours.remove(&hop),
        };
        if state == NeighbourState::Failed {
            self.routes.forget_gateway(hop.1);
        }
        for iface in &mut self.ifaces {
            was_permanent.inspect(|_| iface.neighbours.forget(hop));
            iface.set_neighbour(now, hop, state, &mut self.pool);
        }
    }

    /// Forgets all that came from the kernel's neighbour table.
    pub fn forget_neighbours(&mut self) {
        self.permanent_neighbours.clear();
        let shared = self.ifaces.iter_mut().filter(|iface| iface.is_shared());
        shared.for_each(|iface| iface.neighbours.forget_all());
    }
}
