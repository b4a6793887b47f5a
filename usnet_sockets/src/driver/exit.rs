//! The stack ends with the process, and is not in a forked child. What a kernel would do for a
//! process that has exited is done here, just before it does.

use std::io;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::unistd::{Pid, gettid};
use usnet_devices::os::lifecycle;

use super::park::block_until;
use super::{DRIVER, Driver};
use crate::stack::Milestone;

/// How long the end of a stream is waited for, once its data has arrived. It allows for one loss.
const FIN_PATIENCE: Duration = Duration::from_millis(300);

/// The thread that is running the exit handlers.
static EXITING: OnceLock<Pid> = OnceLock::new();
/// When the other threads may go on, in case a later exit handler waits for one of them.
static RELEASE: OnceLock<Instant> = OnceLock::new();
const GRACE: Duration = Duration::from_secs(1);

pub(super) fn install() -> io::Result<()> {
    extern "C" fn at_exit() {
        if let Some(driver) = DRIVER.get().filter(|_| !lifecycle::is_forked())
            && EXITING.set(gettid()).is_ok()
        {
            driver.finish();
            RELEASE.get_or_init(|| Instant::now() + GRACE);
        }
    }
    lifecycle::watch_for_forks()?;
    lifecycle::at_exit(at_exit)
}

/// Fails in a forked child. While the process exits, it holds any other thread back: under the
/// kernel that would be gone before it could see its sockets closed.
#[inline]
pub(crate) fn ensure_usable() -> io::Result<()> {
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

impl Driver {
    /// Closes every socket, and waits for the peers to get what was written.
    fn finish(&self) {
        self.stack.unlisten_all(self.now());
        let sockets = self.stack.sockets();
        sockets
            .iter()
            .for_each(|socket| self.stack.close(self.now(), socket));
        for (milestone, patience) in [
            (Milestone::Data, self.linger),
            (Milestone::Fin, FIN_PATIENCE.min(self.linger)),
        ] {
            let deadline = Instant::now() + patience;
            for socket in &sockets {
                let reached = block_until(deadline, |waker| {
                    self.stack.poll_past(socket, milestone, waker)
                });
                if reached.is_none() && milestone == Milestone::Data {
                    // The peer must not take a part for the whole, or wait for the rest.
                    self.stack.reset(self.now(), socket);
                }
            }
        }
    }
}
