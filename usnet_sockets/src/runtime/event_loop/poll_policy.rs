//! Decides whether an event loop busy-polls instead of sleeping.

use std::time::Duration;

use usnet_devices::queue::BusyPoll;
use usnet_packet::{Batch, Frame};

/// A frame's weight is its length divided by this, rounded up. So even one full-sized TCP segment
/// exceeds [`LIGHT`], and ends busy-polling.
const SHORT_FRAME: usize = 512;
/// An iteration is light up to this weight: a short message and an ACK.
const LIGHT: usize = 2;
/// Busy-polling begins after this many light iterations in a row.
const LIGHT_ITERATIONS: u8 = 8;

/// Estimates the work that a batch causes, in units of [`SHORT_FRAME`]. Zero only if it is empty.
pub(super) fn weight(batch: &Batch) -> usize {
    let weigh = |frame: &Frame| frame.len().div_ceil(SHORT_FRAME).max(1);
    batch.iter().map(weigh).sum()
}

/// While short frames arrive one by one, each waits for the thread to wake, so busy-polling cuts
/// latency. Once they arrive in batches the program is busy, and polling would take its core: axum
/// then falls to 0.73 of the kernel's rate on two cores.
pub(super) struct PollPolicy {
    window: BusyPoll,
    light_iterations: u8,
}

impl PollPolicy {
    pub(super) fn new(window: Duration) -> Self {
        Self {
            window: BusyPoll::new(window),
            light_iterations: 0,
        }
    }

    /// Takes the weight of one iteration's frames, and returns whether to poll for more.
    pub(super) fn should_poll(&mut self, weight: usize, now: Duration) -> bool {
        self.light_iterations = match weight {
            0 => self.light_iterations,
            1..=LIGHT => self.light_iterations.saturating_add(1),
            _ => 0,
        };
        self.window.should_poll(weight > 0, now) && self.light_iterations >= LIGHT_ITERATIONS
    }
}

#[cfg(test)]
mod tests {
    use usnet_packet::Pool;

    use super::*;

    #[test]
    fn two_short_frames_are_light_and_three_or_a_full_segment_are_not() {
        let weight_of = |lengths: &[usize]| {
            let (mut batch, mut pool) = (Batch::default(), Pool::default());
            for &len in lengths {
                batch.push(pool.take(len));
            }
            weight(&batch)
        };
        assert_eq!(weight_of(&[]), 0);
        assert_eq!(weight_of(&[0]), 1);
        assert_eq!(weight_of(&[SHORT_FRAME, 66]), LIGHT);
        assert!(weight_of(&[66; 3]) > LIGHT);
        assert!(weight_of(&[1514]) > LIGHT);
    }

    #[test]
    fn it_polls_after_a_run_of_single_frames_until_a_batch_or_a_pause() {
        for (weight, pause) in [(LIGHT + 1, Duration::ZERO), (0, BusyPoll::LONGEST)] {
            let (mut policy, mut now) = (PollPolicy::new(BusyPoll::LONGEST), Duration::ZERO);
            for iteration in 1..=300 {
                now += Duration::from_micros(30);
                assert_eq!(
                    policy.should_poll(1, now),
                    iteration >= u32::from(LIGHT_ITERATIONS)
                );
            }
            assert!(policy.should_poll(0, now));
            assert!(!policy.should_poll(weight, now + pause));
            assert!(!policy.should_poll(0, now + pause));
        }
    }
}
