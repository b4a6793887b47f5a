//! One interface of the stack: its Ethernet header, ARP and neighbour discovery, and its DHCP
//! client.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

use smoltcp::time::{Duration, Instant};
use usnet_packet::host::Interface;
use usnet_packet::{
    Content, Frame, Mac, Neighbour, NeighbourKind, Offload, Packet, Pool, Tuple, advertisement,
    is_peer, solicitation, write_ethernet_header,
};

use super::addresses::{Addressing, HostTables, InterfaceAddresses};
use super::dhcp::DhcpClient;
use super::neighbours::{Expired, Neighbours};
use super::transmit::{TransmitQueue, Transmitter};

/// How soon a full transmit queue is tried again.
const RETRY: Duration = Duration::from_millis(1);

pub(super) struct IpInterface<Q> {
    pub(super) interface: Interface,
    pub(super) addresses: InterfaceAddresses,
    pub(super) transmitter: Transmitter<Q>,
    /// The flows that wait for room in the transmit queue, each once.
    pub(super) blocked: VecDeque<Tuple>,
    pub(super) neighbours: Neighbours,
    dhcp: Option<Box<DhcpClient>>,
}

impl<Q> IpInterface<Q> {
    pub(super) fn index(&self) -> u32 {
        self.interface.index
    }
}

impl<Q: TransmitQueue> IpInterface<Q> {
    pub(super) fn new(now: Instant, interface: Interface, addressing: Addressing) -> Self {
        Self {
            dhcp: (addressing == Addressing::Dhcp)
                .then(|| Box::new(DhcpClient::new(now, interface.mac))),
            interface,
            addresses: InterfaceAddresses::new(addressing),
            transmitter: Transmitter::new(),
            blocked: VecDeque::new(),
            neighbours: Neighbours::default(),
        }
    }

    pub(super) fn set_host_tables(&mut self, host: &Arc<HostTables>) {
        let index = self.interface.index;
        self.addresses.set_host(index, host);
        let permanent = host.neighbours.iter().filter(|it| it.interface == index);
        self.neighbours.permanent = permanent.map(|it| (it.address, it.mac)).collect();
    }

    pub(super) fn is_shared(&self) -> bool {
        self.addresses.addressing == Addressing::Shared
    }

    /// Whether a unicast packet without a connection is ours to answer. With [`Addressing::Shared`]
    /// the switch has checked that; otherwise any frame may arrive.
    pub(super) fn is_for_us(&self, tuple: &Tuple, destination_mac: Mac) -> bool {
        self.is_shared()
            || (destination_mac == self.interface.mac
                && self.addresses.answers_for(tuple.local)
                && is_peer(tuple.remote)
                && !self.addresses.answers_for(tuple.remote))
    }

    /// Sends a gratuitous ARP or an unsolicited neighbour advertisement for each own address.
    pub(super) fn announce(&mut self, pool: &mut Pool) {
        let Interface { mac, mtu, .. } = self.interface;
        for &(address, _) in self.addresses.own.iter().flat_map(|own| &own.addresses) {
            (self.transmitter).send(advertisement(mac, address, None, pool), mtu, pool);
        }
    }

    /// Learns the sender's Ethernet address, and if `may_answer`, answers a request for ours.
    pub(super) fn handle_neighbour(
        &mut self,
        now: Instant,
        neighbour: &Neighbour,
        source_mac: Mac,
        may_answer: bool,
        pool: &mut Pool,
    ) {
        if let NeighbourKind::Solicitation(target) = neighbour.kind
            && may_answer
            && self.addresses.answers_for(target)
            && target != neighbour.address
        {
            let requester = (neighbour.mac.unwrap_or(source_mac), neighbour.address);
            let answer = advertisement(self.interface.mac, target, Some(requester), pool);
            self.send(answer, pool);
        }
        if let Some(mac) = neighbour.mac {
            for (_, mut frame) in self.neighbours.learn(now, neighbour.address, mac) {
                frame[..6].copy_from_slice(&mac);
                self.send(frame, pool);
            }
        }
    }

    /// Sends a frame of the flow `tuple` to `hop`, or queues it until `hop` is resolved.
    pub(super) fn send_via(
        &mut self,
        now: Instant,
        hop: IpAddr,
        tuple: Tuple,
        mut frame: Frame,
        pool: &mut Pool,
    ) {
        let (mac, must_solicit) = self.neighbours.resolve(now, hop, tuple.local, pool);
        if must_solicit {
            self.solicit(tuple.local, hop, pool);
        }
        let (ours, is_ipv4) = (self.interface.mac, tuple.local.is_ipv4());
        write_ethernet_header(&mut frame, ours, mac.unwrap_or_default(), is_ipv4);
        match mac {
            Some(_) => self.send(frame, pool),
            None => self.neighbours.enqueue(hop, tuple, frame, pool),
        }
    }

    /// Sends a frame whose Ethernet header is complete.
    pub(super) fn send(&mut self, frame: Frame, pool: &mut Pool) {
        self.transmitter.send(frame, self.interface.mtu, pool);
    }

    /// Whether a frame of a flow that `is_wanted` may be waiting for a neighbour or for room. A
    /// fragment has no ports, and so counts for every flow.
    pub(super) fn has_unsent(&self, is_wanted: impl Fn(&Tuple) -> bool) -> bool {
        let may_be_wanted = |frame: &Frame| match Packet::parse(frame).map(|it| it.content) {
            Ok(Content::Ip(ip)) => is_wanted(&ip.outbound()),
            other => matches!(other, Ok(Content::Fragment(_))),
        };
        self.transmitter.backlog.iter().any(may_be_wanted)
            || self.neighbours.queued().any(&is_wanted)
    }

    fn solicit(&mut self, source: IpAddr, hop: IpAddr, pool: &mut Pool) {
        if let Some(request) = solicitation(self.interface.mac, source, hop, pool) {
            self.send(request, pool);
        }
    }

    /// Repeats the solicitations that are due, and returns the flows whose next hop is unreachable.
    pub(super) fn expire_neighbours(&mut self, now: Instant, pool: &mut Pool) -> Vec<Tuple> {
        let (mut unreachable, is_attached) = (Vec::new(), self.transmitter.queue.is_some());
        while let Some(expired) = self.neighbours.pop_expired(now, is_attached, pool) {
            match expired {
                Expired::Solicit(source, hop) => self.solicit(source, hop, pool),
                Expired::Unreachable(tuples) => unreachable.extend(tuples),
            }
        }
        unreachable
    }

    /// Runs the DHCP client, if there is one. `frame` is a DHCP reply or an ARP reply.
    pub(super) fn run_dhcp(&mut self, now: Instant, frame: Option<&[u8]>, pool: &mut Pool) {
        let Some((frames, lease)) = self.dhcp.as_mut().map(|dhcp| dhcp.poll(now, frame)) else {
            return;
        };
        for frame in frames {
            self.send(pool.copy(&frame, Offload::Unverified), pool);
        }
        if let Some(lease) = lease.filter(|lease| self.addresses.own.as_ref() != Some(lease)) {
            let name = &self.interface.name;
            tracing::info!("{name}: the DHCP lease is now {:?}", lease.addresses);
            self.addresses.set_own(lease);
            self.announce(pool);
        }
    }

    /// Sends all that can be sent, and returns when to be called again.
    pub(super) fn flush(
        &mut self,
        now: Instant,
        pool: &mut Pool,
        wakeups: &mut Q::Wakeups,
    ) -> Option<Instant> {
        let dhcp_due = |iface: &mut Self| iface.dhcp.as_mut().and_then(|dhcp| dhcp.deadline(now));
        if dhcp_due(self).is_some_and(|due| due <= now) {
            self.run_dhcp(now, None, pool);
        }
        let is_done = self.transmitter.flush(pool, wakeups) && self.blocked.is_empty();
        let retry = (!is_done).then_some(now);
        let deadlines = [retry, self.neighbours.deadline(), dhcp_due(self)];
        let earliest = deadlines.into_iter().flatten().min();
        earliest.map(|due| due.max(now + RETRY))
    }
}
