//! Where a packet goes: its tuple, its interface, and the type of its destination address.

use std::net::IpAddr;

use usnet_packet::Tuple;

/// A flow's tuple, and the interface that the flow began on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The index of the interface.
    pub interface: u32,
    /// The protocol, addresses and ports.
    pub tuple: Tuple,
}

/// How many hosts a destination address stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressType {
    /// One host.
    Unicast,
    /// All hosts on the link.
    Broadcast,
    /// The members of a group.
    Multicast,
}

impl AddressType {
    /// The type of `address`. Whether it `is_broadcast` depends on the interface's subnets.
    pub fn of(address: IpAddr, is_broadcast: bool) -> Self {
        match (address.is_multicast(), is_broadcast) {
            (true, _) => Self::Multicast,
            (false, true) => Self::Broadcast,
            (false, false) => Self::Unicast,
        }
    }
}
