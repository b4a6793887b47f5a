//! What a socket can be ready for.

use std::fmt;
use std::ops::{BitAnd, BitOr};

/// A set of readiness events, as `poll` waits for and reports them. Join them with `|`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Events(u8);

impl Events {
    /// Nothing.
    pub const NONE: Self = Self(0);
    /// A read, `recv` or `accept` would not block: `POLLIN`.
    pub const READABLE: Self = Self(1);
    /// A write or `send` would not block, or a connection has been made: `POLLOUT`.
    pub const WRITABLE: Self = Self(2);
    /// The peer has sent its FIN, or reading was shut down: `POLLRDHUP`.
    pub const READ_CLOSED: Self = Self(4);
    /// Both directions have ended: `POLLHUP`. It is reported even if not asked for.
    pub const HANGUP: Self = Self(8);
    /// `take_error` would return an error: `POLLERR`. It is reported even if not asked for.
    pub const ERROR: Self = Self(16);

    /// The peer has acknowledged all that was written, or never will.
    #[doc(hidden)]
    pub const DELIVERED: Self = Self(32);
    /// The peer has acknowledged our FIN, or never will.
    #[doc(hidden)]
    pub const FINISHED: Self = Self(64);
    /// The events of a connection that has ended.
    pub(crate) const ENDED: Self = Self(127).without(Self::ERROR);

    /// Whether all of `other` are in the set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether the set is empty.
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[doc(hidden)]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    #[doc(hidden)]
    pub const fn when(self, condition: bool) -> Self {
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
