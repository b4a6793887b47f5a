//! What a listener and a UDP socket have in common: they wait on a port's inbox and its shadow socket.

use std::io;
use std::net::UdpSocket;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use nix::errno::Errno;
use socket2::SockRef;
use usnet_stack::options::Options;
use usnet_stack::udp::Datagram;

use crate::events::{Events, UniqueKey, Waiter};
use crate::poll::retry;
use crate::runtime::port::Port;
use crate::runtime::process::{ensure_usable, must_not_lock};
use crate::runtime::shadow::ready_events;
use crate::runtime::{Runtime, answer};
use crate::socket::{Drive, Pending, Waitable, Watch};

/// Holds a port until it is dropped.
pub(super) struct Binding<K: AsFd, T> {
    pub(super) port: Port<K, T>,
    pub(super) runtime: Arc<Runtime>,
}

pub(super) type UdpBinding = Binding<UdpSocket, Datagram>;

// No call runs the program's code while it holds the inbox's lock.
impl<K: AsFd, T> RefUnwindSafe for Binding<K, T> {}

impl<K: AsFd, T> Deref for Binding<K, T> {
    type Target = Port<K, T>;

    fn deref(&self) -> &Port<K, T> {
        &self.port
    }
}

impl<K: AsFd + Send + Sync + 'static, T: Send + 'static> Binding<K, T> {
    pub(super) fn new(runtime: Arc<Runtime>, port: Port<K, T>) -> io::Result<Self> {
        let this = Self { port, runtime };
        this.runtime
            .shadows
            .add(this.socket.as_fd(), this.shadow.clone())?;
        Ok(this)
    }

    pub(super) fn pending(&self) -> Pending {
        answer::pending(&self.runtime.loops, &self.lease.as_ref()?.ticket)
    }

    /// Calls `take` on the shadow socket. Another process may have put an inherited one in blocking mode.
    pub(super) fn take_from_shadow<R>(
        &self,
        take: impl FnOnce(&K) -> io::Result<R>,
    ) -> io::Result<R> {
        match self.shadow.is_inherited
            && ready_events(self.socket.as_fd())
                .without(Events::WRITABLE)
                .is_empty()
        {
            true => Err(Errno::EAGAIN.into()),
            false => take(&self.socket),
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
            None => SockRef::from(&*self.socket).take_error(),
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
        let poll_shadow = || ready_events(self.socket.as_fd()).without(Events::WRITABLE);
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
        // A forked child shares the epoll set with its parent.
        if ensure_usable().is_ok() {
            self.runtime.shadows.remove(self.socket.as_fd());
        }
        // Whoever binds the port next must find our release with the daemon already.
        if !self.is_shared {
            self.port.lease = None;
        }
    }
}
