//! What a socket can be ready for, and who waits for that.

use std::fmt;
use std::ops::{BitAnd, BitOr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

/// A set of the things that [`poll`](crate::poll()) waits for and reports. Join them with `|`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Events(u8);

impl Events {
    /// Nothing.
    pub const NONE: Self = Self(0);
    /// A read, `recv` or `accept` would not block: `POLLIN`.
    pub const READABLE: Self = Self(1);
    /// A write or `send` would not block, or a connection has been made: `POLLOUT`.
    pub const WRITABLE: Self = Self(2);
    /// No more will come than has come: `POLLRDHUP`.
    pub const READ_CLOSED: Self = Self(4);
    /// Both directions have ended: `POLLHUP`. It is reported unasked.
    pub const HANGUP: Self = Self(8);
    /// `take_error` has something: `POLLERR`. It is reported unasked.
    pub const ERROR: Self = Self(16);

    /// The peer has acknowledged all that was written, or never will.
    pub(crate) const DELIVERED: Self = Self(32);
    /// The same, and the end of the stream too.
    pub(crate) const FINISHED: Self = Self(64);
    /// What holds for a connection that has ended.
    pub(crate) const ENDED: Self = Self(127).without(Self::ERROR);

    /// Whether it has all of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether it has none.
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub(crate) const fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }
}

impl BitOr for Events {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Events {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["READABLE", "WRITABLE", "READ_CLOSED", "HANGUP", "ERROR"];
        let held = (0..).zip(names).filter(|(bit, _)| self.0 >> bit & 1 != 0);
        let held: Vec<_> = held.map(|(_, name)| name).collect();
        write!(f, "Events({})", held.join(" | "))
    }
}

/// Tells the waiters of one socket apart. Whoever gives up waiting has its key forgotten, so a
/// socket lists no more than are waiting.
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
    /// Whether it is woken each time that one of its events begins to hold, and not just once.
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
