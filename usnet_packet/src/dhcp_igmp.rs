//! Recognises the IP packets that keep a host configured: DHCP, and questions about its groups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{Ip, Transport, protocol};

/// BOOTP's fixed part, and what marks the options after it as DHCP's (RFC 2131 §3).
const BOOTP_LEN: usize = 236;
const MAGIC_COOKIE: [u8; 4] = [99, 130, 83, 99];

/// A well-formed message between a DHCP or DHCPv6 client and its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dhcp {
    /// Whether it is the client's.
    pub is_request: bool,
    /// The number that pairs a reply with its request, and whether it is DHCPv6's.
    pub transaction: (u32, bool),
}

impl Ip {
    /// What `frame`, from which this was parsed, says if it is DHCP.
    #[inline]
    pub fn dhcp(&self, frame: &[u8]) -> Option<Dhcp> {
        if self.transport != Transport::Udp {
            return None;
        }
        let message = &frame[self.segment()][8..];
        match (self.source, self.source_port, self.destination_port) {
            (IpAddr::V4(_), 68, 67) => dhcp_v4(message, true),
            (IpAddr::V4(_), 67, 68) => dhcp_v4(message, false),
            (IpAddr::V6(_), 546, 547) => dhcp_v6(message, true),
            // A server may answer from any port.
            (IpAddr::V6(_), _, 546) => dhcp_v6(message, false),
            _ => None,
        }
    }

    /// Whether `frame`, from which this was parsed, is a well-formed IGMP or MLD query that comes
    /// from the link (RFC 3376 §4.1, §7.1; RFC 3810 §5.1, §8.1).
    pub fn is_membership_query(&self, frame: &[u8]) -> bool {
        let message = &frame[self.segment()];
        let (group, all_hosts, older_len, address_len): (Option<IpAddr>, IpAddr, _, _) =
            match (self.source, self.protocol, message) {
                (IpAddr::V4(_), protocol::IGMP, [0x11, _, _, _, rest @ ..]) => (
                    rest.first_chunk::<4>().map(|&group| group.into()),
                    Ipv4Addr::new(224, 0, 0, 1).into(),
                    8,
                    4,
                ),
                (IpAddr::V6(source), protocol::ICMPV6, [130, 0, _, _, _, _, _, _, rest @ ..])
                    if source.is_unicast_link_local() && self.router_alert =>
                {
                    (
                        rest.first_chunk::<16>().map(|&group| group.into()),
                        Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1).into(),
                        24,
                        16,
                    )
                }
                _ => return false,
            };
        let is_whole = match message.get(older_len..) {
            Some([]) => true,
            Some([_, _, high, low, sources @ ..]) => {
                sources.len() >= address_len * usize::from(u16::from_be_bytes([*high, *low]))
            }
            _ => false,
        };
        let is_addressed = group.is_some_and(|group| match group.is_multicast() {
            true => [group, all_hosts].contains(&self.destination),
            false => group.is_unspecified() && self.destination == all_hosts,
        });
        is_whole && is_addressed && self.hop_limit(frame) == 1 && self.checksum_is_right(frame)
    }
}

fn dhcp_v4(message: &[u8], is_request: bool) -> Option<Dhcp> {
    let (fixed, rest) = message.split_first_chunk::<BOOTP_LEN>()?;
    let mut options = rest.strip_prefix(&MAGIC_COOKIE)?;
    while let Some(&kind) = options.first().filter(|&&kind| kind != 255) {
        let len = match kind {
            0 => 1,
            _ => 2 + usize::from(*options.get(1)?),
        };
        options = options.get(len..)?;
    }
    let transaction = (u32::from_be_bytes(*fixed[4..].first_chunk()?), false);
    // The operation, and the kind and length of an Ethernet address.
    (fixed[..3] == [if is_request { 1 } else { 2 }, 1, 6]).then_some(Dhcp {
        is_request,
        transaction,
    })
}

/// RFC 8415 §8. A client is answered by Advertise or Reply.
fn dhcp_v6(message: &[u8], is_request: bool) -> Option<Dhcp> {
    let (&[kind, a, b, c], mut options) = message.split_first_chunk()?;
    while !options.is_empty() {
        let (&[_, _, high, low], rest) = options.split_first_chunk()?;
        options = rest.get(u16::from_be_bytes([high, low]).into()..)?;
    }
    let transaction = (u32::from_be_bytes([0, a, b, c]), true);
    (is_request != matches!(kind, 2 | 7)).then_some(Dhcp {
        is_request,
        transaction,
    })
}
