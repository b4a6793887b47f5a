//! Which link, and which next hop, leads to a peer.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::link::Link;
use super::routes::{self, Routes};
use super::{Path, Wire};

/// How one of the links with addresses of their own reaches a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OwnWay {
    pub(crate) interface: u32,
    pub(crate) source: IpAddr,
    pub(crate) by_gateway: bool,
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
) -> Option<(IpAddr, &'a mut Link)> {
    let peer = path.tuple.remote;
    let is_bound = matches!(peer, IpAddr::V6(peer) if peer.is_unicast_link_local())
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
    /// The first link with `peer` in its own subnet, or else the first with a gateway.
    pub(in crate::stack) fn own_way(&self, peer: IpAddr) -> Option<OwnWay> {
        let way = |link: &Link| {
            let ((subnets, routes), interface) = (link.own.as_ref()?, link.interface.index);
            let hop = routes.next_hop(interface, peer)?;
            let same_version = || {
                subnets
                    .addresses
                    .iter()
                    .filter(|(own, _)| own.is_ipv4() == peer.is_ipv4())
            };
            let beside_hop = same_version()
                .find(|&&(own, len)| routes::network(own, len) == routes::network(hop, len));
            Some(OwnWay {
                interface,
                source: beside_hop.or(same_version().next())?.0,
                by_gateway: hop != peer,
            })
        };
        self.links
            .iter()
            .filter_map(way)
            .min_by_key(|way| way.by_gateway)
    }
}
