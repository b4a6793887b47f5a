//! HyStart++ (RFC 9406): ends the first slow start when a queue builds, and not when it overflows.

use smoltcp::time::Duration;

use super::scoreboard::Scoreboard;
use crate::stack::segment::Position;

/// §4.3.
const LEAST_RISE: Duration = Duration::from_millis(4);
const MOST_RISE: Duration = Duration::from_millis(16);
const SAMPLES: u8 = 8;
const CAUTIOUS_ROUNDS: u8 = 5;
const CAUTIOUS_GROWTH: f64 = 0.25;

#[derive(Default)]
pub(super) struct HyStart {
    round_end: Position,
    /// The least round trip of the last round, and of this one.
    before: Option<Duration>,
    least: Option<Duration>,
    samples: u8,
    /// In conservative slow start: the round trip that began it, and its rounds so far.
    cautious: Option<(Duration, u8)>,
}

impl HyStart {
    /// By how much the window may grow for each byte of an acknowledgement. `None` ends slow start.
    pub(super) fn growth(&mut self, board: &Scoreboard, sample: Option<Duration>) -> Option<f64> {
        if board.acknowledged() > self.round_end {
            (self.round_end, self.before, self.samples) = (board.next(), self.least.take(), 0);
            self.cautious = self
                .cautious
                .map(|(baseline, rounds)| (baseline, rounds + 1));
        }
        if let Some(sample) = sample {
            let least = *self
                .least
                .insert(self.least.map_or(sample, |least| least.min(sample)));
            self.samples = self.samples.saturating_add(1);
            let has_risen =
                |before: Duration| least >= before + (before / 8).clamp(LEAST_RISE, MOST_RISE);
            self.cautious = match self.cautious {
                unchanged if self.samples < SAMPLES => unchanged,
                None => self.before.is_some_and(has_risen).then_some((least, 0)),
                // A rise that does not last was jitter.
                cautious => cautious.filter(|&(baseline, _)| least >= baseline),
            };
        }
        self.cautious.map_or(Some(1.0), |(_, rounds)| {
            (rounds < CAUTIOUS_ROUNDS).then_some(CAUTIOUS_GROWTH)
        })
    }
}
