//! The system calls behind a port's rings, as a trait so that tests can simulate the kernel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use usnet_sys::netmap;

/// The other owner of a port's rings: the kernel, or a simulation of it.
pub trait Driver: Send + Sync {
    /// `NIOCRXSYNC`: returns the slots that were read, and makes new frames visible.
    fn receive(&self) -> io::Result<()>;
    /// `NIOCTXSYNC`: sends the filled slots, and returns those that were sent.
    fn transmit(&self) -> io::Result<()>;
    /// The descriptor that becomes readable when frames arrive.
    fn readiness(&self) -> BorrowedFd<'_>;
}

impl Driver for OwnedFd {
    fn receive(&self) -> io::Result<()> {
        netmap::synchronize(self.as_fd(), false)
    }

    fn transmit(&self) -> io::Result<()> {
        netmap::synchronize(self.as_fd(), true)
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}
