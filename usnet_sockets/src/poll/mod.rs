//! Blocks a thread until a socket is ready: the public [`poll`], and the waits inside blocking calls.

mod park;

use std::io::{ErrorKind, Result};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, slice};

use crate::events::{Events, UniqueKey, Waiter};
use crate::fd::{self, deadline, has_passed};
use crate::socket::{Drive, Waitable};
use park::Parker;

/// Something that [`poll`] can wait for: a reference to one of this crate's sockets, or a
/// [`BorrowedFd`].
#[derive(Clone, Copy)]
pub struct PollSource<'a>(pub(crate) Waitable<'a>);

impl<'a> From<BorrowedFd<'a>> for PollSource<'a> {
    fn from(descriptor: BorrowedFd<'a>) -> Self {
        Self(Waitable::Descriptor(descriptor))
    }
}

impl fmt::Debug for PollSource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Waitable::Descriptor(descriptor) => descriptor.fmt(f),
            Waitable::Ours(_) => f.write_str("PollSource"),
        }
    }
}

/// A source, the events to wait for, and the events that [`poll`] found, like `struct pollfd`.
#[derive(Debug)]
pub struct PollEntry<'a> {
    source: PollSource<'a>,
    interest: Events,
    found: Events,
    key: UniqueKey,
}

impl<'a> PollEntry<'a> {
    /// Creates an entry that waits for any event in `interest`. [`Events::HANGUP`] and
    /// [`Events::ERROR`] are always included.
    pub fn new(source: impl Into<PollSource<'a>>, interest: Events) -> Self {
        Self {
            source: source.into(),
            interest: interest | Events::HANGUP | Events::ERROR,
            found: Events::NONE,
            key: UniqueKey::new(),
        }
    }

    /// Returns the events that the last call to [`poll`] found.
    pub fn events(&self) -> Events {
        self.found
    }
}

/// Waits until at least one entry is ready or `timeout` expires, and returns the number of ready
/// entries. A timeout of `None` waits forever.
///
/// It is level-triggered like `poll(2)`, and can mix this crate's sockets with ordinary fds. It
/// fails with `Interrupted` if a signal handler runs.
///
/// ```no_run
/// use std::os::fd::AsFd;
/// use usnet_sockets::{Events, PollEntry, TcpListener, poll};
///
/// let (listener, input) = (TcpListener::bind("[::]:8080")?, std::io::stdin());
/// let mut entries = [
///     PollEntry::new(&listener, Events::READABLE),
///     PollEntry::new(input.as_fd(), Events::READABLE),
/// ];
/// poll(&mut entries, None)?;
/// if entries[0].events().contains(Events::READABLE) {
///     println!("connection from {}", listener.accept()?.1);
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn poll(entries: &mut [PollEntry<'_>], timeout: Option<Duration>) -> Result<usize> {
    poll_until(entries, deadline(timeout))
}

fn poll_until(entries: &mut [PollEntry<'_>], deadline: Option<Instant>) -> Result<usize> {
    let outcome = Parker::with(|parker| {
        loop {
            let is_last_attempt = has_passed(deadline);
            match poll_once(entries, parker, deadline)? {
                0 if !is_last_attempt => {}
                ready => return Ok(ready),
            }
        }
    });
    for entry in entries {
        if let Waitable::Ours(socket) = entry.source.0 {
            socket.unwatch(entry.key);
        }
    }
    outcome
}

/// Returns how many entries are ready. If none is, it first sleeps until an fd is ready, one of our
/// sockets wakes the thread, or `until` passes.
fn poll_once(entries: &mut [PollEntry], parker: &Parker, until: Option<Instant>) -> Result<usize> {
    let (mut event_loops, mut fds) = (Vec::<Arc<dyn Drive>>::new(), Vec::new());
    let mut has_ours = false;
    for entry in &mut *entries {
        entry.found = Events::NONE;
        match entry.source.0 {
            Waitable::Descriptor(descriptor) => fds.push(fd::poll_fd(descriptor, entry.interest)),
            Waitable::Ours(socket) => {
                if let Some(event_loop) = socket.needs_driving()
                    && !event_loops.iter().any(|it| Arc::ptr_eq(it, &event_loop))
                    && event_loop.run_once()
                {
                    event_loops.push(event_loop);
                }
                entry.found = socket.watch(Waiter::once(entry.key, entry.interest, &parker.waker));
                has_ours = true;
            }
        }
    }
    let ready = count_ready(entries);
    if ready > 0 && fds.is_empty() {
        return Ok(ready);
    }

    // The program's fds come first, then the event loops' fds, and the wake-up fd last.
    let wake_fd = has_ours.then(|| parker.wake_fd()).transpose()?;
    let internal = event_loops.iter().map(|it| it.readiness()).chain(wake_fd);
    fds.extend(internal.map(|descriptor| fd::poll_fd(descriptor, Events::READABLE)));
    parker.park_in_poll(|is_woken| {
        let must_not_sleep = is_woken || ready > 0;
        fd::poll(&mut fds, must_not_sleep.then(Instant::now).or(until))?;
        Ok(has_ours && fds.last().is_some_and(|last| last.any() == Some(true)))
    })?;
    let is_fd = |entry: &&mut PollEntry<'_>| matches!(entry.source.0, Waitable::Descriptor(_));
    for (entry, polled) in entries.iter_mut().filter(is_fd).zip(&fds) {
        entry.found = fd::revents(polled, entry.interest)?;
    }
    Ok(count_ready(entries))
}

fn count_ready(entries: &[PollEntry<'_>]) -> usize {
    entries.iter().filter(|it| !it.found.is_empty()).count()
}

/// Waits for any of `interest` on one source, and retries on `EINTR`. Returns `false` on timeout.
pub(crate) fn wait_for(on: Waitable, interest: Events, timeout: Option<Duration>) -> Result<bool> {
    wait_until(on, interest, deadline(timeout))
}

pub(crate) fn wait_until(
    source: Waitable<'_>,
    interest: Events,
    deadline: Option<Instant>,
) -> Result<bool> {
    // Fast path: with a background thread there is no fd to poll, so sleep on a condition variable.
    if let Waitable::Ours(socket) = source
        && socket.needs_driving().is_none()
    {
        return Ok(Parker::with(|parker| {
            let waiter = Waiter::once(parker.key, interest, &parker.waker);
            while socket.watch(waiter).is_empty() {
                if has_passed(deadline) {
                    socket.unwatch(parker.key);
                    return false;
                }
                parker.park(deadline);
            }
            true
        }));
    }
    let mut entry = PollEntry::new(PollSource(source), interest);
    // Undo the `HANGUP` and `ERROR` that `PollEntry::new` adds.
    entry.interest = interest;
    loop {
        match poll_until(slice::from_mut(&mut entry), deadline) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// Makes a non-blocking call block: repeats `attempt` whenever `source` is ready, until it returns
/// anything but `WouldBlock`. `timeout` is called only if the first attempt would block.
pub(crate) fn retry<T>(
    source: Waitable<'_>,
    interest: Events,
    timeout: impl FnOnce() -> Option<Duration>,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut outcome = attempt();
    if would_block(&outcome)
        && let timeout = timeout()
        && timeout != Some(Duration::ZERO)
    {
        let deadline = deadline(timeout);
        while would_block(&outcome)
            && !has_passed(deadline)
            && wait_until(source, interest, deadline)?
        {
            outcome = attempt();
        }
    }
    outcome
}

pub(crate) fn would_block<T>(outcome: &Result<T>) -> bool {
    matches!(outcome, Err(error) if error.kind() == ErrorKind::WouldBlock)
}
