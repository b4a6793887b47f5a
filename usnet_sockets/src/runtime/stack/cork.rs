//! Lets the replies to a batch of requests leave as a batch.
//!
//! Each reply is in the ring at once. But waking the switch for it costs a system call, and on a shared core
//! the switch then preempts the program. So after a batch that has woken several waiters, that wake-up is
//! held until as many have sent, or until a deadline.

use usnet_devices::queue::Wakeup;
use usnet_stack::{Duration, Instant};

/// After a smaller batch, each reply leaves at once.
const MIN_BATCH: usize = 4;
/// The most replies that are awaited. The peers can work on these while the program makes the next ones.
const MAX_BATCH: usize = 32;
const TIME_FOR_EACH: Duration = Duration::from_micros(20);

#[derive(Default)]
pub(super) struct Cork {
    /// How many replies may still come, and how many have come since the switch was woken.
    awaited: usize,
    gathered: usize,
    deadline: Option<Instant>,
    held: Vec<Wakeup>,
}

impl Cork {
    /// Notes that a batch has woken this many waiters.
    pub(super) fn await_replies(&mut self, now: Instant, count: usize) {
        if count >= MIN_BATCH || self.deadline.is_some() {
            self.awaited += count;
            (self.deadline).get_or_insert(now + TIME_FOR_EACH * count.min(MAX_BATCH) as u32);
        }
    }

    pub(super) fn count_reply(&mut self) {
        self.awaited = self.awaited.saturating_sub(1);
        self.gathered += 1;
    }

    /// Takes the `owed` wake-ups, or adds the held ones to them. Returns when to be called again.
    pub(super) fn filter(&mut self, now: Instant, owed: &mut Vec<Wakeup>) -> Option<Instant> {
        let is_waiting = self.awaited > 0 && self.deadline.is_some_and(|due| now < due);
        if is_waiting && self.gathered < MAX_BATCH {
            self.held.append(owed);
            return self.deadline;
        }
        owed.append(&mut self.held);
        self.gathered = 0;
        (self.awaited, self.deadline) = match is_waiting {
            true => (
                self.awaited,
                Some(now + TIME_FOR_EACH * self.awaited.min(MAX_BATCH) as u32),
            ),
            false => (0, None),
        };
        self.deadline
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a reply, and returns how many wake-ups leave.
    fn reply(cork: &mut Cork, now: Instant) -> usize {
        let mut owed = vec![Wakeup::default()];
        cork.count_reply();
        cork.filter(now, &mut owed);
        owed.len()
    }

    #[test]
    fn replies_leave_together_once_all_have_come_or_a_batch_is_full() {
        for (woken, expected) in [(3, vec![1; 3]), (4, vec![4]), (40, vec![32, 8])] {
            let mut cork = Cork::default();
            cork.await_replies(Instant::ZERO, woken);
            let left = (0..woken).map(|_| reply(&mut cork, Instant::ZERO));
            assert_eq!(Vec::from_iter(left.filter(|&count| count > 0)), expected);
        }
    }

    #[test]
    fn a_missing_reply_delays_the_others_only_until_the_deadline() {
        let (mut cork, mut owed) = (Cork::default(), Vec::new());
        cork.await_replies(Instant::ZERO, 1000);
        assert_eq!(reply(&mut cork, Instant::ZERO), 0);
        let deadline = cork.filter(Instant::ZERO, &mut owed).unwrap();
        assert_eq!(deadline, Instant::from_micros(640));
        assert_eq!((cork.filter(deadline, &mut owed), owed.len()), (None, 1));
        assert_eq!(reply(&mut cork, deadline), 1);
    }
}
