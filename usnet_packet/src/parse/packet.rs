//! The entry point of the parser: from an Ethernet frame to the packet that it carries.

use smoltcp::wire::{Ipv4Packet, Ipv6Packet};

use super::options::{self, Options};
use crate::{
    DatagramId, ETHERNET_HEADER_LEN, Fragment, Ip, Mac, Neighbour, ParseError, checksum, ethertype,
    protocol,
};

/// A frame whose headers are complete and consistent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    /// The Ethernet destination.
    pub destination_mac: Mac,
    /// The Ethernet source.
    pub source_mac: Mac,
    /// What the frame carries.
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
    match *bytes {
        [1..=3, 0..=8, high, low, ref body @ ..]
            if usize::from(u16::from_be_bytes([high, low])) <= body.len() =>
        {
            Ok(())
        }
        _ => Err(ParseError::Malformed),
    }
}

#[inline]
fn parse_v4(frame: &[u8]) -> Result<Content, ParseError> {
    let bytes = &frame[ETHERNET_HEADER_LEN..];
    let packet = Ipv4Packet::new_checked(bytes)?;
    let header_len = usize::from(packet.header_len());
    // The highest flag bit is reserved and must be zero (RFC 791 §3.1).
    if packet.version() != 4 || header_len < 20 || bytes[6] & 0x80 != 0 {
        return Err(ParseError::Malformed);
    }
    if checksum::sum(&bytes[..header_len]) != 0xffff {
        return Err(ParseError::Checksum);
    }
    let options = Options {
        protocol: packet.next_header().into(),
        ..match header_len {
            20 => Options::default(),
            _ => options::check_v4(&bytes[20..header_len])?,
        }
    };
    let (source, destination) = (packet.src_addr().into(), packet.dst_addr().into());
    let start = ETHERNET_HEADER_LEN + header_len;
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
            start: start as u16,
            len: packet.payload().len() as u16,
        }));
    }
    Ip::parse(source, destination, options, start, packet.payload()).map(Content::Ip)
}

#[inline]
fn parse_v6(frame: &[u8]) -> Result<Content, ParseError> {
    let packet = Ipv6Packet::new_checked(&frame[ETHERNET_HEADER_LEN..])?;
    if packet.version() != 6 {
        return Err(ParseError::Malformed);
    }
    let (source, destination) = (packet.src_addr().into(), packet.dst_addr().into());
    let options = options::walk_v6(packet.next_header().into(), packet.payload())?;
    let start = ETHERNET_HEADER_LEN + 40 + options.len;
    let rest = &packet.payload()[options.len..];
    if options.protocol != protocol::FRAGMENT {
        return Ip::parse(source, destination, options, start, rest).map(Content::Ip);
    }
    let (&[protocol, _, high, low, identification @ ..], payload) =
        rest.split_first_chunk::<8>().ok_or(ParseError::Malformed)?;
    Ok(Content::Fragment(Fragment {
        datagram: DatagramId {
            source,
            destination,
            identification: u32::from_be_bytes(identification),
        },
        protocol,
        offset: u16::from_be_bytes([high, low]) & !7,
        more: low & 1 != 0,
        start: start as u16 + 8,
        len: payload.len() as u16,
    }))
}
