//! A packet from the kernel starts a flow, which lets the replies in. The kernel may send anything,
//! except on an endpoint's flow or connection, or from an endpoint's port.

use usnet_packet::{Side, protocol};

use super::context::{Context, NextStep, is_reset, is_syn};
use super::relay;
use crate::switch::claims::Scope;
use crate::switch::connections::Connection;
use crate::switch::verdict::OrDrop;
use crate::switch::{DropReason, Link};

/// The start of Linux's default `ip_local_port_range`, in a container too.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// Returns `None` if the packet may go on to its destination.
#[inline]
pub(super) fn check(cx: &mut Context) -> OrDrop<Option<NextStep>> {
    if let Some(next) = relay::deliver_to_leg(cx, Side::Kernel)? {
        return Ok(Some(next));
    }
    let (ip, tuple) = (cx.ip, cx.ip.outbound());
    let slot = cx.find_outbound_flow();
    if let Some(slot) = slot.filter(|&slot| cx.flows.table[slot].owner == Link::Kernel) {
        // Only a repeated SYN belongs to a connection from before `--relay-outgoing`.
        let flow = &mut cx.flows.table[slot];
        if !(cx.topology.relays_outgoing
            && is_syn(ip)
            && (flow.is_closed() || flow.is_established()))
        {
            flow.send(ip, cx.frame, cx.at.now);
            return Ok(None);
        }
        cx.flows.remove(slot);
        return check(cx);
    }
    let claim = cx.claim_for(&tuple);
    let is_relayed_port = claim.is_some_and(|claim| claim.is_relayed());
    let claim = claim.filter(|_| !is_relayed_port);
    let is_granted = claim.is_some_and(|claim| {
        claim.held_by(Link::Kernel).is_some()
            || cx
                .topology
                .hides_kernel(cx.at.interface, &claim.holders[0], &tuple)
    });
    let is_port_claimed = claim.is_some_and(|claim| claim.shape.scope == Scope::Port);
    if slot.is_some_and(|slot| !(is_syn(ip) && cx.flows.table[slot].yields_to_syn(is_granted))) {
        return Err(DropReason::Spoofed);
    }
    let known = cx.connections.find(&tuple, cx.at.now);
    let known = known.filter(|_| tuple.protocol == protocol::TCP);
    // The relay itself tells whether the wire's leg still has the tuple.
    let is_services = |it: &Connection| {
        it.is_in_use() && !(it.relay.is_some() && cx.topology.relays_outgoing && is_syn(ip))
    };
    if known.is_some_and(|slot| is_services(&cx.connections.table[slot])) {
        return Err(DropReason::Spoofed);
    }
    // Masquerading keeps a container's source port even if a socket on the host has bound it. So a
    // SYN from an ephemeral port may hit an endpoint's port by chance, and is let through.
    let may_be_masqueraded = is_syn(ip) && tuple.local_port >= FIRST_EPHEMERAL_PORT;
    if is_port_claimed && !is_granted && !may_be_masqueraded {
        return Err(match cx.topology.host.is_group(ip.destination) {
            true => DropReason::Looped,
            false => DropReason::Spoofed,
        });
    }
    if let Some(next) = relay::from_kernel(cx, is_relayed_port)? {
        return Ok(Some(next));
    }
    // Without a flow, the replies would go to that entry's owner.
    known
        .filter(|&slot| (is_granted || cx.connections.table[slot].relay.is_some()) && !is_reset(ip))
        .inspect(|&slot| cx.connections.remove(slot));
    slot.inspect(|&replaced| cx.flows.remove(replaced));
    // A granted port needs no flow to let replies in. A granted protocol does, because an endpoint may
    // claim one of its ports later.
    match (is_granted, is_port_claimed) {
        (true, true) => Ok(None),
        (true, false) => cx.learn_flow().or(Ok(())).map(|()| None),
        (false, _) => cx.learn_flow().map(|()| None),
    }
}
