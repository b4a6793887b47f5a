//! A packet from the kernel starts a flow, which lets the replies in. The kernel may send anything,
//! except on an endpoint's flow or connection, or from an endpoint's port.

use usnet_packet::protocol;

use super::context::{Context, is_reset, is_syn};
use crate::switch::claims::Scope;
use crate::switch::verdict::OrDrop;
use crate::switch::{DropReason, Link};

/// The start of Linux's default `ip_local_port_range`, in a container too.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

#[inline]
pub(super) fn check(cx: &mut Context) -> OrDrop<()> {
    let (ip, tuple) = (cx.ip, cx.ip.outbound());
    let slot = cx.find_outbound_flow();
    if let Some(slot) = slot.filter(|&slot| cx.flows.table[slot].owner == Link::Kernel) {
        cx.flows.table[slot].send(ip, cx.frame, cx.at.now);
        return Ok(());
    }
    let claim = cx.claim_for(&tuple);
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
    if known.is_some_and(|slot| cx.connections.table[slot].is_in_use()) {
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
    // Without a flow, the replies would go to that entry's owner.
    known
        .filter(|_| is_granted && !is_reset(ip))
        .inspect(|&slot| cx.connections.remove(slot));
    slot.inspect(|&replaced| cx.flows.remove(replaced));
    // A granted port needs no flow to let replies in. A granted protocol does, because an endpoint may
    // claim one of its ports later.
    match (is_granted, is_port_claimed) {
        (true, true) => Ok(()),
        (true, false) => cx.learn_flow().or(Ok(())),
        (false, _) => cx.learn_flow(),
    }
}
