//! Lets a library finish its work before SIGTERM, SIGINT, SIGHUP or an abort kills the process.
//!
//! A signal handler may take no lock, so it only wakes a thread that has slept since [`install`].
//! That runs the cleanup. The process dies when the cleanup is over or has stalled.

use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use std::{io, ptr, thread};

use libc::{c_int, c_void, siginfo_t};
use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, SigmaskHow, Signal};
use nix::time::ClockId;
use nix::unistd::{Pid, getpid};

const SIGNALS: [Signal; 4] = [
    Signal::SIGTERM,
    Signal::SIGINT,
    Signal::SIGHUP,
    Signal::SIGABRT,
];
/// Stalls are counted in sleeps of this length, so that a stopped process is not taken for stalled.
const TICK: Duration = Duration::from_millis(2);
/// After so many ticks without progress the interrupted thread goes on, since it may hold a lock
/// that the cleanup needs.
const RESUME_AFTER: u32 = 50;
/// After so many the cleanup is given up: a thread that has aborted never releases its locks.
const GIVE_UP_AFTER: u32 = 1000;

/// Signals that come so close together are one request: `timeout` signals its child and then the group.
const SAME_REQUEST: Duration = Duration::from_millis(50);

/// The process that has the sleeping thread, and what wakes that.
static WATCHER: OnceLock<(Pid, EventFd)> = OnceLock::new();
/// The signal that the process is going to die of, or 0.
static RECEIVED: AtomicI32 = AtomicI32::new(0);
/// When that came, in microseconds of the monotonic clock.
static RECEIVED_AT: AtomicU64 = AtomicU64::new(0);
static PROGRESS: AtomicU32 = AtomicU32::new(0);
static CLEANED_UP: AtomicBool = AtomicBool::new(false);

/// Has `cleanup` run on a thread of its own before one of the four signals kills the process. It
/// must call [`note_progress`] at least every 50 ms. A second signal kills at once.
///
/// A signal that the program handles or ignores, now or later, is left to it. Only the first call
/// has any effect.
pub fn install(cleanup: fn()) -> io::Result<()> {
    let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
    if WATCHER.set((getpid(), event)).is_err() {
        return Ok(());
    }
    // The thread inherits the mask, so it takes no signal that the program waits for.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let builder = thread::Builder::new().name("usnet-signals".into());
    let spawned = builder.spawn(move || watch(cleanup));
    mask.thread_set_mask()?;
    spawned?;

    // A container's first process ignores the signals for which it has no handler.
    let is_fatal = |&signal: &Signal| signal == Signal::SIGABRT || getpid().as_raw() != 1;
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

/// Says that the cleanup is not stuck.
pub fn note_progress() {
    PROGRESS.fetch_add(1, SeqCst);
}

/// Never returns if a signal has come, so that the process dies of that and does not exit first.
pub fn yield_to_signal() {
    while RECEIVED.load(SeqCst) != 0 && wakeup().is_some() {
        thread::sleep(TICK);
    }
}

/// `None` in a forked child, which has the handlers and not the thread.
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
    // The handlers of Tokio and signal-hook call the one that they replaced. The signal is then the
    // program's to deal with.
    if let Ok(signal) = Signal::try_from(number)
        && let action = action_of(signal)
        && action.sa_sigaction == handle as *const () as libc::sighandler_t
    {
        // A program that has put us back with `signal(2)` has dropped the flag.
        let has_info = action.sa_flags & libc::SA_SIGINFO != 0 && !info.is_null();
        // SAFETY: With that flag the kernel passes a valid `siginfo_t`.
        let is_raised = !has_info || unsafe { (*info).si_code } == libc::SI_TKILL;
        let is_abort = signal == Signal::SIGABRT && is_raised;
        terminate(signal, is_abort);
    }
    Errno::set_raw(errno);
}

/// Holds the interrupted thread while the cleanup runs, as the kernel would have stopped it.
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
    // A second thread that aborts is not asking us to hurry.
    if (first.is_err() && !is_abort) || (first.is_ok() && wakeup.write(1).is_err()) {
        return die_of(signal);
    }
    // On this thread, so that a core dump shows the one that has aborted.
    if wait_for_cleanup(if is_abort {
        GIVE_UP_AFTER
    } else {
        RESUME_AFTER
    }) || is_abort
    {
        die_of(received());
    }
}

fn received() -> Signal {
    Signal::try_from(RECEIVED.load(SeqCst)).unwrap_or(Signal::SIGABRT)
}

fn watch(cleanup: fn()) {
    // With all signals blocked, only a closed descriptor fails this. Then the handler's write fails too.
    if wakeup().is_none_or(|wakeup| wakeup.read().is_err()) {
        return;
    }
    let die = || {
        // The thread in the handler goes first, if it is still there.
        thread::sleep(TICK * RESUME_AFTER);
        die_of(received());
    };
    // The cleanup runs here because a new thread may never start: after a stack overflow, std holds
    // a lock that it needs. The handler of an abort is a watchdog too.
    let watchdog = thread::Builder::new().name("usnet-watchdog".into());
    let _ = watchdog.spawn(move || {
        wait_for_cleanup(GIVE_UP_AFTER);
        die();
    });
    cleanup();
    CLEANED_UP.store(true, SeqCst);
    die();
}

/// Returns whether the cleanup is over. Otherwise it has made no progress for so many `ticks`.
fn wait_for_cleanup(ticks: u32) -> bool {
    let (mut seen, mut stalled) = (PROGRESS.load(SeqCst), 0);
    while stalled < ticks && !CLEANED_UP.load(SeqCst) {
        thread::sleep(TICK);
        let before = std::mem::replace(&mut seen, PROGRESS.load(SeqCst));
        stalled = if before == seen { stalled + 1 } else { 0 };
    }
    stalled < ticks
}

/// Returns only in a container's first process, where `abort` then goes on to kill it otherwise.
fn die_of(signal: Signal) {
    // SAFETY: The default action runs no code of ours.
    let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
    let _ = SigSet::from(signal).thread_unblock();
    let _ = signal::raise(signal);
}
