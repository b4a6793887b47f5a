//! A packet from the kernel starts a flow, which lets the replies in. The kernel may send anything,
//! except on an endpoint's flow or from an endpoint's port.

use usnet_packet::Ip;

use super::context::{Arrival, Context, is_syn};
use super::services::Services;
use crate::switch::claims::Scope;
use crate::switch::flows::Flows;
use crate::switch::topology::Topology;
use crate::switch::{DropReason, ForwardReason, Link, Verdict};

/// The start of Linux's default `ip_local_port_range`, in a container too.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

#[inline]
pub(super) fn check(
    cx: &Context,
    flows: &mut Flows,
    services: &Services,
) -> Result<(), DropReason> {
    let (ip, tuple) = (cx.ip, cx.ip.outbound());
    let slot = cx.find_outbound_flow(flows);
    if let Some(slot) = slot.filter(|&slot| flows[slot].owner == Link::Host) {
        flows[slot].send(ip, cx.frame, cx.at.now);
        return Ok(());
    }
    let claim = cx.claim_for(&tuple);
    let is_granted = claim.is_some_and(|claim| claim.held_by(Link::Host).is_some());
    let is_port_claimed = claim.is_some_and(|claim| claim.scope() == Scope::Port);
    if slot.is_some_and(|slot| !(is_syn(ip) && flows[slot].yields_to_syn(is_granted))) {
        return Err(DropReason::Spoofed);
    }
    if is_port_claimed && !is_granted {
        if services.has_connection(&tuple, cx.at.now) {
            return Err(DropReason::Spoofed);
        }
        // Masquerading keeps a container's source port even if a socket on the host has bound it.
        // So a SYN from an ephemeral port may hit an endpoint's port by chance, and is let through.
        if !(is_syn(ip) && tuple.local_port >= FIRST_EPHEMERAL_PORT) {
            return Err(match cx.host().is_group(ip.destination) {
                true => DropReason::Looped,
                false => DropReason::Spoofed,
            });
        }
    }
    if let Some(replaced) = slot {
        flows.remove(replaced);
    }
    // A grant lets the replies in anyway. One for a whole protocol still needs flows, because an
    // endpoint may claim a port of it later.
    match (is_granted, is_port_claimed) {
        (true, true) => Ok(()),
        (true, false) => cx.learn_flow(flows).or(Ok(())),
        (false, _) => cx.learn_flow(flows),
    }
}

/// Returns whether the packet is a DHCP request, and if so lets the replies in. A flow could not:
/// they do not mirror the request's addresses.
#[inline]
pub(super) fn note_dhcp(topology: &mut Topology, at: Arrival, ip: &Ip, frame: &[u8]) -> bool {
    let Some(request) = ip.dhcp(frame).filter(|dhcp| dhcp.is_request) else {
        return false;
    };
    topology[at.interface].note_dhcp_request(request, at.now);
    true
}

/// A frame that the switch cannot read is dropped for `reason`, unless the kernel sent it.
pub(crate) fn unparsable(from: Link, reason: DropReason) -> Result<Verdict, DropReason> {
    match from {
        Link::Host => Ok(Verdict::unhashed(Link::Nic, ForwardReason::Outgoing)),
        _ => Err(reason),
    }
}
