//! Adds options or a VLAN tag to a frame, or fragments it, without using the code under test.

use usnet_packet::{ETHERNET_HEADER_LEN as IP, Frame, Offload, Pool, checksum};

/// A frame with these bytes.
pub fn frame_of(bytes: &[u8]) -> Frame {
    Pool::default().copy(bytes, Offload::Unverified)
}

fn is_v4(frame: &[u8]) -> bool {
    frame[IP] >> 4 == 4
}

/// Corrects the IP header's length and checksum to match the frame.
pub fn sealed(mut frame: Vec<u8>) -> Frame {
    let (offset, len) = match is_v4(&frame) {
        true => (IP + 2, frame.len() - IP),
        false => (IP + 4, frame.len() - IP - 40),
    };
    frame[offset..][..2].copy_from_slice(&(len as u16).to_be_bytes());
    if is_v4(&frame) {
        frame[IP + 10..][..2].fill(0);
        let sum = checksum::sum(&frame[IP..][..usize::from(frame[IP] & 15) * 4]);
        frame[IP + 10..][..2].copy_from_slice(&(!sum).to_be_bytes());
    }
    frame_of(&frame)
}

/// Gives an IPv4 packet options, which are padded to a whole number of words.
pub fn with_options(frame: &[u8], options: &[u8]) -> Frame {
    let mut options = options.to_vec();
    options.resize(options.len().next_multiple_of(4), 0);
    let mut frame = [&frame[..IP + 20], &options, &frame[IP + 20..]].concat();
    frame[IP] += options.len() as u8 / 4;
    sealed(frame)
}

/// Puts a header of this kind first in an IPv6 packet's chain. `body` follows its first two bytes.
pub fn with_extension(frame: &[u8], kind: u8, body: &[u8]) -> Frame {
    let start = [frame[IP + 6], (body.len() / 8) as u8];
    let mut frame = [&frame[..IP + 40], &start, body, &frame[IP + 40..]].concat();
    frame[IP + 6] = kind;
    sealed(frame)
}

/// The fragment of a packet without options that carries these bytes of its payload.
pub fn fragment(frame: &[u8], identification: u16, bytes: std::ops::Range<usize>) -> Frame {
    let (head, payload) = frame.split_at(IP + if is_v4(frame) { 20 } else { 40 });
    let (offset, more) = (bytes.start as u16, u16::from(bytes.end < payload.len()));
    let mut piece = [head, &payload[bytes.start..bytes.end.min(payload.len())]].concat();
    let id = identification.to_be_bytes();
    if !is_v4(frame) {
        let body = [(offset | more).to_be_bytes(), [0; 2], id];
        return with_extension(&piece, 44, body.as_flattened());
    }
    piece[IP + 4..][..4]
        .copy_from_slice([id, ((offset / 8) | (more << 13)).to_be_bytes()].as_flattened());
    sealed(piece)
}

/// All fragments of a packet without options, each with `each` bytes of its payload.
pub fn fragments(frame: &[u8], identification: u16, each: usize) -> Vec<Frame> {
    let len = frame.len() - IP - if is_v4(frame) { 20 } else { 40 };
    let cut = |start| fragment(frame, identification, start..start + each);
    (0..len).step_by(each).map(cut).collect()
}

/// Puts a tag before any that the frame has.
pub fn tagged(frame: &[u8], protocol: u16, control: u16) -> Frame {
    let tag = [protocol.to_be_bytes(), control.to_be_bytes()];
    frame_of(&[&frame[..12], tag.as_flattened(), &frame[12..]].concat())
}
