//! Waits on several descriptors with epoll, and wakes a thread that is waiting.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

/// An edge-triggered epoll set: a token is reported once for each time something arrives.
#[derive(Debug)]
pub struct Poller(Epoll);

impl AsFd for Poller {
    /// Readable while there are tokens to report.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl Poller {
    /// The most tokens from one [`Self::wait`].
    pub const MAX_TOKENS: usize = 32;

    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    /// Reports `token` whenever `descriptor` gets something to read.
    pub fn watch(&self, descriptor: BorrowedFd<'_>, token: u64) -> io::Result<()> {
        self.add(descriptor, EpollFlags::EPOLLIN, token)
    }

    /// Also reports an already watched descriptor whenever it becomes writable.
    pub fn watch_writable(&self, descriptor: BorrowedFd<'_>, token: u64) -> io::Result<()> {
        let mut event = edge_triggered(EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT, token);
        Ok(self.0.modify(descriptor, &mut event)?)
    }

    fn add(&self, descriptor: BorrowedFd<'_>, flags: EpollFlags, token: u64) -> io::Result<()> {
        Ok(self.0.add(descriptor, edge_triggered(flags, token))?)
    }

    /// Stops watching. Closing is not enough if another process has a copy of the descriptor.
    pub fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        let _ = self.0.delete(descriptor);
    }

    /// Waits for at most `timeout`, and returns the ready tokens. A signal ends the wait early.
    ///
    /// It uses `epoll_pwait2`, because `epoll_wait` counts only in milliseconds.
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<impl Iterator<Item = u64> + use<>> {
        // `struct __kernel_timespec`, which is the same on every architecture.
        let time = timeout.map(|it| [it.as_secs().min(1 << 30), it.subsec_nanos().into()]);
        let time = time.as_ref().map_or(ptr::null(), ptr::from_ref);
        let mut events = [EpollEvent::empty(); Self::MAX_TOKENS];
        let (set, list, len) = (self.0.0.as_raw_fd(), events.as_mut_ptr(), events.len());
        let (call, no_mask) = (libc::SYS_epoll_pwait2, ptr::null::<()>());
        // SAFETY: `list` has room for `len` events, `time` is null or outlives the call, and there
        // is no signal mask.
        let result = unsafe { libc::syscall(call, set, list, len, time, no_mask, 0_usize) };
        let count = match Errno::result(result) {
            Err(Errno::EINTR) => 0,
            result => result? as usize,
        };
        Ok(events.into_iter().take(count).map(|event| event.data()))
    }
}

fn edge_triggered(flags: EpollFlags, token: u64) -> EpollEvent {
    EpollEvent::new(flags | EpollFlags::EPOLLET, token)
}

/// A non-blocking eventfd. A [`Poller`] reports each write to it, so it never needs to be read.
pub fn eventfd() -> io::Result<OwnedFd> {
    Ok(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?.into())
}

/// Lets other threads end a [`Poller::wait`].
#[derive(Debug)]
pub struct Notifier(OwnedFd);

impl Notifier {
    /// Creates a notifier that `poller` reports as `token`.
    pub fn new(poller: &Poller, token: u64) -> io::Result<Self> {
        let event = eventfd()?;
        poller.watch(event.as_fd(), token)?;
        Ok(Self(event))
    }

    /// Ends the current wait, or else the next one.
    pub fn notify(&self) {
        // The write could fail only after 2⁶⁴ notifications.
        let _ = nix::unistd::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}
