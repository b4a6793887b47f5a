//! Builds new frames, and rewrites existing ones.

pub mod answer;
pub mod nat;
pub(crate) mod neighbour;
pub mod probe;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::IpRepr;

use crate::{
    ETHERNET_HEADER_LEN, Frame, Mac, Pool, Tuple, checksum, ip_header_len, write_ethernet_header,
};

/// Writes an IP packet from the tuple's local address to its remote address. The transport segment
/// is the concatenation of `parts`, with its checksum filled in.
fn write_packet(packet: &mut [u8], tuple: &Tuple, hop_limit: u8, parts: &[&[u8]]) {
    let (from, to, protocol) = (tuple.local, tuple.remote, tuple.protocol);
    let (header, segment) = packet.split_at_mut(ip_header_len(to));
    header.fill(0);
    let ip = IpRepr::new(
        from.into(),
        to.into(),
        protocol.into(),
        segment.len(),
        hop_limit,
    );
    ip.emit(header, &ChecksumCapabilities::default());
    let mut start = 0;
    for part in parts {
        segment[start..][..part.len()].copy_from_slice(part);
        start += part.len();
    }
    checksum::fill(from, to, protocol, segment);
}

/// As [`write_packet`], in a new frame. `macs` are its source and its destination.
fn frame(macs: [Mac; 2], tuple: &Tuple, hop_limit: u8, parts: &[&[u8]], pool: &mut Pool) -> Frame {
    let len: usize = parts.iter().map(|part| part.len()).sum();
    let mut frame = pool.take(ETHERNET_HEADER_LEN + ip_header_len(tuple.remote) + len);
    write_ethernet_header(&mut frame, macs[0], macs[1], tuple.remote.is_ipv4());
    write_packet(&mut frame[ETHERNET_HEADER_LEN..], tuple, hop_limit, parts);
    frame
}
