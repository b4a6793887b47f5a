//! Parses ARP (RFC 826) and IPv6 neighbour discovery (RFC 4861) into one type.

use std::net::IpAddr;

use smoltcp::wire::{ArpOperation, ArpPacket, ArpRepr, EthernetAddress};

use super::ensure;
use crate::ParseError::Malformed;
use crate::{Ip, Mac, ParseError, Transport, is_peer};

/// A hop limit that no router has lowered proves that the sender is on the link (RFC 4861 §3.1).
pub(crate) const ON_LINK_HOP_LIMIT: u8 = 255;

const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
pub(crate) const NEIGHBOUR_SOLICITATION: u8 = 135;
pub(crate) const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
// An advertisement's flags.
pub(crate) const SOLICITED: u8 = 0x40;
pub(crate) const OVERRIDE: u8 = 0x20;
// Option types.
pub(crate) const SOURCE_MAC_OPTION: u8 = 1;
pub(crate) const TARGET_MAC_OPTION: u8 = 2;

/// A valid ARP or neighbour discovery message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    /// What the message does.
    pub kind: NeighbourKind,
    /// The IP address that the sender claims. It is unspecified during duplicate address detection.
    pub address: IpAddr,
    /// The Ethernet address that the message gives for `address`.
    pub mac: Option<Mac>,
    /// Whether that may replace a known one. Only an advertisement without the Override flag may not
    /// (RFC 4861 §7.2.5).
    pub overrides: bool,
}

/// The kinds of [`Neighbour`] message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NeighbourKind {
    /// An ARP request or neighbour solicitation for this address.
    Solicitation(IpAddr),
    /// An ARP reply or neighbour advertisement.
    Advertisement,
    /// A router solicitation or advertisement.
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
            return Err(Malformed);
        };
        let kind = match operation {
            ArpOperation::Request => NeighbourKind::Solicitation(target_protocol_addr.into()),
            ArpOperation::Reply => NeighbourKind::Advertisement,
            ArpOperation::Unknown(_) => return Err(Malformed),
        };
        let mac = Some(source_hardware_addr.0);
        Self::checked(kind, source_protocol_addr.into(), mac)
    }

    /// Parses neighbour discovery; `None` for other packets. Redirects are left out on purpose:
    /// they let anyone on the link rewrite routes.
    #[inline]
    pub(super) fn parse_discovery(ip: &Ip, frame: &[u8]) -> Result<Option<Self>, ParseError> {
        let message = &frame[ip.segment()];
        if ip.transport != Transport::Icmp
            || !(ROUTER_SOLICITATION..=NEIGHBOUR_ADVERTISEMENT).contains(&message[0])
        {
            return Ok(None);
        }
        // The checks of RFC 4861 §6.1 and §7.1.
        ensure(ip.hop_limit(frame) == ON_LINK_HOP_LIMIT && message[1] == 0 && !ip.has_options())?;
        if !ip.verify_checksum(frame) {
            return Err(ParseError::Checksum);
        }
        let link_local = matches!(ip.source, IpAddr::V6(source) if source.is_unicast_link_local());
        let fixed_len = [8, 16, 24, 24][usize::from(message[0] - ROUTER_SOLICITATION)];
        let (fixed, options) = message.split_at_checked(fixed_len).ok_or(Malformed)?;
        let mac = match message[0] {
            NEIGHBOUR_ADVERTISEMENT => find_mac(options, TARGET_MAC_OPTION)?,
            _ => find_mac(options, SOURCE_MAC_OPTION)?,
        };
        let target = fixed[8..].first_chunk::<16>().map(|&bytes| bytes.into());
        let target = target.filter(|&target| is_peer(target));
        let (anonymous, to_group) = (ip.source.is_unspecified(), ip.destination.is_multicast());
        let solicited = fixed[4] & SOLICITED != 0;
        let (kind, address) = match (message[0], target) {
            _ if anonymous && (mac.is_some() || !to_group) => return Err(Malformed),
            (ROUTER_SOLICITATION, _) => (NeighbourKind::Router, ip.source),
            (ROUTER_ADVERTISEMENT, _) if link_local => (NeighbourKind::Router, ip.source),
            (NEIGHBOUR_SOLICITATION, Some(target)) => {
                (NeighbourKind::Solicitation(target), ip.source)
            }
            (NEIGHBOUR_ADVERTISEMENT, Some(target))
                if is_peer(ip.source) && !(solicited && to_group) =>
            {
                (NeighbourKind::Advertisement, target)
            }
            _ => return Err(Malformed),
        };
        Ok(Some(Self {
            overrides: kind != NeighbourKind::Advertisement || fixed[4] & OVERRIDE != 0,
            ..Self::checked(kind, address, mac)?
        }))
    }

    fn checked(kind: NeighbourKind, address: IpAddr, mac: Option<Mac>) -> Result<Self, ParseError> {
        ensure(is_peer(address) || address.is_unspecified())?;
        ensure(mac != Some(EthernetAddress::BROADCAST.0))?;
        Ok(Self {
            kind,
            address,
            mac,
            overrides: true,
        })
    }
}

/// Checks the options (RFC 4861 §4.6), and returns the Ethernet address in the option of type
/// `wanted`. A second such option is refused, because receivers disagree on which one counts.
fn find_mac(mut options: &[u8], wanted: u8) -> Result<Option<Mac>, ParseError> {
    let mut mac = None;
    while !options.is_empty() {
        let len = 8 * usize::from(*options.get(1).ok_or(Malformed)?);
        let is_valid = match *options.split_off(..len).ok_or(Malformed)? {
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
        ensure(is_valid)?;
    }
    Ok(mac)
}
