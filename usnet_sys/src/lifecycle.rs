//! Notices this process's `exit` and `fork`, and another process's exit.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Registers `handler` to run when `main` returns or a thread calls `exit`. A forked child inherits
/// it.
pub fn at_exit(handler: extern "C" fn()) -> io::Result<()> {
    // SAFETY: The handler is a safe function that lives as long as the program.
    match unsafe { libc::atexit(handler) } {
        0 => Ok(()),
        _ => Err(io::ErrorKind::OutOfMemory.into()),
    }
}

/// Makes [`is_forked`] true in every child that is forked from now on.
pub fn watch_for_forks() -> io::Result<()> {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    // SAFETY: The handler only stores to an atomic, which is allowed after a fork.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}

/// Whether this is a forked copy of a process that had called [`watch_for_forks`].
#[inline]
pub fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Runs `child` in a forked copy of this process, and returns how that copy exited.
///
/// For tests only: `child` must take no lock that another thread could have held, except malloc's.
#[cfg(feature = "testing")]
pub fn in_forked_child(child: impl FnOnce() -> i32) -> io::Result<nix::sys::wait::WaitStatus> {
    // SAFETY: The C library keeps malloc usable in the child. A lock that another thread held at
    // the fork stays locked, which can hang the child and cannot corrupt it.
    match unsafe { nix::unistd::fork() }? {
        nix::unistd::ForkResult::Child => std::process::exit(child()),
        nix::unistd::ForkResult::Parent { child } => Ok(nix::sys::wait::waitpid(child, None)?),
    }
}

/// A descriptor that becomes readable when one process has exited.
#[derive(Debug)]
pub struct PidFd(OwnedFd);

impl PidFd {
    /// Opens a pidfd for the process that currently has this id.
    pub fn of(process: i32) -> io::Result<Self> {
        // SAFETY: It takes no pointers.
        let raw = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, process, 0) })?;
        // SAFETY: The descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(raw as i32) }))
    }

    /// Whether the process has exited, or does within `timeout`.
    pub fn ends_within(&self, timeout: Duration) -> bool {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
