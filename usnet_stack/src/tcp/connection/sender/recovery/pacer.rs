//! Spreads a window over the round trip, so that no burst overflows a shallow queue.

use smoltcp::time::{Duration, Instant};

/// One burst is at most this long at the pacing rate, as in Linux.
const BURST: Duration = Duration::from_millis(1);
/// The shortest wait, since each costs a wake-up. A sender may catch up on twice this time.
const MIN_WAIT: Duration = Duration::from_micros(250);

/// The longest wait. It is below the shortest RTO, so pacing never causes a timeout.
const MAX_WAIT: Duration = Duration::from_millis(100);

pub(super) struct Pacer {
    /// When all that was sent will have left at the pacing rate.
    free_at: Instant,
    /// Set while data waits.
    pub(super) deadline: Option<Instant>,
}

impl Pacer {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            free_at: now,
            deadline: None,
        }
    }

    /// How many bytes may be sent now. If it is none, the deadline is set.
    pub(super) fn allowance(&mut self, now: Instant, rate: f64, mss: usize) -> usize {
        self.deadline = (now < self.free_at).then(|| self.free_at.max(now + MIN_WAIT));
        let burst = (rate * BURST.total_micros() as f64 / 1e6) as usize;
        if self.deadline.is_some() {
            0
        } else {
            burst.max(2 * mss)
        }
    }

    pub(super) fn on_sent(&mut self, now: Instant, len: usize, rate: f64) {
        let time = Duration::from_micros((len as f64 * 1e6 / rate) as u64).min(MAX_WAIT);
        self.free_at = (self.free_at.max(now - MIN_WAIT * 2) + time).min(now + MAX_WAIT);
    }
}
