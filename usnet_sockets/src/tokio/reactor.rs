//! How a task waits for a socket: by Tokio's reactor for the kernel's, and by its waker for ours.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, Ready};
use tokio::runtime::Handle;
use tokio::task::coop;

use super::driving;
use crate::events::{Events, Key, Waiter};
use crate::socket::{Socket, Waitable, Watch};

pub(super) struct Reactor {
    /// For a kernel socket.
    registered: Option<Registered>,
    socket: Arc<dyn Socket>,
    /// For the `poll_` calls, which as in Tokio wake the latest task that reads, and that writes.
    keys: [Key; 2],
}

// As for Tokio's own sockets: a panic leaves neither the registration nor the socket half changed.
impl UnwindSafe for Reactor {}
impl RefUnwindSafe for Reactor {}

pub(super) type Registered = AsyncFd<Held>;

/// A descriptor, and what keeps it open.
pub(super) struct Held(RawFd, #[expect(dead_code)] Box<dyn Send + Sync>);

impl AsRawFd for Held {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

#[track_caller]
pub(super) fn register(
    descriptor: BorrowedFd<'_>,
    owner: impl Send + Sync + 'static,
) -> io::Result<Registered> {
    // Tokio cannot know that the descriptor outlives the registration. `Held` sees to that.
    #[allow(deprecated)]
    AsyncFd::new(Held(descriptor.as_raw_fd(), Box::new(owner)))
}

/// Takes a future's waker off the socket's list when the future is dropped.
struct Waiting<'a> {
    socket: &'a dyn Watch,
    key: Option<Key>,
}

impl Waiting<'_> {
    fn watch(&mut self, interest: Interest, waker: &Waker) -> Events {
        let key = *self.key.get_or_insert_with(Key::new);
        self.socket
            .watch(Waiter::once(key, events(interest), waker))
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.key.inspect(|&key| self.socket.unwatch(key));
    }
}

fn events(interest: Interest) -> Events {
    (Events::READABLE | Events::READ_CLOSED).when(interest.is_readable())
        | (Events::WRITABLE | Events::HANGUP).when(interest.is_writable())
        | Events::ERROR.when(interest.is_error())
}

fn readiness(events: Events) -> Ready {
    let pairs = [
        (Events::READABLE, Ready::READABLE),
        (Events::WRITABLE, Ready::WRITABLE),
        (Events::READ_CLOSED, Ready::READ_CLOSED),
        (Events::HANGUP, Ready::WRITE_CLOSED),
        (Events::ERROR, Ready::ERROR),
    ];
    let held = pairs
        .into_iter()
        .filter(|&(event, _)| events.contains(event));
    held.fold(Ready::EMPTY, |all, (_, ready)| all | ready)
}

/// Makes the call until it is done or `is_ready` says no. Each try is paid for from the task's budget.
fn poll_ours<R>(
    cx: &mut Context<'_>,
    mut call: impl FnMut() -> io::Result<R>,
    mut is_ready: impl FnMut(&Waker) -> bool,
) -> Poll<io::Result<R>> {
    loop {
        let budget = ready!(coop::poll_proceed(cx));
        let outcome = call();
        let would_block = matches!(&outcome, Err(error) if error.kind() == ErrorKind::WouldBlock);
        if would_block && !is_ready(cx.waker()) {
            return Poll::Pending;
        }
        budget.made_progress();
        if !would_block {
            return Poll::Ready(outcome);
        }
    }
}

impl Reactor {
    #[track_caller]
    pub(super) fn new(socket: Arc<dyn Socket>) -> io::Result<Self> {
        // It panics outside a runtime as Tokio does, whichever stack has the socket.
        let runtime = Handle::current();
        let registered = match socket.waitable() {
            Waitable::Descriptor(descriptor) => Some(register(descriptor, Arc::clone(&socket))?),
            Waitable::Ours(ours) => ours
                .needs_driving()
                .map_or(Ok(()), |stack| driving::start(&runtime, stack))
                .map(|()| None)?,
        };
        let keys = [Key::new(), Key::new()];
        Ok(Self {
            registered,
            socket,
            keys,
        })
    }

    /// The kernel's socket as Tokio knows it, or else ours.
    fn either(&self) -> Result<&Registered, &dyn Watch> {
        match (&self.registered, self.socket.waitable()) {
            (_, Waitable::Ours(ours)) => Err(ours),
            (registered, _) => Ok(registered.as_ref().expect("a kernel socket is registered")),
        }
    }

    /// Makes a call for one direction, or has the task woken when it is worth making again.
    pub(super) fn poll<R>(
        &self,
        cx: &mut Context<'_>,
        interest: Interest,
        mut call: impl FnMut() -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        let writes = interest.is_writable();
        match self.either() {
            Ok(kernel) => loop {
                let ready = if writes {
                    kernel.poll_write_ready(cx)
                } else {
                    kernel.poll_read_ready(cx)
                };
                if let Ok(outcome) = ready!(ready)?.try_io(|_| call()) {
                    return Poll::Ready(outcome);
                }
            },
            Err(ours) => poll_ours(cx, call, |waker| {
                let waiter = Waiter::once(self.keys[usize::from(writes)], events(interest), waker);
                !ours.watch(waiter).is_empty()
            }),
        }
    }

    pub(super) fn poll_ready(
        &self,
        cx: &mut Context<'_>,
        interest: Interest,
    ) -> Poll<io::Result<()>> {
        self.poll(cx, interest, || {
            self.either()
                .map_or_else(|ours| ready_now(ours, interest).map(drop), |_| Ok(()))
        })
    }

    /// Makes a call until it does not block. Any number of tasks may wait in this at once.
    pub(super) async fn run<R>(
        &self,
        interest: Interest,
        mut call: impl FnMut() -> io::Result<R>,
    ) -> io::Result<R> {
        match self.either() {
            Ok(kernel) => kernel.async_io(interest, |_| call()).await,
            Err(socket) => {
                let mut waiting = Waiting { socket, key: None };
                poll_fn(move |cx| {
                    poll_ours(cx, &mut call, |waker| {
                        !waiting.watch(interest, waker).is_empty()
                    })
                })
                .await
            }
        }
    }

    pub(super) async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        match self.either() {
            Ok(kernel) => Ok(kernel.ready(interest).await?.ready()),
            Err(ours) => self.run(interest, || ready_now(ours, interest)).await,
        }
    }

    /// Makes one of the socket's own calls, which knows whether it would block.
    pub(super) fn try_now<R>(
        &self,
        interest: Interest,
        call: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<R> {
        match self.either() {
            Ok(kernel) => kernel.try_io(interest, |_| call()),
            Err(_) => call(),
        }
    }

    /// Makes the program's own call. As in Tokio, its `WouldBlock` means to wait for what is new.
    pub(super) fn try_if_ready<R>(
        &self,
        interest: Interest,
        call: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<R> {
        let Err(ours) = self.either() else {
            return self.try_now(interest, call);
        };
        ready_now(ours, interest)?;
        // Beforehand, so that what comes during the call ends it.
        let tried = events(interest) & (Events::READABLE | Events::WRITABLE);
        ours.suppress(tried, true);
        let outcome = call();
        if !matches!(&outcome, Err(error) if error.kind() == ErrorKind::WouldBlock) {
            ours.suppress(tried, false);
        }
        outcome
    }
}

fn ready_now(socket: &dyn Watch, interest: Interest) -> io::Result<Ready> {
    let found = Waiting { socket, key: None }.watch(interest, Waker::noop());
    (!found.is_empty())
        .then(|| readiness(found))
        .ok_or(ErrorKind::WouldBlock.into())
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if let Err(ours) = self.either() {
            self.keys.into_iter().for_each(|key| ours.unwatch(key));
            ours.suppress(Events::READABLE | Events::WRITABLE, false);
        }
    }
}
