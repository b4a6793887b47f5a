//! Puts a thread to sleep until a waker is used: on a condition variable, or among descriptors.
//!
//! It does not use `thread::park`, whose token belongs to the program.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::events::Key;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Empty,
    InPoll,
    Notified,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    /// Only for a thread that has slept among descriptors. It reads the first.
    socket_pair: OnceLock<[UnixStream; 2]>,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        let before = std::mem::replace(&mut *self.state.lock(), State::Notified);
        match self.socket_pair.get() {
            // If that is full, the thread wakes anyway.
            Some([_, writer]) if before == State::InPoll => _ = (&*writer).write(&[0]),
            _ => _ = self.changed.notify_one(),
        }
    }
}

pub(crate) struct Parker {
    shared: Arc<Shared>,
    pub(crate) waker: Waker,
    pub(crate) key: Key,
}

impl Parker {
    fn new() -> Self {
        let shared = Arc::<Shared>::default();
        Self {
            waker: Arc::clone(&shared).into(),
            shared,
            key: Key::new(),
        }
    }

    /// Lends the thread's own.
    pub(crate) fn with<T>(mut work: impl FnMut(&Self) -> T) -> T {
        thread_local!(static PARKER: Parker = Parker::new());
        // That is gone while the thread's other thread-locals are being dropped.
        PARKER
            .try_with(&mut work)
            .unwrap_or_else(|_| work(&Self::new()))
    }

    /// Returns once the waker has been used since the last sleep, or at `deadline`.
    pub(crate) fn park(&self, deadline: Option<Instant>) {
        let Shared { state, changed, .. } = &*self.shared;
        let (mut state, is_not_notified) =
            (state.lock(), |state: &mut State| *state != State::Notified);
        match deadline {
            Some(deadline) => _ = changed.wait_while_until(&mut state, is_not_notified, deadline),
            None => changed.wait_while(&mut state, is_not_notified),
        }
        *state = State::Empty;
    }

    /// The descriptor that the waker makes readable during [`Self::sleep_in`].
    pub(crate) fn wake_fd(&self) -> io::Result<BorrowedFd<'_>> {
        if let Some([reader, _]) = self.shared.socket_pair.get() {
            return Ok(reader.as_fd());
        }
        let socket_pair: [UnixStream; 2] = UnixStream::pair()?.into();
        socket_pair
            .iter()
            .try_for_each(|end| end.set_nonblocking(true))?;
        Ok(self.shared.socket_pair.get_or_init(|| socket_pair)[0].as_fd())
    }

    /// Lets `poll` wait for the bell among others. It is told if it must not sleep, and says whether
    /// the bell has rung.
    pub(crate) fn park_in_poll(
        &self,
        poll: impl FnOnce(bool) -> io::Result<bool>,
    ) -> io::Result<()> {
        let before = std::mem::replace(&mut *self.shared.state.lock(), State::InPoll);
        let is_wake_fd_readable = poll(before == State::Notified);
        *self.shared.state.lock() = State::Empty;
        if let (true, Some([reader, _])) = (is_wake_fd_readable?, self.shared.socket_pair.get()) {
            _ = (&*reader).read(&mut [0; 16]);
        }
        Ok(())
    }
}
