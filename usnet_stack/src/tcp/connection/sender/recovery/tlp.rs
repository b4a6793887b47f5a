//! Tail loss probes (TLP, RFC 8985 §7): retransmitting the last segment to draw an ACK before the
//! RTO.
//!
//! Two changes come from QUIC (RFC 9002 §6.2): a probe is also sent during fast recovery, and a
//! second probe may follow the first. Without them, one more loss would cost an RTO.

use smoltcp::time::{Duration, Instant};

use super::rtt::{MIN_RTO_MARGIN, RttEstimator};
use crate::segment::{Position, Span};

/// The probe timeout is 2 × SRTT plus a margin for the peer's scheduler. The maximum is Linux's. On
/// a path that has had a loss, the margin is the measured jitter, within these bounds.
const MAX_MARGIN: Duration = Duration::from_millis(2);
const MIN_MARGIN: Duration = Duration::from_micros(100);
const MAX_PROBES: u8 = 2;

#[derive(Default)]
pub(crate) struct TailLossProbe {
    pub(super) deadline: Option<Instant>,
    /// Whether the timer has expired and the probe is still to be sent.
    pub(crate) is_pending: bool,
    /// Probes since data was last delivered.
    pub(super) count: u8,
    /// TLP.end_seq: the end of the latest probe, until we know whether it repaired a loss, or loss
    /// recovery takes over.
    pub(super) end: Option<Position>,
}

/// What an ACK shows about the latest probe.
pub(super) enum ProbeOutcome {
    /// The original segment had arrived too.
    Spurious,
    RepairedLoss,
}

impl TailLossProbe {
    /// The probe timeout (PTO). `None` before the first RTT sample.
    pub(super) fn timeout(
        &self,
        rtt: &RttEstimator,
        is_single_segment: bool,
        has_seen_loss: bool,
    ) -> Option<Duration> {
        let margin = if is_single_segment && self.count == 0 {
            // The peer may delay the ACK of a single segment, but not that of a duplicate.
            MIN_RTO_MARGIN
        } else if has_seen_loss {
            rtt.jitter().clamp(MIN_MARGIN, MAX_MARGIN)
        } else {
            MAX_MARGIN
        };
        Some((rtt.srtt()? * 2 + margin) * (1 << self.count))
    }

    /// Sets the timer, given the deadlines of the PTO and the RTO. `None` stops it.
    pub(super) fn schedule(&mut self, deadlines: Option<(Instant, Instant)>) {
        self.deadline = match deadlines {
            Some((due, rto_at)) if self.count == 0 => Some(due.min(rto_at)),
            Some((due, rto_at)) if self.count < MAX_PROBES && due < rto_at => Some(due),
            _ => None,
        };
    }

    /// Tells from an ACK whether the latest probe repaired a loss (RFC 8985 §7.4.2).
    pub(super) fn on_ack(
        &mut self,
        ack: Position,
        dsack: Option<&Span>,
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
