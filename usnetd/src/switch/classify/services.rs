//! Packets on the ports that endpoints have claimed: asks the host's firewall about each new
//! connection, tracks it, keeps it with one sharer of the port, and applies its NAT.

use usnet_packet::{Frame, Ip, TcpFlags, Transport, Tuple, nat, protocol};

use super::context::{Context, Decision, is_reset, is_syn};
use super::host_firewall::HostFirewall;
use crate::switch::connections::{Connection, Connections, Owner};
use crate::switch::table::Slot;
use crate::switch::{Direction, DropReason, EndpointId, FirewallQuery, ForwardReason};
use crate::switch::{Holder, Link, Seconds, Translation, Verdict};

/// A service is an endpoint on its claimed ports. This borrows the two tables that its packets use.
pub(crate) struct Services<'a> {
    connections: &'a mut Connections,
    firewall: &'a mut HostFirewall,
}

fn is_tracked(ip: &Ip) -> bool {
    matches!(ip.transport, Transport::Tcp(_) | Transport::Udp)
}

fn ask(query: FirewallQuery) -> Decision {
    Decision::Verdict(Verdict::AskFirewall(query))
}

impl<'a> Services<'a> {
    #[inline]
    pub(crate) fn new(connections: &'a mut Connections, firewall: &'a mut HostFirewall) -> Self {
        Self {
            connections,
            firewall,
        }
    }

    /// Delivers a packet to the holder that its claim has `picked`, unless another sharer of the
    /// port has the connection. The kernel applies its firewall and tracks connections itself.
    pub(super) fn deliver(&mut self, cx: &Context, picked: Holder) -> Decision {
        if picked.link == Link::Host {
            return cx.forward(Link::Host, ForwardReason::Claim);
        }
        let (tuple, now) = (cx.ip.inbound(), cx.at.now);
        let known = self.connections.find(&tuple, now);
        if let Some(query) = self.query(cx, Direction::Inbound, known, Some(picked.link)) {
            return ask(query);
        }
        // A SYN starts a new entry, unless the connection is live: then the SYN goes to the owner,
        // which sends a challenge ACK (RFC 5961 §4.2).
        let known = known.filter(|&slot| !is_syn(cx.ip) || self.connections[slot].is_live());
        let pinned = known.and_then(|slot| self.pinned_holder(cx, slot, &tuple));
        let holder = pinned.unwrap_or(picked);
        if let Link::Endpoint(id) = holder.link
            && is_tracked(cx.ip)
        {
            // After a restart, the sharer that really has the connection may not be attached yet.
            let is_guess =
                !is_syn(cx.ip) && holder.is_shared() && cx.interface().in_grace_period(now);
            let owner = match is_guess {
                true => Owner::Unknown,
                false => Owner::Endpoint(id),
            };
            self.track_inbound(cx, known, owner, holder.user);
        }
        cx.forward(holder.link, ForwardReason::Claim)
    }

    /// Decides on a packet that no flow or claim covers.
    pub(super) fn unclaimed(&mut self, cx: &Context) -> Result<Decision, DropReason> {
        let (ip, tuple) = (cx.ip, cx.ip.inbound());
        let known = self.connections.find(&tuple, cx.at.now);
        if let Some(slot) = known.filter(|&slot| self.connections[slot].owner == Owner::Dead)
            && let Some(segment) = ip.tcp(cx.frame).filter(|_| !is_syn(ip))
        {
            self.receive(cx, slot);
            let is_empty = segment.sequence == segment.end;
            let needs_reset = !is_empty || self.connections[slot].leaves_peer_waiting();
            return match needs_reset && !segment.flags.has(TcpFlags::RST) {
                true => Ok(Decision::Orphaned),
                false => Err(DropReason::Unsolicited),
            };
        }
        // The rules may redirect the packet to a claimed port, or forbid the switch's answer.
        if let Some(query) = self.query(cx, Direction::Inbound, known, None)
            && cx.interface().is_only_host_mac(cx.packet.destination_mac)
            && !is_reset(ip)
        {
            ip.validate(cx.frame)?;
            return Ok(ask(query));
        }
        Ok(Decision::Unclaimed)
    }

    /// Handles a packet from a port that `sender` holds. Returns `None` if it may go on as it is.
    pub(super) fn send(
        &mut self,
        cx: &Context,
        sender: EndpointId,
    ) -> Result<Option<Decision>, DropReason> {
        let (at, ip, tuple) = (cx.at, cx.ip, cx.ip.outbound());
        if !is_tracked(ip) {
            return Ok(None);
        }
        let known = self.connections.find(&tuple, at.now);
        // One sharer of a port must not take over or reset another's connection.
        if let Some(slot) = known
            && (self.pinned_holder(cx, slot, &tuple)).is_some_and(|holder| holder.link != at.from)
            && (is_reset(ip) || self.connections[slot].is_established())
        {
            return Err(DropReason::Spoofed);
        }
        if let Some(mut query) = self.query(cx, Direction::Outbound, known, Some(at.from)) {
            query.sender_verified = true;
            return Ok(Some(ask(query)));
        }
        // All sharers of a UDP port may send, and the claim's hash picks who gets the replies.
        let is_udp = ip.transport == Transport::Udp;
        let owner = match is_udp.then(|| cx.topology.receiver(at.interface, &tuple)) {
            Some(Some(Link::Endpoint(picked))) => picked,
            _ => sender,
        };
        let user = cx.topology[sender].rights.user;
        let new = || Connection::new(&tuple, Owner::Endpoint(owner), user, at.interface, at.now);
        let known = known.filter(|_| !is_syn(ip));
        let Some(slot) = known.or_else(|| self.connections.add(tuple, new())) else {
            // With a full table the connection works untracked, unless it needs NAT.
            return match self.translated_tuple(&tuple) {
                Some(_) => Err(DropReason::FlowTableFull),
                None => Ok(None),
            };
        };
        if !is_reset(ip) {
            self.connections.assign(slot, owner, user, at.interface);
        }
        self.apply_admission(slot, &tuple, at.now);
        let is_translated = self.connections[slot].is_translated;
        (self.connections).update(slot, &tuple, |entry| entry.send(ip, cx.frame, at.now));
        let translation = is_translated.then(|| self.connections.translation(&tuple));
        Ok(translation.flatten().map(Decision::Translate))
    }

    /// The output rules also apply to an endpoint that sends without a claim. It gets no
    /// connection that could hold a translation, so a packet that NAT would change is dropped.
    pub(super) fn query_without_claim(&self, cx: &Context) -> Result<Option<Decision>, DropReason> {
        let query = self.query(cx, Direction::Outbound, None, Some(cx.at.from));
        if query.is_none() && self.translated_tuple(&cx.ip.outbound()).is_some() {
            return Err(DropReason::HostFirewall);
        }
        Ok(query.map(ask))
    }

    /// What must be asked before `to` and other endpoints get a multicast or broadcast.
    pub(super) fn query_multicast(&mut self, cx: &Context, to: Link) -> Option<FirewallQuery> {
        if !self.firewall.is_active() || cx.ip.transport != Transport::Udp {
            return None;
        }
        let known = self.connections.find(&cx.ip.inbound(), cx.at.now);
        let query = self.query(cx, Direction::Inbound, known, Some(to));
        if query.is_none() {
            self.track_inbound(cx, known, Owner::Unknown, 0);
        }
        query
    }

    /// Tracks an inbound packet only if it has a connection already.
    pub(super) fn track_if_known(&mut self, cx: &Context) {
        if let Some(slot) = self.connections.find(&cx.ip.inbound(), cx.at.now) {
            self.receive(cx, slot);
        }
    }

    pub(super) fn has_connection(&self, tuple: &Tuple, now: Seconds) -> bool {
        self.connections.is_live(tuple, now)
    }

    /// The tuple on the wire, if the current admission or the connection has a translation.
    pub(super) fn translated_tuple(&self, tuple: &Tuple) -> Option<Tuple> {
        let translation = match self.firewall.admission_for(tuple) {
            Some(admission) => admission.translation,
            None => self.connections.translation(tuple),
        };
        Some(translation?.wire)
    }

    /// The tuple that an endpoint knows for this packet from the wire, if NAT makes it differ.
    /// A SYN is not translated: the firewall decides on each new connection afresh.
    #[inline]
    pub(super) fn tuple_behind_nat(&self, ip: &Ip, frame: &[u8], now: Seconds) -> Option<Tuple> {
        if !self.firewall.has_nat_aliases() || is_syn(ip) {
            return None;
        }
        let quoted = ip.icmp_error(frame).map(|error| error.tuple);
        let wire = quoted.unwrap_or(ip.inbound());
        let alias = self.firewall.nat_alias(&wire);
        alias.filter(|_| self.connections.find(&wire, now).is_none())
    }

    /// The inverse of [`Self::tuple_behind_nat`], for a packet that has been translated.
    pub(super) fn tuple_before_nat(&self, ip: &Ip, now: Seconds) -> Option<Tuple> {
        let tuple = ip.inbound();
        self.connections.find(&tuple, now).filter(|_| !is_syn(ip))?;
        Some(self.connections.translation(&tuple)?.wire)
    }

    fn query(
        &self,
        cx: &Context,
        direction: Direction,
        known: Option<Slot>,
        endpoint: Option<Link>,
    ) -> Option<FirewallQuery> {
        let known = known.map(|slot| &self.connections[slot]);
        self.firewall.query(cx, direction, known, endpoint)
    }

    /// The owner of a TCP connection, if it still holds a claim that covers the connection.
    fn pinned_holder(&self, cx: &Context, slot: Slot, tuple: &Tuple) -> Option<Holder> {
        match self.connections[slot].owner {
            Owner::Endpoint(owner) if tuple.protocol == protocol::TCP => {
                cx.claim_for(tuple)?.held_by(Link::Endpoint(owner))
            }
            _ => None,
        }
    }

    /// Tracks a peer's packet in the `known` connection, or in a new one for `owner`.
    fn track_inbound(&mut self, cx: &Context, known: Option<Slot>, owner: Owner, user: u32) {
        let (at, ip, tuple) = (cx.at, cx.ip, cx.ip.inbound());
        let new = || Connection::new(&tuple, owner, user, at.interface, at.now);
        let Some(slot) = known.or_else(|| self.connections.add(tuple, new())) else {
            return;
        };
        if let (Owner::Endpoint(id), Transport::Udp) = (owner, ip.transport) {
            self.connections.assign(slot, id, user, at.interface);
        }
        self.apply_admission(slot, &tuple, at.now);
        self.receive(cx, slot);
    }

    fn receive(&mut self, cx: &Context, slot: Slot) {
        let change = |entry: &mut Connection| entry.receive(cx.ip, cx.frame, cx.at.now);
        self.connections.update(slot, &cx.ip.inbound(), change);
    }

    fn apply_admission(&mut self, slot: Slot, tuple: &Tuple, now: Seconds) {
        if let Some(admission) = self.firewall.use_admission(tuple) {
            self.connections.admit(slot, &admission, now);
        }
    }
}

/// Applies NAT to an outgoing frame, and forwards it to the wire.
pub(super) fn translate(
    frame: &mut Frame,
    ip: &Ip,
    to: Translation,
) -> Result<Verdict, DropReason> {
    nat::rewrite(frame, ip, &to.wire)?;
    if let Some(mac) = to.next_hop {
        frame[..6].copy_from_slice(&mac);
    }
    Ok(Verdict::forward(
        Link::Nic,
        &to.wire,
        ForwardReason::Outgoing,
    ))
}
