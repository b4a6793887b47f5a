//! The packets of relayed connections. The relay has an endpoint on each [`Side`], and each of the two
//! legs has an entry in the connection table, under the tuple that its side's endpoint sees.
//!
//! | From | To | Its leg |
//! |---|---|---|
//! | The wire | The relay's wire side | `Wire` |
//! | The relay's wire side | The wire | `Wire` |
//! | The kernel | The relay's kernel side | `Kernel` |
//! | The relay's kernel side | The kernel | `Kernel` |
//!
//! A peer's packet never goes on to the kernel, even if there is no relay.

use usnet_packet::{Side, TcpFlags, Transport, Tuple, is_group, protocol};

use super::context::{Context, NextStep, is_reset, is_syn};
use super::tracking;
use crate::switch::connections::{Connection, Owner};
use crate::switch::table::Slot;
use crate::switch::verdict::OrDrop;
use crate::switch::{DropReason, EndpointId, ForwardReason, Link};

fn find_leg(cx: &Context, side: Side, tuple: &Tuple) -> Option<Slot> {
    let slot = cx.connections.find(tuple, cx.at.now);
    slot.filter(|&slot| cx.connections.table[slot].relay == Some(side))
}

fn owner(cx: &Context, slot: Slot) -> Option<EndpointId> {
    cx.connections.owner(slot, cx.topology, cx.at.interface)
}

fn forward(cx: &Context, to: Link, tuple: &Tuple) -> NextStep {
    NextStep::Verdict(cx.topology.forward(to, tuple, ForwardReason::Relay))
}

/// Takes a packet from the wire or the kernel that belongs to a leg, or is an ICMP error about one. A SYN
/// is taken only by an established leg: for any other, the rules of the moment decide.
pub(super) fn deliver_to_leg(cx: &mut Context, side: Side) -> OrDrop<Option<NextStep>> {
    if !cx.connections.has_relayed() {
        return Ok(None);
    }
    let quoted = cx.ip.icmp_error(cx.frame).map(|error| error.tuple);
    let tuple = quoted.unwrap_or(cx.ip.inbound());
    let Some(slot) = cx.connections.find(&tuple, cx.at.now) else {
        return Ok(None);
    };
    let leg = cx.connections.table[slot];
    match leg.relay {
        None => return Ok(None),
        Some(other) if other != side => return Err(DropReason::Spoofed),
        Some(_) if is_syn(cx.ip) && !leg.is_live() => return Ok(None),
        Some(_) => {}
    }
    if side == Side::Wire && !cx.interface().is_host_mac(cx.packet.destination_mac) {
        return Err(DropReason::Unsolicited);
    }
    if quoted.is_none() {
        tracking::receive(cx, slot);
    }
    // An earlier daemon's relay gets some seconds to attach again.
    let is_dead = leg.owner == Owner::Dead || !cx.interface().in_grace_period(cx.at.now);
    match owner(cx, slot) {
        Some(id) => Ok(Some(forward(cx, Link::Endpoint(id), &tuple))),
        None if is_dead && is_syn(cx.ip) => Ok(None),
        None if is_dead && quoted.is_none() && !is_reset(cx.ip) => Ok(Some(NextStep::Orphaned)),
        None => Err(DropReason::NoRelay),
    }
}

/// Gives the newest relay a segment that has no leg yet. A repeated SYN goes where the first one went.
pub(super) fn start_leg(cx: &mut Context, side: Side) -> OrDrop<NextStep> {
    let tuple = cx.ip.inbound();
    let opening = find_leg(cx, side, &tuple).filter(|&it| !cx.connections.table[it].is_closed());
    if let Some(id) = opening.and_then(|slot| owner(cx, slot)) {
        return Ok(forward(cx, Link::Endpoint(id), &tuple));
    }
    let relay = cx.interface().relay[side].ok_or(DropReason::NoRelay)?;
    let slot = add_leg(cx, relay, tuple)?;
    tracking::receive(cx, slot);
    Ok(forward(cx, Link::Endpoint(relay), &tuple))
}

fn add_leg(cx: &mut Context, relay: EndpointId, tuple: Tuple) -> OrDrop<Slot> {
    let rights = &cx.topology[relay].rights;
    let mut leg = Connection::new(&tuple, Owner::Endpoint(relay), rights.user, cx.at);
    leg.relay = rights.relay;
    cx.connections
        .add(tuple, leg)
        .ok_or(DropReason::FlowTableFull)
}

/// Decides on a peer's segment that belongs to nothing, and that a rule gives to the relay.
pub(super) fn from_peer(cx: &mut Context) -> OrDrop<NextStep> {
    let (interface, now) = (cx.interface(), cx.at.now);
    if !interface.is_host_mac(cx.packet.destination_mac) || is_group(cx.packet.source_mac) {
        return Err(DropReason::Unsolicited);
    }
    match cx.ip.transport {
        _ if is_syn(cx.ip) => start_leg(cx, Side::Wire),
        Transport::Tcp(flags) if flags.has(TcpFlags::SYN | TcpFlags::RST) => {
            tracking::unclaimed(cx)
        }
        // The relay would reset a connection that the kernel or a service is about to be known to have.
        _ if interface.in_grace_period(now) || interface.awaits_kernel_flows(now) => {
            Err(DropReason::Unsolicited)
        }
        _ if now < cx.connections.stray_cookies_until => start_leg(cx, Side::Wire),
        _ => tracking::unclaimed(cx),
    }
}

/// Decides on a segment of the kernel's that has no leg and no open flow. `None` if it is not the relay's
/// business. `is_relayed_port` says that a rule gives its source port to the relay.
pub(super) fn from_kernel(cx: &mut Context, is_relayed_port: bool) -> OrDrop<Option<NextStep>> {
    let (interface, packet, now) = (cx.interface(), cx.packet, cx.at.now);
    let is_for_peer = cx.ip.protocol == protocol::TCP
        && interface.is_host_mac(packet.source_mac)
        && !is_group(packet.destination_mac)
        && !interface.is_local_mac(packet.destination_mac);
    if !is_for_peer {
        return Ok(None);
    }
    if is_syn(cx.ip) {
        let step = cx
            .topology
            .relays_outgoing
            .then(|| start_leg(cx, Side::Kernel));
        return step.transpose();
    }
    // A connection from before the rule has a flow, once the supervisor has reported it. Any other has
    // lost its relay, and must not continue with the peer directly.
    match is_relayed_port && !(interface.in_grace_period(now) || interface.awaits_kernel_flows(now))
    {
        false => Ok(None),
        true if is_reset(cx.ip) => Err(DropReason::NoRelay),
        true => Ok(Some(NextStep::Orphaned)),
    }
}

/// A relay may send only on a connection that the switch has given to it, on either side.
pub(super) fn from_relay(cx: &mut Context, sender: EndpointId, side: Side) -> OrDrop<NextStep> {
    let (at, ip, topology) = (cx.at, cx.ip, cx.topology);
    let (to, host_mac) = match side {
        Side::Wire => (Link::Nic, cx.packet.source_mac),
        Side::Kernel => (Link::Kernel, cx.packet.destination_mac),
    };
    let quoted = ip.icmp_error(cx.frame).map(|error| error.tuple.reversed());
    let tuple = quoted.unwrap_or(ip.outbound());
    let is_senders = |slot: &Slot| {
        owner(cx, *slot)
            .is_some_and(|id| topology[id].rights.stack_id == topology[sender].rights.stack_id)
    };
    let known = cx.connections.find(&tuple, at.now);
    let own = find_leg(cx, side, &tuple).filter(is_senders);
    let other = find_leg(cx, side.other(), &tuple.reversed()).filter(is_senders);
    let is_others = own.is_none() && known.is_some_and(|it| cx.connections.table[it].is_in_use());
    if own.or(other).is_none() || is_others || !cx.interface().is_host_mac(host_mac) {
        return Err(DropReason::Spoofed);
    }
    if side == Side::Kernel {
        cx.validate_for(to)?;
    }
    if quoted.is_some() {
        return Ok(forward(cx, to, &tuple));
    }
    let slot = match own.filter(|_| !is_syn(ip)) {
        Some(slot) => slot,
        None => {
            // A closed flow of the kernel's would take the peer's segments.
            let stale = cx.find_flow(&tuple).filter(|_| side == Side::Wire);
            stale.inspect(|&slot| cx.flows.remove(slot));
            add_leg(cx, sender, tuple)?
        }
    };
    if !is_reset(ip) {
        cx.connections.assign(slot, sender, topology);
    }
    (cx.connections).update(slot, &tuple, |leg| leg.send(ip, cx.frame, at.now));
    Ok(forward(cx, to, &tuple))
}
