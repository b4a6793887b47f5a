//! The two routing decisions.
//!
//! - [`choose_route`] runs on the program's thread, for a `connect` or a datagram's destination. It
//!   picks the stack, the interface and the source address. The kernel's answer to the same query
//!   is an input, so that policy rules and source selection are the kernel's.
//! - [`next_hop`] runs for each packet, and cannot wait for the kernel. It reads the links' routing
//!   tables, so a connection follows when the host's routes change.

use std::cmp::Reverse;
use std::net::IpAddr;

use usnet_packet::Cidr;

use super::link::Link;
use crate::options::IpSettings;
use crate::path::{AddressType, Path};

/// The arguments of `ip route get`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RouteQuery {
    /// The peer's address.
    pub destination: IpAddr,
    /// The socket's address, unless it is bound to a wildcard.
    pub source: Option<IpAddr>,
    /// The index of the interface that must be used, or zero.
    pub interface: u32,
}

/// The answer to a [`RouteQuery`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteDecision {
    /// Out of an interface.
    Link {
        /// Its index.
        interface: u32,
        /// The address to send from.
        source: IpAddr,
        /// The type of the destination address.
        kind: AddressType,
    },
    /// The kernel sends it: the destination is the host itself, or is behind none of our links.
    Kernel,
    /// The destination is a link's own address. The kernel does not know it, so the shadow sockets
    /// for that address are on loopback.
    Loopback,
}

/// In order of preference: a link's own subnet, the `kernel`'s route if it is local or leaves by
/// one of our links, a link's own gateway, and the kernel's stack.
pub(super) fn choose_route<Q, E>(
    links: &[Link<Q>],
    query: RouteQuery,
    kernel: Result<RouteDecision, E>,
) -> Result<RouteDecision, E> {
    if links
        .iter()
        .any(|link| link.addresses.owns(query.destination))
    {
        return Ok(RouteDecision::Loopback);
    }
    let has_link = |interface| links.iter().any(|link| link.index() == interface);
    let own = (links.iter())
        .filter(|link| query.interface == 0 || link.index() == query.interface)
        .filter_map(|link| from_own_address(link, query))
        .min_by_key(|&(_, is_on_link)| !is_on_link);
    match (own, kernel) {
        (Some((own, true)), _) => Ok(own),
        (_, Ok(RouteDecision::Kernel)) => Ok(RouteDecision::Kernel),
        (_, Ok(route @ RouteDecision::Link { interface, .. })) if has_link(interface) => Ok(route),
        (Some((own, false)), _) => Ok(own),
        (None, kernel) => kernel.map(|_| RouteDecision::Kernel),
    }
}

/// The route by a link with its own addresses, and whether the destination is in its subnet.
fn from_own_address<Q>(link: &Link<Q>, query: RouteQuery) -> Option<(RouteDecision, bool)> {
    let (addresses, destination) = (&link.addresses, query.destination);
    let mut sources = addresses
        .own
        .as_ref()?
        .addresses
        .iter()
        .filter(|&&(own, _)| {
            own.is_ipv4() == destination.is_ipv4()
                && query.source.is_none_or(|source| source == own)
        });
    let kind = AddressType::of(destination, addresses.is_broadcast(destination));
    let hop = match kind {
        AddressType::Unicast => addresses.routes.lookup(destination)?.next_hop,
        _ => destination,
    };
    let in_subnet_of_hop = (sources.clone())
        .find(|&&(own, len)| Cidr::new(own, len).network() == Cidr::new(hop, len).network());
    let route = RouteDecision::Link {
        interface: link.index(),
        source: in_subnet_of_hop.or(sources.next())?.0,
        kind,
    };
    let is_direct = kind == AddressType::Unicast || in_subnet_of_hop.is_some();
    Some((route, hop == destination && is_direct))
}

/// The next hop for a unicast packet, and the link to send it on.
///
/// A flow on the host's addresses may move between the links that have those. The longest prefix
/// wins, as in the kernel. On a tie the flow stays on its first link, since a policy rule, which is
/// not in our tables, may have chosen that one.
pub(super) fn next_hop<'a, Q>(
    links: &'a mut [Link<Q>],
    path: &Path,
    settings: IpSettings,
) -> Option<(IpAddr, &'a mut Link<Q>)> {
    let destination = path.tuple.remote;
    let has_own_addresses = |link: &Link<Q>| link.addresses.own.is_some();
    let is_pinned = settings.device.is_some()
        || matches!(destination, IpAddr::V6(address) if address.is_unicast_link_local())
        || (links.iter()).any(|link| link.index() == path.interface && has_own_addresses(link));
    let candidates = links.iter_mut().filter_map(|link| {
        let is_first = link.index() == path.interface;
        if !is_first && (is_pinned || has_own_addresses(link)) {
            return None;
        }
        let route = link.addresses.routes.lookup(destination)?;
        let rank = (route.prefix_len, is_first, Reverse(route.metric));
        Some((rank, route.next_hop, link))
    });
    let (_, hop, link) = candidates.max_by_key(|&(rank, ..)| rank)?;
    Some((hop, link))
}
