//! A listener's or UDP socket's queue and waiters behind one lock. It merges two sources: our
//! stack, and the shadow socket in the kernel.

use std::io;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::Mutex;
use usnet_stack::options::Options;
use usnet_stack::{QueueHandle, SocketQueue};

use super::connection::SharedConnection;
use super::wakeups::{Waiters, Wakeups};
use crate::events::{Events, UniqueKey, Waiter};

pub(crate) struct Inbox<T>(Mutex<InboxState<T>>);

pub(crate) type AcceptQueue = Inbox<Arc<SharedConnection>>;

/// A connection or datagram, by its source.
pub(crate) enum Arrival<S, K> {
    Stack(S),
    Shadow(K),
}

struct InboxState<T> {
    queue: SocketQueue<T>,
    waiters: Waiters,
    /// The events that may be ready on the shadow socket.
    shadow_events: Events,
    /// Counts the event loop's reports on the shadow socket. Other threads query that socket
    /// without the lock, and must not overwrite a report that has come meanwhile.
    shadow_reports: u64,
    /// While both sources have something waiting, they alternate.
    is_shadows_turn: bool,
    /// Whether the first claim is unanswered. Until then the socket is not ready for anything.
    awaits_claim: bool,
    /// Why the port is out of service: the daemon is gone, or has refused the claim.
    failure: Option<(io::ErrorKind, String)>,
}

impl<T> InboxState<T> {
    fn events(&self) -> Events {
        let failed = (Events::READABLE | Events::ERROR).when(self.failure.is_some());
        (self.queue.events() | self.shadow_events | failed).when(!self.awaits_claim)
    }

    /// Records the `events` that a query of the shadow socket found. `reports` is `shadow_reports`
    /// from before the query; if that has changed, the reported events are kept too.
    fn record_shadow_query(&mut self, reports: u64, events: Events) {
        self.shadow_events = events | self.shadow_events.when(self.shadow_reports != reports);
    }

    fn check_errors(&mut self) -> io::Result<()> {
        match (self.queue.error.take(), &self.failure) {
            (Some(error), _) => Err(error.into()),
            (_, Some((kind, message))) => Err(io::Error::new(*kind, message.clone())),
            _ => Ok(()),
        }
    }
}

impl<T> Inbox<T> {
    pub(crate) fn new(queue: SocketQueue<T>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(InboxState {
            queue,
            waiters: Waiters::default(),
            shadow_events: Events::NONE,
            shadow_reports: 0,
            is_shadows_turn: false,
            awaits_claim: false,
            failure: None,
        })))
    }

    /// Keeps the socket from being ready until [`AnyInbox::set_claim`].
    pub(crate) fn await_claim(&self) {
        self.0.lock().awaits_claim = true;
    }

    /// Fails with `EAGAIN` until then.
    pub(crate) fn check_claim(&self) -> Result<(), Errno> {
        (!self.0.lock().awaits_claim)
            .then_some(())
            .ok_or(Errno::EAGAIN)
    }

    /// Changes the state, and adds to `wakeups` the waiters whose events have become ready.
    fn notify<R>(&self, wakeups: &mut Wakeups, change: impl FnOnce(&mut InboxState<T>) -> R) -> R {
        let mut state = self.0.lock();
        let result = change(&mut state);
        let events = state.events();
        state.waiters.notify(events, wakeups);
        result
    }

    /// Changes the state and wakes the waiters at once. The caller must hold no other lock.
    fn change<R>(&self, change: impl FnOnce(&mut InboxState<T>) -> R) -> R {
        self.notify(&mut Wakeups::default(), change)
    }

    /// Changes the queue. If it has grown, edge-triggered waiters are woken again.
    pub(super) fn update(&self, wakeups: &mut Wakeups, change: impl FnOnce(&mut SocketQueue<T>)) {
        self.notify(wakeups, |state| {
            let before = state.queue.size();
            change(&mut state.queue);
            (state.waiters).rearm(Events::READABLE.when(state.queue.size() > before));
        });
    }

    pub(super) fn pop(&self) -> Option<T> {
        self.change(|state| state.queue.pop())
    }

    /// The next arrival, from the queue or from `from_shadow`, which is called without the lock.
    /// With `peek`, the next call returns that arrival again.
    pub(crate) fn take<R>(
        &self,
        peek: bool,
        from_shadow: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<Arrival<T, R>>
    where
        T: Clone,
    {
        let next = |queue: &mut SocketQueue<T>| match peek {
            true => queue.peek().cloned(),
            false => queue.pop(),
        };
        self.take_with(peek, next, from_shadow)
    }

    /// As [`Self::take`], but `next` takes from the queue, and may take many items under the one lock.
    pub(crate) fn take_with<S, R>(
        &self,
        peek: bool,
        mut next: impl FnMut(&mut SocketQueue<T>) -> Option<S>,
        from_shadow: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<Arrival<S, R>> {
        let mut from_queue = |state: &mut InboxState<T>| {
            state.is_shadows_turn = !peek && !state.shadow_events.is_empty();
            next(&mut state.queue)
        };
        let (item, reports) = self.change(|state| {
            state
                .queue
                .error
                .take()
                .or(state.awaits_claim.then_some(Errno::EAGAIN))
                .map_or(Ok(()), Err)?;
            let item = (!state.is_shadows_turn).then(|| from_queue(state));
            io::Result::Ok((item.flatten(), state.shadow_reports))
        })?;
        if let Some(item) = item {
            return Ok(Arrival::Stack(item));
        }
        let outcome = from_shadow();
        self.change(|state| match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                state.record_shadow_query(reports, Events::NONE);
                match from_queue(state) {
                    Some(item) => Ok(Arrival::Stack(item)),
                    None => state.check_errors().and(Err(error)),
                }
            }
            outcome => {
                // There may be more, which edge-triggered epoll will not report again.
                state.record_shadow_query(reports, Events::READABLE);
                state.is_shadows_turn = peek;
                outcome.map(Arrival::Shadow)
            }
        })
    }

    /// As [`Waiters::watch`]. `poll_shadow` returns the shadow socket's events, without the lock.
    pub(crate) fn watch(&self, waiter: Waiter<'_>, poll_shadow: impl Fn() -> Events) -> Events {
        loop {
            let reports = self.0.lock().shadow_reports;
            let shadow_events = poll_shadow();
            // If the event loop has reported meanwhile, an empty result may be out of date.
            let ready = self.change(|state| {
                (state.shadow_reports == reports || !shadow_events.is_empty()).then(|| {
                    state.shadow_events = shadow_events;
                    state.waiters.watch(state.events(), waiter)
                })
            });
            if let Some(ready) = ready {
                return ready;
            }
        }
    }

    pub(crate) fn unwatch(&self, key: UniqueKey) {
        let _dropped_after_unlock = self.0.lock().waiters.unwatch(key);
    }

    pub(crate) fn suppress(&self, events: Events, suppressed: bool) {
        self.change(|state| state.waiters.suppress(events, suppressed));
    }

    pub(crate) fn configure<R>(&self, change: impl FnOnce(&mut Options) -> R) -> R {
        change(&mut self.0.lock().queue.options)
    }

    pub(crate) fn take_error(&self) -> Option<io::Error> {
        self.change(|state| state.queue.error.take().map(Into::into))
    }

    /// Returns the options, or the error that a send must report.
    pub(super) fn prepare_to_send(&self) -> io::Result<Options> {
        self.change(|state| state.check_errors().map(|()| state.queue.options))
    }

    /// Notes that a send has found no room. Returns `false` if the socket was blocked already.
    pub(crate) fn block(&self) -> bool {
        self.change(|state| !std::mem::replace(&mut state.queue.is_blocked, true))
    }
}

impl<T> QueueHandle for Inbox<T> {
    type Item = T;

    fn inspect<R>(&self, inspect: impl FnOnce(&SocketQueue<T>) -> R) -> R {
        inspect(&self.0.lock().queue)
    }
}

/// What the event loop does to an inbox, whatever its type of item.
pub(crate) trait AnyInbox: Send + Sync {
    /// Reports the events that are ready on the shadow socket.
    fn report_shadow(&self, events: Events);

    /// Reports that the port is claimed, or the `failure` that calls then return instead of blocking.
    fn set_claim(&self, failure: Option<&io::Error>);
}

impl<T: Send> AnyInbox for Inbox<T> {
    fn report_shadow(&self, events: Events) {
        self.change(|state| {
            state.shadow_events = state.shadow_events | events.without(Events::WRITABLE);
            state.shadow_reports += 1;
            state.waiters.rearm(events & Events::READABLE);
            state.queue.is_blocked &= !events.contains(Events::WRITABLE);
        });
    }

    fn set_claim(&self, failure: Option<&io::Error>) {
        let failure = failure.map(|error| (error.kind(), error.to_string()));
        self.change(|state| (state.failure, state.awaits_claim) = (failure, false));
    }
}
