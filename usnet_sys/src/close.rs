//! Closes descriptors that came from an untrusted client, without letting the client block us.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{
    self, SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

/// The most closes that may be pending in the background.
const MAX_PENDING: usize = 256;
const TIMEOUT: Duration = Duration::from_millis(50);

/// Interrupts a `close` that blocks under `SO_LINGER`. `SIGURG` is ignored by default.
const INTERRUPTION: Signal = Signal::SIGURG;
const INTERRUPT_AFTER: Duration = Duration::from_millis(1);

/// Lets the functions here interrupt a `close` that waits under `SO_LINGER`. It installs a handler
/// for `SIGURG` in the whole process.
pub fn interrupt_lingering() -> nix::Result<()> {
    extern "C" fn nothing(_: libc::c_int) {}
    let handler = SigHandler::Handler(nothing);
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: A handler that does nothing is safe at any point.
    unsafe { signal::sigaction(INTERRUPTION, &action) }.map(drop)
}

/// Signals this thread repeatedly, until the timer is dropped.
fn start_interrupting() -> nix::Result<Timer> {
    let target = SigevNotify::SigevThreadId {
        signal: INTERRUPTION,
        thread_id: nix::unistd::gettid().as_raw(),
        si_value: 0,
    };
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(target))?;
    let interval = Expiration::Interval(INTERRUPT_AFTER.into());
    timer.set(interval, TimerSetTimeFlags::empty())?;
    Ok(timer)
}

/// Drops `descriptors` on another thread, and waits up to 50 ms. Returns whether they are closed.
///
/// The last close of a socket with `SO_LINGER`, or of a file on a client's FUSE file system, blocks
/// for as long as the client chooses.
pub fn close_with_timeout(descriptors: impl Send + 'static) -> bool {
    let closed = close_in_background(descriptors);
    closed.recv_timeout(TIMEOUT).is_ok()
}

/// As [`close_with_timeout`], without waiting. The channel gets a message when they are closed.
pub fn close_in_background(descriptors: impl Send + 'static) -> mpsc::Receiver<()> {
    static PENDING: AtomicUsize = AtomicUsize::new(0);
    let (done, closed) = mpsc::channel();
    if PENDING.load(Ordering::Relaxed) >= MAX_PENDING {
        tracing::warn!("leaking descriptors: {MAX_PENDING} from clients have not closed yet");
        std::mem::forget(descriptors);
        return closed;
    }
    PENDING.fetch_add(1, Ordering::Relaxed);
    let close = move || {
        let timer = start_interrupting();
        drop((descriptors, timer));
        let _ = done.send(());
        PENDING.fetch_sub(1, Ordering::Relaxed);
    };
    if std::thread::Builder::new().spawn(close).is_err() {
        PENDING.fetch_sub(1, Ordering::Relaxed);
    }
    closed
}
