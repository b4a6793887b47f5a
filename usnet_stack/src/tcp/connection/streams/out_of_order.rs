//! The ranges received out of order. smoltcp stores their bytes, but does not expose the ranges.

use std::ops::{Deref, Range};

use smoltcp::config::ASSEMBLER_MAX_SEGMENT_COUNT;

use crate::segment::Position;

/// Disjoint, non-adjacent ranges. The most recently changed comes first, which is the order of SACK
/// blocks (RFC 2018 §4).
#[derive(Default)]
pub(super) struct OutOfOrder(Vec<Range<Position>>);

impl OutOfOrder {
    /// Adds `range` to a stream that is complete up to `received`, and returns the new end of the
    /// in-order data. `None` if smoltcp's assembler has no room for another gap.
    pub(super) fn add(
        &mut self,
        received: Position,
        mut range: Range<Position>,
    ) -> Option<Position> {
        self.0.retain(|other| {
            let touches = other.start <= range.end && range.start <= other.end;
            if touches {
                range = range.start.min(other.start)..range.end.max(other.end);
            }
            !touches
        });
        if range.start == received {
            return Some(range.end);
        }
        (self.0.len() < ASSEMBLER_MAX_SEGMENT_COUNT).then(|| {
            self.0.insert(0, range);
            received
        })
    }
}

impl Deref for OutOfOrder {
    type Target = [Range<Position>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
