//! Delivers written data before the process ends. The kernel does that for its sockets after an
//! exit or a fatal signal, but our stack dies with the process, so it must do so beforehand.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::unistd::gettid;
use parking_lot::Mutex;
use usnet_sys::{lifecycle, termination};

use super::event_loop::EventLoops;
use super::process::{EXITING, RELEASE, must_not_lock};
use super::watch::ConnectionWatch;
use crate::events::Events;
use crate::poll::wait_until;
use crate::socket::Waitable;

/// How long to wait for the ACK of a FIN once the data is acknowledged. It allows for one loss.
/// Unsent datagrams get the same time for address resolution.
const FIN_TIMEOUT: Duration = Duration::from_millis(300);
/// How often a wait tells the signal handler's watchdog that it is not stuck.
const HEARTBEAT: Duration = Duration::from_millis(20);
/// How long other threads' socket calls stay blocked after our exit handler. They cannot block for
/// ever, since a later exit handler may wait for one of those threads.
const HOLD: Duration = Duration::from_secs(1);

/// All stacks of the process. `None` until the handlers are installed.
static STACKS: Mutex<Option<Vec<Weak<EventLoops>>>> = Mutex::new(None);

/// While `loops` live, an exit or a fatal signal calls [`close_sockets`] on them.
pub(super) fn register(loops: &Arc<EventLoops>) -> io::Result<()> {
    let mut stacks = STACKS.lock();
    if stacks.is_none() {
        lifecycle::watch_for_forks()?;
        lifecycle::at_exit(at_exit)?;
        if let Err(error) = termination::install(before_fatal_signal) {
            tracing::warn!("undelivered data will be lost on a fatal signal: {error}");
        }
    }
    let stacks = stacks.get_or_insert_default();
    stacks.retain(|known| known.strong_count() > 0);
    stacks.push(Arc::downgrade(loops));
    Ok(())
}

extern "C" fn at_exit() {
    if !must_not_lock() && EXITING.set(gettid()).is_ok() {
        close_all_stacks();
        RELEASE.get_or_init(|| Instant::now() + HOLD);
    }
    termination::yield_to_signal();
}

fn before_fatal_signal() {
    match EXITING.set(gettid()) {
        Ok(()) => close_all_stacks(),
        // An exit came first, and is closing the sockets.
        Err(_) => _ = RELEASE.wait(),
    }
}

fn close_all_stacks() {
    let stacks = STACKS.lock().clone().unwrap_or_default();
    let stacks: Vec<_> = stacks.iter().filter_map(Weak::upgrade).collect();
    // The stacks may be each other's peers, and no other thread is left to drive them.
    for loops in stacks.iter().filter(|_| stacks.len() > 1) {
        let _ = loops.spawn();
    }
    stacks.iter().for_each(close_sockets);
}

/// Closes every socket of one stack, and waits for the peers to acknowledge what was written.
pub(super) fn close_sockets(loops: &Arc<EventLoops>) {
    let stack = &loops.stack;
    leave_ports(loops);
    let watch = |shared| ConnectionWatch::new(loops, shared);
    let connections = Vec::from_iter(stack.tcp.connections().into_iter().map(watch));
    for connection in &connections {
        connection.update(|locked, now| locked.connection.close(now));
        termination::note_progress();
    }
    let deadline = Instant::now() + loops.linger;
    for connection in &connections {
        if !wait(connection, Events::DELIVERED, deadline) {
            // The peer must not take a truncated stream for a whole one, or wait for the rest.
            connection.update(|locked, now| locked.connection.reset(now));
        }
    }
    let deadline = Instant::now() + FIN_TIMEOUT.min(loops.linger);
    for connection in &connections {
        wait(connection, Events::FINISHED, deadline);
    }
    while stack.udp.has_unsent(None) && Instant::now() < deadline {
        loops.sleep(Duration::from_millis(1));
        heartbeat(loops);
    }
}

/// Stops listening. The other processes on a shared port get the backlog, and the SYNs that reach us
/// until the switch has seen us leave.
fn leave_ports(loops: &EventLoops) {
    let stack = &loops.stack;
    stack.tcp.unlisten_all(stack.now());
    if stack.tcp.has_shared_a_port() {
        loops.session.release_shared_ports();
        let deadline = Instant::now() + FIN_TIMEOUT;
        let mut is_last = false;
        while !std::mem::replace(&mut is_last, !loops.session.is_owed_a_reply())
            && Instant::now() < deadline
        {
            loops.sleep(Duration::from_millis(1));
            heartbeat(loops);
        }
    }
}

/// Returns whether `event` has occurred by `deadline`.
fn wait(connection: &ConnectionWatch, event: Events, deadline: Instant) -> bool {
    loop {
        let until = deadline.min(Instant::now() + HEARTBEAT);
        match wait_until(Waitable::Ours(connection), event, Some(until)) {
            Ok(false) if until < deadline => heartbeat(&connection.loops),
            outcome => {
                termination::note_progress();
                return outcome.unwrap_or(false);
            }
        }
    }
}

/// Reports progress to the watchdog, but only if every event loop responds. One may have aborted,
/// or be blocked on a lock that an aborted thread holds.
fn heartbeat(loops: &EventLoops) {
    if loops.ping() {
        termination::note_progress();
    }
}
