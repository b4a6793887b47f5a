//! Spreads a window over the round trip, so that no burst overflows a shallow queue.

use smoltcp::time::{Duration, Instant};

use crate::segment::MAX_PAYLOAD;

/// See [`burst_len`]. Both are Linux's.
const NEARBY: Duration = Duration::from_micros(512);
const BURST: Duration = Duration::from_millis(1);
/// The shortest wait, since each costs a wake-up. A sender may catch up on twice this time.
const MIN_WAIT: Duration = Duration::from_micros(250);

/// The longest wait. It is below the shortest RTO, so pacing never causes a timeout.
const MAX_WAIT: Duration = Duration::from_millis(100);

/// The bytes that may leave at once: what the rate sends in [`BURST`], and one offloaded segment, which halves for
/// each [`NEARBY`] of the path's RTT. Close by, small segments would cost more than the burst does.
pub(super) fn burst_len(rate: f64, min_rtt: Duration, mss: usize) -> usize {
    let halvings = (min_rtt.total_micros() / NEARBY.total_micros()).min(16);
    ((rate * BURST.total_micros() as f64 / 1e6) as usize)
        .saturating_add(MAX_PAYLOAD >> halvings)
        .max(2 * mss)
}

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

    /// Whether a burst may leave now. If not, the deadline is set.
    pub(super) fn is_free(&mut self, now: Instant) -> bool {
        self.deadline = (now < self.free_at).then(|| self.free_at.max(now + MIN_WAIT));
        self.deadline.is_none()
    }

    pub(super) fn on_sent(&mut self, now: Instant, len: usize, rate: f64) {
        let time = Duration::from_micros((len as f64 * 1e6 / rate) as u64).min(MAX_WAIT);
        self.free_at = (self.free_at.max(now - MIN_WAIT * 2) + time).min(now + MAX_WAIT);
    }
}
