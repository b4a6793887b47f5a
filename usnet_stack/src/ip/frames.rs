//! UDP on the wire: whole or in fragments, to one host or to many.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::num::NonZeroU16;

use smoltcp::time::{Duration, Instant};
use usnet_packet::{
    Content, ETHERNET_HEADER_LEN, Ip, Mac, Packet, Tuple, answer, group_mac, is_group,
    is_interface_local, is_peer, protocol, write_ethernet_header,
};
use usnet_packet::{Frame, Offload, TransportChecksum, checksum};

use super::ways::{find, route};
use super::{Addressing, Path, Wire};
use crate::options::Marks;
use crate::stack::segment;

pub(in crate::stack) const UDP_HEADER_LEN: usize = 8;
/// How many narrow paths are remembered, and for how long (RFC 1191 §6.3).
const MAX_NARROW: usize = 1024;
const NARROW_FOR: Duration = Duration::from_secs(600);
/// The most datagrams in a second that draw a "port unreachable".
const MAX_REFUSALS: u32 = 100;

/// To how many hosts a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cast {
    Unicast,
    Broadcast,
    Multicast,
}

#[derive(Default)]
pub(super) struct Datagrams {
    /// The MTU towards each peer for which ICMP has lowered it, and until when that holds.
    narrow: BTreeMap<IpAddr, (usize, Instant)>,
    /// An identification is this plus a keyed hash of the peer (RFC 7739 §5.3).
    fragmented: u32,
    key: RandomState,
    /// The second, and how many there have been in it.
    refusals: (i64, u32),
}

impl Wire {
    pub(in crate::stack) fn send_datagram(
        &mut self,
        now: Instant,
        path: &Path,
        cast: Cast,
        marks: Marks,
        payload: &[u8],
    ) {
        let tuple = path.tuple;
        let way = match cast {
            Cast::Unicast => route(&mut self.links, &self.routes, path, marks),
            _ => find(&mut self.links, path.interface).map(|link| (tuple.remote, link)),
        };
        let Some((hop, link)) = way else {
            return;
        };
        let start = ETHERNET_HEADER_LEN + segment::ip_header_len(&tuple);
        let len = (UDP_HEADER_LEN + payload.len()) as u16;
        let mut frame = self.pool.take(start + usize::from(len));
        segment::write_ip_header(&tuple, marks, &mut frame[ETHERNET_HEADER_LEN..]);
        let partial = checksum::pseudo_header(tuple.local, tuple.remote, protocol::UDP, len);
        let header = [tuple.local_port, tuple.remote_port, len, partial].map(u16::to_be_bytes);
        frame[start..][..UDP_HEADER_LEN].copy_from_slice(header.as_flattened());
        frame[start + UDP_HEADER_LEN..].copy_from_slice(payload);

        let state = &mut self.datagrams;
        let narrow = state
            .narrow
            .get(&tuple.remote)
            .filter(|&&(_, until)| now < until);
        let mtu = link
            .interface
            .mtu
            .saturating_sub(self.mtu_reduction)
            .max(68);
        let mtu = narrow.map_or(mtu, |&(narrow, _)| narrow.min(mtu));
        frame.offload = if frame.len() <= ETHERNET_HEADER_LEN + mtu {
            let (start, field) = (start as u16, TransportChecksum::UDP_FIELD);
            Offload::Partial(TransportChecksum { start, field })
        } else {
            // A zero would mean that there is no checksum (RFC 768).
            let sum = NonZeroU16::new(!checksum::sum(&frame[start..])).unwrap_or(NonZeroU16::MAX);
            frame[start + 6..][..2].copy_from_slice(&sum.get().to_be_bytes());
            state.fragmented = state.fragmented.wrapping_add(1);
            Offload::Reassembled {
                size: NonZeroU16::new(mtu.min(0xffff) as u16),
                identification: state
                    .fragmented
                    .wrapping_add(state.key.hash_one(tuple.remote) as u32),
            }
        };
        let mac = match cast {
            Cast::Unicast => {
                return link.send_by(now, hop, tuple, frame, &self.fixed, &mut self.pool);
            }
            Cast::Broadcast => [0xff; 6],
            Cast::Multicast => group_mac(tuple.remote),
        };
        write_ethernet_header(&mut frame, link.interface.mac, mac, tuple.local.is_ipv4());
        link.send(frame, &mut self.pool);
    }

    /// Has datagrams for `peer` cut to `mtu`, or to what every path carries.
    pub(in crate::stack) fn narrow(&mut self, now: Instant, peer: IpAddr, mtu: usize) {
        let narrow = &mut self.datagrams.narrow;
        narrow.insert(
            peer,
            (
                mtu.max(if peer.is_ipv4() { 552 } else { 1280 }),
                now + NARROW_FOR,
            ),
        );
        if narrow.len() > MAX_NARROW
            && let Some((&oldest, _)) = narrow.iter().min_by_key(|(_, (_, until))| until)
        {
            narrow.remove(&oldest);
        }
    }

    pub(in crate::stack) fn is_broadcast(&self, address: IpAddr) -> bool {
        matches!(address, IpAddr::V4(address) if self.links.iter().any(|link| link.is_broadcast(address, &self.addresses)))
    }

    /// In which way a datagram is for us, if it is.
    pub(in crate::stack) fn hears(&mut self, path: &Path, mac: Mac) -> Option<Cast> {
        let (to, from) = (path.tuple.local, path.tuple.remote);
        let link = find(&mut self.links, path.interface)?;
        let cast = match to {
            _ if is_interface_local(to) && link.addressing != Addressing::Shared => return None,
            _ if to.is_multicast() => Cast::Multicast,
            IpAddr::V4(to) if link.is_broadcast(to, &self.addresses) => Cast::Broadcast,
            _ => return self.is_for_us(path, mac).then_some(Cast::Unicast),
        };
        // A DHCP client has no address yet.
        let is_sound = is_peer(from) || (from.is_ipv4() && from.is_unspecified());
        (is_sound && (cast == Cast::Broadcast || self.is_member(path.interface, to)))
            .then_some(cast)
    }

    /// Says that nobody has the port of the datagram in `frame`.
    pub(in crate::stack) fn refuse(
        &mut self,
        now: Instant,
        interface: u32,
        (packet, ip): (&Packet, &Ip),
        frame: &[u8],
    ) {
        let (second, count) = &mut self.datagrams.refusals;
        if std::mem::replace(second, now.secs()) != now.secs() {
            *count = 0;
        }
        if *count < MAX_REFUSALS
            && !is_group(packet.source_mac)
            && !is_group(packet.destination_mac)
            && let Some(link) = find(&mut self.links, interface)
        {
            *count += 1;
            let answer = answer::port_unreachable(packet, ip, frame, &mut self.pool);
            link.send(answer, &mut self.pool);
        }
    }

    /// Whether the kernel is on this interface too, with the switch between it and the wire.
    pub(in crate::stack) fn is_beside_kernel(&mut self, interface: u32) -> bool {
        find(&mut self.links, interface)
            .is_some_and(|link| link.addressing == Addressing::Shared && link.is_connected())
    }

    pub(in crate::stack) fn holds_datagrams(&self, port: Option<u16>) -> bool {
        let is_meant = |tuple: &Tuple| {
            tuple.protocol == protocol::UDP && port.is_none_or(|port| port == tuple.local_port)
        };
        let may_be_meant = |frame: &Frame| match Packet::parse(frame).map(|packet| packet.content) {
            Ok(Content::Ip(ip)) => is_meant(&ip.outbound()),
            other => matches!(other, Ok(Content::Fragment(_))),
        };
        self.links.iter().any(|link| {
            link.backlog.iter().any(may_be_meant) || link.neighbours.waiting().any(is_meant)
        })
    }
}
