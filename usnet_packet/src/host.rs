//! A host's interfaces, addresses, routes and neighbours, as plain data. `usnet_devices`
//! reads them from the kernel, and the switch and the stack act on them.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use crate::{Cidr, Mac, Tuple};

/// An Ethernet interface.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub mac: Mac,
    /// The MTU: the longest IP packet that the interface carries.
    pub mtu: usize,
}

/// A macvlan or ipvlan, which shares the link of another interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StackedDevice {
    /// The index of that other interface.
    pub parent: u32,
    /// The device itself.
    pub interface: Interface,
    /// Whether it also gets frames from other devices on that interface, which the switch never sees.
    pub has_siblings: bool,
}

/// The host's IP addresses, on all interfaces.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    /// The unicast addresses that another host could send to, sorted. Loopback is left out. Each has
    /// the index of its interface, or 0 if only a `local` route makes it the host's.
    pub own: Vec<(IpAddr, u32)>,
    /// The ranges that a `local` route makes the host's.
    pub ranges: Vec<Cidr>,
    /// The broadcast addresses of their subnets, sorted.
    pub broadcast: Vec<Ipv4Addr>,
    /// Whether IPv6 forwarding is on, so that NAT may send a packet for one of these addresses on
    /// to another host.
    pub forwards_ipv6: bool,
}

impl Addresses {
    /// Whether the host has `address`.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.own.binary_search_by_key(&address, |it| it.0).is_ok()
            || self.ranges.iter().any(|range| range.contains(&address))
    }

    /// The addresses that are assigned to the interface with this index.
    pub fn on(&self, interface: u32) -> impl Iterator<Item = IpAddr> + Clone {
        let assigned = self.own.iter().filter(move |it| it.1 == interface);
        assigned.map(|it| it.0)
    }

    /// The source for an ARP request or neighbour solicitation on an interface: `wanted` if it is
    /// assigned there, and otherwise an address that is. Neighbours learn from that source, so
    /// any other would draw the traffic for a virtual IP address away from its balancer.
    pub fn solicitation_source(
        &self,
        interface: u32,
        wanted: IpAddr,
        target: IpAddr,
    ) -> Option<IpAddr> {
        let candidates = (self.on(interface)).filter(|it| it.is_ipv4() == target.is_ipv4());
        let is_near = |it: IpAddr| Cidr::new(it, 24) == Cidr::new(target, 24);
        candidates.max_by_key(|&it| (it == wanted, is_near(it)))
    }
}

/// The arguments of `ip route get`. Queries sort by their destination first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteQuery {
    /// The peer's address.
    pub destination: IpAddr,
    /// The socket's address, unless it is bound to a wildcard.
    pub source: Option<IpAddr>,
    /// The index of the interface that must be used, or zero.
    pub interface: u32,
    /// IPv4's type of service or IPv6's traffic class, without the ECN field.
    pub traffic_class: u8,
    /// The IP protocol, the source port and the destination port. Each may be zero.
    pub transport: (u8, u16, u16),
}

impl RouteQuery {
    /// A query with nothing but a destination.
    pub fn to(destination: IpAddr) -> Self {
        Self {
            destination,
            source: None,
            interface: 0,
            traffic_class: 0,
            transport: (0, 0, 0),
        }
    }

    /// The query for a flow's outgoing packets.
    #[inline]
    pub fn of(tuple: &Tuple) -> Self {
        Self {
            source: Some(tuple.local),
            transport: (tuple.protocol, tuple.local_port, tuple.remote_port),
            ..Self::to(tuple.remote)
        }
    }
}

/// What a [`Route`] does with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    /// The destination is this host.
    Local,
    /// It leaves for one host or a multicast group.
    Forward,
    /// It leaves as a broadcast.
    Broadcast,
    /// The route itself adds a header, as with MPLS or segment routing.
    Encapsulated,
}

/// The kernel's answer to a [`RouteQuery`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// What it does with a packet.
    pub kind: RouteKind,
    /// The index of the output device.
    pub device: u32,
    /// If that is a macvlan or ipvlan: the index of the interface below it, and its own address.
    pub stacked_on: Option<(u32, Mac)>,
    /// Whether the destination may be on another such device, which only the kernel can reach.
    pub may_reach_sibling: bool,
    /// The address to send from.
    pub source: IpAddr,
    /// The next hop, unless the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// The longest IP packet.
    pub mtu: usize,
    /// The route's `advmss`, if it has one.
    pub advertised_mss: Option<u16>,
    /// The hop limit for sockets that have set none.
    pub hop_limit: u8,
}

impl Route {
    /// The index of the interface whose link it uses.
    pub fn link(&self) -> u32 {
        self.stacked_on.map_or(self.device, |(parent, _)| parent)
    }
}

/// The key of the kernel's neighbour table: the index of a device, and an address on its link.
pub type NextHop = (u32, IpAddr);

/// What the kernel's neighbour table says about a [`NextHop`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NeighbourState {
    /// The operator has set its Ethernet address.
    Permanent(Mac),
    /// It has answered lately, or the kernel is checking on it.
    Valid(Mac),
    /// The kernel will check on it once it is used again.
    Stale(Mac),
    /// There is no entry, or no answer yet.
    Unknown,
    /// It has not answered.
    Failed,
}

/// The index of `lo`, in every network namespace.
pub const LOOPBACK_INDEX: u32 = 1;

/// The default of Linux's `ip_local_port_range`.
pub const DEFAULT_EPHEMERAL_PORTS: std::ops::RangeInclusive<u16> = 32_768..=60_999;
