//! Reads the kernel's neighbour table, and has the kernel resolve a neighbour.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::RouteNetlinkMessage::{GetNeighbour, NewNeighbour};
use netlink_packet_route::neighbour::NeighbourAttribute::{
    Destination, ExtFlags, LinkLayerAddress,
};
use netlink_packet_route::neighbour::NeighbourState as Nud;
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourFlags, NeighbourMessage};
use usnet_packet::host::{NeighbourState, NextHop};
use usnet_sys::netlink::Netlink;

use super::{dump, routes};

/// `None` unless it is an ARP or neighbour discovery entry.
pub(super) fn parse(message: &NeighbourMessage) -> Option<(NextHop, NeighbourState)> {
    let (mut address, mut mac) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            &Destination(NeighbourAddress::Inet(ip)) => address = Some(ip.into()),
            &Destination(NeighbourAddress::Inet6(ip)) => address = Some(ip.into()),
            LinkLayerAddress(bytes) => mac = bytes[..].try_into().ok(),
            _ => {}
        }
    }
    let header = &message.header;
    let state = match (header.state, mac) {
        (Nud::Permanent, Some(mac)) => NeighbourState::Permanent(mac),
        (Nud::Stale, Some(mac)) => NeighbourState::Stale(mac),
        (Nud::Failed, _) => NeighbourState::Failed,
        (_, Some(mac)) => NeighbourState::Valid(mac),
        (_, None) => NeighbourState::Unknown,
    };
    let is_ip = |&address: &IpAddr| header.family == routes::family(address);
    let address = address.filter(is_ip)?;
    (!header.flags.contains(NeighbourFlags::Proxy)).then_some(((header.ifindex, address), state))
}

fn message((device, address): NextHop) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    (message.header.family, message.header.ifindex) = (routes::family(address), device);
    message.attributes.push(Destination(match address {
        IpAddr::V4(address) => NeighbourAddress::Inet(address),
        IpAddr::V6(address) => NeighbourAddress::Inet6(address),
    }));
    message
}

/// As `ip neighbour get`. An old failure counts as unknown, since the next use tries again.
pub fn look_up(netlink: &mut Netlink, hop: NextHop) -> NeighbourState {
    let answer = netlink.request(GetNeighbour(message(hop)), 0);
    let entry = match answer.unwrap_or_default().pop() {
        Some(NewNeighbour(entry)) => parse(&entry),
        _ => None,
    };
    match entry {
        None | Some((_, NeighbourState::Failed)) => NeighbourState::Unknown,
        Some((_, state)) => state,
    }
}

/// The permanent entries.
pub fn permanent(netlink: &mut Netlink) -> io::Result<Vec<(NextHop, NeighbourState)>> {
    let entries = dump::permanent_neighbours(netlink)?;
    Ok(entries.iter().filter_map(parse).collect())
}

/// Makes the kernel do what it would for a packet of its own to `hop`: resolve it, or check that it
/// is still there. It needs `CAP_NET_ADMIN`.
pub fn mark_used(netlink: &mut Netlink, hop: NextHop) -> io::Result<()> {
    // `NTF_USE` would make an entry dynamic that the operator or a routing daemon maintains.
    let is_dynamic = |entry: &NeighbourMessage| {
        let has_extended_flags = |it: &_| matches!(it, ExtFlags(flags) if !flags.is_empty());
        matches!(entry.header.state, Nud::Stale | Nud::Failed | Nud::None)
            && !entry.header.flags.contains(NeighbourFlags::ExtLearned)
            && !entry.attributes.iter().any(has_extended_flags)
    };
    match netlink.request(GetNeighbour(message(hop)), 0) {
        Ok(answer) if matches!(&answer[..], [NewNeighbour(entry)] if is_dynamic(entry)) => {}
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => {}
        other => return other.map(drop),
    }
    let mut request = message(hop);
    request.header.flags = NeighbourFlags::Use;
    netlink.execute(NewNeighbour(request), NLM_F_CREATE)
}
