//! Who is waiting, and waking them once no lock is held.

use std::task::Waker;

use usnet_devices::queue::Wakeup;

/// The tasks or threads that wait for one thing on one socket; each is listed once.
#[derive(Default)]
pub(super) struct Waiters(Vec<Waker>);

impl Waiters {
    pub(super) fn add(&mut self, waker: &Waker) {
        if !self.0.iter().any(|waiting| waiting.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Wake-ups that are sent when this is dropped. Declared before any lock is taken, it goes last.
#[derive(Default)]
pub(super) struct Wakeups {
    pub(super) doorbells: Vec<Wakeup>,
    wakers: Vec<Waker>,
}

impl Wakeups {
    pub(super) fn add(&mut self, waiters: &mut Waiters) {
        self.wakers.append(&mut waiters.0);
    }

    pub(super) fn add_one(&mut self, waker: &Waker) {
        self.wakers.push(waker.clone());
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        self.wakers.drain(..).for_each(Waker::wake);
    }
}
