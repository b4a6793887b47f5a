//! Sends segments and datagrams: finds each one's interface and next hop, and fits it to the route.

use nix::errno::Errno;
use smoltcp::time::Instant;
use smoltcp::wire::TcpControl;
use usnet_packet::{Tuple, group_mac, ip_header_len, write_ethernet_header};

use super::IpLayer;
use crate::counters::Counter;
use crate::ingress::UDP_HEADER_LEN;
use crate::ip::frames::SplitFrame;
use crate::ip::interface::Via;
use crate::ip::routing::{Forwarding, query_for};
use crate::ip::{OutgoingSegment, TransmitQueue};
use crate::options::IpSettings;
use crate::path::{AddressType, Path};
use crate::segment;

/// IPv4's minimum MTU.
const MIN_MTU: usize = 68;

/// Why a packet cannot be sent.
enum Unrouted {
    /// The kernel has not been asked yet.
    Pending,
    /// It has no route, or none that we can follow.
    Unreachable,
}

impl<Q: TransmitQueue> IpLayer<Q> {
    /// How a packet leaves. A flow on the host's addresses follows the kernel's route, to any interface.
    #[inline]
    fn forwarding(
        &mut self,
        now: Instant,
        (path, kind): (&Path, AddressType),
        settings: IpSettings,
    ) -> Result<Forwarding, Unrouted> {
        let (ifaces, remote) = (&self.ifaces, path.tuple.remote);
        let position = ifaces.iter().position(|it| it.index() == path.interface);
        let found = match position.and_then(|it| ifaces[it].addresses.own.as_ref()) {
            _ if kind != AddressType::Unicast => {
                position.map(|it| Forwarding::direct(ifaces, it, remote))
            }
            Some(subnets) => (position.zip(subnets.next_hop(remote)))
                .map(|(position, hop)| Forwarding::direct(ifaces, position, hop)),
            None => {
                let answer = self.routes.get(now, query_for(path, settings));
                let route = answer.ok_or(Unrouted::Pending)?.ok();
                route.and_then(|route| Forwarding::of(ifaces, (path.interface, remote), &route))
            }
        };
        found.ok_or(Unrouted::Unreachable)
    }

    /// Whether the flow can send now. A packet without a route is sent, and lost.
    pub(crate) fn has_room(
        &mut self,
        now: Instant,
        to: (&Path, AddressType),
        settings: IpSettings,
    ) -> bool {
        match self.forwarding(now, to, settings) {
            Ok(it) => (self.ifaces[it.position].transmitter).drain_backlog(&mut self.pool),
            Err(reason) => matches!(reason, Unrouted::Unreachable),
        }
    }

    fn mss_within(&self, tuple: &Tuple, mtu: usize, advertised: Option<u16>) -> usize {
        let mss = segment::mss_for(tuple, mtu.saturating_sub(self.mtu_reduction));
        advertised.map_or(mss, |it| mss.min(it.into()).max(segment::MIN_MSS))
    }

    pub(in crate::ip) fn mss(&self, path: &Path) -> Option<usize> {
        let mtu = self.iface(path.interface)?.interface.mtu;
        let query = query_for(path, IpSettings::default());
        Some(match self.routes.peek(None, query) {
            Some(Ok(it)) => self.mss_within(&path.tuple, mtu.min(it.mtu), it.advertised_mss),
            _ => self.mss_within(&path.tuple, mtu, None),
        })
    }

    pub(in crate::ip) fn mark_next_hop_stale(
        &mut self,
        now: Instant,
        path: &Path,
        settings: IpSettings,
    ) {
        if let Ok(it) = self.forwarding(now, (path, AddressType::Unicast), settings) {
            let iface = &mut self.ifaces[it.position];
            if let Via::Neighbour(hop, _) = it.via {
                iface.neighbours.mark_stale(now, hop);
            }
            if iface.addresses.own.is_none() {
                self.routes.refresh(query_for(path, settings));
            }
        }
    }

    pub(in crate::ip) fn send_segment(
        &mut self,
        now: Instant,
        path: &Path,
        segment: &OutgoingSegment<'_>,
    ) {
        let (mut header, settings) = (*segment.header, segment.settings);
        let is_answer = header.control == TcpControl::Rst
            || (header.control == TcpControl::Syn && header.ack_number.is_some());
        let guess = is_answer.then(|| self.routes.route_under_flood(query_for(path, settings)));
        let flow = (path.interface, path.tuple.remote);
        let guess = (guess.flatten()).and_then(|route| Forwarding::of(&self.ifaces, flow, &route));
        let to = (path, AddressType::Unicast);
        let forwarding = match guess.map_or_else(|| self.forwarding(now, to, settings), Ok) {
            Ok(forwarding) => forwarding,
            Err(Unrouted::Pending) if segment.payload[0].is_empty() => {
                let query = query_for(path, settings);
                return self.routes.hold(query, (*path, header, settings));
            }
            Err(_) => return,
        };
        if let Some(mss) = &mut header.max_seg_size {
            let limit = self.mss_within(&path.tuple, forwarding.mtu, forwarding.advertised_mss);
            *mss = (*mss).min(limit as u16);
        }
        let segment = OutgoingSegment {
            header: &header,
            settings: settings.or_hop_limit(forwarding.hop_limit),
            ..*segment
        };
        let frame = segment.to_frame(&path.tuple, forwarding.mtu, &mut self.pool);
        self.send_unicast(now, &forwarding, path.tuple, frame);
    }

    #[inline]
    fn send_unicast(
        &mut self,
        now: Instant,
        forwarding: &Forwarding,
        tuple: Tuple,
        frame: SplitFrame<'_>,
    ) {
        let permanent = match forwarding.via {
            Via::Neighbour(hop, _) => self.permanent_neighbours.get(&hop).copied(),
            Via::Kernel(_) => None,
        };
        let (iface, via) = (&mut self.ifaces[forwarding.position], forwarding.via);
        iface.send_via(now, (via, permanent), tuple, frame, &mut self.pool);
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
        let Ok(forwarding) = self.forwarding(now, (path, kind), settings) else {
            return Ok(());
        };
        let (tuple, settings) = (path.tuple, settings.or_hop_limit(forwarding.hop_limit));
        let mut mtu = forwarding
            .mtu
            .saturating_sub(self.mtu_reduction)
            .max(MIN_MTU);
        if !dont_fragment {
            mtu = mtu.min(self.path_mtus.get(now, tuple.remote).unwrap_or(mtu));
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
            let mut frame = (self.datagrams).build(&tuple, settings, payload, mtu, &mut self.pool);
            match group {
                None => self.send_unicast(now, &forwarding, tuple, frame.into()),
                Some(group) => {
                    let iface = &mut self.ifaces[forwarding.position];
                    let (mac, is_ipv4) = (iface.interface.mac, tuple.local.is_ipv4());
                    write_ethernet_header(&mut frame, mac, group, is_ipv4);
                    iface.send(frame, &mut self.pool);
                }
            }
        }
        Ok(())
    }

    /// Registers a flow that had no room to send, to be returned by [`Self::pop_unblocked`].
    pub fn block(&mut self, now: Instant, to: (&Path, AddressType), settings: IpSettings) {
        let tuple = to.0.tuple;
        match self.forwarding(now, to, settings) {
            Ok(it) => self.ifaces[it.position].blocked.push_back(tuple),
            Err(Unrouted::Pending) => self.routes.blocked.push(tuple),
            Err(Unrouted::Unreachable) => self.unblocked.push(tuple),
        }
    }
}
