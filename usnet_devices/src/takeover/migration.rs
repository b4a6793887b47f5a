//! Moves addresses, routes and permanent neighbours between a NIC and its TAP, for macvtap.
//!
//! Everything is added to the new interface before it is removed from the old one. So an
//! interrupted move loses nothing, and a later call can finish or reverse it.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteMessage, RouteNextHopFlags, RouteProtocol, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use usnet_sys::netlink::Netlink;
use usnet_sys::{Context, retry_while_busy};

use crate::host::link::Link;

/// `USER_HZ`, the unit of a route's remaining lifetime.
const TICKS: u32 = 100;

fn settings(version: &str, link: &Link) -> PathBuf {
    ["/proc/sys/net", version, "conf", &link.name]
        .iter()
        .collect()
}

/// Gives `to` the IP settings of `from`, such as whether it forwards or takes router advertisements.
pub(super) fn copy_settings(from: &Link, to: &Link) {
    for version in ["ipv4", "ipv6"] {
        for setting in fs::read_dir(settings(version, from))
            .into_iter()
            .flatten()
            .flatten()
        {
            // Some cannot be read or written, and those need no copy.
            let _ = fs::read(setting.path())
                .map(|value| fs::write(settings(version, to).join(setting.file_name()), value));
        }
    }
}

pub(super) fn migrate(netlink: &mut Netlink, from: &Link, to: &Link) -> io::Result<()> {
    let (addresses, routes, neighbours) = (
        addresses(netlink, from)?,
        routes(netlink, from)?,
        neighbours(netlink, from)?,
    );
    let ignore_existing = |result: io::Result<_>| match result {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => result.map(drop::<Vec<Message>>),
    };

    // Skip duplicate address detection: the addresses have passed it already, and would be unusable
    // while it ran.
    let detection = settings("ipv6", to).join("accept_dad");
    let before =
        fs::read(&detection).and_then(|before| fs::write(&detection, "0").map(|()| before));
    let added = addresses.iter().try_for_each(|address| {
        ignore_existing(netlink.request(
            Message::NewAddress(move_address(address, from, to)),
            NLM_F_CREATE,
        ))
        .context("moving an address")
    });
    let added = added.and_then(|()| await_addresses(netlink, to));
    before.and_then(|before| fs::write(&detection, before)).ok();
    added?;

    for route in &routes {
        let flags = NLM_F_CREATE
            | if is_multipath(route) {
                NLM_F_REPLACE
            } else {
                NLM_F_APPEND
            };
        ignore_existing(netlink.request(Message::NewRoute(move_route(route, from, to)), flags))
            .context("moving a route")?;
    }
    for neighbour in &neighbours {
        let mut moved = neighbour.clone();
        moved.header.ifindex = to.index;
        netlink
            .request(Message::NewNeighbour(moved), NLM_F_CREATE | NLM_F_REPLACE)
            .context("moving a neighbour")?;
    }

    // Errors are ignored, because one removal may delete later entries too.
    let routes = routes
        .iter()
        .rev()
        .filter(|route| !is_multipath(route))
        .map(|route| Message::DelRoute(move_route(route, from, from)));
    let neighbours = neighbours.into_iter().map(Message::DelNeighbour);
    for removal in routes
        .chain(neighbours)
        .chain(addresses.into_iter().rev().map(Message::DelAddress))
    {
        let _ = netlink.request(removal, 0);
    }
    Ok(())
}

/// Makes the kernel send IPv6 multicast on `to`. Every interface has a multicast route, and the
/// kernel uses the first. If that is on `from`, which has lost its addresses, `to` gets a route
/// with a lower metric.
pub(super) fn prefer_for_multicast(
    netlink: &mut Netlink,
    from: &Link,
    to: &Link,
) -> io::Result<()> {
    let all = netlink.dump(Message::GetRoute(RouteMessage::default()))?;
    let first = all.into_iter().find_map(|answer| match answer {
        Message::NewRoute(route)
            if route.header.kind == RouteType::Multicast
                && route.header.address_family == AddressFamily::Inet6 =>
        {
            Some(route)
        }
        _ => None,
    });
    let Some(route) = first.filter(|route| route.attributes.iter().any(|it| uses(it, from))) else {
        return Ok(());
    };
    let mut better = move_route(&route, from, to);
    for attribute in &mut better.attributes {
        if let RouteAttribute::Priority(metric) = attribute {
            *metric = metric.saturating_sub(1).max(1);
        }
    }
    let added = netlink.request(Message::NewRoute(better), NLM_F_CREATE);
    added.map(drop).context("adding a route for IPv6's groups")
}

fn addresses(netlink: &mut Netlink, link: &Link) -> io::Result<Vec<AddressMessage>> {
    let on_link = |answer| match answer {
        Message::NewAddress(address) if address.header.index == link.index => Some(address),
        _ => None,
    };
    let mut addresses: Vec<_> = netlink
        .dump(Message::GetAddress(AddressMessage::default()))?
        .into_iter()
        .filter_map(on_link)
        .collect();
    // A new IPv6 address goes to the front of the list, and a new IPv4 address to its end.
    let first_v6 =
        addresses.partition_point(|address| address.header.family == AddressFamily::Inet);
    addresses[first_v6..].reverse();
    Ok(addresses)
}

/// Waits until the link's addresses are usable. Even without duplicate address detection, an IPv6
/// address is briefly tentative, and no route can use it as its source. Without carrier it stays
/// tentative, so a timeout is no error.
fn await_addresses(netlink: &mut Netlink, link: &Link) -> io::Result<()> {
    use netlink_packet_route::address::AddressHeaderFlags as Flags;
    let outcome = retry_while_busy(|| {
        let tentative = |address: &AddressMessage| address.header.flags.contains(Flags::Tentative);
        if addresses(netlink, link)?.iter().any(tentative) {
            Err(ErrorKind::ResourceBusy.into())
        } else {
            Ok(())
        }
    });
    match outcome {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(()),
        outcome => outcome,
    }
}

fn move_address(address: &AddressMessage, from: &Link, to: &Link) -> AddressMessage {
    let mut moved = address.clone();
    moved.header.index = to.index;
    // The default label is the interface's name, and is dropped. A custom one, such as `eth0:web`,
    // stays.
    moved
        .attributes
        .retain(|attribute| *attribute != AddressAttribute::Label(from.name.clone()));
    moved
}

fn uses(attribute: &RouteAttribute, link: &Link) -> bool {
    match attribute {
        RouteAttribute::Oif(index) => *index == link.index,
        RouteAttribute::MultiPath(hops) => hops.iter().any(|hop| hop.interface_index == link.index),
        _ => false,
    }
}

fn is_multipath(route: &RouteMessage) -> bool {
    route
        .attributes
        .iter()
        .any(|attribute| matches!(attribute, RouteAttribute::MultiPath(_)))
}

/// The link's routes in all tables, except those that the kernel derives from addresses. Routes
/// with a gateway come last, because they depend on the others.
fn routes(netlink: &mut Netlink, link: &Link) -> io::Result<Vec<RouteMessage>> {
    let through_link = |answer| match answer {
        Message::NewRoute(route)
            if route
                .attributes
                .iter()
                .any(|attribute| uses(attribute, link)) =>
        {
            Some(route)
        }
        _ => None,
    };
    let all = netlink.dump(Message::GetRoute(RouteMessage::default()))?;
    let mut routes: Vec<_> = all
        .into_iter()
        .filter_map(through_link)
        .filter(|route| route.header.protocol != RouteProtocol::Kernel)
        .collect();
    if routes
        .iter()
        .flat_map(|route| &route.attributes)
        .any(|attribute| matches!(attribute, RouteAttribute::NhId(_)))
    {
        return Err(io::Error::new(
            ErrorKind::Unsupported,
            "a route uses a nexthop object, which cannot be moved",
        ));
    }
    let indirect = |attribute: &RouteAttribute| {
        matches!(
            attribute,
            RouteAttribute::Gateway(_) | RouteAttribute::Via(_) | RouteAttribute::MultiPath(_)
        )
    };
    routes.sort_by_key(|route| route.attributes.iter().any(indirect));
    Ok(routes)
}

/// The same route on `to`, without the flags and attributes that the kernel reports but refuses in
/// a request.
fn move_route(route: &RouteMessage, from: &Link, to: &Link) -> RouteMessage {
    let mut moved = route.clone();
    moved.header.flags &= RouteFlags::Onlink;
    moved.attributes.retain_mut(|attribute| {
        match attribute {
            RouteAttribute::Oif(index) => *index = to.index,
            RouteAttribute::MultiPath(hops) => {
                for hop in hops {
                    hop.flags &= RouteNextHopFlags::Onlink;
                    if hop.interface_index == from.index {
                        hop.interface_index = to.index;
                    }
                }
            }
            RouteAttribute::CacheInfo(cache) if cache.expires == 0 => return false,
            RouteAttribute::CacheInfo(cache) => {
                *attribute = RouteAttribute::Expires(cache.expires.div_ceil(TICKS))
            }
            _ => {}
        }
        true
    });
    moved
}

fn neighbours(netlink: &mut Netlink, link: &Link) -> io::Result<Vec<NeighbourMessage>> {
    let permanent = |answer| match answer {
        Message::NewNeighbour(mut entry)
            if (entry.header.ifindex, entry.header.state)
                == (link.index, NeighbourState::Permanent) =>
        {
            entry.attributes.retain(|attribute| {
                matches!(
                    attribute,
                    NeighbourAttribute::Destination(_) | NeighbourAttribute::LinkLayerAddress(_)
                )
            });
            Some(entry)
        }
        _ => None,
    };
    Ok(netlink
        .dump(Message::GetNeighbour(NeighbourMessage::default()))?
        .into_iter()
        .filter_map(permanent)
        .collect())
}
