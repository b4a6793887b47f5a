//! IP protocol numbers, address classes, and the fixed part of the IP header.

use std::net::IpAddr;

use super::{checksum, field};

/// IP protocol numbers.
pub mod protocol {
    /// ICMP for IPv4.
    pub const ICMP: u8 = 1;
    /// IGMP.
    pub const IGMP: u8 = 2;
    /// TCP.
    pub const TCP: u8 = 6;
    /// UDP.
    pub const UDP: u8 = 17;
    /// IPv6's fragment header.
    pub const FRAGMENT: u8 = 44;
    /// ICMP for IPv6.
    pub const ICMPV6: u8 = 58;

    /// Whether the protocol's header starts with two ports: TCP, UDP, DCCP, SCTP and UDP-Lite.
    #[inline]
    pub fn has_ports(protocol: u8) -> bool {
        matches!(protocol, TCP | UDP | 33 | 132 | 136)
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
        field::put(packet, 2, packet.len() as u16);
        update_v4_checksum(packet);
    } else {
        field::put(packet, 4, (packet.len() - 40) as u16);
    }
}

/// Recomputes the checksum of the IPv4 header at the start of `packet`.
#[inline]
pub(crate) fn update_v4_checksum(packet: &mut [u8]) {
    let header_len = usize::from(packet[0] & 15) * 4;
    field::put(packet, 10, 0);
    field::put(packet, 10, !checksum::sum(&packet[..header_len]));
}

/// Turns the start of `packet` into an IP header without options that describes all of `packet`.
/// `identification` and `flags_and_offset` apply to IPv4 only.
pub(crate) fn rewrite_header(
    packet: &mut [u8],
    protocol: u8,
    identification: u16,
    flags_and_offset: u16,
) {
    let ipv4 = packet[0] >> 4 != 6;
    if ipv4 {
        (packet[0], packet[9]) = (0x45, protocol);
        field::put(packet, 4, identification);
        field::put(packet, 6, flags_and_offset);
    } else {
        packet[6] = protocol;
    }
    update_length(packet, ipv4);
}
