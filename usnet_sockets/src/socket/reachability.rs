//! Which addresses our stack could serve, and which are always left to the kernel.

use std::net::{IpAddr, SocketAddr};

/// Loopback traffic never reaches a wire, so it is left to the kernel.
pub(crate) fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Whether a packet from a socket bound to `local` to `peer` could leave the host. If not, the
/// kernel gets the call, and either serves it or returns the right errno.
pub(crate) fn may_use_wire(local: SocketAddr, only_v6: bool, peer: SocketAddr) -> bool {
    let (from, to) = (local.ip().to_canonical(), peer.ip().to_canonical());
    let versions_agree = match from {
        _ if local.is_ipv4() => peer.is_ipv4(),
        IpAddr::V6(any) if any.is_unspecified() => to.is_ipv6() || !only_v6,
        _ => from.is_ipv4() == to.is_ipv4(),
    };
    versions_agree && !from.is_loopback() && !to.is_loopback() && !to.is_unspecified()
}
