//! Runs the event loops, which receive frames and run timers: each on a background thread, or else
//! one iteration in each socket call.
//!
//! The background thread takes the frames even under Tokio, and even while a reader is blocked. On two
//! cores, leaving that to Tokio's workers drops axum to 0.61 of the kernel's rate, and leaving it to
//! blocked readers drops a thread-per-connection server to 0.44.

mod maintenance;
mod poll_policy;
mod shard_loop;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;
use parking_lot::Mutex;
use usnet_sys::Context;

use super::daemon::Session;
use super::loop_handle::Receivers;
use super::process::{ensure_usable, must_not_lock};
use super::routing::Routing;
use super::shadow::ShadowSockets;
use super::stack::SharedStack;
use super::udp_ports::UdpPorts;
use crate::config::Config;
use crate::socket::{Drive, no_copy};
use shard_loop::EventLoop;

pub(crate) struct EventLoops {
    /// Each shard's loop, until its thread takes it or it fails.
    loops: Vec<Mutex<Option<EventLoop>>>,
    pub(super) stack: Arc<SharedStack>,
    /// How long closing the stack waits for written data to be acknowledged.
    pub(super) linger: Duration,
    pub(super) session: Arc<Session>,
    routes: Arc<Routing>,
    /// The routing thread, and then those of the loops.
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// The CPU that the first thread is pinned to. The others get the following ones.
    first_cpu: Option<usize>,
    is_run_by_callers: AtomicBool,
    is_stopped: AtomicBool,
}

impl EventLoops {
    /// The first loop gets `devices`, the receive queues that need no daemon.
    pub(crate) fn new(
        config: &Config,
        (session, routes): (&Arc<Session>, &Arc<Routing>),
        sockets: (&Arc<ShadowSockets>, &Arc<UdpPorts>),
        mut devices: Receivers,
    ) -> io::Result<Self> {
        let loops = (0..config.shards).map(|shard| {
            let devices = std::mem::take(&mut devices);
            EventLoop::new(shard, config, (session, routes), sockets, devices)
                .map(|it| Mutex::new(Some(it)))
        });
        Ok(Self {
            loops: loops.collect::<io::Result<_>>()?,
            stack: Arc::clone(&session.ifaces.stack),
            linger: config.linger,
            session: Arc::clone(session),
            routes: Arc::clone(routes),
            threads: Mutex::default(),
            first_cpu: config.first_cpu,
            is_run_by_callers: AtomicBool::new(!config.thread),
            is_stopped: AtomicBool::new(false),
        })
    }

    pub(crate) fn needs_driving(self: &Arc<Self>) -> Option<Arc<dyn Drive>> {
        (self.is_run_by_callers.load(Ordering::SeqCst)).then(|| Arc::clone(self) as _)
    }

    /// Sleeps, and then runs the event loop once if there is no thread to do so.
    pub(crate) fn sleep(&self, time: Duration) {
        thread::sleep(time);
        self.run_once();
    }

    /// Wakes all loops, and returns whether each has responded since this last returned `true`.
    pub(crate) fn ping(&self) -> bool {
        let ifaces = &self.session.ifaces;
        let responses = || ifaces.handles.iter().map(|handle| &handle.has_responded);
        let are_alive = responses().all(|response| response.load(Ordering::SeqCst));
        if are_alive {
            responses().for_each(|response| response.store(false, Ordering::SeqCst));
        }
        ifaces.wake_loops();
        are_alive
    }

    /// Starts the background threads that are not yet running.
    pub(crate) fn spawn(self: &Arc<Self>) -> io::Result<()> {
        ensure_usable()?;
        let mut threads = self.threads.lock();
        if threads.is_empty() {
            threads.push(self.spawn_routing()?);
        }
        for shard in threads.len() - 1..self.loops.len() {
            threads.push(self.spawn_one(shard)?);
        }
        Ok(())
    }

    fn spawn_routing(self: &Arc<Self>) -> io::Result<JoinHandle<()>> {
        let this = Arc::clone(self);
        spawn_without_signals("usnet-routing", move || {
            this.supervise(|| {
                while !this.is_stopped.load(Ordering::SeqCst) {
                    this.routes.run_once(None)?;
                }
                Ok(())
            });
        })
    }

    fn spawn_one(self: &Arc<Self>, shard: usize) -> io::Result<JoinHandle<()>> {
        let this = Arc::clone(self);
        let work = move || {
            this.is_run_by_callers.store(false, Ordering::SeqCst);
            let event_loop = this.loops[shard].lock().take();
            event_loop.map(|event_loop| this.supervise(|| event_loop.run(&this.is_stopped)));
        };

        // A thread inherits its CPU affinity, so that is set on the caller and then restored.
        let (caller, mut pinned) = (Pid::from_raw(0), CpuSet::new());
        let affinity = self.first_cpu.map(|cpu| {
            let before = sched_getaffinity(caller)?;
            pinned.set(cpu + shard)?;
            sched_setaffinity(caller, &pinned).map(|()| before)
        });
        let message = "BG_THREAD_PIN_CPU_ID: no such processor for this process";
        let affinity = affinity.transpose().context(message)?;
        let spawned = spawn_without_signals("usnet", work);
        affinity.map_or(Ok(()), |before| sched_setaffinity(caller, &before))?;
        spawned
    }

    /// If `run` fails or panics, makes all sockets fail and returns `false`.
    fn supervise(&self, run: impl FnOnce() -> io::Result<()>) -> bool {
        let outcome = panic::catch_unwind(AssertUnwindSafe(run))
            .unwrap_or_else(|_| Err(io::Error::other("it panicked")));
        let Err(error) = outcome.context("usnet_sockets has stopped taking frames") else {
            return true;
        };
        tracing::error!("{error}");
        self.is_run_by_callers.store(false, Ordering::SeqCst);
        self.session.fail(&error);
        false
    }

    /// Calls `close_sockets`, and ends the threads. A waker may own the last socket, so this may
    /// run on a background thread. It then skips both the closing and the join, which would
    /// deadlock.
    pub(crate) fn stop(&self, close_sockets: impl FnOnce()) {
        let threads = std::mem::take(&mut *self.threads.lock());
        let current = thread::current().id();
        let may_wait = threads.iter().all(|it| it.thread().id() != current);
        if may_wait {
            close_sockets();
        }
        self.is_stopped.store(true, Ordering::SeqCst);
        self.is_run_by_callers.store(false, Ordering::SeqCst);
        self.session.ifaces.wake_loops();
        self.routes.wake();
        for thread in threads.into_iter().filter(|_| may_wait) {
            // `supervise` has caught any panic.
            let _ = thread.join();
        }
    }
}

/// The thread inherits its signal mask, so there is no moment in which a signal could go to it.
fn spawn_without_signals(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    mask.thread_set_mask()?;
    spawned
}

impl Drive for EventLoops {
    #[inline]
    fn run_once(&self) -> bool {
        let is_needed = self.is_run_by_callers.load(Ordering::SeqCst);
        if !is_needed || ensure_usable().is_err() || must_not_lock() {
            return false;
        }
        let mut slot = self.loops[0].lock();
        // The loop calls and drops the program's wakers, which may own sockets.
        no_copy::forbidding_reentry(|| slot.take_if(|it| !self.supervise(|| it.run_once())));
        slot.is_some()
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.session.ifaces.handles[0].poller.as_fd()
    }

    #[cfg(feature = "mio")]
    fn start_thread(self: Arc<Self>) -> io::Result<()> {
        self.spawn()
    }
}
