//! Asking an idle connection's peer whether it is still there (RFC 9293 §3.8.4).

use smoltcp::time::{Duration, Instant};

/// As the socket options of the same purpose, with Linux's defaults.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Keepalive {
    pub(crate) enabled: bool,
    pub(crate) idle: Duration,
    pub(crate) interval: Duration,
    pub(crate) probes: u32,
}

impl Default for Keepalive {
    fn default() -> Self {
        Self {
            enabled: false,
            idle: Duration::from_secs(7200),
            interval: Duration::from_secs(75),
            probes: 9,
        }
    }
}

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
        keepalive.enabled.then(|| self.since + wait)
    }

    /// Counts one more probe, and says whether that is to be sent. Otherwise the peer is dead.
    pub(super) fn probe(&mut self, now: Instant, keepalive: &Keepalive) -> bool {
        (self.since, self.probes) = (now, self.probes + 1);
        self.probes <= keepalive.probes
    }
}
