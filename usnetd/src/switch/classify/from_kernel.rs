//! A packet from the kernel starts a flow, which lets the replies in. The kernel may send anything,
//! except on an endpoint's flow or from an endpoint's port.

use super::context::{Context, is_syn};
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
    let is_granted = claim.is_some_and(|claim| claim.held_by(Link::Kernel).is_some());
    let is_port_claimed = claim.is_some_and(|claim| claim.shape.scope == Scope::Port);
    if slot.is_some_and(|slot| !(is_syn(ip) && cx.flows.table[slot].yields_to_syn(is_granted))) {
        return Err(DropReason::Spoofed);
    }
    if is_port_claimed && !is_granted {
        if cx.connections.is_live(&tuple, cx.at.now) {
            return Err(DropReason::Spoofed);
        }
        // Masquerading keeps a container's source port even if a socket on the host has bound it.
        // So a SYN from an ephemeral port may hit an endpoint's port by chance, and is let through.
        if !(is_syn(ip) && tuple.local_port >= FIRST_EPHEMERAL_PORT) {
            return Err(match cx.topology.host.is_group(ip.destination) {
                true => DropReason::Looped,
                false => DropReason::Spoofed,
            });
        }
    }
    slot.inspect(|&replaced| cx.flows.remove(replaced));
    // A granted port needs no flow to let replies in. A granted protocol does, because an endpoint may
    // claim one of its ports later.
    match (is_granted, is_port_claimed) {
        (true, true) => Ok(()),
        (true, false) => cx.learn_flow().or(Ok(())),
        (false, _) => cx.learn_flow(),
    }
}
