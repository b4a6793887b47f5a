//! Asking an idle connection's peer whether it is still there (RFC 9293 §3.8.4).

use smoltcp::time::Instant;

use crate::options::Keepalive;

/// How long the peer has said nothing.
pub(super) struct Silence {
    /// When it was last heard or asked.
    since: Instant,
    probes: u32,
}

impl Silence {
    pub(super) fn since(now: Instant) -> Self {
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

    /// Counts one more probe, and says whether that is to be sent. Otherwise the peer is dead.
    pub(super) fn probe(&mut self, now: Instant, keepalive: &Keepalive) -> bool {
        (self.since, self.probes) = (now, self.probes + 1);
        self.probes <= keepalive.probes
    }
}
