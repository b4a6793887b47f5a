//! Congestion control: slow start, proportional rate reduction (PRR, RFC 6937), and undoing a
//! spurious recovery (RFC 3708).

use std::ops::Range;

use smoltcp::time::{Duration, Instant};

use super::cubic::Cubic;
use super::hystart::HyStart;
use super::rtt::RttEstimator;
use super::scoreboard::Scoreboard;
use crate::segment::{Position, distance};

/// What an ACK, or the reordering timer, has revealed.
#[derive(Default)]
pub(super) struct AckSummary {
    /// Bytes newly acknowledged, cumulatively or by SACK.
    pub(super) delivered: usize,
    /// How far SND.UNA advanced.
    pub(super) advanced: usize,
    pub(super) rtt: Option<Duration>,
    /// Whether more data was marked lost.
    pub(super) loss: bool,
}

/// As Linux's `tcp_ca_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CongestionState {
    Open,
    /// Fast recovery, with PRR's RecoverFS, prr_delivered and prr_out.
    Recovery {
        recover_fs: usize,
        delivered: usize,
        sent: usize,
    },
    /// Retransmitting everything after an RTO.
    Loss,
}

/// What is needed to undo the latest cwnd reduction.
struct Undo {
    cubic: Cubic,
    /// Covers all retransmissions since the reduction.
    retransmitted: Range<Position>,
    /// Retransmitted bytes that no D-SACK has reported yet.
    unconfirmed: usize,
}

pub(super) struct CongestionControl {
    cubic: Cubic,
    hystart: HyStart,
    state: CongestionState,
    /// Recovery ends when this position is acknowledged. It is -1 before the first loss.
    recovery_point: Position,
    undo: Option<Undo>,
    /// Data before this position was sent while cwnd was the limit. Only its ACKs grow cwnd
    /// (RFC 9438 §5.8).
    cwnd_limited_until: Position,
    /// Slow start grows cwnd to at most twice this.
    max_in_flight: usize,
    /// When the last ACK arrived, or sending resumed.
    last_activity: Instant,
}

/// RFC 6928 §2.
fn initial_window(mss: usize) -> usize {
    (10 * mss).min((2 * mss).max(14_600))
}

impl CongestionControl {
    pub(super) fn new(mss: usize, syn_timeouts: u8) -> Self {
        Self {
            cubic: Cubic::new(if syn_timeouts > 1 {
                mss
            } else {
                initial_window(mss)
            }),
            hystart: HyStart::default(),
            state: CongestionState::Open,
            recovery_point: -1,
            undo: None,
            cwnd_limited_until: 0,
            max_in_flight: 0,
            last_activity: Instant::ZERO,
        }
    }

    pub(super) fn state(&self) -> CongestionState {
        self.state
    }

    pub(super) fn cwnd(&self) -> usize {
        self.cubic.cwnd as usize
    }

    pub(super) fn has_seen_loss(&self) -> bool {
        self.recovery_point >= 0
    }

    /// Whether SND.UNA is beyond all that was sent before the last loss (RFC 6582 §3.2).
    pub(super) fn is_past_recovery_point(&self, scoreboard: &Scoreboard) -> bool {
        scoreboard.snd_una() > self.recovery_point
    }

    pub(super) fn on_sent(
        &mut self,
        scoreboard: &Scoreboard,
        range: &Range<Position>,
        retransmitted: bool,
        in_flight: usize,
        mss: usize,
    ) {
        let len = distance(range.start, range.end);
        if let CongestionState::Recovery { sent, .. } = &mut self.state {
            *sent += len;
        }
        if let Some(undo) = self
            .undo
            .as_mut()
            .filter(|_| retransmitted && self.state != CongestionState::Open)
        {
            undo.unconfirmed += len;
            undo.retransmitted.end = undo.retransmitted.end.max(range.end);
        }
        self.max_in_flight = self.max_in_flight.max(in_flight);
        let headroom = if self.cubic.is_in_slow_start() {
            in_flight.max(mss)
        } else {
            mss
        };
        if in_flight + headroom > self.cwnd() {
            self.cwnd_limited_until = scoreboard.snd_nxt();
        }
    }

    /// Halves cwnd for each RTO that the sender was idle (RFC 2861 §3).
    pub(super) fn restart_after_idle(&mut self, now: Instant, rto: Duration, mss: usize) {
        let halvings = (now - self.last_activity).total_micros() / rto.total_micros();
        let cwnd = (self.cwnd() >> halvings.min(31)).max(initial_window(mss));
        if halvings > 0 && cwnd < self.cwnd() {
            self.cubic.ssthresh = self.cubic.ssthresh.max(0.75 * self.cubic.cwnd);
            self.cubic.restart(cwnd as f64);
        }
        self.last_activity = now;
    }

    /// Ends recovery if the recovery point is acknowledged, and returns whether it did.
    pub(super) fn finish_recovery(&mut self, scoreboard: &Scoreboard) -> bool {
        let finished =
            self.state != CongestionState::Open && scoreboard.snd_una() >= self.recovery_point;
        if finished
            && std::mem::replace(&mut self.state, CongestionState::Open) != CongestionState::Loss
        {
            self.cubic.cwnd = self.cubic.ssthresh;
        }
        finished
    }

    fn on_loss(&mut self, scoreboard: &Scoreboard, mss: usize) {
        if self.state == CongestionState::Open {
            self.undo = Some(Undo {
                cubic: self.cubic,
                retransmitted: scoreboard.snd_una()..scoreboard.snd_una(),
                unconfirmed: 0,
            });
            self.cubic.on_loss(mss as f64);
        }
        self.recovery_point = scoreboard.snd_nxt();
    }

    pub(super) fn on_rto(&mut self, scoreboard: &Scoreboard, mss: usize) {
        self.on_loss(scoreboard, mss);
        self.state = CongestionState::Loss;
        self.cubic.restart(mss as f64);
    }

    /// Reduces cwnd for a loss that a tail loss probe has repaired (RFC 8985 §7.4.2).
    pub(super) fn on_tlp_recovery(&mut self, mss: usize) {
        self.cubic.on_loss(mss as f64);
        (self.cubic.cwnd, self.undo) = (self.cubic.ssthresh, None);
    }

    /// Handles a D-SACK. Returns `None` unless `range` was retransmitted in the latest recovery,
    /// and `Some(true)` if all its retransmissions have proved spurious and cwnd is restored.
    pub(super) fn on_dsack(&mut self, range: &Range<Position>) -> Option<bool> {
        let undo = self.undo.as_mut().filter(|undo| {
            undo.retransmitted.start <= range.start && range.end <= undo.retransmitted.end
        })?;
        undo.unconfirmed = undo
            .unconfirmed
            .saturating_sub(distance(range.start, range.end));
        let undone = self.undo.take_if(|undo| undo.unconfirmed == 0);
        if let Some(Undo { cubic, .. }) = undone {
            (self.cubic, self.state) = (cubic, CongestionState::Open);
        }
        Some(undone.is_some())
    }

    /// Enters recovery on a loss, and sets cwnd.
    pub(super) fn update(
        &mut self,
        now: Instant,
        summary: &AckSummary,
        scoreboard: &Scoreboard,
        rtt: &RttEstimator,
        in_flight: usize,
        mss: usize,
    ) {
        let elapsed = now - std::mem::replace(&mut self.last_activity, now);
        if summary.loss && self.state == CongestionState::Open {
            self.on_loss(scoreboard, mss);
            self.state = CongestionState::Recovery {
                recover_fs: scoreboard.outstanding(),
                delivered: 0,
                sent: 0,
            };
        }
        if let CongestionState::Recovery {
            recover_fs,
            delivered,
            sent,
        } = &mut self.state
        {
            *delivered += summary.delivered;
            let ssthresh = self.cubic.ssthresh as usize;
            let allowed = if in_flight > ssthresh {
                let share = *delivered as f64 * self.cubic.ssthresh / *recover_fs as f64;
                (share.ceil() as usize).saturating_sub(*sent)
            } else {
                let growth = if summary.advanced > 0 && !summary.loss {
                    mss
                } else {
                    0
                };
                (delivered.saturating_sub(*sent).max(summary.delivered) + growth)
                    .min(ssthresh - in_flight)
            };
            // The fast retransmit itself is always allowed.
            let minimum = if *sent == 0 { mss } else { 0 };
            self.cubic.cwnd = (in_flight + allowed.max(minimum)) as f64;
            return;
        }
        if scoreboard.snd_una() - (summary.advanced as Position) < self.cwnd_limited_until {
            self.grow(summary, scoreboard, rtt, elapsed, mss);
        }
    }

    /// Grows cwnd by slow start up to ssthresh, and by CUBIC beyond it.
    fn grow(
        &mut self,
        summary: &AckSummary,
        scoreboard: &Scoreboard,
        rtt: &RttEstimator,
        elapsed: Duration,
        mss: usize,
    ) {
        let (mut delivered, cubic) = (summary.delivered as f64, &mut self.cubic);
        let mut growth = 1.0;
        if cubic.ssthresh.is_infinite() {
            match self.hystart.growth(scoreboard, summary.rtt) {
                Some(allowed) => growth = allowed,
                None => cubic.ssthresh = cubic.cwnd,
            }
        }
        if cubic.is_in_slow_start() {
            let used = delivered.min(cubic.ssthresh - cubic.cwnd);
            let max_growth = (2.0 * self.max_in_flight as f64 - cubic.cwnd).max(0.0);
            cubic.cwnd += (used * growth).min(max_growth);
            delivered -= used;
        }
        if delivered > 0.0 {
            cubic.grow(
                delivered,
                elapsed,
                rtt.srtt().unwrap_or_default(),
                mss as f64,
            );
        }
    }
}
