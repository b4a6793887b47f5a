//! Waiting on several descriptors, and waking a thread that does.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

/// An edge-triggered epoll set: a token is reported once for each time something arrives.
#[derive(Debug)]
pub struct Poller(Epoll);

impl Poller {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    /// Reports `token` whenever `descriptor` gets something to read.
    pub fn watch(&self, descriptor: BorrowedFd<'_>, token: u64) -> io::Result<()> {
        self.add(descriptor, EpollFlags::EPOLLIN, token)
    }

    /// Reports `token` only when the other end of the connection is closed.
    pub fn watch_hangup(&self, descriptor: BorrowedFd<'_>, token: u64) -> io::Result<()> {
        self.add(descriptor, EpollFlags::EPOLLRDHUP, token)
    }

    fn add(&self, descriptor: BorrowedFd<'_>, flags: EpollFlags, token: u64) -> io::Result<()> {
        Ok(self.0.add(
            descriptor,
            EpollEvent::new(flags | EpollFlags::EPOLLET, token),
        )?)
    }

    /// Stops watching. Closing is not enough if another process has a copy of the descriptor.
    pub fn forget(&self, descriptor: BorrowedFd<'_>) {
        let _ = self.0.delete(descriptor);
    }

    /// Waits for tokens, for at most `timeout` rounded up to a millisecond. May return none early.
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<impl Iterator<Item = u64> + use<>> {
        let timeout = timeout.map_or(EpollTimeout::NONE, |timeout| {
            EpollTimeout::try_from(timeout.as_micros().div_ceil(1000)).unwrap_or(EpollTimeout::MAX)
        });
        let mut events = [EpollEvent::empty(); 32];
        let count = match self.0.wait(&mut events, timeout) {
            Err(Errno::EINTR) => 0,
            result => result?,
        };
        Ok(events.into_iter().take(count).map(|event| event.data()))
    }
}

/// An eventfd. Under a [`Poller`] each write is reported, so it never needs reading.
pub(crate) fn event() -> io::Result<OwnedFd> {
    Ok(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into())
}

/// Lets other threads end a [`Poller::wait`].
#[derive(Debug)]
pub struct Alarm(OwnedFd);

impl Alarm {
    /// An alarm that `poller` reports as `token`.
    pub fn new(poller: &Poller, token: u64) -> io::Result<Self> {
        let event = event()?;
        poller.watch(event.as_fd(), token)?;
        Ok(Self(event))
    }

    /// Ends the current wait, or else the next one.
    pub fn ring(&self) {
        // It could fail only after 2⁶⁴ rings.
        let _ = nix::unistd::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
