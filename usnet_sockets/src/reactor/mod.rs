//! How a task waits for a socket: by Tokio's reactor for the kernel's, and by its waker for ours.

mod event_loop_task;
mod registered_fd;
mod stream;

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{Interest, Ready};
use tokio::runtime::Handle;
use tokio::task::coop;

use crate::events::{Events, Key, Waiter};
use crate::socket::{Socket, Waitable, Watch};
use registered_fd::{RegisteredFd, register};
pub(crate) use stream::{impl_async_read, impl_async_write, shutdown_write};

pub(crate) struct Reactor {
    /// For a kernel socket.
    registered: Option<RegisteredFd>,
    socket: Arc<dyn Socket>,
    /// For the `poll_` calls, which as in Tokio wake the latest task that reads, and that writes.
    keys: [Key; 2],
}

// As for Tokio's own sockets: a panic leaves neither the registration nor the socket half changed.
impl UnwindSafe for Reactor {}
impl RefUnwindSafe for Reactor {}

/// What ends the wait for a datagram. A queued ICMP error does too.
pub(crate) const READABLE_OR_ERROR: Interest = Interest::READABLE.add(Interest::ERROR);

enum Source<'a> {
    Kernel(&'a RegisteredFd),
    Ours(&'a dyn Watch),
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
    pub(crate) fn new(socket: Arc<dyn Socket>) -> io::Result<Self> {
        // It panics outside a runtime as Tokio does, whichever stack has the socket.
        let runtime = Handle::current();
        let registered = match socket.waitable() {
            Waitable::Descriptor(descriptor) => Some(register(descriptor, Arc::clone(&socket))?),
            Waitable::Ours(ours) => {
                if let Some(event_loop) = ours.needs_driving() {
                    event_loop_task::ensure_running(&runtime, event_loop)?;
                }
                None
            }
        };
        let keys = [Key::new(), Key::new()];
        Ok(Self {
            registered,
            socket,
            keys,
        })
    }

    fn source(&self) -> Source<'_> {
        match (self.socket.waitable(), &self.registered) {
            (Waitable::Ours(ours), _) => Source::Ours(ours),
            (_, fd) => Source::Kernel(fd.as_ref().expect("a kernel socket is registered")),
        }
    }

    /// Makes a call for one direction, or has the task woken when it is worth making again.
    pub(crate) fn poll<R>(
        &self,
        cx: &mut Context<'_>,
        interest: Interest,
        mut call: impl FnMut() -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        let writes = interest.is_writable();
        match self.source() {
            Source::Kernel(kernel) => loop {
                let ready = if writes {
                    kernel.poll_write_ready(cx)
                } else {
                    kernel.poll_read_ready(cx)
                };
                if let Ok(outcome) = ready!(ready)?.try_io(|_| call()) {
                    return Poll::Ready(outcome);
                }
            },
            Source::Ours(ours) => poll_ours(cx, call, |waker| {
                let waiter = Waiter::once(self.keys[usize::from(writes)], events(interest), waker);
                !ours.watch(waiter).is_empty()
            }),
        }
    }

    pub(crate) fn poll_ready(
        &self,
        cx: &mut Context<'_>,
        interest: Interest,
    ) -> Poll<io::Result<()>> {
        self.poll(cx, interest, || match self.source() {
            Source::Kernel(_) => Ok(()),
            Source::Ours(ours) => ready_now(ours, interest).map(drop),
        })
    }

    /// Makes a call until it does not block. Any number of tasks may wait in this at once.
    pub(crate) async fn run<R>(
        &self,
        interest: Interest,
        mut call: impl FnMut() -> io::Result<R>,
    ) -> io::Result<R> {
        match self.source() {
            Source::Kernel(kernel) => kernel.async_io(interest, |_| call()).await,
            Source::Ours(socket) => {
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

    pub(crate) async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        match self.source() {
            Source::Kernel(kernel) => Ok(kernel.ready(interest).await?.ready()),
            Source::Ours(ours) => self.run(interest, || ready_now(ours, interest)).await,
        }
    }

    /// Waits for a non-blocking `connect` to finish, and returns its result.
    pub(crate) async fn connected(&self) -> io::Result<()> {
        self.ready(Interest::WRITABLE).await?;
        self.socket.take_error()?.map_or(Ok(()), Err)
    }

    /// Makes one of the socket's own calls, which knows whether it would block.
    pub(crate) fn try_now<R>(
        &self,
        interest: Interest,
        call: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<R> {
        match self.source() {
            Source::Kernel(kernel) => kernel.try_io(interest, |_| call()),
            Source::Ours(_) => call(),
        }
    }

    /// Makes the program's own call. As in Tokio, its `WouldBlock` means to wait for what is new.
    pub(crate) fn try_if_ready<R>(
        &self,
        interest: Interest,
        call: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<R> {
        let Source::Ours(ours) = self.source() else {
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
        if let Source::Ours(ours) = self.source() {
            self.keys.into_iter().for_each(|key| ours.unwatch(key));
            ours.suppress(Events::READABLE | Events::WRITABLE, false);
        }
    }
}
