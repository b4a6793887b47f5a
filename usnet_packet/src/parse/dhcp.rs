//! Recognises DHCP (RFC 2131) and DHCPv6 (RFC 8415) messages.

use std::net::IpAddr;

use crate::Tuple;

/// The length of BOOTP's fixed part. The magic cookie and the options follow it (RFC 2131 §3).
const BOOTP_LEN: usize = 236;
const MAGIC_COOKIE: [u8; 4] = [99, 130, 83, 99];

/// A well-formed message between a DHCP or DHCPv6 client and its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dhcp {
    /// Whether the client sent it.
    pub is_request: bool,
    /// Pairs a reply with its request: the transaction id, and `true` for DHCPv6.
    pub transaction: (u32, bool),
}

impl Dhcp {
    /// Parses the payload of a UDP datagram. The local end of `sender` is the datagram's source.
    #[inline]
    pub(super) fn parse(sender: &Tuple, message: &[u8]) -> Option<Self> {
        let (is_request, id) = match (sender.local, sender.local_port, sender.remote_port) {
            (IpAddr::V4(_), 68, 67) => (true, id_v4(message, true)?),
            (IpAddr::V4(_), 67, 68) => (false, id_v4(message, false)?),
            (IpAddr::V6(_), 546, 547) => (true, id_v6(message, true)?),
            // A server may reply from any port.
            (IpAddr::V6(_), _, 546) => (false, id_v6(message, false)?),
            _ => return None,
        };
        Some(Self {
            is_request,
            transaction: (id, sender.local.is_ipv6()),
        })
    }
}

/// The transaction id, if the message is well-formed.
fn id_v4(message: &[u8], is_request: bool) -> Option<u32> {
    let (fixed, rest) = message.split_first_chunk::<BOOTP_LEN>()?;
    let mut options = rest.strip_prefix(&MAGIC_COOKIE)?;
    while let Some(&kind) = options.first().filter(|&&kind| kind != 255) {
        let len = match kind {
            0 => 1,
            _ => 2 + usize::from(*options.get(1)?),
        };
        options = options.get(len..)?;
    }
    let id = u32::from_be_bytes(*fixed[4..].first_chunk()?);
    // The fields `op`, `htype` and `hlen`: a request or a reply, for Ethernet.
    (fixed[..3] == [if is_request { 1 } else { 2 }, 1, 6]).then_some(id)
}

/// As [`id_v4`], for DHCPv6 (RFC 8415 §8). A server sends Advertise (2) and Reply (7).
fn id_v6(message: &[u8], is_request: bool) -> Option<u32> {
    let (&[kind, a, b, c], mut options) = message.split_first_chunk()?;
    while !options.is_empty() {
        let (&[_, _, high, low], rest) = options.split_first_chunk()?;
        options = rest.get(u16::from_be_bytes([high, low]).into()..)?;
    }
    (is_request != matches!(kind, 2 | 7)).then_some(u32::from_be_bytes([0, a, b, c]))
}
