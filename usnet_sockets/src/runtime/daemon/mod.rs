//! The stack's session with usnetd: attaches it, holds its claims, and decides what the sockets see
//! while there is no daemon.
//!
//! Nothing here waits for the daemon. Any thread may send a request, the first event loop reads the
//! replies, and whoever needs one waits for its [`Ticket`].

mod attachment;
mod endpoint;
mod leases;
mod reporter;
mod status;
mod ticket;
mod updates;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};
use usnet_control::Claim;
use usnet_stack::Counters;
use usnet_sys::{Context, lifecycle};

use super::interfaces::{InterfaceChange, Interfaces};
use crate::config::Config;
use crate::events::UniqueKey;
use attachment::Attachment;
use endpoint::Endpoint;
use leases::{LeaseState, Notice};
pub(super) use leases::{Purpose, connection_claim};
use status::{IDLE_INTERVAL, SessionState, Status};
use ticket::SharedError;
pub(super) use ticket::{Ticket, copy_error};
pub(super) use updates::KeptUntilReleased;

/// How long a claim or a release that is in no hurry waits for others to share its request.
const BATCH_DELAY: Duration = Duration::from_millis(10);

/// When a claim is sent.
#[derive(Clone, Copy)]
pub(crate) enum Urgency {
    Now,
    Batched,
}

pub(crate) struct Session {
    state: Mutex<SessionState>,
    /// True while the status is `Attached` or `Reconnecting`.
    has_interfaces: AtomicBool,
    needs_maintenance: AtomicBool,
    /// Whether there is an interface on which the daemon has not yet seen our connections.
    has_new_interface: AtomicBool,
    /// Why an event loop has stopped.
    failure: OnceLock<String>,
    /// Declared last, so that a device's setup is undone only once its queues are closed.
    pub(super) ifaces: Interfaces,
}

/// Holds claims until it is dropped, and makes them again with each new daemon.
pub(crate) struct Lease {
    session: Arc<Session>,
    key: UniqueKey,
    /// The first answer. Later ones go to the socket.
    pub(crate) ticket: Arc<Ticket>,
}

impl Lease {
    pub(crate) fn is_granted(&self) -> bool {
        self.ticket.outcome().is_some_and(|outcome| outcome.is_ok())
    }

    /// Releases the claims, and keeps something until the daemon has done so.
    pub(crate) fn release(self, urgency: Urgency, kept: KeptUntilReleased) {
        self.session.release(self.key, urgency, Some(&kept));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.session.release(self.key, Urgency::Now, None);
    }
}

impl Session {
    pub(crate) fn new(config: &Config, ifaces: Interfaces) -> Self {
        let uses_daemon = config.uses_daemon();
        let state = SessionState {
            attachment: Attachment::new(config.clone()),
            status: if uses_daemon {
                Status::Detached
            } else {
                Status::Attached
            },
            maintain_at: None,
        };
        Self {
            ifaces,
            state: Mutex::new(state),
            has_interfaces: AtomicBool::new(!uses_daemon),
            needs_maintenance: AtomicBool::new(false),
            has_new_interface: AtomicBool::new(false),
            failure: OnceLock::new(),
        }
    }

    /// Whether the stack is attached, or waits for a daemon that it has lost.
    pub(crate) fn has_interfaces(&self) -> bool {
        self.has_interfaces.load(Ordering::SeqCst)
    }

    /// Starts to attach, unless the stack [has its interfaces](Self::has_interfaces).
    pub(crate) fn attach(&self) -> io::Result<Option<Arc<Ticket>>> {
        if let Some(failure) = self.failure.get() {
            return Err(io::Error::new(ErrorKind::NetworkDown, failure.clone()));
        } else if self.has_interfaces() {
            return Ok(None);
        }
        let mut state = self.state.lock();
        let ticket = match &state.status {
            Status::Attaching(ticket) => return Ok(Some(Arc::clone(ticket))),
            Status::Detached => Ticket::new(Instant::now()),
            _ => return Ok(None),
        };
        // This connects, so a missing daemon is an error at once.
        if !state.attachment.is_connected() {
            let outcome = state.attachment.advance(&self.ifaces.handles[0].poller);
            outcome.inspect_err(|_| state.attachment.disconnect())?;
        }
        state.status = Status::Attaching(Arc::clone(&ticket));
        self.schedule(state);
        Ok(Some(ticket))
    }

    /// Makes all sockets fail for good.
    pub(crate) fn fail(&self, error: &io::Error) {
        self.failure.get_or_init(|| error.to_string());
        self.fail_sockets(self.state.lock(), Arc::new(copy_error(error)));
    }

    fn fail_sockets(&self, mut state: MutexGuard<'_, SessionState>, error: SharedError) {
        self.has_interfaces.store(false, Ordering::SeqCst);
        let (status, outcome) = (
            std::mem::replace(&mut state.status, Status::Detached),
            Err(error),
        );
        let leases = state.attachment.leases.by_key.values();
        let notices = Vec::from_iter(leases.map(|it| it.notice(outcome.clone())));
        drop(state);
        let stack = &self.ifaces.stack;
        stack.tcp.fail_all(stack.now(), Errno::ENETDOWN);
        notices.into_iter().for_each(|notice| self.notify(notice));
        if let Status::Attaching(ticket) = status {
            ticket.resolve(&outcome);
        }
    }

    /// Asks for `claims` on all endpoints.
    pub(crate) fn claim(
        self: &Arc<Self>,
        claims: Vec<Claim>,
        purpose: Purpose,
        urgency: Urgency,
    ) -> Lease {
        let (mut state, key) = (self.state.lock(), UniqueKey::new());
        let ticket = Ticket::new(state.owed_since().unwrap_or_else(Instant::now));
        let mut lease = LeaseState {
            claims,
            purpose,
            ticket: Arc::clone(&ticket),
            was_granted: false,
            is_suspended: false,
        };
        let attachment = &mut state.attachment;
        if !attachment.is_connected() && !attachment.is_complete() {
            lease.suspend();
        }
        attachment
            .endpoints
            .iter_mut()
            .for_each(|it| it.claim(key, &lease));
        attachment.leases.add(key, lease);
        attachment.send_within(urgency.delay());
        // No endpoint may need these claims.
        let notice = self.settle(&mut state, key);
        self.schedule(state);
        notice.into_iter().for_each(|notice| self.notify(notice));
        let session = Arc::clone(self);
        Lease {
            session,
            key,
            ticket,
        }
    }

    fn release(&self, key: UniqueKey, urgency: Urgency, kept: Option<&KeptUntilReleased>) {
        // A forked child shares the control connections with its parent.
        if lifecycle::is_forked() {
            return;
        }
        let mut state = self.state.lock();
        let attachment = &mut state.attachment;
        if let Some(lease) = attachment.leases.remove(key) {
            attachment
                .endpoints
                .iter_mut()
                .for_each(|it| it.release(key, &lease, kept));
            attachment.send_within(urgency.delay());
            self.schedule(state);
        }
    }

    /// Sends the claims and releases that wait for a batch.
    pub(crate) fn flush(&self) {
        let mut state = self.state.lock();
        state.attachment.send_within(Duration::ZERO);
        self.schedule(state);
    }

    /// For an exit: releases the ports that other processes share, so that those get all new peers.
    pub(crate) fn release_shared_ports(&self) {
        let mut keys = Vec::new();
        for (&key, lease) in &self.state.lock().attachment.leases.by_key {
            if let Purpose::Port { shadow, shared } = &lease.purpose
                && *shared
            {
                // The daemon would otherwise take our listener for a successor's.
                shadow.suspend();
                keys.push(key);
            }
        }
        keys.into_iter()
            .for_each(|key| self.release(key, Urgency::Now, None));
    }

    /// Whether the daemon has yet to answer a request.
    pub(crate) fn is_owed_a_reply(&self) -> bool {
        let state = self.state.lock();
        state
            .attachment
            .endpoints
            .iter()
            .any(|it| it.updates.owed_since().is_some())
    }

    /// Whether the endpoint uses the host's MAC address. The kernel then sends IGMP and MLD for it.
    pub(crate) fn shares_hosts_mac(&self, iface: u32) -> bool {
        let state = self.state.lock();
        state
            .attachment
            .endpoints
            .iter()
            .any(|it| it.iface == iface && !it.has_own_mac())
    }

    /// Closes the endpoint's control connection, so that it attaches again. Does nothing if new
    /// queues await the event loop: the broken channel was then an earlier endpoint's.
    pub(crate) fn handle_broken_channel(&self, shard: usize, iface: u32) {
        let (state, new_receivers) = (self.state.lock(), &self.ifaces.handles[shard].new_receivers);
        let mut endpoints = state.attachment.endpoints.iter();
        if let Some(endpoint) = endpoints.find(|it| it.iface == iface && it.is_serving())
            && new_receivers.lock().iter().all(|new| new.0 != iface)
        {
            endpoint.pipeline.disconnect("its channel is broken");
        }
    }

    /// Reports the counters, and takes the sockets on which `usnetctl` waits. `None` without a daemon.
    pub(crate) fn report(&self, counters: Counters) -> Option<Vec<OwnedFd>> {
        let endpoints = &mut self.state.lock().attachment.endpoints;
        (!endpoints.is_empty()).then(|| {
            endpoints
                .iter_mut()
                .flat_map(|it| it.report(counters))
                .collect()
        })
    }

    /// Wakes the first event loop if the session needs it sooner than it would come.
    fn schedule(&self, mut state: MutexGuard<'_, SessionState>) {
        if let Some(due) = state.deadline()
            && state.maintain_at.is_none_or(|at| due < at)
        {
            state.maintain_at = Some(Instant::now());
            drop(state);
            self.request_maintenance();
        }
    }

    pub(crate) fn request_maintenance(&self) {
        self.needs_maintenance.store(true, Ordering::SeqCst);
        self.ifaces.handles[0].notifier.notify();
    }

    /// Whether the first event loop was woken for its maintenance.
    pub(crate) fn take_maintenance_request(&self) -> bool {
        self.needs_maintenance.swap(false, Ordering::SeqCst)
    }

    /// Whether an interface has been attached since the last call.
    pub(crate) fn take_new_interface(&self) -> bool {
        self.has_new_interface.swap(false, Ordering::SeqCst)
    }

    /// Handles the daemon's replies, and reconnects if need be. Returns when to be called again.
    pub(crate) fn maintain(&self) -> Option<Instant> {
        let mut state = self.state.lock();
        let outcome = match state.wants_daemon() {
            true => state.attachment.advance(&self.ifaces.handles[0].poller),
            false => Ok(()),
        };
        let outcome = outcome.and_then(|()| state.check_attach_timeout());
        if outcome.is_err() {
            state.attachment.disconnect();
        }
        self.apply(std::mem::take(&mut state.attachment.changes));
        let attached = match state.update_status(outcome) {
            Ok(attached) => attached,
            Err(outage) => {
                self.fail_sockets(state, outage.into());
                return Some(Instant::now() + IDLE_INTERVAL);
            }
        };
        let mut notices = state.overdue();
        if let Status::Attached = state.status {
            self.has_interfaces.store(true, Ordering::SeqCst);
            let changed = std::mem::take(&mut state.attachment.leases.changed);
            notices.extend(
                changed
                    .into_iter()
                    .filter_map(|key| self.settle(&mut state, key)),
            );
        }
        let deadline = state.deadline();
        state.maintain_at = deadline;
        drop(state);
        notices.into_iter().for_each(|notice| self.notify(notice));
        attached.inspect(|ticket| ticket.resolve(&Ok(())));
        deadline
    }

    fn apply(&self, changes: Vec<InterfaceChange>) {
        if !changes.is_empty() {
            let is_new = changes
                .iter()
                .any(|it| matches!(it, InterfaceChange::Attached(_)));
            changes.into_iter().for_each(|it| self.ifaces.apply(it));
            self.has_new_interface.fetch_or(is_new, Ordering::SeqCst);
            self.ifaces.wake_loops();
        }
    }

    /// The outcome of a lease, once every endpoint has answered. A new lease fails if any endpoint was
    /// refused, and a working one only if all were.
    fn settle(&self, state: &mut SessionState, key: UniqueKey) -> Option<Notice> {
        let Attachment {
            endpoints, leases, ..
        } = &mut state.attachment;
        let lease = leases.by_key.get_mut(&key)?;
        if let Some(failure) = self.failure.get() {
            let error = io::Error::new(ErrorKind::NetworkDown, failure.clone());
            return Some(lease.notice(Err(error.into())));
        } else if !matches!(state.status, Status::Attached)
            || endpoints.iter().any(|it| it.updates.awaits_answer(key))
        {
            return None;
        }
        let refusals = || endpoints.iter().filter_map(|it| it.updates.refusal(key));
        let outcome = match refusals().next() {
            Some(refusal) if !lease.was_granted || refusals().count() == endpoints.len() => {
                Err(Arc::clone(refusal))
            }
            _ if lease.was_granted => Ok(()),
            _ => self.prepare_shadow(lease, endpoints).map_err(Arc::new),
        };
        lease.was_granted |= outcome.is_ok();
        Some(lease.notice(outcome))
    }

    /// Keeps a new shadow socket from the interfaces on which no daemon filters it.
    fn prepare_shadow(&self, lease: &mut LeaseState, endpoints: &[Endpoint]) -> io::Result<()> {
        lease.resume();
        let mut interfaces = Vec::from_iter(self.ifaces.unfiltered.lock().iter().copied());
        if let Purpose::Port { shadow, .. } = &lease.purpose
            && let Some(socket) = shadow
                .socket
                .upgrade()
                .filter(|_| !interfaces.is_empty() && !shadow.is_on_loopback)
        {
            // A socket has only one filter, so ours must include the daemon's interfaces.
            interfaces.extend(endpoints.iter().map(|endpoint| endpoint.iface));
            usnet_sys::ignore_interfaces(socket.as_fd(), &interfaces)
                .context("attaching a filter to the kernel's socket on this port")?;
        }
        Ok(())
    }

    /// The caller must hold no lock, since a waker may own a socket and drop it.
    fn notify(&self, (purpose, ticket, outcome): Notice) {
        let stack = &self.ifaces.stack;
        match purpose {
            Purpose::Port { shadow, .. } => shadow
                .inbox
                .set_claim(outcome.as_ref().err().map(|it| &**it)),
            Purpose::Connection(_, shared) if let Some(shared) = shared.upgrade() => stack
                .tcp
                .handle_claim(stack.now(), &shared, outcome.as_ref().err().map(|it| &**it)),
            _ => {}
        }
        ticket.resolve(&outcome);
    }
}

impl Urgency {
    fn delay(self) -> Duration {
        match self {
            Self::Now => Duration::ZERO,
            Self::Batched => BATCH_DELAY,
        }
    }
}
