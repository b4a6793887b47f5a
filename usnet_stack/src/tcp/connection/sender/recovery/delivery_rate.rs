//! Estimates the rate at which the network delivers our data: for each ACK, over the time that the newest
//! acknowledged segment was in flight.

use smoltcp::time::{Duration, Instant};

/// The state of delivery when a segment was sent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Progress {
    /// All bytes delivered, and when the latest were.
    delivered: u64,
    delivered_at: Instant,
    /// When those were sent.
    sent_at: Instant,
    is_app_limited: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct RateSample {
    /// In bytes a second. `None` if the interval is too short to be true.
    pub(super) rate: Option<f64>,
    /// All bytes delivered, now and when the segment was sent.
    pub(super) delivered: u64,
    pub(super) prior_delivered: u64,
    /// Whether the program left the path unused, so that the rate may be too low.
    pub(super) is_app_limited: bool,
}

pub(super) struct DeliveryRate {
    latest: Progress,
    /// The program's gap in the stream has passed when more than this is delivered.
    app_limited_until: u64,
}

impl DeliveryRate {
    pub(super) fn new(now: Instant) -> Self {
        let latest = Progress {
            delivered: 0,
            delivered_at: now,
            sent_at: now,
            is_app_limited: true,
        };
        Self {
            latest,
            app_limited_until: 0,
        }
    }

    pub(super) fn mark_app_limited(&mut self, in_flight: usize) {
        self.latest.is_app_limited = true;
        self.app_limited_until = self.latest.delivered + in_flight as u64;
    }

    /// What to keep with a segment that is sent now. `is_first` says that nothing is outstanding.
    pub(super) fn on_sent(&mut self, now: Instant, is_first: bool) -> Progress {
        if is_first {
            (self.latest.delivered_at, self.latest.sent_at) = (now, now);
        }
        self.latest
    }

    /// Handles an ACK for `len` more bytes, the newest of which was sent at `sent_at`.
    pub(super) fn on_delivered(
        &mut self,
        now: Instant,
        len: usize,
        (sent_at, before): (Instant, Progress),
        min_rtt: Duration,
    ) -> RateSample {
        let latest = &mut self.latest;
        (latest.delivered_at, latest.sent_at) = (now, sent_at);
        latest.delivered += len as u64;
        latest.is_app_limited &= latest.delivered <= self.app_limited_until;
        // ACKs can come faster than the data was sent, but the data cannot have arrived so.
        let interval = (now - before.delivered_at).max(sent_at - before.sent_at);
        let rate =
            (latest.delivered - before.delivered) as f64 * 1e6 / interval.total_micros() as f64;
        RateSample {
            rate: (interval >= min_rtt && interval > Duration::ZERO).then_some(rate),
            delivered: latest.delivered,
            prior_delivered: before.delivered,
            is_app_limited: before.is_app_limited,
        }
    }
}
