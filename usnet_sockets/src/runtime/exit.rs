//! Delivers written data before the process ends. The kernel does that for its sockets after an
//! exit or a fatal signal, but our stack dies with the process, so it must do so beforehand.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use usnet_sys::{lifecycle, termination};

use super::event_loop::EventLoops;
use super::process;
use super::watch::ConnectionWatch;
use crate::events::Events;
use crate::poll::wait_until;
use crate::socket::Waitable;

/// How long to wait for the ACK of a FIN once the data is acknowledged. It allows for one loss.
/// Unsent datagrams get the same time for address resolution.
const FIN_TIMEOUT: Duration = Duration::from_millis(300);
/// How often a wait tells the signal handler's watchdog that it is not stuck.
const HEARTBEAT: Duration = Duration::from_millis(20);

/// All stacks of the process. `None` until the handlers are installed.
static STACKS: Mutex<Option<Vec<Weak<Shutdown>>>> = Mutex::new(None);

extern "C" fn at_exit() {
    if !process::must_not_lock() && process::begin_exit() {
        close_all_stacks();
        process::finish_exit();
    }
    termination::yield_to_signal();
}

fn before_fatal_signal() {
    match process::begin_exit() {
        true => close_all_stacks(),
        false => process::wait_for_exit(),
    }
}

fn close_all_stacks() {
    let stacks = STACKS.lock().clone().unwrap_or_default();
    let stacks: Vec<_> = stacks.iter().filter_map(Weak::upgrade).collect();
    // The stacks may be each other's peers, and no other thread is left to drive them.
    for stack in stacks.iter().filter(|_| stacks.len() > 1) {
        let _ = stack.loops.spawn();
    }
    stacks.iter().for_each(|stack| stack.close_sockets());
}

/// Closes the sockets of one stack.
pub(super) struct Shutdown {
    loops: Arc<EventLoops>,
    /// How long to wait for written data to be acknowledged.
    linger: Duration,
}

impl Shutdown {
    /// While the result lives, an exit or a fatal signal calls [`Self::close_sockets`].
    pub(super) fn register(loops: Arc<EventLoops>, linger: Duration) -> io::Result<Arc<Self>> {
        let mut stacks = STACKS.lock();
        if stacks.is_none() {
            lifecycle::watch_for_forks()?;
            lifecycle::at_exit(at_exit)?;
            if let Err(error) = termination::install(before_fatal_signal) {
                tracing::warn!(
                    "a signal will lose what was written and not yet delivered: {error}"
                );
            }
        }
        let this = Arc::new(Self { loops, linger });
        let stacks = stacks.get_or_insert_default();
        stacks.retain(|known| known.strong_count() > 0);
        stacks.push(Arc::downgrade(&this));
        Ok(this)
    }

    /// Closes every socket, and waits for the peers to acknowledge what was written.
    pub(super) fn close_sockets(&self) {
        let stack = &self.loops.stack;
        stack.tcp.unlisten_all(stack.now());
        let watch = |shared| ConnectionWatch::new(&self.loops, shared);
        let connections = Vec::from_iter(stack.tcp.connections().into_iter().map(watch));
        for connection in &connections {
            connection.update(|locked, now| locked.connection.close(now));
            termination::note_progress();
        }
        let deadline = Instant::now() + self.linger;
        for connection in &connections {
            if !self.wait(connection, Events::DELIVERED, deadline) {
                // The peer must not take a truncated stream for a whole one, or wait for the rest.
                connection.update(|locked, now| locked.connection.reset(now));
            }
        }
        let deadline = Instant::now() + FIN_TIMEOUT.min(self.linger);
        for connection in &connections {
            self.wait(connection, Events::FINISHED, deadline);
        }
        while stack.udp.has_unsent(None) && Instant::now() < deadline {
            self.loops.sleep(Duration::from_millis(1));
            self.heartbeat();
        }
    }

    /// Returns whether `event` has occurred by `deadline`.
    fn wait(&self, connection: &ConnectionWatch, event: Events, deadline: Instant) -> bool {
        loop {
            let until = deadline.min(Instant::now() + HEARTBEAT);
            match wait_until(Waitable::Ours(connection), event, Some(until)) {
                Ok(false) if until < deadline => self.heartbeat(),
                outcome => {
                    termination::note_progress();
                    return outcome.unwrap_or(false);
                }
            }
        }
    }

    /// Waiting counts as progress only while every event loop runs. One may have aborted, or be
    /// blocked on a lock that an aborted thread holds.
    fn heartbeat(&self) {
        if self.loops.handles.ping() {
            termination::note_progress();
        }
    }
}
