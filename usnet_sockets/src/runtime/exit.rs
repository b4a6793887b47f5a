//! The stack ends with the process, and is not in a forked child. What a kernel would do for a
//! process that has exited or been killed by a signal is done here, just before that.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use nix::unistd::{Pid, gettid};
use parking_lot::Mutex;
use usnet_sys::{lifecycle, termination};

use super::Driver;
use super::stream::Watched;
use crate::events::Events;
use crate::poll::wait_until;
use crate::socket::{Waitable, no_copy};

/// How long the end of a stream is waited for, once its data has arrived. It allows for one loss.
/// Datagrams get as long to find their neighbours.
const FIN_PATIENCE: Duration = Duration::from_millis(300);
/// How often a wait shows that it is not stuck.
const HEARTBEAT: Duration = Duration::from_millis(20);

/// The thread that is closing the sockets.
static EXITING: OnceLock<Pid> = OnceLock::new();
/// When the other threads may go on, in case a later exit handler waits for one of them.
static RELEASE: OnceLock<Instant> = OnceLock::new();
const GRACE: Duration = Duration::from_secs(1);

/// `None` until the handlers are installed.
static DRIVERS: Mutex<Option<Vec<Weak<Driver>>>> = Mutex::new(None);

pub(super) fn register(driver: &Arc<Driver>) -> io::Result<()> {
    extern "C" fn at_exit() {
        if !is_barred() && finish_all() {
            RELEASE.get_or_init(|| Instant::now() + GRACE);
        }
        termination::yield_to_signal();
    }
    fn before_fatal_signal() {
        if !finish_all() {
            // An exit was first.
            RELEASE.wait();
        }
    }
    let mut drivers = DRIVERS.lock();
    if drivers.is_none() {
        lifecycle::watch_for_forks()?;
        lifecycle::at_exit(at_exit)?;
        if let Err(error) = termination::install(before_fatal_signal) {
            tracing::warn!("a signal will lose what was written and not yet delivered: {error}");
        }
    }
    let drivers = drivers.get_or_insert_default();
    drivers.retain(|known| known.strong_count() > 0);
    drivers.push(Arc::downgrade(driver));
    Ok(())
}

/// Finishes every stack. `false` if another thread has begun to.
fn finish_all() -> bool {
    if EXITING.set(gettid()).is_err() {
        return false;
    }
    let drivers = DRIVERS.lock().clone().unwrap_or_default();
    let drivers: Vec<_> = drivers.iter().filter_map(Weak::upgrade).collect();
    // They may be each other's peers, and no other thread is left to drive them.
    for other in drivers.iter().filter(|_| drivers.len() > 1) {
        let _ = other.spawn();
    }
    drivers.iter().for_each(Driver::finish);
    true
}

/// Whether this thread must take none of the stack's locks. Its next call will fail, and say why.
#[inline]
pub(super) fn is_barred() -> bool {
    lifecycle::is_forked() || no_copy::ensure_not_reentered().is_err()
}

/// Fails in a forked child. While the process exits, it holds any other thread back: under the
/// kernel that would be gone before it could see its sockets closed.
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

impl Driver {
    /// Closes every socket, and waits for the peers to get what was written.
    pub(super) fn finish(self: &Arc<Self>) {
        self.stack.unlisten_all(self.now());
        let watched = |socket| Watched {
            driver: Arc::clone(self),
            socket,
        };
        let sockets: Vec<_> = self.stack.sockets().into_iter().map(watched).collect();
        for Watched { socket, .. } in &sockets {
            self.stack.close(self.now(), socket);
            termination::note_progress();
        }
        let deadline = Instant::now() + self.linger;
        for late in sockets
            .iter()
            .filter(|it| !self.reaches(it, Events::DELIVERED, deadline))
        {
            // The peer must not take a part for the whole, or wait for the rest.
            self.stack.reset(self.now(), &late.socket);
        }
        let deadline = Instant::now() + FIN_PATIENCE.min(self.linger);
        for socket in &sockets {
            self.reaches(socket, Events::FINISHED, deadline);
        }
        while self.stack.is_sending(None) && Instant::now() < deadline {
            self.pause(Duration::from_millis(1));
            self.check_pumps();
        }
    }

    /// Whether `milestone` holds for the socket by `deadline`.
    fn reaches(&self, socket: &Watched, milestone: Events, deadline: Instant) -> bool {
        loop {
            let until = deadline.min(Instant::now() + HEARTBEAT);
            match wait_until(Waitable::Ours(socket), milestone, Some(until)) {
                Ok(false) if until < deadline => self.check_pumps(),
                outcome => {
                    termination::note_progress();
                    return outcome.unwrap_or(false);
                }
            }
        }
    }

    /// Waiting is progress only while every pump works. One may have aborted, or wait for the lock
    /// of a thread that has.
    fn check_pumps(&self) {
        let answers = || self.lanes.iter().map(|lane| &lane.has_answered);
        if answers().all(|answer| answer.load(Ordering::SeqCst)) {
            answers().for_each(|answer| answer.store(false, Ordering::SeqCst));
            termination::note_progress();
        }
        self.ring_all();
    }
}
