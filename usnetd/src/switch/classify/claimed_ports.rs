//! Packets on the ports that endpoints have claimed: asks the host's firewall about each new
//! connection, tracks it, keeps it with one sharer of the port, and applies its NAT.

use usnet_packet::probe::Kind;
use usnet_packet::{Ip, TcpFlags, Transport, Tuple, protocol};

use super::context::{Context, NextStep, is_reset, is_syn};
use crate::switch::Direction::{self, Inbound, Outbound};
use crate::switch::connections::{Connection, Owner};
use crate::switch::table::Slot;
use crate::switch::verdict::OrDrop;
use crate::switch::{DropReason, EndpointId, FirewallQuery, ForwardReason, Holder, Link, Verdict};

fn is_tracked(ip: &Ip) -> bool {
    matches!(ip.transport, Transport::Tcp(_) | Transport::Udp)
}

fn ask(query: FirewallQuery) -> NextStep {
    NextStep::Verdict(Verdict::AskFirewall(query))
}

/// Delivers a packet to `picked`, the holder that its tuple hashes to, unless another sharer of the port
/// already has the connection. A packet for the kernel needs no firewall query and no tracking, since
/// the kernel does both itself.
pub(super) fn deliver(cx: &mut Context, picked: Holder) -> NextStep {
    if picked.link == Link::Kernel {
        return cx.forward(Link::Kernel, ForwardReason::Claim);
    }
    let (tuple, now) = (cx.ip.inbound(), cx.at.now);
    let known = cx.connections.find(&tuple, now);
    if let Some(query) = query(cx, Inbound, known, Some(picked.link)) {
        return ask(query);
    }
    // A SYN starts a new entry, unless the connection is live: then the SYN goes to the owner,
    // which sends a challenge ACK (RFC 5961 §4.2).
    let known = known.filter(|&slot| !is_syn(cx.ip) || cx.connections.table[slot].is_live());
    let pinned = known.and_then(|slot| pinned_holder(cx, slot, &tuple));
    let holder = pinned.unwrap_or(picked);
    if let Link::Endpoint(id) = holder.link
        && is_tracked(cx.ip)
    {
        // After a restart, the sharer that really has the connection may not be attached yet.
        let is_guess = !is_syn(cx.ip) && holder.is_shared() && cx.interface().in_grace_period(now);
        let owner = match is_guess {
            true => Owner::Unknown,
            false => Owner::Endpoint(id),
        };
        track_inbound(cx, known, owner, holder.user);
    }
    cx.forward(holder.link, ForwardReason::Claim)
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

/// Handles a packet from a port that `sender` holds. Returns `None` if it may go on as it is.
pub(super) fn send(cx: &mut Context, sender: EndpointId) -> OrDrop<Option<NextStep>> {
    let (at, ip, tuple) = (cx.at, cx.ip, cx.ip.outbound());
    if !is_tracked(ip) {
        return Ok(None);
    }
    let known = cx.connections.find(&tuple, at.now);
    // One sharer of a port must not take over or reset another's connection.
    if let Some(slot) = known
        && pinned_holder(cx, slot, &tuple).is_some_and(|holder| holder.link != at.from)
        && (is_reset(ip) || cx.connections.table[slot].is_established())
    {
        return Err(DropReason::Spoofed);
    }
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
        // With a full table the connection works untracked, unless it needs NAT.
        return match cx.connections.conntrack.translated_tuple(&tuple) {
            Some(_) => Err(DropReason::FlowTableFull),
            None => Ok(None),
        };
    };
    if !is_reset(ip) {
        cx.connections.assign(slot, owner, user, at.interface);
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

/// The owner of a TCP connection, if it still holds a claim that covers the connection.
fn pinned_holder(cx: &Context, slot: Slot, tuple: &Tuple) -> Option<Holder> {
    match cx.connections.table[slot].owner {
        Owner::Endpoint(owner) if tuple.protocol == protocol::TCP => {
            cx.claim_for(tuple)?.held_by(Link::Endpoint(owner))
        }
        _ => None,
    }
}

/// Tracks a peer's packet in the `known` connection, or in a new one for `owner`.
fn track_inbound(cx: &mut Context, known: Option<Slot>, owner: Owner, user: u32) {
    let (at, ip, tuple) = (cx.at, cx.ip, cx.ip.inbound());
    let new = || Connection::new(&tuple, owner, user, at);
    let Some(slot) = known.or_else(|| cx.connections.add(tuple, new())) else {
        return;
    };
    if let (Owner::Endpoint(id), Transport::Udp) = (owner, ip.transport) {
        cx.connections.assign(slot, id, user, at.interface);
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
    let needs_new_query = |slot| connections.table[slot].needs_new_query(direction, cx.at.now);
    let was_admitted =
        known.is_some_and(|slot| !is_syn(ip) && (is_reset(ip) || !needs_new_query(slot)));
    let admission = connections.conntrack.admission_for(&tuple);
    if was_admitted || admission.is_some_and(|new| new.kind == kind) {
        return None;
    }
    cx.topology.firewall_query(tuple, direction, kind, endpoint)
}
