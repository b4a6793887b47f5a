//! Whether a receiver that has found nothing should look again instead of sleeping.

use std::time::Duration;

/// Waking a thread costs more than a short wait for the next frame, and a long wait is wasted. So a
/// receiver polls only while its frames have been coming close together.
#[derive(Clone, Copy, Debug)]
pub struct BusyPoll {
    longest: Duration,
    last_work: Duration,
    /// Whether the lull before that was short.
    is_brisk: bool,
}

impl BusyPoll {
    /// The default for how long it polls.
    pub const LONGEST: Duration = Duration::from_micros(100);

    /// One that polls for up to `longest`. With `Duration::MAX` it always does.
    pub fn new(longest: Duration) -> Self {
        Self {
            longest,
            last_work: Duration::ZERO,
            is_brisk: longest == Duration::MAX,
        }
    }

    /// Notes whether there was work at this time, and says whether to poll for more.
    #[inline]
    pub fn should_poll(&mut self, has_worked: bool, now: Duration) -> bool {
        let quiet = now.saturating_sub(self.last_work);
        if has_worked {
            // A lull that was slept through includes the time to wake.
            (self.last_work, self.is_brisk) = (now, quiet / 4 < self.longest);
            return self.is_brisk;
        }
        self.is_brisk && quiet < self.longest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_polls_only_after_frames_that_came_close_together_and_not_for_long() {
        let mut lull = BusyPoll::new(BusyPoll::LONGEST);
        let steps = [
            (true, 9000),
            (false, 9001),
            (true, 9200),
            (false, 9299),
            (false, 9300),
            (true, 20_000),
        ];
        let polls = steps
            .map(|(has_worked, time)| lull.should_poll(has_worked, Duration::from_micros(time)));
        assert_eq!(polls, [false, false, true, true, false, false]);
        assert!(BusyPoll::new(Duration::MAX).should_poll(false, Duration::from_secs(1 << 40)));
    }
}
