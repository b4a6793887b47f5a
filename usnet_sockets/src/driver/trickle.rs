//! Whether a pump should look for frames again instead of sleeping.

use std::time::Duration;

use usnet_devices::queue::Lull;

/// A message and an acknowledgement.
const FEW_FRAMES: usize = 2;
/// So many turns in a row with few frames make a trickle.
const TURNS: u8 = 8;

/// While frames come one by one, each waits for the pump to wake, so polling pays. Once they come in
/// batches, the program has work, and polling would take its core.
pub(super) struct Trickle {
    lull: Lull,
    turns: u8,
}

impl Trickle {
    pub(super) fn new() -> Self {
        Self {
            lull: Lull::new(Lull::LONGEST),
            turns: 0,
        }
    }

    /// Notes how many frames a turn has taken, and says whether to poll for more.
    pub(super) fn goes_on(&mut self, frames: usize, now: Duration) -> bool {
        self.turns = match frames {
            0 => self.turns,
            1..=FEW_FRAMES => self.turns.saturating_add(1),
            _ => 0,
        };
        self.lull.goes_on(frames > 0, now) && self.turns >= TURNS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_polls_after_a_run_of_single_frames_until_a_batch_or_a_pause() {
        for (frames, pause) in [(FEW_FRAMES + 1, Duration::ZERO), (0, Lull::LONGEST)] {
            let (mut trickle, mut now) = (Trickle::new(), Duration::ZERO);
            for turn in 1..=300 {
                now += Duration::from_micros(30);
                assert_eq!(trickle.goes_on(1, now), turn >= u32::from(TURNS));
            }
            assert!(trickle.goes_on(0, now));
            assert!(!trickle.goes_on(frames, now + pause));
            assert!(!trickle.goes_on(0, now + pause));
        }
    }
}
