//! Recognises IGMP (RFC 3376 §4.1, §7.1) and MLD (RFC 3810 §5.1, §8.1) membership queries.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{Tuple, protocol};

const ALL_HOSTS: IpAddr = IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1));
const ALL_NODES: IpAddr = IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));

/// Whether `message` is a complete query that was sent to the right group. The local end of
/// `sender` is the packet's source.
pub(super) fn is_query(sender: &Tuple, has_router_alert: bool, message: &[u8]) -> bool {
    // `fixed_len` is the whole length of a query of the older versions, which have no source list.
    let (group, everyone, fixed_len, address_len) = match (sender.local, sender.protocol, message) {
        (IpAddr::V4(_), protocol::IGMP, [0x11, _, _, _, rest @ ..]) => {
            let group = rest.first_chunk::<4>().copied().map(IpAddr::from);
            (group, ALL_HOSTS, 8, 4)
        }
        (IpAddr::V6(source), protocol::ICMPV6, [130, 0, _, _, _, _, _, _, rest @ ..])
            if source.is_unicast_link_local() && has_router_alert =>
        {
            let group = rest.first_chunk::<16>().copied().map(IpAddr::from);
            (group, ALL_NODES, 24, 16)
        }
        _ => return false,
    };
    let is_complete = match message.get(fixed_len..) {
        Some([]) => true,
        Some([_, _, high, low, sources @ ..]) => {
            sources.len() >= address_len * usize::from(u16::from_be_bytes([*high, *low]))
        }
        _ => false,
    };
    is_complete
        && group.is_some_and(|group| match group.is_multicast() {
            true => [group, everyone].contains(&sender.remote),
            false => group.is_unspecified() && sender.remote == everyone,
        })
}
