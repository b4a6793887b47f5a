//! IPv4 and IPv6 headers, and as much of the transport header as it takes to tell flows apart.

use std::net::IpAddr;

use smoltcp::wire::{Ipv4Packet, Ipv6Packet, TcpPacket, UdpPacket};

use crate::options;
use crate::options::{Chain, FRAGMENT};
use crate::{
    Content, Datagram, ETHERNET_HEADER_LEN, Fragment, ParseError, TcpFlags, Tuple, protocol,
};
use crate::{TransportChecksum, checksum};

/// An unfragmented IP packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    /// The sender's address.
    pub source: IpAddr,
    /// The receiver's address.
    pub destination: IpAddr,
    /// The IP protocol number.
    pub protocol: u8,
    /// The sender's port; the identifier of an echo request; otherwise 0.
    pub source_port: u16,
    /// The receiver's port; the identifier of an echo reply; otherwise 0.
    pub destination_port: u16,
    /// What the transport header says.
    pub transport: Transport,
    /// The length of the transport header and payload, without Ethernet's padding.
    pub segment_len: u16,
    /// Where they start in the frame.
    pub(super) start: u16,
    pub(super) router_alert: bool,
}

/// The kinds of transport header that are told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// A TCP segment.
    Tcp(TcpFlags),
    /// A UDP datagram.
    Udp,
    /// An ICMP or ICMPv6 echo request.
    EchoRequest,
    /// An ICMP or ICMPv6 echo reply.
    EchoReply,
    /// Any other ICMP or ICMPv6 message.
    Icmp,
    /// A protocol of whose header at most the ports are read.
    Other,
}

#[inline]
pub(super) fn parse_v4(frame: &[u8]) -> Result<Content, ParseError> {
    let bytes = &frame[ETHERNET_HEADER_LEN..];
    let packet = Ipv4Packet::new_checked(bytes)?;
    let header_len = usize::from(packet.header_len());
    // The first of the flags is reserved.
    if packet.version() != 4 || header_len < 20 || bytes[6] & 0x80 != 0 {
        return Err(ParseError::Malformed);
    }
    if checksum::sum(&bytes[..header_len]) != 0xffff {
        return Err(ParseError::Checksum);
    }
    let chain = Chain {
        protocol: packet.next_header().into(),
        ..match header_len {
            20 => Chain::default(),
            _ => options::check_v4(&bytes[20..header_len])?,
        }
    };
    let (source, destination) = (packet.src_addr().into(), packet.dst_addr().into());
    let start = ETHERNET_HEADER_LEN + header_len;
    if packet.more_frags() || packet.frag_offset() != 0 {
        return Ok(Content::Fragment(Fragment {
            datagram: Datagram {
                source,
                destination,
                identification: u32::from(chain.protocol) << 16 | u32::from(packet.ident()),
            },
            protocol: chain.protocol,
            offset: packet.frag_offset(),
            more: packet.more_frags(),
            start: start as u16,
            len: packet.payload().len() as u16,
        }));
    }
    Ip::parse(source, destination, chain, start, packet.payload()).map(Content::Ip)
}

#[inline]
pub(super) fn parse_v6(frame: &[u8]) -> Result<Content, ParseError> {
    let packet = Ipv6Packet::new_checked(&frame[ETHERNET_HEADER_LEN..])?;
    if packet.version() != 6 {
        return Err(ParseError::Malformed);
    }
    let (source, destination) = (packet.src_addr().into(), packet.dst_addr().into());
    let chain = options::walk_v6(packet.next_header().into(), packet.payload())?;
    let start = ETHERNET_HEADER_LEN + 40 + chain.len;
    let rest = &packet.payload()[chain.len..];
    if chain.protocol != FRAGMENT {
        return Ip::parse(source, destination, chain, start, rest).map(Content::Ip);
    }
    let (&[protocol, _, high, low, identification @ ..], payload) =
        rest.split_first_chunk::<8>().ok_or(ParseError::Malformed)?;
    Ok(Content::Fragment(Fragment {
        datagram: Datagram {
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

/// The kind of a transport header and its two ports, by its first eight bytes. An echo's identifier
/// stands in for the port of whoever asked.
#[inline]
pub(super) fn identify(
    protocol: u8,
    ipv4: bool,
    segment: &[u8],
) -> Result<(Transport, u16, u16), ParseError> {
    let (request, reply) = match (protocol, ipv4) {
        (protocol::ICMP, true) => (8, 0),
        (protocol::ICMPV6, false) => (128, 129),
        _ if protocol::has_ports(protocol) => {
            let &[a, b, c, d, ..] = segment.first_chunk::<8>().ok_or(ParseError::Malformed)?;
            let (source, destination) = (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]));
            return Ok((Transport::Other, source, destination));
        }
        _ => return Ok((Transport::Other, 0, 0)),
    };
    let header: &[u8; 8] = segment.first_chunk().ok_or(ParseError::Malformed)?;
    let identifier = u16::from_be_bytes([header[4], header[5]]);
    Ok(match header[0] {
        kind if kind == request => (Transport::EchoRequest, identifier, 0),
        kind if kind == reply => (Transport::EchoReply, 0, identifier),
        _ => (Transport::Icmp, 0, 0),
    })
}

impl Ip {
    #[inline]
    fn parse(
        source: IpAddr,
        destination: IpAddr,
        chain: Chain,
        start: usize,
        segment: &[u8],
    ) -> Result<Self, ParseError> {
        let (transport, source_port, destination_port) =
            identify(chain.protocol, source.is_ipv4(), segment)?;
        let transport = match chain.protocol {
            protocol::TCP => {
                TcpPacket::new_checked(segment)?;
                Transport::Tcp(TcpFlags(segment[13]))
            }
            protocol::UDP
                if usize::from(UdpPacket::new_checked(segment)?.len()) == segment.len() =>
            {
                Transport::Udp
            }
            protocol::UDP => return Err(ParseError::Malformed),
            _ => transport,
        };
        Ok(Self {
            source,
            destination,
            protocol: chain.protocol,
            source_port,
            destination_port,
            transport,
            segment_len: segment.len() as u16,
            start: start as u16,
            router_alert: chain.router_alert,
        })
    }

    /// The packet's flow, if it is coming to this host.
    #[inline]
    pub fn inbound(&self) -> Tuple {
        Tuple {
            protocol: self.protocol,
            local: self.destination,
            local_port: self.destination_port,
            remote: self.source,
            remote_port: self.source_port,
        }
    }

    /// The packet's flow, if it is leaving this host.
    #[inline]
    pub fn outbound(&self) -> Tuple {
        self.inbound().reversed()
    }

    /// Where the transport header and payload lie in the frame.
    #[inline]
    pub fn segment(&self) -> std::ops::Range<usize> {
        let start = usize::from(self.start);
        start..start + usize::from(self.segment_len)
    }

    /// Whether it has IPv4 options or IPv6 extension headers.
    #[inline]
    pub fn has_options(&self) -> bool {
        usize::from(self.start) > ETHERNET_HEADER_LEN + ip_header_len(self.source)
    }

    /// The hop limit or time to live in `frame`, from which this was parsed.
    #[inline]
    pub fn hop_limit(&self, frame: &[u8]) -> u8 {
        frame[ETHERNET_HEADER_LEN + if self.source.is_ipv4() { 8 } else { 7 }]
    }

    /// Where the checksum lies, if this is TCP or UDP.
    #[inline]
    pub fn checksum_location(&self) -> Option<TransportChecksum> {
        let field = match self.transport {
            Transport::Tcp(_) => TransportChecksum::TCP_FIELD,
            Transport::Udp => TransportChecksum::UDP_FIELD,
            _ => return None,
        };
        let start = self.start;
        Some(TransportChecksum { start, field })
    }

    /// What the checksum field holds while the checksum is partial.
    #[inline]
    pub fn pseudo_header(&self) -> u16 {
        checksum::pseudo_header(
            self.source,
            self.destination,
            self.protocol,
            self.segment_len,
        )
    }
}

/// The length of an IP header without options, in the version of `address`.
#[inline]
pub fn ip_header_len(address: IpAddr) -> usize {
    if address.is_ipv4() { 20 } else { 40 }
}
