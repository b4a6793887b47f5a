//! Congestion control: slow start, proportional rate reduction (PRR, RFC 6937), and undoing a
//! spurious recovery (RFC 3708).

use smoltcp::time::{Duration, Instant};

use super::cubic::Cubic;
use super::hystart::HyStart;
use crate::segment::{Position, Span, distance};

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

/// What is outstanding.
#[derive(Clone, Copy)]
pub(super) struct Flight {
    pub(super) snd_una: Position,
    pub(super) snd_nxt: Position,
    /// The bytes that are still in the network: "pipe" of RFC 6675.
    pub(super) size: usize,
    pub(super) mss: usize,
}

/// As Linux's `tcp_ca_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CongestionState {
    Open,
    Recovery(Prr),
    /// Retransmitting everything after an RTO.
    Loss,
}

/// RecoverFS, prr_delivered and prr_out of RFC 6937.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Prr {
    recover_fs: usize,
    delivered: usize,
    sent: usize,
}

impl Prr {
    /// How many bytes may be sent in response to `ack`.
    fn on_ack(&mut self, ack: &AckSummary, flight: Flight, ssthresh: f64) -> usize {
        self.delivered += ack.delivered;
        let allowed = if flight.size > ssthresh as usize {
            let share = self.delivered as f64 * ssthresh / self.recover_fs as f64;
            (share.ceil() as usize).saturating_sub(self.sent)
        } else {
            let growth = flight.mss * usize::from(ack.advanced > 0 && !ack.loss);
            let limit = self.delivered.saturating_sub(self.sent).max(ack.delivered) + growth;
            limit.min(ssthresh as usize - flight.size)
        };
        // The fast retransmit itself is always allowed.
        allowed.max(if self.sent == 0 { flight.mss } else { 0 })
    }
}

/// What is needed to undo the latest cwnd reduction.
struct Undo {
    cubic: Cubic,
    /// Covers all retransmissions since the reduction.
    retransmitted: Span,
    /// Retransmitted bytes that no D-SACK has reported yet.
    unconfirmed: usize,
}

pub(crate) struct CongestionControl {
    cubic: Cubic,
    hystart: HyStart,
    pub(super) state: CongestionState,
    /// Recovery ends when this position is acknowledged. It is -1 before the first loss.
    pub(super) recovery_point: Position,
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
        let cwnd = initial_window(mss);
        Self {
            cubic: Cubic::new(if syn_timeouts > 1 { mss } else { cwnd }),
            hystart: HyStart::default(),
            state: CongestionState::Open,
            recovery_point: -1,
            undo: None,
            cwnd_limited_until: 0,
            max_in_flight: 0,
            last_activity: Instant::ZERO,
        }
    }

    pub(crate) fn cwnd(&self) -> usize {
        self.cubic.cwnd as usize
    }

    pub(super) fn has_seen_loss(&self) -> bool {
        self.recovery_point >= 0
    }

    pub(super) fn on_sent(&mut self, range: &Span, is_retransmission: bool, flight: Flight) {
        let len = distance(range.start, range.end);
        if let CongestionState::Recovery(prr) = &mut self.state {
            prr.sent += len;
        }
        if is_retransmission
            && self.state != CongestionState::Open
            && let Some(undo) = &mut self.undo
        {
            undo.unconfirmed += len;
            undo.retransmitted.end = undo.retransmitted.end.max(range.end);
        }
        self.max_in_flight = self.max_in_flight.max(flight.size);
        let headroom = match self.cubic.is_in_slow_start() {
            true => flight.size.max(flight.mss),
            false => flight.mss,
        };
        if flight.size + headroom > self.cwnd() {
            self.cwnd_limited_until = flight.snd_nxt;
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
    pub(super) fn finish_recovery(&mut self, snd_una: Position) -> bool {
        match self.state {
            _ if snd_una < self.recovery_point => return false,
            CongestionState::Open => return false,
            CongestionState::Recovery(_) => self.cubic.cwnd = self.cubic.ssthresh,
            CongestionState::Loss => {}
        }
        self.state = CongestionState::Open;
        true
    }

    fn on_loss(&mut self, flight: Flight) {
        if self.state == CongestionState::Open {
            self.undo = Some(Undo {
                cubic: self.cubic,
                retransmitted: flight.snd_una..flight.snd_una,
                unconfirmed: 0,
            });
            self.cubic.on_loss(flight.mss as f64);
        }
        self.recovery_point = flight.snd_nxt;
    }

    pub(super) fn on_rto(&mut self, flight: Flight) {
        self.on_loss(flight);
        self.state = CongestionState::Loss;
        self.cubic.restart(flight.mss as f64);
    }

    /// Reduces cwnd for a loss that a tail loss probe has repaired (RFC 8985 §7.4.2).
    pub(super) fn on_tlp_recovery(&mut self, mss: usize) {
        self.cubic.on_loss(mss as f64);
        (self.cubic.cwnd, self.undo) = (self.cubic.ssthresh, None);
    }

    /// Handles a D-SACK. Returns `None` unless `range` was retransmitted in the latest recovery,
    /// and `Some(true)` if all its retransmissions have proved spurious and cwnd is restored.
    pub(super) fn on_dsack(&mut self, range: &Span) -> Option<bool> {
        let undo = self.undo.as_mut().filter(|undo| {
            undo.retransmitted.start <= range.start && range.end <= undo.retransmitted.end
        })?;
        let len = distance(range.start, range.end);
        undo.unconfirmed = undo.unconfirmed.saturating_sub(len);
        let undone = self.undo.take_if(|undo| undo.unconfirmed == 0);
        if let Some(Undo { cubic, .. }) = undone {
            (self.cubic, self.state) = (cubic, CongestionState::Open);
        }
        Some(undone.is_some())
    }

    /// Enters recovery on a loss, and sets cwnd.
    pub(super) fn update(&mut self, now: Instant, ack: AckSummary, flight: Flight, srtt: Duration) {
        let elapsed = now - std::mem::replace(&mut self.last_activity, now);
        if ack.loss && self.state == CongestionState::Open {
            self.on_loss(flight);
            self.state = CongestionState::Recovery(Prr {
                recover_fs: distance(flight.snd_una, flight.snd_nxt),
                ..Prr::default()
            });
        }
        if let CongestionState::Recovery(prr) = &mut self.state {
            self.cubic.cwnd = (flight.size + prr.on_ack(&ack, flight, self.cubic.ssthresh)) as f64;
        } else if flight.snd_una - (ack.advanced as Position) < self.cwnd_limited_until
            && let delivered = self.slow_start(&ack, flight)
            && delivered > 0.0
        {
            self.cubic.grow(delivered, elapsed, srtt, flight.mss as f64);
        }
    }

    /// Grows cwnd up to ssthresh, and returns the delivered bytes that are left for CUBIC.
    fn slow_start(&mut self, ack: &AckSummary, flight: Flight) -> f64 {
        let (delivered, cubic, mut growth) = (ack.delivered as f64, &mut self.cubic, 1.0);
        if cubic.ssthresh.is_infinite() {
            match self.hystart.growth(flight.snd_una..flight.snd_nxt, ack.rtt) {
                Some(allowed) => growth = allowed,
                None => cubic.ssthresh = cubic.cwnd,
            }
        }
        if !cubic.is_in_slow_start() {
            return delivered;
        }
        let used = delivered.min(cubic.ssthresh - cubic.cwnd);
        let max_growth = (2.0 * self.max_in_flight as f64 - cubic.cwnd).max(0.0);
        cubic.cwnd += (used * growth).min(max_growth);
        delivered - used
    }
}
