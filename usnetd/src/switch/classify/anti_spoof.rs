//! Stops an endpoint from sending in another's name: checks the source MAC and IP addresses, ARP
//! and neighbour discovery, and offload metadata. `from_endpoint` checks the source port.

use std::net::IpAddr;

use usnet_packet::{Content, Frame, Ip, Neighbour, NeighbourKind, Offload, Packet};
use usnet_packet::{Pool, TransportChecksum, is_group, is_peer, solicitation};

use crate::switch::topology::Topology;
use crate::switch::verdict::OrDrop;
use crate::switch::{Arrival, DropReason, EndpointId, Link};

/// The smallest GSO size, as Linux's `tcp_min_snd_mss`. It bounds the work that one frame causes.
const MIN_SEGMENT_SIZE: u16 = 48;
/// Smaller GSO sizes are rate-limited. This is IPv4's default MSS less 40 bytes of TCP options.
pub(super) const MIN_COMMON_SEGMENT_SIZE: u16 = 496;
/// The offset of the IPv6 source address in an untagged frame.
const IPV6_SOURCE: usize = 22;

/// Checks that the offload metadata matches the headers. If the GSO size is uncommonly small,
/// returns the number of segments.
#[inline]
pub(super) fn check_offload(packet: &Packet, frame: &Frame) -> OrDrop<Option<usize>> {
    let (checksum, tiny_size) = match frame.offload {
        Offload::Unverified | Offload::Verified | Offload::Reassembled { .. } => return Ok(None),
        Offload::Partial(checksum) => (checksum, None),
        Offload::Segments(checksum, size) if size.get() >= MIN_SEGMENT_SIZE => {
            let is_tiny = size.get() < MIN_COMMON_SEGMENT_SIZE;
            (checksum, is_tiny.then_some(usize::from(size.get())))
        }
        _ => return Err(DropReason::BadOffload),
    };
    match &packet.content {
        Content::Ip(ip) if is_checksum_field(checksum, ip, frame) => {
            Ok(tiny_size.map(|size| frame.len() / size))
        }
        _ => Err(DropReason::BadOffload),
    }
}

/// Whether an offloaded checksum will land in the TCP or UDP checksum field. Anywhere else it
/// could rewrite a header after the switch has checked it.
#[inline(always)]
pub(super) fn is_checksum_field(checksum: TransportChecksum, ip: &Ip, frame: &[u8]) -> bool {
    ip.checksum_location() == Some(checksum) && ip.segment().end == frame.len()
}

/// Checks the frame's source and announced addresses. Root's endpoint may use a MAC address of its own,
/// which the switch learns here. It is then a separate host, and gets all frames for that MAC.
#[inline]
pub(super) fn check_addresses(
    topology: &mut Topology,
    sender: EndpointId,
    packet: &Packet,
    frame: &[u8],
) -> OrDrop<()> {
    let (endpoint, mac) = (&topology[sender], packet.source_mac);
    let (interface, rights) = (endpoint.interface, &endpoint.rights);
    let uses_host_mac = topology[interface].is_host_mac(mac);
    let is_allowed = match &packet.content {
        Content::Ip(ip) if uses_host_mac => {
            topology.host.has(ip.source) || rights.may_own(ip.source)
        }
        Content::Ip(ip) => is_free(topology, sender, ip.source),
        Content::Neighbour(message) if message.mac.is_some_and(|named| named != mac) => false,
        Content::Neighbour(message) if uses_host_mac => {
            may_announce(topology, sender, message, frame)
        }
        Content::Neighbour(message) => is_free(topology, sender, message.address),
        _ => true,
    };
    if !is_allowed {
        return Err(DropReason::Spoofed);
    }
    if !uses_host_mac {
        match topology[interface].endpoint_with_mac(mac) {
            Some(owner) if owner == Link::Endpoint(sender) => {}
            None if rights.user == 0 && !is_group(mac) => {
                topology[interface].set_endpoint_mac(sender, mac);
                topology.learned_mac = Some((interface, mac, sender));
            }
            _ => return Err(DropReason::Spoofed),
        }
    }
    Ok(())
}

/// Keeps an endpoint from announcing an address that the host has on another interface, such as a
/// balancer's virtual IP address on `lo`. A solicitation gets one of this interface's as its source.
pub(super) fn hide_virtual_address(
    topology: &Topology,
    at: Arrival,
    packet: &Packet,
    frame: &mut Frame,
    pool: &mut Pool,
) -> OrDrop<()> {
    let Content::Neighbour(Neighbour { kind, address, .. }) = packet.content else {
        return Ok(());
    };
    let (host, index) = (&topology.host, topology[at.interface].index);
    if !topology.kernel_enabled || !host.has(address) || host.all.on(index).any(|it| it == address)
    {
        return Ok(());
    }
    let replacement = match kind {
        NeighbourKind::Solicitation(target) if target != address => (host.all)
            .solicitation_source(index, address, target)
            .and_then(|source| solicitation(packet.source_mac, source, target, pool)),
        _ => None,
    };
    let original = std::mem::replace(frame, replacement.ok_or(DropReason::Spoofed)?);
    pool.recycle(original);
    Ok(())
}

/// Whether neither the host nor another endpoint has the address.
fn is_free(topology: &Topology, sender: EndpointId, address: IpAddr) -> bool {
    let claims = &topology[topology[sender].interface].claims;
    (is_peer(address) || address.is_unspecified())
        && !topology.host.has(address)
        && (claims.owners(address)).all(|owner| owner == Link::Endpoint(sender))
}

/// Whether an ARP or neighbour discovery message names only addresses that the endpoint uses.
fn may_announce(topology: &Topology, id: EndpointId, message: &Neighbour, frame: &[u8]) -> bool {
    let rights = &topology[id].rights;
    let claims = &topology[topology[id].interface].claims;
    let uses = |address| {
        topology.host.has(address)
            || (claims.owners(address)).any(|owner| owner == Link::Endpoint(id))
            // It may connect from that address without a claim.
            || (rights.stack_id.is_some() && rights.may_own(address))
            || (rights.learns_flows && rights.may_own(address) && is_free(topology, id, address))
    };
    // A neighbour advertisement has a source address as well as a target.
    let source = frame.get(IPV6_SOURCE..).and_then(<[u8]>::first_chunk::<16>);
    let source = source.filter(|_| message.address.is_ipv6());
    (message.kind != NeighbourKind::Router || rights.user == 0)
        && uses(message.address)
        && source.is_none_or(|&source| uses(source.into()))
}
