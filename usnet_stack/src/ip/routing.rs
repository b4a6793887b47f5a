//! Which link, and which next hop, leads to a peer.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::link::Link;
use super::routes::{self, Routes};
use super::{Cast, Path, Wire};
use crate::options::Marks;

/// How one of the links with addresses of their own reaches a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OwnWay {
    pub(crate) interface: u32,
    pub(crate) source: IpAddr,
    pub(crate) cast: Cast,
    /// Whether the peer is in the link's own subnet.
    pub(crate) is_near: bool,
}

pub(super) fn find(links: &mut [Link], interface: u32) -> Option<&mut Link> {
    links
        .iter_mut()
        .find(|link| link.interface.index == interface)
}

/// The next hop and its link. `kernels` are the routes of the links that have none of their own.
///
/// Of those, the longest prefix wins, as in the kernel. Between equals a connection keeps to its own
/// link: policy rules, which we do not read, may have sent it there.
pub(super) fn route<'a>(
    links: &'a mut [Link],
    kernels: &Routes,
    path: &Path,
    marks: Marks,
) -> Option<(IpAddr, &'a mut Link)> {
    let peer = path.tuple.remote;
    let is_bound = marks.device.is_some()
        || matches!(peer, IpAddr::V6(peer) if peer.is_unicast_link_local())
        || find(links, path.interface).is_some_and(|link| link.own.is_some());
    let candidates = links.iter_mut().filter_map(|link| {
        let is_first = link.interface.index == path.interface;
        let routes = match &link.own {
            _ if is_bound && !is_first => return None,
            Some((_, routes)) if is_first => routes,
            Some(_) => return None,
            None => kernels,
        };
        let route = routes.best(link.interface.index, peer)?;
        let rank = (route.prefix_len, is_first, Reverse(route.metric));
        Some((rank, route.gateway.unwrap_or(peer), link))
    });
    let (_, hop, link) = candidates.max_by_key(|&(rank, ..)| rank)?;
    Some((hop, link))
}

impl Wire {
    /// The first link with `peer` in its own subnet, or else the first that leads there at all. It
    /// must have the address `source`, if that is given, and the index `scope` unless that is zero.
    pub(in crate::stack) fn own_way(
        &self,
        peer: IpAddr,
        source: Option<IpAddr>,
        scope: u32,
    ) -> Option<OwnWay> {
        let way = |link: &Link| {
            let ((subnets, routes), interface) = (link.own.as_ref()?, link.interface.index);
            let cast = match peer {
                _ if peer.is_multicast() => Cast::Multicast,
                IpAddr::V4(peer) if link.is_broadcast(peer, &self.addresses) => Cast::Broadcast,
                _ => Cast::Unicast,
            };
            let hop = match cast {
                Cast::Unicast => routes.next_hop(interface, peer)?,
                _ => peer,
            };
            let mut usable = subnets.addresses.iter().filter(|&&(own, _)| {
                own.is_ipv4() == peer.is_ipv4() && source.is_none_or(|source| source == own)
            });
            let beside_hop = usable
                .clone()
                .find(|&&(own, len)| routes::network(own, len) == routes::network(hop, len));
            Some(OwnWay {
                interface,
                source: beside_hop.or(usable.next())?.0,
                cast,
                is_near: hop == peer && (cast == Cast::Unicast || beside_hop.is_some()),
            })
        };
        let links = self
            .links
            .iter()
            .filter(|link| scope == 0 || link.interface.index == scope);
        links.filter_map(way).min_by_key(|way| !way.is_near)
    }
}
