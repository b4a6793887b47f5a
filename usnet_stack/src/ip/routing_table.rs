//! The routes of one link, for longest-prefix matching.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use usnet_packet::Cidr;

/// The route that matches a destination.
pub(super) struct Match {
    pub(super) next_hop: IpAddr,
    pub(super) prefix_len: u8,
    pub(super) metric: u32,
}

#[derive(Debug, Default)]
pub(super) struct RoutingTable {
    /// The gateway and metric of the best route to each network and prefix length.
    routes: BTreeMap<(IpAddr, u8), (Option<IpAddr>, u32)>,
    /// The prefix lengths in use, for IPv4 and for IPv6. A lookup tries each.
    lengths: [BTreeSet<u8>; 2],
}

fn prefix(address: IpAddr, len: u8) -> (IpAddr, u8) {
    (Cidr::new(address, len).network(), len)
}

impl RoutingTable {
    /// Each route is an address in its network, the prefix length, the gateway and the metric.
    pub(super) fn new(routes: impl Iterator<Item = (IpAddr, u8, Option<IpAddr>, u32)>) -> Self {
        let mut this = Self::default();
        for (address, len, gateway, metric) in routes {
            this.lengths[usize::from(address.is_ipv6())].insert(len);
            let best = (this.routes.entry(prefix(address, len))).or_insert((gateway, metric));
            if metric < best.1 {
                *best = (gateway, metric);
            }
        }
        this
    }

    pub(super) fn lookup(&self, destination: IpAddr) -> Option<Match> {
        let lengths = &self.lengths[usize::from(destination.is_ipv6())];
        lengths.iter().rev().find_map(|&prefix_len| {
            let &(gateway, metric) = self.routes.get(&prefix(destination, prefix_len))?;
            Some(Match {
                next_hop: gateway.unwrap_or(destination),
                prefix_len,
                metric,
            })
        })
    }
}
