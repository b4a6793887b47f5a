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
    Quiet,
    AmongDescriptors,
    Raised,
}

#[derive(Default)]
struct Signal {
    state: Mutex<State>,
    changed: Condvar,
    /// Only for a thread that has slept among descriptors. It reads the first.
    pair: OnceLock<[UnixStream; 2]>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let before = std::mem::replace(&mut *self.state.lock(), State::Raised);
        match self.pair.get() {
            // If that is full, the thread wakes anyway.
            Some([_, bell]) if before == State::AmongDescriptors => _ = (&*bell).write(&[0]),
            _ => _ = self.changed.notify_one(),
        }
    }
}

pub(crate) struct Parker {
    signal: Arc<Signal>,
    pub(crate) waker: Waker,
    pub(crate) key: Key,
}

impl Parker {
    fn new() -> Self {
        let signal = Arc::<Signal>::default();
        Self {
            waker: Arc::clone(&signal).into(),
            signal,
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
    pub(crate) fn sleep(&self, deadline: Option<Instant>) {
        let Signal { state, changed, .. } = &*self.signal;
        let (mut state, is_quiet) = (state.lock(), |state: &mut State| *state != State::Raised);
        match deadline {
            Some(deadline) => _ = changed.wait_while_until(&mut state, is_quiet, deadline),
            None => changed.wait_while(&mut state, is_quiet),
        }
        *state = State::Quiet;
    }

    /// The descriptor that the waker makes readable during [`Self::sleep_in`].
    pub(crate) fn bell(&self) -> io::Result<BorrowedFd<'_>> {
        if let Some([ear, _]) = self.signal.pair.get() {
            return Ok(ear.as_fd());
        }
        let pair: [UnixStream; 2] = UnixStream::pair()?.into();
        pair.iter().try_for_each(|end| end.set_nonblocking(true))?;
        Ok(self.signal.pair.get_or_init(|| pair)[0].as_fd())
    }

    /// Lets `poll` wait for the bell among others. It is told if it must not sleep, and says whether
    /// the bell has rung.
    pub(crate) fn sleep_in(&self, poll: impl FnOnce(bool) -> io::Result<bool>) -> io::Result<()> {
        let before = std::mem::replace(&mut *self.signal.state.lock(), State::AmongDescriptors);
        let has_rung = poll(before == State::Raised);
        *self.signal.state.lock() = State::Quiet;
        if let (true, Some([ear, _])) = (has_rung?, self.signal.pair.get()) {
            _ = (&*ear).read(&mut [0; 16]);
        }
        Ok(())
    }
}
