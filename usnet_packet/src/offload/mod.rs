//! Does in software what the next link cannot: finishes checksums, and cuts large segments and
//! datagrams.

pub(crate) mod capabilities;
mod fragments;
mod merge;

use crate::Capabilities;
use crate::{Content, ETHERNET_HEADER_LEN, Packet, TcpFlags, ethertype};
use crate::{Frame, Offload, Pool, TransportChecksum, checksum};
pub(crate) use fragments::rewrite_ip_header;
#[doc(hidden)]
pub use merge::{absorb_fin, merge};

const UDP_HEADER_LEN: usize = 8;

/// Why a frame cannot be made to fit a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// The frame, or each of its segments, is longer than the link's MTU allows.
    TooBig,
    /// The offload metadata does not describe the frame.
    BadOffload,
}

/// Whether `frame` is one of the many that need nothing done to suit the link.
#[inline(always)]
pub fn suits(frame: &Frame, link: Capabilities) -> bool {
    frame.len <= link.mtu + ETHERNET_HEADER_LEN
        && match frame.offload {
            Offload::Unverified | Offload::Verified => true,
            Offload::Partial(place) => link.checksum && place.position() + 2 <= frame.len,
            Offload::Segments(..) | Offload::Reassembled { .. } => false,
        }
}

/// Passes `frame` to `emit` in a form that the link can take: whole, or as several frames.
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
        let outcome = fragments::cut(&frame, limit, identification, pool, emit);
        pool.recycle(frame);
        return outcome;
    }
    match prepare(&mut frame, link) {
        Ok(None) => {
            emit(frame, pool);
            Ok(())
        }
        Ok(Some(layout)) => {
            let pieces = frame[layout.payload..].chunks(layout.size);
            for (index, payload) in pieces.enumerate() {
                let mut piece = layout.piece(&frame, index, payload, pool);
                if !link.checksum {
                    finish(&mut piece, layout.checksum);
                }
                emit(piece, pool);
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

/// Readies a frame that can go whole, or says how to cut one that cannot.
#[inline]
fn prepare(frame: &mut Frame, link: Capabilities) -> Result<Option<Layout>, Unfit> {
    let within_mtu = |frame: &[u8], len: usize| {
        let fits = len <= link.mtu + ETHERNET_HEADER_LEN
            || network_header(frame).is_some_and(|(start, _)| len <= link.mtu + start.min(22));
        if fits { Ok(()) } else { Err(Unfit::TooBig) }
    };
    if let Offload::Segments(place, size) = frame.offload {
        let layout = Layout::of(frame, place, size.get().into()).ok_or(Unfit::BadOffload)?;
        if frame.len() > layout.payload + layout.size {
            within_mtu(frame, layout.payload + layout.size)?;
            let whole = link.tcp_segmentation && layout.is_tcp();
            return Ok((!whole).then_some(layout));
        }
        frame.offload = Offload::Partial(place);
    }
    within_mtu(frame, frame.len())?;
    if let Offload::Partial(place) = frame.offload {
        if place.position() + 2 > frame.len() {
            return Err(Unfit::BadOffload);
        }
        if !link.checksum {
            finish(frame, place);
        }
    }
    Ok(None)
}

/// Completes a checksum whose field lies within the frame.
fn finish(frame: &mut Frame, place: TransportChecksum) {
    let value = match !checksum::sum(&frame[place.start.into()..]) {
        // In UDP a zero means that there is no checksum (RFC 768).
        0 if place.field == TransportChecksum::UDP_FIELD => 0xffff,
        value => value,
    };
    put(frame, place.position(), value);
    frame.offload = Offload::Unverified;
}

/// The offset and ethertype of whatever follows the Ethernet header and any VLAN tags.
pub(crate) fn network_header(frame: &[u8]) -> Option<(usize, u16)> {
    let mut start = ETHERNET_HEADER_LEN;
    loop {
        match u16::from_be_bytes(*frame.get(start - 2..)?.first_chunk()?) {
            ethertype::VLAN | ethertype::SERVICE_VLAN => start += 4,
            other => return Some((start, other)),
        }
    }
}

/// Where a TCP or UDP frame has its checksum, and what that holds while it is partial.
#[doc(hidden)]
pub fn partial_checksum(frame: &[u8]) -> Option<(TransportChecksum, [u8; 2])> {
    // The parser takes no tags, and what it then finds in the place of the addresses does not matter.
    let tags = network_header(frame)?.0 - ETHERNET_HEADER_LEN;
    let Content::Ip(ip) = Packet::parse(&frame[tags..]).ok()?.content else {
        return None;
    };
    let mut place = ip.checksum_location()?;
    place.start = place.start.checked_add(tags.try_into().ok()?)?;
    Some((place, ip.pseudo_header().to_be_bytes()))
}

/// Where the headers of a large segment lie, all checked to be within the frame.
#[doc(hidden)]
pub struct Layout {
    network: usize,
    pub ipv4: bool,
    checksum: TransportChecksum,
    pub payload: usize,
    size: usize,
}

impl Layout {
    pub fn of(frame: &[u8], checksum: TransportChecksum, size: usize) -> Option<Self> {
        let (network, protocol) = network_header(frame)?;
        let transport = usize::from(checksum.start);
        let network_len = transport.checked_sub(network)?;
        let ipv4 = match protocol {
            ethertype::IPV4 if network_len >= 20 => true,
            ethertype::IPV6 if network_len >= 40 => false,
            _ => return None,
        };
        // Anything else between the two headers is a tunnel, whose lengths we would not correct.
        if ipv4 && usize::from(frame.get(network)? & 0xf) * 4 != network_len {
            return None;
        }
        let transport_len = match checksum.field {
            TransportChecksum::TCP_FIELD => {
                Some(usize::from(frame.get(transport + 12)? >> 4) * 4).filter(|&len| len >= 20)?
            }
            TransportChecksum::UDP_FIELD => UDP_HEADER_LEN,
            _ => return None,
        };
        let payload = transport + transport_len;
        let segment_len = frame.len().checked_sub(transport)?;
        (payload <= frame.len() && segment_len <= 0xffff).then_some(Self {
            network,
            ipv4,
            checksum,
            payload,
            size,
        })
    }

    fn is_tcp(&self) -> bool {
        self.checksum.field == TransportChecksum::TCP_FIELD
    }

    /// Builds the piece of `whole` that carries `payload`, with a partial checksum.
    fn piece(&self, whole: &[u8], index: usize, payload: &[u8], pool: &mut Pool) -> Frame {
        let (network, transport) = (self.network, usize::from(self.checksum.start));
        let len = self.payload + payload.len();
        let mut piece = pool.take(len);
        piece[..self.payload].copy_from_slice(&whole[..self.payload]);
        piece[self.payload..].copy_from_slice(payload);
        piece.offload = Offload::Partial(self.checksum);

        if self.ipv4 {
            let identification = get(whole, network + 4).wrapping_add(index as u16);
            put(&mut piece, network + 2, (len - network) as u16);
            put(&mut piece, network + 4, identification);
            put(&mut piece, network + 10, 0);
            let sum = checksum::sum(&piece[network..transport]);
            put(&mut piece, network + 10, !sum);
        } else {
            put(&mut piece, network + 4, (len - network - 40) as u16);
        }

        let segment_len = (len - transport) as u16;
        if self.is_tcp() {
            let offset = index * self.size;
            let first =
                u32::from(get(whole, transport + 4)) << 16 | u32::from(get(whole, transport + 6));
            let sequence = first.wrapping_add(offset as u32);
            piece[transport + 4..][..4].copy_from_slice(&sequence.to_be_bytes());
            if index > 0 {
                piece[transport + 13] &= !TcpFlags::CWR;
            }
            if offset + len < whole.len() {
                piece[transport + 13] &= !(TcpFlags::FIN | TcpFlags::PSH);
            }
        } else {
            put(&mut piece, transport + 4, segment_len);
        }

        // Only the length differs between the two pseudo-headers (RFC 1624).
        let field = self.checksum.position();
        let whole_len = (whole.len() - transport) as u16;
        let pseudo_header = checksum::add(&[get(whole, field), !whole_len, segment_len]);
        put(&mut piece, field, pseudo_header);
        piece
    }
}

fn get(frame: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes([frame[offset], frame[offset + 1]])
}

fn put(frame: &mut [u8], offset: usize, value: u16) {
    frame[offset..offset + 2].copy_from_slice(&value.to_be_bytes());
}
