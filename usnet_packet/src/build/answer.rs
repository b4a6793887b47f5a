//! Builds the switch's own replies: echo replies, TCP resets and ICMP errors.

use crate::{
    ETHERNET_HEADER_LEN, Frame, Ip, Mac, Offload, Packet, Pool, TcpFlags, TcpHeader, Tuple,
    ip_header_len, protocol,
};

const HOP_LIMIT: u8 = 64;

/// The reply to the echo request in `frame`.
pub fn echo_reply(packet: &Packet, ip: &Ip, frame: &Frame, pool: &mut Pool) -> Frame {
    let kind = if ip.source.is_ipv4() { 0 } else { 129 };
    let parts = [&[kind, 0, 0, 0], &frame[ip.segment()][4..]];
    let mut reply = super::frame(reply_macs(packet), &ip.inbound(), HOP_LIMIT, &parts, pool);
    // If the request was fragmented, the reply is fragmented to the same size.
    if let Offload::Reassembled { .. } = frame.offload {
        reply.offload = frame.offload;
    }
    reply
}

/// The reset for a segment that belongs to no connection (RFC 9293 §3.10.7.1).
pub fn reset(packet: &Packet, ip: &Ip, tcp: &TcpHeader, pool: &mut Pool) -> Frame {
    let (macs, tuple) = (reply_macs(packet), ip.inbound());
    if tcp.flags.has(TcpFlags::ACK) {
        return abort(macs, &tuple, tcp.acknowledgement, pool);
    }
    let header = tcp_header(&tuple, 0, tcp.end, TcpFlags::RST | TcpFlags::ACK);
    super::frame(macs, &tuple, HOP_LIMIT, &[header.as_flattened()], pool)
}

/// The reset that aborts a connection (RFC 9293 §3.10.5). `macs` is `[source, destination]`.
pub fn abort(macs: [Mac; 2], tuple: &Tuple, sequence: u32, pool: &mut Pool) -> Frame {
    let header = tcp_header(tuple, sequence, 0, TcpFlags::RST);
    super::frame(macs, tuple, HOP_LIMIT, &[header.as_flattened()], pool)
}

/// A SYN, to which an established connection must answer with a challenge ACK (RFC 5961 §4.2).
pub fn provoke(macs: [Mac; 2], tuple: &Tuple, pool: &mut Pool) -> Frame {
    let header = tcp_header(tuple, 0, 0, TcpFlags::SYN);
    super::frame(macs, tuple, HOP_LIMIT, &[header.as_flattened()], pool)
}

fn tcp_header(tuple: &Tuple, sequence: u32, acknowledgement: u32, flags: u8) -> [[u8; 4]; 5] {
    let ports = u32::from(tuple.local_port) << 16 | u32::from(tuple.remote_port);
    let offset_and_flags = 5 << 28 | u32::from(flags) << 16;
    [ports, sequence, acknowledgement, offset_and_flags, 0].map(u32::to_be_bytes)
}

/// The ICMP "port unreachable" error for a datagram to a closed port.
pub fn port_unreachable(packet: &Packet, ip: &Ip, frame: &[u8], pool: &mut Pool) -> Frame {
    let kind = if ip.source.is_ipv4() { [3, 3] } else { [1, 4] };
    error(packet, ip, frame, kind, pool)
}

/// The ICMP error for the packet in `frame`; `kind` is its type and code. It quotes as much as fits
/// in a packet that every host must accept (RFC 1812 §4.3.2.3, RFC 4443 §2.4).
pub fn error(packet: &Packet, ip: &Ip, frame: &[u8], kind: [u8; 2], pool: &mut Pool) -> Frame {
    let (protocol, max_len) = match ip.source.is_ipv4() {
        true => (protocol::ICMP, 576),
        false => (protocol::ICMPV6, 1280),
    };
    let cause = &frame[ETHERNET_HEADER_LEN..ip.segment().end];
    let quote = &cause[..cause.len().min(max_len - ip_header_len(ip.source) - 8)];
    let tuple = Tuple::new(protocol, (ip.destination, 0), (ip.source, 0));
    let parts = [&kind[..], &[0; 6], quote];
    super::frame(reply_macs(packet), &tuple, HOP_LIMIT, &parts, pool)
}

fn reply_macs(packet: &Packet) -> [Mac; 2] {
    [packet.destination_mac, packet.source_mac]
}
