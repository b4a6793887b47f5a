//! Whether the calling thread may use the stack: not in a forked child, and not while another
//! thread closes the sockets for an exit.

use std::io;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::unistd::{Pid, gettid};
use usnet_sys::lifecycle;

use crate::socket::no_copy;

/// How long after our exit handler the other threads stay held. They cannot be held for ever, since
/// a later exit handler may wait for one of them.
const HOLD: Duration = Duration::from_secs(1);

/// The thread that is closing the sockets.
static EXITING: OnceLock<Pid> = OnceLock::new();
/// When the other threads may continue.
static RELEASE: OnceLock<Instant> = OnceLock::new();

/// Makes this the exiting thread. Returns `false` if another thread is.
pub(super) fn begin_exit() -> bool {
    EXITING.set(gettid()).is_ok()
}

pub(super) fn finish_exit() {
    RELEASE.get_or_init(|| Instant::now() + HOLD);
}

/// Blocks until [`finish_exit`].
pub(super) fn wait_for_exit() {
    RELEASE.wait();
}

/// Whether this thread must not take the stack's locks. Its next socket call fails and says why.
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
