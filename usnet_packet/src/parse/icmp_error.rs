//! Parses ICMP and ICMPv6 errors, and the packet that each quotes.

use std::net::IpAddr;

use nix::errno::Errno;

use super::options;
use super::transport::identify;
use crate::protocol::FRAGMENT;
use crate::{Transport, Tuple};
use IcmpErrorKind::{TooBig, Undeliverable};

/// An ICMP error about a packet that this host supposedly sent. Anyone can forge one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IcmpError {
    /// The quoted packet's flow.
    pub tuple: Tuple,
    /// The four bytes after the ports, which in TCP are the sequence number.
    pub sequence: u32,
    /// What was wrong.
    pub kind: IcmpErrorKind,
    /// Whether Linux treats it as a soft error, which it does not report to a UDP socket.
    pub is_soft: bool,
}

/// What an [`IcmpError`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpErrorKind {
    /// "Fragmentation needed" or "packet too big", with the next link's MTU (RFC 1191, RFC 8201).
    TooBig(u32),
    /// The packet cannot be delivered. Linux reports that with this errno.
    Undeliverable(Errno),
}

impl IcmpError {
    /// Parses an ICMP message. Returns `None` unless it is an error that quotes a packet from
    /// `receiver`.
    pub(super) fn parse(receiver: IpAddr, message: &[u8]) -> Option<Self> {
        let (header, quoted) = message.split_first_chunk()?;
        let (local, remote, protocol, transport) = if receiver.is_ipv4() {
            let ip: &[u8; 20] = quoted.first_chunk()?;
            let (version, header_len) = (ip[0] >> 4, usize::from(ip[0] & 15) * 4);
            // Only the first fragment has the ports.
            if version != 4 || header_len < 20 || (ip[6] & 0x1f, ip[7]) != (0, 0) {
                return None;
            }
            let address = |at| Some(IpAddr::from(*ip.get(at..)?.first_chunk::<4>()?));
            let transport = quoted.get(header_len..)?;
            (address(12)?, address(16)?, ip[9], transport)
        } else {
            let (ip, transport) = quoted.split_first_chunk::<40>()?;
            (ip[0] >> 4 == 6).then_some(())?;
            let address = |at| Some(IpAddr::from(*ip.get(at..)?.first_chunk::<16>()?));
            let (protocol, transport) = skip_extensions(ip[6], transport)?;
            (address(8)?, address(24)?, protocol, transport)
        };
        let [_, _, _, _, sequence @ ..] = transport.first_chunk::<8>()?;
        let (quoted, local_port, remote_port) =
            identify(protocol, local.is_ipv4(), transport).ok()?;
        // Among ICMP messages only an echo request starts a flow, and no error is sent about
        // another error (RFC 1122 §3.2.2).
        let has_flow = matches!(quoted, Transport::Other | Transport::EchoRequest);
        let (kind, is_soft) = match local {
            IpAddr::V4(_) => kind_v4(header)?,
            IpAddr::V6(_) => kind_v6(header)?,
        };
        (local == receiver && has_flow).then_some(Self {
            tuple: Tuple::new(protocol, (local, local_port), (remote, remote_port)),
            sequence: u32::from_be_bytes(*sequence),
            kind,
            is_soft,
        })
    }
}

/// Finds the upper-layer protocol and header in a quoted IPv6 packet or first fragment.
fn skip_extensions(first: u8, payload: &[u8]) -> Option<(u8, &[u8])> {
    let chain = options::walk_v6(first, payload).ok()?;
    match (chain.protocol, &payload[chain.len..]) {
        (FRAGMENT, [protocol, _, 0, 0 | 1, _, _, _, _, rest @ ..]) => Some((*protocol, rest)),
        (FRAGMENT, _) => None,
        whole => Some(whole),
    }
}

/// Maps an ICMP type and code as Linux does (RFC 792, RFC 1812 §5.2.7.1), and says if it is soft.
fn kind_v4(header: &[u8; 8]) -> Option<(IcmpErrorKind, bool)> {
    let errno = match *header {
        [3, 4, .., a, b] => return Some((TooBig(u32::from_be_bytes([0, 0, a, b])), false)),
        [3, 0 | 6 | 9 | 11, ..] => Errno::ENETUNREACH,
        [3, 2, ..] => Errno::ENOPROTOOPT,
        [3, 3, ..] => Errno::ECONNREFUSED,
        [3, 5, ..] => Errno::EOPNOTSUPP,
        [3, 7, ..] => Errno::EHOSTDOWN,
        #[cfg(target_os = "linux")]
        [3, 8, ..] => Errno::ENONET,
        [3, ..] | [11, 0, ..] => Errno::EHOSTUNREACH,
        [12, ..] => Errno::EPROTO,
        _ => return None,
    };
    let is_soft = matches!(header, [3, 0 | 1 | 5 | 11 | 12, ..] | [11, ..]);
    Some((Undeliverable(errno), is_soft))
}

/// As [`kind_v4`], for ICMPv6 (RFC 4443 §3).
fn kind_v6(header: &[u8; 8]) -> Option<(IcmpErrorKind, bool)> {
    let errno = match *header {
        [2, _, _, _, ref mtu @ ..] => return Some((TooBig(u32::from_be_bytes(*mtu)), false)),
        [1, 0, ..] => Errno::ENETUNREACH,
        [1, 1 | 5 | 6, ..] => Errno::EACCES,
        [1, 4, ..] => Errno::ECONNREFUSED,
        [1 | 3, ..] => Errno::EHOSTUNREACH,
        [4, ..] => Errno::EPROTO,
        _ => return None,
    };
    let is_soft = matches!(header, [1, 0 | 2 | 3, ..] | [3, ..]);
    Some((Undeliverable(errno), is_soft))
}
