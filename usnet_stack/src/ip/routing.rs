//! The two routing decisions. The kernel makes both for the host's addresses, so all of its routing
//! applies. An interface with its own addresses has only its subnets and a gateway.
//!
//! - [`choose_route`] runs on the program's thread, for a `connect` or a datagram's destination. It
//!   picks the stack, the interface and the source address.
//! - [`Forwarding::of`] runs for each packet, on the kernel's cached answer.

use std::net::IpAddr;

use nix::errno::Errno;
use usnet_packet::host::{Route, RouteKind, RouteQuery};
use usnet_packet::{Cidr, Mac};

use super::interface::{IpInterface, Via};
use super::route_cache::RouteAnswer;
use crate::options::{DEFAULT_HOP_LIMIT, IpSettings};
use crate::path::{AddressType, Path};

/// Which stack sends to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteDecision {
    /// Out of an interface.
    Interface {
        /// Its index.
        interface: u32,
        /// The address to send from.
        source: IpAddr,
        /// The type of the destination address.
        kind: AddressType,
    },
    /// The kernel sends it: the destination is the host itself, or is behind none of our
    /// interfaces.
    Kernel,
    /// The destination is an interface's own address. The kernel does not know it, so the shadow
    /// sockets for that address are on loopback.
    Loopback,
}

impl RouteDecision {
    /// The decision for the kernel's `route` to `destination`, if `interface` is ours and carries it.
    pub fn on(interface: u32, route: &Route, destination: IpAddr) -> Self {
        match route.kind {
            RouteKind::Local | RouteKind::Encapsulated => Self::Kernel,
            kind => Self::Interface {
                interface,
                source: route.source,
                kind: AddressType::of(destination, kind == RouteKind::Broadcast),
            },
        }
    }
}

/// The position of the interface on whose link a route leaves, and the Ethernet address to send from.
#[inline]
fn link_of<Q>(ifaces: &[IpInterface<Q>], route: &Route) -> Option<(usize, Mac)> {
    let position = |index| ifaces.iter().position(|iface| iface.index() == index);
    let direct = position(route.device).map(|it| (it, ifaces[it].interface.mac));
    direct.or_else(|| {
        let (parent, mac) = route.stacked_on?;
        Some((position(parent).filter(|&it| ifaces[it].is_shared())?, mac))
    })
}

/// In order of preference: an interface's own subnet, the `kernel`'s route if it is local or leaves
/// by one of our interfaces, an interface's own gateway, and the kernel's stack.
pub(super) fn choose_route<Q>(
    ifaces: &[IpInterface<Q>],
    query: RouteQuery,
    kernel: RouteAnswer,
) -> Result<RouteDecision, Errno> {
    if ifaces
        .iter()
        .any(|iface| iface.addresses.owns(query.destination))
    {
        return Ok(RouteDecision::Loopback);
    }
    let own = (ifaces.iter())
        .filter(|iface| query.interface == 0 || iface.index() == query.interface)
        .filter_map(|iface| from_own_address(iface, query))
        .min_by_key(|&(_, is_on_link)| !is_on_link);
    match (own, kernel) {
        (Some((own, true)), _) => Ok(own),
        (_, Ok(route)) if route.kind == RouteKind::Local || route.may_reach_sibling => {
            Ok(RouteDecision::Kernel)
        }
        (_, Ok(route)) if let Some((position, _)) = link_of(ifaces, &route) => Ok(
            RouteDecision::on(ifaces[position].index(), &route, query.destination),
        ),
        (Some((own, false)), _) => Ok(own),
        (None, kernel) => kernel.map(|_| RouteDecision::Kernel),
    }
}

/// The route by an interface with its own addresses, and whether the destination is in its subnet.
fn from_own_address<Q>(iface: &IpInterface<Q>, query: RouteQuery) -> Option<(RouteDecision, bool)> {
    let (subnets, destination) = (iface.addresses.own.as_ref()?, query.destination);
    let mut sources = subnets.addresses.iter().filter(|&&(own, _)| {
        own.is_ipv4() == destination.is_ipv4() && query.source.is_none_or(|source| source == own)
    });
    let kind = AddressType::of(destination, iface.addresses.is_broadcast(destination));
    let hop = match kind {
        AddressType::Unicast => subnets.next_hop(destination)?,
        _ => destination,
    };
    let in_subnet_of_hop =
        (sources.clone()).find(|&&(own, len)| Cidr::new(own, len).contains(&hop));
    let route = RouteDecision::Interface {
        interface: iface.index(),
        source: in_subnet_of_hop.or(sources.next())?.0,
        kind,
    };
    let is_direct = kind == AddressType::Unicast || in_subnet_of_hop.is_some();
    Some((route, hop == destination && is_direct))
}

/// The query for a flow on the host's addresses.
#[inline]
pub(super) fn query_for(Path { interface, tuple }: &Path, settings: IpSettings) -> RouteQuery {
    let is_link_local = |address| matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
    let scope = (is_link_local(tuple.remote) || is_link_local(tuple.local)).then_some(*interface);
    RouteQuery {
        interface: settings.device.or(scope).unwrap_or(0),
        traffic_class: settings.routed_class(tuple.remote),
        ..RouteQuery::of(tuple)
    }
}

/// How a unicast packet leaves.
#[derive(Clone, Copy)]
pub(super) struct Forwarding {
    /// The position of the interface whose queue gets it.
    pub(super) position: usize,
    pub(super) via: Via,
    pub(super) mtu: usize,
    pub(super) advertised_mss: Option<u16>,
    pub(super) hop_limit: u8,
}

impl Forwarding {
    /// Follows the kernel's route for a flow to `peer` that began on `interface`. `None` if we cannot.
    #[inline]
    pub(super) fn of<Q>(
        ifaces: &[IpInterface<Q>],
        (interface, peer): (u32, IpAddr),
        route: &Route,
    ) -> Option<Self> {
        let shared = || {
            let all = (0..).zip(ifaces).filter(|(_, iface)| iface.is_shared());
            all.max_by_key(|(_, iface)| iface.index() == interface)
        };
        let hop = (route.device, route.gateway.unwrap_or(peer));
        let (position, via) = match link_of(ifaces, route) {
            _ if route.kind != RouteKind::Forward => return None,
            Some((position, mac)) => (position, Via::Neighbour(hop, mac)),
            None => (shared()?.0, Via::Kernel(route.device)),
        };
        Some(Self {
            position,
            via,
            mtu: route.mtu.min(ifaces[position].interface.mtu),
            advertised_mss: route.advertised_mss,
            hop_limit: route.hop_limit,
        })
    }

    /// To `hop` on the link of the interface at `position`, without the kernel.
    pub(super) fn direct<Q>(ifaces: &[IpInterface<Q>], position: usize, hop: IpAddr) -> Self {
        let interface = &ifaces[position].interface;
        Self {
            position,
            via: Via::Neighbour((interface.index, hop), interface.mac),
            mtu: interface.mtu,
            advertised_mss: None,
            hop_limit: DEFAULT_HOP_LIMIT,
        }
    }
}
