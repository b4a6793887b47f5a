//! The listening sockets, and which of them gets a new connection.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::ptr;

use usnet_packet::wildcard;

use crate::options::Options;
use crate::path::Path;
use crate::socket_queue::{BoundSocket, QueueHandle, SocketQueue};

pub(super) struct Listener<L> {
    pub(super) queue: L,
    /// The most connections that may wait in the queue.
    capacity: usize,
}

impl<L: Deref<Target: QueueHandle>> Listener<L> {
    pub(super) fn has_room(&self) -> bool {
        self.queue.inspect(|queue| queue.size() < self.capacity)
    }

    /// The options that a new connection inherits. As in Linux, `O_NONBLOCK` is not among them.
    pub(super) fn options(&self) -> Options {
        Options {
            nonblocking: false,
            ..self.queue.inspect(|queue| queue.options)
        }
    }
}

pub(super) struct Listeners<L> {
    /// By port and address, which may be a wildcard. With `SO_REUSEPORT` there can be several.
    groups: BTreeMap<(u16, IpAddr), Vec<Listener<L>>>,
    /// The ports that we share, or have shared, with other processes.
    pub(super) shared_ports: BTreeSet<u16>,
    hasher: RandomState,
}

impl<L: Deref<Target: QueueHandle>> Listeners<L> {
    pub(super) fn new() -> Self {
        Self {
            groups: BTreeMap::new(),
            shared_ports: BTreeSet::new(),
            hasher: RandomState::new(),
        }
    }

    pub(super) fn add(&mut self, port: u16, address: IpAddr, queue: L, capacity: usize) {
        let group = self.groups.entry((port, address)).or_default();
        group.push(Listener { queue, capacity });
    }

    pub(super) fn remove(&mut self, queue: &L) {
        self.groups.retain(|_, group| {
            group.retain(|listener| !ptr::eq(&*listener.queue, &**queue));
            !group.is_empty()
        });
    }

    pub(super) fn remove_all(&mut self) -> Vec<L> {
        let listeners = std::mem::take(&mut self.groups).into_values().flatten();
        listeners.map(|listener| listener.queue).collect()
    }

    pub(super) fn first_from(&self, from: u16) -> Vec<BoundSocket> {
        let groups = self.groups.range((from, Ipv4Addr::UNSPECIFIED.into())..);
        let first = groups.clone().next().map(|(&(port, _), _)| port);
        // A listener on both wildcards is in two groups. The later, which is IPv6's, replaces the other.
        let mut by_queue = BTreeMap::new();
        for (&(port, address), group) in groups.take_while(|((port, _), _)| Some(*port) == first) {
            for listener in group {
                let socket = BoundSocket {
                    local: SocketAddr::new(address, port),
                    peer: None,
                    queued: listener.queue.inspect(SocketQueue::size),
                    limit: listener.capacity,
                    drops: 0,
                };
                by_queue.insert(ptr::from_ref(&*listener.queue).addr(), socket);
            }
        }
        by_queue.into_values().collect()
    }

    /// A listener on the exact address wins over one on the wildcard. Among equals, a hash of the
    /// tuple decides.
    pub(super) fn find(&self, Path { interface, tuple }: &Path) -> Option<&Listener<L>> {
        let allows_interface = |queue: &SocketQueue<_>| queue.options.ip.allows(*interface);
        let find_on = |address| {
            let group = self.groups.get(&(tuple.local_port, address))?;
            let first = match group.len() {
                1 => 0,
                count => self.hasher.hash_one(tuple) as usize % count,
            };
            let mut rotated = group[first..].iter().chain(&group[..first]);
            rotated.find(|listener| listener.queue.inspect(allows_interface))
        };
        find_on(tuple.local).or_else(|| find_on(wildcard(tuple.local)))
    }
}
