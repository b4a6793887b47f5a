//! From an IP packet to a frame in a queue: route, neighbour, Ethernet header and offloads.

mod datagrams;
mod dhcp;
mod groups;
mod link;
mod neighbours;
mod routes;
mod ways;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU16;

use smoltcp::time::Instant;
use usnet_devices::queue::{Transmit, Wakeup};
use usnet_packet::host::Interface;
use usnet_packet::host::{Addresses, Route, StaticNeighbour};
use usnet_packet::{
    Content, ETHERNET_HEADER_LEN, Mac, NeighbourKind, Packet, Tuple, is_peer, protocol,
};
use usnet_packet::{Offload, Pool, TransportChecksum, checksum};

use super::segment::{self, Header};
use crate::options::Marks;
pub(crate) use datagrams::Cast;
use datagrams::Datagrams;
pub(super) use datagrams::UDP_HEADER_LEN;
pub(super) use dhcp::CLIENT_PORT as DHCP_PORT;
use groups::Groups;
use link::Link;
pub(crate) use link::{Addressing, Subnets};
use routes::Routes;
pub(crate) use ways::OwnWay;
use ways::{find, route};

/// A connection's tuple, and the interface that it began on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) interface: u32,
    pub(crate) tuple: Tuple,
}

/// The sending side of all interfaces. A packet for one that is not there is lost.
#[derive(Default)]
pub(super) struct Wire {
    links: Vec<Link>,
    /// The connections that were in line for a link that is gone.
    stranded: Vec<Tuple>,
    /// The kernel's, as are the next two.
    addresses: Addresses,
    routes: Routes,
    fixed: BTreeMap<(u32, IpAddr), Mac>,
    groups: Groups,
    datagrams: Datagrams,
    /// Whether it answers for the host and its groups. Of several shards' wires only one does.
    speaks: bool,
    mtu_reduction: usize,
    pool: Pool,
}

impl Wire {
    pub(super) fn new(speaks: bool, mtu_reduction: usize) -> Self {
        Self {
            speaks,
            mtu_reduction,
            ..Self::default()
        }
    }

    /// Adds a link. One that was there before keeps its lease and its neighbours.
    pub(super) fn connect(
        &mut self,
        now: Instant,
        interface: Interface,
        addressing: Addressing,
        queue: Box<dyn Transmit>,
        seed: u64,
    ) {
        let mut earlier = self
            .links
            .extract_if(.., |link| link.interface.index == interface.index)
            .last();
        let blocked = earlier
            .as_mut()
            .map(|link| std::mem::take(&mut link.blocked));
        let same = |link: &Link| link.interface == interface && link.addressing == addressing;
        let mut link = earlier
            .filter(same)
            .unwrap_or_else(|| Link::new(interface, addressing, seed, now));
        link.blocked = blocked.unwrap_or_default();
        link.set_queue(Some(queue), &mut self.pool);
        self.links.push(link);
    }

    pub(super) fn disconnect(&mut self, interface: u32) {
        if let Some(link) = find(&mut self.links, interface) {
            link.set_queue(None, &mut self.pool);
        }
    }

    pub(super) fn alter(&mut self, interface: Interface) {
        if let Some(link) = find(&mut self.links, interface.index) {
            link.interface = interface;
        }
    }

    pub(super) fn remove(&mut self, interface: u32) {
        let gone = self
            .links
            .extract_if(.., |link| link.interface.index == interface);
        self.stranded.extend(gone.flat_map(|link| link.blocked));
    }

    pub(super) fn announce(&mut self) {
        for link in &mut self.links {
            link.announce(&mut self.pool);
        }
    }

    pub(super) fn set_tables(
        &mut self,
        addresses: Addresses,
        routes: &[Route],
        fixed: &[StaticNeighbour],
    ) {
        (self.addresses, self.routes) = (addresses, Routes::new(routes));
        self.fixed = fixed
            .iter()
            .map(|fixed| ((fixed.interface, fixed.address), fixed.mac))
            .collect();
    }

    pub(super) fn has_link(&mut self, interface: u32) -> bool {
        find(&mut self.links, interface).is_some()
    }

    /// The addresses of each link that has its own. There are none while it waits for its lease.
    pub(super) fn own(&self) -> impl Iterator<Item = &Vec<(IpAddr, u8)>> {
        let own = self.links.iter().filter_map(|link| link.own.as_ref());
        own.map(|(subnets, _)| &subnets.addresses)
    }

    /// Whether a segment without a connection is ours to answer. Without the switch, anything comes.
    pub(super) fn is_for_us(&mut self, path: &Path, mac: Mac) -> bool {
        find(&mut self.links, path.interface).is_some_and(|link| {
            let ours = |address| link.answers_for(address, &self.addresses.own);
            link.addressing == Addressing::Shared
                || (mac == link.interface.mac
                    && ours(path.tuple.local)
                    && is_peer(path.tuple.remote)
                    && !ours(path.tuple.remote))
        })
    }

    /// Takes a frame about neighbours, or for the DHCP client.
    pub(super) fn hear(&mut self, now: Instant, interface: u32, packet: &Packet, frame: &[u8]) {
        let Some(link) = find(&mut self.links, interface) else {
            return;
        };
        if let Content::Neighbour(neighbour) = &packet.content {
            let hosts = if self.speaks {
                &self.addresses.own[..]
            } else {
                &[]
            };
            link.hear_neighbour(now, packet, neighbour, hosts, &mut self.pool);
            if neighbour.kind != NeighbourKind::Advertisement || neighbour.address.is_ipv6() {
                return;
            }
        }
        link.run_dhcp(now, Some(frame), &mut self.pool);
    }

    /// The most payload that a segment can carry on the path's interface.
    pub(super) fn mss(&mut self, path: &Path) -> Option<usize> {
        let mtu = find(&mut self.links, path.interface)?.interface.mtu;
        Some(segment::mss_for(
            &path.tuple,
            mtu.saturating_sub(self.mtu_reduction),
        ))
    }

    pub(super) fn has_room(&mut self, interface: u32) -> bool {
        find(&mut self.links, interface).is_none_or(|link| link.send_backlog(&mut self.pool))
    }

    /// Puts a connection in line for a link that had no room.
    pub(super) fn block(&mut self, path: &Path) {
        match find(&mut self.links, path.interface) {
            Some(link) => link.blocked.push_back(path.tuple),
            None => self.stranded.push(path.tuple),
        }
    }

    /// The first in line for a link that has room now.
    pub(super) fn unblock(&mut self) -> Option<Tuple> {
        if let Some(stranded) = self.stranded.pop() {
            return Some(stranded);
        }
        let mut waiting = self
            .links
            .iter_mut()
            .filter(|link| !link.blocked.is_empty());
        waiting.find_map(|link| {
            link.send_backlog(&mut self.pool)
                .then(|| link.blocked.pop_front())?
        })
    }

    pub(super) fn send_header(&mut self, now: Instant, path: &Path, marks: Marks, header: &Header) {
        self.send(now, path, marks, header, [&[], &[]], 0);
    }

    /// Sends `payload`, which is in two parts, in segments of `mss` bytes.
    pub(super) fn send(
        &mut self,
        now: Instant,
        path: &Path,
        marks: Marks,
        header: &Header,
        payload: [&[u8]; 2],
        mss: usize,
    ) {
        let tuple = path.tuple;
        let Some((hop, link)) = route(&mut self.links, &self.routes, path, marks) else {
            return;
        };
        let start = ETHERNET_HEADER_LEN + segment::ip_header_len(&tuple);
        let len = payload[0].len() + payload[1].len();
        let mut frame = self.pool.take(start + header.header_len() + len);
        segment::write_headers(&tuple, marks, header, &mut frame[ETHERNET_HEADER_LEN..]);
        let (first, second) = frame[start + header.header_len()..].split_at_mut(payload[0].len());
        first.copy_from_slice(payload[0]);
        second.copy_from_slice(payload[1]);

        let place = TransportChecksum {
            start: start as u16,
            field: TransportChecksum::TCP_FIELD,
        };
        let partial = checksum::pseudo_header(
            tuple.local,
            tuple.remote,
            protocol::TCP,
            (frame.len() - start) as u16,
        );
        frame[start + usize::from(place.field)..][..2].copy_from_slice(&partial.to_be_bytes());
        // The MTU may have fallen since the connection began.
        let room =
            (link.interface.mtu + ETHERNET_HEADER_LEN).saturating_sub(start + header.header_len());
        let mss = mss.min(room);
        let large = NonZeroU16::new(mss as u16).filter(|_| len > mss);
        frame.offload = large.map_or(Offload::Partial(place), |mss| Offload::Segments(place, mss));

        link.send_by(now, hop, tuple, frame, &self.fixed, &mut self.pool);
    }

    /// Notes that the path's next hop may have gone, or changed its Ethernet address.
    pub(super) fn doubt(&mut self, now: Instant, path: &Path, marks: Marks) {
        if let Some((hop, link)) = route(&mut self.links, &self.routes, path, marks) {
            link.neighbours.doubt(now, hop);
        }
    }

    /// Asks again for the neighbours that have not answered. Returns the flows of those given up on.
    pub(super) fn ask_again(&mut self, now: Instant) -> Vec<Tuple> {
        let mut unreachable = Vec::new();
        for link in &mut self.links {
            link.ask_again(now, &mut unreachable, &mut self.pool);
        }
        unreachable
    }

    /// Sends all that can be sent, and returns when this should be called again at the latest.
    pub(super) fn flush(&mut self, now: Instant, doorbells: &mut Vec<Wakeup>) -> Option<Instant> {
        self.links
            .iter_mut()
            .filter_map(|link| link.flush(now, doorbells, &mut self.pool))
            .chain((!self.stranded.is_empty()).then_some(now))
            .min()
    }
}
