//! What a listener and a UDP socket have in common: a shadow socket, claims, and an inbox.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use socket2::{SockRef, Socket};
use usnet_control::{Claim, Protocol};
use usnet_stack::options::Options;
use usnet_stack::udp::Datagram;
use usnet_sys::Context;

use crate::events::{Events, UniqueKey, Waiter};
use crate::poll::retry;
use crate::runtime::Runtime;
use crate::runtime::daemon::Purpose;
use crate::runtime::process::{ensure_usable, must_not_lock};
use crate::runtime::shadow::{Shadow, ready_events};
use crate::runtime::stack::Inbox;
use crate::socket::{Bound, Drive, Waitable, Watch};

/// Holds a port until it is dropped. `K` is the shadow socket's type, and `T` what the inbox holds.
pub(super) struct Binding<K: AsFd, T> {
    pub(super) runtime: Arc<Runtime>,
    pub(super) shadow: Arc<K>,
    pub(super) inbox: Arc<Inbox<T>>,
    pub(super) address: SocketAddr,
    /// Identifies this socket among the holders of a claim.
    key: UniqueKey,
    claims: Vec<Claim>,
}

pub(super) type UdpBinding = Binding<UdpSocket, Datagram>;

// No call runs the program's code while it holds the inbox's lock.
impl<K: AsFd, T> RefUnwindSafe for Binding<K, T> {}

impl<K: AsFd + From<Socket> + Send + Sync + 'static, T: Send + 'static> Binding<K, T> {
    pub(super) fn new(runtime: Arc<Runtime>, bound: Bound, inbox: Arc<Inbox<T>>) -> Self {
        Self {
            runtime,
            shadow: Arc::new(bound.shadow.into()),
            inbox,
            address: bound.address,
            key: UniqueKey::new(),
            claims: Vec::new(),
        }
    }

    /// Claims the port on `addresses`, and keeps packets from the wire off the shadow socket.
    pub(super) fn claim(
        &mut self,
        protocol: Protocol,
        addresses: &[IpAddr],
        shared: bool,
    ) -> io::Result<()> {
        let (runtime, fd) = (&*self.runtime, self.shadow.as_fd());
        SockRef::from(&fd).set_nonblocking(true)?;
        let shadow = Shadow {
            socket: Arc::downgrade(&self.shadow) as _,
            inbox: Arc::clone(&self.inbox) as _,
        };
        let claim = |&address| Claim::port(protocol, address, self.address.port());
        let claims: Vec<_> = addresses.iter().map(claim).collect();
        let purpose = Purpose::Bound {
            shadow: shadow.clone(),
            shared,
        };
        let filtered = runtime.session.claim_bound(&claims, self.key, &purpose)?;
        self.claims = claims;

        // The switch lets us announce an address only once we have claimed a port on it.
        let shards = &runtime.stack.shards;
        shards.ip().announce();
        shards.flush_first(runtime.stack.now());
        let unfiltered = Vec::from_iter(runtime.session.ifaces.unfiltered.lock().clone());
        if !unfiltered.is_empty() && !shards.ip().is_own(self.address.ip().to_canonical()) {
            // A socket has only one filter, so ours must include the daemon's interfaces.
            usnet_sys::ignore_interfaces(fd, &[unfiltered, filtered].concat())
                .context("attaching a filter to the kernel's socket on this port")?;
        }
        runtime.shadows.add(fd, shadow)
    }

    /// Makes a further claim, on a group or a peer. The caller must [release](Self::release) it.
    pub(super) fn claim_on(&self, iface: u32, claim: Claim) -> io::Result<()> {
        (self.runtime.session.claims()).add(&[claim], Some(self.key), &Purpose::OnInterface(iface))
    }

    pub(super) fn release(&self, claim: Option<Claim>) {
        if let Some(claim) = claim {
            (self.runtime.session.claims()).release(&[claim], Some(self.key));
        }
    }

    /// Repeats `attempt` while it would block, waiting for `interest` as the options allow.
    pub(super) fn block_on<R>(
        &self,
        interest: Events,
        mut attempt: impl FnMut() -> io::Result<R>,
    ) -> io::Result<R> {
        let timeout = || self.options().timeout(interest);
        let attempt = || self.runtime.enter().and_then(|()| attempt());
        let interest = interest | Events::ERROR;
        retry(Waitable::Ours(self), interest, timeout, attempt)
    }

    pub(super) fn options(&self) -> Options {
        self.inbox.configure(|options| *options)
    }

    pub(super) fn configure(&self, change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        ensure_usable().map(|()| self.inbox.configure(change))
    }

    pub(super) fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.runtime.enter()?;
        match self.inbox.take_error() {
            None => SockRef::from(&*self.shadow).take_error(),
            error => Ok(error),
        }
    }
}

impl<K: AsFd + Send + Sync, T: Send> Watch for Binding<K, T> {
    fn watch(&self, waiter: Waiter<'_>) -> Events {
        if must_not_lock() {
            // Report it as ready, so that the caller makes its socket call and gets the error.
            return waiter.interest;
        }
        let poll_shadow = || ready_events(self.shadow.as_fd()).without(Events::WRITABLE);
        self.inbox.watch(waiter, poll_shadow)
    }

    fn unwatch(&self, key: UniqueKey) {
        if !must_not_lock() {
            self.inbox.unwatch(key);
        }
    }

    fn suppress(&self, events: Events, suppressed: bool) {
        if !must_not_lock() {
            self.inbox.suppress(events, suppressed);
        }
    }

    fn needs_driving(&self) -> Option<Arc<dyn Drive>> {
        self.runtime.loops.needs_driving()
    }
}

impl<K: AsFd, T> Drop for Binding<K, T> {
    fn drop(&mut self) {
        // A forked child shares the epoll set and the control connections with its parent.
        if ensure_usable().is_err() {
            return;
        }
        let (runtime, port) = (&*self.runtime, self.address.port());
        runtime.shadows.remove(self.shadow.as_fd());
        let claims = std::mem::take(&mut self.claims);
        let is_udp = claims.iter().any(|claim| claim.protocol == Protocol::UDP);
        match is_udp && runtime.stack.udp.has_unsent(Some(port)) {
            true => runtime.session.release_when_sent(claims, self.key, port),
            false => runtime.session.claims().release(&claims, Some(self.key)),
        }
    }
}
