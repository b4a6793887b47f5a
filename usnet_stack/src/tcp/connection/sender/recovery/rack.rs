//! RACK loss detection (RFC 8985 §6): a segment is lost if one sent sufficiently later has been
//! delivered.

use smoltcp::time::{Duration, Instant};

use super::rtt::RttEstimator;
use super::scoreboard::{Scoreboard, SentRecord};
use crate::segment::Position;

/// For how many recoveries an enlarged reordering window is kept.
const REO_WND_PERSIST: u8 = 16;

#[derive(Default)]
pub(super) struct Rack {
    /// RACK.xmit_ts, RACK.end_seq and RACK.rtt, of the last-sent segment that was delivered.
    latest: Option<((Instant, Position), Duration)>,
    /// RACK.fack: the highest position delivered.
    fack: Position,
    reordering_seen: bool,
    /// How many quarters of the minimum RTT are added to the reordering window.
    reo_wnd_steps: u8,
    recoveries_left: u8,
    /// The window grows at most once per round trip: not again until this position is acknowledged.
    dsack_round_end: Position,
}

impl Rack {
    /// Handles a newly delivered record. The records of one ACK must come in sequence order.
    pub(super) fn on_delivered(&mut self, now: Instant, record: &SentRecord, min_rtt: Duration) {
        self.reordering_seen |= record.end < self.fack && !record.retransmitted;
        self.fack = self.fack.max(record.end);
        let (order, rtt) = ((record.sent_at, record.end), now - record.sent_at);
        // An ACK within the minimum RTT of a retransmission is for the original transmission.
        if !(record.retransmitted && rtt < min_rtt)
            && self.latest.is_none_or(|(latest, _)| order > latest)
        {
            self.latest = Some((order, rtt));
        }
    }

    /// Enlarges the reordering window after a D-SACK for a retransmission.
    pub(super) fn on_spurious_retransmit(&mut self, scoreboard: &Scoreboard) {
        self.reordering_seen = true;
        if scoreboard.snd_una >= self.dsack_round_end {
            self.reo_wnd_steps = self.reo_wnd_steps.saturating_add(1);
            (self.dsack_round_end, self.recoveries_left) = (scoreboard.snd_nxt, REO_WND_PERSIST);
        }
    }

    pub(super) fn on_recovery_finished(&mut self) {
        self.recoveries_left = self.recoveries_left.saturating_sub(1);
        if self.recoveries_left == 0 {
            self.reo_wnd_steps = 0;
        }
    }

    /// RACK.reo_wnd. It is zero if loss is likely and no reordering has ever been seen.
    pub(super) fn reordering_window(&self, rtt: &RttEstimator, is_loss_likely: bool) -> Duration {
        match rtt.srtt() {
            Some(srtt) if self.reordering_seen || !is_loss_likely => {
                (rtt.min_rtt() * (u32::from(self.reo_wnd_steps) + 1) / 4).min(srtt)
            }
            _ => Duration::ZERO,
        }
    }

    /// Marks the records that are lost, and calls `lost` for each. Returns the deadline of the
    /// reordering timer.
    pub(super) fn detect_loss(
        &self,
        now: Instant,
        scoreboard: &mut Scoreboard,
        window: Duration,
        mut lost: impl FnMut(&SentRecord),
    ) -> Option<Instant> {
        let ((latest, rtt), mut deadline) = (self.latest?, None);
        scoreboard.mark_lost(|record| {
            if (record.sent_at, record.end) >= latest {
                // Original transmissions are in time order, so the scan can stop at the first that
                // is too recent.
                return record.retransmitted.then_some(false);
            }
            let due = record.sent_at + rtt + window;
            match due <= now {
                true => lost(record),
                false => deadline = deadline.max(Some(due)),
            }
            Some(due <= now)
        });
        deadline
    }
}
