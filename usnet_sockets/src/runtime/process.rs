//! Whether the calling thread may use the stack: not in a forked child, and not while another
//! thread closes the sockets for an exit.

use std::io;
use std::sync::OnceLock;
use std::time::Instant;

use nix::unistd::{Pid, gettid};
use usnet_sys::lifecycle;

use crate::socket::no_copy;

/// The thread that is closing the sockets for an exit or a fatal signal.
pub(super) static EXITING: OnceLock<Pid> = OnceLock::new();
/// When the other threads may continue. It is set once an exit has closed the sockets.
pub(super) static RELEASE: OnceLock<Instant> = OnceLock::new();

/// Whether locking the stack could deadlock: in a forked child, or in a callback from the stack.
#[inline]
pub(super) fn must_not_lock() -> bool {
    lifecycle::is_forked() || no_copy::ensure_not_reentered().is_err()
}

/// Fails in a forked child. During an exit, blocks all other threads: with kernel sockets they
/// would be killed before they could see their sockets close.
#[inline]
pub(super) fn ensure_usable() -> io::Result<()> {
    if lifecycle::is_forked() {
        let message =
            "usnet_sockets was started before this process was forked, and stays with the parent";
        return Err(io::Error::new(io::ErrorKind::Unsupported, message));
    }
    if EXITING.get().is_some_and(|&exiting| exiting != gettid()) {
        std::thread::sleep(RELEASE.wait().saturating_duration_since(Instant::now()));
    }
    Ok(())
}
