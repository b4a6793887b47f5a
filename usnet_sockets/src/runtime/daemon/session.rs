//! Keeps the stack attached to usnetd, and decides what the sockets see while it is not.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};
use usnet_control::Claim;
use usnet_stack::Path;

use super::attachment::Attachment;
use super::claims::connection_claim;
use super::endpoint::Purpose;
use crate::config::Config;
use crate::events::Key;
use crate::runtime::links::{LinkChange, Links};
use crate::runtime::loop_handle::LoopHandles;
use crate::runtime::route_cache::RouteCache;
use crate::runtime::stack::SharedStack;

/// How long sockets wait for a lost daemon before they fail.
pub(crate) const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// The interval between attempts to reconnect in the first second, which is enough for a restart.
pub(crate) const RECONNECT_FAST: Duration = Duration::from_millis(5);
/// The interval until the timeout, and for other retries.
const RETRY: Duration = Duration::from_millis(50);
/// The interval after the timeout.
const RECONNECT_SLOW: Duration = Duration::from_secs(1);
/// How long a closed UDP socket keeps its claims for unsent datagrams: the time that address
/// resolution may take.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    /// Calls fail at once if there is no daemon.
    NeverAttached,
    /// There is a daemon, or the devices need none.
    Attached,
    /// The daemon was lost at this time, and the sockets wait for it.
    Reconnecting(Instant),
    /// The sockets fail until the daemon is back.
    TimedOut,
}

struct State {
    attachment: Attachment,
    status: Status,
}

/// The claims of a UDP socket that was closed with datagrams unsent.
struct Draining {
    claims: Vec<Claim>,
    holder: Key,
    port: u16,
    deadline: Instant,
}

pub(crate) struct Session {
    stack: Arc<SharedStack>,
    handles: LoopHandles,
    routes: Arc<RouteCache>,
    /// Held during requests to the daemon. What must not wait for those is in the fields below.
    state: Mutex<State>,
    /// The ports of the port pool that a new daemon has refused us.
    refused_ports: Mutex<BTreeSet<u16>>,
    draining: Mutex<Vec<Draining>>,
    /// True from the first attachment until [`RECONNECT_TIMEOUT`] runs out.
    has_links: AtomicBool,
    needs_maintenance: AtomicBool,
    /// Whether there is a link on which the daemon has not yet seen our connections.
    has_new_link: AtomicBool,
    /// Why an event loop has stopped.
    failure: OnceLock<String>,
    links: Arc<Links>,
}

impl Session {
    pub(crate) fn new(
        config: &Config,
        stack: &Arc<SharedStack>,
        handles: &LoopHandles,
        routes: &Arc<RouteCache>,
        links: &Arc<Links>,
    ) -> Self {
        Self {
            stack: Arc::clone(stack),
            handles: handles.clone(),
            routes: Arc::clone(routes),
            state: Mutex::new(State {
                attachment: Attachment::new(config.clone()),
                status: Status::NeverAttached,
            }),
            refused_ports: Mutex::default(),
            draining: Mutex::default(),
            has_links: AtomicBool::new(false),
            needs_maintenance: AtomicBool::new(false),
            has_new_link: AtomicBool::new(false),
            failure: OnceLock::new(),
            links: Arc::clone(links),
        }
    }

    pub(crate) fn has_links(&self) -> bool {
        self.has_links.load(Ordering::SeqCst)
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
        self.fail_sockets(self.state.lock(), error);
    }

    fn fail_sockets(&self, state: MutexGuard<'_, State>, error: &io::Error) {
        update_bound_sockets(state, Some(error));
        self.stack.tcp.fail_all(self.stack.now(), Errno::ENETDOWN);
    }

    /// Makes all of `claims`, or none.
    pub(crate) fn claim(
        &self,
        claims: &[Claim],
        holder: Option<Key>,
        purpose: &Purpose,
    ) -> io::Result<()> {
        self.state
            .lock()
            .attachment
            .claims
            .add(claims, holder, purpose)
    }

    /// Claims a bound socket's port, and returns the links on which the daemon has shielded its
    /// shadow socket. It does not wait for a lost daemon, since that socket would serve the wire
    /// meanwhile.
    pub(crate) fn claim_bound(
        &self,
        claims: &[Claim],
        holder: Key,
        purpose: &Purpose,
    ) -> io::Result<Vec<u32>> {
        let mut state = self.state.lock();
        self.refresh(&mut state)?;
        state.attachment.claims.add(claims, Some(holder), purpose)?;
        Ok(state.attachment.endpoints().map(|it| it.link()).collect())
    }

    /// Claims each connection that `unlisten` returns. It runs under the lock, so that a connection
    /// that closes at once is not released before it is claimed.
    pub(crate) fn claim_orphans(&self, unlisten: impl FnOnce() -> Vec<Path>) {
        let attachment = &mut self.state.lock().attachment;
        for path in unlisten() {
            let purpose = Purpose::OnLink(path.interface);
            if let Err(error) = attachment
                .claims
                .add(&[connection_claim(&path)], None, &purpose)
            {
                tracing::error!("a connection is lost with its listener: {error}");
            }
        }
    }

    pub(crate) fn release(&self, claims: &[Claim], holder: Option<Key>) {
        self.state.lock().attachment.claims.release(claims, holder);
    }

    /// Releases a UDP socket's claims once its datagrams have left, since the switch would drop
    /// them.
    pub(crate) fn release_when_sent(&self, claims: Vec<Claim>, holder: Key, port: u16) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        self.draining.lock().push(Draining {
            claims,
            holder,
            port,
            deadline,
        });
        self.needs_maintenance.store(true, Ordering::SeqCst);
        self.handles[0].wake();
    }

    /// Removes the ports whose replies the switch would give to another endpoint.
    pub(crate) fn remove_refused_ports(&self, ports: &mut Cow<'_, [u16]>) {
        let refused = self.refused_ports.lock();
        if !refused.is_empty() {
            ports.to_mut().retain(|port| !refused.contains(port));
        }
    }

    /// Whether a link uses the host's Ethernet address through usnetd. The host then reports its
    /// groups.
    pub(crate) fn shares_hosts_mac(&self, link: u32) -> bool {
        let state = self.state.lock();
        (state.attachment.endpoints()).any(|it| it.link() == link && !it.has_own_mac())
    }

    /// Closes the link's control connection, so that it is attached anew. If the event loop has new
    /// queues waiting, the broken channel was an earlier endpoint's.
    pub(crate) fn handle_broken_channel(&self, shard: usize, link: u32) {
        let state = self.state.lock();
        if !self.handles[shard].has_new_receivers(link)
            && let Some(endpoint) = state.attachment.endpoints().find(|it| it.link() == link)
        {
            endpoint.hang_up();
        }
    }

    /// Whether the first event loop was woken to call [`Self::maintain`].
    pub(crate) fn take_maintenance_request(&self) -> bool {
        self.needs_maintenance.swap(false, Ordering::SeqCst) || self.stack.tcp.has_closed_claims()
    }

    /// Releases the claims that are done with, and reconnects if need be. Returns when to be called
    /// again.
    pub(crate) fn maintain(&self) -> Option<Duration> {
        // Frames must not wait for another thread's request to the daemon.
        let Some(mut state) = self.state.try_lock() else {
            return Some(RECONNECT_FAST);
        };
        for path in self.stack.tcp.take_closed_claims() {
            state
                .attachment
                .claims
                .release(&[connection_claim(&path)], None);
        }
        let is_draining = self.release_drained(&mut state.attachment);
        let mut outage = None;
        if let (Err(cause), Status::Reconnecting(since)) = (self.refresh(&mut state), state.status)
            && since.elapsed() >= RECONNECT_TIMEOUT
        {
            let why = format!("gave up after {RECONNECT_TIMEOUT:?}: {cause}");
            tracing::error!("{why}");
            state.status = Status::TimedOut;
            self.has_links.store(false, Ordering::SeqCst);
            outage = Some(io::Error::new(ErrorKind::NetworkDown, why));
        }
        let delay = match state.status {
            Status::Reconnecting(since) if since.elapsed().as_secs() == 0 => Some(RECONNECT_FAST),
            Status::Reconnecting(_) => Some(RETRY),
            Status::TimedOut => Some(RECONNECT_SLOW),
            _ => (is_draining || state.attachment.is_incomplete()).then_some(RETRY),
        };
        match outage {
            Some(outage) => self.fail_sockets(state, &outage),
            None if state.status == Status::Attached && state.attachment.has_changed => {
                update_bound_sockets(state, self.check_failure().err().as_ref())
            }
            None => drop(state),
        }
        if self.has_new_link.swap(false, Ordering::SeqCst) {
            self.stack.tcp.probe_all(self.stack.now());
        }
        delay
    }

    /// Returns whether any socket is still draining.
    fn release_drained(&self, attachment: &mut Attachment) -> bool {
        let mut draining = std::mem::take(&mut *self.draining.lock());
        let is_done = |it: &mut Draining| {
            it.deadline <= Instant::now() || !self.stack.udp.has_unsent(Some(it.port))
        };
        for done in draining.extract_if(.., is_done) {
            attachment.claims.release(&done.claims, Some(done.holder));
        }
        let mut left = self.draining.lock();
        left.append(&mut draining);
        !left.is_empty()
    }

    /// Brings the attachment up to date, with one attempt to connect if there is no daemon. While
    /// the sockets wait for a lost daemon, the error is `NotConnected`.
    pub(crate) fn ensure_attached(&self) -> io::Result<()> {
        self.refresh(&mut self.state.lock())
    }

    fn refresh(&self, State { attachment, status }: &mut State) -> io::Result<()> {
        let (is_first, mut changes) = (*status == Status::NeverAttached, Vec::new());
        let outcome = attachment.refresh(&self.handles[0].poller, is_first, &mut changes);
        let needs_maintenance = match (&outcome, *status) {
            (Ok(()), _) => {
                *status = Status::Attached;
                attachment.has_changed
            }
            (Err(error), Status::Attached) => {
                tracing::warn!("waiting up to {RECONNECT_TIMEOUT:?} for usnetd: {error}");
                *status = Status::Reconnecting(Instant::now());
                // The control connections are closed by now, so epoll will not report their end.
                true
            }
            (Err(_), _) => false,
        };
        if needs_maintenance || !changes.is_empty() {
            let has_new_link = changes
                .iter()
                .any(|it| matches!(it, LinkChange::Attached(_)));
            *self.refused_ports.lock() = attachment.claims.refused_pool_ports();
            changes.into_iter().for_each(|it| self.links.apply(it));
            self.routes.clear();
            self.has_new_link.fetch_or(has_new_link, Ordering::SeqCst);
            (self.needs_maintenance).fetch_or(needs_maintenance || has_new_link, Ordering::SeqCst);
            self.handles.wake_all();
        }
        self.has_links.fetch_or(outcome.is_ok(), Ordering::SeqCst);
        outcome.map_err(|error| match status {
            Status::Reconnecting(_) => io::Error::new(ErrorKind::NotConnected, error),
            _ => error,
        })
    }
}

/// Makes each listener and UDP socket fail with `outage` or with the refusal of its port, or work
/// again if there is neither. It unlocks first, since a waker may own a socket and drop it.
fn update_bound_sockets(mut state: MutexGuard<'_, State>, outage: Option<&io::Error>) {
    state.attachment.has_changed = false;
    let sockets = state.attachment.claims.bound_sockets();
    drop(state);
    for (shadow, refusal) in sockets {
        shadow.inbox.set_failure(outage.or(refusal.as_ref()));
    }
}
