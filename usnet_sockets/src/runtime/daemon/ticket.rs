//! The outcome of a request to usnetd, for the thread or task that waits for it.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use parking_lot::Mutex;

use crate::events::{Events, UniqueKey, Waiter};

/// An error that several sockets report.
pub(crate) type SharedError = Arc<io::Error>;
pub(crate) type Outcome = Result<(), SharedError>;

/// A copy of the error for the program.
pub(crate) fn copy_error(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}

pub(crate) struct Ticket {
    /// When the oldest request was made that was unanswered when this one was.
    pub(crate) owed_since: Instant,
    state: Mutex<TicketState>,
}

#[derive(Default)]
struct TicketState {
    outcome: Option<Outcome>,
    waiters: Vec<(UniqueKey, Waker)>,
}

impl Ticket {
    pub(super) fn new(owed_since: Instant) -> Arc<Self> {
        let state = Mutex::default();
        Arc::new(Self { owed_since, state })
    }

    /// Only the first outcome counts. The caller must hold no lock.
    pub(super) fn resolve(&self, outcome: &Outcome) {
        let mut state = self.state.lock();
        state.outcome.get_or_insert_with(|| outcome.clone());
        let waiters = std::mem::take(&mut state.waiters);
        drop(state);
        waiters.into_iter().for_each(|(_, waker)| waker.wake());
    }

    pub(crate) fn outcome(&self) -> Option<Outcome> {
        self.state.lock().outcome.clone()
    }

    /// As [`Watch::watch`](crate::socket::Watch::watch).
    pub(crate) fn watch(&self, waiter: Waiter<'_>) -> Events {
        self.unwatch(waiter.key);
        let mut state = self.state.lock();
        if state.outcome.is_none() {
            state.waiters.push((waiter.key, waiter.waker.clone()));
        }
        Events::READABLE.when(state.outcome.is_some())
    }

    pub(crate) fn unwatch(&self, key: UniqueKey) {
        let _dropped_after_unlock = self
            .state
            .lock()
            .waiters
            .extract_if(.., |it| it.0 == key)
            .next();
    }
}
