//! The size of segment that gets through: by ICMP (RFC 1191, RFC 8201), and by probing where that
//! does not come (RFC 4821). All sizes are of payload.

use std::ops::Range;

use smoltcp::time::{Duration, Instant};

use crate::stack::segment::{Position, distance};

/// How long a lowered size is believed (RFC 1191 §6.3).
const LIFETIME: Duration = Duration::from_secs(600);
/// A search ends when it is this close.
const PRECISION: usize = 8;

pub(super) struct PathMtu {
    /// What the handshake allows.
    ceiling: usize,
    /// The sizes to fall back to when segments vanish, in turn. No ICMP error leads below the last.
    refuges: [usize; 2],
    /// The bytes of options in each segment.
    options_len: usize,
    mss: usize,
    /// The most that may yet get through, and until when that is believed.
    high: usize,
    expires: Instant,
    /// Whether `high` itself is worth a probe, as it is right unless a link has refused it.
    hopeful: bool,
    probe: Option<Range<Position>>,
}

impl PathMtu {
    pub(super) fn new(mss: usize, options_len: usize, ipv4: bool) -> Self {
        // Linux's `tcp_base_mss` and `min_pmtu`; the least MTU of IPv6.
        let refuges = if ipv4 { [1024, 512] } else { [1220; 2] };
        Self {
            ceiling: mss,
            refuges: refuges.map(|refuge| refuge - options_len),
            options_len,
            mss,
            high: mss,
            expires: Instant::ZERO,
            hopeful: true,
            probe: None,
        }
    }

    pub(super) fn mss(&self) -> usize {
        self.mss
    }

    /// Takes a router's limit, which includes the options. Returns whether the segments in flight are too big.
    pub(super) fn note_limit(&mut self, now: Instant, limit: usize) -> bool {
        let limit = limit.saturating_sub(self.options_len).max(self.refuges[1]);
        if limit < self.high {
            (self.high, self.hopeful, self.expires) = (limit, true, now + LIFETIME);
        }
        let too_big = limit < self.mss;
        self.mss = self.mss.min(limit);
        too_big
    }

    /// Falls back after timeouts. If the size was not to blame, one probe brings it back.
    pub(super) fn suspect_black_hole(&mut self, now: Instant, lost_len: usize) {
        if let Some(&refuge) = self
            .refuges
            .iter()
            .find(|&&refuge| refuge < self.mss.min(lost_len))
        {
            (self.mss, self.hopeful, self.expires) = (refuge, true, now + LIFETIME);
        }
    }

    /// The size that is to be tried next, if any.
    pub(super) fn probe_size(&mut self, now: Instant) -> Option<usize> {
        if self.high < self.ceiling && now >= self.expires {
            (self.high, self.hopeful) = (self.ceiling, true);
        }
        match self.high - self.mss {
            _ if self.probe.is_some() => None,
            1.. if self.hopeful => Some(self.high),
            gap @ PRECISION.. => Some(self.mss + gap / 2),
            _ => None,
        }
    }

    pub(super) fn note_probe(&mut self, range: Range<Position>) {
        self.probe = Some(range);
    }

    pub(super) fn is_probe(&self, range: &Range<Position>) -> bool {
        self.probe
            .as_ref()
            .is_some_and(|probe| probe.start < range.end && range.start < probe.end)
    }

    /// Notes that `range` has arrived, or else that it is being sent again.
    pub(super) fn note_outcome(&mut self, now: Instant, range: &Range<Position>, arrived: bool) {
        if self.is_probe(range)
            && let Some(probe) = self.probe.take()
            && let size = distance(probe.start, probe.end)
            && size <= self.high
        {
            match arrived {
                true => self.mss = size,
                false => {
                    (self.high, self.hopeful, self.expires) = (size - 1, false, now + LIFETIME)
                }
            }
        }
    }
}
