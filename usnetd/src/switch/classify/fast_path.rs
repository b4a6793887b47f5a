//! Classifies nearly all traffic without the general parser or a search of the claims. It takes TCP
//! and UDP without IP options, to or from the wire, if the packet belongs to a known flow or
//! connection, or is on a port that only the kernel holds.
//!
//! The fast path only forwards or hands off. For any other frame it returns `None` without having
//! tracked it, and the slow path decides. The fuzzer checks that both give the same verdicts.

use usnet_packet::{Frame, Ip, Mac, Offload, Side, TcpFlags, Transport, Tuple, is_group, probe};

use super::anti_spoof::{MIN_COMMON_SEGMENT_SIZE, is_checksum_field};
use super::context::is_syn;
use crate::switch::connections::{Connections, Owner};
use crate::switch::flows::Flows;
use crate::switch::table::{Slot, Table};
use crate::switch::topology::Topology;
use crate::switch::workers::WorkerSelector;
use crate::switch::{Arrival, Direction, EndpointId, ForwardReason, Link, Verdict};

type Route = (Link, ForwardReason);

/// Borrows the switch's tables for one frame. Every method is inlined, so this never exists in
/// memory, and the code is compiled once for each IP version.
pub(crate) struct FastPath<'a> {
    pub(crate) at: Arrival,
    pub(crate) worker: &'a WorkerSelector,
    pub(crate) topology: &'a Topology,
    pub(crate) flows: &'a mut Flows,
    pub(crate) connections: &'a mut Connections,
}

impl FastPath<'_> {
    #[inline(always)]
    pub(crate) fn classify(self, frame: &Frame) -> Option<Verdict> {
        let bytes = &**frame;
        // The first byte of the EtherType.
        match bytes.get(12)? {
            0x08 => self.classify_ip(Ip::parse_fast::<true>(bytes)?, frame),
            _ => self.classify_ip(Ip::parse_fast::<false>(bytes)?, frame),
        }
    }

    #[inline(always)]
    fn classify_ip(self, parsed: Ip, frame: &Frame) -> Option<Verdict> {
        // `ip` points to a copy, so that `parsed` and the tuple stay in registers. Reading the
        // tuple back from memory would cause a store-forwarding stall.
        let (tuple, ip) = (parsed.inbound(), &{ parsed });
        let may_be_dhcp =
            ip.transport == Transport::Udp && matches!(ip.destination_port, 67 | 68 | 546 | 547);
        if may_be_dhcp || matches!(frame.offload, Offload::Reassembled { .. }) {
            return None;
        }
        let hash = self.topology.flow_hash(&tuple);
        if let Some(worker) = self.worker.hand_off_flow(hash) {
            return (!is_probe(self.at, ip, frame)).then_some(Verdict::HandOff(worker));
        }
        // The destination and source MAC addresses.
        let &macs = frame.as_chunks().0.first_chunk()?;
        let (to, reason) = match self.at.from {
            Link::Nic => self.inbound(tuple, ip, frame, macs[0])?,
            _ => self.outbound(tuple.reversed(), ip, frame, macs)?,
        };
        Some(Verdict::Forward { to, hash, reason })
    }

    #[inline(always)]
    fn inbound(self, tuple: Tuple, ip: &Ip, frame: &Frame, mac: Mac) -> Option<Route> {
        let (at, topology) = (self.at, self.topology);
        let (interface, host) = (&topology[at.interface], &topology.host);
        let is_for_host =
            interface.is_only_host_mac(mac) && host.has(tuple.local) && !host.is_group(tuple.local);
        if !is_for_host || !host.is_remote(tuple.remote) {
            return None;
        }
        let is_valid_for =
            |to| to != Link::Kernel || (topology.kernel_enabled && ip.validate(frame).is_ok());
        if let Some(slot) = self.flows.find(&tuple, Some(at.interface), at.now) {
            let flow = &mut self.flows.table[slot];
            // Only the slow path checks whether the flow of a kernel's UDP socket is stale.
            let belongs = !is_syn(ip)
                && !flow.is_kernel_udp_socket
                && is_valid_for(flow.owner)
                && flow.receive(ip, frame, at.now);
            return belongs.then_some((flow.owner, ForwardReason::Flow));
        }
        if let Some(slot) = self.connections.find(&tuple, at.now) {
            let owner = self.mid_stream_owner(slot, ip, Direction::Inbound)?;
            let connection = &mut self.connections.table[slot];
            let reason = match connection.relay {
                None => ForwardReason::Claim,
                Some(Side::Wire) => ForwardReason::Relay,
                Some(Side::Kernel) => return None,
            };
            connection.receive(ip, frame, at.now);
            return Some((Link::Endpoint(owner), reason));
        }
        let is_open = interface.claims.sole_holder(&tuple)? == Link::Kernel;
        (is_open && is_valid_for(Link::Kernel)).then_some((Link::Kernel, ForwardReason::Claim))
    }

    #[inline(always)]
    fn outbound(self, tuple: Tuple, ip: &Ip, frame: &Frame, macs: [Mac; 2]) -> Option<Route> {
        let (at, topology) = (self.at, self.topology);
        let (interface, [destination, source]) = (&topology[at.interface], macs);
        let may_send = match frame.offload {
            _ if at.from == Link::Kernel => topology.kernel_enabled,
            Offload::Segments(_, size) if size.get() < MIN_COMMON_SEGMENT_SIZE => false,
            Offload::Partial(checksum) | Offload::Segments(checksum, _) => {
                is_checksum_field(checksum, ip, frame)
            }
            _ => true,
        };
        let is_for_wire = !is_group(destination)
            && Link::towards(destination) == Link::Nic
            && !interface.is_local_mac(destination);
        let is_from_host = || interface.is_only_host_mac(source) && topology.host.has(tuple.local);
        if !may_send {
            return None;
        }
        if !(is_for_wire && is_from_host()) {
            return self.relay_to_kernel(&tuple, ip, frame, destination);
        }
        if at.from == Link::Kernel
            && self.connections.has_relayed()
            && let Some(slot) = self.connections.find(&tuple.reversed(), at.now)
        {
            return self.kernel_to_relay(slot, ip, frame);
        }
        if let Some(slot) = self.flows.find(&tuple, Some(at.interface), at.now) {
            let flow = &mut self.flows.table[slot];
            let belongs = flow.owner == at.from && !flow.is_kernel_udp_socket && !is_syn(ip);
            if !belongs || is_probe(at, ip, frame) {
                return None;
            }
            flow.send(ip, frame, at.now);
        } else if let Link::Endpoint(sender) = at.from {
            let slot = self.connections.find(&tuple, at.now)?;
            let owner = self.mid_stream_owner(slot, ip, Direction::Outbound)?;
            let connection = &mut self.connections.table[slot];
            if owner != sender || connection.is_translated {
                return None;
            }
            let reason = match connection.relay {
                None => ForwardReason::Outgoing,
                Some(Side::Wire) => ForwardReason::Relay,
                Some(Side::Kernel) => return None,
            };
            connection.send(ip, frame, at.now);
            return Some((Link::Nic, reason));
        } else if interface.claims.sole_holder(&tuple)? != at.from || is_probe(at, ip, frame) {
            return None;
        }
        Some((Link::Nic, ForwardReason::Outgoing))
    }

    #[inline(never)]
    fn kernel_to_relay(self, slot: Slot, ip: &Ip, frame: &Frame) -> Option<Route> {
        let owner = self.mid_stream_owner(slot, ip, Direction::Inbound)?;
        let leg = &mut self.connections.table[slot];
        if leg.relay != Some(Side::Kernel) || is_probe(self.at, ip, frame) {
            return None;
        }
        leg.receive(ip, frame, self.at.now);
        Some((Link::Endpoint(owner), ForwardReason::Relay))
    }

    #[inline(never)]
    fn relay_to_kernel(self, tuple: &Tuple, ip: &Ip, frame: &Frame, mac: Mac) -> Option<Route> {
        let slot = self.connections.find(tuple, self.at.now)?;
        let owner = self.mid_stream_owner(slot, ip, Direction::Outbound)?;
        let leg = &mut self.connections.table[slot];
        let is_valid = leg.relay == Some(Side::Kernel)
            && self.at.from == Link::Endpoint(owner)
            && self.topology[self.at.interface].is_host_mac(mac)
            && ip.validate(frame).is_ok();
        is_valid.then(|| {
            leg.send(ip, frame, self.at.now);
            (Link::Kernel, ForwardReason::Relay)
        })
    }

    /// The connection's owner, if the packet has no SYN, FIN or RST and needs no firewall query.
    #[inline(always)]
    fn mid_stream_owner(&self, slot: Slot, ip: &Ip, direction: Direction) -> Option<EndpointId> {
        let (at, connection) = (self.at, &self.connections.table[slot]);
        let control = TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST;
        let is_plain = !(matches!(ip.transport, Transport::Tcp(flags) if flags.has(control))
            || (self.topology.has_firewall && connection.needs_new_query(direction, at.now)));
        match connection.owner {
            Owner::Endpoint(id) if is_plain && connection.interface() == at.interface => Some(id),
            _ => None,
        }
    }
}

/// Whether this is one of our firewall probes, coming out of the kernel. The slow path must return it to
/// the worker that sent it, since NAT may have changed its hash. Callers check this last, so that frames
/// which take the slow path anyway do not pay for it.
#[inline(always)]
fn is_probe(at: Arrival, ip: &Ip, frame: &Frame) -> bool {
    at.from == Link::Kernel && probe::token_in(&frame[ip.segment()]).is_some()
}

/// Prefetches a batch's table entries, so that their cache misses overlap.
#[inline]
pub(crate) fn prefetch<V>(table: &Table<V>, from: Link, frames: &[Frame]) {
    #[inline(always)]
    fn tuple<const IPV4: bool>(from: Link, frame: &[u8]) -> Option<Tuple> {
        let tuple = Ip::parse_fast::<IPV4>(frame)?.inbound();
        Some(match from {
            Link::Nic => tuple,
            _ => tuple.reversed(),
        })
    }
    if table.exceeds_cache() && frames.len() > 1 {
        let bucket = |frame: &Frame| match tuple::<true>(from, frame) {
            Some(tuple) => table.bucket_to_search(&tuple),
            None => table.bucket_to_search(&tuple::<false>(from, frame)?),
        };
        table.prefetch(frames.iter().filter_map(bucket));
    }
}
