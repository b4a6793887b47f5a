//! Rewrites a packet's addresses and ports, as the host's NAT rules have decided.

use std::net::IpAddr;

use crate::ParseError::Malformed;
use crate::parse::ensure;
use crate::wire::ip::update_v4_checksum;
use crate::wire::{get_u16, put_u16};
use crate::{
    ETHERNET_HEADER_LEN, Frame, Ip, Offload, ParseError, Transport, Tuple, checksum, protocol,
};

/// Rewrites a TCP or UDP packet to go from the local end of `to` to its remote end. In an ICMP
/// error, the quoted packet is rewritten to go the other way. `ip` must have been parsed from
/// `frame`.
///
/// The IP version must stay the same. A wrong checksum stays wrong.
pub fn rewrite(frame: &mut Frame, ip: &Ip, to: &Tuple) -> Result<(), ParseError> {
    ensure(ip.source.is_ipv4() == to.local.is_ipv4())?;
    if ip.transport == Transport::Icmp {
        return rewrite_error(frame, ip, to);
    }
    let location = ip.checksum_location().ok_or(Malformed)?;
    let is_partial = matches!(frame.offload, Offload::Partial(_) | Offload::Segments(..));
    set_addresses(&mut frame[ETHERNET_HEADER_LEN..], to.local, to.remote);
    set_ports(&mut frame[ip.segment()], to.local_port, to.remote_port);

    // Update the checksum incrementally (RFC 1624): subtract the old words and add the new ones.
    let pseudo_header = checksum::pseudo_header(to.local, to.remote, ip.protocol, ip.segment_len);
    let addresses = checksum::add(&[!ip.pseudo_header(), pseudo_header]);
    let old_ports = checksum::add(&[ip.source_port, ip.destination_port]);
    let ports = [!old_ports, to.local_port, to.remote_port];
    let sum = match get_u16(frame, location.position()) {
        old if is_partial => checksum::add(&[old, addresses]),
        0 if ip.transport == Transport::Udp => 0,
        old => match !checksum::add(&[!old, addresses, checksum::add(&ports)]) {
            0 => u16::MAX,
            sum => sum,
        },
    };
    put_u16(frame, location.position(), sum);
    Ok(())
}

fn rewrite_error(frame: &mut Frame, ip: &Ip, to: &Tuple) -> Result<(), ParseError> {
    ip.validate(frame)?;
    let quote = frame[ip.segment()].get_mut(8..).ok_or(Malformed)?;
    let quoted_header_len = match *quote {
        [first @ 0x45..=0x4f, ..] if to.local.is_ipv4() => usize::from(first & 15) * 4,
        [0x60..=0x6f, _, _, _, _, _, next, ..] if to.local.is_ipv6() => match next {
            protocol::TCP | protocol::UDP => 40,
            protocol::FRAGMENT => 48,
            _ => return Err(ParseError::Options),
        },
        _ => return Err(Malformed),
    };
    ensure(quote.len() >= quoted_header_len + 4)?;
    // The error's source is translated if the peer sent it. A router on the path keeps its address.
    let is_from_peer = match ip.source {
        IpAddr::V4(source) => quote[16..20] == source.octets(),
        IpAddr::V6(source) => quote[24..40] == source.octets(),
    };
    let source = if is_from_peer { to.local } else { ip.source };
    set_addresses(quote, to.remote, to.local);
    let quoted_segment = &mut quote[quoted_header_len..];
    set_ports(quoted_segment, to.remote_port, to.local_port);
    set_addresses(&mut frame[ETHERNET_HEADER_LEN..], source, to.remote);
    checksum::fill(source, to.remote, ip.protocol, &mut frame[ip.segment()]);
    Ok(())
}

/// `packet` must begin with a complete IP header of the addresses' version.
fn set_addresses(packet: &mut [u8], source: IpAddr, destination: IpAddr) {
    match (source, destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            packet[12..20].copy_from_slice([source.octets(), destination.octets()].as_flattened());
            update_v4_checksum(packet);
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            packet[8..40].copy_from_slice([source.octets(), destination.octets()].as_flattened());
        }
        // No tuple mixes IP versions.
        _ => {}
    }
}

fn set_ports(segment: &mut [u8], source: u16, destination: u16) {
    segment[..4].copy_from_slice([source, destination].map(u16::to_be_bytes).as_flattened());
}
