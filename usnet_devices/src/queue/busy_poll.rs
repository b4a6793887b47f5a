//! Decides whether an idle receiver should busy-poll or sleep.

use std::time::Duration;

/// Waking a thread costs more than polling briefly for the next frame, but polling for long wastes
/// the CPU. So a receiver polls only while frames have been arriving close together.
#[derive(Clone, Copy, Debug)]
pub struct BusyPoll {
    window: Duration,
    last_work: Duration,
    /// Whether the last two rounds of work came close together.
    is_frequent: bool,
}

impl BusyPoll {
    /// The default length of the polling window.
    pub const LONGEST: Duration = Duration::from_micros(100);

    /// [`Self::LONGEST`], unless the calling thread has only one core. Polling would then take that from the
    /// threads that it waits for.
    pub fn default_window() -> Duration {
        match std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1) {
            true => Duration::ZERO,
            false => Self::LONGEST,
        }
    }

    /// Polls for up to `window` after the last work. With `Duration::MAX` it always polls.
    pub fn new(window: Duration) -> Self {
        Self {
            window,
            last_work: Duration::ZERO,
            is_frequent: window == Duration::MAX,
        }
    }

    /// Records whether there was work at `now`, and returns whether to poll for more.
    #[inline]
    pub fn should_poll(&mut self, has_worked: bool, now: Duration) -> bool {
        let gap = now.saturating_sub(self.last_work);
        if has_worked {
            // A gap that the receiver slept through includes the wake-up latency, so up to four
            // windows still count as short.
            (self.last_work, self.is_frequent) = (now, gap / 4 < self.window);
            return self.is_frequent;
        }
        self.is_frequent && gap < self.window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_polls_only_after_frames_that_came_close_together_and_not_for_long() {
        let mut poll = BusyPoll::new(BusyPoll::LONGEST);
        let steps = [
            (true, 9000),
            (false, 9001),
            (true, 9200),
            (false, 9299),
            (false, 9300),
            (true, 20_000),
        ];
        let polls = steps
            .map(|(has_worked, time)| poll.should_poll(has_worked, Duration::from_micros(time)));
        assert_eq!(polls, [false, false, true, true, false, false]);
        assert!(BusyPoll::new(Duration::MAX).should_poll(false, Duration::from_secs(1 << 40)));
    }
}
