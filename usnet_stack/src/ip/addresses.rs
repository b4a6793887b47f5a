//! An interface's addresses: either the host's, or its own.

use std::net::IpAddr;
use std::sync::Arc;

use usnet_packet::Cidr;
use usnet_packet::host::Addresses;

/// Where an interface's addresses and routes come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Addressing {
    /// From the host, whose kernel is on the same link and does all ARP and neighbour discovery. The
    /// switch passes us only the packets that we have claimed.
    Shared,
    /// From the host, but its kernel gets no frames from this interface, so we do ARP ourselves.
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
    /// The destination itself if it is in a subnet, and otherwise the gateway.
    pub(super) fn next_hop(&self, destination: IpAddr) -> Option<IpAddr> {
        let mut subnets = self.addresses.iter().map(|&(own, len)| Cidr::new(own, len));
        let mut gateways = self.gateways.iter().copied();
        match subnets.any(|subnet| subnet.contains(&destination)) {
            true => Some(destination),
            false => gateways.find(|it| it.is_ipv4() == destination.is_ipv4()),
        }
    }
}

/// What the stack must know of the host's addresses.
#[derive(Debug, Default)]
pub struct HostAddresses {
    /// The addresses of all interfaces.
    pub all: Addresses,
    /// The indexes of the interfaces whose `arp_ignore` lets them answer only for their own addresses.
    pub ignore_arp: Vec<u32>,
}

pub(super) struct InterfaceAddresses {
    index: u32,
    pub(super) addressing: Addressing,
    /// `None` if the interface uses the host's. Empty while it awaits a DHCP lease.
    pub(super) own: Option<Subnets>,
    host: Arc<HostAddresses>,
}

impl InterfaceAddresses {
    pub(super) fn new(index: u32, addressing: Addressing) -> Self {
        let own = match &addressing {
            Addressing::Shared | Addressing::Copied => None,
            Addressing::Static(subnets) => Some(subnets.clone()),
            Addressing::Dhcp => Some(Subnets::default()),
        };
        Self {
            index,
            addressing,
            own,
            host: Arc::default(),
        }
    }

    pub(super) fn set_host(&mut self, host: &Arc<HostAddresses>) {
        if self.own.is_none() {
            self.host = Arc::clone(host);
        }
    }

    /// Whether `address` is one of the interface's own, and so not the host's.
    pub(super) fn owns(&self, address: IpAddr) -> bool {
        self.own.is_some() && self.accepts(address)
    }

    /// The interface's own addresses, or else those that the host has assigned to it.
    pub(super) fn iter(&self) -> impl Iterator<Item = IpAddr> {
        let own = self.own.iter().flat_map(|subnets| &subnets.addresses);
        own.map(|it| it.0).chain(self.host.all.on(self.index))
    }

    /// Whether this stack, and not the kernel, takes all packets for `address`.
    pub(super) fn accepts(&self, address: IpAddr) -> bool {
        match self.addressing {
            Addressing::Shared => false,
            Addressing::Copied => self.host.all.contains(address),
            _ => self.iter().any(|ours| ours == address),
        }
    }

    /// Whether this stack answers solicitations for `address`. As in Linux, only ARP covers other
    /// interfaces' addresses.
    pub(super) fn answers_for(&self, address: IpAddr) -> bool {
        let covers_all = address.is_ipv4() && !self.host.ignore_arp.contains(&self.index);
        self.accepts(address) && (covers_all || self.iter().any(|ours| ours == address))
    }

    /// The source of a solicitation for `target`, which a packet from `source` waits for.
    pub(super) fn solicitation_source(&self, source: IpAddr, target: IpAddr) -> IpAddr {
        let assigned = (self.host.all).solicitation_source(self.index, source, target);
        assigned.unwrap_or(source)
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
            || self.host.all.broadcast.contains(&address)
    }
}
