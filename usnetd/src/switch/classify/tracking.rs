//! The packets of endpoints' connections: asks the host's firewall about each new connection, tracks
//! it, keeps it with its owner, and applies its NAT.

use usnet_packet::probe::Kind;
use usnet_packet::{Ip, TcpFlags, Transport, protocol};

use super::context::{Context, NextStep, is_reset, is_syn};
use crate::switch::Direction::{self, Inbound, Outbound};
use crate::switch::connections::{Connection, Owner};
use crate::switch::table::Slot;
use crate::switch::verdict::OrDrop;
use crate::switch::{DropReason, EndpointId, FirewallQuery, ForwardReason, Holder, Link};
use crate::switch::{Lookup, Verdict};

fn is_tracked(ip: &Ip) -> bool {
    matches!(ip.transport, Transport::Tcp(_) | Transport::Udp)
}

fn ask(query: FirewallQuery) -> NextStep {
    NextStep::Verdict(Verdict::AskFirewall(query))
}

/// Delivers a TCP segment to the owner of its connection. `None` if the claims are to decide.
pub(super) fn deliver_to_owner(cx: &mut Context) -> OrDrop<Option<NextStep>> {
    let (at, tuple) = (cx.at, cx.ip.inbound());
    let Some(slot) = cx
        .connections
        .find(&tuple, at.now)
        .filter(|_| tuple.protocol == protocol::TCP)
    else {
        return Ok(None);
    };
    let connection = cx.connections.table[slot];
    // A peer gets here only with a SYN that the leg has not taken.
    if connection.relay.is_some() {
        return match cx.at.from {
            Link::Nic => Ok(None),
            _ => Err(DropReason::Spoofed),
        };
    }
    let Some(owner) = cx.connections.owner(slot, cx.topology, at.interface) else {
        return match is_syn(cx.ip) {
            false if connection.is_parked() => Ok(Some(NextStep::Park {
                user: connection.user,
            })),
            false if is_awaited(cx, &connection) => Err(DropReason::Unsolicited),
            _ => Ok(None),
        };
    };
    let to = Link::Endpoint(owner);
    // On a live connection, the owner answers a SYN with a challenge ACK (RFC 5961 §4.2). Otherwise
    // it gets a SYN only if it has the port: the client may mean another user's listener.
    let is_expected = || (cx.claim_for(&tuple)).is_some_and(|claim| claim.held_by(to).is_some());
    if is_syn(cx.ip) && !connection.is_live() && (connection.is_closed() || !is_expected()) {
        return Ok(None);
    }
    cx.validate_for(to)?;
    if let Some(query) = query(cx, Inbound, Some(slot), Some(to)) {
        return Ok(Some(ask(query)));
    }
    cx.connections.apply_admission(slot, &tuple, at.now);
    receive(cx, slot);
    Ok(Some(cx.forward(to, ForwardReason::Claim)))
}

/// Whether the connection's stack may still be about to attach again.
fn is_awaited(cx: &Context, connection: &Connection) -> bool {
    matches!(connection.owner, Owner::Awaited(_)) && cx.interface().in_grace_period(cx.at.now)
}

/// Delivers a packet that has no owner to `holder`, which its claim has picked. A packet for the kernel
/// needs no firewall query and no tracking, since the kernel does both itself.
pub(super) fn deliver_by_claim(cx: &mut Context, holder: Holder) -> OrDrop<NextStep> {
    let (tuple, now) = (cx.ip.inbound(), cx.at.now);
    let known = cx.connections.find(&tuple, now);
    let Link::Endpoint(id) = holder.link else {
        // A stale entry must not capture the rest of the kernel's connection.
        known
            .filter(|_| is_syn(cx.ip))
            .inspect(|&slot| cx.connections.remove(slot));
        return Ok(cx.forward(Link::Kernel, ForwardReason::Claim));
    };
    let is_open_to_kernel = cx.topology.hides_kernel(cx.at.interface, &holder, &tuple);
    // The kernel finishes the connections that it had before the claim. They have no flows.
    if is_open_to_kernel && tuple.protocol == protocol::TCP && !is_syn(cx.ip) {
        cx.validate_for(Link::Kernel)?;
        return Ok(cx.forward(Link::Kernel, ForwardReason::Claim));
    }
    if let Some(query) = query(cx, Inbound, known, Some(holder.link)) {
        return Ok(ask(FirewallQuery {
            is_open_to_kernel,
            ..query
        }));
    }
    if is_tracked(cx.ip) {
        // After a restart, the sharer that really has the connection may not be attached yet.
        let is_guess = !is_syn(cx.ip) && holder.is_shared() && cx.interface().in_grace_period(now);
        let owner = match is_guess {
            true => Owner::Unknown,
            false => Owner::Endpoint(id),
        };
        let known = known.filter(|&slot| !is_syn(cx.ip) || cx.connections.table[slot].is_live());
        track_inbound(cx, known, owner, holder.user);
    }
    Ok(cx.forward(holder.link, ForwardReason::Claim))
}

/// Decides on a packet that no flow or claim covers.
pub(super) fn unclaimed(cx: &mut Context) -> OrDrop<NextStep> {
    let (ip, tuple) = (cx.ip, cx.ip.inbound());
    let known = cx.connections.find(&tuple, cx.at.now);
    if let Some(slot) = known.filter(|&slot| cx.connections.table[slot].owner == Owner::Dead)
        && let Some(segment) = ip.tcp(cx.frame).filter(|_| !is_syn(ip))
    {
        receive(cx, slot);
        let is_empty = segment.sequence == segment.end;
        let needs_reset = !is_empty || cx.connections.table[slot].leaves_peer_waiting();
        return match needs_reset && !segment.flags.has(TcpFlags::RST) {
            true => Ok(NextStep::Orphaned),
            false => Err(DropReason::Unsolicited),
        };
    }
    if known.is_none() && may_answer_unseen_request(cx) {
        return Ok(NextStep::Verdict(Verdict::LookUp(Lookup::Socket(tuple))));
    }
    // The rules may redirect the packet to a claimed port, or forbid the switch's answer.
    if let Some(query) = query(cx, Inbound, known, None)
        && cx.interface().is_only_host_mac(cx.packet.destination_mac)
        && !is_reset(ip)
    {
        ip.validate(cx.frame)?;
        return Ok(ask(query));
    }
    Ok(NextStep::Unclaimed)
}

/// Whether the packet may be the first reply to a kernel socket whose request has left by an interface
/// that the switch does not have, as with asymmetric routes. It is looked into once.
fn may_answer_unseen_request(cx: &Context) -> bool {
    let (topology, tuple) = (cx.topology, cx.ip.inbound());
    let is_first_reply = match cx.ip.transport {
        Transport::Tcp(flags) => {
            flags.has(TcpFlags::ACK) && flags.has(TcpFlags::SYN | TcpFlags::RST)
        }
        Transport::Udp => topology.ephemeral_ports.contains(&tuple.local_port),
        _ => false,
    };
    is_first_reply
        && topology.host.has_several_links
        && topology.kernel_enabled
        && topology.host.has(tuple.local)
        && cx.at.from == Link::Nic
        && !cx.at.is_looked_up
        && cx.connections.conntrack.admission_for(&tuple).is_none()
}

/// Whose connection an outgoing TCP segment is on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ownership {
    Senders,
    /// The sender must not take the connection over, or reset it.
    Others,
    /// A sender with the right to the port becomes the owner.
    Nobodys,
}

pub(super) fn ownership(cx: &Context, sender: EndpointId) -> Ownership {
    let (ip, tuple) = (cx.ip, cx.ip.outbound());
    let Some(slot) = cx
        .connections
        .find(&tuple, cx.at.now)
        .filter(|_| tuple.protocol == protocol::TCP)
    else {
        return Ownership::Nobodys;
    };
    let connection = &cx.connections.table[slot];
    let is_others = match cx.connections.owner(slot, cx.topology, cx.at.interface) {
        Some(owner) if owner == sender => return Ownership::Senders,
        _ if is_syn(ip) && connection.is_closed() && !connection.awaits_last_ack() => false,
        _ if connection.relay.is_some() => true,
        Some(_) => connection.has_owner_sent() || connection.moves > 0 || is_reset(ip),
        None if connection.is_parked() || is_awaited(cx, connection) => true,
        None if matches!(connection.owner, Owner::Unknown | Owner::Dead) => false,
        // The owner is on another interface, or has not come back. Its user may take its place.
        None => {
            let is_refusal = is_reset(ip) && matches!(connection.owner, Owner::Awaited(_));
            connection.user != cx.topology[sender].rights.user && !is_refusal
        }
    };
    if is_others {
        Ownership::Others
    } else {
        Ownership::Nobodys
    }
}

/// Handles a packet that `sender` may send. Returns `None` if it may go on as it is.
pub(super) fn send(cx: &mut Context, sender: EndpointId) -> OrDrop<Option<NextStep>> {
    let (at, ip, tuple) = (cx.at, cx.ip, cx.ip.outbound());
    if !is_tracked(ip) {
        return Ok(None);
    }
    let known = cx.connections.find(&tuple, at.now);
    if let Some(mut query) = query(cx, Outbound, known, Some(at.from)) {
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
    let new = || Connection::new(&tuple, Owner::Endpoint(owner), user, at);
    let known = known.filter(|_| !is_syn(ip));
    let Some(slot) = known.or_else(|| cx.connections.add(tuple, new())) else {
        // With a full table a connection works untracked, if a claim lets the replies in without NAT.
        let is_translated = cx.connections.conntrack.translated_tuple(&tuple).is_some();
        let has_claim = cx
            .claim_for(&tuple)
            .is_some_and(|it| it.held_by(at.from).is_some());
        let has_mac = cx
            .interface()
            .endpoint_with_mac(cx.packet.source_mac)
            .is_some();
        return match (has_claim || has_mac) && !is_translated {
            true => Ok(None),
            false => Err(DropReason::FlowTableFull),
        };
    };
    if !is_reset(ip) {
        cx.connections.assign(slot, owner, cx.topology);
    }
    cx.connections.apply_admission(slot, &tuple, at.now);
    let is_translated = cx.connections.table[slot].is_translated;
    (cx.connections).update(slot, &tuple, |entry| entry.send(ip, cx.frame, at.now));
    let translation = is_translated.then(|| cx.connections.conntrack.translation(&tuple));
    Ok(translation.flatten().map(NextStep::Translate))
}

/// Applies the output rules to a packet that an endpoint sends without a claim. Such a packet has no
/// connection entry to store a translation in, so a packet that NAT would change is dropped.
pub(super) fn query_without_claim(cx: &Context) -> OrDrop<Option<NextStep>> {
    let query = query(cx, Outbound, None, Some(cx.at.from));
    let conntrack = &cx.connections.conntrack;
    if query.is_none() && conntrack.translated_tuple(&cx.ip.outbound()).is_some() {
        return Err(DropReason::HostFirewall);
    }
    Ok(query.map(ask))
}

/// The firewall query, if any, that a multicast or broadcast needs to reach endpoints such as `to`.
pub(super) fn query_multicast(cx: &mut Context, to: Link) -> Option<FirewallQuery> {
    if !cx.topology.has_firewall || cx.ip.transport != Transport::Udp {
        return None;
    }
    let known = cx.connections.find(&cx.ip.inbound(), cx.at.now);
    let query = query(cx, Inbound, known, Some(to));
    if query.is_none() {
        track_inbound(cx, known, Owner::Unknown, 0);
    }
    query
}

/// Tracks a peer's packet in the `known` connection, or in a new one for `owner`.
fn track_inbound(cx: &mut Context, known: Option<Slot>, owner: Owner, user: u32) {
    let (at, ip, tuple) = (cx.at, cx.ip, cx.ip.inbound());
    let new = || Connection::new(&tuple, owner, user, at);
    let Some(slot) = known.or_else(|| cx.connections.add(tuple, new())) else {
        return;
    };
    if let (Owner::Endpoint(id), Transport::Udp) = (owner, ip.transport) {
        cx.connections.assign(slot, id, cx.topology);
    }
    cx.connections.apply_admission(slot, &tuple, at.now);
    receive(cx, slot);
}

/// Tracks a packet from the peer.
pub(super) fn receive(cx: &mut Context, slot: Slot) {
    let change = |entry: &mut Connection| entry.receive(cx.ip, cx.frame, cx.at.now);
    cx.connections.update(slot, &cx.ip.inbound(), change);
}

/// The firewall query that the packet needs, if any. `known` is the packet's connection, and `endpoint`
/// is its sender or intended receiver.
fn query(
    cx: &Context,
    direction: Direction,
    known: Option<Slot>,
    endpoint: Option<Link>,
) -> Option<FirewallQuery> {
    let (ip, connections) = (cx.ip, &*cx.connections);
    let kind = match ip.transport {
        _ if !cx.topology.has_firewall => return None,
        // Only a SYN probe can restore the conntrack entry of a known connection.
        Transport::Tcp(_) if is_syn(ip) || known.is_some() => Kind::Syn,
        Transport::Tcp(_) => Kind::Ack,
        Transport::Udp => Kind::Udp,
        Transport::EchoRequest if direction == Inbound => Kind::Echo,
        _ => return None,
    };
    let tuple = match direction {
        Inbound => ip.inbound(),
        Outbound => ip.outbound(),
    };
    let was_admitted = known
        .map(|slot| &connections.table[slot])
        .is_some_and(|it| {
            !is_syn(ip)
                && ((is_reset(ip) && !it.is_banned()) || !it.needs_new_query(direction, cx.at.now))
        });
    let admission = connections.conntrack.admission_for(&tuple);
    if was_admitted || admission.is_some_and(|new| new.kind == kind) {
        return None;
    }
    cx.topology.firewall_query(tuple, direction, kind, endpoint)
}
