//! Congestion control: the states of recovery and undoing a spurious one (RFC 3708), around a
//! [`Controller`] that sets the window and the pacing rate.

mod bbr;
mod controller;
mod cubic;
mod hystart;
mod loss_based;

use smoltcp::time::Instant;

use crate::options::Algorithm;
use crate::segment::{Position, Span, distance};
pub(super) use controller::{AckSummary, CongestionState, Flight};
use controller::{Controller, initial_window};

/// What tells whether the latest recovery was spurious.
struct Undo {
    /// Covers all of its retransmissions.
    retransmitted: Span,
    /// Retransmitted bytes that no D-SACK has reported yet.
    unconfirmed: usize,
}

pub(crate) struct CongestionControl {
    pub(super) controller: Box<dyn Controller>,
    pub(super) state: CongestionState,
    /// Recovery ends when this position is acknowledged. It is -1 before the first loss.
    pub(super) recovery_point: Position,
    undo: Option<Undo>,
    /// ECN echoes count again once more than this is acknowledged.
    echo_point: Position,
    /// Whether the next new data must tell the peer that we have reacted to congestion.
    pub(crate) owes_cwr: bool,
}

impl CongestionControl {
    pub(super) fn new(now: Instant, algorithm: Algorithm, mss: usize, syn_timeouts: u8) -> Self {
        let cwnd = if syn_timeouts > 1 {
            mss
        } else {
            initial_window(mss)
        };
        Self {
            controller: match algorithm {
                Algorithm::Cubic => Box::new(loss_based::LossBased::new(cwnd)),
                Algorithm::Bbr => Box::new(bbr::Bbr::new(now, cwnd)),
            },
            state: CongestionState::Open,
            recovery_point: -1,
            undo: None,
            echo_point: 0,
            owes_cwr: false,
        }
    }

    pub(crate) fn cwnd(&self) -> usize {
        self.controller.cwnd()
    }

    pub(super) fn has_seen_loss(&self) -> bool {
        self.recovery_point >= 0
    }

    pub(super) fn on_sent(&mut self, range: &Span, is_retransmission: bool, flight: Flight) {
        let len = distance(range.start, range.end);
        if is_retransmission
            && self.state != CongestionState::Open
            && let Some(undo) = &mut self.undo
        {
            undo.unconfirmed += len;
            undo.retransmitted.end = undo.retransmitted.end.max(range.end);
        }
        self.controller.on_sent(len, flight);
    }

    /// Ends recovery if the recovery point is acknowledged, and returns whether it did.
    pub(super) fn finish_recovery(&mut self, snd_una: Position) -> bool {
        let is_over = self.state != CongestionState::Open && snd_una >= self.recovery_point;
        if is_over {
            self.controller.on_recovery_finished(self.state);
            self.state = CongestionState::Open;
        }
        is_over
    }

    fn enter(&mut self, state: CongestionState, flight: Flight) {
        if self.state == CongestionState::Open {
            self.undo = Some(Undo {
                retransmitted: flight.snd_una..flight.snd_una,
                unconfirmed: 0,
            });
            self.controller.on_loss(flight);
        }
        (self.state, self.recovery_point) = (state, flight.snd_nxt);
        (self.echo_point, self.owes_cwr) = (flight.snd_nxt, true);
    }

    pub(super) fn on_rto(&mut self, flight: Flight) {
        self.enter(CongestionState::Loss, flight);
        self.controller.on_rto(flight);
    }

    pub(super) fn on_tlp_recovery(&mut self, flight: Flight) {
        self.controller.reduce(flight);
        self.undo = None;
    }

    pub(super) fn on_ecn_echo(&mut self, flight: Flight) {
        if flight.snd_una > self.echo_point {
            self.controller.on_ecn_echo(flight);
            (self.echo_point, self.owes_cwr, self.undo) = (flight.snd_nxt, true, None);
        }
    }

    /// Handles a D-SACK. Returns `None` unless `range` was retransmitted in the latest recovery,
    /// and `Some(true)` if all its retransmissions have proved spurious and cwnd is restored.
    pub(super) fn on_dsack(&mut self, range: &Span) -> Option<bool> {
        let undo = self.undo.as_mut().filter(|undo| {
            undo.retransmitted.start <= range.start && range.end <= undo.retransmitted.end
        })?;
        let len = distance(range.start, range.end);
        undo.unconfirmed = undo.unconfirmed.saturating_sub(len);
        let is_undone = self.undo.take_if(|undo| undo.unconfirmed == 0).is_some();
        if is_undone {
            self.controller.undo();
            self.state = CongestionState::Open;
        }
        Some(is_undone)
    }

    /// Enters recovery on a loss, and sets cwnd.
    pub(super) fn update(&mut self, now: Instant, ack: &AckSummary, flight: Flight) {
        if ack.loss && self.state == CongestionState::Open {
            self.enter(CongestionState::Recovery, flight);
        }
        self.controller.on_ack(now, ack, flight, self.state);
    }
}
