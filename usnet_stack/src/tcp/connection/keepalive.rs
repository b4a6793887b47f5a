//! The keep-alive timer (RFC 9293 §3.8.4).

use smoltcp::time::Instant;

use crate::options::Keepalive;

pub(super) struct KeepaliveTimer {
    /// When the last segment was received, or the last probe sent.
    since: Instant,
    /// Unanswered probes.
    probes: u32,
}

impl KeepaliveTimer {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            since: now,
            probes: 0,
        }
    }

    pub(super) fn deadline(&self, keepalive: &Keepalive) -> Option<Instant> {
        let wait = if self.probes == 0 {
            keepalive.idle
        } else {
            keepalive.interval
        };
        keepalive.enabled.then(|| self.since + wait.into())
    }

    /// Returns `true` if another probe is to be sent, and `false` if the connection has timed out.
    pub(super) fn on_timeout(&mut self, now: Instant, keepalive: &Keepalive) -> bool {
        (self.since, self.probes) = (now, self.probes + 1);
        self.probes <= keepalive.probes
    }
}
