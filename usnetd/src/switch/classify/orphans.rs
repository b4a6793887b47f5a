//! What the switch sends for an endpoint that has gone: RSTs to its peers, and its held frames.

use usnet_packet::{Content, Frame, Mac, Packet, Pool, Tuple, answer};

use super::services::translate;
use crate::switch::connections::Connections;
use crate::switch::flows::Flows;
use crate::switch::topology::Topology;
use crate::switch::{Admission, DropReason, ForwardReason, InterfaceId, Link, Seconds, Verdict};

pub(crate) fn next_resets(
    topology: &Topology,
    flows: &Flows,
    connections: &mut Connections,
    now: Seconds,
    pool: &mut Pool,
) -> Option<(InterfaceId, Link, Vec<Frame>)> {
    let (tuple, connection) = connections.next_to_reset(now)?;
    let (interface, [source, destination]) = (connection.interface(), connection.macs);
    let (wire, next_hop) = match connections.translation(&tuple) {
        Some(nat) => (nat.wire, nat.next_hop.unwrap_or(destination)),
        None => (tuple, destination),
    };
    let reset = |sequence| answer::abort([source, next_hop], &wire, sequence, pool);
    let resets = connection.reset_sequences().map(reset).collect();
    let to = link_to_peer(topology, flows, interface, next_hop, &wire, now);
    Some((interface, to, resets))
}

pub(crate) fn forward_held(
    topology: &Topology,
    flows: &Flows,
    interface: InterfaceId,
    frame: &mut Frame,
    admission: &Admission,
    now: Seconds,
) -> Result<Verdict, DropReason> {
    let packet = Packet::parse(frame).or(Err(DropReason::Malformed))?;
    let (Content::Ip(ip), tuple) = (&packet.content, &admission.tuple) else {
        return Err(DropReason::Malformed);
    };
    if let Some(nat) = admission.translation {
        return translate(frame, ip, nat);
    }
    match link_to_peer(
        topology,
        flows,
        interface,
        packet.destination_mac,
        tuple,
        now,
    ) {
        // The frame has not been validated for the kernel.
        Link::Host => Err(DropReason::Spoofed),
        to => Ok(Verdict::forward(to, tuple, ForwardReason::Outgoing)),
    }
}

/// The link of a connection's peer, which may be another stack on this machine.
fn link_to_peer(
    topology: &Topology,
    flows: &Flows,
    interface: InterfaceId,
    mac: Mac,
    tuple: &Tuple,
    now: Seconds,
) -> Link {
    let peer_tuple = tuple.reversed();
    let local = match topology[interface].endpoint_with_mac(mac) {
        None if topology[interface].is_host_mac(mac) => {
            let flow_owner = flows
                .peek(&peer_tuple, interface, now)
                .map(|flow| flow.owner);
            flow_owner.or_else(|| topology.receiver(interface, &peer_tuple))
        }
        endpoint => endpoint,
    };
    local.unwrap_or(Link::Nic)
}
