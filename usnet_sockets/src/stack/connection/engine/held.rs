//! The ranges that have arrived beyond a gap. smoltcp has their bytes, and does not tell which.

use std::ops::{Deref, Range};

use smoltcp::config::ASSEMBLER_MAX_SEGMENT_COUNT;

use crate::stack::segment::Position;

/// No two touch. The one that grew last comes first, as a SACK option wants it (RFC 2018 §4).
#[derive(Default)]
pub(super) struct Held(Vec<Range<Position>>);

impl Held {
    /// Adds `range` to a stream that is whole up to `received`, and returns how far it is whole now.
    /// `None` if smoltcp could not keep track of it.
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

impl Deref for Held {
    type Target = [Range<Position>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
