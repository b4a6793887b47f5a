//! The few TCP segments that are built here and not by smoltcp.

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, IpRepr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};
use usnet_devices::packet::Tuple;

pub(super) const HOP_LIMIT: u8 = 64;
/// An IPv6 header and the longest TCP header.
pub(super) const MAX_HEADERS_LEN: usize = 100;

/// Only the IPv4 header's checksum is left to smoltcp. TCP's is checked once on the way in, and
/// left to the last link that can fill it on the way out.
pub(super) fn checksums() -> ChecksumCapabilities {
    let mut checksums = ChecksumCapabilities::ignored();
    checksums.ipv4 = smoltcp::phy::Checksum::Tx;
    checksums
}

pub(super) fn ip_header_len(tuple: &Tuple) -> usize {
    if tuple.local.is_ipv4() { 20 } else { 40 }
}

/// A segment without options or payload. [`write()`] fills in the ports.
pub(super) fn bare(
    control: TcpControl,
    sequence: TcpSeqNumber,
    acknowledged: Option<TcpSeqNumber>,
) -> TcpRepr<'static> {
    TcpRepr {
        src_port: 0,
        dst_port: 0,
        control,
        seq_number: sequence,
        ack_number: acknowledged,
        window_len: 0,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

/// The answer to a segment for which there is no connection (RFC 9293 §3.10.7.1).
pub(super) fn reset(cause: &TcpRepr<'_>) -> Option<TcpRepr<'static>> {
    let end = cause.seq_number + cause.segment_len();
    (cause.control != TcpControl::Rst).then(|| match cause.ack_number {
        Some(acknowledged) => bare(TcpControl::Rst, acknowledged, None),
        None => bare(TcpControl::Rst, TcpSeqNumber(0), Some(end)),
    })
}

/// Writes the IP packet that carries `segment` from the tuple's local end to its remote end.
pub(super) fn write<'a>(
    tuple: &Tuple,
    segment: &TcpRepr<'_>,
    buffer: &'a mut [u8],
) -> &'a mut [u8] {
    let (source, destination) = (tuple.local.into(), tuple.remote.into());
    let ip = IpRepr::new(
        source,
        destination,
        IpProtocol::Tcp,
        segment.buffer_len(),
        HOP_LIMIT,
    );
    let packet = &mut buffer[..ip.buffer_len()];
    ip.emit(&mut *packet, &checksums());
    let segment = TcpRepr {
        src_port: tuple.local_port,
        dst_port: tuple.remote_port,
        ..*segment
    };
    segment.emit(
        &mut TcpPacket::new_unchecked(&mut packet[ip.header_len()..]),
        &source,
        &destination,
        &checksums(),
    );
    packet
}

/// Reads the segment of a packet whose checksum has been seen to.
pub(super) fn read<'a>(tuple: &Tuple, packet: &'a [u8]) -> Option<TcpRepr<'a>> {
    let tcp = TcpPacket::new_checked(packet.get(ip_header_len(tuple)..)?).ok()?;
    TcpRepr::parse(
        &tcp,
        &tuple.remote.into(),
        &tuple.local.into(),
        &checksums(),
    )
    .ok()
}
