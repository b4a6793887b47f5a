//! A TCP connection and its waiters behind one lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};
use usnet_stack::Path;
use usnet_stack::tcp::Connection;

use super::wakeups::Waiters;
use crate::events::{Events, UniqueKey, Waiter};

pub(crate) struct SharedConnection {
    pub(crate) path: Path,
    /// A connection may get a claim of its own, which must be released when it closes. The two
    /// events can race, so each sets this flag, and the one that finds it set releases the claim.
    /// It is outside the lock, which the program may hold while it drops a listener.
    is_claimed_or_closed: AtomicBool,
    locked: Mutex<Locked>,
}

pub(crate) struct Locked {
    pub(crate) connection: Connection,
    pub(crate) waiters: Waiters,
}

impl SharedConnection {
    pub(super) fn new(connection: Connection) -> Arc<Self> {
        Arc::new(Self {
            path: connection.path(),
            is_claimed_or_closed: AtomicBool::new(false),
            locked: Mutex::new(Locked {
                connection,
                waiters: Waiters::default(),
            }),
        })
    }

    /// After a change, pass the guard to `Tcp::commit`.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Locked> {
        self.locked.lock()
    }

    /// Notes that the connection has its own claim. `false` if it is closed or claimed already.
    pub(crate) fn mark_claimed(&self) -> bool {
        !self.is_claimed_or_closed.swap(true, Ordering::SeqCst)
    }

    /// Notes that the connection has closed. Returns whether it has a claim to release.
    pub(super) fn mark_closed(&self) -> bool {
        self.is_claimed_or_closed.swap(true, Ordering::SeqCst)
    }

    pub(crate) fn watch(&self, waiter: Waiter<'_>) -> Events {
        let mut locked = self.lock();
        let events = locked.connection.events();
        locked.waiters.watch(events, waiter)
    }

    pub(crate) fn unwatch(&self, key: UniqueKey) {
        let _dropped_after_unlock = self.lock().waiters.unwatch(key);
    }
}
