//! A received ACK, and its SACK option.

use std::ops::Range;

use smoltcp::wire::TcpSeqNumber;

use crate::segment::{Header, Position, SequenceSpace};

/// The acknowledgement in a valid segment.
pub(crate) struct Ack<'a> {
    pub(crate) header: &'a Header,
    /// SEG.ACK, in our stream.
    pub(crate) ack: Position,
    /// SEG.SEQ, in the peer's stream.
    pub(crate) seq: Position,
    /// Whether the segment has neither data nor a FIN.
    pub(crate) is_pure: bool,
}

#[derive(Default)]
pub(super) struct SackBlocks {
    /// A range that the peer has received twice (RFC 2883 §5).
    pub(super) dsack: Option<Range<Position>>,
    /// The other blocks, in sequence order. Absent ones are empty.
    pub(super) blocks: [Range<Position>; 3],
}

impl Ack<'_> {
    /// Reads the SACK option, ignoring blocks for data that was never sent.
    pub(super) fn sack_blocks(&self, space: SequenceSpace, snd_nxt: Position) -> SackBlocks {
        let position = |number: u32| space.position(TcpSeqNumber(number as i32), self.ack);
        let mut blocks = self.header.sack_ranges.map(|block| {
            block
                .map(|(start, end)| position(start)..position(end))
                .filter(|block| block.start >= 0 && block.end <= snd_nxt)
                .unwrap_or_default()
        });
        let [first, second, _] = &mut blocks;
        let is_dsack =
            first.start < self.ack || (second.start <= first.start && first.end <= second.end);
        let dsack = (is_dsack && first.start < first.end).then(|| std::mem::take(first));
        blocks.sort_unstable_by_key(|block| block.start);
        SackBlocks { dsack, blocks }
    }
}
