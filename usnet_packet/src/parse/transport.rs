//! The start of a transport header: enough to tell flows apart.

use crate::ParseError::Malformed;
use crate::{ParseError, TcpFlags, protocol};

/// The kinds of transport header that the parser distinguishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are plain")]
pub enum Transport {
    Tcp(TcpFlags),
    Udp,
    EchoRequest,
    EchoReply,
    /// Any other ICMP or ICMPv6 message.
    Icmp,
    /// Any other protocol. At most its ports are read.
    Other,
}

/// Reads the kind and the source and destination ports from the first eight bytes of a transport
/// header. An echo's identifier serves as the port of the host that sent the request. TCP and UDP
/// come back as `Other`, since an ICMP error quotes too little of them to check more.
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
            let &[a, b, c, d, ..] = segment.first_chunk::<8>().ok_or(Malformed)?;
            let (source, destination) = (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]));
            return Ok((Transport::Other, source, destination));
        }
        _ => return Ok((Transport::Other, 0, 0)),
    };
    let header: &[u8; 8] = segment.first_chunk().ok_or(Malformed)?;
    let identifier = u16::from_be_bytes([header[4], header[5]]);
    Ok(match header[0] {
        kind if kind == request => (Transport::EchoRequest, identifier, 0),
        kind if kind == reply => (Transport::EchoReply, 0, identifier),
        _ => (Transport::Icmp, 0, 0),
    })
}
