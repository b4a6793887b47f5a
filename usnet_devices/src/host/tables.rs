//! The kernel's addresses, routes and static neighbours, and notifications of their changes.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{self, GetNeighbour, NewNeighbour};
use netlink_packet_route::address::AddressAttribute;
use netlink_packet_route::neighbour::NeighbourState::Permanent;
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteType, RouteVia,
};
use nix::errno::Errno;
use usnet_packet::host::{Addresses, Route, StaticNeighbour};
use usnet_packet::{Cidr, is_peer};
use usnet_sys::netlink::{NETLINK_ROUTE, Netlink};

use super::dump;

/// How the kernel would reach one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteLookup {
    /// The address is this host's own.
    Local,
    /// Through the interface with this index, from `source`. `broadcast` marks a broadcast route.
    #[allow(missing_docs, reason = "the names are plain")]
    Out {
        interface: u32,
        source: IpAddr,
        broadcast: bool,
    },
}

/// Reads the tables of the network namespace that it was opened in.
#[derive(Debug)]
pub struct Tables(Netlink);

impl Tables {
    /// Opens a netlink socket.
    pub fn open() -> io::Result<Self> {
        Netlink::route().map(Self)
    }

    /// The addresses on all interfaces.
    pub fn addresses(&mut self) -> io::Result<Addresses> {
        let (mut own, mut broadcast) = (BTreeSet::new(), BTreeSet::new());
        for message in dump::addresses(&mut self.0)? {
            // On a point-to-point link `Address` is the far end, and `Local` ours.
            let mut ours = None;
            for attribute in message.attributes {
                match attribute {
                    AddressAttribute::Local(address) => ours = Some(address),
                    AddressAttribute::Address(address) => ours = ours.or(Some(address)),
                    AddressAttribute::Broadcast(address) => drop(broadcast.insert(address)),
                    _ => {}
                }
            }
            let Some(ours) = ours.filter(|&address| is_peer(address)) else {
                continue;
            };
            own.insert(ours);
            // A subnet of two addresses has no broadcast (RFC 3021).
            if let bits @ ..31 = message.header.prefix_len
                && let IpAddr::V4(last) = Cidr::new(ours, bits).broadcast()
            {
                broadcast.insert(last);
            }
        }
        broadcast.retain(|&address| !own.contains(&address.into()));
        Ok(Addresses {
            own: own.into_iter().collect(),
            broadcast: broadcast.into_iter().collect(),
            forwards_ipv6: std::fs::read("/proc/sys/net/ipv6/conf/all/forwarding")
                .is_ok_and(|value| !value.starts_with(b"0")),
        })
    }

    /// The unicast routes of the main table, one for each next hop.
    pub fn routes(&mut self) -> io::Result<Vec<Route>> {
        let mut routes = Vec::new();
        for message in dump::routes(&mut self.0)? {
            let header = &message.header;
            let network = match header.address_family {
                AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
                AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
                _ => continue,
            };
            let route = Route {
                network,
                prefix_len: header.destination_prefix_length,
                interface: 0,
                gateway: None,
                metric: 0,
            };
            if (header.table, header.kind) == (RouteHeader::RT_TABLE_MAIN, RouteType::Unicast) {
                collect_routes(route, &message.attributes, &mut routes);
            }
        }
        Ok(routes)
    }

    /// The index of the interface of the best default route, IPv4's before IPv6's.
    pub fn default_interface(&mut self) -> io::Result<u32> {
        let routes = self.routes()?;
        let defaults = routes.iter().filter(|route| route.prefix_len == 0);
        let best = defaults.min_by_key(|route| (route.network, route.metric));
        let why = "there is no default route; name an interface";
        best.map(|route| route.interface)
            .ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, why))
    }

    /// The permanent entries of the neighbour table.
    pub fn static_neighbours(&mut self) -> io::Result<Vec<StaticNeighbour>> {
        let answers = dump::permanent_neighbours(&mut self.0)?;
        Ok(answers.into_iter().filter_map(static_neighbour).collect())
    }

    /// Asks the kernel for its route to `destination`, as `ip route get` does. A nonzero `scope` is
    /// the interface to use. Without a route, it fails as `connect` would.
    pub fn route_to(
        &mut self,
        destination: IpAddr,
        scope: u32,
        from: Option<IpAddr>,
    ) -> io::Result<RouteLookup> {
        let request = RouteNetlinkMessage::GetRoute(route_request(destination, scope, from));
        let answer = self.0.request(request, 0)?.pop();
        let Some(RouteNetlinkMessage::NewRoute(route)) = answer else {
            return Err(Errno::ENETUNREACH.into());
        };
        let broadcast = match route.header.kind {
            RouteType::Unicast | RouteType::Multicast => false,
            RouteType::Broadcast => true,
            _ => return Ok(RouteLookup::Local),
        };
        let (mut interface, mut source) = (None, None);
        for attribute in &route.attributes {
            match attribute {
                RouteAttribute::Oif(index) => interface = Some(*index),
                RouteAttribute::PrefSource(address) => source = ip_address(address),
                _ => {}
            }
        }
        let (interface, source) = interface.zip(from.or(source)).ok_or(Errno::EADDRNOTAVAIL)?;
        Ok(RouteLookup::Out {
            interface,
            source,
            broadcast,
        })
    }
}

/// The `RTM_GETROUTE` request for `destination`. A nonzero `scope` is the interface to use.
pub fn route_request(destination: IpAddr, scope: u32, from: Option<IpAddr>) -> RouteMessage {
    let mut request = RouteMessage::default();
    let (family, bits) = match destination {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    request.header.address_family = family;
    request.header.destination_prefix_length = bits;
    let attributes = &mut request.attributes;
    if let Some(from) = from {
        request.header.source_prefix_length = bits;
        attributes.push(RouteAttribute::Source(from.into()));
    }
    attributes.push(RouteAttribute::Destination(destination.into()));
    attributes.extend((scope != 0).then_some(RouteAttribute::Oif(scope)));
    request
}

fn ip_address(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

fn collect_routes(mut route: Route, attributes: &[RouteAttribute], routes: &mut Vec<Route>) {
    let mut hops = &[][..];
    for attribute in attributes {
        match attribute {
            RouteAttribute::Destination(to) => {
                route.network = ip_address(to).unwrap_or(route.network)
            }
            RouteAttribute::Oif(index) => route.interface = *index,
            RouteAttribute::Gateway(gateway) => route.gateway = ip_address(gateway),
            RouteAttribute::Via(RouteVia::Inet6(via)) => route.gateway = Some((*via).into()),
            RouteAttribute::Priority(metric) => route.metric = *metric,
            RouteAttribute::MultiPath(multipath) => hops = multipath,
            _ => {}
        }
    }
    if hops.is_empty() {
        routes.push(route);
    }
    for hop in hops {
        route.interface = hop.interface_index;
        collect_routes(route, &hop.attributes, routes);
    }
}

fn static_neighbour(message: NeighbourMessage) -> Option<StaticNeighbour> {
    use NeighbourAttribute::{Destination, LinkLayerAddress};
    let (mut address, mut mac) = (None, None);
    for attribute in message.attributes {
        match attribute {
            Destination(NeighbourAddress::Inet(ip)) => address = Some(ip.into()),
            Destination(NeighbourAddress::Inet6(ip)) => address = Some(ip.into()),
            LinkLayerAddress(bytes) => mac = bytes.try_into().ok(),
            _ => {}
        }
    }
    Some(StaticNeighbour {
        interface: message.header.ifindex,
        address: address?,
        mac: mac?,
    })
}

/// Becomes readable when something that [`Tables`] reports may have changed.
#[derive(Debug)]
pub struct Monitor(Netlink);

impl Monitor {
    /// Subscribes to changes. Call it before reading the tables, so that no change is missed.
    pub fn subscribe() -> io::Result<Self> {
        Self::with(0)
    }

    /// As [`Self::subscribe`], and to changes of tc filters and of IPv6's forwarding too.
    pub fn subscribe_with_tc() -> io::Result<Self> {
        Self::with(libc::RTMGRP_TC | 1 << (libc::RTNLGRP_IPV6_NETCONF - 1))
    }

    fn with(extra_groups: i32) -> io::Result<Self> {
        // Links are included because a link that goes down loses its IPv4 routes without a
        // notification for them.
        let addresses = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_NEIGH | addresses | routes | extra_groups;
        Netlink::subscribe(NETLINK_ROUTE, groups as u32).map(Self)
    }

    /// Reads all notifications, and says whether the tables should be read again.
    pub fn take(&mut self) -> bool {
        self.0.drain_notifications(|message| {
            let is_neighbour = matches!(message.kind(), libc::RTM_NEWNEIGH | libc::RTM_GETNEIGH);
            match is_neighbour.then(|| message.parse()).flatten() {
                Some(NewNeighbour(it) | GetNeighbour(it)) => it.header.state == Permanent,
                _ => true,
            }
        })
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
