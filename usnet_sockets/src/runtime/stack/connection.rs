//! A TCP connection and its waiters behind one lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use parking_lot::{Mutex, MutexGuard};
use usnet_stack::Path;
use usnet_stack::tcp::Connection;

use super::wakeups::Waiters;
use crate::events::{Events, UniqueKey, Waiter};
use crate::runtime::source_ports::Reservation;

/// Where a connection's local port comes from, which decides what happens if the switch refuses it.
pub(crate) enum SourcePort {
    /// The program has bound it, or its listener's. The connection fails.
    Bound,
    /// The same, but the switch allows it only with a claim. The connection waits for that.
    Claiming,
    /// That claim has been granted. One more refusal may be on its way, for a SYN from before.
    Claimed,
    /// We have chosen it, after this many refusals. The connection takes another.
    Chosen(
        #[expect(dead_code, reason = "it holds the port")] Arc<Reservation>,
        u8,
    ),
}

pub(crate) struct SharedConnection {
    first_path: Path,
    /// It may change before the handshake, to one whose tuple is in the same shard.
    local_port: AtomicU16,
    locked: Mutex<Locked>,
}

pub(crate) struct Locked {
    pub(crate) connection: Connection,
    pub(crate) waiters: Waiters,
    pub(super) source_port: SourcePort,
}

impl SharedConnection {
    pub(super) fn new(connection: Connection, source_port: SourcePort) -> Arc<Self> {
        Arc::new(Self {
            first_path: connection.path(),
            local_port: connection.path().tuple.local_port.into(),
            locked: Mutex::new(Locked {
                connection,
                waiters: Waiters::default(),
                source_port,
            }),
        })
    }

    #[inline]
    pub(crate) fn path(&self) -> Path {
        let mut path = self.first_path;
        path.tuple.local_port = self.local_port.load(Ordering::Relaxed);
        path
    }

    /// The caller must hold the lock.
    pub(super) fn set_local_port(&self, port: u16) {
        self.local_port.store(port, Ordering::Relaxed);
    }

    /// After a change, pass the guard to `Tcp::commit`.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Locked> {
        self.locked.lock()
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
