//! Waiting for the events of one TCP connection.

use std::sync::Arc;

use usnet_stack::Instant;

use super::event_loop::EventLoops;
use super::process::must_not_lock;
use super::stack::{Locked, SharedConnection};
use crate::events::{Events, UniqueKey, Waiter};
use crate::socket::{Drive, Watch};

/// Unlike a stream, it neither closes the connection when dropped nor keeps the stack running.
pub(super) struct ConnectionWatch {
    pub(super) shared: Arc<SharedConnection>,
    pub(super) loops: Arc<EventLoops>,
}

impl ConnectionWatch {
    pub(super) fn new(loops: &Arc<EventLoops>, shared: Arc<SharedConnection>) -> Self {
        let loops = Arc::clone(loops);
        Self { shared, loops }
    }

    /// Changes the connection, and sends what follows from that.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Locked, Instant) -> T) -> T {
        let (tcp, now) = (&self.loops.stack.tcp, self.loops.stack.now());
        tcp.update(now, &self.shared, |locked| change(locked, now))
    }
}

impl Watch for ConnectionWatch {
    fn watch(&self, waiter: Waiter<'_>) -> Events {
        match must_not_lock() {
            // Report it as ready, so that the caller makes its socket call and gets the error.
            true => waiter.interest,
            false => self.shared.watch(waiter),
        }
    }

    fn unwatch(&self, key: UniqueKey) {
        if !must_not_lock() {
            self.shared.unwatch(key);
        }
    }

    fn suppress(&self, events: Events, suppressed: bool) {
        if !must_not_lock() {
            self.update(|locked, _| locked.waiters.suppress(events, suppressed));
        }
    }

    fn needs_driving(&self) -> Option<Arc<dyn Drive>> {
        self.loops.needs_driving()
    }
}
