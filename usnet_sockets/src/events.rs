//! Who waits for a socket's events.

use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

pub(crate) use usnet_stack::Events;

/// Identifies one of a socket's waiters. A waiter that gives up is removed by its key, so that the
/// socket's list does not grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(u64);

impl Key {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Waiter<'a> {
    pub(crate) key: Key,
    pub(crate) interest: Events,
    pub(crate) waker: &'a Waker,
    /// Whether it stays registered and is woken for each new event, as with `EPOLLET`. Otherwise it
    /// is woken once.
    pub(crate) edge_triggered: bool,
}

impl<'a> Waiter<'a> {
    pub(crate) fn once(key: Key, interest: Events, waker: &'a Waker) -> Self {
        Self {
            key,
            interest,
            waker,
            edge_triggered: false,
        }
    }
}
