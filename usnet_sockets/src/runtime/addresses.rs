//! Converts between the program's socket addresses and the stack's: IPv4-mapped addresses, IPv6
//! scopes and wildcards.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use nix::errno::Errno;
use usnet_packet::host::RouteQuery;
use usnet_stack::options::IpSettings;

/// Whether the address is link-local or interface-local, and so needs an interface index.
fn needs_scope(address: Ipv6Addr) -> bool {
    address.is_unicast_link_local()
        || matches!(address.octets(), [0xff, scope, ..] if scope & 15 <= 2)
}

pub(super) fn scope_of(address: SocketAddr) -> Option<u32> {
    match address {
        SocketAddr::V6(address) if needs_scope(*address.ip()) => {
            Some(address.scope_id()).filter(|&id| id != 0)
        }
        _ => None,
    }
}

/// The address in its unmapped form, or `None` for a wildcard.
pub(super) fn specified(address: IpAddr) -> Option<IpAddr> {
    Some(address.to_canonical()).filter(|address| !address.is_unspecified())
}

/// The same port on loopback, in the same address family and mapping.
pub(super) fn on_loopback(address: SocketAddr) -> SocketAddr {
    let loopback: IpAddr = match (address.ip().to_canonical(), address.is_ipv4()) {
        (IpAddr::V4(_), true) => Ipv4Addr::LOCALHOST.into(),
        (IpAddr::V4(_), false) => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
        (IpAddr::V6(_), _) => Ipv6Addr::LOCALHOST.into(),
    };
    SocketAddr::new(loopback, address.port())
}

/// An address on `interface` as the program sees it. On an IPv6 socket, IPv4 appears mapped.
pub(super) fn for_program(ipv6: bool, interface: u32, address: IpAddr, port: u16) -> SocketAddr {
    match address {
        IpAddr::V4(address) if ipv6 => (address.to_ipv6_mapped(), port).into(),
        IpAddr::V6(address) if needs_scope(address) => {
            SocketAddrV6::new(address, port, 0, interface).into()
        }
        address => (address, port).into(),
    }
}

/// The addresses that a bound socket receives for. `[::]` may include IPv4.
pub(super) fn bound_addresses(
    shadow: &socket2::Socket,
    address: SocketAddr,
) -> io::Result<Vec<IpAddr>> {
    let mut addresses = vec![address.ip().to_canonical()];
    if addresses[0] == Ipv6Addr::UNSPECIFIED && !shadow.only_v6()? {
        addresses.push(Ipv4Addr::UNSPECIFIED.into());
    }
    Ok(addresses)
}

/// The query for a socket that may be bound to the address `local`.
pub(super) fn route_query(
    protocol: u8,
    local: Option<SocketAddr>,
    peer: SocketAddr,
    settings: IpSettings,
) -> RouteQuery {
    let interface = (scope_of(peer).or(settings.device)).or(local.and_then(scope_of));
    let destination = peer.ip().to_canonical();
    RouteQuery {
        destination,
        traffic_class: settings.routed_class(destination),
        transport: (protocol, local.map_or(0, |it| it.port()), peer.port()),
        source: local.and_then(|local| specified(local.ip())),
        interface: interface.unwrap_or(0),
    }
}

/// A `connect` to a link-local address must name an interface.
pub(super) fn check_scope(query: &RouteQuery) -> Result<(), Errno> {
    match query.destination {
        IpAddr::V6(peer) if needs_scope(peer) && query.interface == 0 => Err(Errno::EINVAL),
        _ => Ok(()),
    }
}
