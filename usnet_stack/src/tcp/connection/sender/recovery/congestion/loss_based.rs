//! The window of CUBIC: slow start, proportional rate reduction (PRR, RFC 6937), and undoing a reduction.

use smoltcp::time::{Duration, Instant};

use super::controller::{AckSummary, CongestionState, Controller, Flight, initial_window};
use super::cubic::Cubic;
use super::hystart::HyStart;
use crate::segment::{Position, distance};

/// The pacing rate as a multiple of cwnd / SRTT, in slow start and after it. Linux uses the same.
const PACING_GAINS: [f64; 2] = [2.0, 1.2];

/// RecoverFS, prr_delivered and prr_out of RFC 6937.
#[derive(Clone, Copy, Debug, Default)]
struct Prr {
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

pub(super) struct LossBased {
    cubic: Cubic,
    /// From before the latest reduction.
    before_loss: Cubic,
    hystart: HyStart,
    prr: Prr,
    /// Data before this position was sent while cwnd was the limit. Only its ACKs grow cwnd
    /// (RFC 9438 §5.8).
    cwnd_limited_until: Position,
    /// The end of the window that an ECN echo has reduced cwnd for. That happens once for each window.
    reduced_until: Position,
    /// Slow start grows cwnd to at most twice this.
    max_in_flight: usize,
    /// When the last ACK arrived, or sending resumed.
    last_activity: Instant,
}

impl Controller for LossBased {
    fn cwnd(&self) -> usize {
        self.cubic.cwnd as usize
    }

    fn pacing_rate(&self, srtt: Duration) -> f64 {
        let gain = PACING_GAINS[usize::from(self.cubic.cwnd >= self.cubic.ssthresh / 2.0)];
        gain * self.cubic.cwnd * 1e6 / srtt.total_micros().max(1) as f64
    }

    fn on_sent(&mut self, len: usize, flight: Flight) {
        self.prr.sent += len;
        self.max_in_flight = self.max_in_flight.max(flight.size);
        let headroom = match self.cubic.is_in_slow_start() {
            true => flight.size.max(flight.mss),
            false => flight.mss,
        };
        if flight.size + headroom > self.cwnd() {
            self.cwnd_limited_until = flight.snd_nxt;
        }
    }

    /// The window would have filled without pacing.
    fn on_paced(&mut self, flight: Flight) {
        self.cwnd_limited_until = flight.snd_nxt;
    }

    /// Halves cwnd for each RTO that the sender was idle (RFC 2861 §3).
    fn restart_after_idle(&mut self, now: Instant, rto: Duration, mss: usize) {
        let halvings = (now - self.last_activity).total_micros() / rto.total_micros();
        let cwnd = (self.cwnd() >> halvings.min(31)).max(initial_window(mss));
        if halvings > 0 && cwnd < self.cwnd() {
            self.cubic.ssthresh = self.cubic.ssthresh.max(0.75 * self.cubic.cwnd);
            self.cubic.restart(cwnd as f64);
        }
        self.last_activity = now;
    }

    fn on_loss(&mut self, flight: Flight) {
        self.before_loss = self.cubic;
        if flight.snd_una >= self.reduced_until {
            self.cubic.on_loss(flight.mss as f64);
        }
        self.prr = Prr {
            recover_fs: distance(flight.snd_una, flight.snd_nxt),
            ..Prr::default()
        };
    }

    fn on_rto(&mut self, flight: Flight) {
        self.cubic.restart(flight.mss as f64);
    }

    fn on_recovery_finished(&mut self, state: CongestionState) {
        if state == CongestionState::Recovery {
            self.cubic.cwnd = self.cubic.ssthresh;
        }
    }

    fn undo(&mut self) {
        self.cubic = self.before_loss;
    }

    fn reduce(&mut self, flight: Flight) {
        self.cubic.on_loss(flight.mss as f64);
        self.cubic.cwnd = self.cubic.ssthresh;
    }

    fn on_ecn_echo(&mut self, flight: Flight) {
        self.reduce(flight);
        self.reduced_until = flight.snd_nxt;
    }

    fn on_ack(&mut self, now: Instant, ack: &AckSummary, flight: Flight, state: CongestionState) {
        let elapsed = now - std::mem::replace(&mut self.last_activity, now);
        let oldest = flight.snd_una - ack.advanced as Position;
        if state == CongestionState::Recovery {
            self.cubic.cwnd =
                (flight.size + self.prr.on_ack(ack, flight, self.cubic.ssthresh)) as f64;
        } else if (self.reduced_until..self.cwnd_limited_until).contains(&oldest)
            && let delivered = self.slow_start(ack, flight)
            && delivered > 0.0
        {
            self.cubic
                .grow(delivered, elapsed, ack.srtt, flight.mss as f64);
        }
    }
}

impl LossBased {
    pub(super) fn new(cwnd: usize) -> Self {
        Self {
            cubic: Cubic::new(cwnd),
            before_loss: Cubic::new(cwnd),
            hystart: HyStart::default(),
            prr: Prr::default(),
            cwnd_limited_until: 0,
            reduced_until: 0,
            max_in_flight: 0,
            last_activity: Instant::ZERO,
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
