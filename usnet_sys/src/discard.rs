//! Closing descriptors that came from a client.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{
    self, SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

/// The most closes that are left to finish in the background.
const MAX_STUCK: usize = 256;
const PATIENCE: Duration = Duration::from_millis(50);

/// A socket stops lingering when its closer has a signal to handle. This one is otherwise ignored.
const INTERRUPTION: Signal = Signal::SIGURG;
const INTERRUPT_AFTER: Duration = Duration::from_millis(1);

/// Makes [`discard`] cut a socket's lingering short from now on. It takes the process's `SIGURG`.
pub fn interrupt_lingering() -> nix::Result<()> {
    extern "C" fn nothing(_: libc::c_int) {}
    let action = SigAction::new(
        SigHandler::Handler(nothing),
        SaFlags::SA_RESTART,
        SigSet::empty(),
    );
    // SAFETY: A handler that does nothing is safe at any point.
    unsafe { signal::sigaction(INTERRUPTION, &action) }.map(drop)
}

/// Interrupts this thread again and again, until the result is dropped.
fn interruptions() -> nix::Result<Timer> {
    let notice = SigevNotify::SigevThreadId {
        signal: INTERRUPTION,
        thread_id: nix::unistd::gettid().as_raw(),
        si_value: 0,
    };
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(notice))?;
    timer.set(
        Expiration::Interval(INTERRUPT_AFTER.into()),
        TimerSetTimeFlags::empty(),
    )?;
    Ok(timer)
}

/// Drops `descriptors`, but waits only a moment for that: the last close of a socket that was set
/// to linger, or of a file on a client's file system, blocks for as long as the client chooses.
/// Returns whether they are closed.
pub fn close_with_timeout(descriptors: impl Send + 'static) -> bool {
    close_in_background(descriptors)
        .recv_timeout(PATIENCE)
        .is_ok()
}

/// As [`discard`], without waiting at all. The channel tells when they are closed.
pub fn close_in_background(descriptors: impl Send + 'static) -> mpsc::Receiver<()> {
    static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
    let (done, closed) = mpsc::channel();
    if UNDER_WAY.load(Ordering::Relaxed) >= MAX_STUCK {
        tracing::warn!("leaking descriptors: {MAX_STUCK} from clients have not closed yet");
        std::mem::forget(descriptors);
        return closed;
    }
    UNDER_WAY.fetch_add(1, Ordering::Relaxed);
    let close = move || {
        let timer = interruptions();
        drop((descriptors, timer));
        let _ = done.send(());
        UNDER_WAY.fetch_sub(1, Ordering::Relaxed);
    };
    if std::thread::Builder::new().spawn(close).is_err() {
        UNDER_WAY.fetch_sub(1, Ordering::Relaxed);
    }
    closed
}
