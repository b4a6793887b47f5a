//! The round-trip time, and the retransmission timeout that follows from it (RFC 6298).

use smoltcp::time::Duration;

/// The least that the timeout exceeds the round trip by, and its most. Both are Linux's.
pub(super) const MIN_MARGIN: Duration = Duration::from_millis(200);
const MAX_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct RoundTrip {
    /// The smoothed time and its variation.
    estimate: Option<(Duration, Duration)>,
    least: Option<Duration>,
    /// How often the timeout has doubled.
    backoff: u32,
    /// The timeout before any sample.
    guess: Duration,
}

impl RoundTrip {
    pub(super) fn new(sample: Option<Duration>, syn_timed_out: bool) -> Self {
        Self {
            estimate: sample.map(|sample| (sample, sample / 2)),
            least: sample,
            backoff: 0,
            // RFC 6298 §2.1 and §5.7.
            guess: Duration::from_secs(if syn_timed_out { 3 } else { 1 }),
        }
    }

    pub(super) fn measure(&mut self, sample: Duration) {
        self.estimate = Some(self.estimate.map_or(
            (sample, sample / 2),
            |(smoothed, variation)| {
                let error = smoothed.max(sample) - smoothed.min(sample);
                ((smoothed * 7 + sample) / 8, (variation * 3 + error) / 4)
            },
        ));
        self.least = Some(self.least.map_or(sample, |least| least.min(sample)));
        self.backoff = 0;
    }

    /// Takes the time since the later of two copies was sent. That is no sample, but if it is just
    /// what one would be, the path has not slowed, and the next loss need not wait twice as long.
    pub(super) fn note_ambiguous(&mut self, time: Duration) {
        if self
            .smoothed()
            .is_some_and(|smoothed| (self.least()..=smoothed + self.jitter()).contains(&time))
        {
            self.forget_backoff();
        }
    }

    pub(super) fn smoothed(&self) -> Option<Duration> {
        self.estimate.map(|(smoothed, _)| smoothed)
    }

    /// How much longer than usual a round trip may well take.
    pub(super) fn jitter(&self) -> Duration {
        self.estimate
            .map_or(Duration::ZERO, |(_, variation)| variation * 4)
    }

    pub(super) fn least(&self) -> Duration {
        self.least.unwrap_or(Duration::ZERO)
    }

    pub(super) fn base_timeout(&self) -> Duration {
        let margin = self.jitter().max(MIN_MARGIN);
        self.smoothed()
            .map_or(self.guess, |smoothed| smoothed + margin)
    }

    pub(super) fn timeout(&self) -> Duration {
        (self.base_timeout() * (1 << self.backoff)).min(MAX_TIMEOUT)
    }

    /// Doubles the timeout until the next sample (Karn's rule).
    pub(super) fn back_off(&mut self) {
        self.backoff += u32::from(self.timeout() < MAX_TIMEOUT);
    }

    pub(super) fn forget_backoff(&mut self) {
        self.backoff = 0;
    }
}
