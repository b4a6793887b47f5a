//! IPv4 and IPv6 headers, and as much of the transport header as it takes to tell flows apart.

use std::net::IpAddr;

use smoltcp::wire::{Ipv4Packet, Ipv6Packet, TcpPacket, UdpPacket};

use super::{ETHERNET_HEADER_LEN, Tuple, Unparsed, protocol};
use crate::{Frame, Offload, TransportChecksum, checksum};

/// An unfragmented IP packet with no options or extension headers.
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
    /// A protocol whose header is not read.
    Other,
}

/// The flag bits of a TCP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    /// No more data from the sender.
    pub const FIN: u8 = 0x01;
    /// Synchronise sequence numbers.
    pub const SYN: u8 = 0x02;
    /// Reset the connection.
    pub const RST: u8 = 0x04;
    /// Push.
    pub const PSH: u8 = 0x08;
    /// The acknowledgement number is valid.
    pub const ACK: u8 = 0x10;
    /// Congestion window reduced.
    pub const CWR: u8 = 0x80;

    /// Whether any of `bits` is set.
    pub fn has(self, bits: u8) -> bool {
        self.0 & bits != 0
    }

    /// Whether the segment asks for a new connection.
    pub fn opens(self) -> bool {
        self.has(Self::SYN) && !self.has(Self::ACK)
    }
}

impl Ip {
    #[inline]
    pub(super) fn parse_v4(frame: &[u8]) -> Result<Self, Unparsed> {
        let bytes = &frame[ETHERNET_HEADER_LEN..];
        let packet = Ipv4Packet::new_checked(bytes)?;
        if packet.version() != 4 || packet.header_len() < 20 {
            return Err(Unparsed::Malformed);
        }
        if packet.header_len() > 20 {
            return Err(Unparsed::Options);
        }
        if checksum::sum(&bytes[..20]) != 0xffff {
            return Err(Unparsed::Checksum);
        }
        if packet.more_frags() || packet.frag_offset() != 0 {
            return Err(Unparsed::Fragment);
        }
        let (source, destination) = (packet.src_addr().into(), packet.dst_addr().into());
        Self::parse_transport(
            source,
            destination,
            packet.next_header().into(),
            packet.payload(),
        )
    }

    #[inline]
    pub(super) fn parse_v6(frame: &[u8]) -> Result<Self, Unparsed> {
        let packet = Ipv6Packet::new_checked(&frame[ETHERNET_HEADER_LEN..])?;
        if packet.version() != 6 {
            return Err(Unparsed::Malformed);
        }
        let (source, destination) = (packet.src_addr().into(), packet.dst_addr().into());
        match packet.next_header().into() {
            44 => Err(Unparsed::Fragment),
            // Hop-by-hop options, routing, destination options, mobility (RFC 8200 §4, RFC 6275).
            0 | 43 | 60 | 135 => Err(Unparsed::Options),
            protocol => Self::parse_transport(source, destination, protocol, packet.payload()),
        }
    }

    #[inline]
    fn parse_transport(
        source: IpAddr,
        destination: IpAddr,
        protocol: u8,
        segment: &[u8],
    ) -> Result<Self, Unparsed> {
        let (transport, source_port, destination_port) = match (protocol, source) {
            (protocol::TCP, _) => {
                let tcp = TcpPacket::new_checked(segment)?;
                let flags = TcpFlags(segment[13]);
                (Transport::Tcp(flags), tcp.src_port(), tcp.dst_port())
            }
            (protocol::UDP, _) => {
                let udp = UdpPacket::new_checked(segment)?;
                if usize::from(udp.len()) != segment.len() {
                    return Err(Unparsed::Malformed);
                }
                (Transport::Udp, udp.src_port(), udp.dst_port())
            }
            (protocol::ICMP, IpAddr::V4(_)) => parse_icmp(segment, 8, 0)?,
            (protocol::ICMPV6, IpAddr::V6(_)) => parse_icmp(segment, 128, 129)?,
            _ => (Transport::Other, 0, 0),
        };
        Ok(Self {
            source,
            destination,
            protocol,
            source_port,
            destination_port,
            transport,
            segment_len: segment.len() as u16,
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
        let start = ETHERNET_HEADER_LEN + if self.source.is_ipv4() { 20 } else { 40 };
        start..start + usize::from(self.segment_len)
    }

    /// Where the checksum lies, if this is TCP or UDP.
    #[inline]
    pub fn checksum_place(&self) -> Option<TransportChecksum> {
        let field = match self.transport {
            Transport::Tcp(_) => TransportChecksum::TCP_FIELD,
            Transport::Udp => TransportChecksum::UDP_FIELD,
            _ => return None,
        };
        let start = self.segment().start as u16;
        Some(TransportChecksum { start, field })
    }

    /// What the checksum field holds while the checksum is partial.
    pub fn pseudo_header(&self) -> u16 {
        checksum::pseudo_header(
            self.source,
            self.destination,
            self.protocol,
            self.segment_len,
        )
    }

    /// Whether the transport checksum of `frame`, from which this was parsed, is right, or the
    /// device vouches for it. Protocols that are not read pass.
    pub fn checksum_holds(&self, frame: &Frame) -> bool {
        frame.offload != Offload::Unverified || self.checksum_is_right(frame)
    }

    pub(super) fn checksum_is_right(&self, frame: &[u8]) -> bool {
        let segment = &frame[self.segment()];
        let ipv4 = self.source.is_ipv4();
        let pseudo_header = match self.transport {
            Transport::Other => return true,
            // UDP may go without a checksum over IPv4 only (RFC 768, RFC 8200 §8.1).
            Transport::Udp if segment[6..8] == [0, 0] => return ipv4,
            Transport::EchoRequest | Transport::EchoReply | Transport::Icmp if ipv4 => 0,
            _ => self.pseudo_header(),
        };
        checksum::add(&[pseudo_header, checksum::sum(segment)]) == 0xffff
    }
}

/// An echo's identifier stands in for the port of whoever asked.
fn parse_icmp(message: &[u8], request: u8, reply: u8) -> Result<(Transport, u16, u16), Unparsed> {
    let header: &[u8; 8] = message.first_chunk().ok_or(Unparsed::Malformed)?;
    let identifier = u16::from_be_bytes([header[4], header[5]]);
    Ok(match header[0] {
        kind if kind == request => (Transport::EchoRequest, identifier, 0),
        kind if kind == reply => (Transport::EchoReply, 0, identifier),
        _ => (Transport::Icmp, 0, 0),
    })
}
