//! Validates a frame's headers and says what it is. The one parser for the switch and the library.

#![forbid(unsafe_code)]

pub mod answer;
mod batch;
pub mod checksum;
mod cidr;
mod dhcp_igmp;
mod fragment;
mod frame;
pub mod host;
mod icmp_error;
mod ip;
pub mod nat;
mod neighbour;
pub mod offload;
mod options;
mod plain;
mod pool;
pub mod probe;
mod reassembly;
mod tcp;
mod tuple;
mod validation;
mod vlan;

use std::net::IpAddr;

pub use batch::Batch;
pub use cidr::Cidr;
pub use dhcp_igmp::Dhcp;
pub use fragment::{Datagram, Fragment};
pub use frame::{Frame, MAX_FRAME_LEN, Offload, TransportChecksum};
pub use icmp_error::{IcmpError, IcmpErrorKind};
pub use ip::{Ip, Transport, ip_header_len};
pub use neighbour::{Neighbour, NeighbourKind, advertisement, solicitation};
pub use offload::capabilities::Capabilities;
pub use options::FRAGMENT as FRAGMENT_HEADER;
pub use pool::Pool;
pub use reassembly::{Reassembly, ReassemblyOutcome};
pub use tcp::{TcpFlags, TcpHeader};
pub use tuple::Tuple;
pub use vlan::{Tag, Vlan};

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The length of an Ethernet header without tags.
pub const ETHERNET_HEADER_LEN: usize = 14;

pub mod ethertype {
    pub const IPV4: u16 = 0x0800;
    pub const ARP: u16 = 0x0806;
    pub const VLAN: u16 = 0x8100;
    pub const IPV6: u16 = 0x86dd;
    pub const EAPOL: u16 = 0x888e;
    pub const SERVICE_VLAN: u16 = 0x88a8;
}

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
    /// ICMP for IPv6.
    pub const ICMPV6: u8 = 58;

    /// Whether its header starts with two ports: TCP, UDP, DCCP, SCTP and UDP-Lite.
    #[inline]
    pub fn has_ports(protocol: u8) -> bool {
        matches!(protocol, TCP | UDP | 33 | 132 | 136)
    }
}

/// A frame whose headers are whole and consistent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    /// Whom the Ethernet header names as the receiver.
    pub destination_mac: Mac,
    /// Whom the Ethernet header names as the sender.
    pub source_mac: Mac,
    /// What the frame carries.
    pub content: Content,
}

/// What a frame carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// ARP, or IPv6 neighbour discovery.
    Neighbour(Neighbour),
    /// Any other whole IP packet.
    Ip(Ip),
    /// A piece of one.
    Fragment(Fragment),
    /// Port authentication (IEEE 802.1X).
    Eapol,
}

/// Why a frame was not understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParseError {
    /// A header is cut short, or contradicts itself or another.
    Malformed,
    /// A checksum is wrong.
    Checksum,
    /// The frame has a VLAN tag.
    Vlan,
    /// The frame carries none of IP, ARP and EAPOL.
    Ethertype,
    /// The packet names routers that it is to pass.
    SourceRoute,
    /// The packet has an IPv4 or IPv6 option that we do not know.
    Options,
}

impl From<smoltcp::wire::Error> for ParseError {
    fn from(_: smoltcp::wire::Error) -> Self {
        Self::Malformed
    }
}

impl Packet {
    /// Parses an Ethernet frame. What takes reading all of it is left to [`Ip::validate`].
    #[inline]
    pub fn parse(frame: &[u8]) -> Result<Self, ParseError> {
        let ethernet = smoltcp::wire::EthernetFrame::new_checked(frame)?;
        let content = match u16::from(ethernet.ethertype()) {
            ethertype::IPV4 => ip::parse_v4(frame)?,
            ethertype::IPV6 => match ip::parse_v6(frame)? {
                Content::Ip(ip) => Neighbour::parse_discovery(&ip, frame)?
                    .map_or(Content::Ip(ip), Content::Neighbour),
                fragment => fragment,
            },
            ethertype::EAPOL => check_eapol(ethernet.payload()).map(|()| Content::Eapol)?,
            ethertype::ARP => Content::Neighbour(Neighbour::parse_arp(ethernet.payload())?),
            ethertype::VLAN | ethertype::SERVICE_VLAN => return Err(ParseError::Vlan),
            _ => return Err(ParseError::Ethertype),
        };
        Ok(Self {
            destination_mac: ethernet.dst_addr().0,
            source_mac: ethernet.src_addr().0,
            content,
        })
    }
}

/// Its version, its type and the length of its body (IEEE 802.1X §11.3).
fn check_eapol(bytes: &[u8]) -> Result<(), ParseError> {
    match *bytes {
        [1..=3, 0..=8, high, low, ref body @ ..]
            if usize::from(u16::from_be_bytes([high, low])) <= body.len() =>
        {
            Ok(())
        }
        _ => Err(ParseError::Malformed),
    }
}

/// Whether one other host could have this address (RFC 1122 §3.2.1.3, RFC 4291 §2.5).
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

/// Whether the address is that of an IPv6 group which never leaves a host (RFC 4291 §2.7).
#[inline]
pub fn is_interface_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(group) if group.is_multicast() && group.octets()[1] & 15 <= 1)
}

/// Whether an Ethernet address names a group, or all.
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

/// Reads one station's Ethernet address, with colons or hyphens between its bytes.
pub fn parse_mac(text: &str) -> Result<Mac, String> {
    let byte = |digits: &str| {
        u8::from_str_radix(digits, 16)
            .ok()
            .filter(|_| digits.len() == 2 && !digits.starts_with('+'))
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
    let ethertype = if ipv4 {
        ethertype::IPV4
    } else {
        ethertype::IPV6
    };
    frame[..6].copy_from_slice(&destination);
    frame[6..12].copy_from_slice(&source);
    frame[12..14].copy_from_slice(&ethertype.to_be_bytes());
}
