//! The virtio-net header, in which `AF_PACKET`, TAP and virtio devices state a frame's offloads. Its fields are in
//! the machine's byte order, which on every supported machine is virtio's.

use std::num::NonZeroU16;

use usnet_packet::offload::{Segmentation, complete_inner_checksum, partial_checksum};
use usnet_packet::{Frame, Offload, TransportChecksum};

pub(super) const LEN: usize = 10;
/// On a virtio 1 device, the number of the frame's buffers follows.
pub(super) const VIRTIO_HEADER_LEN: usize = LEN + 2;

const NEEDS_CHECKSUM: u8 = 1;
const DATA_VALID: u8 = 2;
const GSO_TCP_V4: u8 = 1;
const GSO_TCP_V6: u8 = 4;

/// Builds the header for a frame that came out of [`fit`](usnet_packet::offload::fit).
pub(super) fn encode(frame: &Frame) -> [u8; LEN] {
    let mut header = [0; LEN];
    let (Offload::Partial(checksum) | Offload::Segments(checksum, _)) = frame.offload else {
        return header;
    };
    header[0] = NEEDS_CHECKSUM;
    header[6..8].copy_from_slice(&checksum.start.to_ne_bytes());
    header[8..].copy_from_slice(&checksum.field.to_ne_bytes());
    if let Offload::Segments(_, size) = frame.offload
        && let Some(gso) = Segmentation::of(frame, checksum, size.get().into())
    {
        header[1] = if gso.ipv4 { GSO_TCP_V4 } else { GSO_TCP_V6 };
        header[2..4].copy_from_slice(&(gso.headers_len as u16).to_ne_bytes());
        header[4..6].copy_from_slice(&size.get().to_ne_bytes());
    }
    header
}

/// The offload state, if the header says nothing that depends on the frame.
#[inline]
pub(super) fn decode_plain(header: [u8; LEN]) -> Option<Offload> {
    match header {
        [0, 0, ..] => Some(Offload::Unverified),
        [DATA_VALID, 0, ..] => Some(Offload::Verified),
        _ => None,
    }
}

/// Sets the frame's offload state from its header. `tag_len` is the length of any VLAN tag that was
/// inserted after the kernel wrote the header.
pub(super) fn decode(header: [u8; LEN], tag_len: u16, frame: &mut Frame) {
    let field = |offset: usize| u16::from_ne_bytes([header[offset], header[offset + 1]]);
    let size = NonZeroU16::new(field(4)).filter(|_| header[1] != 0);
    let checksum = TransportChecksum {
        start: field(6).saturating_add(tag_len),
        field: field(8),
    };
    frame.offload = match (header[0] & NEEDS_CHECKSUM != 0, size) {
        (true, None) => Offload::Partial(checksum),
        (true, Some(size)) => Offload::Segments(checksum, size),
        (false, _) if header[0] & DATA_VALID == 0 => Offload::Unverified,
        (false, None) => Offload::Verified,
        (false, Some(size)) => from_merged(frame, size).unwrap_or(Offload::Unverified),
    };
    complete_inner_checksum(frame);
}

/// A NIC that merges segments verifies each one, but leaves an invalid checksum in the result. Make
/// that a partial checksum, so the frame can be segmented again.
fn from_merged(frame: &mut Frame, size: NonZeroU16) -> Option<Offload> {
    let (checksum, partial) = partial_checksum(frame)?;
    frame[checksum.position()..][..2].copy_from_slice(&partial);
    Some(Offload::Segments(checksum, size))
}

#[cfg(test)]
mod tests {
    use usnet_testkit::frames::Sample;

    use super::*;

    #[test]
    fn segments_that_the_nic_merged_can_be_cut_again() {
        let sample = Sample::tcp("198.51.100.2:1", "198.51.100.1:2", 0x10).payload(&[7; 3000]);
        let (mut frame, expected) = (sample.frame(), sample.segments(1000));
        let mut header = encode(&expected);
        header[0] = DATA_VALID;
        decode(header, 0, &mut frame);
        assert_eq!((&*frame, frame.offload), (&*expected, expected.offload));
    }
}
