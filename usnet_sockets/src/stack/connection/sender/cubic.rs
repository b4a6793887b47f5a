//! How the congestion window grows and shrinks: CUBIC (RFC 9438). All windows are in bytes.

use smoltcp::time::Duration;

const C: f64 = 0.4;
const BETA: f64 = 0.7;
/// What Reno must add each round trip to be as fast with this `BETA` (§4.3).
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

#[derive(Clone, Copy, Debug)]
pub(super) struct Cubic {
    pub(super) window: f64,
    /// Where slow start ends.
    pub(super) threshold: f64,
    /// The window at the last loss, and the one that the curve aims for.
    prior: f64,
    plateau: f64,
    epoch: Option<Epoch>,
}

/// One stretch of congestion avoidance.
#[derive(Clone, Copy, Debug)]
struct Epoch {
    /// Seconds since the curve was at its plateau, and so negative at first.
    time: f64,
    /// The window that Reno would have.
    reno: f64,
}

fn seconds(duration: Duration) -> f64 {
    duration.total_micros() as f64 / 1e6
}

impl Cubic {
    pub(super) fn new(window: usize) -> Self {
        Self {
            window: window as f64,
            threshold: f64::INFINITY,
            prior: 0.0,
            plateau: 0.0,
            epoch: None,
        }
    }

    pub(super) fn is_in_slow_start(&self) -> bool {
        self.window < self.threshold
    }

    /// Avoids congestion for `delivered` bytes, after the window has been full for `elapsed` more.
    pub(super) fn grow(
        &mut self,
        delivered: f64,
        elapsed: Duration,
        round_trip: Duration,
        mss: f64,
    ) {
        let window = self.window;
        let epoch = match &mut self.epoch {
            Some(epoch) => {
                epoch.time += seconds(elapsed);
                epoch
            }
            None => {
                self.plateau = self.plateau.max(window);
                self.epoch.insert(Epoch {
                    time: -((self.plateau - window) / mss / C).cbrt(),
                    reno: window,
                })
            }
        };
        let share = (delivered / window).min(1.0);
        epoch.reno += share * mss * if epoch.reno < self.prior { ALPHA } else { 1.0 };
        let curve = |time: f64| C * time.powi(3) * mss + self.plateau;
        self.window = if curve(epoch.time) < epoch.reno {
            window.max(epoch.reno)
        } else {
            let target = curve(epoch.time + seconds(round_trip)).clamp(window, 1.5 * window);
            window + (target - window) * share
        };
    }

    /// Sets the threshold after a loss. Bringing the window down to it is the caller's.
    pub(super) fn note_loss(&mut self, mss: f64) {
        // A flow that lost sooner than before leaves room for a newcomer (§4.7).
        self.plateau = match self.window < self.plateau {
            true => self.window * (1.0 + BETA) / 2.0,
            false => self.window,
        };
        self.threshold = (self.window * BETA).max(2.0 * mss);
        (self.prior, self.epoch) = (self.window, None);
    }

    /// Goes back to slow start from `window`, with no curve to return to (§4.8).
    pub(super) fn restart(&mut self, window: f64) {
        (self.window, self.plateau, self.epoch) = (window, 0.0, None);
    }
}
