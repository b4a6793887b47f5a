//! Blocks a thread until a poll is ready.
//!
//! It does not use `thread::park`, whose token belongs to the program.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Poll, Wake, Waker};
use std::time::Instant;

#[derive(Default)]
struct Signal {
    raised: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.raised.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.changed.notify_one();
    }
}

struct Parker(Arc<Signal>, Waker);

impl Parker {
    fn new() -> Self {
        let signal = Arc::<Signal>::default();
        Self(Arc::clone(&signal), signal.into())
    }

    fn block_on<T>(&self, poll: &mut impl FnMut(&Waker) -> Poll<T>) -> T {
        let Self(signal, waker) = self;
        loop {
            if let Poll::Ready(value) = poll(waker) {
                return value;
            }
            let raised = signal.raised.lock().unwrap_or_else(PoisonError::into_inner);
            *signal
                .changed
                .wait_while(raised, |raised| !*raised)
                .unwrap_or_else(PoisonError::into_inner) = false;
        }
    }
}

pub(crate) fn block_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    thread_local!(static PARKER: Parker = Parker::new());
    // The thread's own is gone while its other thread-locals are being dropped.
    PARKER
        .try_with(|parker| parker.block_on(&mut poll))
        .unwrap_or_else(|_| Parker::new().block_on(&mut poll))
}

/// `None` if `deadline` comes first.
pub(super) fn block_until<T>(
    deadline: Instant,
    mut poll: impl FnMut(&Waker) -> Poll<T>,
) -> Option<T> {
    let Parker(signal, waker) = Parker::new();
    loop {
        if let Poll::Ready(value) = poll(&waker) {
            return Some(value);
        }
        let left = deadline.checked_duration_since(Instant::now())?;
        let raised = signal.raised.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = signal
            .changed
            .wait_timeout_while(raised, left, |raised| !*raised);
        *waited.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}
