//! An interface's addresses and routes: either the host's, or its own.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use usnet_packet::Cidr;
use usnet_packet::host::{Addresses, Route, StaticNeighbour};

/// Where an interface's addresses and routes come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Addressing {
    /// From the host, whose kernel is on the same link and answers ARP. The switch passes us only
    /// the packets that we have claimed.
    Shared,
    /// From the host, but its kernel gets no frames from this interface, so we answer ARP.
    Copied,
    /// The interface has its own, which are fixed.
    Static(Subnets),
    /// The interface has its own, from DHCP.
    Dhcp,
}

/// An interface's own addresses and gateways.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subnets {
    /// Each address with its prefix length.
    pub addresses: Vec<(IpAddr, u8)>,
    /// The default gateway of each IP version that has one.
    pub gateways: Vec<IpAddr>,
}

impl Subnets {
    fn routes(&self) -> RoutingTable {
        let on_link = (self.addresses.iter()).map(|&(address, len)| (address, len, None, 0));
        let default = (self.gateways.iter()).map(|&gateway| (gateway, 0, Some(gateway), 0));
        RoutingTable::new(on_link.chain(default))
    }
}

/// A copy of the kernel's network configuration.
#[derive(Debug, Default)]
pub struct HostTables {
    /// The addresses of all interfaces.
    pub addresses: Addresses,
    /// The main routing table.
    pub routes: Vec<Route>,
    /// The permanent entries of the neighbour table.
    pub neighbours: Vec<StaticNeighbour>,
}

pub(super) struct InterfaceAddresses {
    pub(super) addressing: Addressing,
    /// `None` if the interface uses the host's. Empty while it awaits a DHCP lease.
    pub(super) own: Option<Subnets>,
    host: Arc<HostTables>,
    /// The routes that leave by this interface.
    pub(super) routes: RoutingTable,
}

impl InterfaceAddresses {
    pub(super) fn new(addressing: Addressing) -> Self {
        let own = match &addressing {
            Addressing::Shared | Addressing::Copied => None,
            Addressing::Static(subnets) => Some(subnets.clone()),
            Addressing::Dhcp => Some(Subnets::default()),
        };
        Self {
            addressing,
            routes: own.as_ref().map(Subnets::routes).unwrap_or_default(),
            own,
            host: Arc::default(),
        }
    }

    pub(super) fn set_own(&mut self, subnets: Subnets) {
        self.routes = subnets.routes();
        self.own = Some(subnets);
    }

    pub(super) fn set_host(&mut self, interface: u32, host: &Arc<HostTables>) {
        if self.own.is_none() {
            let routes = host.routes.iter().filter(|it| it.interface == interface);
            let routes = routes.map(|it| (it.network, it.prefix_len, it.gateway, it.metric));
            self.routes = RoutingTable::new(routes);
            self.host = Arc::clone(host);
        }
    }

    /// Whether `address` is one of the interface's own, and so not the host's.
    pub(super) fn owns(&self, address: IpAddr) -> bool {
        self.own.is_some() && self.answers_for(address)
    }

    /// The interface's own addresses, or else the host's.
    pub(super) fn iter(&self) -> impl Iterator<Item = IpAddr> {
        let own = self.own.iter().flat_map(|subnets| &subnets.addresses);
        let own = own.map(|(address, _)| address);
        own.chain(&self.host.addresses.own).copied()
    }

    /// Whether this stack, and not the kernel, answers for `address` on the link.
    pub(super) fn answers_for(&self, address: IpAddr) -> bool {
        self.addressing != Addressing::Shared && self.iter().any(|ours| ours == address)
    }

    pub(super) fn is_broadcast(&self, address: IpAddr) -> bool {
        let IpAddr::V4(address) = address else {
            return false;
        };
        // A /31 has no broadcast address (RFC 3021).
        let is_last =
            |&(own, len): &(IpAddr, u8)| len < 31 && Cidr::new(own, len).broadcast() == address;
        address.is_broadcast()
            || self.own.iter().any(|own| own.addresses.iter().any(is_last))
            || self.host.addresses.broadcast.contains(&address)
    }
}

/// The route that matches a destination.
pub(super) struct RouteMatch {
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
    fn new(routes: impl Iterator<Item = (IpAddr, u8, Option<IpAddr>, u32)>) -> Self {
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

    pub(super) fn lookup(&self, destination: IpAddr) -> Option<RouteMatch> {
        let lengths = &self.lengths[usize::from(destination.is_ipv6())];
        lengths.iter().rev().find_map(|&prefix_len| {
            let &(gateway, metric) = self.routes.get(&prefix(destination, prefix_len))?;
            Some(RouteMatch {
                next_hop: gateway.unwrap_or(destination),
                prefix_len,
                metric,
            })
        })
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
        let host = HostTables {
            routes: vec![
                route(1, "0.0.0.0", 0, "198.51.100.8", 200),
                route(1, "0.0.0.0", 0, "198.51.100.9", 100),
                route(1, "198.51.100.0", 24, "", 0),
                route(2, "203.0.113.0", 24, "", 0),
                route(1, "2001:db8::7", 128, "fe80::1", 0),
            ],
            ..HostTables::default()
        };
        let mut iface = InterfaceAddresses::new(Addressing::Shared);
        iface.set_host(1, &Arc::new(host));
        let hop = |to: &str| {
            let route = iface.routes.lookup(to.parse().unwrap());
            route.map(|route| route.next_hop.to_string())
        };
        assert_eq!(hop("198.51.100.2").unwrap(), "198.51.100.2");
        assert_eq!(hop("203.0.113.2").unwrap(), "198.51.100.9");
        assert_eq!(hop("2001:db8::7").unwrap(), "fe80::1");
        assert_eq!(hop("2001:db8::8"), None);
    }
}
