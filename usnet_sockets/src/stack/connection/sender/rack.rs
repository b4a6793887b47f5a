//! RACK (RFC 8985 §6): what was sent well before something that has arrived is lost.

use smoltcp::time::{Duration, Instant};

use super::round_trip::RoundTrip;
use super::scoreboard::{Record, Scoreboard};
use crate::stack::segment::Position;

/// For how many recoveries a widened reordering window stays so.
const MEMORY: u8 = 16;

#[derive(Default)]
pub(super) struct Rack {
    /// Of what has arrived, the time and the end of what was sent last, and its round trip.
    latest: Option<((Instant, Position), Duration)>,
    /// The end of what has arrived.
    furthest: Position,
    reordering_seen: bool,
    /// The quarters of a round trip that are added to the reordering window.
    widened: u8,
    recoveries_left: u8,
    /// It is widened once a round trip: not again before this is acknowledged.
    widened_at: Position,
}

impl Rack {
    /// Notes a newly delivered record. Those of one acknowledgement come in order.
    pub(super) fn note_delivery(&mut self, now: Instant, record: &Record, least: Duration) {
        self.reordering_seen |= record.end < self.furthest && !record.ambiguous;
        self.furthest = self.furthest.max(record.end);
        let (order, round_trip) = ((record.sent_at, record.end), now - record.sent_at);
        // Too quick to be the answer to the later copy.
        if !(record.ambiguous && round_trip < least)
            && self.latest.is_none_or(|(latest, _)| order > latest)
        {
            self.latest = Some((order, round_trip));
        }
    }

    /// Notes that the peer has got twice what we took for lost.
    pub(super) fn note_mistake(&mut self, board: &Scoreboard) {
        self.reordering_seen = true;
        if board.acknowledged() >= self.widened_at {
            self.widened = self.widened.saturating_add(1);
            (self.widened_at, self.recoveries_left) = (board.next(), MEMORY);
        }
    }

    pub(super) fn note_recovery(&mut self) {
        self.recoveries_left = self.recoveries_left.saturating_sub(1);
        if self.recoveries_left == 0 {
            self.widened = 0;
        }
    }

    /// How late a packet may be. Where none has ever been, not at all once loss is `likely`.
    pub(super) fn reordering_window(&self, round_trip: &RoundTrip, likely: bool) -> Duration {
        match round_trip.smoothed() {
            Some(smoothed) if self.reordering_seen || !likely => {
                (round_trip.least() * (u32::from(self.widened) + 1) / 4).min(smoothed)
            }
            _ => Duration::ZERO,
        }
    }

    /// Marks and reports what is lost by now, and returns when more will be.
    pub(super) fn detect(
        &self,
        now: Instant,
        board: &mut Scoreboard,
        window: Duration,
        mut lost: impl FnMut(&Record),
    ) -> Option<Instant> {
        let ((latest, round_trip), mut deadline) = (self.latest?, None);
        board.lose(|record| {
            if (record.sent_at, record.end) >= latest {
                // First transmissions are in the order of time, so all after one are later still.
                return record.ambiguous.then_some(false);
            }
            let due = record.sent_at + round_trip + window;
            match due <= now {
                true => lost(record),
                false => deadline = deadline.max(Some(due)),
            }
            Some(due <= now)
        });
        deadline
    }
}
