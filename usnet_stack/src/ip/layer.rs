//! The set of interfaces. Routes each packet to one, and handles ARP, NDP, IGMP, MLD and DHCP.

use std::net::IpAddr;
use std::sync::Arc;

use nix::errno::Errno;
use smoltcp::time::Instant;
use usnet_packet::host::Interface;
use usnet_packet::signal;
use usnet_packet::{
    Content, Frame, NeighbourKind, Packet, Pool, Tuple, answer, group_mac, ip_header_len, is_group,
    is_interface_local, is_peer, protocol, write_ethernet_header,
};

use super::addresses::{Addressing, HostTables};
use super::dhcp;
use super::frames::DatagramBuilder;
use super::interface::IpInterface;
use super::multicast::{self, Memberships};
use super::routing::{self, RouteDecision, RouteQuery};
use super::transmit::TransmitQueue;
use crate::counters::{Counter, Counters};
use crate::ingress::{IncomingDatagram, UDP_HEADER_LEN};
use crate::options::IpSettings;
use crate::path::{AddressType, Path};

/// The most ICMP "port unreachable" errors that are sent in a second.
const MAX_ERRORS: u32 = 100;
/// IPv4's minimum MTU.
const MIN_MTU: usize = 68;

/// The IP and Ethernet layers. A packet for an unknown interface is dropped.
pub struct IpLayer<Q> {
    /// What it has counted of sent packets, closed UDP ports, and connections' timeouts and resets.
    pub counters: Counters,
    pub(super) ifaces: Vec<IpInterface<Q>>,
    host: Arc<HostTables>,
    /// Blocked flows whose interface is gone. They are unblocked at once.
    blocked_without_interface: Vec<Tuple>,
    memberships: Memberships,
    datagrams: DatagramBuilder,
    /// The current second, and the number of ICMP errors sent in it.
    errors_sent: (i64, u32),
    is_primary: bool,
    pub(super) mtu_reduction: usize,
    pub(super) pool: Pool,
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
            ifaces: Vec::new(),
            host: Arc::default(),
            blocked_without_interface: Vec::new(),
            memberships: Memberships::default(),
            datagrams: DatagramBuilder::default(),
            errors_sent: (0, 0),
            is_primary,
            mtu_reduction,
            pool: Pool::default(),
        }
    }

    pub(super) fn iface(&self, interface: u32) -> Option<&IpInterface<Q>> {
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
        iface.set_host_tables(&self.host);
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
        (self.blocked_without_interface).extend(removed.flat_map(|iface| iface.blocked));
    }

    /// Replaces the copy of the kernel's addresses, routes and permanent neighbours.
    pub fn set_host_tables(&mut self, host: &Arc<HostTables>) {
        self.host = Arc::clone(host);
        (self.ifaces.iter_mut()).for_each(|iface| iface.set_host_tables(host));
    }

    /// Whether the interface's queue [takes signals](TransmitQueue::takes_signals).
    pub fn has_switch(&self, interface: u32) -> bool {
        let queue = self
            .iface(interface)
            .and_then(|it| it.transmitter.queue.as_ref());
        queue.is_some_and(Q::takes_signals)
    }

    /// Sends the frame that `build` makes from the interface's MTU, without routing it.
    pub(super) fn send_on(
        &mut self,
        interface: u32,
        build: impl FnOnce(usize, &mut Pool) -> Frame,
    ) {
        if let Some(iface) = find(&mut self.ifaces, interface) {
            iface.send(build(iface.interface.mtu, &mut self.pool), &mut self.pool);
        }
    }

    /// Whether a signal with a payload of this length would reach the switch.
    pub(super) fn has_room_for_signal(&self, interface: u32, payload_len: usize) -> bool {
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
    pub fn route<E>(
        &self,
        query: RouteQuery,
        kernel: Result<RouteDecision, E>,
    ) -> Result<RouteDecision, E> {
        routing::choose_route(&self.ifaces, query, kernel)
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

    /// Handles ARP, neighbour discovery, or a multicast query. Every shard must get each of these.
    pub fn handle_control(&mut self, now: Instant, interface: u32, packet: &Packet, frame: &[u8]) {
        match (&packet.content, find(&mut self.ifaces, interface)) {
            (Content::Neighbour(neighbour), Some(iface)) => {
                let pool = &mut self.pool;
                iface.handle_neighbour(now, neighbour, packet.source_mac, self.is_primary, pool);
                if neighbour.kind == NeighbourKind::Advertisement && neighbour.address.is_ipv4() {
                    iface.run_dhcp(now, Some(frame), pool);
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
    /// datagram is then for the UDP sockets. A DHCP reply also goes to the interface's client.
    pub fn accept_datagram(
        &mut self,
        now: Instant,
        datagram: &IncomingDatagram<'_>,
    ) -> Option<AddressType> {
        let Path { interface, tuple } = datagram.path;
        let (to, from, iface) = (
            tuple.local,
            tuple.remote,
            find(&mut self.ifaces, interface)?,
        );
        if tuple.local_port == dhcp::CLIENT_PORT && from.is_ipv4() && is_peer(from) {
            iface.run_dhcp(now, Some(datagram.frame), &mut self.pool);
        }
        if is_interface_local(to) && !iface.is_shared() {
            return None;
        }
        // A DHCP client sends from 0.0.0.0.
        let is_valid_source = is_peer(from) || (from.is_ipv4() && from.is_unspecified());
        let kind = AddressType::of(to, iface.addresses.is_broadcast(to));
        let is_accepted = match kind {
            AddressType::Unicast => iface.is_for_us(&tuple, datagram.packet.destination_mac),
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
        self.counters
            .add(Counter::UdpNoPorts, (kind == AddressType::Unicast).into());
        if self.errors_sent.0 != now.secs() {
            self.errors_sent = (now.secs(), 0);
        }
        if kind == AddressType::Unicast
            && path.tuple.local_port != dhcp::CLIENT_PORT
            && self.errors_sent.1 < MAX_ERRORS
            && !is_group(packet.source_mac)
            && !is_group(packet.destination_mac)
            && let Some(iface) = find(&mut self.ifaces, path.interface)
        {
            self.errors_sent.1 += 1;
            let error =
                answer::port_unreachable(packet, &datagram.ip, datagram.frame, &mut self.pool);
            iface.send(error, &mut self.pool);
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
        self.ifaces.iter().any(|iface| iface.has_unsent(is_wanted))
    }

    /// Registers a flow whose transmit queue is full, to be returned by [`Self::pop_unblocked`].
    pub fn block(&mut self, path: &Path) {
        match find(&mut self.ifaces, path.interface) {
            Some(iface) => iface.blocked.push_back(path.tuple),
            None => self.blocked_without_interface.push(path.tuple),
        }
    }

    /// The next blocked flow whose transmit queue has room again.
    pub fn pop_unblocked(&mut self) -> Option<Tuple> {
        self.blocked_without_interface.pop().or_else(|| {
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
            .chain((!self.blocked_without_interface.is_empty()).then_some(now))
            .min()
    }

    pub(crate) fn is_member(&self, interface: u32, group: IpAddr) -> bool {
        self.memberships.contains(interface, group)
    }

    pub(crate) fn is_shared_with_kernel(&self, interface: u32) -> bool {
        (self.iface(interface)).is_some_and(|it| it.is_shared() && it.transmitter.queue.is_some())
    }

    pub(crate) fn has_room(&mut self, interface: u32) -> bool {
        let iface = find(&mut self.ifaces, interface);
        iface.is_none_or(|iface| iface.transmitter.drain_backlog(&mut self.pool))
    }

    /// Routes once for all `payloads`. See [`Message`](crate::udp::Message) for `dont_fragment`.
    pub(crate) fn send_datagrams<'a>(
        &mut self,
        now: Instant,
        (path, kind): (&Path, AddressType),
        settings: IpSettings,
        payloads: impl Iterator<Item = &'a [u8]>,
        dont_fragment: bool,
    ) -> Result<(), Errno> {
        let (tuple, pool) = (path.tuple, &mut self.pool);
        let route = match kind {
            AddressType::Unicast => routing::next_hop(&mut self.ifaces, path, settings),
            _ => find(&mut self.ifaces, path.interface).map(|iface| (tuple.remote, iface)),
        };
        let Some((hop, iface)) = route else {
            return Ok(());
        };
        let Interface { mac, mtu, .. } = iface.interface;
        let mut mtu = mtu.saturating_sub(self.mtu_reduction).max(MIN_MTU);
        if !dont_fragment {
            mtu = mtu.min(self.datagrams.path_mtu(now, tuple.remote));
        }
        let group = match kind {
            AddressType::Unicast => None,
            AddressType::Broadcast => Some([0xff; 6]),
            AddressType::Multicast => Some(group_mac(tuple.remote)),
        };
        for payload in payloads {
            if dont_fragment && ip_header_len(tuple.local) + UDP_HEADER_LEN + payload.len() > mtu {
                return Err(Errno::EMSGSIZE);
            }
            self.counters.add(Counter::UdpOutDatagrams, 1);
            let mut frame = self.datagrams.build(&tuple, settings, payload, mtu, pool);
            match group {
                None => iface.send_via(now, hop, tuple, frame, pool),
                Some(group) => {
                    write_ethernet_header(&mut frame, mac, group, tuple.local.is_ipv4());
                    iface.send(frame, pool);
                }
            }
        }
        Ok(())
    }
}
