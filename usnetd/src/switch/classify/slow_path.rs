//! The order of the steps for any frame: parse, pick the worker, reassemble, undo NAT, apply the
//! rules for the frame's source, and rewrite or replace the frame as they decide.

use usnet_packet::probe::ProbeResult;
use usnet_packet::signal::{self, SWITCH_MAC};
use usnet_packet::{Content, Fragment, Frame, Ip, Offload, Packet, Pool, ReassemblyOutcome};
use usnet_packet::{Side, Transport, Tuple, is_group, is_peer, nat};

use super::context::{Context, NextStep, is_syn};
use super::deliver::deliver;
use super::{
    Flooder, Fragments, Handover, anti_spoof, closed_port, fragments, from_endpoint, from_kernel,
    relay,
};
use crate::switch::connections::Connections;
use crate::switch::flows::Flows;
use crate::switch::parking::Parking;
use crate::switch::rate_limit::{UserLimits, Work};
use crate::switch::topology::Topology;
use crate::switch::verdict::{DropReason, ForwardReason, OrDrop, Verdict};
use crate::switch::workers::WorkerSelector;
use crate::switch::{Arrival, DeviceRoute, Direction, FirewallQuery, Link, Lookup, Translation};

/// Borrows the switch's tables for one frame.
pub(crate) struct SlowPath<'a> {
    pub(crate) at: Arrival,
    pub(crate) worker: &'a WorkerSelector,
    pub(crate) topology: &'a mut Topology,
    pub(crate) flows: &'a mut Flows,
    pub(crate) connections: &'a mut Connections,
    pub(crate) fragments: &'a mut Fragments,
    pub(crate) flooder: &'a mut Flooder,
    pub(crate) parking: &'a mut Parking,
    pub(crate) limits: &'a mut UserLimits,
    pub(crate) pool: &'a mut Pool,
}

impl SlowPath<'_> {
    #[inline]
    pub(crate) fn classify(&mut self, frame: &mut Frame) -> OrDrop {
        let from = self.at.from;
        match Packet::parse(frame) {
            Ok(packet) if let Some(verdict) = self.probe_result(&packet, frame) => Ok(verdict),
            _ if from == Link::Kernel && !self.topology.kernel_enabled => Err(DropReason::NoKernel),
            // Another worker has reassembled it and handed it off.
            _ if matches!(frame.offload, Offload::Reassembled { .. }) => self.reassembled(frame),
            Ok(packet)
                if let Some(worker) = self.worker.hand_off(self.topology, from, &packet, frame) =>
            {
                Ok(Verdict::HandOff(worker))
            }
            Ok(packet) => match &packet.content {
                Content::Fragment(fragment) => self.fragment(fragment, frame),
                _ => self.undo_nat_and_apply_rules(&packet, frame),
            },
            Err(error) => match signal::parse(frame) {
                Some((signal::Kind::Handover, tuple)) if self.is_from_named_stack() => {
                    match self.worker.hand_off_flow(self.topology.flow_hash(&tuple)) {
                        Some(worker) => Ok(Verdict::HandOff(worker)),
                        None => self.handover().signal(&tuple, frame),
                    }
                }
                _ if let Some(hop) = signal::parse_resolve(frame)
                    && self.is_from_named_stack()
                    && is_peer(hop.1) =>
                {
                    self.charge(Work::NeighbourMessages, 1)?;
                    Ok(Verdict::Resolve(hop))
                }
                _ => unparsable(from, error.into()),
            },
        }
    }

    fn is_from_named_stack(&self) -> bool {
        matches!(self.at.from, Link::Endpoint(id) if self.topology[id].rights.stack().is_some_and(|it| it.relay.is_none()))
    }

    fn handover(&mut self) -> Handover<'_> {
        Handover {
            at: self.at,
            topology: self.topology,
            connections: self.connections,
            parking: self.parking,
        }
    }

    /// Recognises a probe coming out of the kernel, or the kernel's reaction to one.
    #[inline]
    fn probe_result(&self, packet: &Packet, frame: &Frame) -> Option<Verdict> {
        let (Link::Kernel, Content::Ip(ip)) = (self.at.from, &packet.content) else {
            return None;
        };
        let result = ProbeResult::of(ip.source, ip.destination, ip.protocol, &frame[ip.segment()])?;
        Some(match self.worker.sender_of(self.topology, &result) {
            worker if worker == self.worker.index => Verdict::ProbeResult(result),
            worker => Verdict::HandOff(worker),
        })
    }

    #[cold]
    fn fragment(&mut self, fragment: &Fragment, frame: &mut Frame) -> OrDrop {
        match self.fragments.add(self.at, fragment, frame, self.pool) {
            ReassemblyOutcome::Waiting => Ok(Verdict::FragmentQueued),
            ReassemblyOutcome::Refused => Err(DropReason::BadFragment),
            ReassemblyOutcome::Whole(datagram) => {
                self.pool.recycle(std::mem::replace(frame, datagram));
                self.reassembled(frame)
            }
        }
    }

    #[cold]
    fn reassembled(&mut self, frame: &mut Frame) -> OrDrop {
        let from = self.at.from;
        let packet = match Packet::parse(frame) {
            Ok(packet) => packet,
            Err(error) => return unparsable(from, error.into()),
        };
        // Fragments must not carry further fragments, or neighbour discovery (RFC 6980 §5).
        let Content::Ip(ip) = &packet.content else {
            return unparsable(from, DropReason::BadFragment);
        };
        if let Some(worker) = self.worker.hand_off(self.topology, from, &packet, frame) {
            return Ok(Verdict::HandOff(worker));
        }
        let verdict = self.undo_nat_and_apply_rules(&packet, frame)?;
        // For a local stack the datagram stays whole where the link allows.
        let host = &self.topology.host;
        let stays_whole = match verdict {
            Verdict::Forward {
                to: Link::Kernel, ..
            } => host.accepts_oversized(ip.destination),
            Verdict::Forward { to, .. } => to != Link::Nic,
            Verdict::Flood => from == Link::Nic,
            _ => false,
        };
        fragments::set_fragment_size(frame, from, stays_whole);
        Ok(verdict)
    }

    /// Rewrites a packet from the wire to the tuple that its endpoint sees, and applies the rules. If
    /// the new tuple belongs to another worker, the packet is handed off instead.
    #[inline]
    fn undo_nat_and_apply_rules(&mut self, packet: &Packet, frame: &mut Frame) -> OrDrop {
        if let (Link::Nic, Content::Ip(ip)) = (self.at.from, &packet.content)
            && let Some(tuple) = self.tuple_behind_nat(ip, frame)
        {
            nat::rewrite(frame, ip, &tuple.reversed())?;
            return match self.worker.hand_off_flow(self.topology.flow_hash(&tuple)) {
                Some(worker) => Ok(Verdict::HandOff(worker)),
                None => self.apply_rules(&Packet::parse(frame)?, frame),
            };
        }
        self.apply_rules(packet, frame)
    }

    /// The tuple that an endpoint knows for this packet from the wire, if NAT makes it differ.
    /// A SYN is not translated: the firewall decides on each new connection afresh.
    #[inline]
    fn tuple_behind_nat(&self, ip: &Ip, frame: &[u8]) -> Option<Tuple> {
        let aliases = &self.connections.conntrack.nat_aliases;
        if aliases.is_empty() || is_syn(ip) {
            return None;
        }
        let quoted = ip.icmp_error(frame).map(|error| error.tuple);
        let wire = quoted.unwrap_or(ip.inbound());
        let alias = aliases.get(&wire).copied();
        alias.filter(|_| self.connections.find(&wire, self.at.now).is_none())
    }

    /// The inverse of [`Self::tuple_behind_nat`], for a packet that has been translated.
    fn tuple_before_nat(&self, ip: &Ip) -> Option<Tuple> {
        let known = self.connections.find(&ip.inbound(), self.at.now);
        let nat = self.connections.conntrack.translation(&ip.inbound())?;
        (known.is_some() && !is_syn(ip)).then_some(nat.wire)
    }

    #[inline]
    fn apply_rules(&mut self, packet: &Packet, frame: &mut Frame) -> OrDrop {
        let (at, mut packet) = (self.at, *packet);
        let packet = &mut packet;
        if let Link::Endpoint(sender) = at.from {
            if let Some(count) = anti_spoof::check_offload(packet, frame)? {
                self.charge(Work::TinySegments, count)?;
            }
            if packet.destination_mac == SWITCH_MAC {
                let (Content::Ip(ip), true) = (packet.content, self.is_from_named_stack()) else {
                    return Err(DropReason::Spoofed);
                };
                if packet.source_mac == SWITCH_MAC {
                    return self.handover().returned(sender, &ip, frame);
                }
                if let Some(lookup) = self.check_for_other_device(packet, &ip, frame)? {
                    return Ok(Verdict::LookUp(lookup));
                }
                // The remaining checks take it for the host's. The frame itself keeps the device.
                let host_mac = self.topology[at.interface].host_macs.first();
                packet.source_mac = *host_mac.ok_or(DropReason::Spoofed)?;
            }
            if self.topology[sender].rights.relay.is_none() {
                anti_spoof::check_addresses(self.topology, sender, packet, frame)?;
                anti_spoof::hide_virtual_address(self.topology, at, packet, frame, self.pool)?;
            } else if !matches!(packet.content, Content::Ip(_)) {
                return Err(DropReason::Spoofed);
            }
        } else if packet.destination_mac == SWITCH_MAC {
            // The kernel's hook would send it on another device.
            return unparsable(at.from, DropReason::Martian);
        }
        match &packet.content {
            Content::Ip(ip) => self.ip_packet(packet, ip, frame),
            // A pending checksum or segmentation would change the frame after it was validated.
            _ if at.from == Link::Nic
                && matches!(frame.offload, Offload::Partial(_) | Offload::Segments(..)) =>
            {
                Err(DropReason::BadOffload)
            }
            Content::Neighbour(message) => {
                self.charge(Work::NeighbourMessages, 1)?;
                let verdict = self.flooder.neighbour(self.topology, at, message.address)?;
                self.charge(Work::Copies, self.flooder.cost(frame))?;
                Ok(verdict)
            }
            // EAPOL is only for the supplicant on the kernel's stack.
            _ if at.from != Link::Nic => unparsable(at.from, DropReason::Ethertype),
            _ if !self.topology.kernel_enabled => Err(DropReason::NoKernel),
            _ => Ok(Verdict::unhashed(Link::Kernel, ForwardReason::LinkControl)),
        }
    }

    /// Checks a packet that [the kernel is to send](signal::via_device). Returns the lookup that must
    /// confirm its route first, if any.
    #[cold]
    fn check_for_other_device(
        &mut self,
        packet: &Packet,
        ip: &Ip,
        frame: &Frame,
    ) -> OrDrop<Option<Lookup>> {
        let (at, topology) = (self.at, &*self.topology);
        if !topology.kernel_enabled {
            return Err(DropReason::NoKernel);
        }
        ip.validate(frame)?;
        let is_to_peer = topology.host.has(ip.source) && topology.host.is_remote(ip.destination);
        let device = signal::parse_via_device(packet.source_mac).filter(|_| is_to_peer);
        let route = DeviceRoute {
            tuple: ip.outbound(),
            traffic_class: ip.traffic_class(frame),
            user: topology.user_of(at.from),
            device: device.ok_or(DropReason::Spoofed)?,
        };
        match topology.routes.contains(&route, at.now) {
            true => Ok(None),
            false if at.is_looked_up => Err(DropReason::HostFirewall),
            false => (self.charge(Work::FirewallQueries, 1)).map(|()| Some(Lookup::Route(route))),
        }
    }

    #[cold]
    fn park(&mut self, ip: &Ip, user: u32, frame: &Frame) -> OrDrop {
        if self.at.from != Link::Nic {
            return Err(DropReason::Unsolicited);
        }
        ip.validate(frame)?;
        self.parking.park(self.at, ip.destination_port, user, frame)
    }

    #[inline]
    fn ip_packet(&mut self, packet: &Packet, ip: &Ip, frame: &mut Frame) -> OrDrop {
        let (at, mac) = (self.at, packet.destination_mac);
        // DHCP replies do not mirror the request's addresses, so they are matched by transaction id.
        let dhcp = (at.from == Link::Kernel).then(|| ip.dhcp(frame)).flatten();
        let dhcp_request = dhcp.filter(|dhcp| dhcp.is_request);
        if let Some(request) = dhcp_request {
            self.topology[at.interface].note_dhcp_request(request, at.now);
        }
        let cx = &mut Context {
            at,
            topology: self.topology,
            flows: self.flows,
            connections: self.connections,
            packet,
            ip,
            frame,
        };
        let (host, from_wire) = (&cx.topology.host, at.from == Link::Nic);
        let next = match at.from {
            Link::Nic if host.is_martian(ip.source, ip.destination) => Err(DropReason::Martian),
            Link::Nic => relay::deliver_to_leg(cx, Side::Wire),
            Link::Kernel if dhcp_request.is_none() => from_kernel::check(cx),
            Link::Endpoint(sender) if let Some(side) = cx.topology[sender].rights.relay => {
                relay::from_relay(cx, sender, side).map(Some)
            }
            Link::Endpoint(sender) => from_endpoint::check(cx, sender),
            _ => Ok(None),
        };
        // The source is acceptable, so find the destination. Nothing from the wire goes back to it.
        let next = match next? {
            Some(next) => next,
            None if is_group(mac) || (from_wire && host.is_group(ip.destination)) => {
                NextStep::Verdict(self.flooder.multicast(cx, self.limits)?)
            }
            None if from_wire || cx.interface().is_local_mac(mac) => deliver(cx)?,
            None => cx.forward(Link::towards(mac), ForwardReason::Outgoing),
        };
        let next = match next {
            NextStep::ForRelay if self.parking.expected(at, &ip.inbound()).is_none() => {
                relay::from_peer(cx)?
            }
            other => other,
        };
        match next {
            NextStep::Verdict(Verdict::Forward { to, .. }) if to == at.from => {
                Err(DropReason::Unsolicited)
            }
            NextStep::Verdict(Verdict::AskFirewall(query)) => self.ask_firewall(query, ip, frame),
            NextStep::Verdict(verdict) => Ok(verdict),
            NextStep::Translate(nat) => translate(self.topology, frame, ip, nat),
            NextStep::Orphaned => self.answer(packet, ip, frame),
            NextStep::Taken => {
                let taken = signal::build(signal::Kind::Taken, &ip.outbound(), &[], self.pool);
                self.pool.recycle(std::mem::replace(frame, taken));
                Ok(self
                    .topology
                    .forward(at.from, &ip.outbound(), ForwardReason::Taken))
            }
            NextStep::Unclaimed | NextStep::ForRelay
                if is_syn(ip)
                    && host.has(ip.destination)
                    && let Some(user) = self.parking.expected(at, &ip.inbound()) =>
            {
                // A frame that is classified again would not get its NAT a second time.
                let is_translated = cx
                    .connections
                    .conntrack
                    .translated_tuple(&ip.inbound())
                    .is_some();
                match is_translated {
                    true => Err(DropReason::Unsolicited),
                    false => self.park(ip, user, frame),
                }
            }
            NextStep::Park { user } => self.park(ip, user, frame),
            NextStep::Unclaimed if closed_port::deserves_answer(cx) => {
                ip.validate(frame)?;
                let limit = &mut self.topology[at.interface].answer_limit;
                match limit.allow(ip.source, at.now) {
                    true => self.answer(packet, ip, frame),
                    false => Err(DropReason::Unsolicited),
                }
            }
            NextStep::Unclaimed | NextStep::ForRelay => Err(DropReason::Unsolicited),
        }
    }

    fn ask_firewall(&mut self, mut query: FirewallQuery, ip: &Ip, frame: &mut Frame) -> OrDrop {
        if query.direction == Direction::Outbound {
            self.charge(Work::FirewallQueries, 1)?;
        } else if self.at.from == Link::Nic
            && let Some(tuple) = self.tuple_before_nat(ip)
        {
            // Redo the NAT: the rules must be asked about the port that the peer has sent to.
            nat::rewrite(frame, ip, &tuple.reversed())?;
            query.tuple = tuple;
        }
        Ok(Verdict::AskFirewall(query))
    }

    /// Replaces the frame with its answer, from the address and port that the peer used before NAT.
    fn answer(&mut self, packet: &Packet, ip: &Ip, frame: &mut Frame) -> OrDrop {
        let mut answer = closed_port::answer(packet, ip, frame, self.pool);
        if let Some(wire) = self.connections.conntrack.translated_tuple(&ip.inbound())
            && let Content::Ip(answer_ip) = Packet::parse(&answer)?.content
        {
            nat::rewrite(&mut answer, &answer_ip, &wire)?;
        }
        self.pool.recycle(std::mem::replace(frame, answer));
        let refuses = ip.transport != Transport::EchoRequest;
        Ok(Verdict::Answer { refuses })
    }

    fn charge(&mut self, work: Work, amount: usize) -> OrDrop<()> {
        let user = self.topology.user_of(self.at.from);
        self.limits.charge(user, work, amount, self.at.now)
    }
}

/// A frame that the switch cannot read is dropped for `reason`, unless the kernel sent it.
pub(crate) fn unparsable(from: Link, reason: DropReason) -> OrDrop {
    match from {
        Link::Kernel => Ok(Verdict::unhashed(Link::Nic, ForwardReason::Outgoing)),
        _ => Err(reason),
    }
}

/// Applies NAT to an outgoing frame, and forwards it to the wire.
pub(crate) fn translate(
    topology: &Topology,
    frame: &mut Frame,
    ip: &Ip,
    to: Translation,
) -> OrDrop {
    let Translation { wire, next_hop } = to;
    nat::rewrite(frame, ip, &wire)?;
    let link = Link::towards(frame.first_chunk().copied().unwrap_or_default());
    if let (Link::Nic, Some(mac)) = (link, next_hop) {
        frame[..6].copy_from_slice(&mac);
    }
    Ok(topology.forward(link, &wire, ForwardReason::Outgoing))
}
