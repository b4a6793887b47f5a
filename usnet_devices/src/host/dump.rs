//! The kernel's address, route and neighbour tables, as netlink messages.

use std::io;

use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::AddressMessage;
use netlink_packet_route::neighbour::{NeighbourMessage, NeighbourState};
use netlink_packet_route::route::RouteMessage;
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

pub(crate) fn permanent_neighbours(netlink: &mut Netlink) -> io::Result<Vec<NeighbourMessage>> {
    let mut entries = dump!(netlink, GetNeighbour, NewNeighbour);
    entries.retain(|entry| entry.header.state == NeighbourState::Permanent);
    Ok(entries)
}
