//! The two routing decisions.
//!
//! - [`choose_route`] runs on the program's thread, for a `connect` or a datagram's destination. It
//!   picks the stack, the interface and the source address. The kernel's answer to the same query
//!   is an input, so that policy rules and source selection are the kernel's.
//! - [`next_hop`] runs for each packet, and cannot wait for the kernel. It reads the interfaces'
//!   routing tables, so a connection follows when the host's routes change.

use std::cmp::Reverse;
use std::net::IpAddr;

use usnet_packet::Cidr;

use super::interface::IpInterface;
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

/// In order of preference: an interface's own subnet, the `kernel`'s route if it is local or leaves
/// by one of our interfaces, an interface's own gateway, and the kernel's stack.
pub(super) fn choose_route<Q, E>(
    ifaces: &[IpInterface<Q>],
    query: RouteQuery,
    kernel: Result<RouteDecision, E>,
) -> Result<RouteDecision, E> {
    if ifaces
        .iter()
        .any(|iface| iface.addresses.owns(query.destination))
    {
        return Ok(RouteDecision::Loopback);
    }
    let has_interface = |interface| ifaces.iter().any(|iface| iface.index() == interface);
    let own = (ifaces.iter())
        .filter(|iface| query.interface == 0 || iface.index() == query.interface)
        .filter_map(|iface| from_own_address(iface, query))
        .min_by_key(|&(_, is_on_link)| !is_on_link);
    match (own, kernel) {
        (Some((own, true)), _) => Ok(own),
        (_, Ok(RouteDecision::Kernel)) => Ok(RouteDecision::Kernel),
        (_, Ok(route @ RouteDecision::Interface { interface, .. })) if has_interface(interface) => {
            Ok(route)
        }
        (Some((own, false)), _) => Ok(own),
        (None, kernel) => kernel.map(|_| RouteDecision::Kernel),
    }
}

/// The route by an interface with its own addresses, and whether the destination is in its subnet.
fn from_own_address<Q>(iface: &IpInterface<Q>, query: RouteQuery) -> Option<(RouteDecision, bool)> {
    let (addresses, destination) = (&iface.addresses, query.destination);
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
    let route = RouteDecision::Interface {
        interface: iface.index(),
        source: in_subnet_of_hop.or(sources.next())?.0,
        kind,
    };
    let is_direct = kind == AddressType::Unicast || in_subnet_of_hop.is_some();
    Some((route, hop == destination && is_direct))
}

/// The next hop for a unicast packet, and the interface to send it on.
///
/// A flow on the host's addresses may move between the interfaces that use them. The longest prefix
/// wins, as in the kernel. On a tie the flow stays on its first interface, since a policy rule,
/// which is not in our tables, may have chosen that one.
pub(super) fn next_hop<'a, Q>(
    ifaces: &'a mut [IpInterface<Q>],
    path: &Path,
    settings: IpSettings,
) -> Option<(IpAddr, &'a mut IpInterface<Q>)> {
    let destination = path.tuple.remote;
    let has_own_addresses = |iface: &IpInterface<Q>| iface.addresses.own.is_some();
    let is_pinned = settings.device.is_some()
        || matches!(destination, IpAddr::V6(address) if address.is_unicast_link_local())
        || (ifaces.iter()).any(|iface| iface.index() == path.interface && has_own_addresses(iface));
    let candidates = ifaces.iter_mut().filter_map(|iface| {
        let is_first = iface.index() == path.interface;
        if !is_first && (is_pinned || has_own_addresses(iface)) {
            return None;
        }
        let route = iface.addresses.routes.lookup(destination)?;
        let rank = (route.prefix_len, is_first, Reverse(route.metric));
        Some((rank, route.next_hop, iface))
    });
    let (_, hop, iface) = candidates.max_by_key(|&(rank, ..)| rank)?;
    Some((hop, iface))
}
