//! Finishes the offloads of a packet inside a tunnel, such as VXLAN, Geneve, GRE or IP in IP.
//!
//! A virtual link passes such a frame on with the inner checksum partial, or with the inner TCP segment
//! not yet cut. Its metadata cannot say that there is a tunnel, so no other link could finish it.

use super::fit::complete_checksum;
use super::segmentation::Segmentation;
use crate::wire::ethernet::network_header;
use crate::wire::ip::update_length;
use crate::wire::{get_u16, put_u16};
use crate::{
    Content, ETHERNET_HEADER_LEN, Frame, Ip, Offload, Packet, Pool, Transport, checksum, ethertype,
    protocol,
};

/// As Linux's `tcp_min_snd_mss`. It bounds the number of segments.
const MIN_SEGMENT_SIZE: usize = 48;
const GRE: u8 = 47;
const GRE_HAS_CHECKSUM: u8 = 0x80;

/// Completes a partial checksum that is not that of the outermost packet.
#[inline]
pub fn complete_inner_checksum(frame: &mut Frame) {
    let (Offload::Partial(location), Some((network, kind))) =
        (frame.offload, network_header(frame))
    else {
        return;
    };
    let header_len = match (kind, frame.get(network)) {
        (ethertype::IPV4, Some(first)) => usize::from(first & 0xf) * 4,
        _ => 40,
    };
    if usize::from(location.start) > network + header_len && location.position() + 2 <= frame.len()
    {
        complete_checksum(frame, location);
    }
}

/// How to cut the large TCP segment in a tunnel's packet.
pub struct TunnelSegmentation {
    outer: Ip,
    inner: Segmentation,
}

impl TunnelSegmentation {
    /// Returns `None` unless the untagged `frame` is such a packet.
    #[inline]
    pub fn of(frame: &Frame) -> Option<Self> {
        let Offload::Segments(location, size) = frame.offload else {
            return None;
        };
        let Content::Ip(outer) = Packet::parse(frame).ok()?.content else {
            return None;
        };
        let (size, transport) = (usize::from(size.get()), usize::from(location.start));
        let header_len = match outer.transport {
            Transport::Udp => 8,
            Transport::Other if outer.protocol == GRE => 4,
            Transport::Other if matches!(outer.protocol, 4 | 41) => 0,
            _ => return None,
        };
        // The inner IP header ends where TCP's begins, and its length field reaches the frame's end.
        let first = outer.segment().start + header_len;
        let is_at = |len: usize, ipv4: bool| {
            let start = transport.checked_sub(len).filter(|&it| it >= first)?;
            let header = frame.get(start..transport)?;
            let is_match = match ipv4 {
                true => {
                    (usize::from(header[0]), header[9]) == (0x40 + len / 4, protocol::TCP)
                        && start + usize::from(get_u16(header, 2)) == frame.len()
                }
                false => {
                    (header[0] >> 4, header[6]) == (6, protocol::TCP)
                        && transport + usize::from(get_u16(header, 4)) == frame.len()
                }
            };
            is_match.then_some((start, ipv4))
        };
        let mut ipv4_lengths = (20..=60).step_by(4);
        let network = is_at(40, false).or_else(|| ipv4_lengths.find_map(|it| is_at(it, true)))?;
        let inner = Segmentation::within(frame, network, location, size)?;
        (inner.is_tcp() && size >= MIN_SEGMENT_SIZE && outer.segment().end == frame.len())
            .then_some(Self { outer, inner })
    }

    /// The packets that `whole` would be on a wire, with all their checksums.
    pub fn segments(&self, whole: &Frame, pool: &mut Pool) -> Vec<Frame> {
        let (outer, inner) = (&self.outer, &self.inner);
        let payloads = whole[inner.headers_len..].chunks(inner.size).enumerate();
        Vec::from_iter(payloads.map(|(index, payload)| {
            let mut frame = inner.segment(whole, index, payload, pool);
            complete_checksum(&mut frame, inner.checksum);
            let packet = &mut frame[ETHERNET_HEADER_LEN..];
            if outer.source.is_ipv4() {
                put_u16(packet, 4, get_u16(packet, 4).wrapping_add(index as u16));
            }
            update_length(packet, outer.source.is_ipv4());
            self.finish_tunnel_header(&mut frame[outer.segment().start..]);
            frame
        }))
    }

    fn finish_tunnel_header(&self, segment: &mut [u8]) {
        let outer = &self.outer;
        if outer.transport == Transport::Udp {
            put_u16(segment, 4, segment.len() as u16);
            checksum::fill(outer.source, outer.destination, protocol::UDP, segment);
        } else if outer.protocol == GRE && segment[0] & GRE_HAS_CHECKSUM != 0 {
            put_u16(segment, 4, 0);
            put_u16(segment, 4, !checksum::sum(segment));
        }
    }
}
