//! Path MTU discovery: by ICMP (RFC 1191, RFC 8201), and by probing where ICMP is blocked
//! (RFC 4821). All sizes are payload sizes.

use smoltcp::time::{Duration, Instant};

use crate::segment::{Span, distance};

/// How long a reduced path MTU is kept before a larger one is tried (RFC 1191 §6.3).
const LIFETIME: Duration = Duration::from_secs(600);
/// The binary search ends when its bounds are this close.
const PRECISION: usize = 8;

pub(crate) struct PathMtu {
    negotiated_mss: usize,
    /// The sizes to fall back to, in turn, when a black hole is suspected. The last is also the
    /// lowest that ICMP can set.
    fallbacks: [usize; 2],
    /// The bytes of options in each segment.
    options_len: usize,
    pub(crate) mss: usize,
    /// The upper bound of the binary search.
    search_high: usize,
    /// When `search_high` returns to `negotiated_mss`.
    expires: Instant,
    /// Whether to try `search_high` itself before the binary search. That bound is usually the
    /// path's real MSS, except when a lost probe has set it.
    should_probe_high: bool,
    pub(crate) probe: Option<Span>,
}

impl PathMtu {
    pub(crate) fn new(mss: usize, options_len: usize, ipv4: bool) -> Self {
        // For IPv4, from Linux's `tcp_base_mss` and `min_pmtu`. For IPv6, from its minimum MTU.
        let fallbacks = if ipv4 { [1024, 512] } else { [1220; 2] };
        Self {
            negotiated_mss: mss,
            fallbacks: fallbacks.map(|fallback| fallback - options_len),
            options_len,
            mss,
            search_high: mss,
            expires: Instant::ZERO,
            should_probe_high: true,
            probe: None,
        }
    }

    /// Handles an ICMP "packet too big". `mss` includes options. Returns whether our MSS fell.
    pub(crate) fn on_too_big(&mut self, now: Instant, mss: usize) -> bool {
        let limit = mss.saturating_sub(self.options_len).max(self.fallbacks[1]);
        if limit < self.search_high {
            self.restart_search(now, limit, true);
        }
        let too_big = limit < self.mss;
        self.mss = self.mss.min(limit);
        too_big
    }

    fn restart_search(&mut self, now: Instant, high: usize, should_probe_high: bool) {
        (self.search_high, self.should_probe_high) = (high, should_probe_high);
        self.expires = now + LIFETIME;
    }

    /// Reduces the MSS after repeated timeouts. If size was not the cause, one probe restores it.
    pub(crate) fn on_black_hole(&mut self, now: Instant, lost_len: usize) {
        let lost_size = self.mss.min(lost_len);
        if let Some(fallback) = self.fallbacks.into_iter().find(|&it| it < lost_size) {
            self.mss = fallback;
            self.restart_search(now, self.search_high, true);
        }
    }

    /// The size of the next probe, if one is wanted.
    pub(crate) fn probe_size(&mut self, now: Instant) -> Option<usize> {
        if self.search_high < self.negotiated_mss && now >= self.expires {
            (self.search_high, self.should_probe_high) = (self.negotiated_mss, true);
        }
        match self.search_high - self.mss {
            _ if self.probe.is_some() => None,
            1.. if self.should_probe_high => Some(self.search_high),
            gap @ PRECISION.. => Some(self.mss + gap / 2),
            _ => None,
        }
    }

    pub(crate) fn is_probe(&self, range: &Span) -> bool {
        matches!(&self.probe, Some(probe) if probe.start < range.end && range.start < probe.end)
    }

    /// Updates the search if `range`, now delivered or retransmitted, overlaps the probe.
    pub(crate) fn on_probe_result(&mut self, now: Instant, range: &Span, delivered: bool) {
        if self.is_probe(range)
            && let Some(probe) = self.probe.take()
            && let size = distance(probe.start, probe.end)
            && size <= self.search_high
        {
            match delivered {
                true => self.mss = size,
                false => self.restart_search(now, size - 1, false),
            }
        }
    }
}
