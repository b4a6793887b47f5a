//! BBR, version 1, as in Linux: it paces at the bottleneck's measured rate, and keeps about twice the
//! bandwidth-delay product (BDP) in flight. It does not slow down for random loss or ECN.

use smoltcp::time::{Duration, Instant};

use super::controller::{AckSummary, CongestionState, Controller, Flight, initial_window};
use crate::segment::MAX_PAYLOAD;
use crate::tcp::connection::sender::recovery::delivery_rate::RateSample;
use crate::tcp::connection::sender::recovery::pacer::burst_len;

/// 2 / ln 2, which doubles the delivery rate in each round trip.
const STARTUP_GAIN: f64 = 2.885;
const CWND_GAIN: f64 = 2.0;
/// The pacing gain in each phase of [`Mode::ProbeBandwidth`].
const CYCLE: [f64; 8] = [1.25, 0.75, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];
/// Pacing stays this far below the estimate, so that the queue drains.
const PACING_MARGIN: f64 = 0.99;
/// The bandwidth is the highest rate in so many round trips.
const BANDWIDTH_ROUNDS: usize = 10;
/// Startup ends after three round trips in which the bandwidth has grown by less than a quarter.
const FULL_GROWTH: f64 = 1.25;
const FULL_ROUNDS: u8 = 3;
const MIN_RTT_LIFETIME: Duration = Duration::from_secs(10);
const PROBE_RTT_TIME: Duration = Duration::from_millis(200);
const MIN_CWND_SEGMENTS: usize = 4;
/// The allowance for ACKs that come in bursts covers at most this time, in seconds.
const MAX_BURST_TIME: f64 = 0.1;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Startup,
    /// Empties the queue that startup has built.
    Drain,
    /// The phase of [`CYCLE`], and when it began.
    ProbeBandwidth(usize, Instant),
    /// Sends almost nothing, to measure the RTT without a queue. It has an end once the flight has shrunk.
    ProbeRtt(Option<Instant>),
}

pub(super) struct Bbr {
    mode: Mode,
    cwnd: usize,
    /// What to restore after recovery or [`Mode::ProbeRtt`].
    prior_cwnd: usize,
    /// Zero before the first RTT sample.
    pacing_rate: f64,
    /// The highest delivery rate, and the largest burst of ACKs, in each of the latest round trips.
    rates: [f32; BANDWIDTH_ROUNDS],
    bursts: [u32; BANDWIDTH_ROUNDS],
    round: usize,
    /// All bytes delivered, and that count when the current round trip began.
    delivered: u64,
    round_start: u64,
    /// Samples for data that was sent before so much was delivered are too low, because of ProbeRtt.
    self_limited_until: u64,
    min_rtt: Option<Duration>,
    min_rtt_at: Instant,
    /// The bandwidth at its last large growth, and the round trips since.
    plateau: (f64, u8),
    /// Since when ACKs have come faster than the bandwidth, and for how many bytes.
    burst: (Instant, usize),
    /// In the first round trip of recovery, only as much is sent as is delivered.
    is_conserving: bool,
    is_restarting: bool,
}

fn seconds(duration: Duration) -> f64 {
    duration.total_micros() as f64 / 1e6
}

impl Bbr {
    pub(super) fn new(now: Instant, cwnd: usize) -> Self {
        Self {
            mode: Mode::Startup,
            cwnd,
            prior_cwnd: 0,
            pacing_rate: 0.0,
            rates: [0.0; _],
            bursts: [0; _],
            round: 0,
            delivered: 0,
            round_start: 0,
            self_limited_until: 0,
            min_rtt: None,
            min_rtt_at: now,
            plateau: (0.0, 0),
            burst: (now, 0),
            is_conserving: false,
            is_restarting: false,
        }
    }

    fn bandwidth(&self) -> f64 {
        self.rates.into_iter().fold(0.0, f32::max).into()
    }

    fn is_pipe_full(&self) -> bool {
        self.plateau.1 >= FULL_ROUNDS
    }

    /// `gain` times the BDP, plus what three offloaded segments on their way need.
    fn flight_for(&self, gain: f64, bandwidth: f64, mss: usize) -> usize {
        let quantum =
            burst_len(bandwidth, self.min_rtt.unwrap_or(MIN_RTT_LIFETIME), mss).min(MAX_PAYLOAD);
        let bdp = self
            .min_rtt
            .map(|rtt| (gain * bandwidth * seconds(rtt)) as usize);
        bdp.unwrap_or(initial_window(mss)) + 3 * quantum
    }

    /// Takes a sample, and returns whether it begins a round trip.
    fn update_bandwidth(&mut self, sample: &RateSample) -> bool {
        let is_new_round = sample.prior_delivered >= self.round_start;
        if is_new_round {
            (self.round_start, self.is_conserving) = (self.delivered, false);
        }
        let is_limited = sample.is_app_limited || sample.prior_delivered < self.self_limited_until;
        if let Some(rate) = sample
            .rate
            .filter(|&rate| !is_limited || rate >= self.bandwidth())
        {
            if is_new_round {
                self.round = (self.round + 1) % BANDWIDTH_ROUNDS;
                (self.rates[self.round], self.bursts[self.round]) = (0.0, 0);
            }
            self.rates[self.round] = self.rates[self.round].max(rate as f32);
        }
        if is_new_round && !is_limited && !self.is_pipe_full() {
            self.plateau = match self.bandwidth() {
                grown if grown >= self.plateau.0 * FULL_GROWTH => (grown, 0),
                _ => (self.plateau.0, self.plateau.1 + 1),
            };
        }
        is_new_round
    }

    /// Measures how much more is acknowledged at once than the bandwidth explains.
    fn update_burst(&mut self, now: Instant, delivered: usize, bandwidth: f64) {
        let mut expected = (bandwidth * seconds(now - self.burst.0)) as usize;
        if self.burst.1 <= expected {
            (self.burst, expected) = ((now, 0), 0);
        }
        self.burst.1 += delivered;
        let extra = (self.burst.1 - expected).min(self.cwnd) as u32;
        self.bursts[self.round] = self.bursts[self.round].max(extra);
    }

    /// Starts the cycle at an arbitrary phase other than the draining one, so that flows do not probe in step.
    fn probe_bandwidth(&mut self, now: Instant) {
        let phase = (2 + now.total_micros() as usize % (CYCLE.len() - 1)) % CYCLE.len();
        self.mode = Mode::ProbeBandwidth(phase, now);
    }

    fn update_mode(&mut self, now: Instant, ack: &AckSummary, flight: Flight, bandwidth: f64) {
        let target = |gain| self.flight_for(gain, bandwidth, flight.mss);
        match self.mode {
            Mode::Startup if self.is_pipe_full() => self.mode = Mode::Drain,
            Mode::Drain if flight.size <= target(1.0) => self.probe_bandwidth(now),
            Mode::ProbeBandwidth(phase, since) => {
                let has_lasted = self.min_rtt.is_some_and(|rtt| now > since + rtt);
                let before = flight.size + ack.delivered;
                let is_over = match CYCLE[phase] {
                    1.0 => has_lasted,
                    gain @ 1.0.. => has_lasted && (ack.loss || before >= target(gain)),
                    _ => has_lasted || before <= target(1.0),
                };
                if is_over {
                    self.mode = Mode::ProbeBandwidth((phase + 1) % CYCLE.len(), now);
                }
            }
            _ => {}
        }
    }

    fn update_min_rtt(
        &mut self,
        now: Instant,
        ack: &AckSummary,
        flight: Flight,
        is_new_round: bool,
    ) {
        let has_expired = now > self.min_rtt_at + MIN_RTT_LIFETIME;
        if ack
            .rtt
            .is_some_and(|rtt| has_expired || self.min_rtt.is_none_or(|min| rtt < min))
        {
            (self.min_rtt, self.min_rtt_at) = (ack.rtt, now);
        }
        // After an idle time there is no queue to drain.
        if has_expired && !self.is_restarting && !matches!(self.mode, Mode::ProbeRtt(_)) {
            (self.mode, self.prior_cwnd) = (Mode::ProbeRtt(None), self.prior_cwnd.max(self.cwnd));
        }
        self.is_restarting &= ack.delivered == 0;
        let Mode::ProbeRtt(end) = self.mode else {
            return;
        };
        self.self_limited_until = self.delivered + flight.size as u64 + 1;
        if end.is_none() && flight.size <= MIN_CWND_SEGMENTS * flight.mss {
            (self.mode, self.round_start) =
                (Mode::ProbeRtt(Some(now + PROBE_RTT_TIME)), self.delivered);
        } else if is_new_round {
            self.finish_probe_rtt(now);
        }
    }

    fn finish_probe_rtt(&mut self, now: Instant) {
        if matches!(self.mode, Mode::ProbeRtt(Some(end)) if now >= end) {
            (self.mode, self.min_rtt_at) = (Mode::Startup, now);
            self.restore_cwnd();
            if self.is_pipe_full() {
                self.probe_bandwidth(now);
            }
        }
    }

    fn restore_cwnd(&mut self) {
        self.cwnd = self.cwnd.max(std::mem::take(&mut self.prior_cwnd));
        self.is_conserving = false;
    }

    fn update_pacing_rate(&mut self, bandwidth: f64, srtt: Duration) {
        let gain = match self.mode {
            Mode::Startup => STARTUP_GAIN,
            Mode::Drain => 1.0 / STARTUP_GAIN,
            Mode::ProbeBandwidth(phase, _) => CYCLE[phase],
            Mode::ProbeRtt(_) => 1.0,
        };
        let rate = gain * bandwidth * PACING_MARGIN;
        self.pacing_rate = match self.is_pipe_full() {
            true => rate,
            false => rate.max(self.pacing_rate(srtt)),
        };
    }

    fn update_cwnd(&mut self, ack: &AckSummary, flight: Flight, bandwidth: f64) {
        let (mss, is_full) = (flight.mss, self.is_pipe_full());
        let gain = match self.mode {
            Mode::Startup | Mode::Drain => STARTUP_GAIN,
            _ => CWND_GAIN,
        };
        let burst = self
            .bursts
            .into_iter()
            .max()
            .filter(|_| is_full)
            .unwrap_or(0) as usize;
        let target = self.flight_for(gain, bandwidth, mss)
            + burst.min((bandwidth * MAX_BURST_TIME) as usize);
        self.cwnd = match self.cwnd + ack.delivered {
            _ if self.is_conserving => flight.size + ack.delivered.max(mss),
            grown if is_full => grown.min(target),
            grown if self.cwnd < target || self.delivered < initial_window(mss) as u64 => grown,
            _ => self.cwnd,
        };
        let min = MIN_CWND_SEGMENTS * mss;
        self.cwnd = if let Mode::ProbeRtt(_) = self.mode {
            min
        } else {
            self.cwnd.max(min)
        };
    }
}

impl Controller for Bbr {
    fn cwnd(&self) -> usize {
        self.cwnd
    }

    fn pacing_rate(&self, srtt: Duration) -> f64 {
        match self.pacing_rate {
            0.0 => STARTUP_GAIN * self.cwnd as f64 / seconds(srtt).max(1e-6),
            rate => rate,
        }
    }

    fn restart_after_idle(&mut self, now: Instant, _: Duration, _: usize) {
        (self.is_restarting, self.burst) = (true, (now, 0));
        self.finish_probe_rtt(now);
    }

    fn on_loss(&mut self, _: Flight) {
        self.prior_cwnd = self.prior_cwnd.max(self.cwnd);
        (self.is_conserving, self.round_start) = (true, self.delivered);
    }

    fn on_rto(&mut self, flight: Flight) {
        (self.cwnd, self.is_conserving) = (flight.mss, false);
    }

    fn on_recovery_finished(&mut self, _: CongestionState) {
        if !matches!(self.mode, Mode::ProbeRtt(_)) {
            self.restore_cwnd();
        }
    }

    fn undo(&mut self) {
        self.on_recovery_finished(CongestionState::Recovery);
    }

    fn on_ack(&mut self, now: Instant, ack: &AckSummary, flight: Flight, _: CongestionState) {
        self.delivered = ack.rate.map_or(self.delivered, |sample| sample.delivered);
        let is_new_round = ack
            .rate
            .as_ref()
            .is_some_and(|it| self.update_bandwidth(it));
        let bandwidth = self.bandwidth();
        self.update_burst(now, ack.delivered, bandwidth);
        self.update_mode(now, ack, flight, bandwidth);
        self.update_min_rtt(now, ack, flight, is_new_round);
        self.update_pacing_rate(bandwidth, ack.srtt);
        self.update_cwnd(ack, flight, bandwidth);
    }
}
