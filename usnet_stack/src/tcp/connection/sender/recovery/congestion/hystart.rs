//! HyStart++ (RFC 9406): ends the first slow start when the RTT rises, before the bottleneck queue
//! overflows.

use smoltcp::time::Duration;

use crate::segment::{Position, Span};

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
    /// The lowest RTT of the current round.
    min_rtt: Option<Duration>,
    samples: u8,
    /// Set in conservative slow start (CSS).
    css_baseline_min_rtt: Option<Duration>,
    css_rounds: u8,
}

impl HyStart {
    /// The growth of cwnd for each acknowledged byte. `None` ends slow start.
    pub(super) fn growth(&mut self, outstanding: Span, sample: Option<Duration>) -> Option<f64> {
        if outstanding.start > self.round_end {
            (self.round_end, self.samples) = (outstanding.end, 0);
            self.last_round_min_rtt = self.min_rtt.take();
            self.css_rounds += u8::from(self.css_baseline_min_rtt.is_some());
        }
        if let Some(sample) = sample {
            let min_rtt = self.min_rtt.map_or(sample, |it| it.min(sample));
            (self.min_rtt, self.samples) = (Some(min_rtt), self.samples.saturating_add(1));
            let threshold = |rtt: Duration| rtt + (rtt / 8).clamp(MIN_RTT_THRESH, MAX_RTT_THRESH);
            match (self.css_baseline_min_rtt, self.last_round_min_rtt) {
                _ if self.samples < N_RTT_SAMPLE => {}
                (None, Some(last)) if min_rtt >= threshold(last) => {
                    (self.css_baseline_min_rtt, self.css_rounds) = (Some(min_rtt), 0)
                }
                // If the RTT falls below the baseline, the rise was jitter: resume slow start.
                (Some(baseline), _) if min_rtt < baseline => self.css_baseline_min_rtt = None,
                _ => {}
            }
        }
        match self.css_baseline_min_rtt {
            None => Some(1.0),
            Some(_) => (self.css_rounds < CSS_ROUNDS).then_some(CSS_GROWTH),
        }
    }
}
