//! Estimates the round-trip time (RTT) and the retransmission timeout (RTO), by RFC 6298.

use smoltcp::time::{Duration, Instant};

/// The RTO exceeds SRTT by at least this: Linux's `TCP_RTO_MIN`.
pub(super) const MIN_RTO_MARGIN: Duration = Duration::from_millis(200);
/// Linux's `TCP_RTO_MAX`.
const MAX_RTO: Duration = Duration::from_secs(120);

/// The minimum RTT covers one to two such periods, so that it follows a longer path (RFC 8985 §6.2). Two are
/// Linux's `tcp_min_rtt_wlen`.
const MIN_RTT_PERIOD: Duration = Duration::from_secs(150);

pub(crate) struct RttEstimator {
    /// SRTT and RTTVAR.
    estimate: Option<(Duration, Duration)>,
    /// The lowest sample of the current period, and of the one before.
    min_rtts: Option<[Duration; 2]>,
    period_start: Instant,
    /// How often the RTO has doubled.
    pub(super) backoff: u32,
    /// The RTO before the first sample.
    initial_rto: Duration,
}

impl RttEstimator {
    pub(super) fn new(now: Instant, sample: Option<Duration>, syn_timed_out: bool) -> Self {
        Self {
            estimate: sample.map(|sample| (sample, sample / 2)),
            min_rtts: sample.map(|sample| [sample; 2]),
            period_start: now,
            backoff: 0,
            // RFC 6298 §2.1 and §5.7.
            initial_rto: Duration::from_secs(if syn_timed_out { 3 } else { 1 }),
        }
    }

    pub(super) fn on_sample(&mut self, now: Instant, sample: Duration) {
        let smooth = |(srtt, rttvar): (Duration, Duration)| {
            let error = srtt.max(sample) - srtt.min(sample);
            ((srtt * 7 + sample) / 8, (rttvar * 3 + error) / 4)
        };
        self.estimate = Some(self.estimate.map_or((sample, sample / 2), smooth));
        let periods = (now - self.period_start).total_micros() / MIN_RTT_PERIOD.total_micros();
        self.period_start = if periods > 0 { now } else { self.period_start };
        self.min_rtts = Some(match (self.min_rtts, periods) {
            (Some([current, previous]), 0) => [current.min(sample), previous],
            (Some([current, _]), 1) => [sample, current],
            _ => [sample; 2],
        });
        self.backoff = 0;
    }

    /// Handles the time from a retransmission to its ACK. Karn's algorithm forbids using it as a
    /// sample. But if it is a normal RTT, the path has not slowed down, and the backoff can end.
    pub(super) fn on_ambiguous_sample(&mut self, time: Duration) {
        let is_normal = |srtt| (self.min_rtt()..=srtt + self.jitter()).contains(&time);
        if self.srtt().is_some_and(is_normal) {
            self.backoff = 0;
        }
    }

    pub(super) fn srtt(&self) -> Option<Duration> {
        self.estimate.map(|(srtt, _)| srtt)
    }

    /// 4 × RTTVAR.
    pub(super) fn jitter(&self) -> Duration {
        self.estimate.unwrap_or_default().1 * 4
    }

    pub(super) fn min_rtt(&self) -> Duration {
        (self.min_rtts).map_or(Duration::ZERO, |[current, previous]| current.min(previous))
    }

    /// The RTO without backoff.
    pub(crate) fn base_rto(&self) -> Duration {
        let margin = self.jitter().max(MIN_RTO_MARGIN);
        self.srtt().map_or(self.initial_rto, |srtt| srtt + margin)
    }

    pub(super) fn rto(&self) -> Duration {
        (self.base_rto() * (1 << self.backoff)).min(MAX_RTO)
    }

    /// Doubles the RTO until the next sample (RFC 6298 §5.5).
    pub(super) fn back_off(&mut self) {
        self.backoff += u32::from(self.rto() < MAX_RTO);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_minimum_rtt_follows_a_longer_path_within_five_minutes() {
        let [short, long] = [10, 80].map(Duration::from_millis);
        let mut rtt = RttEstimator::new(Instant::ZERO, Some(short), false);
        let minimums = [100, 150, 290, 300].map(|second| {
            rtt.on_sample(Instant::from_secs(second), long);
            rtt.min_rtt()
        });
        assert_eq!(minimums, [short, short, short, long]);
    }
}
