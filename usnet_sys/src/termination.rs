//! Runs a cleanup function before SIGTERM, SIGINT, SIGHUP or SIGABRT kills the process.
//!
//! A signal handler may take no lock, so it only wakes a thread that [`install`] has started. That
//! thread runs the cleanup. The process dies of the signal once the cleanup has finished or
//! stalled.

use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use std::{io, ptr, thread};

use libc::{c_int, c_void, siginfo_t};
use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{
    self, SIGABRT, SIGHUP, SIGINT, SIGTERM, SaFlags, SigAction, SigHandler, SigSet, SigmaskHow,
    Signal,
};
use nix::time::ClockId;
use nix::unistd::{Pid, getpid};

const SIGNALS: [Signal; 4] = [SIGTERM, SIGINT, SIGHUP, SIGABRT];
/// A stall is measured by counting sleeps of this length. A clock would mistake SIGSTOP for a
/// stall.
const TICK: Duration = Duration::from_millis(2);
/// After this many ticks without progress the interrupted thread resumes, since it may hold a lock
/// that the cleanup needs.
const RESUME_AFTER: u32 = 50;
/// The cleanup is abandoned after this many stalled ticks: an aborted thread keeps its locks.
const GIVE_UP_AFTER: u32 = 1000;

/// Signals this close together count as one: `timeout(1)` signals its child and then the process
/// group.
const SAME_REQUEST: Duration = Duration::from_millis(50);

/// The process that runs the cleanup thread, and the eventfd that wakes that thread.
static WATCHER: OnceLock<(Pid, EventFd)> = OnceLock::new();
/// The signal that the process is going to die of, or 0.
static RECEIVED: AtomicI32 = AtomicI32::new(0);
/// When the first signal came, in microseconds of the monotonic clock.
static RECEIVED_AT: AtomicU64 = AtomicU64::new(0);
static PROGRESS: AtomicU32 = AtomicU32::new(0);
static CLEANED_UP: AtomicBool = AtomicBool::new(false);

/// Arranges for `cleanup` to run on its own thread before one of the four signals kills the
/// process. It must call [`note_progress`] at least every 50 ms. A second signal kills at once.
///
/// A signal that the program handles or ignores, now or later, is left to the program. Only the
/// first call has any effect.
pub fn install(cleanup: fn()) -> io::Result<()> {
    let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
    if WATCHER.set((getpid(), event)).is_err() {
        return Ok(());
    }
    // The thread inherits the mask, so it cannot steal a signal from the program's `sigwait`.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let builder = thread::Builder::new().name("usnet-signals".into());
    let spawned = builder.spawn(move || watch(cleanup));
    mask.thread_set_mask()?;
    spawned?;

    // PID 1 ignores signals that it has no handler for, so installing one would make them fatal.
    let is_fatal = |&signal: &Signal| signal == SIGABRT || getpid().as_raw() != 1;
    let flags = SaFlags::SA_RESTART | SaFlags::SA_NODEFER;
    let ours = SigAction::new(SigHandler::SigAction(handle), flags, SigSet::empty());
    for signal in SIGNALS.into_iter().filter(is_fatal) {
        if action_of(signal).sa_sigaction == libc::SIG_DFL {
            // SAFETY: `handle` uses only atomics and async-signal-safe system calls.
            unsafe { signal::sigaction(signal, &ours) }?;
        }
    }
    Ok(())
}

/// Reports that the cleanup is not stuck.
pub fn note_progress() {
    PROGRESS.fetch_add(1, SeqCst);
}

/// Blocks for ever if a signal has come, so that the process dies of the signal instead of exiting
/// normally.
pub fn yield_to_signal() {
    while RECEIVED.load(SeqCst) != 0 && wakeup().is_some() {
        thread::sleep(TICK);
    }
}

/// The cleanup thread's eventfd. `None` in a forked child, which inherits the handlers but not the
/// thread.
fn wakeup() -> Option<&'static EventFd> {
    let (process, event) = WATCHER.get()?;
    (*process == getpid()).then_some(event)
}

fn action_of(signal: Signal) -> libc::sigaction {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: Without a new action it only writes the current one, for which there is room.
    unsafe { libc::sigaction(signal as c_int, ptr::null(), action.as_mut_ptr()) };
    // SAFETY: All zeros are a valid `sigaction` too.
    unsafe { action.assume_init() }
}

extern "C" fn handle(number: c_int, info: *mut siginfo_t, _: *mut c_void) {
    let errno = Errno::last_raw();
    // Tokio and signal-hook chain to the handler that they replaced. If ours is no longer the
    // installed handler, the program is handling the signal itself.
    if let Ok(signal) = Signal::try_from(number)
        && let action = action_of(signal)
        && action.sa_sigaction == handle as *const () as libc::sighandler_t
    {
        // A program that restored our handler with `signal(2)` has lost `SA_SIGINFO`.
        let has_info = action.sa_flags & libc::SA_SIGINFO != 0 && !info.is_null();
        // SAFETY: With that flag the kernel passes a valid `siginfo_t`.
        let is_raised = !has_info || unsafe { (*info).si_code } == libc::SI_TKILL;
        let is_abort = signal == SIGABRT && is_raised;
        terminate(signal, is_abort);
    }
    Errno::set_raw(errno);
}

/// Starts the cleanup and blocks the interrupted thread meanwhile, since without our handler that
/// thread would not have run again.
fn terminate(signal: Signal, is_abort: bool) {
    let Some(wakeup) = wakeup() else {
        return die_of(signal);
    };
    let now =
        (ClockId::CLOCK_MONOTONIC.now()).map_or(0, |it| Duration::from(it).as_micros() as u64);
    if let Err(earlier) = RECEIVED_AT.compare_exchange(0, now, SeqCst, SeqCst)
        && !is_abort
        && Duration::from_micros(now.saturating_sub(earlier)) < SAME_REQUEST
    {
        return;
    }
    let first = RECEIVED.compare_exchange(0, signal as c_int, SeqCst, SeqCst);
    // A second signal kills at once, unless it is just another thread that aborts.
    if (first.is_err() && !is_abort) || (first.is_ok() && wakeup.write(1).is_err()) {
        return die_of(signal);
    }
    // Die on this thread, so that a core dump shows the thread that aborted.
    if is_abort {
        wait_for_cleanup(GIVE_UP_AFTER);
    }
    if is_abort || wait_for_cleanup(RESUME_AFTER) {
        die_of(received());
    }
}

fn received() -> Signal {
    Signal::try_from(RECEIVED.load(SeqCst)).unwrap_or(SIGABRT)
}

fn watch(cleanup: fn()) {
    // All signals are blocked here, so the read fails only if the program closed the eventfd. The
    // handler's write then fails too.
    if wakeup().is_none_or(|wakeup| wakeup.read().is_err()) {
        return;
    }
    let die = || {
        // Give the thread in the signal handler time to raise the signal first.
        thread::sleep(TICK * RESUME_AFTER);
        die_of(received());
    };
    // The cleanup runs on this thread because a new one may never start: after a stack overflow,
    // std holds a lock that spawning needs. In that case the SIGABRT handler acts as the watchdog.
    let watchdog = thread::Builder::new().name("usnet-watchdog".into());
    let _ = watchdog.spawn(move || {
        wait_for_cleanup(GIVE_UP_AFTER);
        die();
    });
    cleanup();
    CLEANED_UP.store(true, SeqCst);
    die();
}

/// Returns `true` once the cleanup has finished, or `false` after `ticks` without progress.
fn wait_for_cleanup(ticks: u32) -> bool {
    let (mut seen, mut stalled) = (PROGRESS.load(SeqCst), 0);
    while stalled < ticks && !CLEANED_UP.load(SeqCst) {
        thread::sleep(TICK);
        let before = std::mem::replace(&mut seen, PROGRESS.load(SeqCst));
        stalled = if before == seen { stalled + 1 } else { 0 };
    }
    stalled < ticks
}

/// Raises the signal with its default action. It returns only in PID 1, which ignores that; `abort`
/// then kills the process by other means.
fn die_of(signal: Signal) {
    // SAFETY: The default action runs no code of ours.
    let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
    let _ = SigSet::from(signal).thread_unblock();
    let _ = signal::raise(signal);
}
