//! The verdict on the frames that make up nearly all traffic, without the general parser or a walk
//! of the claims: plain TCP and UDP between the wire and one stack that has the flow or the
//! connection, or the kernel on a port that it has to itself.
//!
//! It only ever forwards. Whatever it declines, having changed nothing, gets the full judgement, and
//! `hostile` checks that the two agree.

use usnet_packet::{Frame, Offload};
use usnet_packet::{Ip, Mac, TcpFlags, Transport, Tuple, is_group, probe};

use super::connections::{Connection, Owner};
use super::judge::Arrival;
use super::outbound::{COMMON_SEGMENT_SIZE, is_checksum_place};
use super::table::Table;
use super::{Direction, EndpointId, ForwardReason, InterfaceId, Link, Seconds, Switch, Verdict};

/// The connection's owner, if the packet neither opens nor closes it and needs no ruling.
#[inline(always)]
fn owner_in_mid_stream(
    connection: &Connection,
    at: Arrival,
    ip: &Ip,
    direction: Direction,
    is_asked: bool,
) -> Option<EndpointId> {
    let ends = TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST;
    let is_plain = !(matches!(ip.transport, Transport::Tcp(flags) if flags.has(ends))
        || (is_asked && connection.needs_asking_again(direction, at.now)));
    match connection.owner {
        Owner::Endpoint(owner) if is_plain && connection.interface() == at.interface => Some(owner),
        _ => None,
    }
}

/// Has the entries for a batch fetched from memory side by side, which judging would do one by one.
#[inline]
fn look_ahead<V>(table: &Table<V>, from: Link, frames: &[Frame]) {
    #[inline(always)]
    fn tuple<const IPV4: bool>(from: Link, frame: &[u8]) -> Option<Tuple> {
        let tuple = Ip::parse_fast::<IPV4>(frame)?.inbound();
        Some(if from == Link::Nic {
            tuple
        } else {
            tuple.reversed()
        })
    }
    if table.exceeds_cache() && frames.len() > 1 {
        let buckets = frames
            .iter()
            .filter_map(|frame| match tuple::<true>(from, frame) {
                Some(tuple) => table.likely_bucket(&tuple),
                None => table.likely_bucket(&tuple::<false>(from, frame)?),
            });
        table.fetch(buckets);
    }
}

impl Switch {
    /// As [`Self::classify`], where that is easy.
    #[inline(always)]
    pub fn fast_path(
        &mut self,
        interface: InterfaceId,
        from: Link,
        frame: &Frame,
        now: Seconds,
    ) -> Option<Verdict> {
        let (at, bytes) = (
            Arrival {
                interface,
                from,
                now,
            },
            &**frame,
        );
        match bytes.get(12)? {
            0x08 => self.cut_short(at, Ip::parse_fast::<true>(bytes)?, frame),
            _ => self.cut_short(at, Ip::parse_fast::<false>(bytes)?, frame),
        }
    }

    #[inline(always)]
    fn cut_short(&mut self, at: Arrival, parsed: Ip, frame: &Frame) -> Option<Verdict> {
        // Only the copy needs a place in memory. A tuple that is read back from there stalls the processor.
        let (tuple, ip) = (parsed.inbound(), &{ parsed });
        let may_be_dhcp =
            ip.transport == Transport::Udp && matches!(ip.destination_port, 67 | 68 | 546 | 547);
        (!may_be_dhcp && !matches!(frame.offload, Offload::Reassembled { .. })).then_some(())?;
        // A probe belongs to the worker that has asked, whatever NAT has made of its tuple.
        (at.from != Link::Host || probe::token_in(&frame[ip.segment()]).is_none()).then_some(())?;
        let hash = tuple.symmetric_hash();
        if let Some(worker) = self.other_worker_of(hash) {
            return Some(Verdict::HandOff(worker));
        }
        let &[destination, source] = frame.as_chunks().0.first_chunk()?;
        let (to, reason) = match at.from {
            Link::Nic => self.short_way_in(at, (tuple, ip), frame, destination)?,
            _ => self
                .short_way_out(at, (tuple.reversed(), ip), frame, [source, destination])
                .map(|()| (Link::Nic, ForwardReason::Outgoing))?,
        };
        Some(Verdict::Forward { to, hash, reason })
    }

    #[inline(always)]
    fn short_way_in(
        &mut self,
        at: Arrival,
        (tuple, ip): (Tuple, &Ip),
        frame: &Frame,
        mac: Mac,
    ) -> Option<(Link, ForwardReason)> {
        let interface = &mut self.interfaces[at.interface.0];
        let is_ours = interface.is_hosts(mac)
            && self.host.has(tuple.local)
            && !self.host.is_group(tuple.local);
        (is_ours && self.host.is_another(tuple.remote)).then_some(())?;
        let admits = |to| to != Link::Host || (self.settings.kernel && ip.validate(frame).is_ok());
        let Some(slot) = self.flows.find(&tuple, at.interface, at.now) else {
            if let Some(slot) = self.connections.find(&tuple, at.now) {
                let (connection, is_asked) = (&mut self.connections[slot], self.firewall.is_asked);
                let owner = owner_in_mid_stream(connection, at, ip, Direction::Inbound, is_asked)?;
                connection.receive(ip, frame, at.now);
                return Some((Link::Endpoint(owner), ForwardReason::Claim));
            }
            let is_open = interface.claims.sole_holder(&tuple)? == Link::Host;
            return (is_open && admits(Link::Host)).then_some((Link::Host, ForwardReason::Claim));
        };
        let flow = &mut self.flows[slot];
        let opens = matches!(ip.transport, Transport::Tcp(flags) if flags.is_initial_syn());
        let belongs =
            !opens && !flow.is_sockets && admits(flow.owner) && flow.receive(ip, frame, at.now);
        belongs.then_some((flow.owner, ForwardReason::Flow))
    }

    #[inline(always)]
    fn short_way_out(
        &mut self,
        at: Arrival,
        (tuple, ip): (Tuple, &Ip),
        frame: &Frame,
        [source, destination]: [Mac; 2],
    ) -> Option<()> {
        let interface = &mut self.interfaces[at.interface.0];
        let may_send = match frame.offload {
            _ if at.from == Link::Host => self.settings.kernel,
            Offload::Segments(_, size) if size.get() < COMMON_SEGMENT_SIZE => false,
            Offload::Partial(place) | Offload::Segments(place, _) => {
                is_checksum_place(place, ip, frame)
            }
            _ => true,
        };
        let stays = is_group(destination)
            || interface.macs.contains(&destination)
            || interface.station(destination).is_some();
        (may_send && !stays && interface.is_hosts(source) && self.host.has(tuple.local))
            .then_some(())?;
        let Some(slot) = self.flows.find(&tuple, at.interface, at.now) else {
            let Link::Endpoint(sender) = at.from else {
                return (interface.claims.sole_holder(&tuple)? == at.from).then_some(());
            };
            let (slot, is_asked) = (
                self.connections.find(&tuple, at.now)?,
                self.firewall.is_asked,
            );
            let connection = &mut self.connections[slot];
            let owner = owner_in_mid_stream(connection, at, ip, Direction::Outbound, is_asked)?;
            return (owner == sender && !connection.is_translated)
                .then(|| connection.send(ip, frame, at.now));
        };
        let flow = &mut self.flows[slot];
        let opens = matches!(ip.transport, Transport::Tcp(flags) if flags.is_initial_syn());
        (flow.owner == at.from && !flow.is_sockets && !opens).then(|| flow.send(ip, frame, at.now))
    }

    /// Brings the flows and connections of a batch into the processor's cache.
    #[inline]
    pub fn prefetch(&self, from: Link, frames: &[Frame]) {
        look_ahead(self.flows.table(), from, frames);
        if from != Link::Host {
            look_ahead(self.connections.table(), from, frames);
        }
    }
}
