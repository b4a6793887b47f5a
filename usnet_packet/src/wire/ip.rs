//! Classes of IP address, and the fixed part of the IP header.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{checksum, put_u16};

/// The ECN field's bits in the traffic class (RFC 3168 §5).
pub const ECN_MASK: u8 = 3;

/// The unspecified address of the same IP version as `like`.
#[inline]
pub fn wildcard(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// Whether this is a unicast address that a remote host could have (RFC 1122 §3.2.1.3, RFC 4291
/// §2.5).
#[inline(always)]
pub fn is_peer(address: IpAddr) -> bool {
    !match address {
        IpAddr::V4(it) => {
            it.is_unspecified() || it.is_loopback() || it.is_multicast() || it.is_broadcast()
        }
        IpAddr::V6(it) => {
            let is_mapped = it.to_ipv4_mapped().is_some();
            it.is_unspecified() || it.is_loopback() || it.is_multicast() || is_mapped
        }
    }
}

/// Whether this is an IPv6 multicast group whose scope is the host itself (RFC 4291 §2.7).
#[inline]
pub fn is_interface_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(group) if group.is_multicast() && group.octets()[1] & 15 <= 1)
}

/// The length of an IP header without options, for the IP version of `address`.
#[inline]
pub fn ip_header_len(address: IpAddr) -> usize {
    if address.is_ipv4() { 20 } else { 40 }
}

/// Makes the header's length field describe all of `packet`, and updates IPv4's header checksum.
#[inline]
pub(crate) fn update_length(packet: &mut [u8], ipv4: bool) {
    if ipv4 {
        put_u16(packet, 2, packet.len() as u16);
        update_v4_checksum(packet);
    } else {
        put_u16(packet, 4, (packet.len() - 40) as u16);
    }
}

/// Recomputes the checksum of the IPv4 header at the start of `packet`.
#[inline]
pub(crate) fn update_v4_checksum(packet: &mut [u8]) {
    let header_len = usize::from(packet[0] & 15) * 4;
    put_u16(packet, 10, 0);
    put_u16(packet, 10, !checksum::sum(&packet[..header_len]));
}

/// Turns the start of `packet` into an IP header without options that describes all of `packet`.
/// `id` and `flags_and_offset` apply to IPv4 only.
pub(crate) fn rewrite_header(packet: &mut [u8], protocol: u8, id: u16, flags_and_offset: u16) {
    let ipv4 = packet[0] >> 4 != 6;
    if ipv4 {
        (packet[0], packet[9]) = (0x45, protocol);
        put_u16(packet, 4, id);
        put_u16(packet, 6, flags_and_offset);
    } else {
        packet[6] = protocol;
    }
    update_length(packet, ipv4);
}
