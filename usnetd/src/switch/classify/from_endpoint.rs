//! What an endpoint may send on: its flows, its TCP connections and its claims. A
//! [named stack](crate::switch::Stack) may also connect from ephemeral ports, and an endpoint that
//! [learns flows](crate::switch::Rights::learns_flows) may send from ports that nobody has.
//! `anti_spoof` has already checked the source addresses.

use nix::errno::Errno;
use usnet_packet::{IcmpErrorKind, TcpFlags, Transport, Tuple, protocol};

use super::context::{Context, NextStep, is_syn};
use super::tracking::{self, Ownership};
use crate::switch::claims::{Holder, Match, Scope};
use crate::switch::verdict::OrDrop;
use crate::switch::{DropReason, EndpointId, Verdict};

/// Checks that `sender` may use the source port. Returns `None` if the packet may go on unchanged.
#[inline]
pub(super) fn check(cx: &mut Context, sender: EndpointId) -> OrDrop<Option<NextStep>> {
    let is_named = cx.topology[sender].rights.stack_id.is_some();
    match check_tuple(cx, sender) {
        Err(DropReason::Spoofed) if is_named && is_syn(cx.ip) => Ok(Some(NextStep::Taken)),
        outcome => outcome,
    }
}

#[inline]
fn check_tuple(cx: &mut Context, sender: EndpointId) -> OrDrop<Option<NextStep>> {
    let (at, ip, tuple) = (cx.at, cx.ip, cx.ip.outbound());
    // With its own MAC address it is a separate host, and has all ports of its IP address.
    if cx.interface().endpoint_with_mac(cx.packet.source_mac) == Some(at.from) {
        return tracking::send(cx, sender);
    }

    let slot = cx.find_outbound_flow();
    if let Some(slot) = slot.filter(|&slot| cx.flows.table[slot].owner == at.from) {
        let reopens = is_syn(ip) && cx.flows.table[slot].is_closed();
        if reopens && let Some(query) = tracking::query_without_claim(cx)? {
            return Ok(Some(query));
        }
        cx.flows.table[slot].send(ip, cx.frame, at.now);
        return Ok(None);
    }

    let claim = cx.claim_for(&tuple).filter(|claim| !claim.is_relayed());
    let holder = claim.and_then(|claim| {
        (claim.held_by(at.from)).or_else(|| wider_shared_claim(cx, &tuple, claim))
    });
    let yields = |slot| is_syn(ip) && cx.flows.table[slot].yields_to_syn(holder.is_some());
    let ownership = tracking::ownership(cx, sender);
    if !slot.is_none_or(yields) || ownership == Ownership::Others {
        return Err(DropReason::Spoofed);
    }
    if ownership == Ownership::Senders && !is_syn(ip) {
        // Without the port, the owner must not turn the challenge ACK for a SYN into a new connection.
        let is_syn_ack = matches!(ip.transport, Transport::Tcp(flags) if flags.has(TcpFlags::SYN));
        return match is_syn_ack && holder.is_none() && cx.connections.is_live(&tuple, at.now) {
            true => Err(DropReason::Spoofed),
            false => tracking::send(cx, sender),
        };
    }
    // Here the tuple may be that of a kernel's connection, which has no flow on an opened port.
    let hides_kernel = |holder| cx.topology.hides_kernel(at.interface, &holder, &tuple);
    if tuple.protocol == protocol::TCP && holder.is_some_and(hides_kernel) {
        return Err(DropReason::Spoofed);
    }
    if is_syn(ip) && may_connect_without_claim(cx, sender, claim) {
        slot.inspect(|&replaced| cx.flows.remove(replaced));
        return tracking::send(cx, sender);
    }
    if let Some(holder) = holder {
        // After a restart, the first endpoint to share a port again also gets the segments of the
        // others. It must not reset their connections.
        if holder.is_shared() && !cx.expects_reply() && cx.interface().in_grace_period(at.now) {
            return Err(DropReason::Unsolicited);
        }
        slot.inspect(|&replaced| cx.flows.remove(replaced));
        return tracking::send(cx, sender);
    }
    if is_port_unreachable_for_own_port(cx, sender) {
        return Ok(None);
    }

    let rights = &cx.topology[sender].rights;
    if claim.is_some() || !rights.learns_flows {
        return Err(DropReason::Spoofed);
    }
    if let Some(query) = tracking::query_without_claim(cx)? {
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

/// As in the kernel, anyone may connect from an ephemeral port on which nobody listens. `claim` is
/// the most specific one for the tuple.
fn may_connect_without_claim(cx: &Context, sender: EndpointId, claim: Option<Match<'_>>) -> bool {
    cx.topology[sender].rights.stack_id.is_some()
        && cx.topology.ephemeral_ports.contains(&cx.ip.source_port)
        && claim.is_none_or(|claim| claim.shape.scope != Scope::Port)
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
///
/// A named stack does not wait for its releases, so the port may have become nobody's since it got the
/// datagram. The switch would then have given the same answer.
fn is_port_unreachable_for_own_port(cx: &Context, sender: EndpointId) -> bool {
    let (at, is_named) = (cx.at, cx.topology[sender].rights.stack_id.is_some());
    cx.ip.icmp_error(cx.frame).is_some_and(|error| {
        let tuple = error.tuple.reversed();
        error.kind == IcmpErrorKind::Undeliverable(Errno::ECONNREFUSED)
            && (tuple.protocol, tuple.local) == (protocol::UDP, cx.ip.source)
            && match cx.claim_for(&tuple) {
                Some(claim) => claim.held_by(at.from).is_some(),
                None => is_named && cx.flows.peek(&tuple, at.interface, at.now).is_none(),
            }
    })
}
