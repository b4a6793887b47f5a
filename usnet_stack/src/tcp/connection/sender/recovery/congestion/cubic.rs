//! CUBIC congestion avoidance (RFC 9438). All windows are in bytes.

use smoltcp::time::Duration;

const C: f64 = 0.4;
const BETA: f64 = 0.7;
/// The additive increase that makes the Reno-friendly estimate as fast as Reno (§4.3).
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cubic {
    pub(super) cwnd: f64,
    pub(super) ssthresh: f64,
    /// cwnd at the last loss.
    cwnd_prior: f64,
    /// The plateau of the cubic curve.
    w_max: f64,
    epoch: Option<Epoch>,
}

/// One period of congestion avoidance.
#[derive(Clone, Copy, Debug)]
struct Epoch {
    /// t - K in seconds: negative until the curve reaches `w_max`.
    time: f64,
    /// The window that Reno would have.
    w_est: f64,
}

fn seconds(duration: Duration) -> f64 {
    duration.total_micros() as f64 / 1e6
}

impl Cubic {
    pub(super) fn new(cwnd: usize) -> Self {
        Self {
            cwnd: cwnd as f64,
            ssthresh: f64::INFINITY,
            ..Self::default()
        }
    }

    pub(super) fn is_in_slow_start(&self) -> bool {
        self.cwnd < self.ssthresh
    }

    /// Grows cwnd for `delivered` bytes. `elapsed` is the time since the previous ACK; time in
    /// which cwnd was not the limit does not count (§5.8).
    pub(super) fn grow(&mut self, delivered: f64, elapsed: Duration, rtt: Duration, mss: f64) {
        let cwnd = self.cwnd;
        if let Some(epoch) = &mut self.epoch {
            epoch.time += seconds(elapsed);
        }
        let epoch = self.epoch.get_or_insert_with(|| {
            self.w_max = self.w_max.max(cwnd);
            let time = -((self.w_max - cwnd) / mss / C).cbrt();
            Epoch { time, w_est: cwnd }
        });
        let share = (delivered / cwnd).min(1.0);
        let is_below_prior = epoch.w_est < self.cwnd_prior;
        epoch.w_est += share * mss * if is_below_prior { ALPHA } else { 1.0 };
        let curve = |time: f64| C * time.powi(3) * mss + self.w_max;
        self.cwnd = if curve(epoch.time) < epoch.w_est {
            cwnd.max(epoch.w_est)
        } else {
            let target = curve(epoch.time + seconds(rtt)).clamp(cwnd, 1.5 * cwnd);
            cwnd + (target - cwnd) * share
        };
    }

    /// Sets ssthresh after a loss. The caller reduces cwnd.
    pub(super) fn on_loss(&mut self, mss: f64) {
        // Fast convergence (§4.7): release bandwidth if the loss came below the previous plateau.
        self.w_max = match self.cwnd < self.w_max {
            true => self.cwnd * (1.0 + BETA) / 2.0,
            false => self.cwnd,
        };
        self.ssthresh = (self.cwnd * BETA).max(2.0 * mss);
        (self.cwnd_prior, self.epoch) = (self.cwnd, None);
    }

    /// Restarts slow start from `cwnd`, and forgets the curve (§4.8).
    pub(super) fn restart(&mut self, cwnd: f64) {
        (self.cwnd, self.w_max, self.epoch) = (cwnd, 0.0, None);
    }
}
