//! Frames from the kernel and from endpoints: may the sender send this, and where does it go?

use std::net::IpAddr;

use nix::errno::Errno;
use usnet_packet::{
    Content, IcmpErrorKind, Ip, Neighbour, NeighbourKind, Packet, TcpFlags, Transport, Tuple,
    is_group, is_peer, protocol,
};
use usnet_packet::{Frame, Offload, TransportChecksum};

use super::allowance::Extra;
use super::claims::{Found, Holder, Scope};
use super::judge::{Arrival, Case, Decision};
use super::{
    Direction, DropReason, EndpointId, Flow, ForwardReason, Link, Rights, Switch, Verdict,
};

/// The least payload in the pieces of an endpoint's large segment, as Linux's `tcp_min_snd_mss`.
/// It bounds the work that one frame can cause. Less than the second, which is IPv4's default less
/// TCP's options, counts against an allowance.
const MIN_SEGMENT_SIZE: u16 = 48;
pub(super) const COMMON_SEGMENT_SIZE: u16 = 496;
/// Where Linux's ephemeral ports begin by default, in a container too.
const FIRST_EPHEMERAL: u16 = 32_768;

impl Switch {
    /// Checks the addresses that an endpoint's frame speaks in the name of.
    #[inline]
    pub(super) fn check_sender(
        &mut self,
        at: Arrival,
        sender: EndpointId,
        packet: &Packet,
        frame: &Frame,
    ) -> Result<(), DropReason> {
        check_offload(frame, packet)?;
        if let Offload::Segments(_, size) = frame.offload
            && size.get() < COMMON_SEGMENT_SIZE
        {
            self.charge(
                at,
                Extra::TinySegments,
                frame.len() / usize::from(size.get()),
            )?;
        }
        let is_station = !self.interfaces[at.interface.0]
            .macs
            .contains(&packet.source_mac);
        let honest = match &packet.content {
            Content::Ip(ip) if is_station => self.is_vacant(at, ip.source),
            Content::Ip(ip) => {
                self.host.has(ip.source) || self.endpoint(sender).rights.may_own(ip.source)
            }
            Content::Neighbour(neighbour) => {
                let names_itself = neighbour.mac.is_none_or(|mac| mac == packet.source_mac);
                names_itself
                    && match is_station {
                        true => self.is_vacant(at, neighbour.address),
                        false => self.speaks_for_itself(at, sender, neighbour, frame),
                    }
            }
            _ => true,
        };
        (honest && (!is_station || self.register_station(at, sender, packet)))
            .then_some(())
            .ok_or(DropReason::Spoofed)
    }

    /// Whether no other stack here has the address.
    fn is_vacant(&self, at: Arrival, address: IpAddr) -> bool {
        let mut owners = self.interfaces[at.interface.0].claims.owners(address);
        (is_peer(address) || address.is_unspecified())
            && !self.host.has(address)
            && owners.all(|owner| owner == at.from)
    }

    /// Root's endpoint that sends from an Ethernet address of its own is a host of its own, and
    /// gets all frames for that address.
    fn register_station(&mut self, at: Arrival, sender: EndpointId, packet: &Packet) -> bool {
        let (mac, root) = (packet.source_mac, self.endpoint(sender).rights.user == 0);
        if self.interfaces[at.interface.0].station(mac).is_none() && root && !is_group(mac) {
            self.new_station = Some((at.interface, mac, sender));
            self.add_endpoint_mac((at.interface, mac, sender));
        }
        self.interfaces[at.interface.0].station(mac) == Some(at.from)
    }

    /// Whether the message says only that an address which the endpoint uses is here.
    fn speaks_for_itself(
        &self,
        at: Arrival,
        sender: EndpointId,
        neighbour: &Neighbour,
        frame: &[u8],
    ) -> bool {
        let (rights, claims) = (&self.endpoint(sender).rights, self.claims(at.interface));
        let uses = |address| {
            self.host.has(address)
                || claims.owners(address).any(|owner| owner == at.from)
                || (rights.learns_flows && rights.may_own(address) && self.is_vacant(at, address))
        };
        // An advertisement has a source address beside the one that it is about.
        let source = frame.get(22..).and_then(<[u8]>::first_chunk::<16>);
        let source = source.filter(|_| neighbour.address.is_ipv6());
        (neighbour.kind != NeighbourKind::Router || rights.user == 0)
            && uses(neighbour.address)
            && source.is_none_or(|&source| uses(source.into()))
    }

    /// To the wire, unless it is for another stack on this host.
    #[inline]
    pub(super) fn judge_local(&mut self, case: Case<'_>) -> Result<Decision, DropReason> {
        let Case { at, packet, ip, .. } = case;
        let interface = &mut self.interfaces[at.interface.0];
        let request = ip
            .dhcp(case.frame)
            .filter(|dhcp| dhcp.is_request && at.from == Link::Host);
        if let Some(request) = request {
            interface.expect_reply(request, at.now);
        } else if let Some(decision) = match at.from {
            Link::Endpoint(sender) if interface.station(packet.source_mac) == Some(at.from) => {
                self.send_from_service(case, sender)?
            }
            _ => self.check_tuple(case)?,
        } {
            return Ok(decision);
        }
        let (interface, to) = (&self.interfaces[at.interface.0], packet.destination_mac);
        if is_group(to) {
            self.spread(case).map(Decision::Verdict)
        } else if interface.macs.contains(&to) || interface.station(to).is_some() {
            self.deliver(case)
        } else {
            Ok(case.forward(Link::Nic, ForwardReason::Outgoing))
        }
    }

    /// A stack sends on its flows and claims and, if it learns, on what nobody has. Returns a
    /// decision unless the packet may simply go on.
    #[inline]
    fn check_tuple(&mut self, case: Case<'_>) -> Result<Option<Decision>, DropReason> {
        let Case { at, ip, frame, .. } = case;
        let tuple = ip.outbound();
        // A reset, an error or an echo reply is itself an answer, and opens nothing.
        let (has_flows, opens, expects_answer) = match ip.transport {
            Transport::Tcp(flags) => (true, flags.is_initial_syn(), !flags.has(TcpFlags::RST)),
            Transport::EchoReply | Transport::Icmp => (false, false, false),
            _ => (true, false, true),
        };
        let slot = has_flows.then(|| self.flow_of(&tuple, at)).flatten();
        if let Some(slot) = slot.filter(|&slot| self.flows[slot].owner == at.from) {
            if opens
                && self.flows[slot].is_closed()
                && let Some(asking) = self.ask_for_learner(case)?
            {
                return Ok(Some(asking));
            }
            self.flows[slot].send(ip, frame, at.now);
            return Ok(None);
        }
        let found = self.lookup(at.interface, &tuple);
        let held = found.and_then(|found| {
            found
                .held_by(at.from)
                .or_else(|| self.beside(at, &tuple, found))
        });
        let for_port = found.is_some_and(|found| found.scope == Scope::Port);
        let shares = held.is_some_and(|held| held.share.is_some());
        let settling = || self.interfaces[at.interface.0].is_settling(at.now);
        if let Some(flow) = slot.map(|slot| &self.flows[slot]) {
            // One that is only unanswered may be a connection that is being made.
            let yields = opens && (flow.is_closed() || (held.is_some() && !flow.is_established()));
            yields.then_some(()).ok_or(DropReason::Spoofed)?;
        }
        let (user, learns) = match (at.from, held) {
            // After a restart, the first to share the port again gets the others' segments.
            (_, Some(_)) if shares && !expects_answer && settling() => {
                return Err(DropReason::Unsolicited);
            }
            (Link::Host, Some(_)) => (0, !for_port),
            (Link::Endpoint(sender), Some(_)) => {
                slot.inspect(|&ended| self.flows.remove(ended));
                return self.send_from_service(case, sender);
            }
            (Link::Host, None) if self.has_connection(&tuple, at.now) && for_port => {
                return Err(DropReason::Spoofed);
            }
            // NAT keeps a container's port with no regard for the host's sockets. So where that may be
            // chance, a new connection gets its own tuple.
            (Link::Host, None) if !for_port || (opens && tuple.local_port >= FIRST_EPHEMERAL) => {
                (0, true)
            }
            (Link::Host, None) if self.host.is_group(ip.destination) => {
                return Err(DropReason::Looped);
            }
            (Link::Endpoint(_), None) if self.refuses_its_own(case) => return Ok(None),
            (Link::Endpoint(sender), None) if found.is_none() => {
                let Rights {
                    learns_flows: learns,
                    user,
                    ..
                } = self.endpoint(sender).rights;
                if learns && let Some(asking) = self.ask_for_learner(case)? {
                    return Ok(Some(asking));
                }
                match (learns, user, ip.transport) {
                    (true, 0, _) | (true, _, Transport::EchoRequest) => (user, true),
                    (true, _, Transport::Tcp(_) | Transport::Udp) if expects_answer => {
                        slot.inspect(|&ended| self.flows.remove(ended));
                        return Ok(Some(Decision::Verdict(Verdict::AuthoriseBind(tuple))));
                    }
                    _ => return Err(DropReason::Spoofed),
                }
            }
            _ => return Err(DropReason::Spoofed),
        };
        slot.inspect(|&ended| self.flows.remove(ended));
        if learns && expects_answer && is_peer(ip.destination) {
            let mut flow = Flow::new(at.from, user, at.interface, at.now);
            flow.send(ip, frame, at.now);
            if self.flows.add(tuple, flow, at.now).is_none() && held.is_none() {
                return Err(DropReason::FlowTableFull);
            }
        }
        Ok(None)
    }

    /// The output rules are also for an endpoint that sends without a claim. NAT is not, so a packet
    /// that it would change is refused.
    fn ask_for_learner(&mut self, case: Case<'_>) -> Result<Option<Decision>, DropReason> {
        if case.at.from == Link::Host {
            return Ok(None);
        }
        match self.query(case, Direction::Outbound, None, Some(case.at.from)) {
            Some(query) => {
                self.charge(case.at, Extra::Questions, 1)?;
                Ok(Some(Decision::Verdict(Verdict::AskFirewall(query))))
            }
            None if self.tuple_on_wire(&case.ip.outbound()).is_some() => {
                Err(DropReason::HostFirewall)
            }
            None => Ok(None),
        }
    }

    /// The sender's wider claim on a UDP port that it shares with those who were `found`.
    #[cold]
    fn beside(&self, at: Arrival, tuple: &Tuple, found: Found<'_>) -> Option<Holder> {
        let (claims, narrower) = (self.claims(at.interface), found.holders[0]);
        let mut wider = claims.covering(tuple, self.host.has(tuple.local));
        wider
            .find_map(|wider| wider.held_by(at.from))
            .filter(|own| {
                tuple.protocol == protocol::UDP
                    && own.user == narrower.user
                    && own.share.and(narrower.share).is_some()
            })
    }

    /// Whether this says that nobody takes a datagram which came to the sender's own port.
    fn refuses_its_own(&self, Case { at, ip, frame, .. }: Case<'_>) -> bool {
        ip.icmp_error(frame).is_some_and(|complaint| {
            let tuple = complaint.tuple.reversed();
            let found = self.lookup(at.interface, &tuple);
            complaint.kind == IcmpErrorKind::Undeliverable(Errno::ECONNREFUSED)
                && (tuple.protocol, tuple.local) == (protocol::UDP, ip.source)
                && found.is_some_and(|found| found.held_by(at.from).is_some())
        })
    }
}

/// A checksum that is filled in later may land only in the checksum field. Anywhere else it would
/// rewrite a header after we had checked it.
#[inline]
fn check_offload(frame: &Frame, packet: &Packet) -> Result<(), DropReason> {
    let place = match frame.offload {
        Offload::Unverified | Offload::Verified | Offload::Reassembled { .. } => return Ok(()),
        Offload::Partial(place) => place,
        Offload::Segments(place, size) if size.get() >= MIN_SEGMENT_SIZE => place,
        _ => return Err(DropReason::BadOffload),
    };
    match &packet.content {
        Content::Ip(ip) if is_checksum_place(place, ip, frame) => Ok(()),
        _ => Err(DropReason::BadOffload),
    }
}

#[inline(always)]
pub(super) fn is_checksum_place(place: TransportChecksum, ip: &Ip, frame: &[u8]) -> bool {
    ip.checksum_location() == Some(place) && ip.segment().end == frame.len()
}
