//! Wakes a sleeping receiver, without ever blocking on it.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::sys::socket::{MsgFlags, send};

/// A descriptor that the sender writes to, to wake the receiver's poller.
#[derive(Debug)]
pub(crate) enum Doorbell {
    /// An eventfd. It is cheaper, but any process that shares it can make a write block.
    Event(OwnedFd),
    /// Our end of a socket pair, for a receiver that is not trusted.
    Socket(OwnedFd),
}

impl Doorbell {
    pub(crate) fn ring(&self) {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        // It fails only if the receiver is gone or has wake-ups waiting already.
        let _ = match self {
            Self::Event(event) => nix::unistd::write(event, &1_u64.to_ne_bytes()),
            Self::Socket(socket) => send(socket.as_raw_fd(), &[1], flags),
        };
    }
}

/// A pending wake-up for a receiver, if one is needed. It is sent when this is dropped.
///
/// Drop it after releasing your locks: the woken thread often preempts the waker at once.
#[derive(Debug, Default)]
pub struct Wakeup(pub(super) Option<Arc<Doorbell>>);

impl Wakeup {
    /// Whether the receiver had said that it was going to sleep.
    pub fn is_owed(&self) -> bool {
        self.0.is_some()
    }
}

impl Drop for Wakeup {
    fn drop(&mut self) {
        if let Some(doorbell) = &self.0 {
            doorbell.ring();
        }
    }
}
