//! The set of links. Sends each packet on the right one, and takes the frames for no socket.

use std::net::IpAddr;
use std::sync::Arc;

use smoltcp::time::Instant;
use usnet_packet::host::Interface;
use usnet_packet::{
    Content, NeighbourKind, Packet, Pool, Tuple, answer, group_mac, is_group, is_interface_local,
    is_peer, protocol, write_ethernet_header,
};

use super::addresses::{Addressing, HostTables};
use super::dhcp;
use super::frames::DatagramBuilder;
use super::link::Link;
use super::multicast::{self, Memberships};
use super::routing::{self, RouteDecision, RouteQuery};
use super::transmit::TransmitQueue;
use crate::ingress::IncomingDatagram;
use crate::options::IpSettings;
use crate::path::{AddressType, Path};

/// The most ICMP "port unreachable" errors that are sent in a second.
const MAX_ERRORS: u32 = 100;
/// IPv4's minimum MTU.
const MIN_MTU: usize = 68;

/// The IP and Ethernet layers. A packet for an interface that has no link is dropped.
pub struct IpLayer<Q> {
    pub(super) links: Vec<Link<Q>>,
    host: Arc<HostTables>,
    /// Blocked flows whose link is gone. They are unblocked at once.
    blocked_without_link: Vec<Tuple>,
    memberships: Memberships,
    datagrams: DatagramBuilder,
    /// The current second, and the number of ICMP errors sent in it.
    errors_sent: (i64, u32),
    is_primary: bool,
    pub(super) mtu_reduction: usize,
    pub(super) pool: Pool,
}

fn find<Q>(links: &mut [Link<Q>], interface: u32) -> Option<&mut Link<Q>> {
    links.iter_mut().find(|link| link.index() == interface)
}

impl<Q: TransmitQueue> IpLayer<Q> {
    /// A stack with several shards has a layer for each. Only the one that `is_primary` answers
    /// ARP and neighbour solicitations, and reports multicast groups.
    pub fn new(is_primary: bool, mtu_reduction: usize) -> Self {
        Self {
            links: Vec::new(),
            host: Arc::default(),
            blocked_without_link: Vec::new(),
            memberships: Memberships::default(),
            datagrams: DatagramBuilder::default(),
            errors_sent: (0, 0),
            is_primary,
            mtu_reduction,
            pool: Pool::default(),
        }
    }

    pub(super) fn link(&self, interface: u32) -> Option<&Link<Q>> {
        self.links.iter().find(|link| link.index() == interface)
    }

    /// Adds a link, or gives it a new queue. An unchanged link keeps its lease and its neighbours.
    pub fn attach(&mut self, now: Instant, interface: Interface, addressing: Addressing, queue: Q) {
        let index = interface.index;
        let mut link = Link::new(now, interface, addressing);
        for old in (self.links).extract_if(.., |link| link.interface.index == index) {
            let is_unchanged = old.interface == link.interface
                && old.addresses.addressing == link.addresses.addressing;
            match is_unchanged {
                true => link = old,
                false => link.blocked = old.blocked,
            }
        }
        link.set_host_tables(&self.host);
        link.transmitter.queue = Some(queue);
        link.announce(&mut self.pool);
        self.links.push(link);
    }

    /// Takes a link's queue away. Its connections stay, and carry on once it is attached again.
    pub fn detach(&mut self, interface: u32) {
        if let Some(link) = find(&mut self.links, interface) {
            link.transmitter.queue = None;
        }
    }

    /// Changes a link's MTU or Ethernet address.
    pub fn update_link(&mut self, interface: Interface) {
        if let Some(link) = find(&mut self.links, interface.index) {
            link.interface = interface;
        }
    }

    /// Removes a link. Its connections move to another one, if the routes lead there.
    pub fn remove_link(&mut self, interface: u32) {
        let removed = self.links.extract_if(.., |link| link.index() == interface);
        (self.blocked_without_link).extend(removed.flat_map(|link| link.blocked));
    }

    /// Replaces the copy of the kernel's addresses, routes and permanent neighbours.
    pub fn set_host_tables(&mut self, host: &Arc<HostTables>) {
        self.host = Arc::clone(host);
        (self.links.iter_mut()).for_each(|link| link.set_host_tables(host));
    }

    /// Sends a gratuitous ARP or neighbour advertisement for each of the links' own addresses.
    pub fn announce(&mut self) {
        (self.links.iter_mut()).for_each(|link| link.announce(&mut self.pool));
    }

    /// Whether there is a link for the interface, attached or not.
    pub fn has_link(&self, interface: u32) -> bool {
        self.link(interface).is_some()
    }

    /// Whether `address` is a link's own, and so unknown to the kernel.
    pub fn is_own(&self, address: IpAddr) -> bool {
        self.links.iter().any(|link| link.addresses.owns(address))
    }

    /// Whether `address` is a broadcast address on any link.
    pub fn is_broadcast(&self, address: IpAddr) -> bool {
        (self.links.iter()).any(|link| link.addresses.is_broadcast(address))
    }

    /// Whether any link is still waiting for a DHCP lease.
    pub fn awaits_lease(&self) -> bool {
        let mut own = self.links.iter().flat_map(|link| &link.addresses.own);
        own.any(|own| own.addresses.is_empty())
    }

    /// Chooses the stack, interface and source address, given the `kernel`'s choice.
    pub fn route<E>(
        &self,
        query: RouteQuery,
        kernel: Result<RouteDecision, E>,
    ) -> Result<RouteDecision, E> {
        routing::choose_route(&self.links, query, kernel)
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
        if let Some(link) = find(&mut self.links, interface) {
            let (mac, addresses) = (link.interface.mac, link.addresses.iter());
            let frame = multicast::report(mac, addresses, group, is_member, &mut self.pool);
            link.send(frame, &mut self.pool);
        }
    }

    /// Handles ARP, neighbour discovery, or a multicast query. Every shard must get each of these.
    pub fn handle_control(&mut self, now: Instant, interface: u32, packet: &Packet, frame: &[u8]) {
        match (&packet.content, find(&mut self.links, interface)) {
            (Content::Neighbour(neighbour), Some(link)) => {
                let pool = &mut self.pool;
                link.handle_neighbour(now, neighbour, packet.source_mac, self.is_primary, pool);
                if neighbour.kind == NeighbourKind::Advertisement && neighbour.address.is_ipv4() {
                    link.run_dhcp(now, Some(frame), pool);
                }
            }
            (Content::Ip(query), _) => {
                for group in self.memberships.answer(now, interface, query.destination) {
                    self.report(interface, group, true);
                }
            }
            _ => {}
        }
    }

    /// Returns the type of a datagram's destination, if that is one of our addresses or groups. The
    /// datagram is then for the UDP sockets. A DHCP reply also goes to the link's client.
    pub fn accept_datagram(
        &mut self,
        now: Instant,
        datagram: &IncomingDatagram<'_>,
    ) -> Option<AddressType> {
        let Path { interface, tuple } = datagram.path;
        let (to, from, link) = (tuple.local, tuple.remote, find(&mut self.links, interface)?);
        if tuple.local_port == dhcp::CLIENT_PORT && from.is_ipv4() && is_peer(from) {
            link.run_dhcp(now, Some(datagram.frame), &mut self.pool);
        }
        if is_interface_local(to) && !link.is_shared() {
            return None;
        }
        // A DHCP client sends from 0.0.0.0.
        let is_valid_source = is_peer(from) || (from.is_ipv4() && from.is_unspecified());
        let kind = AddressType::of(to, link.addresses.is_broadcast(to));
        let is_accepted = match kind {
            AddressType::Unicast => link.is_for_us(&tuple, datagram.packet.destination_mac),
            AddressType::Broadcast => is_valid_source,
            AddressType::Multicast => is_valid_source && self.is_member(interface, to),
        };
        is_accepted.then_some(kind)
    }

    /// Answers an accepted datagram that no socket has matched with ICMP "port unreachable", where
    /// RFC 1122 §3.2.2 and the rate limit allow.
    pub fn reject_datagram(
        &mut self,
        now: Instant,
        datagram: &IncomingDatagram<'_>,
        kind: AddressType,
    ) {
        let IncomingDatagram { path, packet, .. } = datagram;
        if self.errors_sent.0 != now.secs() {
            self.errors_sent = (now.secs(), 0);
        }
        if kind == AddressType::Unicast
            && path.tuple.local_port != dhcp::CLIENT_PORT
            && self.errors_sent.1 < MAX_ERRORS
            && !is_group(packet.source_mac)
            && !is_group(packet.destination_mac)
            && let Some(link) = find(&mut self.links, path.interface)
        {
            self.errors_sent.1 += 1;
            let error =
                answer::port_unreachable(packet, &datagram.ip, datagram.frame, &mut self.pool);
            link.send(error, &mut self.pool);
        }
    }

    /// Makes datagrams for `destination` be fragmented to `mtu`. TCP keeps its own path MTU.
    pub fn set_path_mtu(&mut self, now: Instant, destination: IpAddr, mtu: usize) {
        self.datagrams.set_path_mtu(now, destination, mtu);
    }

    /// Whether a datagram from `port`, or from any, may be waiting for a neighbour or a queue.
    pub fn has_unsent_datagrams(&self, port: Option<u16>) -> bool {
        let is_wanted = |tuple: &Tuple| {
            tuple.protocol == protocol::UDP && port.is_none_or(|port| port == tuple.local_port)
        };
        self.links.iter().any(|link| link.has_unsent(is_wanted))
    }

    /// Registers a flow whose transmit queue is full, to be returned by [`Self::pop_unblocked`].
    pub fn block(&mut self, path: &Path) {
        match find(&mut self.links, path.interface) {
            Some(link) => link.blocked.push_back(path.tuple),
            None => self.blocked_without_link.push(path.tuple),
        }
    }

    /// The next blocked flow whose transmit queue has room again.
    pub fn pop_unblocked(&mut self) -> Option<Tuple> {
        self.blocked_without_link.pop().or_else(|| {
            let mut links = self.links.iter_mut().filter(|it| !it.blocked.is_empty());
            let link =
                links.find_map(|it| it.transmitter.drain_backlog(&mut self.pool).then_some(it));
            link?.blocked.pop_front()
        })
    }

    /// Repeats unanswered solicitations, and returns the flows whose next hop is unreachable.
    pub fn expire_neighbours(&mut self, now: Instant) -> Vec<Tuple> {
        let expire = |link: &mut Link<Q>| link.expire_neighbours(now, &mut self.pool);
        self.links.iter_mut().flat_map(expire).collect()
    }

    /// Flushes the transmit queues, and returns when the timers must run next.
    pub fn flush(&mut self, now: Instant, wakeups: &mut Q::Wakeups) -> Option<Instant> {
        (self.links.iter_mut())
            .filter_map(|link| link.flush(now, &mut self.pool, wakeups))
            .chain((!self.blocked_without_link.is_empty()).then_some(now))
            .min()
    }

    pub(crate) fn is_member(&self, interface: u32, group: IpAddr) -> bool {
        self.memberships.contains(interface, group)
    }

    pub(crate) fn is_shared_with_kernel(&self, interface: u32) -> bool {
        (self.link(interface)).is_some_and(|it| it.is_shared() && it.transmitter.queue.is_some())
    }

    pub(crate) fn has_room(&mut self, interface: u32) -> bool {
        let link = find(&mut self.links, interface);
        link.is_none_or(|link| link.transmitter.drain_backlog(&mut self.pool))
    }

    pub(crate) fn send_datagram(
        &mut self,
        now: Instant,
        path: &Path,
        kind: AddressType,
        settings: IpSettings,
        payload: &[u8],
    ) {
        let (tuple, pool) = (path.tuple, &mut self.pool);
        let route = match kind {
            AddressType::Unicast => routing::next_hop(&mut self.links, path, settings),
            _ => find(&mut self.links, path.interface).map(|link| (tuple.remote, link)),
        };
        let Some((hop, link)) = route else {
            return;
        };
        let Interface { mac, mtu, .. } = link.interface;
        let mtu = mtu.saturating_sub(self.mtu_reduction).max(MIN_MTU);
        let mut frame = (self.datagrams).build(now, &tuple, settings, payload, mtu, pool);
        let destination = match kind {
            AddressType::Unicast => return link.send_via(now, hop, tuple, frame, pool),
            AddressType::Broadcast => [0xff; 6],
            AddressType::Multicast => group_mac(tuple.remote),
        };
        write_ethernet_header(&mut frame, mac, destination, tuple.local.is_ipv4());
        link.send(frame, pool);
    }
}
