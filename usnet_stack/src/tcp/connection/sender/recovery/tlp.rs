//! Tail loss probes (TLP, RFC 8985 §7): retransmitting the last segment to draw an ACK before the
//! RTO.
//!
//! Two changes come from QUIC (RFC 9002 §6.2): a probe is also sent during fast recovery, and a
//! second probe may follow the first. Without them, one more loss would cost an RTO.

use std::ops::Range;

use smoltcp::time::{Duration, Instant};

use super::rtt::{MIN_RTO_MARGIN, RttEstimator};
use crate::segment::Position;

/// The probe timeout is 2 × SRTT plus a margin for the peer's scheduler. The maximum is Linux's. On
/// a path that has had a loss, the margin is the measured jitter, within these bounds.
const MAX_MARGIN: Duration = Duration::from_millis(2);
const MIN_MARGIN: Duration = Duration::from_micros(100);
const MAX_PROBES: u8 = 2;

#[derive(Default)]
pub(super) struct TailLossProbe {
    deadline: Option<Instant>,
    /// Whether the timer has expired and the probe is still to be sent.
    is_pending: bool,
    /// Probes since data was last delivered.
    count: u8,
    /// TLP.end_seq: the end of the latest probe, until we know whether it repaired a loss.
    end: Option<Position>,
}

/// What an ACK shows about the latest probe.
pub(super) enum ProbeOutcome {
    /// The original segment had arrived too.
    Spurious,
    RepairedLoss,
}

impl TailLossProbe {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Restarts the timer, or stops it if `rto_at` is `None`.
    pub(super) fn schedule(
        &mut self,
        now: Instant,
        rto_at: Option<Instant>,
        rtt: &RttEstimator,
        is_single_segment: bool,
        has_seen_loss: bool,
    ) {
        let margin = if is_single_segment && self.count == 0 {
            // The peer may delay the ACK of a single segment, but not that of a duplicate.
            MIN_RTO_MARGIN
        } else if has_seen_loss {
            rtt.jitter().clamp(MIN_MARGIN, MAX_MARGIN)
        } else {
            MAX_MARGIN
        };
        let due = rtt
            .srtt()
            .map(|srtt| now + (srtt * 2 + margin) * (1 << self.count));
        self.deadline = match due.zip(rto_at) {
            Some((due, rto_at)) if self.count == 0 => Some(due.min(rto_at)),
            Some((due, rto_at)) if self.count < MAX_PROBES && due < rto_at => Some(due),
            _ => None,
        };
    }

    /// Returns whether the timer has expired, which makes a probe pending.
    pub(super) fn handle_timer(&mut self, now: Instant) -> bool {
        let has_expired = self.deadline.take_if(|due| *due <= now).is_some();
        if has_expired {
            (self.is_pending, self.count) = (true, self.count + 1);
        }
        has_expired
    }

    pub(super) fn is_pending(&self) -> bool {
        self.is_pending
    }

    pub(super) fn take_pending(&mut self) -> bool {
        std::mem::take(&mut self.is_pending)
    }

    pub(super) fn on_progress(&mut self) {
        (self.count, self.is_pending) = (0, false);
    }

    /// Waits for the outcome of the probe that ends at `end`.
    pub(super) fn start_episode(&mut self, end: Position) {
        self.end = Some(end);
    }

    /// Stops waiting, because loss recovery has taken over.
    pub(super) fn cancel_episode(&mut self) {
        self.end = None;
    }

    /// RFC 8985 §7.4.2.
    pub(super) fn on_ack(
        &mut self,
        ack: Position,
        dsack: Option<&Range<Position>>,
        is_duplicate_ack: bool,
    ) -> Option<ProbeOutcome> {
        let end = self.end.filter(|&end| ack >= end)?;
        let outcome = match dsack.map_or(is_duplicate_ack, |dsack| dsack.end == end) {
            true => ProbeOutcome::Spurious,
            false if ack > end => ProbeOutcome::RepairedLoss,
            false => return None,
        };
        self.end = None;
        Some(outcome)
    }
}
