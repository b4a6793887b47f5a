//! Confirms an RST that has the right sequence number, but no valid ACK or timestamp.
//!
//! We send a probe that acknowledges a random, slightly old number. A peer that has lost the
//! connection answers with an RST that carries this number (RFC 9293 §3.10.7.1). A live peer
//! answers with an ACK. If neither comes, the first RST is accepted: a middlebox may have sent it
//! and dropped the flow.

use std::hash::{BuildHasher, RandomState};

use smoltcp::time::{Duration, Instant};

use crate::segment::Position;

/// How far the probe's ACK may lag behind RCV.NXT. Linux's conntrack allows 66,000.
const MAX_LAG: u64 = 1 << 15;
/// Probes are one RTO apart, so together they outlast the 500 ms for which a peer may suppress its
/// answer (`tcp_invalid_ratelimit`).
const MAX_PROBES: u8 = 4;

#[derive(Default)]
pub(super) struct ResetCheck {
    /// When the next probe is due, or after the last probe the timeout. A valid segment clears it.
    pub(super) due: Option<Instant>,
    probes: u8,
    /// The ACK number of the latest probe. It outlives a valid segment, which the peer may have
    /// sent before its RST.
    nonce: Option<Position>,
}

impl ResetCheck {
    /// Starts the check, unless it is running.
    pub(super) fn start(&mut self, now: Instant) {
        if self.due.is_none() {
            (self.due, self.probes) = (Some(now), 0);
        }
    }

    /// Whether an RST at `position` answers the probe. A wrong guess invalidates the nonce.
    pub(super) fn is_answered_by(&mut self, position: Position) -> bool {
        self.nonce.take() == Some(position)
    }

    /// Whether all probes have gone unanswered.
    pub(super) fn has_timed_out(&self, now: Instant) -> bool {
        self.probes == MAX_PROBES && self.due.is_some_and(|due| due <= now)
    }

    /// Counts a probe, and returns the position that it must acknowledge.
    pub(super) fn probe(&mut self, now: Instant, rcv_nxt: Position, rto: Duration) -> Position {
        (self.due, self.probes) = (Some(now + rto), self.probes + 1);
        // Avoid RCV.NXT - 1, which counts as an exact match after a FIN.
        let lag = 2 + RandomState::new().hash_one(()) % MAX_LAG;
        *self.nonce.insert(rcv_nxt - lag as Position)
    }
}
