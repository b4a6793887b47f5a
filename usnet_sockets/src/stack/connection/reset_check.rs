//! Confirms a reset that has nothing right but its sequence number, by asking the peer.
//!
//! The probe acknowledges a random, slightly old number. A peer that has lost the connection answers
//! with a reset that carries this number (RFC 9293 §3.10.7.1), and a live one with an acknowledgement.
//! If neither comes, the reset is believed: a middlebox may have sent it, and dropped the flow.

use std::hash::{BuildHasher, RandomState};

use smoltcp::time::{Duration, Instant};

use crate::stack::segment::Position;

/// How far back the number may be. Linux's conntrack lets an acknowledgement lag by 66,000.
const MAX_LAG: u64 = 1 << 15;
/// They are a retransmission timeout apart, and so outlast the 500 ms for which a peer may hold
/// back its answer (`tcp_invalid_ratelimit`).
const MAX_PROBES: u8 = 4;

#[derive(Default)]
pub(super) struct ResetCheck {
    /// When the next probe is due, or after the last one the end. `None` unless a reset is in doubt.
    due: Option<Instant>,
    probes: u8,
    /// What the latest probe acknowledged.
    nonce: Option<Position>,
}

impl ResetCheck {
    /// Starts the check, unless it is running.
    pub(super) fn start(&mut self, now: Instant) {
        if self.due.is_none() {
            (self.due, self.probes) = (Some(now), 0);
        }
    }

    /// Stops probing, because the peer has spoken. The nonce stays valid, since that segment may have
    /// been overtaken by the reset.
    pub(super) fn dismiss(&mut self) {
        self.due = None;
    }

    /// Whether a reset at `position` answers the probe. A wrong guess spends the nonce.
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

    /// What a probe is to acknowledge, if one is due. `next` is what we expect of the peer's stream.
    pub(super) fn poll_probe(
        &mut self,
        now: Instant,
        next: Position,
        timeout: Duration,
    ) -> Option<Position> {
        self.due.filter(|&due| due <= now)?;
        (self.due, self.probes) = (Some(now + timeout), self.probes + 1);
        // The position just before `next` counts as exact after a FIN.
        let lag = 2 + RandomState::new().hash_one(()) % MAX_LAG;
        self.nonce = Some(next - lag as Position);
        self.nonce
    }
}
