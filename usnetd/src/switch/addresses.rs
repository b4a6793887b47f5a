//! The host's IP addresses, on whichever interface they are: Linux takes a packet for any on each.

use std::net::{IpAddr, Ipv4Addr};

use usnet_packet::host::Addresses;
use usnet_packet::is_peer;

/// As numbers and in order, since each frame looks several up.
#[derive(Debug, Default)]
pub(super) struct Host {
    all: Addresses,
    v4: Vec<u32>,
    v6: Vec<u128>,
    broadcast: Vec<u32>,
}

#[inline(always)]
fn has<T: Ord>(sorted: &[T], wanted: T) -> bool {
    match sorted {
        [] => false,
        [only] => *only == wanted,
        [one, other] => *one == wanted || *other == wanted,
        _ => sorted.binary_search(&wanted).is_ok(),
    }
}

impl Host {
    pub(super) fn new(mut addresses: Addresses) -> Self {
        addresses.own.sort();
        addresses.broadcast.sort();
        let mut host = Self {
            broadcast: addresses
                .broadcast
                .iter()
                .map(|address| address.to_bits())
                .collect(),
            all: addresses,
            ..Self::default()
        };
        for address in &host.all.own {
            match address {
                IpAddr::V4(address) => host.v4.push(address.to_bits()),
                IpAddr::V6(address) => host.v6.push(address.to_bits()),
            }
        }
        host
    }

    pub(super) fn all(&self) -> &[IpAddr] {
        &self.all.own
    }

    #[inline(always)]
    pub(super) fn has(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => has(&self.v4, address.to_bits()),
            IpAddr::V6(address) => has(&self.v6, address.to_bits()),
        }
    }

    /// Whether a long datagram for this address can stay whole. One that NAT passes on must fit the
    /// next link, and the kernel cuts only IPv4 to that end.
    pub(super) fn keeps(&self, address: IpAddr) -> bool {
        self.has(address) && (address.is_ipv4() || !self.all.forwards_ipv6)
    }

    /// Whether it is a multicast or broadcast address.
    #[inline(always)]
    pub(super) fn is_group(&self, address: IpAddr) -> bool {
        let broadcast =
            |address: Ipv4Addr| address.is_broadcast() || has(&self.broadcast, address.to_bits());
        address.is_multicast() || matches!(address, IpAddr::V4(address) if broadcast(address))
    }

    /// Whether a packet from the wire can have this source. A router may well have the same
    /// link-local address as this host has on another link.
    #[inline(always)]
    pub(super) fn is_another(&self, address: IpAddr) -> bool {
        let link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        is_peer(address) && !self.is_group(address) && (link_local || !self.has(address))
    }
}
