//! Lets a Tokio task wait for a socket. A kernel socket is registered with Tokio's I/O driver, and
//! one of ours stores the task's waker.

mod driver;
mod stream;

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::ops::BitOr;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{Interest, Ready};
use tokio::runtime::Handle;
use tokio::task::coop;

use crate::events::{Events, UniqueKey, Waiter};
use crate::poll::would_block;
use crate::socket::{Pending, Socket, Waitable, Watch};
use crate::wake_group::WakeGroup;
use driver::{RegisteredFd, register};
pub(crate) use stream::{impl_async_read, impl_async_write, shutdown_write};

/// Runs the non-blocking calls on one socket, and wakes tasks when the socket is ready.
pub(crate) struct Reactor {
    /// `Some` for a kernel socket.
    registered: Option<RegisteredFd>,
    socket: Arc<dyn Socket>,
    /// `Some` for one of ours, if a background thread wakes its tasks.
    group: Option<Arc<WakeGroup>>,
    /// The waiter keys for `poll_*` reads and writes. As in Tokio, only the latest task in each
    /// direction is woken.
    keys: [UniqueKey; 2],
}

// As with Tokio's sockets, a panic cannot leave the registration or the socket inconsistent.
impl UnwindSafe for Reactor {}
impl RefUnwindSafe for Reactor {}

pub(crate) const READABLE: Interest = Interest::READABLE;
pub(crate) const WRITABLE: Interest = Interest::WRITABLE;
/// The interest for receiving a datagram. A pending ICMP error must end the wait too.
pub(crate) const READABLE_OR_ERROR: Interest = READABLE.add(Interest::ERROR);

enum Readiness<'a> {
    Kernel(&'a RegisteredFd),
    Ours(&'a dyn Watch),
}

/// Removes a future's waker from the socket when the future is dropped.
struct WaiterGuard<'a> {
    socket: &'a dyn Watch,
    key: Option<UniqueKey>,
    group: Option<&'a Arc<WakeGroup>>,
}

impl WaiterGuard<'_> {
    fn is_ready(&mut self, interest: Events, waker: &Waker) -> bool {
        let (key, group) = (*self.key.get_or_insert_with(UniqueKey::new), self.group);
        let waiter = Waiter::once(key, interest, waker);
        !self.socket.watch(Waiter { group, ..waiter }).is_empty()
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.key.inspect(|&key| self.socket.unwatch(key));
    }
}

fn to_events(interest: Interest) -> Events {
    (Events::READABLE | Events::READ_CLOSED).when(interest.is_readable())
        | (Events::WRITABLE | Events::HANGUP).when(interest.is_writable())
        | Events::ERROR.when(interest.is_error())
}

/// The socket's readiness for `interest`, or `WouldBlock`.
fn ready_now(socket: &dyn Watch, interest: Interest) -> io::Result<Ready> {
    let key = UniqueKey::new();
    let found = socket.watch(Waiter::once(key, to_events(interest), Waker::noop()));
    socket.unwatch(key);
    let when = |event, ready| found.contains(event).then_some(ready);
    let flags = [
        when(Events::READABLE, Ready::READABLE),
        when(Events::WRITABLE, Ready::WRITABLE),
        when(Events::READ_CLOSED, Ready::READ_CLOSED),
        when(Events::HANGUP, Ready::WRITE_CLOSED),
        when(Events::ERROR, Ready::ERROR),
    ];
    let ready = flags.into_iter().flatten().reduce(Ready::bitor);
    ready.ok_or(ErrorKind::WouldBlock.into())
}

/// Repeats `call` until it does not block, or until `is_ready` returns `false`, having registered
/// the waker. Each attempt uses up some of the task's cooperative budget.
fn poll_ours<R>(
    cx: &mut Context<'_>,
    mut call: impl FnMut() -> io::Result<R>,
    mut is_ready: impl FnMut(&Waker) -> bool,
) -> Poll<io::Result<R>> {
    loop {
        let budget = ready!(coop::poll_proceed(cx));
        let outcome = call();
        let is_blocked = would_block(&outcome);
        if is_blocked && !is_ready(cx.waker()) {
            return Poll::Pending;
        }
        budget.made_progress();
        if !is_blocked {
            return Poll::Ready(outcome);
        }
    }
}

/// Waits for an answer from usnetd.
pub(crate) async fn answer(pending: Pending) -> io::Result<()> {
    let Some(answer) = pending else { return Ok(()) };
    if let Some(event_loop) = answer.needs_driving() {
        driver::ensure_running(&Handle::current(), event_loop)?;
    }
    let (socket, key, group) = (&*answer as &dyn Watch, None, None);
    let mut guard = WaiterGuard { socket, key, group };
    poll_fn(|cx| {
        guard.is_ready(Events::READABLE, cx.waker());
        answer.outcome().map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

impl Reactor {
    #[track_caller]
    pub(crate) fn new(socket: Arc<dyn Socket>) -> io::Result<Self> {
        // Panic outside a runtime, as Tokio does, also if the socket needs no runtime.
        let runtime = Handle::current();
        let (mut registered, mut group) = (None, None);
        match socket.waitable() {
            Waitable::Descriptor(fd) => {
                registered = Some(register(fd, Box::new(Arc::clone(&socket)))?)
            }
            Waitable::Ours(ours) => match ours.needs_driving() {
                Some(event_loop) => driver::ensure_running(&runtime, event_loop)?,
                None => group = Some(driver::wake_group(&runtime)),
            },
        }
        Ok(Self {
            group,
            registered,
            socket,
            keys: [UniqueKey::new(), UniqueKey::new()],
        })
    }

    fn source(&self) -> Readiness<'_> {
        match (self.socket.waitable(), &self.registered) {
            (Waitable::Ours(ours), _) => Readiness::Ours(ours),
            (_, fd) => Readiness::Kernel(fd.as_ref().expect("a kernel socket is registered")),
        }
    }

    /// Tries `call`. If it would block, the task is woken when the socket is ready for `interest`.
    pub(crate) fn poll<R>(
        &self,
        cx: &mut Context<'_>,
        interest: Interest,
        mut call: impl FnMut() -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        let writes = interest.is_writable();
        match self.source() {
            Readiness::Kernel(kernel) => loop {
                let ready = match writes {
                    true => kernel.poll_write_ready(cx),
                    false => kernel.poll_read_ready(cx),
                };
                if let Ok(outcome) = ready!(ready)?.try_io(|_| call()) {
                    return Poll::Ready(outcome);
                }
            },
            Readiness::Ours(ours) => poll_ours(cx, call, |waker| {
                let (key, events) = (self.keys[usize::from(writes)], to_events(interest));
                let (waiter, group) = (Waiter::once(key, events, waker), self.group.as_ref());
                !ours.watch(Waiter { group, ..waiter }).is_empty()
            }),
        }
    }

    pub(crate) fn poll_ready(&self, cx: &mut Context, interest: Interest) -> Poll<io::Result<()>> {
        self.poll(cx, interest, || match self.source() {
            Readiness::Kernel(_) => Ok(()),
            Readiness::Ours(ours) => ready_now(ours, interest).map(drop),
        })
    }

    /// Repeats `call` until it does not block. Unlike with [`Self::poll`], many tasks may wait.
    pub(crate) async fn run<R>(
        &self,
        interest: Interest,
        mut call: impl FnMut() -> io::Result<R>,
    ) -> io::Result<R> {
        match self.source() {
            Readiness::Kernel(kernel) => kernel.async_io(interest, |_| call()).await,
            Readiness::Ours(socket) => {
                let (key, group) = (None, self.group.as_ref());
                let (mut guard, events) = (WaiterGuard { socket, key, group }, to_events(interest));
                let mut is_ready = move |waker: &Waker| guard.is_ready(events, waker);
                poll_fn(move |cx| poll_ours(cx, &mut call, &mut is_ready)).await
            }
        }
    }

    pub(crate) async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        match self.source() {
            Readiness::Kernel(kernel) => Ok(kernel.ready(interest).await?.ready()),
            Readiness::Ours(ours) => self.run(interest, || ready_now(ours, interest)).await,
        }
    }

    /// Waits for a non-blocking `connect` to finish, and returns its result.
    pub(crate) async fn connected(&self) -> io::Result<()> {
        self.ready(WRITABLE).await?;
        self.socket.take_error()?.map_or(Ok(()), Err)
    }

    /// For `try_read` and the like. Our sockets need no readiness check: `call` makes its own.
    pub(crate) fn try_now<R>(
        &self,
        interest: Interest,
        call: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<R> {
        match self.source() {
            Readiness::Kernel(kernel) => kernel.try_io(interest, |_| call()),
            Readiness::Ours(_) => call(),
        }
    }

    /// For `try_io`: runs the program's `call` if the socket is ready. As in Tokio, `WouldBlock`
    /// clears the readiness until a new event occurs.
    pub(crate) fn try_if_ready<R>(
        &self,
        interest: Interest,
        call: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<R> {
        let Readiness::Ours(ours) = self.source() else {
            return self.try_now(interest, call);
        };
        ready_now(ours, interest)?;
        // Clear it before the call, so that an event during the call is not lost.
        let attempted = to_events(interest) & (Events::READABLE | Events::WRITABLE);
        ours.suppress(attempted, true);
        let outcome = call();
        if !would_block(&outcome) {
            ours.suppress(attempted, false);
        }
        outcome
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if let Readiness::Ours(ours) = self.source() {
            self.keys.into_iter().for_each(|key| ours.unwatch(key));
            ours.suppress(Events::READABLE | Events::WRITABLE, false);
        }
    }
}
