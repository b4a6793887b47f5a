//! Header formats, addresses and checksums, which parsing and building share.

pub mod checksum;
pub(crate) mod ethernet;
pub(crate) mod ip;
pub mod signal;
pub(crate) mod tcp;
pub(crate) mod tuple;
pub(crate) mod vlan;

/// IP protocol numbers.
#[allow(missing_docs, reason = "the names are plain")]
pub mod protocol {
    pub const ICMP: u8 = 1;
    pub const IGMP: u8 = 2;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    /// IPv6's fragment header.
    pub const FRAGMENT: u8 = 44;
    pub const ICMPV6: u8 = 58;

    /// Whether the protocol's header starts with two ports: TCP, UDP, DCCP, SCTP and UDP-Lite.
    #[inline]
    pub fn has_ports(protocol: u8) -> bool {
        matches!(protocol, TCP | UDP | 33 | 132 | 136)
    }
}

/// Reads a big-endian field. The caller has checked the offset.
#[inline]
pub(crate) fn get_u16(bytes: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes([bytes[offset], bytes[offset + 1]])
}

#[inline]
pub(crate) fn put_u16(bytes: &mut [u8], offset: usize, value: u16) {
    bytes[offset..offset + 2].copy_from_slice(&value.to_be_bytes());
}
