//! Handles the link's control traffic, and decides which datagrams are for us.

use smoltcp::time::Instant;
use usnet_packet::{Content, NeighbourKind, Packet, answer, is_group, is_interface_local, is_peer};

use super::{IpLayer, find};
use crate::counters::Counter;
use crate::ingress::IncomingDatagram;
use crate::ip::{TransmitQueue, dhcp};
use crate::path::{AddressType, Path};

/// The most ICMP "port unreachable" errors that are sent in a second.
const MAX_ERRORS: u32 = 100;

impl<Q: TransmitQueue> IpLayer<Q> {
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
}
