//! Fragments a reassembled datagram again. The original fragments are never forwarded.

use super::Unfit;
use crate::wire::ethernet::network_header;
use crate::wire::field::put;
use crate::wire::ip::rewrite_header;
use crate::{Frame, Pool, ethertype, protocol};

const FRAGMENT_HEADER_LEN: usize = 8;

/// Emits `whole`, whose IP header has no options, as fragments of at most `size` bytes with their
/// IP header.
pub(super) fn fragment(
    whole: &[u8],
    size: usize,
    identification: u32,
    pool: &mut Pool,
    mut emit: impl FnMut(Frame, &mut Pool),
) -> Result<(), Unfit> {
    let (network, header_len, added, protocol_at) = match network_header(whole) {
        Some((network, ethertype::IPV4)) => (network, 20, 0, network + 9),
        Some((network, ethertype::IPV6)) => (network, 40, FRAGMENT_HEADER_LEN, network + 6),
        _ => return Err(Unfit::BadOffload),
    };
    let (head, payload) = whole
        .split_at_checked(network + header_len)
        .ok_or(Unfit::BadOffload)?;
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
        if added == 0 {
            let (packet, flags_and_offset) =
                (&mut piece[network..], more << 13 | (offset / 8) as u16);
            rewrite_header(
                packet,
                whole[protocol_at],
                identification as u16,
                flags_and_offset,
            );
        } else {
            let header = &mut piece[head.len()..][..added];
            (header[0], header[1]) = (whole[protocol_at], 0);
            put(header, 2, offset as u16 | more);
            header[4..].copy_from_slice(&identification.to_be_bytes());
            rewrite_header(&mut piece[network..], protocol::FRAGMENT, 0, 0);
        }
        emit(piece, pool);
    }
    Ok(())
}
