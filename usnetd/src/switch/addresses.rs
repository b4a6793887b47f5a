//! The host's IP addresses, on whichever interface they are: Linux takes a packet for any on each.

use std::net::{IpAddr, Ipv4Addr};

use usnet_devices::os::network::Addresses;
use usnet_devices::packet::is_peer;

#[derive(Debug, Default)]
pub(super) struct Host(Addresses);

impl Host {
    pub(super) fn new(mut addresses: Addresses) -> Self {
        addresses.own.sort();
        addresses.broadcast.sort();
        Self(addresses)
    }

    pub(super) fn all(&self) -> &[IpAddr] {
        &self.0.own
    }

    #[inline]
    pub(super) fn has(&self, address: IpAddr) -> bool {
        self.0.own.binary_search(&address).is_ok()
    }

    /// Whether a long datagram for this address can stay whole. One that NAT passes on must fit the
    /// next link, and the kernel cuts only IPv4 to that end.
    pub(super) fn keeps(&self, address: IpAddr) -> bool {
        self.has(address) && (address.is_ipv4() || !self.0.forwards_ipv6)
    }

    /// Whether it is a multicast or broadcast address.
    #[inline]
    pub(super) fn is_group(&self, address: IpAddr) -> bool {
        let broadcast = |address: Ipv4Addr| {
            address.is_broadcast() || self.0.broadcast.binary_search(&address).is_ok()
        };
        address.is_multicast() || matches!(address, IpAddr::V4(address) if broadcast(address))
    }

    /// Whether a packet from the wire can have this source. A router may well have the same
    /// link-local address as this host has on another link.
    #[inline]
    pub(super) fn is_another(&self, address: IpAddr) -> bool {
        let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        is_peer(address) && !self.is_group(address) && (link_local || !self.has(address))
    }
}
