//! Finds the local stack that a unicast packet is for, whether it comes from the wire or from
//! another local stack.

use usnet_packet::{IcmpError, Transport};

use super::context::{Context, NextStep, is_syn};
use super::tracking;
use crate::switch::table::Slot;
use crate::switch::verdict::OrDrop;
use crate::switch::{DropReason, ForwardReason, Link};

/// The first match wins: an endpoint's own MAC address, a reply to the kernel's DHCP request, the
/// packet that an ICMP error quotes, a flow, a TCP connection, and the most specific claim.
#[inline]
pub(super) fn deliver(cx: &mut Context) -> OrDrop<NextStep> {
    if let Some(to) = cx.interface().endpoint_with_mac(cx.packet.destination_mac) {
        if let Some(slot) = cx.connections.find(&cx.ip.inbound(), cx.at.now) {
            tracking::receive(cx, slot);
        }
        return Ok(cx.forward(to, ForwardReason::EndpointMac));
    }
    if cx.is_dhcp_reply() {
        cx.validate_for(Link::Kernel)?;
        return Ok(cx.forward(Link::Kernel, ForwardReason::LinkControl));
    }
    if let Some(error) = cx.ip.icmp_error(cx.frame)
        && let Some(to) = sender_of_quoted_packet(cx, &error)
    {
        cx.validate_for(to)?;
        let verdict = cx
            .topology
            .forward(to, &error.tuple, ForwardReason::IcmpError);
        return Ok(NextStep::Verdict(verdict));
    }

    let tuple = cx.ip.inbound();
    let slot = match cx.ip.transport {
        Transport::EchoRequest | Transport::Icmp => None,
        _ => cx.find_flow(&tuple),
    };
    if let Some(slot) = slot
        && let Some(next) = deliver_by_flow(cx, slot)?
    {
        return Ok(next);
    }

    if slot.is_none()
        && let Some(next) = tracking::deliver_to_owner(cx)?
    {
        return Ok(next);
    }

    // If there still is a flow, the packet is a SYN and the flow is not established.
    let Some(claim) = cx.claim_for(&tuple) else {
        return match slot {
            Some(slot) if !cx.flows.table[slot].is_closed() => Err(DropReason::Unsolicited),
            _ => tracking::unclaimed(cx),
        };
    };
    let mut holder = claim.pick(&tuple);
    // The relay is for peers on the wire, and not for another stack on this machine.
    if holder.link == Link::Relay && cx.at.from != Link::Nic {
        holder.link = Link::Kernel;
    }
    cx.validate_for(holder.link)?;
    slot.inspect(|&replaced| cx.flows.remove(replaced));
    if holder.link == Link::Relay {
        return Ok(NextStep::ForRelay);
    }
    tracking::deliver_by_claim(cx, holder)
}

/// Delivers a packet to its flow's owner. Returns `None` for a SYN that may replace the flow.
#[inline]
fn deliver_by_flow(cx: &mut Context, slot: Slot) -> OrDrop<Option<NextStep>> {
    let (ip, owner) = (cx.ip, cx.flows.table[slot].owner);
    cx.validate_for(owner)?;
    let claim = is_syn(ip).then(|| cx.claim_for(&ip.inbound())).flatten();
    // A stale flow must not capture a new SYN: the port's current holder gets it.
    let is_for_other = claim.is_some_and(|claim| claim.excludes(owner) || claim.is_relayed());
    if !is_for_other && cx.flows.table[slot].receive(ip, cx.frame, cx.at.now) {
        return Ok(Some(cx.forward(owner, ForwardReason::Flow)));
    }
    if !is_syn(ip) {
        return Err(DropReason::OutOfWindow);
    }
    if !cx.flows.table[slot].is_established() {
        return Ok(None);
    }
    // The owner answers a SYN on an established flow with a challenge ACK (RFC 5961 §4.2). But the owner
    // must hold the port too, or any flow would expose a listening socket.
    let holder = claim.and_then(|claim| claim.held_by(owner));
    let holder = holder.ok_or(DropReason::Unsolicited)?;
    tracking::deliver_by_claim(cx, holder).map(Some)
}

/// The stack that sent the packet which an ICMP error quotes. For a flow, this also checks the quoted
/// sequence number. An endpoint with a connection or a claim checks that itself.
fn sender_of_quoted_packet(cx: &mut Context, error: &IcmpError) -> Option<Link> {
    match cx.find_flow(&error.tuple).map(|slot| &cx.flows.table[slot]) {
        Some(flow) => flow.may_have_caused(error).then_some(flow.owner),
        None => cx
            .connections
            .receiver(&error.tuple, cx.topology, cx.at.interface, cx.at.now)
            .filter(|&link| link != Link::Relay),
    }
}
