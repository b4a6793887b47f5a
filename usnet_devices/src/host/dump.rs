//! The kernel's address, route and neighbour tables, as netlink messages.

use std::io;

use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::RouteMessage;
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use usnet_packet::{Mac, is_group};
use usnet_sys::netlink::Netlink;

/// Requests the table with the message `$get`, and unwraps its `$new` entries.
macro_rules! dump {
    ($netlink:expr, $get:ident, $new:ident) => {{
        let entries = $netlink.dump(Message::$get(Default::default()))?;
        Vec::from_iter(entries.into_iter().filter_map(|entry| match entry {
            Message::$new(entry) => Some(entry),
            _ => None,
        }))
    }};
}

pub(crate) fn addresses(netlink: &mut Netlink) -> io::Result<Vec<AddressMessage>> {
    Ok(dump!(netlink, GetAddress, NewAddress))
}

/// The routes of all tables.
pub(crate) fn routes(netlink: &mut Netlink) -> io::Result<Vec<RouteMessage>> {
    Ok(dump!(netlink, GetRoute, NewRoute))
}

/// The unicast addresses that an interface accepts besides its own, as `bridge fdb` lists them.
pub(crate) fn unicast_filter(netlink: &mut Netlink, index: u32) -> io::Result<Vec<Mac>> {
    let mut request = NeighbourMessage::default();
    (request.header.family, request.header.ifindex) = (AddressFamily::Bridge, index);
    let entries = netlink.dump(Message::GetNeighbour(request))?.into_iter();
    let attributes = entries.flat_map(|entry| match entry {
        Message::NewNeighbour(entry) if entry.header.ifindex == index => entry.attributes,
        _ => Vec::new(),
    });
    let macs = attributes.filter_map(|attribute| match attribute {
        NeighbourAttribute::LinkLayerAddress(mac) => mac.try_into().ok(),
        _ => None,
    });
    Ok(macs.filter(|&mac| !is_group(mac)).collect())
}

pub(crate) fn permanent_neighbours(netlink: &mut Netlink) -> io::Result<Vec<NeighbourMessage>> {
    let mut entries = dump!(netlink, GetNeighbour, NewNeighbour);
    entries.retain(|entry| entry.header.state == NeighbourState::Permanent);
    Ok(entries)
}
