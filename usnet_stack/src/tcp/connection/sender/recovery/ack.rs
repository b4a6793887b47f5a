//! What a received ACK carries: SACK blocks, and the peer's window.

use smoltcp::wire::{TcpControl, TcpSeqNumber};

use crate::segment::{Header, Position, SequenceSpace, Span};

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

/// The D-SACK block (RFC 2883 §5), and the other blocks in sequence order. Absent ones are empty.
type SackBlocks = (Option<Span>, [Span; 3]);

impl Ack<'_> {
    /// Reads the SACK option, ignoring blocks for data that was never sent.
    pub(super) fn sack_blocks(&self, space: SequenceSpace, snd_nxt: Position) -> SackBlocks {
        let position = |number: u32| space.position(TcpSeqNumber(number as i32), self.ack);
        let mut blocks = self.header.sack_ranges.map(|block| {
            let block = block.map(|(start, end)| position(start)..position(end));
            (block.filter(|it| it.start >= 0 && it.end <= snd_nxt)).unwrap_or_default()
        });
        let [first, second, _] = &mut blocks;
        let is_dsack =
            first.start < self.ack || (second.start <= first.start && first.end <= second.end);
        let dsack = (is_dsack && first.start < first.end).then(|| std::mem::take(first));
        blocks.sort_unstable_by_key(|block| block.start);
        (dsack, blocks)
    }
}

pub(crate) struct SendWindow {
    scale: u8,
    /// The right edge: SND.UNA + SND.WND.
    pub(crate) end: Position,
    /// SND.WL1: SEG.SEQ of the segment that last updated the window.
    updated_at: Position,
    /// MAX.SND.WND of RFC 5961.
    pub(crate) largest: usize,
}

impl SendWindow {
    /// `last` is the segment that completed the handshake.
    pub(super) fn new(last: &Header, scale: u8) -> Self {
        // The window in a SYN is never scaled (RFC 7323 §2.2).
        let is_syn = last.control == TcpControl::Syn;
        let size = usize::from(last.window_len) << if is_syn { 0 } else { scale };
        Self {
            scale,
            end: size as Position,
            updated_at: -1,
            largest: size,
        }
    }

    /// Takes the window from `ack`, unless the segment is older than the last update (RFC 9293
    /// §3.10.7.4). `snd_una` is from before the ACK.
    pub(super) fn update(&mut self, ack: &Ack<'_>, snd_una: Position) {
        let size = usize::from(ack.header.window_len) << self.scale;
        let end = ack.ack + size as Position;
        let is_newer = ack.seq > self.updated_at
            || (ack.seq == self.updated_at && (end > self.end || size == 0));
        if ack.ack > snd_una || is_newer {
            (self.end, self.updated_at) = (end, ack.seq);
            self.largest = self.largest.max(size);
        }
    }
}
