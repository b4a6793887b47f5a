//! One interface of the stack: its Ethernet header, ARP and neighbour discovery, and its DHCP
//! client.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::net::IpAddr;

use smoltcp::time::{Duration, Instant};
use usnet_packet::host::{Interface, NeighbourState, NextHop};
use usnet_packet::signal::{self, SWITCH_MAC};
use usnet_packet::{
    Content, Frame, Mac, Neighbour, NeighbourKind, Offload, Packet, Pool, Tuple, advertisement,
    is_peer, solicitation, write_ethernet_header,
};

use super::addresses::{Addressing, InterfaceAddresses};
use super::dhcp::DhcpClient;
use super::frames::SplitFrame;
use super::neighbours::{Expired, Neighbours, REACHABLE_TIME, RETRANS_TIMER};
use super::transmit::{TransmitQueue, Transmitter};

/// How soon a full transmit queue is tried again.
const RETRY: Duration = Duration::from_millis(1);
/// RFC 4861 §10.
const MAX_MULTICAST_SOLICIT: u8 = 3;
/// The kernel says when a neighbour has failed. This limit applies if it never does.
const MAX_REQUESTS_TO_KERNEL: u8 = 20;
/// The most neighbours that wait to be looked up in the kernel's table.
const MAX_NEIGHBOUR_QUERIES: usize = 4096;

/// Where a frame goes.
#[derive(Clone, Copy)]
pub(super) enum Via {
    /// To a neighbour, from this Ethernet address.
    Neighbour(NextHop, Mac),
    /// Through the switch to the kernel, which sends it on the device with this index.
    Kernel(u32),
}

pub(super) struct IpInterface<Q> {
    pub(super) interface: Interface,
    pub(super) addresses: InterfaceAddresses,
    pub(super) transmitter: Transmitter<Q>,
    /// The flows that wait for room in the transmit queue, each once.
    pub(super) blocked: VecDeque<Tuple>,
    pub(super) neighbours: Neighbours,
    /// The neighbours to look up in the kernel's table.
    pub(super) neighbour_queries: BTreeSet<NextHop>,
    /// The flows whose next hop the kernel has given up on.
    unreachable: Vec<Tuple>,
    dhcp: Option<Box<DhcpClient>>,
}

impl<Q> IpInterface<Q> {
    pub(super) fn index(&self) -> u32 {
        self.interface.index
    }

    pub(super) fn is_shared(&self) -> bool {
        self.addresses.addressing == Addressing::Shared
    }
}

impl<Q: TransmitQueue> IpInterface<Q> {
    pub(super) fn new(now: Instant, interface: Interface, addressing: Addressing) -> Self {
        Self {
            dhcp: (addressing == Addressing::Dhcp)
                .then(|| Box::new(DhcpClient::new(now, interface.mac))),
            addresses: InterfaceAddresses::new(interface.index, addressing),
            interface,
            transmitter: Transmitter::new(),
            blocked: VecDeque::new(),
            neighbours: Neighbours::default(),
            neighbour_queries: BTreeSet::new(),
            unreachable: Vec::new(),
        }
    }

    /// Whether a unicast packet without a connection is ours to answer. With [`Addressing::Shared`]
    /// the switch has checked that; otherwise any frame may arrive.
    pub(super) fn is_for_us(&self, tuple: &Tuple, destination_mac: Mac) -> bool {
        self.is_shared()
            || (destination_mac == self.interface.mac
                && self.addresses.accepts(tuple.local)
                && is_peer(tuple.remote)
                && !self.addresses.accepts(tuple.remote))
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
        let hop = (self.index(), neighbour.address);
        if let Some(mac) = neighbour.mac.filter(|_| !self.is_shared()) {
            match self.neighbours.mac_of(hop) {
                Some(known) if known != mac && !neighbour.overrides => {
                    self.neighbours.mark_stale(now, hop)
                }
                _ => self.learn(hop, mac, now + REACHABLE_TIME, pool),
            }
        }
    }

    /// Follows an entry of the kernel's neighbour table.
    pub(super) fn set_neighbour(
        &mut self,
        now: Instant,
        hop: NextHop,
        state: NeighbourState,
        pool: &mut Pool,
    ) {
        match state {
            NeighbourState::Permanent(mac) => self.learn(hop, mac, now + REACHABLE_TIME, pool),
            _ if !self.is_shared() => {}
            NeighbourState::Valid(mac) => self.learn(hop, mac, now + REACHABLE_TIME, pool),
            // We have just told the kernel that it is in use.
            NeighbourState::Stale(mac) if self.neighbours.is_pending(hop) => {
                self.learn(hop, mac, now + RETRANS_TIMER, pool)
            }
            NeighbourState::Stale(mac) => self.learn(hop, mac, now, pool),
            NeighbourState::Unknown => self.neighbours.forget(hop),
            NeighbourState::Failed => self.unreachable.extend(self.neighbours.give_up(hop, pool)),
        }
    }

    fn learn(&mut self, hop: NextHop, mac: Mac, stale_at: Instant, pool: &mut Pool) {
        for (_, mut frame) in self.neighbours.learn(hop, mac, stale_at) {
            frame[..6].copy_from_slice(&mac);
            self.send(frame, pool);
        }
    }

    /// Sends a frame of the flow `tuple`, or queues it until its next hop is resolved. `permanent` is
    /// that neighbour's Ethernet address, if the operator has set one.
    pub(super) fn send_via(
        &mut self,
        now: Instant,
        (via, permanent): (Via, Option<Mac>),
        tuple: Tuple,
        mut frame: SplitFrame<'_>,
        pool: &mut Pool,
    ) {
        let is_ipv4 = tuple.local.is_ipv4();
        let (source, destination) = match (via, permanent) {
            (Via::Kernel(device), _) => (signal::via_device(device), SWITCH_MAC),
            (Via::Neighbour(_, ours), Some(mac)) => (ours, mac),
            (Via::Neighbour(hop, ours), None) => {
                let (mac, must_solicit) = self.neighbours.resolve(now, hop, tuple.local, pool);
                if must_solicit {
                    self.solicit(tuple.local, hop, pool);
                }
                let Some(mac) = mac else {
                    let mut frame = frame.join();
                    write_ethernet_header(&mut frame, ours, Mac::default(), is_ipv4);
                    return self.neighbours.enqueue(hop, tuple, frame, pool);
                };
                (ours, mac)
            }
        };
        write_ethernet_header(frame.headers_mut(), source, destination, is_ipv4);
        self.transmitter.send(frame, self.interface.mtu, pool);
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

    /// Anyone may read the kernel's table, but only usnetd can make the kernel fill it.
    fn solicit(&mut self, source: IpAddr, hop @ (_, target): NextHop, pool: &mut Pool) {
        let request = if self.is_shared() {
            if self.neighbour_queries.len() < MAX_NEIGHBOUR_QUERIES {
                self.neighbour_queries.insert(hop);
            }
            Some(signal::resolve(hop, pool))
        } else {
            let source = self.addresses.solicitation_source(source, target);
            solicitation(self.interface.mac, source, target, pool)
        };
        request.into_iter().for_each(|it| self.send(it, pool));
    }

    /// Repeats the solicitations that are due, and returns the flows whose next hop is unreachable.
    pub(super) fn expire_neighbours(&mut self, now: Instant, pool: &mut Pool) -> Vec<Tuple> {
        let max = self
            .transmitter
            .queue
            .as_ref()
            .map(|_| match self.is_shared() {
                true => MAX_REQUESTS_TO_KERNEL,
                false => MAX_MULTICAST_SOLICIT,
            });
        while let Some(expired) = self.neighbours.pop_expired(now, max, pool) {
            match expired {
                Expired::Solicit(source, hop) => self.solicit(source, hop, pool),
                Expired::Unreachable(tuples) => self.unreachable.extend(tuples),
            }
        }
        mem::take(&mut self.unreachable)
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
            self.addresses.own = Some(lease);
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
        let is_done = self.transmitter.flush(pool, wakeups)
            && self.blocked.is_empty()
            && self.unreachable.is_empty();
        let retry = (!is_done).then_some(now);
        let deadlines = [retry, self.neighbours.deadline(), dhcp_due(self)];
        let earliest = deadlines.into_iter().flatten().min();
        earliest.map(|due| due.max(now + RETRY))
    }
}
