//! A host's network configuration as plain data: its interfaces, addresses, routes and static
//! neighbours. `usnet_devices` reads these from the kernel, and the switch and the stack act on them.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use crate::Mac;

/// An interface that the switch holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    /// The kernel's name for it.
    pub name: String,
    /// The kernel's index for it.
    pub index: u32,
    /// Its Ethernet address.
    pub mac: Mac,
    /// The longest IP packet that it carries.
    pub mtu: usize,
}

/// The addresses on all interfaces.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    /// Those that another host could send to, sorted.
    pub own: Vec<IpAddr>,
    /// The broadcast addresses of their subnets, sorted.
    pub broadcast: Vec<Ipv4Addr>,
    /// Whether an IPv6 packet for one of them may be translated and routed on.
    pub forwards_ipv6: bool,
}

/// A way to a range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The first address of the range.
    pub network: IpAddr,
    /// How many leading bits of it must match.
    pub prefix_len: u8,
    /// The index of the interface to send on.
    pub interface: u32,
    /// The router to send to, unless the range is on the link.
    pub gateway: Option<IpAddr>,
    /// Of two routes to the same range, the lower one wins.
    pub metric: u32,
}

/// A neighbour whose Ethernet address the operator has fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StaticNeighbour {
    /// The index of its interface.
    pub interface: u32,
    /// Its IP address.
    pub address: IpAddr,
    /// Its Ethernet address.
    pub mac: Mac,
}
