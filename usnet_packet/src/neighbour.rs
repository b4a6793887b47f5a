//! ARP (RFC 826) and IPv6 neighbour discovery (RFC 4861), brought into one form.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, Icmpv6Packet, Icmpv6Repr, IpProtocol,
    Ipv6Packet, Ipv6Repr, NdiscNeighborFlags, NdiscRepr, RawHardwareAddress,
};

use crate::{
    ETHERNET_HEADER_LEN, Ip, Mac, ParseError, Transport, ethertype, is_peer, write_ethernet_header,
};
use crate::{Frame, Pool};

/// A hop limit that no router has lowered proves that the sender is on the link (RFC 4861 §3.1).
const ON_LINK_HOP_LIMIT: u8 = 255;

/// A valid message about who is on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    /// What the message does.
    pub kind: NeighbourKind,
    /// The address that the message speaks for. Unspecified in a probe for duplicates.
    pub address: IpAddr,
    /// The Ethernet address that it gives for `address`.
    pub mac: Option<Mac>,
}

/// What a message about neighbours does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NeighbourKind {
    /// Asks who has this address.
    Solicitation(IpAddr),
    /// Says who has an address.
    Advertisement,
    /// Asks for routers, or announces one.
    Router,
}

impl Neighbour {
    pub(super) fn parse_arp(bytes: &[u8]) -> Result<Self, ParseError> {
        let ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr,
            source_protocol_addr,
            target_protocol_addr,
            ..
        } = ArpRepr::parse(&ArpPacket::new_checked(bytes)?)?
        else {
            return Err(ParseError::Malformed);
        };
        let kind = match operation {
            ArpOperation::Request => NeighbourKind::Solicitation(target_protocol_addr.into()),
            ArpOperation::Reply => NeighbourKind::Advertisement,
            ArpOperation::Unknown(_) => return Err(ParseError::Malformed),
        };
        Self::checked(
            kind,
            source_protocol_addr.into(),
            Some(source_hardware_addr.0),
        )
    }

    /// `None` if the packet is not neighbour discovery. Redirects do not count as that: they let
    /// anyone on the link rewrite routes.
    #[inline]
    pub(super) fn parse_discovery(ip: &Ip, frame: &[u8]) -> Result<Option<Self>, ParseError> {
        let message = &frame[ip.segment()];
        if ip.transport != Transport::Icmp || !(133..=136).contains(&message[0]) {
            return Ok(None);
        }
        // The checks of RFC 4861 §6.1 and §7.1.
        if ip.hop_limit(frame) != ON_LINK_HOP_LIMIT || message[1] != 0 || ip.has_options() {
            return Err(ParseError::Malformed);
        }
        if !ip.checksum_is_right(frame) {
            return Err(ParseError::Checksum);
        }
        let link_local = matches!(ip.source, IpAddr::V6(source) if source.is_unicast_link_local());
        let fixed_len = [8, 16, 24, 24][usize::from(message[0] - 133)];
        let (fixed, options) = message
            .split_at_checked(fixed_len)
            .ok_or(ParseError::Malformed)?;
        let mac = find_mac(options, if message[0] == 136 { 2 } else { 1 })?;
        let target = fixed[8..].first_chunk::<16>().map(|&bytes| bytes.into());
        let target = target.filter(|&target| is_peer(target));
        let (anonymous, to_group) = (ip.source.is_unspecified(), ip.destination.is_multicast());
        let solicited = fixed[4] & 0x40 != 0;
        let (kind, address) = match (message[0], target) {
            _ if anonymous && (mac.is_some() || !to_group) => return Err(ParseError::Malformed),
            (133, _) => (NeighbourKind::Router, ip.source),
            (134, _) if link_local => (NeighbourKind::Router, ip.source),
            (135, Some(target)) => (NeighbourKind::Solicitation(target), ip.source),
            (136, Some(target)) if is_peer(ip.source) && !(solicited && to_group) => {
                (NeighbourKind::Advertisement, target)
            }
            _ => return Err(ParseError::Malformed),
        };
        Self::checked(kind, address, mac).map(Some)
    }

    fn checked(kind: NeighbourKind, address: IpAddr, mac: Option<Mac>) -> Result<Self, ParseError> {
        if !(is_peer(address) || address.is_unspecified())
            || mac == Some(EthernetAddress::BROADCAST.0)
        {
            return Err(ParseError::Malformed);
        }
        Ok(Self { kind, address, mac })
    }
}

/// Checks the options (RFC 4861 §4.6), and returns the Ethernet address in the one of type `wanted`.
/// Receivers disagree on which of two counts, so there may be only one.
fn find_mac(mut options: &[u8], wanted: u8) -> Result<Option<Mac>, ParseError> {
    let mut mac = None;
    while !options.is_empty() {
        let len = 8 * usize::from(*options.get(1).ok_or(ParseError::Malformed)?);
        let sound = match *options.split_off(..len).ok_or(ParseError::Malformed)? {
            [kind, 1, a, b, c, d, e, f] if kind == wanted => {
                mac.replace([a, b, c, d, e, f]).is_none()
            }
            // Link-layer addresses and the MTU.
            [1 | 2 | 5, units, ..] => units == 1,
            // A prefix, and a route (RFC 4191 §2.3).
            [3, units, bits, ..] => units == 4 && bits <= 128,
            [24, units, bits, ..] => units <= 3 && bits <= 64 * (units - 1),
            // DNS servers and a search list (RFC 8106 §5).
            [25, units, ..] => units >= 3 && units % 2 == 1,
            [31, units, ..] => units >= 2,
            [] => false,
            _ => true,
        };
        if !sound {
            return Err(ParseError::Malformed);
        }
    }
    Ok(mac)
}

/// Builds the frame in which `source` at `mac` asks who has `target`. `None` if the two addresses
/// are of different IP versions.
pub fn solicitation(mac: Mac, source: IpAddr, target: IpAddr, pool: &mut Pool) -> Option<Frame> {
    match (source, target) {
        (IpAddr::V4(source), IpAddr::V4(target)) => Some(arp((mac, source), (None, target), pool)),
        (IpAddr::V6(source), IpAddr::V6(target)) => {
            let lladdr = Some(RawHardwareAddress::from_bytes(&mac));
            // The solicited-node group (RFC 4291 §2.7.1).
            let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
            let group = Ipv6Addr::from_bits(prefix.to_bits() | target.to_bits() & 0xff_ffff);
            let message = NdiscRepr::NeighborSolicit {
                target_addr: target,
                lladdr,
            };
            Some(discovery((mac, source), (None, group), message, pool))
        }
        _ => None,
    }
}

/// Builds the frame in which `address` says that it is at `mac`: to whoever asked, or to all.
pub fn advertisement(
    mac: Mac,
    address: IpAddr,
    asker: Option<(Mac, IpAddr)>,
    pool: &mut Pool,
) -> Frame {
    match (address, asker) {
        (IpAddr::V4(address), Some((to, IpAddr::V4(asker)))) => {
            arp((mac, address), (Some(to), asker), pool)
        }
        // An announcement is a question about oneself (RFC 5227 §3).
        (IpAddr::V4(address), _) => arp((mac, address), (None, address), pool),
        (IpAddr::V6(address), asker) => {
            let (to, solicited) = match asker {
                Some((to, IpAddr::V6(asker))) if !asker.is_unspecified() => {
                    ((Some(to), asker), NdiscNeighborFlags::SOLICITED)
                }
                _ => (
                    (None, Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1)),
                    NdiscNeighborFlags::empty(),
                ),
            };
            let (flags, lladdr) = (
                solicited | NdiscNeighborFlags::OVERRIDE,
                Some(RawHardwareAddress::from_bytes(&mac)),
            );
            discovery(
                (mac, address),
                to,
                NdiscRepr::NeighborAdvert {
                    flags,
                    target_addr: address,
                    lladdr,
                },
                pool,
            )
        }
    }
}

/// A reply if the receiver's Ethernet address is known, and otherwise a request.
fn arp(from: (Mac, Ipv4Addr), to: (Option<Mac>, Ipv4Addr), pool: &mut Pool) -> Frame {
    let arp = ArpRepr::EthernetIpv4 {
        operation: if to.0.is_some() {
            ArpOperation::Reply
        } else {
            ArpOperation::Request
        },
        source_hardware_addr: EthernetAddress(from.0),
        source_protocol_addr: from.1,
        target_hardware_addr: EthernetAddress(to.0.unwrap_or_default()),
        target_protocol_addr: to.1,
    };
    let mut frame = pool.take(ETHERNET_HEADER_LEN + arp.buffer_len());
    write_ethernet_header(
        &mut frame,
        from.0,
        to.0.unwrap_or(EthernetAddress::BROADCAST.0),
        true,
    );
    frame[12..14].copy_from_slice(&ethertype::ARP.to_be_bytes());
    arp.emit(&mut ArpPacket::new_unchecked(
        &mut frame[ETHERNET_HEADER_LEN..],
    ));
    frame
}

/// Without an Ethernet address the receiver is a group.
fn discovery(
    from: (Mac, Ipv6Addr),
    to: (Option<Mac>, Ipv6Addr),
    message: NdiscRepr<'_>,
    pool: &mut Pool,
) -> Frame {
    let message = Icmpv6Repr::Ndisc(message);
    let ip = Ipv6Repr {
        src_addr: from.1,
        dst_addr: to.1,
        next_header: IpProtocol::Icmpv6,
        payload_len: message.buffer_len(),
        hop_limit: ON_LINK_HOP_LIMIT,
    };
    let mut frame = pool.take(ETHERNET_HEADER_LEN + ip.buffer_len() + ip.payload_len);
    frame.fill(0);
    write_ethernet_header(
        &mut frame,
        from.0,
        to.0.unwrap_or(super::group_mac(to.1.into())),
        false,
    );
    let mut packet = Ipv6Packet::new_unchecked(&mut frame[ETHERNET_HEADER_LEN..]);
    ip.emit(&mut packet);
    let mut icmp = Icmpv6Packet::new_unchecked(packet.payload_mut());
    message.emit(&from.1, &to.1, &mut icmp, &ChecksumCapabilities::default());
    frame
}
