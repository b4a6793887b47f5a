//! Tells a SYN flood from ordinary traffic.

use smoltcp::time::Instant;

/// With this many SYNs unproven, a flood has begun. It ends when half of them are left.
const THRESHOLD: u64 = 512;
/// So many unfinished handshakes are a flood too. A peer can lower the count above by replaying a cookie.
const MAX_OPENINGS: usize = 1024;
/// Time takes one SYN off the count this often, since some handshakes always fail.
const LEAK_INTERVAL_MS: u64 = 10;

/// Counts the peers' SYNs that have not led to a complete handshake. Unlike a count of half-open
/// connections, it also rises when the kernel refuses them.
#[derive(Default)]
pub(super) struct FloodGauge {
    unproven: u64,
    /// The time of the last leak, in intervals.
    leaked_at: u64,
    is_flood: bool,
}

impl FloodGauge {
    /// Counts a SYN, and returns whether it is part of a flood.
    pub(super) fn add_syn(&mut self, now: Instant, openings: usize) -> bool {
        let intervals = now.total_millis() as u64 / LEAK_INTERVAL_MS;
        let leaked = intervals.saturating_sub(std::mem::replace(&mut self.leaked_at, intervals));
        let unproven = self.unproven.saturating_sub(leaked);
        self.is_flood = unproven >= THRESHOLD >> u8::from(self.is_flood);
        self.unproven = (unproven + 1).min(THRESHOLD);
        self.is_flood || openings >= MAX_OPENINGS
    }

    /// Counts a complete handshake.
    pub(super) fn prove(&mut self) {
        self.unproven = self.unproven.saturating_sub(1);
    }
}
