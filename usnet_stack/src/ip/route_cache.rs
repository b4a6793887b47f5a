//! The kernel's answers to route lookups, and the lookups that are still to be made.
//!
//! The stack never waits for an answer. A flow without one is blocked, and its segments without
//! payload are kept. The user takes the queries, asks the kernel on another thread, and returns the
//! answers.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;

use nix::errno::Errno;
use smoltcp::time::{Duration, Instant};
use usnet_packet::host::{Route, RouteQuery};
use usnet_packet::{Cidr, Tuple};

use crate::options::IpSettings;
use crate::path::Path;
use crate::segment::Header;

/// With more entries than this, each new one replaces another.
const MAX_ENTRIES: usize = 65_536;
/// The most queries that wait for their answers.
const MAX_PENDING: usize = 4096;
/// With this many segments waiting, a SYN flood is assumed. See [`RouteCache::route_under_flood`].
const FLOOD_THRESHOLD: usize = 256;
/// The most segments that wait for answers. The peers of any further ones have to retransmit.
const MAX_HELD: usize = 16_384;
/// An older answer is still used, but asked for again: the kernel does not announce every change.
const LIFETIME: Duration = Duration::from_secs(10);

/// A route, or the error that `connect` would report.
pub type RouteAnswer = Result<Route, Errno>;
/// A segment without payload that waits for its route.
pub(super) type HeldSegment = (Path, Header, IpSettings);

struct Entry {
    answer: RouteAnswer,
    stale_at: Instant,
}

/// The queries without an answer.
#[derive(Default)]
struct Pending {
    held: BTreeMap<RouteQuery, Vec<HeldSegment>>,
    held_count: usize,
    /// Those that the user has not taken yet.
    unasked: Vec<RouteQuery>,
}

impl Pending {
    fn request(&mut self, query: RouteQuery) {
        if self.held.len() < MAX_PENDING && !self.held.contains_key(&query) {
            self.held.insert(query, Vec::new());
            self.unasked.push(query);
        }
    }
}

/// The routes of one shard.
#[derive(Default)]
pub struct RouteCache {
    entries: BTreeMap<RouteQuery, Entry>,
    pending: Pending,
    /// The flows that wait for an answer, each once.
    pub(super) blocked: Vec<Tuple>,
    /// Whether a route can depend on the protocol or the ports. Only then does each flow have its own entry.
    by_transport: bool,
    /// The gateways that entries may have, so that another neighbour's failure costs no search.
    gateways: BTreeSet<IpAddr>,
    /// For each IP version, the latest answer that had a gateway.
    latest_gateway: [Option<Route>; 2],
}

impl RouteCache {
    /// The form in which a query is cached, and in which the kernel is to be asked.
    #[inline]
    pub fn key(&self, mut query: RouteQuery) -> RouteQuery {
        if !self.by_transport {
            query.transport = (0, 0, 0);
        }
        query
    }

    /// The cached answer, unless it is stale by `now`. It requests nothing.
    pub fn peek(&self, now: Option<Instant>, query: RouteQuery) -> Option<RouteAnswer> {
        let entry = self.entries.get(&self.key(query))?;
        (now.is_none_or(|now| now < entry.stale_at)).then_some(entry.answer)
    }

    /// The cached answer. If that is missing or stale, a new one is requested.
    #[inline]
    pub(super) fn get(&mut self, now: Instant, query: RouteQuery) -> Option<RouteAnswer> {
        let query = self.key(query);
        let entry = self.entries.get(&query);
        // Half of the room is left for peers that have no answer at all.
        let may_refresh = self.pending.held.len() < MAX_PENDING / 2;
        if entry.is_none_or(|entry| now >= entry.stale_at && may_refresh) {
            self.pending.request(query);
        }
        entry.map(|entry| entry.answer)
    }

    /// Asks again for a route that may have stopped working, and keeps using it meanwhile.
    pub(super) fn refresh(&mut self, query: RouteQuery) {
        self.pending.request(self.key(query));
    }

    /// A guess at the route for a SYN-ACK or RST to an unknown peer, while such peers come faster than
    /// the kernel answers. They are probably forged. A real one gets its own route once it has connected.
    pub(super) fn route_under_flood(&self, query: RouteQuery) -> Option<Route> {
        let is_flood = self.pending.held_count >= FLOOD_THRESHOLD;
        let latest = self.latest_gateway[usize::from(query.destination.is_ipv6())];
        latest
            .filter(|it| is_flood && Some(it.source) == query.source && query.interface == 0)
            .filter(|_| !self.entries.contains_key(&self.key(query)))
    }

    /// Keeps a segment until [`Self::get`]'s request is answered, if there is room.
    pub(super) fn hold(&mut self, query: RouteQuery, segment: HeldSegment) {
        let query = self.key(query);
        let Pending {
            held, held_count, ..
        } = &mut self.pending;
        if let Some(held) = held.get_mut(&query).filter(|_| *held_count < MAX_HELD) {
            held.push(segment);
            *held_count += 1;
        }
    }

    pub(super) fn has_queries(&self) -> bool {
        !self.pending.unasked.is_empty()
    }

    /// Takes the queries that are to be made. Each must get its [answer](super::IpLayer::set_route).
    pub fn take_queries(&mut self) -> Vec<RouteQuery> {
        mem::take(&mut self.pending.unasked)
    }

    /// Stores an answer, and returns the segments that were waiting for it.
    pub(super) fn insert(
        &mut self,
        now: Instant,
        query: RouteQuery,
        answer: RouteAnswer,
    ) -> Vec<HeldSegment> {
        if self.entries.len() >= MAX_ENTRIES && !self.entries.contains_key(&query) {
            let next = self.entries.extract_if(query.., |_, _| true).next();
            next.or_else(|| self.entries.pop_first());
        }
        let stale_at = now + LIFETIME;
        self.entries.insert(query, Entry { answer, stale_at });
        if let Ok(
            route @ Route {
                gateway: Some(gateway),
                ..
            },
        ) = answer
        {
            self.gateways.insert(gateway);
            self.latest_gateway[usize::from(query.destination.is_ipv6())] = Some(route);
        }
        let held = self.pending.held.remove(&query).unwrap_or_default();
        self.pending.held_count -= held.len();
        held
    }

    /// Follows a change that may affect any answer. The routes stay in use until each has been asked for
    /// again, since most such changes, like a container's new veth, affect none.
    pub fn expire_all(&mut self, by_transport: bool) {
        if mem::replace(&mut self.by_transport, by_transport) != by_transport {
            self.clear();
        }
        self.entries.retain(|_, entry| {
            entry.stale_at = Instant::ZERO;
            entry.answer.is_ok()
        });
    }

    /// Drops all answers.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.gateways.clear();
        self.latest_gateway = [None; 2];
    }

    /// Drops the answers for these destinations.
    pub fn forget_destinations(&mut self, range: Cidr) {
        let from = self.entries.range(RouteQuery::to(range.network())..);
        let within = from.take_while(|(query, _)| range.contains(&query.destination));
        for query in Vec::from_iter(within.map(|(&query, _)| query)) {
            self.entries.remove(&query);
            self.latest_gateway = [None; 2];
        }
    }

    /// Drops the answers that lead through a gateway. The kernel avoids a dead one where it can.
    pub(super) fn forget_gateway(&mut self, gateway: IpAddr) {
        if !self.gateways.remove(&gateway) {
            return;
        }
        let is_other = |route: &Route| route.gateway != Some(gateway);
        (self.entries).retain(|_, entry| entry.answer.as_ref().map_or(true, is_other));
        self.latest_gateway = self.latest_gateway.map(|route| route.filter(is_other));
    }
}
