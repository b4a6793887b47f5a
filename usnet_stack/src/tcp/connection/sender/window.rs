//! The send window: what the peer has advertised.

use std::cmp::Ordering;

use super::ack::Ack;
use crate::segment::Position;

pub(super) struct SendWindow {
    scale: u8,
    end: Position,
    /// SND.WL1: SEG.SEQ of the segment that last updated the window.
    updated_at: Position,
    largest: usize,
}

/// How an ACK has changed the window.
#[derive(Clone, Copy)]
pub(super) struct WindowUpdate {
    /// Whether the right edge has moved.
    pub(super) has_moved: bool,
    pub(super) has_reopened: bool,
    pub(super) is_closed: bool,
}

impl SendWindow {
    pub(super) fn new(size: usize, scale: u8) -> Self {
        Self {
            scale,
            end: size as Position,
            updated_at: -1,
            largest: size,
        }
    }

    /// The right edge: SND.UNA + SND.WND.
    pub(super) fn end(&self) -> Position {
        self.end
    }

    /// MAX.SND.WND of RFC 5961.
    pub(super) fn largest(&self) -> usize {
        self.largest
    }

    /// Takes the window from `ack`, unless the segment is older than the last update (RFC 9293
    /// §3.10.7.4). `snd_una` is from before the ACK.
    pub(super) fn update(&mut self, ack: &Ack<'_>, snd_una: Position) -> WindowUpdate {
        let size = usize::from(ack.header.window_len) << self.scale;
        let (old_end, end) = (self.end, ack.ack + size as Position);
        let is_newer = match ack.seq.cmp(&self.updated_at) {
            Ordering::Equal => end > old_end || size == 0,
            order => order.is_gt(),
        };
        if ack.ack > snd_una || is_newer {
            (self.end, self.updated_at) = (end, ack.seq);
            self.largest = self.largest.max(size);
        }
        WindowUpdate {
            has_moved: self.end != old_end,
            has_reopened: old_end <= snd_una && self.end > old_end.max(ack.ack),
            is_closed: self.end <= ack.ack,
        }
    }
}
