//! Ethernet addresses and headers.

use std::net::IpAddr;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The length of an Ethernet header without VLAN tags.
pub const ETHERNET_HEADER_LEN: usize = 14;

/// Values of the EtherType field.
#[allow(missing_docs, reason = "the names are plain")]
pub mod ethertype {
    pub const IPV4: u16 = 0x0800;
    pub const ARP: u16 = 0x0806;
    /// An IEEE 802.1Q tag.
    pub const VLAN: u16 = 0x8100;
    pub const IPV6: u16 = 0x86dd;
    /// Port authentication (IEEE 802.1X).
    pub const EAPOL: u16 = 0x888e;
    /// An IEEE 802.1ad (QinQ) outer tag.
    pub const SERVICE_VLAN: u16 = 0x88a8;
}

/// Whether an Ethernet address is multicast or broadcast.
#[inline]
pub fn is_group(mac: Mac) -> bool {
    mac[0] & 1 != 0
}

/// The Ethernet address of a multicast group (RFC 1112 §6.4, RFC 2464 §7).
pub fn group_mac(group: IpAddr) -> Mac {
    match group {
        IpAddr::V4(group) => {
            let [_, a, b, c] = group.octets();
            [0x01, 0x00, 0x5e, a & 0x7f, b, c]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}

/// Parses a unicast Ethernet address, with colons or hyphens between its bytes.
pub fn parse_mac(text: &str) -> Result<Mac, String> {
    let byte = |digits: &str| {
        let is_two_digits = digits.len() == 2 && !digits.starts_with('+');
        u8::from_str_radix(digits, 16)
            .ok()
            .filter(|_| is_two_digits)
    };
    let bytes: Option<Vec<u8>> = text.split([':', '-']).map(byte).collect();
    let mac = bytes
        .and_then(|bytes| Mac::try_from(bytes).ok())
        .filter(|&mac| !is_group(mac) && mac != [0; 6]);
    mac.ok_or_else(|| {
        format!("{text:?} is not a unicast Ethernet address, such as 02:00:00:00:00:07")
    })
}

/// Writes the Ethernet header of a frame that carries IPv4 or IPv6.
pub fn write_ethernet_header(frame: &mut [u8], source: Mac, destination: Mac, ipv4: bool) {
    use ethertype::{IPV4, IPV6};
    let ethertype = if ipv4 { IPV4 } else { IPV6 };
    frame[..6].copy_from_slice(&destination);
    frame[6..12].copy_from_slice(&source);
    frame[12..14].copy_from_slice(&ethertype.to_be_bytes());
}

/// The offset and ethertype of whatever follows the Ethernet header and any VLAN tags.
pub(crate) fn network_header(frame: &[u8]) -> Option<(usize, u16)> {
    let mut start = ETHERNET_HEADER_LEN;
    loop {
        match u16::from_be_bytes(*frame.get(start - 2..)?.first_chunk()?) {
            ethertype::VLAN | ethertype::SERVICE_VLAN => start += 4,
            other => return Some((start, other)),
        }
    }
}
