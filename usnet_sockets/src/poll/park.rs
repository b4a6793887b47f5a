//! Parks a thread until its `Waker` is woken, either on a condition variable or inside `poll(2)`.
//!
//! It does not use `thread::park`, because that would consume the program's own unpark token.
//! It does not spin first: the event loop's busy-polling cuts latency more, for less CPU time.

use std::io::{Read, Result, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::events::UniqueKey;

#[derive(Clone, Copy, Default, PartialEq)]
enum ParkState {
    #[default]
    Empty,
    InPoll,
    Notified,
}

#[derive(Default)]
struct Unparker {
    state: Mutex<ParkState>,
    changed: Condvar,
    /// Wakes the thread from `poll(2)`: the reading end, then the writing end.
    socket_pair: OnceLock<[UnixStream; 2]>,
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        let before = std::mem::replace(&mut *self.state.lock(), ParkState::Notified);
        match self.socket_pair.get() {
            // If the socket's buffer is full, the thread wakes anyway.
            Some([_, writer]) if before == ParkState::InPoll => _ = (&*writer).write(&[0]),
            _ => _ = self.changed.notify_one(),
        }
    }
}

pub(crate) struct Parker {
    shared: Arc<Unparker>,
    pub(crate) waker: Waker,
    pub(crate) key: UniqueKey,
}

impl Parker {
    fn new() -> Self {
        let shared = Arc::<Unparker>::default();
        Self {
            waker: Arc::clone(&shared).into(),
            shared,
            key: UniqueKey::new(),
        }
    }

    /// Runs `work` with the calling thread's parker.
    pub(crate) fn with<T>(mut work: impl FnMut(&Self) -> T) -> T {
        thread_local!(static PARKER: Parker = Parker::new());
        // The thread-local may be gone already, if another thread-local's destructor calls this.
        let outcome = PARKER.try_with(&mut work);
        outcome.unwrap_or_else(|_| work(&Self::new()))
    }

    /// Sleeps until the waker is woken or `deadline` passes. A wake-up since the last call counts.
    pub(crate) fn park(&self, deadline: Option<Instant>) {
        let Unparker { state, changed, .. } = &*self.shared;
        let mut state = state.lock();
        let is_not_notified = |state: &mut ParkState| *state != ParkState::Notified;
        match deadline {
            Some(deadline) => _ = changed.wait_while_until(&mut state, is_not_notified, deadline),
            None => changed.wait_while(&mut state, is_not_notified),
        }
        *state = ParkState::Empty;
    }

    /// The fd that the waker makes readable during [`Self::park_in_poll`].
    pub(crate) fn wake_fd(&self) -> Result<BorrowedFd<'_>> {
        if let Some([reader, _]) = self.shared.socket_pair.get() {
            return Ok(reader.as_fd());
        }
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(self.shared.socket_pair.get_or_init(|| [reader, writer])[0].as_fd())
    }

    /// Runs `poll`, which includes [`Self::wake_fd`] among its fds and returns whether that was
    /// readable. Its argument is `true` if a wake-up is pending, so that it must not sleep.
    pub(crate) fn park_in_poll(&self, poll: impl FnOnce(bool) -> Result<bool>) -> Result<()> {
        let before = std::mem::replace(&mut *self.shared.state.lock(), ParkState::InPoll);
        let is_wake_fd_readable = poll(before == ParkState::Notified);
        *self.shared.state.lock() = ParkState::Empty;
        if let (true, Some([reader, _])) = (is_wake_fd_readable?, self.shared.socket_pair.get()) {
            _ = (&*reader).read(&mut [0; 16]);
        }
        Ok(())
    }
}
