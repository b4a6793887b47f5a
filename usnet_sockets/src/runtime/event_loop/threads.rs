//! Who works the pump: a background thread for each shard, or else the callers, each for one turn.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;
use usnet_sys::Context;

use super::{Driver, ensure_usable};
use crate::socket::{Drive, no_copy};

impl Driver {
    /// Begins each of the program's calls.
    #[inline]
    pub(super) fn enter(&self) -> io::Result<()> {
        ensure_usable()?;
        no_copy::ensure_not_reentered()?;
        if self.stack.take_budget_check() {
            self.refresh_budget();
        }
        self.run_once();
        Ok(())
    }

    pub(super) fn needs_driving(self: &Arc<Self>) -> Option<Arc<dyn Drive>> {
        self.is_undriven
            .load(Ordering::SeqCst)
            .then(|| Arc::clone(self) as _)
    }

    /// Lets a moment pass in which the stack gets on.
    pub(super) fn pause(&self, moment: Duration) {
        thread::sleep(moment);
        self.run_once();
    }

    /// Starts the background threads, unless they run.
    pub(super) fn spawn(self: &Arc<Self>) -> io::Result<()> {
        ensure_usable()?;
        let mut running = self.threads.lock();
        for shard in running.len()..self.lanes.len() {
            running.push(self.spawn_for(shard)?);
        }
        Ok(())
    }

    fn spawn_for(self: &Arc<Self>, shard: usize) -> io::Result<JoinHandle<()>> {
        let driver = Arc::clone(self);
        let work = move || {
            driver.is_undriven.store(false, Ordering::SeqCst);
            let pump = driver.lanes[shard].pump.lock().take();
            pump.map(|pump| driver.guard(|| pump.run(&driver)));
        };

        // The thread inherits its processors and its signal mask, so no signal ever goes to it.
        let (this, mut pinned) = (Pid::from_raw(0), CpuSet::new());
        let processors = self.processor.map(|processor| {
            let before = sched_getaffinity(this)?;
            pinned
                .set(processor + shard)
                .and_then(|()| sched_setaffinity(this, &pinned))
                .map(|()| before)
        });
        let processors = processors
            .transpose()
            .context("BG_THREAD_PIN_CPU_ID: no such processor for this process")?;
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let spawned = thread::Builder::new().name("usnet".into()).spawn(work);
        mask.thread_set_mask()?;
        processors.map_or(Ok(()), |before| sched_setaffinity(this, &before))?;
        spawned
    }

    /// If the pump ever stops by itself, all sockets fail. Returns whether it goes on.
    fn guard(&self, work: impl FnOnce() -> io::Result<()>) -> bool {
        let outcome = panic::catch_unwind(AssertUnwindSafe(work))
            .unwrap_or_else(|_| Err(io::Error::other("it panicked")));
        let Err(error) = outcome.context("usnet_sockets has stopped taking frames") else {
            return true;
        };
        tracing::error!("{error}");
        self.is_undriven.store(false, Ordering::SeqCst);
        self.failure.get_or_init(|| error.to_string());
        self.fail_sockets(self.attachment.lock(), &error);
        false
    }

    /// Delivers what was written, as an exit does, and ends the threads.
    pub(super) fn stop(self: &Arc<Self>) {
        let threads = std::mem::take(&mut *self.threads.lock());
        // A waker may own a socket, and be dropped there.
        let is_here = threads
            .iter()
            .any(|it| it.thread().id() == thread::current().id());
        if !is_here {
            self.finish();
        }
        self.is_stopped.store(true, Ordering::SeqCst);
        self.is_undriven.store(false, Ordering::SeqCst);
        self.ring_all();
        for thread in threads.into_iter().filter(|_| !is_here) {
            // Its panics are caught.
            let _ = thread.join();
        }
    }
}

impl Drive for Driver {
    #[inline]
    fn run_once(&self) -> bool {
        if !self.is_undriven.load(Ordering::SeqCst)
            || ensure_usable()
                .and_then(|()| no_copy::ensure_not_reentered())
                .is_err()
        {
            return false;
        }
        let mut place = self.first().pump.lock();
        // It uses wakers and drops them, and one may own a socket.
        no_copy::forbidding_reentry(|| place.take_if(|pump| !self.guard(|| pump.turn(self))));
        place.is_some()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.first().poller.as_fd()
    }

    #[cfg(feature = "mio")]
    fn start_thread(self: Arc<Self>) -> io::Result<()> {
        self.spawn()
    }
}
