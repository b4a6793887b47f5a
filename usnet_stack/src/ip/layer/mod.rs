//! The set of interfaces, with their multicast groups and timers.

mod kernel;
mod receiving;
mod sending;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use nix::errno::Errno;
use smoltcp::time::Instant;
use usnet_packet::host::{Interface, NextHop, Route, RouteQuery};
use usnet_packet::{Frame, Mac, Pool, Tuple, protocol, signal};

use super::addresses::{Addressing, HostAddresses};
use super::frames::DatagramBuilder;
use super::interface::IpInterface;
use super::multicast::{self, Memberships};
use super::path_mtus::PathMtus;
use super::route_cache::{RouteAnswer, RouteCache};
use super::routing::{self, Forwarding, RouteDecision};
use super::transmit::TransmitQueue;
use crate::counters::Counters;

/// The IP and Ethernet layers. A packet for an unknown interface is dropped.
pub struct IpLayer<Q> {
    /// What it has counted of sent packets, closed UDP ports, and connections' timeouts and resets.
    pub counters: Counters,
    /// The kernel's routes to the peers.
    pub routes: RouteCache,
    /// What ICMP has said about the paths to them.
    pub path_mtus: PathMtus,
    ifaces: Vec<IpInterface<Q>>,
    host: Arc<HostAddresses>,
    permanent_neighbours: BTreeMap<NextHop, Mac>,
    /// Blocked flows that can go on, since their route is known or their interface is gone.
    unblocked: Vec<Tuple>,
    has_reported_queries: bool,
    memberships: Memberships,
    datagrams: DatagramBuilder,
    /// The current second, and the number of ICMP errors sent in it.
    errors_sent: (i64, u32),
    is_primary: bool,
    mtu_reduction: usize,
    pool: Pool,
}

fn find<Q>(ifaces: &mut [IpInterface<Q>], interface: u32) -> Option<&mut IpInterface<Q>> {
    ifaces.iter_mut().find(|iface| iface.index() == interface)
}

impl<Q: TransmitQueue> IpLayer<Q> {
    /// A stack with several shards has a layer for each. Only the one that `is_primary` answers
    /// ARP and neighbour solicitations, and reports multicast groups.
    pub fn new(is_primary: bool, mtu_reduction: usize) -> Self {
        Self {
            counters: Counters::default(),
            routes: RouteCache::default(),
            path_mtus: PathMtus::default(),
            ifaces: Vec::new(),
            host: Arc::default(),
            permanent_neighbours: BTreeMap::new(),
            unblocked: Vec::new(),
            has_reported_queries: false,
            memberships: Memberships::default(),
            datagrams: DatagramBuilder::default(),
            errors_sent: (0, 0),
            is_primary,
            mtu_reduction,
            pool: Pool::default(),
        }
    }

    pub(in crate::ip) fn iface(&self, interface: u32) -> Option<&IpInterface<Q>> {
        self.ifaces.iter().find(|iface| iface.index() == interface)
    }

    /// Adds an interface, or gives it a new queue. An unchanged interface keeps its lease and its
    /// neighbours.
    pub fn attach(&mut self, now: Instant, interface: Interface, addressing: Addressing, queue: Q) {
        let index = interface.index;
        let mut iface = IpInterface::new(now, interface, addressing);
        for old in (self.ifaces).extract_if(.., |iface| iface.interface.index == index) {
            let is_unchanged = old.interface == iface.interface
                && old.addresses.addressing == iface.addresses.addressing;
            match is_unchanged {
                true => iface = old,
                false => iface.blocked = old.blocked,
            }
        }
        iface.addresses.set_host(&self.host);
        iface.transmitter.queue = Some(queue);
        iface.announce(&mut self.pool);
        self.ifaces.push(iface);
    }

    /// Takes an interface's queue away. Its connections stay, and carry on once it is attached
    /// again.
    pub fn detach(&mut self, interface: u32) {
        if let Some(iface) = find(&mut self.ifaces, interface) {
            iface.transmitter.queue = None;
        }
    }

    /// Changes an interface's MTU or Ethernet address.
    pub fn update_interface(&mut self, interface: Interface) {
        if let Some(iface) = find(&mut self.ifaces, interface.index) {
            iface.interface = interface;
        }
    }

    /// Removes an interface. Its connections move to another one, if the routes lead there.
    pub fn remove_interface(&mut self, interface: u32) {
        let removed = self
            .ifaces
            .extract_if(.., |iface| iface.index() == interface);
        (self.unblocked).extend(removed.flat_map(|iface| iface.blocked));
    }

    /// Whether the interface's queue [takes signals](TransmitQueue::takes_signals).
    pub fn has_switch(&self, interface: u32) -> bool {
        let queue = self
            .iface(interface)
            .and_then(|it| it.transmitter.queue.as_ref());
        queue.is_some_and(Q::takes_signals)
    }

    /// Sends the frame that `build` makes from the interface's MTU, without routing it.
    pub(in crate::ip) fn send_on(
        &mut self,
        interface: u32,
        build: impl FnOnce(usize, &mut Pool) -> Frame,
    ) {
        if let Some(iface) = find(&mut self.ifaces, interface) {
            iface.send(build(iface.interface.mtu, &mut self.pool), &mut self.pool);
        }
    }

    /// Whether a signal with a payload of this length would reach the switch.
    pub(in crate::ip) fn has_room_for_signal(&self, interface: u32, payload_len: usize) -> bool {
        self.iface(interface).is_some_and(|it| {
            (it.transmitter).has_room_for_signal(signal::HEADER_LEN + payload_len, it.interface.mtu)
        })
    }

    /// Whether the stack has this interface, attached or not.
    pub fn has_interface(&self, interface: u32) -> bool {
        self.iface(interface).is_some()
    }

    /// Whether `address` is an interface's own, and so unknown to the kernel.
    pub fn is_own(&self, address: IpAddr) -> bool {
        self.ifaces
            .iter()
            .any(|iface| iface.addresses.owns(address))
    }

    /// Whether `address` is a broadcast address on any interface.
    pub fn is_broadcast(&self, address: IpAddr) -> bool {
        (self.ifaces.iter()).any(|iface| iface.addresses.is_broadcast(address))
    }

    /// Whether any interface is still waiting for a DHCP lease.
    pub fn awaits_lease(&self) -> bool {
        let mut own = self.ifaces.iter().flat_map(|iface| &iface.addresses.own);
        own.any(|own| own.addresses.is_empty())
    }

    /// Chooses the stack, interface and source address, given the `kernel`'s choice.
    pub fn route(&self, query: RouteQuery, kernel: RouteAnswer) -> Result<RouteDecision, Errno> {
        routing::choose_route(&self.ifaces, query, kernel)
    }

    /// Whether the stack can send by one of the kernel's routes.
    pub fn can_follow(&self, route: &Route) -> bool {
        Forwarding::of(&self.ifaces, (0, route.source), route).is_some()
    }

    /// Joins a group, until as many calls of [`Self::leave`]. With `reports`, sends IGMP or MLD.
    pub fn join(&mut self, interface: u32, group: IpAddr, reports: bool) {
        if (self.memberships).join(interface, group, reports && self.is_primary) {
            self.report(interface, group, true);
        }
    }

    /// Undoes one [`Self::join`].
    pub fn leave(&mut self, interface: u32, group: IpAddr) {
        if self.memberships.leave(interface, group) {
            self.report(interface, group, false);
        }
    }

    fn report(&mut self, interface: u32, group: IpAddr, is_member: bool) {
        if let Some(iface) = find(&mut self.ifaces, interface) {
            let (mac, addresses) = (iface.interface.mac, iface.addresses.iter());
            let frame = multicast::report(mac, addresses, group, is_member, &mut self.pool);
            iface.send(frame, &mut self.pool);
        }
    }

    /// Whether a datagram from `port`, or from any, may be waiting for a neighbour or a queue.
    pub fn has_unsent_datagrams(&self, port: Option<u16>) -> bool {
        let is_wanted = |tuple: &Tuple| {
            tuple.protocol == protocol::UDP && port.is_none_or(|port| port == tuple.local_port)
        };
        self.ifaces.iter().any(|iface| iface.has_unsent(is_wanted))
    }

    /// The next blocked flow that can send again.
    pub fn pop_unblocked(&mut self) -> Option<Tuple> {
        self.unblocked.pop().or_else(|| {
            let mut ifaces = self.ifaces.iter_mut().filter(|it| !it.blocked.is_empty());
            let iface =
                ifaces.find_map(|it| it.transmitter.drain_backlog(&mut self.pool).then_some(it));
            iface?.blocked.pop_front()
        })
    }

    /// Repeats unanswered solicitations, and returns the flows whose next hop is unreachable.
    pub fn expire_neighbours(&mut self, now: Instant) -> Vec<Tuple> {
        let expire = |iface: &mut IpInterface<Q>| iface.expire_neighbours(now, &mut self.pool);
        self.ifaces.iter_mut().flat_map(expire).collect()
    }

    /// Flushes the transmit queues, and returns when the timers must run next.
    pub fn flush(&mut self, now: Instant, wakeups: &mut Q::Wakeups) -> Option<Instant> {
        (self.ifaces.iter_mut())
            .filter_map(|iface| iface.flush(now, &mut self.pool, wakeups))
            .chain((!self.unblocked.is_empty()).then_some(now))
            .min()
    }

    pub(crate) fn is_member(&self, interface: u32, group: IpAddr) -> bool {
        self.memberships.contains(interface, group)
    }

    pub(crate) fn is_shared_with_kernel(&self, interface: u32) -> bool {
        (self.iface(interface)).is_some_and(|it| it.is_shared() && it.transmitter.queue.is_some())
    }
}
