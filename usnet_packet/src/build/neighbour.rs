//! Builds ARP (RFC 826) and IPv6 neighbour discovery (RFC 4861) messages.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::wire::{ArpOperation, ArpPacket, ArpRepr, EthernetAddress, IPV6_LINK_LOCAL_ALL_NODES};

use crate::parse::neighbour::{
    NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION, ON_LINK_HOP_LIMIT, OVERRIDE, SOLICITED,
    SOURCE_MAC_OPTION, TARGET_MAC_OPTION,
};
use crate::{
    ETHERNET_HEADER_LEN, Frame, Mac, Pool, Tuple, ethertype, group_mac, protocol,
    write_ethernet_header,
};

/// Builds an ARP request or neighbour solicitation for `target`, from `source` at `mac`. Returns
/// `None` if the two addresses differ in IP version.
pub fn solicitation(mac: Mac, source: IpAddr, target: IpAddr, pool: &mut Pool) -> Option<Frame> {
    match (source, target) {
        (IpAddr::V4(source), IpAddr::V4(target)) => Some(arp((mac, source), (None, target), pool)),
        (IpAddr::V6(_), IpAddr::V6(target)) => {
            // The solicited-node group (RFC 4291 §2.7.1).
            let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
            let group = Ipv6Addr::from_bits(prefix.to_bits() | target.to_bits() & 0xff_ffff);
            let header = [NEIGHBOUR_SOLICITATION, 0, 0, 0, 0, 0, 0, 0];
            let message = [&header[..], &target.octets(), &[SOURCE_MAC_OPTION, 1], &mac];
            Some(discovery((mac, source), (None, group), &message, pool))
        }
        _ => None,
    }
}

/// Builds an ARP reply or neighbour advertisement that `address` is at `mac`. Without a `requester`
/// it is an unsolicited announcement to all.
pub fn advertisement(
    mac: Mac,
    address: IpAddr,
    requester: Option<(Mac, IpAddr)>,
    pool: &mut Pool,
) -> Frame {
    match (address, requester) {
        (IpAddr::V4(address), Some((to, IpAddr::V4(requester)))) => {
            arp((mac, address), (Some(to), requester), pool)
        }
        // An ARP announcement is a request for one's own address (RFC 5227 §3).
        (IpAddr::V4(address), _) => arp((mac, address), (None, address), pool),
        (IpAddr::V6(target), requester) => {
            let (flags, to) = match requester {
                Some((to, IpAddr::V6(requester))) if !requester.is_unspecified() => {
                    (OVERRIDE | SOLICITED, (Some(to), requester))
                }
                _ => (OVERRIDE, (None, IPV6_LINK_LOCAL_ALL_NODES)),
            };
            let header = [NEIGHBOUR_ADVERTISEMENT, 0, 0, 0, flags, 0, 0, 0];
            let message = [&header[..], &target.octets(), &[TARGET_MAC_OPTION, 1], &mac];
            discovery((mac, address), to, &message, pool)
        }
    }
}

/// Builds an ARP reply if `to` has an Ethernet address, and otherwise a request.
fn arp(from: (Mac, Ipv4Addr), to: (Option<Mac>, Ipv4Addr), pool: &mut Pool) -> Frame {
    let arp = ArpRepr::EthernetIpv4 {
        operation: to.0.map_or(ArpOperation::Request, |_| ArpOperation::Reply),
        source_hardware_addr: EthernetAddress(from.0),
        source_protocol_addr: from.1,
        target_hardware_addr: EthernetAddress(to.0.unwrap_or_default()),
        target_protocol_addr: to.1,
    };
    let mut frame = pool.take(ETHERNET_HEADER_LEN + arp.buffer_len());
    write_ethernet_header(&mut frame, from.0, to.0.unwrap_or([0xff; 6]), true);
    frame[12..14].copy_from_slice(&ethertype::ARP.to_be_bytes());
    let payload = &mut frame[ETHERNET_HEADER_LEN..];
    arp.emit(&mut ArpPacket::new_unchecked(payload));
    frame
}

/// Builds a neighbour discovery frame. If `to` has no Ethernet address, it is a multicast group.
fn discovery(
    from: (Mac, IpAddr),
    to: (Option<Mac>, Ipv6Addr),
    message: &[&[u8]],
    pool: &mut Pool,
) -> Frame {
    let macs = [from.0, to.0.unwrap_or(group_mac(to.1.into()))];
    let tuple = Tuple::new(protocol::ICMPV6, (from.1, 0), (to.1.into(), 0));
    super::frame(macs, &tuple, ON_LINK_HOP_LIMIT, message, pool)
}
