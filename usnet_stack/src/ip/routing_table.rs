//! A copy of the kernel's routes, for finding the next hop on a given interface.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use usnet_packet::Cidr;
use usnet_packet::host::Route;

use super::Subnets;

#[derive(Debug, Default)]
pub(super) struct Routes {
    /// The best route for each interface, network and prefix length.
    table: BTreeMap<(u32, IpAddr, u8), Route>,
    /// The prefix lengths in use, for IPv4 and for IPv6. A look-up tries each.
    lengths: [BTreeSet<u8>; 2],
}

pub(super) fn network(address: IpAddr, prefix_len: u8) -> IpAddr {
    Cidr::new(address, prefix_len).network()
}

impl Routes {
    pub(super) fn new(routes: &[Route]) -> Self {
        let mut this = Self::default();
        for route in routes {
            this.lengths[usize::from(route.network.is_ipv6())].insert(route.prefix_len);
            let best = this
                .table
                .entry((route.interface, route.network, route.prefix_len))
                .or_insert(*route);
            if route.metric < best.metric {
                *best = *route;
            }
        }
        this
    }

    /// The routes that follow from an interface's own addresses and gateways.
    pub(super) fn of(interface: u32, subnets: &Subnets) -> Self {
        let route = |address, prefix_len, gateway| Route {
            network: network(address, prefix_len),
            prefix_len,
            interface,
            gateway,
            metric: 0,
        };
        let on_link = subnets
            .addresses
            .iter()
            .map(|&(address, len)| route(address, len, None));
        let beyond = subnets
            .gateways
            .iter()
            .map(|&gateway| route(gateway, 0, Some(gateway)));
        Self::new(&on_link.chain(beyond).collect::<Vec<_>>())
    }

    pub(super) fn best(&self, interface: u32, destination: IpAddr) -> Option<&Route> {
        let mut longest_first = self.lengths[usize::from(destination.is_ipv6())]
            .iter()
            .rev();
        longest_first.find_map(|&len| self.table.get(&(interface, network(destination, len), len)))
    }

    pub(super) fn next_hop(&self, interface: u32, destination: IpAddr) -> Option<IpAddr> {
        let route = self.best(interface, destination)?;
        Some(route.gateway.unwrap_or(destination))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prefix_and_then_the_lowest_metric_on_the_interface_wins() {
        let route = |interface, network: &str, prefix_len, gateway: &str, metric| Route {
            network: network.parse().unwrap(),
            prefix_len,
            interface,
            gateway: gateway.parse().ok(),
            metric,
        };
        let routes = Routes::new(&[
            route(1, "0.0.0.0", 0, "198.51.100.8", 200),
            route(1, "0.0.0.0", 0, "198.51.100.9", 100),
            route(1, "198.51.100.0", 24, "", 0),
            route(2, "203.0.113.0", 24, "", 0),
            route(1, "2001:db8::7", 128, "fe80::1", 0),
        ]);
        let hop = |to: &str| {
            routes
                .next_hop(1, to.parse().unwrap())
                .map(|hop| hop.to_string())
        };
        assert_eq!(hop("198.51.100.2").unwrap(), "198.51.100.2");
        assert_eq!(hop("203.0.113.2").unwrap(), "198.51.100.9");
        assert_eq!(hop("2001:db8::7").unwrap(), "fe80::1");
        assert_eq!(hop("2001:db8::8"), None);
    }
}
