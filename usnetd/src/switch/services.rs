//! Packets on the ports that endpoints have claimed: the host's firewall first, and then the table of connections.

use usnet_control::{Claim, Protocol};
use usnet_packet::{Frame, Pool};
use usnet_packet::{Mac, TcpFlags, Transport, Tuple, answer, protocol};

use super::allowance::Extra;
use super::connections::{Connection, Owner};
use super::firewall::Direction;
use super::judge::{Case, Decision};
use super::table::Slot;
use super::{
    DropReason, EndpointId, ForwardReason, Holder, InterfaceId, Link, Seconds, Switch, Verdict,
};

fn flags_of(case: Case<'_>) -> Option<TcpFlags> {
    match case.ip.transport {
        Transport::Tcp(flags) => Some(flags),
        _ => None,
    }
}

fn is_tracked(case: Case<'_>) -> bool {
    matches!(case.ip.transport, Transport::Tcp(_) | Transport::Udp)
}

impl Switch {
    /// Delivers a packet to the endpoint that a claim has `picked`, or to the sharer that has its connection.
    pub(super) fn deliver_to_service(&mut self, case: Case<'_>, picked: Holder) -> Decision {
        let (at, tuple) = (case.at, case.ip.inbound());
        let opens = flags_of(case).is_some_and(TcpFlags::is_initial_syn);
        let known = self.connections.find(&tuple, at.now);
        if let Some(query) = self.query(case, Direction::Inbound, known, Some(picked.link)) {
            return Decision::Verdict(Verdict::AskFirewall(query));
        }
        // It is for the connection's own stack to say whether that still lives (RFC 5961 §4.2).
        let known = known.filter(|&slot| {
            let connection = &self.connections[slot];
            !opens || (connection.is_established() && connection.owner != Owner::Dead)
        });
        let pinned = known.and_then(|slot| self.pinned_holder(slot, &tuple, at.interface));
        let holder = pinned.unwrap_or(picked);
        if let (Link::Endpoint(id), true) = (holder.link, is_tracked(case)) {
            // After a restart, a connection's sharer may not have attached yet.
            let is_sure = opens
                || holder.share.is_none()
                || !self.interfaces[at.interface.0].is_settling(at.now);
            let owner = if is_sure {
                Owner::Endpoint(id)
            } else {
                Owner::Unknown
            };
            self.note_arrival(case, known, owner, holder.user);
        }
        case.forward(holder.link, ForwardReason::Claim)
    }

    /// The owner of a TCP connection, if that holds the claim for it on this interface.
    fn pinned_holder(&self, slot: Slot, tuple: &Tuple, on: InterfaceId) -> Option<Holder> {
        let Owner::Endpoint(owner) = self.connections[slot].owner else {
            return None;
        };
        let found = self
            .lookup(on, tuple)
            .filter(|_| tuple.protocol == protocol::TCP)?;
        found.held_by(Link::Endpoint(owner))
    }

    /// Notes a peer's packet in its connection, which is made for `owner` if none is `known`.
    pub(super) fn note_arrival(
        &mut self,
        case: Case<'_>,
        known: Option<Slot>,
        owner: Owner,
        user: u32,
    ) {
        let (Case { at, ip, frame, .. }, tuple) = (case, case.ip.inbound());
        let new = || {
            Connection::new(
                owner,
                user,
                at.interface,
                tuple.protocol == protocol::TCP,
                at.now,
            )
        };
        let Some(slot) = known.or_else(|| self.connections.add(tuple, new())) else {
            return;
        };
        if let (Owner::Endpoint(id), Transport::Udp) = (owner, ip.transport) {
            self.connections.assign(slot, id, user, at.interface);
        }
        self.apply_admission(slot, &tuple, at.now);
        (self.connections).update(slot, &tuple, |it| it.receive(ip, frame, at.now));
    }

    /// Decides on a packet for which there is no claim. NAT may yet make it a service's.
    pub(super) fn judge_unclaimed(&mut self, case: Case<'_>) -> Result<Decision, DropReason> {
        let (Case { at, ip, frame, .. }, tuple) = (case, case.ip.inbound());
        let known = self.connections.find(&tuple, at.now);
        let is_dead = |&slot: &Slot| self.connections[slot].owner == Owner::Dead;
        if let Some((slot, segment)) = known.filter(is_dead).zip(ip.tcp(frame))
            && !segment.flags.is_initial_syn()
        {
            (self.connections).update(slot, &tuple, |it| it.receive(ip, frame, at.now));
            let is_bare = segment.sequence == segment.end;
            let needs_none = is_bare && !self.connections[slot].leaves_peer_waiting();
            return match needs_none || segment.flags.has(TcpFlags::RST) {
                true => Err(DropReason::Unsolicited),
                false => Ok(Decision::Orphaned),
            };
        }
        let is_for_host = self.interfaces[at.interface.0].is_hosts(case.packet.destination_mac);
        let is_reset = flags_of(case).is_some_and(|flags| flags.has(TcpFlags::RST));
        Ok(match self.query(case, Direction::Inbound, known, None) {
            Some(query) if is_for_host && !is_reset => {
                ip.validate(frame)?;
                Decision::Verdict(Verdict::AskFirewall(query))
            }
            _ => Decision::Unclaimed,
        })
    }

    /// Notes a packet that `sender` has the right to send. Returns a decision unless it may simply go on.
    pub(super) fn send_from_service(
        &mut self,
        case: Case<'_>,
        sender: EndpointId,
    ) -> Result<Option<Decision>, DropReason> {
        let (Case { at, ip, frame, .. }, tuple) = (case, case.ip.outbound());
        if !is_tracked(case) {
            return Ok(None);
        }
        let (flags, known) = (flags_of(case), self.connections.find(&tuple, at.now));
        let resets = flags.is_some_and(|flags| flags.has(TcpFlags::RST));
        if let Some(slot) = known
            && self
                .pinned_holder(slot, &tuple, at.interface)
                .is_some_and(|it| it.link != at.from)
            && (resets || self.connections[slot].is_established())
        {
            return Err(DropReason::Spoofed);
        }
        if let Some(mut query) = self.query(case, Direction::Outbound, known, Some(at.from)) {
            query.sender_verified = true;
            self.charge(at, Extra::Questions, 1)?;
            return Ok(Some(Decision::Verdict(Verdict::AskFirewall(query))));
        }
        let user = self.endpoint(sender).rights.user;
        // On a shared UDP port all may send, and a hash picks who gets the answers.
        let picked = flags
            .is_none()
            .then(|| self.lookup(at.interface, &tuple))
            .flatten();
        let owner = match picked.map(|found| found.pick(&tuple).link) {
            Some(Link::Endpoint(picked)) => picked,
            _ => sender,
        };
        let new = Connection::new(
            Owner::Endpoint(owner),
            user,
            at.interface,
            flags.is_some(),
            at.now,
        );
        let known = known.filter(|_| !flags.is_some_and(TcpFlags::is_initial_syn));
        let Some(slot) = known.or_else(|| self.connections.add(tuple, new)) else {
            return match self.tuple_on_wire(&tuple).is_some() {
                true => Err(DropReason::FlowTableFull),
                false => Ok(None),
            };
        };
        if !resets {
            self.connections.assign(slot, owner, user, at.interface);
        }
        self.apply_admission(slot, &tuple, at.now);
        let is_translated = self.connections[slot].is_translated;
        (self.connections).update(slot, &tuple, |it| it.send(ip, frame, at.now));
        let translation = is_translated.then(|| self.connections.translation(&tuple));
        Ok(translation.flatten().map(Decision::Translated))
    }

    /// Whether a service has an open connection with this tuple.
    pub(super) fn has_connection(&self, tuple: &Tuple, now: Seconds) -> bool {
        let connection = self
            .connections
            .find(tuple, now)
            .map(|slot| &self.connections[slot]);
        connection.is_some_and(|it| it.is_established() && it.owner != Owner::Dead)
    }

    /// Brings the connections that a `changed` claim covers, or else all, in line with the claims.
    pub(super) fn reconcile(&mut self, interface: InterfaceId, changed: Option<&Claim>) {
        let affected = match changed.and_then(only_tuple) {
            Some(tuple) => Vec::from_iter(self.connections.find(&tuple, 0).map(|it| (it, tuple))),
            None => self
                .connections
                .on_port(changed.and_then(|claim| claim.port)),
        };
        for (slot, tuple) in affected {
            let connection = &self.connections[slot];
            let is_stations = self.interfaces[interface.0]
                .station(connection.macs[0])
                .is_some();
            let Owner::Endpoint(owner) = connection.owner else {
                continue;
            };
            if connection.interface() != interface || is_stations {
                continue;
            }
            let found = self.lookup(interface, &tuple);
            let held = found.filter(|found| found.held_by(Link::Endpoint(owner)).is_some());
            match held.map(|found| found.pick(&tuple)) {
                None => self.connections.remove(slot),
                Some(Holder {
                    link: Link::Endpoint(id),
                    user,
                    ..
                }) if tuple.protocol == protocol::UDP => {
                    self.connections.assign(slot, id, user, interface);
                }
                Some(_) => {}
            }
        }
    }

    /// Whether [`Self::next_resets`] may have any.
    #[inline]
    pub fn has_resets_due(&self, now: Seconds) -> bool {
        self.connections.has_resets_due(now)
    }

    /// The resets for the next peer of a dead service, and where they go.
    pub fn next_resets(
        &mut self,
        now: Seconds,
        pool: &mut Pool,
    ) -> Option<(InterfaceId, Link, Vec<Frame>)> {
        let (tuple, connection) = self.connections.next_to_reset(now)?;
        let (interface, [source, next_hop]) = (connection.interface(), connection.macs);
        let translation = self.connections.translation(&tuple);
        let macs = [
            source,
            translation.and_then(|it| it.next_hop).unwrap_or(next_hop),
        ];
        let wire = self.connections.on_wire(&tuple);
        let resets = connection
            .reset_numbers()
            .map(|number| answer::abort(macs, &wire, number, pool));
        Some((
            interface,
            self.link_to(interface, macs[1], &wire, now),
            resets.collect(),
        ))
    }

    /// The link of a connection's peer, which may be another stack on this host.
    pub(super) fn link_to(&self, on: InterfaceId, mac: Mac, tuple: &Tuple, now: Seconds) -> Link {
        let (interface, theirs) = (&self.interfaces[on.0], tuple.reversed());
        let on_host = || {
            let flow = self.flows.peek(&theirs, on, now).map(|flow| flow.owner);
            flow.or_else(|| Some(self.lookup(on, &theirs)?.pick(&theirs).link))
        };
        let local = interface
            .station(mac)
            .or_else(|| interface.is_hosts(mac).then(on_host)?);
        local.unwrap_or(Link::Nic)
    }
}

/// The tuple of a claim that is for just one.
fn only_tuple(claim: &Claim) -> Option<Tuple> {
    let (remote, Protocol(protocol)) = (claim.remote?, claim.protocol);
    (!claim.address.is_unspecified()).then_some(Tuple {
        protocol,
        local: claim.address,
        local_port: claim.port?,
        remote: remote.address.network(),
        remote_port: remote.port?,
    })
}
