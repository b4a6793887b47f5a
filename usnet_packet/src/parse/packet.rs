//! The entry point of the parser: from an Ethernet frame to the packet that it carries.

use std::net::IpAddr;
use std::ops::Range;

use smoltcp::wire::{Ipv4Packet, Ipv6Packet};

use super::options::IpOptions;
use super::{ensure, options};
use crate::ParseError::Malformed;
use crate::wire::get_u16;
use crate::{ETHERNET_HEADER_LEN, Ip, Mac, Neighbour, ParseError, checksum, ethertype, protocol};

/// A fragment whose IP headers are valid (RFC 791 §2.3, RFC 8200 §4.5).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    /// The datagram that the fragment belongs to.
    pub datagram: DatagramId,
    /// The protocol of the datagram's payload: IPv6's "next header".
    pub protocol: u8,
    /// The fragment's offset in the datagram's payload, in bytes.
    pub offset: u16,
    /// The "more fragments" flag.
    pub more: bool,
    start: u16,
    len: u16,
}

/// What the fragments of one datagram have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DatagramId {
    /// The sender's address.
    pub source: IpAddr,
    /// The receiver's address.
    pub destination: IpAddr,
    /// The IP identification. For IPv4, the upper 16 bits are the protocol.
    pub identification: u32,
}

impl Fragment {
    /// Where the fragment's payload lies in the frame.
    pub fn payload(&self) -> Range<usize> {
        let start = usize::from(self.start);
        start..start + usize::from(self.len)
    }
}

/// A frame whose headers are complete and consistent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct Packet {
    pub destination_mac: Mac,
    pub source_mac: Mac,
    pub content: Content,
}

/// What a frame carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// ARP, or IPv6 neighbour discovery.
    Neighbour(Neighbour),
    /// Any other unfragmented IP packet.
    Ip(Ip),
    /// An IP fragment.
    Fragment(Fragment),
    /// Port authentication (IEEE 802.1X).
    Eapol,
}

impl Packet {
    /// Parses a frame's headers. The checks that read the whole packet are left to
    /// [`Ip::validate`].
    #[inline]
    pub fn parse(frame: &[u8]) -> Result<Self, ParseError> {
        let ethernet = smoltcp::wire::EthernetFrame::new_checked(frame)?;
        let content = match u16::from(ethernet.ethertype()) {
            ethertype::IPV4 => parse_v4(frame)?,
            ethertype::IPV6 => match parse_v6(frame)? {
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

/// Checks the version, the packet type and the body length (IEEE 802.1X §11.3).
fn check_eapol(bytes: &[u8]) -> Result<(), ParseError> {
    ensure(matches!(bytes, [1..=3, 0..=8, _, _, ..]))?;
    ensure(usize::from(get_u16(bytes, 2)) <= bytes.len() - 4)
}

#[inline]
fn parse_v4(frame: &[u8]) -> Result<Content, ParseError> {
    let bytes = &frame[ETHERNET_HEADER_LEN..];
    let packet = Ipv4Packet::new_checked(bytes)?;
    let header_len = usize::from(packet.header_len());
    // The highest flag bit is reserved and must be zero (RFC 791 §3.1).
    ensure(packet.version() == 4 && header_len >= 20 && bytes[6] & 0x80 == 0)?;
    if checksum::sum(&bytes[..header_len]) != 0xffff {
        return Err(ParseError::Checksum);
    }
    let options = match header_len {
        20 => IpOptions::none(packet.next_header().into()),
        _ => options::check_v4(packet.next_header().into(), &bytes[20..header_len])?,
    };
    let (source, destination) = (packet.src_addr().into(), packet.dst_addr().into());
    if packet.more_frags() || packet.frag_offset() != 0 {
        return Ok(Content::Fragment(Fragment {
            datagram: DatagramId {
                source,
                destination,
                identification: u32::from(options.protocol) << 16 | u32::from(packet.ident()),
            },
            protocol: options.protocol,
            offset: packet.frag_offset(),
            more: packet.more_frags(),
            start: (ETHERNET_HEADER_LEN + header_len) as u16,
            len: packet.payload().len() as u16,
        }));
    }
    Ip::parse([source, destination], options, packet.payload()).map(Content::Ip)
}

#[inline]
fn parse_v6(frame: &[u8]) -> Result<Content, ParseError> {
    let packet = Ipv6Packet::new_checked(&frame[ETHERNET_HEADER_LEN..])?;
    ensure(packet.version() == 6)?;
    let (source, destination) = (packet.src_addr().into(), packet.dst_addr().into());
    let options = options::walk_v6(packet.next_header().into(), packet.payload())?;
    let rest = &packet.payload()[options.len..];
    if options.protocol != protocol::FRAGMENT {
        return Ip::parse([source, destination], options, rest).map(Content::Ip);
    }
    let (&[protocol, _, high, low, identification @ ..], payload) =
        rest.split_first_chunk::<8>().ok_or(Malformed)?;
    Ok(Content::Fragment(Fragment {
        datagram: DatagramId {
            source,
            destination,
            identification: u32::from_be_bytes(identification),
        },
        protocol,
        offset: u16::from_be_bytes([high, low]) & !7,
        more: low & 1 != 0,
        start: (ETHERNET_HEADER_LEN + 40 + options.len) as u16 + 8,
        len: payload.len() as u16,
    }))
}
