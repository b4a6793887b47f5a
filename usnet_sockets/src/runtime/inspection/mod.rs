//! Lets `usnetctl` see inside the stack. The first event loop sends usnetd the counters, and starts a
//! thread for each question, so that no answer holds packets up.

mod answer;
mod rows;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;
use usnet_stack::Counters;

use super::daemon::Session;

/// How often the counters are read. They are sent only if they have changed.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// The most questions that are answered at once. The sockets of further ones are closed.
const MAX_THREADS: usize = 8;

pub(super) struct Inspector {
    session: Arc<Session>,
    counters: Counters,
    read_at: Instant,
    /// Each thread holds a clone.
    threads: Arc<()>,
    is_pinned: bool,
}

impl Inspector {
    pub(super) fn new(session: Arc<Session>, is_pinned: bool) -> Self {
        Self {
            is_pinned,
            session,
            counters: Counters::default(),
            read_at: Instant::now(),
            threads: Arc::default(),
        }
    }

    /// Call it after the session has read the daemon's messages. Returns when to be called again.
    pub(super) fn run(&mut self) -> Option<Instant> {
        let now = Instant::now();
        if self.read_at <= now {
            self.counters = self.session.ifaces.stack.counters();
            self.read_at = now + REPORT_INTERVAL;
        }
        for socket in self.session.report(self.counters)? {
            if let Err(error) = self.spawn(socket) {
                tracing::warn!("usnetctl gets no answer: {error}");
            }
        }
        Some(self.read_at)
    }

    fn spawn(&self, socket: OwnedFd) -> io::Result<()> {
        if Arc::strong_count(&self.threads) > MAX_THREADS {
            return Err(io::Error::other(format!(
                "{MAX_THREADS} others are being answered"
            )));
        }
        let (stack, slot) = (
            Arc::clone(&self.session.ifaces.stack),
            Arc::clone(&self.threads),
        );
        let is_pinned = self.is_pinned;
        let work = move || {
            // The event loop may be pinned, and this thread must not compete for its CPU. Otherwise
            // the call is left out, since a service's seccomp filter may forbid it.
            if is_pinned && let Ok(all) = sched_getaffinity(Pid::this()) {
                let _ = sched_setaffinity(Pid::from_raw(0), &all);
            }
            let socket = socket.into();
            if let Err(error) = answer::serve(&stack, &socket) {
                tracing::debug!("an answer to usnetctl has ended early: {error}");
            }
            drop(slot);
        };
        // Without a background thread, this runs on one of the program's, which may take signals.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let spawned = thread::Builder::new()
            .name("usnet-inspect".into())
            .spawn(work);
        mask.thread_set_mask()?;
        spawned.map(drop)
    }
}
