//! Builds the switch's own replies: echo replies, TCP resets and ICMP errors.

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::IpRepr;

use crate::{
    ETHERNET_HEADER_LEN, Frame, Ip, Mac, Offload, Packet, Pool, TcpFlags, TcpHeader, Tuple,
    checksum, ip_header_len, protocol, write_ethernet_header,
};

const HOP_LIMIT: u8 = 64;

/// The reply to the echo request in `frame`.
pub fn echo_reply(packet: &Packet, ip: &Ip, frame: &Frame, pool: &mut Pool) -> Frame {
    let kind = if ip.source.is_ipv4() { 0 } else { 129 };
    let parts = [&[kind, 0, 0, 0], &frame[ip.segment()][4..]];
    let mut reply = build(reply_macs(packet), &ip.inbound(), parts, 2, pool);
    // If the request was fragmented, the reply is fragmented to the same size.
    if let Offload::Reassembled { .. } = frame.offload {
        reply.offload = frame.offload;
    }
    reply
}

/// The reset for a segment that belongs to no connection (RFC 9293 §3.10.7.1).
pub fn reset(packet: &Packet, ip: &Ip, tcp: &TcpHeader, pool: &mut Pool) -> Frame {
    let (sequence, acknowledgement, flags) = match tcp.flags.has(TcpFlags::ACK) {
        true => (tcp.acknowledgement, 0, TcpFlags::RST),
        false => (0, tcp.end, TcpFlags::RST | TcpFlags::ACK),
    };
    let (macs, tuple) = (reply_macs(packet), ip.inbound());
    build_reset(macs, &tuple, [sequence, acknowledgement], flags, pool)
}

/// The reset that aborts a connection (RFC 9293 §3.10.5). `macs` are the source and the
/// destination.
pub fn abort(macs: [Mac; 2], tuple: &Tuple, sequence: u32, pool: &mut Pool) -> Frame {
    build_reset(macs, tuple, [sequence, 0], TcpFlags::RST, pool)
}

fn build_reset(
    macs: [Mac; 2],
    tuple: &Tuple,
    [sequence, acknowledgement]: [u32; 2],
    flags: u8,
    pool: &mut Pool,
) -> Frame {
    let ports = u32::from(tuple.local_port) << 16 | u32::from(tuple.remote_port);
    let offset_and_flags = 5 << 28 | u32::from(flags) << 16;
    let words = [ports, sequence, acknowledgement, offset_and_flags, 0];
    let header = words.map(u32::to_be_bytes);
    build(macs, tuple, [header.as_flattened(), &[]], 16, pool)
}

/// The ICMP "port unreachable" error for a datagram to a closed port.
pub fn port_unreachable(packet: &Packet, ip: &Ip, frame: &[u8], pool: &mut Pool) -> Frame {
    let kind = if ip.source.is_ipv4() { [3, 3] } else { [1, 4] };
    error(packet, ip, frame, kind, pool)
}

/// The ICMP error with this type and code for the packet in `frame`. It quotes as much as fits in a
/// packet that every host must accept (RFC 1812 §4.3.2.3, RFC 4443 §2.4).
pub fn error(
    packet: &Packet,
    ip: &Ip,
    frame: &[u8],
    [kind, code]: [u8; 2],
    pool: &mut Pool,
) -> Frame {
    let (protocol, max_len) = match ip.source.is_ipv4() {
        true => (protocol::ICMP, 576),
        false => (protocol::ICMPV6, 1280),
    };
    let cause = &frame[ETHERNET_HEADER_LEN..ip.segment().end];
    let quote = &cause[..cause.len().min(max_len - ip_header_len(ip.source) - 8)];
    let header = [kind, code, 0, 0, 0, 0, 0, 0];
    let tuple = Tuple {
        protocol,
        ..ip.inbound()
    };
    build(reply_macs(packet), &tuple, [&header, quote], 2, pool)
}

fn reply_macs(packet: &Packet) -> [Mac; 2] {
    [packet.destination_mac, packet.source_mac]
}

/// Builds a frame from the tuple's local address to its remote address. The transport segment is
/// `header` followed by `rest`, and has its checksum at the offset `field`.
fn build(
    [source, destination]: [Mac; 2],
    tuple: &Tuple,
    [header, rest]: [&[u8]; 2],
    field: usize,
    pool: &mut Pool,
) -> Frame {
    let (from, to, protocol) = (tuple.local, tuple.remote, tuple.protocol);
    let len = header.len() + rest.len();
    let start = ETHERNET_HEADER_LEN + ip_header_len(to);
    let mut frame = pool.take(start + len);
    frame[..start].fill(0);
    write_ethernet_header(&mut frame, source, destination, to.is_ipv4());
    IpRepr::new(from.into(), to.into(), protocol.into(), len, HOP_LIMIT).emit(
        &mut frame[ETHERNET_HEADER_LEN..],
        &ChecksumCapabilities::default(),
    );
    let segment = &mut frame[start..];
    segment[..header.len()].copy_from_slice(header);
    segment[header.len()..].copy_from_slice(rest);
    let sum = checksum::of_segment(from, to, protocol, segment);
    segment[field..][..2].copy_from_slice(&sum.to_be_bytes());
    frame
}
