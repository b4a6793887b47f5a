//! What a listener and a UDP socket have in common: a kernel twin, claims, and an inbox that hears
//! of both.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::panic::RefUnwindSafe;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use socket2::SockRef;
use usnet_control::{Claim, Protocol};
use usnet_sys::Context;

use super::attachment::Attachment;
use super::endpoint::Purpose;
use super::exit::is_barred;
use super::running::Running;
use super::{Driver, Token, ensure_usable, wide};
use crate::events::{Events, Key, Waiter};
use crate::options::Options;
use crate::poll::retry;
use crate::socket::{Drive, Waitable, Watch};
use crate::stack::{Inbox, Twinned};

/// How long a dropped UDP socket keeps its claims for datagrams that have yet to leave: as long as
/// a neighbour is waited for.
const PARTING: Duration = Duration::from_secs(3);

/// A twin as the driver knows it. That does not keep its port.
#[derive(Clone)]
pub(super) struct Twin {
    pub(super) socket: Weak<dyn AsFd + Send + Sync>,
    pub(super) inbox: Arc<dyn Twinned>,
}

/// The claims of a UDP socket that was dropped while it was still sending.
pub(super) struct Parted {
    claims: Vec<Claim>,
    key: Key,
    port: u16,
    until: Instant,
}

/// Has its port until it is dropped.
pub(super) struct Binding<K: AsFd, T> {
    pub(super) running: Arc<Running>,
    /// Holds the port in the kernel, and serves the peers that do not come through the switch.
    pub(super) twin: Arc<K>,
    pub(super) inbox: Arc<Inbox<T>>,
    pub(super) address: SocketAddr,
    pub(super) key: Key,
    claims: Vec<Claim>,
}

// No call runs the program's code while it holds the inbox's lock.
impl<K: AsFd, T> RefUnwindSafe for Binding<K, T> {}

/// The addresses that a socket which is bound to `address` takes packets for.
pub(super) fn covered(twin: &socket2::Socket, address: SocketAddr) -> io::Result<Vec<IpAddr>> {
    let address = address.ip().to_canonical();
    let both = address.is_ipv6() && address.is_unspecified() && !twin.only_v6()?;
    Ok([address]
        .into_iter()
        .chain(both.then_some(Ipv4Addr::UNSPECIFIED.into()))
        .collect())
}

fn events_now(twin: BorrowedFd<'_>) -> Events {
    let interest = Events::READABLE | Events::WRITABLE;
    crate::fd::wait(twin, interest, Some(std::time::Duration::ZERO)).unwrap_or(Events::READABLE)
}

impl<K: AsFd + Send + Sync + 'static, T: Send + 'static> Binding<K, T> {
    pub(super) fn new(
        running: Arc<Running>,
        twin: K,
        inbox: Arc<Inbox<T>>,
        address: SocketAddr,
    ) -> Self {
        Self {
            running,
            twin: Arc::new(twin),
            inbox,
            address,
            key: Key::new(),
            claims: Vec::new(),
        }
    }

    /// Gets the port from the switch, and keeps the wire away from the twin.
    pub(super) fn claim(
        &mut self,
        protocol: Protocol,
        addresses: &[IpAddr],
        shared: bool,
    ) -> io::Result<()> {
        let (driver, descriptor) = (&*self.running, self.twin.as_fd());
        SockRef::from(&descriptor).set_nonblocking(true)?;
        let twin = Twin {
            socket: Arc::downgrade(&self.twin) as _,
            inbox: Arc::clone(&self.inbox) as _,
        };
        let claims = wide(protocol, addresses, self.address.port());
        let purpose = Purpose::Bound {
            twin: twin.clone(),
            shared,
        };
        // It does not wait for a lost daemon: until the claim is made, the twin would serve the wire.
        let mut attachment = driver.attachment.lock();
        driver.ensure_attached(&mut attachment)?;
        attachment.claim(&claims, Some(self.key), &purpose)?;
        self.claims = claims;
        let mut exposed: Vec<_> = driver.exposed.lock().iter().copied().collect();
        let shielded = exposed.is_empty() || driver.stack.is_own(self.address.ip().to_canonical());
        // A socket has one filter, so ours must repeat the daemon's.
        exposed.extend(attachment.endpoints.iter().map(|endpoint| endpoint.link));
        drop(attachment);

        // The switch lets us speak for an address only once we have claimed a port on it.
        driver.stack.announce(driver.now());
        if !shielded {
            usnet_sys::ignore_interfaces(descriptor, &exposed)
                .context("keeping the kernel's socket on this port from the wire")?;
        }
        driver.twins.lock().insert(self.token(), twin);
        driver.first().poller.watch(descriptor, self.token())
    }

    /// Makes a call, and waits for `interest` as the options say while it would block.
    pub(super) fn retry<R>(
        &self,
        interest: Events,
        mut attempt: impl FnMut() -> io::Result<R>,
    ) -> io::Result<R> {
        let patience = || self.options().timeout(interest);
        retry(
            Waitable::Ours(self),
            interest | Events::ERROR,
            patience,
            || self.running.enter().and_then(|()| attempt()),
        )
    }

    pub(super) fn options(&self) -> Options {
        self.inbox.configure(|options| *options)
    }

    pub(super) fn configure(&self, change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        ensure_usable().map(|()| self.inbox.configure(change))
    }

    pub(super) fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.running.enter()?;
        let ours = self.inbox.take_error();
        ours.map_or_else(
            || SockRef::from(&*self.twin).take_error(),
            |error| Ok(Some(error)),
        )
    }
}

impl<K: AsFd, T> Binding<K, T> {
    pub(super) fn token(&self) -> u64 {
        Token::FIRST_TWIN + self.twin.as_fd().as_raw_fd() as u64
    }
}

impl<K: AsFd + Send + Sync, T: Send> Watch for Binding<K, T> {
    fn watch(&self, waiter: Waiter<'_>) -> Events {
        if is_barred() {
            return waiter.interest;
        }
        self.inbox.watch(waiter, || {
            events_now(self.twin.as_fd()).without(Events::WRITABLE)
        })
    }

    fn unwatch(&self, key: Key) {
        if !is_barred() {
            self.inbox.unwatch(key);
        }
    }

    fn suppress(&self, events: Events, suppressed: bool) {
        if !is_barred() {
            self.inbox.suppress(events, suppressed);
        }
    }

    fn needs_driving(&self) -> Option<Arc<dyn Drive>> {
        self.running.0.needs_driving()
    }
}

impl<K: AsFd, T> Drop for Binding<K, T> {
    fn drop(&mut self) {
        // A forked child shares the poller and the connection to usnetd with its parent.
        if ensure_usable().is_err() {
            return;
        }
        let (driver, port) = (&*self.running, self.address.port());
        driver.first().poller.unwatch(self.twin.as_fd());
        driver.twins.lock().remove(&self.token());
        let is_udp = self
            .claims
            .first()
            .is_some_and(|claim| claim.protocol == Protocol::UDP);
        if !(is_udp && driver.stack.is_sending(Some(port))) {
            return driver
                .attachment
                .lock()
                .release(&self.claims, Some(self.key));
        }
        driver.parted.lock().push(Parted {
            claims: std::mem::take(&mut self.claims),
            key: self.key,
            port,
            until: Instant::now() + PARTING,
        });
        driver.needs_upkeep.store(true, Ordering::SeqCst);
        driver.first().alarm.notify();
    }
}

impl Driver {
    pub(super) fn hear_twin(&self, token: u64) {
        // Under the lock, so that whoever drops the socket has the port free at once.
        let heard = self.twins.lock().get(&token).and_then(|twin| {
            Some((
                Arc::clone(&twin.inbox),
                events_now(twin.socket.upgrade()?.as_fd()),
            ))
        });
        heard.inspect(|(inbox, events)| inbox.hear_twin(*events));
    }

    /// Releases the claims that are no longer needed for sending. Returns whether any are left.
    pub(super) fn release_parted(&self, attachment: &mut Attachment) -> bool {
        let mut parted = std::mem::take(&mut *self.parted.lock());
        let is_done =
            |it: &mut Parted| it.until <= Instant::now() || !self.stack.is_sending(Some(it.port));
        for done in parted.extract_if(.., is_done) {
            attachment.release(&done.claims, Some(done.key));
        }
        let mut left = self.parted.lock();
        left.append(&mut parted);
        !left.is_empty()
    }
}
