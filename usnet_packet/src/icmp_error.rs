//! ICMP and ICMPv6 errors, and the packet of ours that each quotes.

use std::net::IpAddr;

use nix::errno::Errno;

use crate::ip::identify;
use crate::options;
use crate::options::FRAGMENT;
use crate::{Ip, Transport, Tuple};

/// An ICMP error about a packet that this host is said to have sent. Anyone can forge one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IcmpError {
    /// The quoted packet's flow.
    pub tuple: Tuple,
    /// The four bytes after the ports, which in TCP are the sequence number.
    pub sequence: u32,
    /// What was wrong.
    pub kind: IcmpErrorKind,
    /// Whether Linux takes it for a passing trouble, of which a UDP socket hears nothing.
    pub is_soft: bool,
}

/// What an [`IcmpError`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpErrorKind {
    /// The next link has only this MTU (RFC 1191, RFC 8201).
    TooBig(u32),
    /// The packet cannot be delivered, and Linux would tell a program so with this error.
    Undeliverable(Errno),
}

impl Ip {
    /// The error that `frame`, from which this was parsed, carries about a packet from its receiver.
    pub fn icmp_error(&self, frame: &[u8]) -> Option<IcmpError> {
        if self.transport != Transport::Icmp {
            return None;
        }
        let (header, quoted) = frame[self.segment()].split_first_chunk()?;
        let (kind, local, remote, protocol, transport) = if self.source.is_ipv4() {
            let ip: &[u8; 20] = quoted.first_chunk()?;
            let (version, header_len) = (ip[0] >> 4, usize::from(ip[0] & 15) * 4);
            // Only the first fragment has the ports.
            if version != 4 || header_len < 20 || (ip[6] & 0x1f, ip[7]) != (0, 0) {
                return None;
            }
            let address = |at| Some(IpAddr::from(*ip.get(at..)?.first_chunk::<4>()?));
            let transport = quoted.get(header_len..)?;
            (in_v4(header)?, address(12)?, address(16)?, ip[9], transport)
        } else {
            let (ip, transport) = quoted
                .split_first_chunk::<40>()
                .filter(|(ip, _)| ip[0] >> 4 == 6)?;
            let address = |at| Some(IpAddr::from(*ip.get(at..)?.first_chunk::<16>()?));
            let (protocol, transport) = skip_extensions(ip[6], transport)?;
            (
                in_v6(header)?,
                address(8)?,
                address(24)?,
                protocol,
                transport,
            )
        };
        let [_, _, _, _, sequence @ ..] = transport.first_chunk::<8>()?;
        let (quoted, local_port, remote_port) =
            identify(protocol, local.is_ipv4(), transport).ok()?;
        // No flow starts with other ICMP, and no error is about an error (RFC 1122 §3.2.2).
        let has_flow = matches!(quoted, Transport::Other | Transport::EchoRequest);
        (local == self.destination && has_flow).then_some(IcmpError {
            tuple: Tuple {
                protocol,
                local,
                local_port,
                remote,
                remote_port,
            },
            sequence: u32::from_be_bytes(*sequence),
            kind,
            is_soft: match local {
                IpAddr::V4(_) => matches!(header, [3, 0 | 1 | 5 | 11 | 12, ..] | [11, ..]),
                IpAddr::V6(_) => matches!(header, [1, 0 | 2 | 3, ..] | [3, ..]),
            },
        })
    }
}

/// The upper layer of a quoted IPv6 packet or first fragment.
fn skip_extensions(first: u8, payload: &[u8]) -> Option<(u8, &[u8])> {
    let chain = options::walk_v6(first, payload).ok()?;
    match (chain.protocol, &payload[chain.len..]) {
        (FRAGMENT, [protocol, _, 0, 0 | 1, _, _, _, _, rest @ ..]) => Some((*protocol, rest)),
        (FRAGMENT, _) => None,
        whole => Some(whole),
    }
}

/// RFC 792 and RFC 1812 §5.2.7.1.
fn in_v4(header: &[u8; 8]) -> Option<IcmpErrorKind> {
    Some(IcmpErrorKind::Undeliverable(match *header {
        [3, 4, .., high, low] => {
            return Some(IcmpErrorKind::TooBig(
                u16::from_be_bytes([high, low]).into(),
            ));
        }
        [3, 0 | 6 | 9 | 11, ..] => Errno::ENETUNREACH,
        [3, 2, ..] => Errno::ENOPROTOOPT,
        [3, 3, ..] => Errno::ECONNREFUSED,
        [3, 5, ..] => Errno::EOPNOTSUPP,
        [3, 7, ..] => Errno::EHOSTDOWN,
        [3, 8, ..] => Errno::ENONET,
        [3, ..] | [11, 0, ..] => Errno::EHOSTUNREACH,
        [12, ..] => Errno::EPROTO,
        _ => return None,
    }))
}

/// RFC 4443 §3.
fn in_v6(header: &[u8; 8]) -> Option<IcmpErrorKind> {
    Some(IcmpErrorKind::Undeliverable(match *header {
        [2, _, _, _, ref mtu @ ..] => return Some(IcmpErrorKind::TooBig(u32::from_be_bytes(*mtu))),
        [1, 0, ..] => Errno::ENETUNREACH,
        [1, 1 | 5 | 6, ..] => Errno::EACCES,
        [1, 4, ..] => Errno::ECONNREFUSED,
        [1 | 3, ..] => Errno::EHOSTUNREACH,
        [4, ..] => Errno::EPROTO,
        _ => return None,
    }))
}
