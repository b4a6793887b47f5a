//! Waiting for our sockets and real descriptors together.

use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, slice};

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::events::{Events, Key, Waiter};
use crate::park::Parker;
use crate::socket::{Drive, Waitable};

#[cfg(target_os = "linux")]
const READ_CLOSED: PollFlags = PollFlags::RDHUP;
#[cfg(not(target_os = "linux"))]
const READ_CLOSED: PollFlags = PollFlags::empty();

const FLAGS: [(Events, PollFlags); 5] = [
    (Events::READABLE, PollFlags::IN),
    (Events::WRITABLE, PollFlags::OUT),
    (Events::READ_CLOSED, READ_CLOSED),
    (Events::HANGUP, PollFlags::HUP),
    (Events::ERROR, PollFlags::ERR.union(PollFlags::NVAL)),
];
/// What every system's `poll` can wait in one go.
const LONGEST_SLEEP: Duration = Duration::from_secs(86_400);

/// What [`poll`] can wait for: a reference to one of our sockets, or a [`BorrowedFd`].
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

/// One thing to wait for, and what [`poll`] has found: a `struct pollfd`.
#[derive(Debug)]
pub struct PollEntry<'a> {
    source: PollSource<'a>,
    interest: Events,
    found: Events,
    key: Key,
}

impl<'a> PollEntry<'a> {
    /// Waits for any of `interest` on `source`.
    pub fn new(source: impl Into<PollSource<'a>>, interest: Events) -> Self {
        Self {
            source: source.into(),
            interest: interest | Events::HANGUP | Events::ERROR,
            found: Events::NONE,
            key: Key::new(),
        }
    }

    /// What the last [`poll`] has found.
    pub fn events(&self) -> Events {
        self.found
    }
}

/// Waits until any of `entries` is ready, or `timeout` is over, and returns how many are. It is
/// level-triggered, as `poll(2)` is, and a signal's handler makes it fail with `Interrupted`.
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
///     println!("{} has come", listener.accept()?.1);
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn poll(entries: &mut [PollEntry<'_>], timeout: Option<Duration>) -> io::Result<usize> {
    poll_until(entries, deadline(timeout))
}

pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

fn is_over(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}

fn poll_until(entries: &mut [PollEntry<'_>], deadline: Option<Instant>) -> io::Result<usize> {
    let outcome = Parker::with(|parker| {
        loop {
            let is_last = is_over(deadline);
            match look(entries, parker, deadline)? {
                0 if !is_last => {}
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

/// Counts the entries that are ready, and sleeps once if there are none.
fn look(
    entries: &mut [PollEntry<'_>],
    parker: &Parker,
    deadline: Option<Instant>,
) -> io::Result<usize> {
    let (mut stacks, mut descriptors) = (Vec::<Arc<dyn Drive>>::new(), Vec::new());
    let mut has_ours = false;
    for entry in &mut *entries {
        entry.found = Events::NONE;
        match entry.source.0 {
            Waitable::Descriptor(descriptor) => {
                let flags = FLAGS
                    .iter()
                    .filter(|(event, _)| entry.interest.contains(*event));
                let flags = flags.fold(PollFlags::empty(), |all, (_, flag)| all | *flag);
                descriptors.push(PollFd::from_borrowed_fd(descriptor, flags));
            }
            Waitable::Ours(socket) => {
                let is_new = |stack: &Arc<_>| !stacks.iter().any(|known| Arc::ptr_eq(known, stack));
                stacks.extend(
                    socket
                        .needs_driving()
                        .filter(|stack| is_new(stack) && stack.run_once()),
                );
                entry.found = socket.watch(Waiter::once(entry.key, entry.interest, &parker.waker));
                has_ours = true;
            }
        }
    }
    let count = |entries: &[PollEntry<'_>]| {
        entries
            .iter()
            .filter(|entry| !entry.found.is_empty())
            .count()
    };
    let ready = count(entries);
    if ready > 0 && descriptors.is_empty() {
        return Ok(ready);
    }

    let bell = has_ours.then(|| parker.bell()).transpose()?;
    let others = stacks.iter().map(|stack| stack.readiness()).chain(bell);
    descriptors.extend(others.map(|other| PollFd::from_borrowed_fd(other, PollFlags::IN)));
    parker.sleep_in(|is_woken| {
        let left = match deadline {
            _ if is_woken || ready > 0 => Duration::ZERO,
            Some(deadline) => deadline.saturating_duration_since(Instant::now()),
            None => LONGEST_SLEEP,
        };
        let left = Timespec::try_from(left.min(LONGEST_SLEEP)).ok();
        rustix::event::poll(&mut descriptors, left.as_ref())?;
        Ok(has_ours
            && descriptors
                .last()
                .is_some_and(|bell| !bell.revents().is_empty()))
    })?;
    let real = entries
        .iter_mut()
        .filter(|entry| matches!(entry.source.0, Waitable::Descriptor(_)));
    for (entry, descriptor) in real.zip(&descriptors) {
        entry.found = events_of(descriptor);
    }
    Ok(count(entries))
}

pub(crate) fn events_of(polled: &PollFd<'_>) -> Events {
    let found = FLAGS
        .iter()
        .map(|&(event, flag)| event.when(polled.revents().intersects(flag)));
    found.fold(Events::NONE, |all, event| all | event)
}

/// Waits for any of `interest` on one source, through signals. `false` if `timeout` is over first.
pub(crate) fn wait_for(
    source: Waitable<'_>,
    interest: Events,
    timeout: Option<Duration>,
) -> io::Result<bool> {
    wait_until(source, interest, deadline(timeout))
}

pub(crate) fn wait_until(
    source: Waitable<'_>,
    interest: Events,
    deadline: Option<Instant>,
) -> io::Result<bool> {
    if let Waitable::Ours(socket) = source
        && socket.needs_driving().is_none()
    {
        return Ok(Parker::with(|parker| {
            while socket
                .watch(Waiter::once(parker.key, interest, &parker.waker))
                .is_empty()
            {
                if is_over(deadline) {
                    socket.unwatch(parker.key);
                    return false;
                }
                parker.sleep(deadline);
            }
            true
        }));
    }
    let mut entry = PollEntry {
        interest,
        ..PollEntry::new(PollSource(source), interest)
    };
    loop {
        match poll_until(slice::from_mut(&mut entry), deadline) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// Repeats `attempt` while it would block, for as long as `patience` says after the first time.
pub(crate) fn retry<T>(
    source: Waitable<'_>,
    interest: Events,
    patience: impl FnOnce() -> Option<Duration>,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let would_block = |outcome: &io::Result<T>| matches!(outcome, Err(error) if error.kind() == ErrorKind::WouldBlock);
    let mut outcome = attempt();
    if would_block(&outcome)
        && let patience = patience()
        && patience != Some(Duration::ZERO)
    {
        let deadline = deadline(patience);
        while would_block(&outcome) && !is_over(deadline) && wait_until(source, interest, deadline)?
        {
            outcome = attempt();
        }
    }
    outcome
}
