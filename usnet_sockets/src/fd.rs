//! `poll(2)` on kernel fds, in terms of [`Events`].

use std::io::Result;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};

use crate::events::Events;

#[cfg(target_os = "linux")]
const POLLRDHUP: PollFlags = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
#[cfg(not(target_os = "linux"))]
const POLLRDHUP: PollFlags = PollFlags::empty();

const FLAGS: [(Events, PollFlags); 5] = [
    (Events::READABLE, PollFlags::POLLIN),
    (Events::WRITABLE, PollFlags::POLLOUT),
    (Events::READ_CLOSED, POLLRDHUP),
    (Events::HANGUP, PollFlags::POLLHUP),
    (Events::ERROR, PollFlags::POLLERR.union(PollFlags::POLLNVAL)),
];
/// A timeout that every system's `poll` accepts. Longer waits are repeated.
const MAX_TIMEOUT: Duration = Duration::from_secs(86_400);

/// The instant at which `timeout` expires. `None` is never.
pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

pub(crate) fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}

pub(crate) fn poll_fd(fd: BorrowedFd<'_>, interest: Events) -> PollFd<'_> {
    let wanted = FLAGS.iter().filter(|(event, _)| interest.contains(*event));
    PollFd::new(fd, wanted.map(|&(_, flag)| flag).collect())
}

/// Calls `poll(2)` once. It may return before `deadline` with nothing ready.
pub(crate) fn poll(fds: &mut [PollFd<'_>], deadline: Option<Instant>) -> nix::Result<()> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let timeout = left.unwrap_or(MAX_TIMEOUT).min(MAX_TIMEOUT);
    #[cfg(target_os = "linux")]
    let polled = nix::poll::ppoll(fds, Some(timeout.into()), None);
    #[cfg(not(target_os = "linux"))]
    let polled = nix::poll::poll(fds, timeout.as_micros().div_ceil(1000).min(65_535) as u16);
    polled.map(drop)
}

/// What [`poll`] has reported for an fd that was polled for `interest`.
pub(crate) fn revents(polled: &PollFd<'_>, interest: Events) -> Result<Events> {
    let Some(flags) = polled.revents() else {
        // nix does not know POLLRDHUP, and hides all flags when that is set. Poll for the others.
        let others = interest.without(Events::READ_CLOSED);
        return Ok(Events::READ_CLOSED | wait(polled.as_fd(), others, Some(Duration::ZERO))?);
    };
    let found = FLAGS.iter().filter(|(_, flag)| flags.intersects(*flag));
    Ok(found.fold(Events::NONE, |all, &(event, _)| all | event))
}

/// Waits for `interest` on one fd, and retries on `EINTR`. The result is empty after a timeout.
pub(crate) fn wait(fd: BorrowedFd, interest: Events, timeout: Option<Duration>) -> Result<Events> {
    let (mut fds, deadline) = ([poll_fd(fd, interest)], deadline(timeout));
    loop {
        match poll(&mut fds, deadline) {
            Err(Errno::EINTR) => continue,
            polled => polled?,
        }
        let found = revents(&fds[0], interest)?;
        if !found.is_empty() || has_passed(deadline) {
            return Ok(found);
        }
    }
}

#[cfg(target_os = "linux")]
#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_half_closed_fd_reports_its_other_events_too() {
        let (ours, peer) = UnixStream::pair().unwrap();
        peer.shutdown(Shutdown::Write).unwrap();
        let all = Events::READABLE | Events::WRITABLE | Events::READ_CLOSED;
        for interest in [all, Events::READ_CLOSED, Events::READABLE] {
            assert_eq!(wait(ours.as_fd(), interest, None).unwrap(), interest);
        }
    }
}
