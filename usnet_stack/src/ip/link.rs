//! One interface: its queue, its neighbours, and the addresses that it answers for.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr};

use smoltcp::time::{Duration, Instant};
use usnet_devices::queue::{Full, Transmit, Wakeup};
use usnet_packet::host::Addresses;
use usnet_packet::host::Interface;
use usnet_packet::{
    Cidr, Mac, Neighbour, NeighbourKind, Packet, Tuple, advertisement, solicitation,
    write_ethernet_header,
};
use usnet_packet::{Frame, Offload, Pool, offload};

use super::dhcp::Dhcp;
use super::neighbours::{Due, Neighbours};
use super::routes::Routes;

/// How soon a queue that was full is tried again.
const RETRY: Duration = Duration::from_millis(1);
/// The most frames kept for a full queue. Connections stop sending as soon as there is one, so
/// these are the pieces of one large segment, and replies.
const MAX_BACKLOG: usize = 2048;

/// Where an interface's addresses and routes come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Addressing {
    /// The host's. The kernel answers for them, and the switch gives us only what is ours.
    Shared,
    /// The host's, but the kernel does not hear this interface.
    Copied,
    Static(Subnets),
    Dhcp,
}

/// Addresses with their prefix lengths, and a gateway for each IP version that has one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Subnets {
    pub(crate) addresses: Vec<(IpAddr, u8)>,
    pub(crate) gateways: Vec<IpAddr>,
}

pub(super) struct Link {
    pub(super) interface: Interface,
    pub(super) addressing: Addressing,
    /// Without one, frames are lost.
    queue: Option<Box<dyn Transmit>>,
    pub(super) backlog: VecDeque<Frame>,
    /// The connections that wait for the backlog to go, each once.
    pub(super) blocked: VecDeque<Tuple>,
    pub(super) neighbours: Neighbours,
    /// Its own addresses and routes, unless it has the host's.
    pub(super) own: Option<(Subnets, Routes)>,
    dhcp: Option<Box<Dhcp>>,
    unflushed: bool,
}

impl Link {
    pub(super) fn new(
        interface: Interface,
        addressing: Addressing,
        seed: u64,
        now: Instant,
    ) -> Self {
        let own = match &addressing {
            Addressing::Shared | Addressing::Copied => None,
            Addressing::Static(subnets) => Some(subnets.clone()),
            Addressing::Dhcp => Some(Subnets::default()),
        };
        Self {
            own: own.map(|subnets| (subnets.clone(), Routes::of(interface.index, &subnets))),
            dhcp: (addressing == Addressing::Dhcp)
                .then(|| Box::new(Dhcp::new(interface.mac, seed, now))),
            interface,
            addressing,
            queue: None,
            backlog: VecDeque::new(),
            blocked: VecDeque::new(),
            neighbours: Neighbours::default(),
            unflushed: false,
        }
    }

    pub(super) fn set_queue(&mut self, queue: Option<Box<dyn Transmit>>, pool: &mut Pool) {
        self.queue = queue;
        self.announce(pool);
    }

    /// Tells the neighbours, and the switch, where our own addresses are now.
    pub(super) fn announce(&mut self, pool: &mut Pool) {
        for (address, _) in self
            .own
            .as_ref()
            .map_or(Vec::new(), |(subnets, _)| subnets.addresses.clone())
        {
            self.send(advertisement(self.interface.mac, address, None, pool), pool);
        }
    }

    /// Whether it is we who answer for `address` here. `hosts` are the host's addresses.
    pub(super) fn answers_for(&self, address: IpAddr, hosts: &[IpAddr]) -> bool {
        match &self.own {
            Some((subnets, _)) => subnets.addresses.iter().any(|&(own, _)| own == address),
            None => self.addressing == Addressing::Copied && hosts.contains(&address),
        }
    }

    /// Its own addresses, or else the host's.
    pub(super) fn addresses<'a>(&'a self, hosts: &'a Addresses) -> impl Iterator<Item = IpAddr> {
        let own = self.own.iter().flat_map(|(subnets, _)| &subnets.addresses);
        let hosts = hosts.own.iter().filter(|_| self.own.is_none());
        own.map(|(address, _)| address).chain(hosts).copied()
    }

    pub(super) fn is_broadcast(&self, address: Ipv4Addr, hosts: &Addresses) -> bool {
        // A subnet of two addresses has no broadcast (RFC 3021).
        let ends_it =
            |&(own, len): &(IpAddr, u8)| len < 31 && Cidr::new(own, len).broadcast() == address;
        address.is_broadcast()
            || match &self.own {
                Some((subnets, _)) => subnets.addresses.iter().any(ends_it),
                None => hosts.broadcast.contains(&address),
            }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.queue.is_some()
    }

    pub(super) fn hear_neighbour(
        &mut self,
        now: Instant,
        packet: &Packet,
        neighbour: &Neighbour,
        hosts: &[IpAddr],
        pool: &mut Pool,
    ) {
        if let NeighbourKind::Solicitation(target) = neighbour.kind
            && self.answers_for(target, hosts)
            && target != neighbour.address
        {
            let asker = (
                neighbour.mac.unwrap_or(packet.source_mac),
                neighbour.address,
            );
            self.send(
                advertisement(self.interface.mac, target, Some(asker), pool),
                pool,
            );
        }
        if let Some(mac) = neighbour.mac {
            for mut frame in self.neighbours.learn(now, neighbour.address, mac) {
                frame[..6].copy_from_slice(&mac);
                self.send(frame, pool);
            }
        }
    }

    /// Sends a frame of `tuple` to `hop`, once that has given its Ethernet address unless it is `fixed`.
    pub(super) fn send_by(
        &mut self,
        now: Instant,
        hop: IpAddr,
        tuple: Tuple,
        mut frame: Frame,
        fixed: &BTreeMap<(u32, IpAddr), Mac>,
        pool: &mut Pool,
    ) {
        let (mac, ask) = match fixed.get(&(self.interface.index, hop)) {
            Some(&fixed) => (Some(fixed), false),
            None => self.neighbours.resolve(now, hop, tuple.local, pool),
        };
        if ask {
            self.ask(tuple.local, hop, pool);
        }
        let ipv4 = tuple.local.is_ipv4();
        write_ethernet_header(
            &mut frame,
            self.interface.mac,
            mac.unwrap_or_default(),
            ipv4,
        );
        match mac {
            Some(_) => self.send(frame, pool),
            None => self.neighbours.hold(hop, tuple, frame, pool),
        }
    }

    fn ask(&mut self, source: IpAddr, hop: IpAddr, pool: &mut Pool) {
        if let Some(question) = solicitation(self.interface.mac, source, hop, pool) {
            self.send(question, pool);
        }
    }

    /// Repeats the questions that are due, and adds to `unreachable` the flows that wait in vain.
    pub(super) fn ask_again(
        &mut self,
        now: Instant,
        unreachable: &mut Vec<Tuple>,
        pool: &mut Pool,
    ) {
        while let Some(due) = self.neighbours.pop_due(now, self.is_connected(), pool) {
            match due {
                Due::Ask { source, hop } => self.ask(source, hop, pool),
                Due::Unreachable(tuples) => unreachable.extend(tuples),
            }
        }
    }

    /// Runs the DHCP client, if there is one, on an answer or an ARP reply.
    pub(super) fn run_dhcp(&mut self, now: Instant, frame: Option<&[u8]>, pool: &mut Pool) {
        let Some((frames, lease)) = self.dhcp.as_mut().map(|dhcp| dhcp.poll(now, frame)) else {
            return;
        };
        frames
            .iter()
            .for_each(|frame| self.send(pool.copy(frame, Offload::Unverified), pool));
        if let Some(subnets) =
            lease.filter(|lease| self.own.as_ref().is_none_or(|(old, _)| old != lease))
        {
            tracing::info!(
                "{}: the DHCP lease is now {:?}",
                self.interface.name,
                subnets.addresses
            );
            self.own = Some((subnets.clone(), Routes::of(self.interface.index, &subnets)));
            self.announce(pool);
        }
    }

    pub(super) fn send(&mut self, frame: Frame, pool: &mut Pool) {
        let Some(queue) = &mut self.queue else {
            return pool.recycle(frame);
        };
        self.unflushed = true;
        let mut capabilities = queue.capabilities();
        capabilities.mtu = self.interface.mtu;
        // A frame that fits no link is lost, as it would be on the way.
        let _ = offload::fit(frame, capabilities, pool, |frame, pool| {
            let refused = if self.backlog.is_empty() {
                queue.enqueue(frame, pool)
            } else {
                Err(Full(frame))
            };
            match refused {
                Ok(()) => {}
                Err(Full(frame)) if self.backlog.len() < MAX_BACKLOG => {
                    self.backlog.push_back(frame)
                }
                Err(Full(frame)) => pool.recycle(frame),
            }
        });
    }

    /// Returns whether the backlog is gone.
    pub(super) fn send_backlog(&mut self, pool: &mut Pool) -> bool {
        while let Some(frame) = self.backlog.pop_front() {
            match self.queue.as_mut() {
                None => pool.recycle(frame),
                Some(queue) => {
                    // Even a full queue may need flushes to empty.
                    self.unflushed = true;
                    if let Err(Full(frame)) = queue.enqueue(frame, pool) {
                        self.backlog.push_front(frame);
                        return false;
                    }
                }
            }
        }
        true
    }

    /// Sends all that can be sent, and returns when this should be called again at the latest.
    pub(super) fn flush(
        &mut self,
        now: Instant,
        doorbells: &mut Vec<Wakeup>,
        pool: &mut Pool,
    ) -> Option<Instant> {
        let lease_due = |link: &mut Self| link.dhcp.as_mut().and_then(|dhcp| dhcp.deadline(now));
        if lease_due(self).is_some_and(|due| due <= now) {
            self.run_dhcp(now, None, pool);
        }
        let all_queued = self.send_backlog(pool);
        if std::mem::take(&mut self.unflushed)
            && let Some(queue) = &mut self.queue
        {
            let flushed = queue.flush(pool);
            self.unflushed = flushed.unfinished;
            doorbells.extend(Some(flushed.wakeup).filter(Wakeup::is_owed));
        }
        let retry = (!all_queued || self.unflushed || !self.blocked.is_empty()).then_some(now);
        [retry, self.neighbours.deadline(), lease_due(self)]
            .into_iter()
            .flatten()
            .min()
            .map(|due| due.max(now + RETRY))
    }
}
