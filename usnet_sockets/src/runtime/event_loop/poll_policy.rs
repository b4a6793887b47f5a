//! Whether a pump should look for frames again instead of sleeping.

use std::time::Duration;

use usnet_devices::queue::BusyPoll;
use usnet_packet::Batch;
use usnet_packet::Frame;

/// The most bytes of a frame that weighs one. A stream's full segment is not light, even alone.
const SHORT_FRAME: usize = 512;
/// The weight of a short message and an acknowledgement.
const LIGHT: usize = 2;
/// So many light turns in a row make a trickle.
const TURNS: u8 = 8;

/// How much work a batch is for the program, in short frames. Only an empty one weighs nothing.
pub(super) fn weight(batch: &Batch) -> usize {
    let weigh = |frame: &Frame| frame.len().div_ceil(SHORT_FRAME).max(1);
    batch.iter().map(weigh).sum()
}

/// While short frames come one by one, each waits for the pump to wake, so polling pays. Once they come in
/// batches, the program has work, and polling would take its core.
pub(super) struct Trickle {
    lull: BusyPoll,
    turns: u8,
}

impl Trickle {
    pub(super) fn new() -> Self {
        Self {
            lull: BusyPoll::new(BusyPoll::LONGEST),
            turns: 0,
        }
    }

    /// Notes the weight of a turn's frames, and says whether to poll for more.
    pub(super) fn goes_on(&mut self, weight: usize, now: Duration) -> bool {
        self.turns = match weight {
            0 => self.turns,
            1..=LIGHT => self.turns.saturating_add(1),
            _ => 0,
        };
        self.lull.should_poll(weight > 0, now) && self.turns >= TURNS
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
            let (mut trickle, mut now) = (Trickle::new(), Duration::ZERO);
            for turn in 1..=300 {
                now += Duration::from_micros(30);
                assert_eq!(trickle.goes_on(1, now), turn >= u32::from(TURNS));
            }
            assert!(trickle.goes_on(0, now));
            assert!(!trickle.goes_on(weight, now + pause));
            assert!(!trickle.goes_on(0, now + pause));
        }
    }
}
