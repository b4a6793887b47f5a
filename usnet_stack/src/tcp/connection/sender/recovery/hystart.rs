//! HyStart++ (RFC 9406): ends the first slow start when the RTT rises, before the bottleneck queue
//! overflows.

use smoltcp::time::Duration;

use super::scoreboard::Scoreboard;
use crate::segment::Position;

// The constants of §4.3.
const MIN_RTT_THRESH: Duration = Duration::from_millis(4);
const MAX_RTT_THRESH: Duration = Duration::from_millis(16);
const N_RTT_SAMPLE: u8 = 8;
const CSS_ROUNDS: u8 = 5;
const CSS_GROWTH: f64 = 0.25;

#[derive(Default)]
pub(super) struct HyStart {
    round_end: Position,
    last_round_min_rtt: Option<Duration>,
    /// Of the current round.
    min_rtt: Option<Duration>,
    samples: u8,
    /// Set in conservative slow start (CSS): the baseline RTT, and the rounds so far.
    conservative: Option<(Duration, u8)>,
}

impl HyStart {
    /// The growth of cwnd for each acknowledged byte. `None` ends slow start.
    pub(super) fn growth(
        &mut self,
        scoreboard: &Scoreboard,
        sample: Option<Duration>,
    ) -> Option<f64> {
        if scoreboard.snd_una() > self.round_end {
            (self.round_end, self.last_round_min_rtt, self.samples) =
                (scoreboard.snd_nxt(), self.min_rtt.take(), 0);
            self.conservative = self
                .conservative
                .map(|(baseline, rounds)| (baseline, rounds + 1));
        }
        if let Some(sample) = sample {
            let min_rtt = *self
                .min_rtt
                .insert(self.min_rtt.map_or(sample, |min_rtt| min_rtt.min(sample)));
            self.samples = self.samples.saturating_add(1);
            let has_risen = |last_round_min_rtt: Duration| {
                min_rtt
                    >= last_round_min_rtt
                        + (last_round_min_rtt / 8).clamp(MIN_RTT_THRESH, MAX_RTT_THRESH)
            };
            self.conservative = match self.conservative {
                unchanged if self.samples < N_RTT_SAMPLE => unchanged,
                None => self
                    .last_round_min_rtt
                    .is_some_and(has_risen)
                    .then_some((min_rtt, 0)),
                // If the RTT falls below the baseline, the rise was jitter: resume slow start.
                conservative => conservative.filter(|&(baseline, _)| min_rtt >= baseline),
            };
        }
        self.conservative.map_or(Some(1.0), |(_, rounds)| {
            (rounds < CSS_ROUNDS).then_some(CSS_GROWTH)
        })
    }
}
