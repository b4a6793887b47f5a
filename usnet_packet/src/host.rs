//! A host's interfaces, addresses, routes and static neighbours, as plain data. `usnet_devices`
//! reads them from the kernel, and the switch and the stack act on them.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use crate::Mac;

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

/// The host's IP addresses, on all interfaces.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    /// The unicast addresses that another host could send to, sorted. Loopback is left out.
    pub own: Vec<IpAddr>,
    /// The broadcast addresses of their subnets, sorted.
    pub broadcast: Vec<Ipv4Addr>,
    /// Whether IPv6 forwarding is on, so that NAT may send a packet for one of these addresses on
    /// to another host.
    pub forwards_ipv6: bool,
}

/// A route with one next hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The destination network.
    pub network: IpAddr,
    /// The prefix length of `network`.
    pub prefix_len: u8,
    /// The index of the interface to send on.
    pub interface: u32,
    /// The next hop, or `None` if the network is on the link.
    pub gateway: Option<IpAddr>,
    /// Of two routes to the same network, the one with the lower metric wins.
    pub metric: u32,
}

/// A permanent entry of the kernel's neighbour table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StaticNeighbour {
    /// The index of its interface.
    pub interface: u32,
    /// The IP address.
    pub address: IpAddr,
    /// The Ethernet address.
    pub mac: Mac,
}

/// The default of Linux's `ip_local_port_range`.
pub const DEFAULT_EPHEMERAL_PORTS: std::ops::RangeInclusive<u16> = 32_768..=60_999;
