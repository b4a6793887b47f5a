//! Adapts a frame to a link, by doing in software the offloads that the link lacks.

use serde::{Deserialize, Serialize};

use super::segmentation::Segmentation;
use crate::wire::ethernet::network_header;
use crate::wire::ip::rewrite_header;
use crate::wire::put_u16;
use crate::{
    Content, ETHERNET_HEADER_LEN, Frame, Offload, Packet, Pool, TransportChecksum, checksum,
    ethertype, protocol, signal,
};

/// The frames that a link accepts. [`fit`](crate::offload::fit()) converts any frame to suit it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capabilities {
    /// The longest IP packet on the wire.
    pub mtu: usize,
    /// Whether a checksum may be left partial.
    pub checksum: bool,
    /// Whether the link accepts TCP segments of up to 64 KB (TSO).
    pub tcp_segmentation: bool,
}

impl Capabilities {
    /// A link that takes only frames that are ready for the wire.
    pub const fn plain(mtu: usize) -> Self {
        Self {
            mtu,
            checksum: false,
            tcp_segmentation: false,
        }
    }

    /// A link that takes partial checksums and large TCP segments.
    pub const fn offloading(mtu: usize) -> Self {
        Self {
            mtu,
            checksum: true,
            tcp_segmentation: true,
        }
    }
}

/// Why a frame cannot be made to fit a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// The frame, or each of its segments, is longer than the link's MTU allows.
    TooBig,
    /// The offload metadata does not describe the frame.
    BadOffload,
}

/// A quick check that the link accepts `frame` unchanged. If it returns `false`, call [`fit`].
#[inline(always)]
pub fn suits(frame: &Frame, link: Capabilities) -> bool {
    frame.len <= link.mtu + ETHERNET_HEADER_LEN
        && match frame.offload {
            Offload::Unverified | Offload::Verified => true,
            Offload::Partial(location) => link.checksum && location.position() + 2 <= frame.len,
            Offload::Segments(..) | Offload::Reassembled { .. } => false,
        }
}

/// Passes `frame` to `emit` in a form that the link accepts: whole, or as several segments or
/// fragments. After an error the frame has been recycled.
#[inline]
pub fn fit(
    mut frame: Frame,
    link: Capabilities,
    pool: &mut Pool,
    mut emit: impl FnMut(Frame, &mut Pool),
) -> Result<(), Unfit> {
    let outcome = if let Offload::Reassembled {
        size,
        identification,
    } = frame.offload
    {
        frame.offload = Offload::Unverified;
        let limit = match size {
            None if link.tcp_segmentation => usize::MAX,
            size => size.map_or(link.mtu, |size| link.mtu.min(size.get().into())),
        };
        if network_header(&frame).is_some_and(|(start, _)| frame.len() - start <= limit) {
            emit(frame, pool);
            return Ok(());
        }
        fragment(&frame, limit, identification, pool, emit)
    } else if let Some(segmentation) = prepare(&mut frame, link).transpose() {
        segmentation.map(|segmentation| {
            let payloads = frame[segmentation.headers_len..].chunks(segmentation.size);
            for (index, payload) in payloads.enumerate() {
                let mut segment = segmentation.segment(&frame, index, payload, pool);
                if !link.checksum {
                    complete_checksum(&mut segment, segmentation.checksum);
                }
                emit(segment, pool);
            }
        })
    } else {
        emit(frame, pool);
        return Ok(());
    };
    pool.recycle(frame);
    outcome
}

/// Checks the frame against the MTU. Returns how to segment it, or `None` if it can go whole; its
/// checksum has then been completed if the link needs that.
#[inline]
fn prepare(frame: &mut Frame, link: Capabilities) -> Result<Option<Segmentation>, Unfit> {
    let within_mtu = |frame: &[u8], len: usize| {
        let fits = len <= link.mtu + ETHERNET_HEADER_LEN
            // A signal never reaches a wire, so it may be as long as a large segment.
            || (link.tcp_segmentation && signal::parse(frame).is_some())
            || network_header(frame).is_some_and(|(start, _)| len <= link.mtu + start.min(22));
        if fits { Ok(()) } else { Err(Unfit::TooBig) }
    };
    if let Offload::Segments(location, size) = frame.offload {
        let segmentation =
            Segmentation::of(frame, location, size.get().into()).ok_or(Unfit::BadOffload)?;
        if frame.len() > segmentation.headers_len + segmentation.size {
            within_mtu(frame, segmentation.headers_len + segmentation.size)?;
            let whole = link.tcp_segmentation && segmentation.is_tcp();
            return Ok((!whole).then_some(segmentation));
        }
        frame.offload = Offload::Partial(location);
    }
    within_mtu(frame, frame.len())?;
    if let Offload::Partial(location) = frame.offload {
        if location.position() + 2 > frame.len() {
            return Err(Unfit::BadOffload);
        }
        if !link.checksum {
            complete_checksum(frame, location);
        }
    }
    Ok(None)
}

/// Completes a partial checksum. The caller has checked that its field lies within the frame.
pub(super) fn complete_checksum(frame: &mut Frame, location: TransportChecksum) {
    let value = match !checksum::sum(&frame[location.start.into()..]) {
        // In UDP a zero means that there is no checksum (RFC 768).
        0 if location.field == TransportChecksum::UDP_FIELD => 0xffff,
        value => value,
    };
    put_u16(frame, location.position(), value);
    frame.offload = Offload::Unverified;
}

/// The location of a TCP or UDP frame's checksum, and the value that it has while it is partial.
pub fn partial_checksum(frame: &[u8]) -> Option<(TransportChecksum, [u8; 2])> {
    // The parser refuses VLAN tags, so skip as many bytes as they take. It then reads garbage for
    // the Ethernet addresses, which are not used here.
    let tags = network_header(frame)?.0 - ETHERNET_HEADER_LEN;
    let Content::Ip(ip) = Packet::parse(&frame[tags..]).ok()?.content else {
        return None;
    };
    let mut location = ip.checksum_location()?;
    location.start = location.start.checked_add(tags.try_into().ok()?)?;
    Some((location, ip.pseudo_header().to_be_bytes()))
}

/// Emits a reassembled datagram, whose IP header has no options, as new fragments of at most `size`
/// bytes with their IP header. The original fragments are never forwarded.
fn fragment(
    whole: &[u8],
    size: usize,
    identification: u32,
    pool: &mut Pool,
    mut emit: impl FnMut(Frame, &mut Pool),
) -> Result<(), Unfit> {
    const FRAGMENT_HEADER_LEN: usize = 8;
    let (network, header_len, added, protocol_at) = match network_header(whole) {
        Some((network, ethertype::IPV4)) => (network, 20, 0, network + 9),
        Some((network, ethertype::IPV6)) => (network, 40, FRAGMENT_HEADER_LEN, network + 6),
        _ => return Err(Unfit::BadOffload),
    };
    let parts = whole.split_at_checked(network + header_len);
    let (head, payload) = parts.ok_or(Unfit::BadOffload)?;
    let payload_len = size.saturating_sub(header_len + added) & !7;
    if payload_len == 0 {
        return Err(Unfit::TooBig);
    }
    for (index, bytes) in payload.chunks(payload_len).enumerate() {
        let offset = index * payload_len;
        let more = u16::from(offset + bytes.len() < payload.len());
        let mut piece = pool.take(head.len() + added + bytes.len());
        piece[..head.len()].copy_from_slice(head);
        piece[head.len() + added..].copy_from_slice(bytes);
        let (packet, next) = (&mut piece[network..], whole[protocol_at]);
        if added == 0 {
            let flags_and_offset = more << 13 | (offset / 8) as u16;
            rewrite_header(packet, next, identification as u16, flags_and_offset);
        } else {
            let header = &mut packet[header_len..][..added];
            (header[0], header[1]) = (next, 0);
            put_u16(header, 2, offset as u16 | more);
            header[4..].copy_from_slice(&identification.to_be_bytes());
            rewrite_header(packet, protocol::FRAGMENT, 0, 0);
        }
        emit(piece, pool);
    }
    Ok(())
}
