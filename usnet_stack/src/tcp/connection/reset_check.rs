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
    /// When the next probe is due, or after the last probe the timeout. `None` unless a check is
    /// running.
    due: Option<Instant>,
    probes: u8,
    /// The ACK number of the latest probe.
    nonce: Option<Position>,
}

impl ResetCheck {
    /// Starts the check, unless it is running.
    pub(super) fn start(&mut self, now: Instant) {
        if self.due.is_none() {
            (self.due, self.probes) = (Some(now), 0);
        }
    }

    /// Stops probing, because a valid segment has arrived. The nonce stays valid, since the peer
    /// may have sent that segment before its RST.
    pub(super) fn cancel(&mut self) {
        self.due = None;
    }

    /// Whether an RST at `position` answers the probe. A wrong guess invalidates the nonce.
    pub(super) fn is_answered_by(&mut self, position: Position) -> bool {
        self.nonce.take() == Some(position)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due
    }

    /// Whether all probes have gone unanswered.
    pub(super) fn has_timed_out(&self, now: Instant) -> bool {
        self.probes == MAX_PROBES && self.due.is_some_and(|due| due <= now)
    }

    /// If a probe is due, returns the position that it must acknowledge.
    pub(super) fn poll_probe(
        &mut self,
        now: Instant,
        rcv_nxt: Position,
        rto: Duration,
    ) -> Option<Position> {
        self.due.filter(|&due| due <= now)?;
        (self.due, self.probes) = (Some(now + rto), self.probes + 1);
        // Avoid RCV.NXT - 1, which counts as an exact match after a FIN.
        let lag = 2 + RandomState::new().hash_one(()) % MAX_LAG;
        self.nonce = Some(rcv_nxt - lag as Position);
        self.nonce
    }
}
