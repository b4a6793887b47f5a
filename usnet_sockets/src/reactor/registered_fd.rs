//! Registers a borrowed fd with Tokio's I/O driver.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use tokio::io::unix::AsyncFd;

pub(super) type RegisteredFd = AsyncFd<KeptOpen>;

/// An fd, and the owner that keeps it open.
pub(super) struct KeptOpen(RawFd, #[expect(dead_code)] Box<dyn Send + Sync>);

impl AsRawFd for KeptOpen {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

#[track_caller]
pub(super) fn register(
    descriptor: BorrowedFd<'_>,
    owner: impl Send + Sync + 'static,
) -> io::Result<RegisteredFd> {
    // `AsyncFd::new` is deprecated because the fd must outlive the registration. `KeptOpen` ensures
    // that.
    #[allow(deprecated)]
    AsyncFd::new(KeptOpen(descriptor.as_raw_fd(), Box::new(owner)))
}
