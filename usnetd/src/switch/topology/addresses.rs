//! The host's IP addresses. As in Linux, each is valid on every interface (the weak host model).

use std::net::{IpAddr, Ipv4Addr};

use usnet_packet::host::{Addresses, LOOPBACK_INDEX};
use usnet_packet::{is_interface_local, is_peer};

/// The addresses, with sorted copies as integers, because each frame needs several lookups.
#[derive(Debug, Default)]
pub struct HostAddresses {
    pub(crate) all: Addresses,
    v4: Vec<u32>,
    v6: Vec<u128>,
    broadcast: Vec<u32>,
    /// Whether more than one interface besides loopback has an address.
    pub(crate) has_several_links: bool,
}

#[inline(always)]
fn contains<T: Ord>(sorted: &[T], wanted: T) -> bool {
    match sorted {
        [] => false,
        [only] => *only == wanted,
        [first, second] => *first == wanted || *second == wanted,
        _ => sorted.binary_search(&wanted).is_ok(),
    }
}

impl HostAddresses {
    pub fn replace(&mut self, mut all: Addresses) {
        all.own.sort();
        all.broadcast.sort();
        *self = Self::default();
        for (address, _) in &all.own {
            match address {
                IpAddr::V4(address) => self.v4.push(address.to_bits()),
                IpAddr::V6(address) => self.v6.push(address.to_bits()),
            }
        }
        self.broadcast = all.broadcast.iter().map(|ip| ip.to_bits()).collect();
        let mut links = all
            .own
            .iter()
            .map(|it| it.1)
            .filter(|&it| it > LOOPBACK_INDEX);
        self.has_several_links = links
            .next()
            .is_some_and(|first| links.any(|it| it != first));
        self.all = all;
    }

    #[inline(always)]
    pub(crate) fn has(&self, address: IpAddr) -> bool {
        let is_listed = match address {
            IpAddr::V4(address) => contains(&self.v4, address.to_bits()),
            IpAddr::V6(address) => contains(&self.v6, address.to_bits()),
        };
        is_listed || (!self.all.ranges.is_empty() && self.is_in_range(address))
    }

    #[cold]
    fn is_in_range(&self, address: IpAddr) -> bool {
        self.all.ranges.iter().any(|range| range.contains(&address))
    }

    /// Whether the kernel can take a datagram above the MTU for this address. DNAT may forward it, and
    /// the kernel then fragments only IPv4.
    pub(crate) fn accepts_oversized(&self, address: IpAddr) -> bool {
        self.has(address) && (address.is_ipv4() || !self.all.forwards_ipv6)
    }

    /// Whether it is a multicast or broadcast address.
    #[inline(always)]
    pub(crate) fn is_group(&self, address: IpAddr) -> bool {
        let is_broadcast =
            |ip: Ipv4Addr| ip.is_broadcast() || contains(&self.broadcast, ip.to_bits());
        address.is_multicast() || matches!(address, IpAddr::V4(address) if is_broadcast(address))
    }

    /// Whether another host can have this address. A router may well have the same link-local
    /// address as this host has on another link.
    #[inline(always)]
    pub(crate) fn is_remote(&self, address: IpAddr) -> bool {
        let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        is_peer(address) && !self.is_group(address) && (link_local || !self.has(address))
    }

    /// Whether no packet from the wire can have these addresses.
    #[inline]
    pub(crate) fn is_martian(&self, source: IpAddr, destination: IpAddr) -> bool {
        // A DHCP client and an IGMP snooping querier send from 0.0.0.0.
        let anonymous = source == Ipv4Addr::UNSPECIFIED && self.is_group(destination);
        !(self.is_remote(source) || anonymous) || is_interface_local(destination)
    }
}
