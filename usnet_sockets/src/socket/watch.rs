//! How a thread or a task waits for a socket, and who runs its stack meanwhile.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::events::{Events, UniqueKey, Waiter};

/// How to wait for a socket: by `poll(2)` on its fd, or by registering a waker.
#[derive(Clone, Copy)]
pub(crate) enum Waitable<'a> {
    Descriptor(BorrowedFd<'a>),
    Ours(&'a dyn Watch),
}

/// Readiness notification for one of our sockets, which have no fd.
pub(crate) trait Watch: Sync {
    /// Returns the waiter's events that are ready. If none is, registers it to be woken.
    fn watch(&self, waiter: Waiter<'_>) -> Events;

    fn unwatch(&self, key: UniqueKey);

    /// Hides `events` from waiters until they occur anew, or undoes that. It stands in for
    /// edge-triggered epoll when Tokio clears a socket's readiness.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    fn suppress(&self, _events: Events, _suppressed: bool) {}

    /// The socket's event loop, if there is no background thread and so the waiter must run it.
    fn needs_driving(&self) -> Option<Arc<dyn Drive>>;
}

/// The event loop of a stack without a background thread, which its callers run.
pub(crate) trait Drive: Send + Sync {
    /// Handles received frames and expired timers. Returns `false` if callers need not do so any
    /// more, because a thread has taken over or the stack has stopped.
    fn run_once(&self) -> bool;

    /// Becomes readable when [`Self::run_once`] has work to do.
    fn readiness(&self) -> BorrowedFd<'_>;

    #[cfg(feature = "mio")]
    fn start_thread(self: Arc<Self>) -> std::io::Result<()>;
}
