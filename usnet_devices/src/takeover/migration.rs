//! Moves addresses, routes and permanent neighbours between a NIC and its TAP, for macvtap and virtio.
//!
//! Everything is added to the new interface before it is removed from the old one. So an
//! interrupted move loses nothing, and a later call can finish or reverse it.

use std::fs;
use std::io;
use std::io::ErrorKind::{self, AlreadyExists, ResourceBusy};
use std::path::{Path, PathBuf};

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::RouteAttribute::{self, *};
use netlink_packet_route::route::{
    RouteFlags, RouteMessage, RouteNextHopFlags, RouteProtocol, RouteType,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use usnet_sys::netlink::Netlink;
use usnet_sys::{Context, retry_while_busy};

use crate::host::netdev::Netdev;
use crate::host::{dump, sysctl};

/// `USER_HZ`, the unit of a route's remaining lifetime.
const TICKS: u32 = 100;

fn settings(version: &str, netdev: &Netdev) -> PathBuf {
    format!("/proc/sys/net/{version}/conf/{}", netdev.name).into()
}

/// Copies a sysctl, unless `to` has its value: some have side effects. One that cannot be read or written needs no copy.
fn copy_sysctl(from: &Path, to: &Path) {
    if let Some(value) = fs::read(from)
        .ok()
        .filter(|it| fs::read(to).ok().as_ref() != Some(it))
    {
        let _ = fs::write(to, value);
    }
}

/// Gives `to` the Ethernet address, MTU and sysctls of `from`, and brings it up if that is.
pub(super) fn imitate(netlink: &mut Netlink, from: &Netdev, to: &Netdev) -> io::Result<()> {
    let (mac, now) = (from.interface()?.mac, Netdev::by_index(netlink, to.index)?);
    // Setting the same address again would flush the neighbours.
    if now.mac != Some(mac) {
        to.set(netlink, LinkAttribute::Address(mac.into()))?;
    }
    OnLoss::Warn.apply(
        to.set(netlink, LinkAttribute::Mtu(from.mtu as u32))
            .context("copying the MTU"),
    )?;
    for kind in ["ipv4/conf", "ipv6/conf", "ipv4/neigh", "ipv6/neigh"] {
        let [from, to] = [from, to].map(|it| Path::new("/proc/sys/net").join(kind).join(&it.name));
        for setting in fs::read_dir(from).into_iter().flatten().flatten() {
            // Each of these repeats another in coarser units.
            if !["base_reachable_time", "retrans_time"]
                .map(Some)
                .contains(&setting.file_name().to_str())
            {
                copy_sysctl(&setting.path(), &to.join(setting.file_name()));
            }
        }
    }
    match from.is_up {
        true => to
            .bring_up(netlink, LinkFlags::empty())
            .context(format_args!("bringing {} up", to.name)),
        false => Ok(()),
    }
}

/// Lets `to` make IPv6 addresses as `from` does. [`imitate`] has stopped that, until [`migrate`] has brought the old ones.
pub(super) fn copy_address_generation(
    netlink: &mut Netlink,
    from: &Netdev,
    to: &Netdev,
) -> io::Result<()> {
    let mode = sysctl(&format!("ipv6/conf/{}/addr_gen_mode", from.name));
    mode.map_or(Ok(()), |[mode]: [u8; 1]| {
        to.set_address_generation(netlink, mode.into())
    })
}

/// Fails if a route of the interface cannot be moved as it is.
pub(super) fn check(netlink: &mut Netlink, netdev: &Netdev) -> io::Result<()> {
    let mut attributes = routes(netlink, netdev)?
        .into_iter()
        .flat_map(|route| route.attributes);
    if attributes.any(|attribute| matches!(attribute, NhId(_))) {
        let why = "a route uses a nexthop object, which cannot be moved";
        return Err(io::Error::new(ErrorKind::Unsupported, why));
    }
    Ok(())
}

/// What to do if something cannot be moved.
#[derive(Clone, Copy)]
pub(super) enum OnLoss {
    Fail,
    /// For the way back, where stopping would leave the host offline.
    Warn,
}

impl OnLoss {
    fn apply(self, result: io::Result<()>) -> io::Result<()> {
        match (self, &result) {
            (Self::Warn, Err(error)) => tracing::warn!("{error}; set that up again"),
            _ => return result,
        }
        Ok(())
    }
}

fn ignore(kind: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == kind => Ok(()),
        result => result,
    }
}

pub(super) fn migrate(
    netlink: &mut Netlink,
    from: &Netdev,
    to: &Netdev,
    on_loss: OnLoss,
) -> io::Result<()> {
    on_loss.apply(check(netlink, from))?;
    let addresses = addresses(netlink, from)?;
    let routes = routes(netlink, from)?;
    let neighbours = neighbours(netlink, from)?;

    // Skip duplicate address detection: the addresses have passed it already, and would be unusable
    // while it ran.
    let detection = settings("ipv6", to).join("accept_dad");
    let before =
        fs::read(&detection).and_then(|before| fs::write(&detection, "0").map(|()| before));
    let added = addresses.iter().try_for_each(|address| {
        let request = Message::NewAddress(move_address(address, from, to));
        on_loss.apply(
            ignore(AlreadyExists, netlink.execute(request, NLM_F_CREATE))
                .context("moving an address"),
        )
    });
    let added = added.and_then(|()| await_addresses(netlink, to));
    before.and_then(|before| fs::write(&detection, before)).ok();
    added?;

    for route in &routes {
        let flags = match is_multipath(route) {
            true => NLM_F_CREATE | NLM_F_REPLACE,
            false => NLM_F_CREATE | NLM_F_APPEND,
        };
        let request = Message::NewRoute(move_route(route, from, to));
        on_loss.apply(
            ignore(AlreadyExists, netlink.execute(request, flags)).context("moving a route"),
        )?;
    }
    for mut moved in neighbours.iter().cloned() {
        moved.header.ifindex = to.index;
        let added = netlink.execute(Message::NewNeighbour(moved), NLM_F_CREATE | NLM_F_REPLACE);
        on_loss.apply(added.context("moving a neighbour"))?;
    }

    // Errors are ignored, because one removal may delete later entries too.
    for route in routes.iter().rev().filter(|route| !is_multipath(route)) {
        let _ = netlink.execute(Message::DelRoute(move_route(route, from, from)), 0);
    }
    for neighbour in neighbours {
        let _ = netlink.execute(Message::DelNeighbour(neighbour), 0);
    }
    for address in addresses.into_iter().rev() {
        let _ = netlink.execute(Message::DelAddress(address), 0);
    }
    Ok(())
}

/// Makes the kernel send IPv6 multicast on `to`. Every interface has a multicast route, and the
/// kernel uses the first. If that is on `from`, which has lost its addresses, `to` gets a route
/// with a lower metric.
pub(super) fn move_multicast(netlink: &mut Netlink, from: &Netdev, to: &Netdev) -> io::Result<()> {
    let first = dump::routes(netlink)?.into_iter().find(|route| {
        route.header.kind == RouteType::Multicast
            && route.header.address_family == AddressFamily::Inet6
    });
    let Some(route) = first.filter(|route| uses(route, from)) else {
        return Ok(());
    };
    let mut better = move_route(&route, from, to);
    for attribute in &mut better.attributes {
        if let Priority(metric) = attribute {
            *metric = metric.saturating_sub(1).max(1);
        }
    }
    let added = netlink.execute(Message::NewRoute(better), NLM_F_CREATE);
    added.context("adding an IPv6 multicast route")
}

fn addresses(netlink: &mut Netlink, netdev: &Netdev) -> io::Result<Vec<AddressMessage>> {
    let mut addresses = dump::addresses(netlink)?;
    addresses.retain(|address| address.header.index == netdev.index);
    // A new IPv6 address goes to the front of the list, and a new IPv4 address to its end.
    let first_v6 =
        addresses.partition_point(|address| address.header.family == AddressFamily::Inet);
    addresses[first_v6..].reverse();
    Ok(addresses)
}

/// Waits until the link's addresses are usable. Even without duplicate address detection, an IPv6
/// address is briefly tentative, and no route can use it as its source. Without carrier it stays
/// tentative, so a timeout is no error.
fn await_addresses(netlink: &mut Netlink, netdev: &Netdev) -> io::Result<()> {
    use netlink_packet_route::address::AddressHeaderFlags as Flags;
    let tentative = |address: &AddressMessage| address.header.flags.contains(Flags::Tentative);
    let check = || match addresses(netlink, netdev)?.iter().any(tentative) {
        true => Err(ResourceBusy.into()),
        false => Ok(()),
    };
    ignore(ResourceBusy, retry_while_busy(check))
}

fn move_address(address: &AddressMessage, from: &Netdev, to: &Netdev) -> AddressMessage {
    let mut moved = address.clone();
    moved.header.index = to.index;
    // The default label is the interface's name, so remove it. Keep a custom label such as
    // `eth0:web`.
    let default_label = AddressAttribute::Label(from.name.clone());
    moved.attributes.retain(|it| *it != default_label);
    moved
}

fn uses(route: &RouteMessage, netdev: &Netdev) -> bool {
    route.attributes.iter().any(|attribute| match attribute {
        Oif(index) => *index == netdev.index,
        MultiPath(hops) => hops.iter().any(|hop| hop.interface_index == netdev.index),
        _ => false,
    })
}

fn is_multipath(route: &RouteMessage) -> bool {
    route.attributes.iter().any(|it| matches!(it, MultiPath(_)))
}

/// The link's routes in all tables, except those that the kernel derives from addresses. Routes
/// with a gateway come last, because they depend on the others.
fn routes(netlink: &mut Netlink, netdev: &Netdev) -> io::Result<Vec<RouteMessage>> {
    let mut routes = dump::routes(netlink)?;
    routes.retain(|route| uses(route, netdev) && route.header.protocol != RouteProtocol::Kernel);
    let indirect = |it: &RouteAttribute| matches!(it, Gateway(_) | Via(_) | MultiPath(_));
    routes.sort_by_key(|route| route.attributes.iter().any(indirect));
    Ok(routes)
}

/// The same route on `to`, without the flags and attributes that the kernel reports but refuses in
/// a request.
fn move_route(route: &RouteMessage, from: &Netdev, to: &Netdev) -> RouteMessage {
    let mut moved = route.clone();
    moved.header.flags &= RouteFlags::Onlink;
    moved.attributes.retain_mut(|attribute| {
        match attribute {
            Oif(index) => *index = to.index,
            MultiPath(hops) => {
                for hop in hops {
                    hop.flags &= RouteNextHopFlags::Onlink;
                    if hop.interface_index == from.index {
                        hop.interface_index = to.index;
                    }
                }
            }
            // The route keeps the next hops that the object stood for.
            NhId(_) => return false,
            CacheInfo(cache) if cache.expires == 0 => return false,
            CacheInfo(cache) => *attribute = Expires(cache.expires.div_ceil(TICKS)),
            _ => {}
        }
        true
    });
    moved
}

fn neighbours(netlink: &mut Netlink, netdev: &Netdev) -> io::Result<Vec<NeighbourMessage>> {
    use NeighbourAttribute::{Destination, LinkLayerAddress};
    let mut entries = dump::permanent_neighbours(netlink)?;
    entries.retain(|entry| entry.header.ifindex == netdev.index);
    for entry in &mut entries {
        let is_address = |it: &_| matches!(it, Destination(_) | LinkLayerAddress(_));
        entry.attributes.retain(is_address);
    }
    Ok(entries)
}
