//! Cuts a datagram that we have reassembled into fragments of our own.

use super::{Unfit, network_header, put};
use crate::{FRAGMENT_HEADER, ethertype};
use crate::{Frame, Pool, checksum};

const FRAGMENT_HEADER_LEN: usize = 8;

/// Makes the header of an IP packet a bare one that describes all of `packet`. The last two
/// arguments are IPv4's fields.
pub(crate) fn rewrite_ip_header(
    packet: &mut [u8],
    protocol: u8,
    identification: u16,
    flags_and_offset: u16,
) {
    let len = packet.len();
    if packet[0] >> 4 == 6 {
        packet[6] = protocol;
        return put(packet, 4, (len - 40) as u16);
    }
    (packet[0], packet[9]) = (0x45, protocol);
    for (place, value) in [
        (2, len as u16),
        (4, identification),
        (6, flags_and_offset),
        (10, 0),
    ] {
        put(packet, place, value);
    }
    put(packet, 10, !checksum::sum(&packet[..20]));
}

/// Emits copies of `whole`, which has a bare IP header, in IP packets of at most `size` bytes.
pub(super) fn cut(
    whole: &[u8],
    size: usize,
    identification: u32,
    pool: &mut Pool,
    mut emit: impl FnMut(Frame, &mut Pool),
) -> Result<(), Unfit> {
    let (network, header_len, added, protocol) = match network_header(whole) {
        Some((network, ethertype::IPV4)) => (network, 20, 0, network + 9),
        Some((network, ethertype::IPV6)) => (network, 40, FRAGMENT_HEADER_LEN, network + 6),
        _ => return Err(Unfit::BadOffload),
    };
    let (head, payload) = whole
        .split_at_checked(network + header_len)
        .ok_or(Unfit::BadOffload)?;
    let each = size.saturating_sub(header_len + added) & !7;
    if each == 0 {
        return Err(Unfit::TooBig);
    }
    for (index, bytes) in payload.chunks(each).enumerate() {
        let offset = index * each;
        let more = u16::from(offset + bytes.len() < payload.len());
        let mut piece = pool.take(head.len() + added + bytes.len());
        piece[..head.len()].copy_from_slice(head);
        piece[head.len() + added..].copy_from_slice(bytes);
        if added == 0 {
            let (packet, place) = (&mut piece[network..], more << 13 | (offset / 8) as u16);
            rewrite_ip_header(packet, whole[protocol], identification as u16, place);
        } else {
            let header = &mut piece[head.len()..][..added];
            (header[0], header[1]) = (whole[protocol], 0);
            put(header, 2, offset as u16 | more);
            header[4..].copy_from_slice(&identification.to_be_bytes());
            rewrite_ip_header(&mut piece[network..], FRAGMENT_HEADER, 0, 0);
        }
        emit(piece, pool);
    }
    Ok(())
}
