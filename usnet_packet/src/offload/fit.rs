//! Makes a frame suit a link, by doing in software the offloads that the link lacks.

use super::Unfit;
use super::fragmentation::fragment;
use super::segmentation::Segmentation;
use crate::wire::ethernet::network_header;
use crate::wire::field;
use crate::{
    Capabilities, Content, ETHERNET_HEADER_LEN, Frame, Offload, Packet, Pool, TransportChecksum,
    checksum,
};

/// A quick test for the common case that `frame` suits the link as it is. If it fails, call
/// [`fit`].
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
    if let Offload::Reassembled {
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
        let outcome = fragment(&frame, limit, identification, pool, emit);
        pool.recycle(frame);
        return outcome;
    }
    match prepare(&mut frame, link) {
        Ok(None) => {
            emit(frame, pool);
            Ok(())
        }
        Ok(Some(segmentation)) => {
            let payloads = frame[segmentation.headers_len..].chunks(segmentation.size);
            for (index, payload) in payloads.enumerate() {
                let mut segment = segmentation.segment(&frame, index, payload, pool);
                if !link.checksum {
                    complete_checksum(&mut segment, segmentation.checksum);
                }
                emit(segment, pool);
            }
            pool.recycle(frame);
            Ok(())
        }
        Err(unfit) => {
            pool.recycle(frame);
            Err(unfit)
        }
    }
}

/// Checks the frame against the MTU. Returns how to segment it, or `None` if it can go whole; its
/// checksum has then been completed if the link needs that.
#[inline]
fn prepare(frame: &mut Frame, link: Capabilities) -> Result<Option<Segmentation>, Unfit> {
    let within_mtu = |frame: &[u8], len: usize| {
        let fits = len <= link.mtu + ETHERNET_HEADER_LEN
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
fn complete_checksum(frame: &mut Frame, location: TransportChecksum) {
    let value = match !checksum::sum(&frame[location.start.into()..]) {
        // In UDP a zero means that there is no checksum (RFC 768).
        0 if location.field == TransportChecksum::UDP_FIELD => 0xffff,
        value => value,
    };
    field::put(frame, location.position(), value);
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
