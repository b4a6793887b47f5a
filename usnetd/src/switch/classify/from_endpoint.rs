//! Which ports an endpoint may send from: those of its flows and claims and, if it
//! [learns flows](crate::switch::Rights::learns_flows), those that nobody has.
//! `anti_spoof` has already checked the source addresses.

use nix::errno::Errno;
use usnet_packet::{IcmpErrorKind, Transport, Tuple, protocol};

use super::claimed_ports;
use super::context::{Context, NextStep, is_syn};
use crate::switch::claims::{Holder, Match};
use crate::switch::verdict::OrDrop;
use crate::switch::{DropReason, EndpointId, Verdict};

/// Checks that `sender` may use the source port. Returns `None` if the packet may go on unchanged.
#[inline]
pub(super) fn check(cx: &mut Context, sender: EndpointId) -> OrDrop<Option<NextStep>> {
    let (at, ip, tuple) = (cx.at, cx.ip, cx.ip.outbound());
    // With its own MAC address it is a separate host, and has all ports of its IP address.
    if cx.interface().endpoint_with_mac(cx.packet.source_mac) == Some(at.from) {
        return claimed_ports::send(cx, sender);
    }

    let slot = cx.find_outbound_flow();
    if let Some(slot) = slot.filter(|&slot| cx.flows.table[slot].owner == at.from) {
        let reopens = is_syn(ip) && cx.flows.table[slot].is_closed();
        if reopens && let Some(query) = claimed_ports::query_without_claim(cx)? {
            return Ok(Some(query));
        }
        cx.flows.table[slot].send(ip, cx.frame, at.now);
        return Ok(None);
    }

    let claim = cx.claim_for(&tuple);
    let holder = claim.and_then(|claim| {
        (claim.held_by(at.from)).or_else(|| wider_shared_claim(cx, &tuple, claim))
    });
    let yields = |slot| is_syn(ip) && cx.flows.table[slot].yields_to_syn(holder.is_some());
    if !slot.is_none_or(yields) {
        return Err(DropReason::Spoofed);
    }
    if let Some(holder) = holder {
        // After a restart, the first endpoint to share a port again also gets the segments of the
        // others. It must not reset their connections.
        if holder.is_shared() && !cx.expects_reply() && cx.interface().in_grace_period(at.now) {
            return Err(DropReason::Unsolicited);
        }
        slot.inspect(|&replaced| cx.flows.remove(replaced));
        return claimed_ports::send(cx, sender);
    }
    if is_port_unreachable_for_own_port(cx) {
        return Ok(None);
    }

    let rights = &cx.topology[sender].rights;
    if claim.is_some() || !rights.learns_flows {
        return Err(DropReason::Spoofed);
    }
    if let Some(query) = claimed_ports::query_without_claim(cx)? {
        return Ok(Some(query));
    }
    let needs_bind = match ip.transport {
        _ if rights.user == 0 => false,
        Transport::EchoRequest => false,
        Transport::Tcp(_) | Transport::Udp if cx.expects_reply() => true,
        _ => return Err(DropReason::Spoofed),
    };
    slot.inspect(|&replaced| cx.flows.remove(replaced));
    match needs_bind {
        true => Ok(Some(NextStep::Verdict(Verdict::AuthoriseBind(tuple)))),
        false => cx.learn_flow().map(|()| None),
    }
}

/// The sender's claim on a shared UDP port, where another sharer has a `narrower` one for this
/// peer. As with `SO_REUSEPORT`, a connected socket does not stop the others sending to its peer.
#[cold]
fn wider_shared_claim(cx: &Context, tuple: &Tuple, narrower: Match<'_>) -> Option<Holder> {
    let on_host = cx.topology.host.has(tuple.local);
    let mut claims = cx.interface().claims.covering(tuple, on_host);
    let own = claims.find_map(|claim| claim.held_by(cx.at.from))?;
    (tuple.protocol == protocol::UDP && own.shares_with(&narrower.holders[0])).then_some(own)
}

/// Whether this is a port unreachable for a UDP port that the sender holds. That is the only ICMP error
/// that an endpoint may send without a claim on ICMP.
fn is_port_unreachable_for_own_port(cx: &Context) -> bool {
    cx.ip.icmp_error(cx.frame).is_some_and(|error| {
        let tuple = error.tuple.reversed();
        error.kind == IcmpErrorKind::Undeliverable(Errno::ECONNREFUSED)
            && (tuple.protocol, tuple.local) == (protocol::UDP, cx.ip.source)
            && (cx.claim_for(&tuple)).is_some_and(|claim| claim.held_by(cx.at.from).is_some())
    })
}
