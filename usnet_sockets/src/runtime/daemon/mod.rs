//! Keeps the stack attached to usnetd, and decides what the sockets see while it is not.

mod attachment;
mod claims;
mod endpoint;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use usnet_control::Claim;

use super::interfaces::{InterfaceChange, Interfaces};
use super::route_cache::RouteCache;
use crate::config::Config;
use crate::events::UniqueKey;
use attachment::{AttachState, Attachment};
use claims::Claims;
pub(super) use claims::connection_claim;
pub(super) use endpoint::Purpose;

/// How long sockets wait for a lost daemon before they fail.
pub(crate) const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// The interval between attempts to reconnect in the first second, which is enough for a restart.
pub(crate) const RECONNECT_FAST: Duration = Duration::from_millis(5);
/// The interval from then until [`RECONNECT_TIMEOUT`], and for other retries.
const RETRY: Duration = Duration::from_millis(50);
/// The interval after [`RECONNECT_TIMEOUT`].
const RECONNECT_SLOW: Duration = Duration::from_secs(1);
/// How long a closed UDP socket keeps its claims for unsent datagrams: the time that address
/// resolution may take.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// The claims of a UDP socket that was closed with datagrams unsent.
struct Draining {
    claims: Vec<Claim>,
    holder: UniqueKey,
    port: u16,
    deadline: Instant,
}

pub(crate) struct Session {
    pub(super) routes: Arc<RouteCache>,
    /// Locked during requests to the daemon. State that is needed meanwhile is in the fields below.
    attachment: Mutex<Attachment>,
    /// The ports of the port pool that a new daemon has refused us.
    refused_ports: Mutex<BTreeSet<u16>>,
    draining: Mutex<Vec<Draining>>,
    /// True from the first attachment until [`RECONNECT_TIMEOUT`] runs out.
    has_interfaces: AtomicBool,
    needs_maintenance: AtomicBool,
    /// Whether there is an interface on which the daemon has not yet seen our connections.
    has_new_interface: AtomicBool,
    /// Why an event loop has stopped.
    failure: OnceLock<String>,
    /// Declared last, so that a device's setup is undone only once its queues are closed.
    pub(super) ifaces: Interfaces,
}

impl Session {
    pub(crate) fn new(config: &Config, ifaces: Interfaces, routes: Arc<RouteCache>) -> Self {
        Self {
            ifaces,
            routes,
            attachment: Mutex::new(Attachment::new(config.clone())),
            refused_ports: Mutex::default(),
            draining: Mutex::default(),
            has_interfaces: AtomicBool::new(false),
            needs_maintenance: AtomicBool::new(false),
            has_new_interface: AtomicBool::new(false),
            failure: OnceLock::new(),
        }
    }

    pub(crate) fn has_interfaces(&self) -> bool {
        self.has_interfaces.load(Ordering::SeqCst)
    }

    pub(crate) fn check_failure(&self) -> io::Result<()> {
        match self.failure.get() {
            Some(failure) => Err(io::Error::new(ErrorKind::NetworkDown, failure.clone())),
            None => Ok(()),
        }
    }

    /// Makes all sockets fail for good.
    pub(crate) fn fail(&self, error: &io::Error) {
        self.failure.get_or_init(|| error.to_string());
        self.fail_sockets(self.attachment.lock(), error);
    }

    fn fail_sockets(&self, attachment: MutexGuard<'_, Attachment>, error: &io::Error) {
        update_bound_sockets(attachment, Some(error));
        let stack = &self.ifaces.stack;
        stack.tcp.fail_all(stack.now(), Errno::ENETDOWN);
    }

    /// Holds the lock on the whole attachment.
    pub(super) fn claims(&self) -> MappedMutexGuard<'_, Claims> {
        MutexGuard::map(self.attachment.lock(), |attachment| &mut attachment.claims)
    }

    /// Claims a bound socket's port, and returns the interfaces that the daemon now filters out of
    /// its shadow socket. It does not wait for a lost daemon, since the unfiltered shadow socket
    /// would accept remote peers meanwhile.
    pub(crate) fn claim_bound(
        &self,
        claims: &[Claim],
        holder: UniqueKey,
        purpose: &Purpose,
    ) -> io::Result<Vec<u32>> {
        let mut attachment = self.attachment.lock();
        self.refresh(&mut attachment)?;
        attachment.claims.add(claims, Some(holder), purpose)?;
        let endpoints = attachment.claims.endpoints.iter();
        Ok(endpoints.map(|endpoint| endpoint.iface).collect())
    }

    /// Keeps a UDP socket's claims until its datagrams have left, or the switch would drop them.
    pub(crate) fn release_when_sent(&self, claims: Vec<Claim>, holder: UniqueKey, port: u16) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        self.draining.lock().push(Draining {
            claims,
            holder,
            port,
            deadline,
        });
        self.needs_maintenance.store(true, Ordering::SeqCst);
        self.ifaces.handles[0].notifier.notify();
    }

    /// Removes the ports whose replies the switch would give to another endpoint.
    pub(crate) fn remove_refused_ports(&self, ports: &mut Cow<'_, [u16]>) {
        let refused = self.refused_ports.lock();
        if !refused.is_empty() {
            ports.to_mut().retain(|port| !refused.contains(port));
        }
    }

    /// Whether the endpoint uses the host's MAC address. The kernel then sends IGMP and MLD for it.
    pub(crate) fn shares_hosts_mac(&self, iface: u32) -> bool {
        (self.claims().endpoint(iface)).is_some_and(|endpoint| !endpoint.has_own_mac())
    }

    /// Closes the endpoint's control connection, so that it attaches again. Does nothing if new
    /// queues await the event loop: the broken channel was then an earlier endpoint's.
    pub(crate) fn handle_broken_channel(&self, shard: usize, iface: u32) {
        let new_receivers = &self.ifaces.handles[shard].new_receivers;
        if let Some(endpoint) = self.claims().endpoint(iface)
            && new_receivers.lock().iter().all(|new| new.0 != iface)
        {
            endpoint.client.hang_up();
        }
    }

    /// Whether the first event loop was woken to call [`Self::maintain`].
    pub(crate) fn take_maintenance_request(&self) -> bool {
        self.needs_maintenance.swap(false, Ordering::SeqCst)
            || !self.ifaces.stack.tcp.closed_claims.lock().is_empty()
    }

    /// Releases finished claims, and reconnects if need be. Returns when to be called again.
    pub(crate) fn maintain(&self) -> Option<Duration> {
        // Frames must not wait for another thread's request to the daemon.
        let Some(mut attachment) = self.attachment.try_lock() else {
            return Some(RECONNECT_FAST);
        };
        let stack = &self.ifaces.stack;
        for path in stack.tcp.take_closed_claims() {
            attachment.claims.release(&[connection_claim(&path)], None);
        }
        let is_draining = self.release_drained(&mut attachment.claims);
        let mut outage = None;
        if let Err(cause) = self.refresh(&mut attachment)
            && let AttachState::Reconnecting(since) = attachment.status
            && since.elapsed() >= RECONNECT_TIMEOUT
        {
            let why = format!("gave up after {RECONNECT_TIMEOUT:?}: {cause}");
            tracing::error!("{why}");
            attachment.status = AttachState::TimedOut;
            self.has_interfaces.store(false, Ordering::SeqCst);
            outage = Some(io::Error::new(ErrorKind::NetworkDown, why));
        }
        let delay = match attachment.status {
            AttachState::Reconnecting(since) if since.elapsed().as_secs() == 0 => {
                Some(RECONNECT_FAST)
            }
            AttachState::Reconnecting(_) => Some(RETRY),
            AttachState::TimedOut => Some(RECONNECT_SLOW),
            _ => (is_draining || attachment.retry_at.is_some()).then_some(RETRY),
        };
        match outage {
            Some(outage) => self.fail_sockets(attachment, &outage),
            None if attachment.status == AttachState::Attached && attachment.has_changed => {
                update_bound_sockets(attachment, self.check_failure().err().as_ref())
            }
            None => drop(attachment),
        }
        if self.has_new_interface.swap(false, Ordering::SeqCst) {
            stack.tcp.send_keepalives(stack.now());
        }
        delay
    }

    /// Releases the claims of drained sockets, and returns whether any is still draining.
    fn release_drained(&self, claims: &mut Claims) -> bool {
        let mut draining = std::mem::take(&mut *self.draining.lock());
        let is_done = |it: &mut Draining| {
            it.deadline <= Instant::now() || !self.ifaces.stack.udp.has_unsent(Some(it.port))
        };
        for done in draining.extract_if(.., is_done) {
            claims.release(&done.claims, Some(done.holder));
        }
        let mut left = self.draining.lock();
        left.append(&mut draining);
        !left.is_empty()
    }

    /// Brings the attachment up to date, with one attempt to connect if there is no daemon. While
    /// the sockets wait for a lost daemon, the error is `NotConnected`.
    pub(crate) fn ensure_attached(&self) -> io::Result<()> {
        self.refresh(&mut self.attachment.lock())
    }

    fn refresh(&self, attachment: &mut Attachment) -> io::Result<()> {
        let outcome = attachment.refresh(&self.ifaces.handles[0].poller);
        let needs_maintenance = match (&outcome, attachment.status) {
            (Ok(()), _) => {
                attachment.status = AttachState::Attached;
                attachment.has_changed
            }
            (Err(error), AttachState::Attached) => {
                tracing::warn!("waiting up to {RECONNECT_TIMEOUT:?} for usnetd: {error}");
                attachment.status = AttachState::Reconnecting(Instant::now());
                // The control connections are closed by now, so epoll will not report their end.
                true
            }
            (Err(_), _) => false,
        };
        let changes = std::mem::take(&mut attachment.changes);
        if needs_maintenance || !changes.is_empty() {
            let has_new_interface =
                (changes.iter()).any(|it| matches!(it, InterfaceChange::Attached(_)));
            *self.refused_ports.lock() = attachment.claims.refused_pool_ports();
            changes.into_iter().for_each(|it| self.ifaces.apply(it));
            self.routes.clear();
            self.has_new_interface
                .fetch_or(has_new_interface, Ordering::SeqCst);
            (self.needs_maintenance)
                .fetch_or(needs_maintenance || has_new_interface, Ordering::SeqCst);
            self.ifaces.wake_loops();
        }
        self.has_interfaces
            .fetch_or(outcome.is_ok(), Ordering::SeqCst);
        outcome.map_err(|error| match attachment.status {
            AttachState::Reconnecting(_) => io::Error::new(ErrorKind::NotConnected, error),
            _ => error,
        })
    }
}

/// Makes each listener and UDP socket fail with `outage` or with the refusal of its port, or work
/// again if there is neither. It unlocks first, since a waker may own a socket and drop it.
fn update_bound_sockets(mut attachment: MutexGuard<'_, Attachment>, outage: Option<&io::Error>) {
    attachment.has_changed = false;
    let sockets = attachment.claims.bound_sockets();
    drop(attachment);
    for (shadow, refusal) in sockets {
        shadow.inbox.set_failure(outage.or(refusal.as_ref()));
    }
}
