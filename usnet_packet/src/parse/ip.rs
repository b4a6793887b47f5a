//! A parsed IPv4 or IPv6 packet, and its validation.

use std::net::IpAddr;

use smoltcp::wire::{TcpPacket, UdpPacket};

use super::options::IpOptions;
use super::transport::identify;
use super::{ensure, membership};
use crate::wire::tcp;
use crate::{
    Dhcp, ETHERNET_HEADER_LEN, Frame, IcmpError, Offload, ParseError, TcpFlags, TcpHeader,
    Transport, TransportChecksum, Tuple, checksum, ip_header_len, protocol,
};

/// The headers of an unfragmented IP packet.
///
/// It holds offsets and borrows nothing. A method that takes a `frame` must get the frame that the
/// packet was parsed from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are plain")]
pub struct Ip {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// The sender's port; the identifier of an echo request; otherwise 0.
    pub source_port: u16,
    /// The receiver's port; the identifier of an echo reply; otherwise 0.
    pub destination_port: u16,
    pub transport: Transport,
    /// The length of the transport header and payload, without Ethernet's padding.
    pub segment_len: u16,
    /// The offset of the transport header in the frame.
    start: u16,
    router_alert: bool,
}

impl Ip {
    #[inline]
    pub(super) fn parse(
        [source, destination]: [IpAddr; 2],
        options: IpOptions,
        segment: &[u8],
    ) -> Result<Self, ParseError> {
        let (transport, source_port, destination_port) =
            identify(options.protocol, source.is_ipv4(), segment)?;
        let transport = match options.protocol {
            protocol::TCP => {
                TcpPacket::new_checked(segment)?;
                Transport::Tcp(TcpFlags(segment[13]))
            }
            protocol::UDP => {
                ensure(usize::from(UdpPacket::new_checked(segment)?.len()) == segment.len())?;
                Transport::Udp
            }
            _ => transport,
        };
        Ok(Self {
            source,
            destination,
            protocol: options.protocol,
            source_port,
            destination_port,
            transport,
            segment_len: segment.len() as u16,
            start: (ETHERNET_HEADER_LEN + ip_header_len(source) + options.len) as u16,
            router_alert: options.router_alert,
        })
    }

    /// The fast path: parses TCP or UDP that directly follows an IP header without options.
    ///
    /// It returns `Some` only if [`Packet::parse`](crate::Packet::parse) would give the same
    /// result. The IP version is a constant, so the caller's code is compiled once for each version
    /// and does not branch on it.
    #[inline(always)]
    pub fn parse_fast<const IPV4: bool>(frame: &[u8]) -> Option<Self> {
        let (ethernet, packet) = frame.split_first_chunk::<ETHERNET_HEADER_LEN>()?;
        let (source, destination, protocol, segment): (IpAddr, IpAddr, _, _) = if IPV4 {
            let header = packet.first_chunk::<20>()?;
            let words = header.as_chunks::<4>().0;
            let [first, second] = [0, 1].map(|index| u32::from_be_bytes(words[index]));
            // Of the flags and the offset, only "don't fragment" may be set.
            let is_simple =
                ethernet[12..] == [0x08, 0x00] && first >> 24 == 0x45 && second & 0xbfff == 0;
            // The header checksum is valid if this sum is a multiple of 2¹⁶ - 1, because 2¹⁶ is 1
            // modulo 2¹⁶ - 1.
            let sum = checksum::sum_words(words);
            (is_simple && sum.is_multiple_of(0xffff)).then_some(())?;
            let segment = packet.get(20..usize::from(first as u16))?;
            (words[3].into(), words[4].into(), header[9], segment)
        } else {
            let (header, addresses) = packet.first_chunk::<40>()?.split_at(8);
            (ethernet[12..] == [0x86, 0xdd] && header[0] >> 4 == 6).then_some(())?;
            let len = usize::from(u16::from_be_bytes([header[4], header[5]]));
            let addresses = addresses.as_chunks::<16>().0;
            let segment = packet.get(40..40 + len)?;
            (addresses[0].into(), addresses[1].into(), header[6], segment)
        };
        let &[a, b, c, d, high, low, ..] = segment.first_chunk::<8>()?;
        let transport = match protocol {
            protocol::TCP => {
                let header = segment.first_chunk::<20>()?;
                let fits = (20..=segment.len()).contains(&(usize::from(header[12] >> 4) * 4));
                fits.then_some(Transport::Tcp(TcpFlags(header[13])))?
            }
            protocol::UDP if usize::from(u16::from_be_bytes([high, low])) == segment.len() => {
                Transport::Udp
            }
            _ => return None,
        };
        Some(Self {
            source,
            destination,
            protocol,
            source_port: u16::from_be_bytes([a, b]),
            destination_port: u16::from_be_bytes([c, d]),
            transport,
            segment_len: segment.len() as u16,
            start: ETHERNET_HEADER_LEN as u16 + if IPV4 { 20 } else { 40 },
            router_alert: false,
        })
    }

    /// As [`Self::parse_fast`], for either IP version.
    #[inline(always)]
    pub fn parse_fast_any(frame: &[u8]) -> Option<Self> {
        Self::parse_fast::<true>(frame).or_else(|| Self::parse_fast::<false>(frame))
    }

    /// The flow of a received packet: its destination is the local end.
    #[inline]
    pub fn inbound(&self) -> Tuple {
        self.outbound().reversed()
    }

    /// The flow of a sent packet: its source is the local end.
    #[inline]
    pub fn outbound(&self) -> Tuple {
        let remote = (self.destination, self.destination_port);
        Tuple::new(self.protocol, (self.source, self.source_port), remote)
    }

    /// Where the transport header and payload lie in the frame.
    #[inline]
    pub fn segment(&self) -> std::ops::Range<usize> {
        let start = usize::from(self.start);
        start..start + usize::from(self.segment_len)
    }

    /// Whether the packet has IPv4 options or IPv6 extension headers.
    #[inline]
    pub(super) fn has_options(&self) -> bool {
        usize::from(self.start) > ETHERNET_HEADER_LEN + ip_header_len(self.source)
    }

    /// The hop limit, or IPv4's time to live.
    #[inline]
    pub fn hop_limit(&self, frame: &[u8]) -> u8 {
        frame[ETHERNET_HEADER_LEN + if self.source.is_ipv4() { 8 } else { 7 }]
    }

    /// The traffic class, or IPv4's type of service. Its lowest two bits are the ECN field.
    #[inline]
    pub fn traffic_class(&self, frame: &[u8]) -> u8 {
        let [first, second] = [0, 1].map(|index| frame[ETHERNET_HEADER_LEN + index]);
        match self.source.is_ipv4() {
            true => second,
            false => first << 4 | second >> 4,
        }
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

    /// The sum of the pseudo-header, which the checksum field holds while the checksum is partial.
    #[inline]
    pub fn pseudo_header(&self) -> u16 {
        let len = self.segment_len;
        checksum::pseudo_header(self.source, self.destination, self.protocol, len)
    }

    /// The TCP header, if this is TCP.
    #[inline]
    pub fn tcp(&self, frame: &[u8]) -> Option<TcpHeader> {
        match self.transport {
            Transport::Tcp(flags) => TcpHeader::parse(flags, &frame[self.segment()]),
            _ => None,
        }
    }

    /// Parses an ICMP error. `None` unless the quoted packet's source is this packet's destination.
    pub fn icmp_error(&self, frame: &[u8]) -> Option<IcmpError> {
        (self.transport == Transport::Icmp)
            .then(|| IcmpError::parse(self.destination, &frame[self.segment()]))?
    }

    /// The DHCP or DHCPv6 message, if this is a well-formed one.
    #[inline]
    pub fn dhcp(&self, frame: &[u8]) -> Option<Dhcp> {
        (self.transport == Transport::Udp)
            .then(|| Dhcp::parse(&self.outbound(), &frame[self.segment()][8..]))?
    }

    /// Whether this is a well-formed IGMP or MLD query from a router on the link.
    pub fn is_membership_query(&self, frame: &[u8]) -> bool {
        membership::is_query(&self.outbound(), self.router_alert, &frame[self.segment()])
            && self.hop_limit(frame) == 1
            && self.verify_checksum(frame)
    }

    /// Whether the transport checksum is correct, or the device has verified it or left it partial.
    /// Protocols that the parser does not know always pass.
    #[inline]
    pub fn has_valid_checksum(&self, frame: &Frame) -> bool {
        use Offload::{Reassembled, Unverified};
        let is_trusted = !matches!(frame.offload, Unverified | Reassembled { .. });
        // Checksum offload covers only TCP and UDP.
        (is_trusted && self.checksum_location().is_some()) || self.verify_checksum(frame)
    }

    #[inline]
    pub(super) fn verify_checksum(&self, frame: &[u8]) -> bool {
        let segment = &frame[self.segment()];
        let ipv4 = self.source.is_ipv4();
        let pseudo_header = match self.transport {
            Transport::Other if ipv4 && self.protocol == protocol::IGMP => 0,
            Transport::Other => return true,
            // UDP may go without a checksum over IPv4 only (RFC 768, RFC 8200 §8.1).
            Transport::Udp if segment[6..8] == [0, 0] => return ipv4,
            Transport::EchoRequest | Transport::EchoReply | Transport::Icmp if ipv4 => 0,
            _ => self.pseudo_header(),
        };
        checksum::add(&[pseudo_header, checksum::sum(segment)]) == 0xffff
    }

    /// Checks what parsing leaves out: the checksum, TCP's flags and options, and an echo's code. A
    /// packet must pass before the kernel gets it or the switch answers it.
    #[inline]
    pub fn validate(&self, frame: &Frame) -> Result<(), ParseError> {
        let segment = &frame[self.segment()];
        let is_valid = match self.transport {
            Transport::Tcp(flags) => {
                flags.is_valid_combination() && tcp::options_are_valid(segment)
            }
            Transport::EchoRequest | Transport::EchoReply => segment[1] == 0,
            _ => true,
        };
        ensure(is_valid && self.offload_spares_headers(frame))?;
        let is_intact = self.has_valid_checksum(frame);
        is_intact.then_some(()).ok_or(ParseError::Checksum)
    }

    /// Whether completing a partial checksum leaves the parsed headers unchanged. A guest behind a
    /// virtual NIC chooses the offset itself. It must be the packet's own checksum field or, for a
    /// tunnel or SCTP, lie beyond the bytes that were parsed.
    #[inline]
    fn offload_spares_headers(&self, frame: &Frame) -> bool {
        let (Offload::Partial(location) | Offload::Segments(location, _)) = frame.offload else {
            return true;
        };
        Some(location) == self.checksum_location()
            || (frame.offload == Offload::Partial(location)
                && matches!(self.transport, Transport::Udp | Transport::Other)
                && location.position() >= self.segment().start + 8)
    }
}
