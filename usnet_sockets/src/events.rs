//! Who waits for a socket's events.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

pub(crate) use usnet_stack::Events;

use crate::wake_group::WakeGroup;

/// Identifies one of a socket's waiters, or one of a claim's holders, so that it can be removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UniqueKey(u64);

impl UniqueKey {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Waiter<'a> {
    pub(crate) key: UniqueKey,
    pub(crate) interest: Events,
    pub(crate) waker: &'a Waker,
    /// The group of the runtime that its task is on.
    pub(crate) group: Option<&'a Arc<WakeGroup>>,
    /// Whether it stays registered and is woken for each new event, as with `EPOLLET`. Otherwise it
    /// is woken once.
    pub(crate) edge_triggered: bool,
}

impl<'a> Waiter<'a> {
    pub(crate) fn once(key: UniqueKey, interest: Events, waker: &'a Waker) -> Self {
        Self {
            key,
            interest,
            waker,
            group: None,
            edge_triggered: false,
        }
    }
}
