//! What has come for a bound port, from the wire and by its twin in the kernel, and who waits for it.

use std::collections::VecDeque;
use std::io;

use nix::errno::Errno;
use parking_lot::Mutex;

use super::wakeups::{Waiters, Wakeups};
use crate::events::{Events, Key, Waiter};
use crate::options::Options;

pub(crate) struct Inbox<T>(Mutex<Contents<T>>);

/// Where something has come from.
pub(crate) enum Arrival<W, K> {
    Wire(W),
    Twin(K),
}

pub(super) struct Contents<T> {
    /// Each with what it counts for against the port's limit.
    queue: VecDeque<(T, usize)>,
    pub(super) weight: usize,
    pub(super) options: Options,
    waiters: Waiters,
    /// What the twin may have to report.
    twin: Events,
    /// How often the driver has told of it, so that an older answer overrules nothing.
    heard: u64,
    /// While both have something waiting, the two sources take turns.
    twins_turn: bool,
    /// Whether a datagram found no room to leave, and none has been made since.
    pub(super) blocked: bool,
    /// From ICMP. It is reported once.
    pub(super) error: Option<Errno>,
    failure: Option<(io::ErrorKind, String)>,
}

impl<T> Contents<T> {
    fn events(&self) -> Events {
        self.twin
            | Events::READABLE.when(!self.queue.is_empty() || self.failure.is_some())
            | Events::WRITABLE.when(!self.blocked)
            | Events::ERROR.when(self.error.is_some() || self.failure.is_some())
    }

    pub(super) fn push(&mut self, item: T, weight: usize) {
        self.queue.push_back((item, weight));
        self.weight += weight;
        self.waiters.expect(Events::READABLE);
    }

    /// Takes what the twin has said after the driver had told of it `heard` times.
    fn note_twin(&mut self, heard: u64, events: Events) {
        self.twin = events | self.twin.when(self.heard != heard);
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let (item, weight) = self.queue.pop_front()?;
        self.weight -= weight;
        Some(item)
    }

    pub(super) fn check(&mut self) -> io::Result<()> {
        match (self.error.take(), &self.failure) {
            (Some(error), _) => Err(error.into()),
            (_, Some((kind, message))) => Err(io::Error::new(*kind, message.clone())),
            _ => Ok(()),
        }
    }
}

impl<T> Inbox<T> {
    pub(super) fn new(options: Options) -> Self {
        Self(Mutex::new(Contents {
            queue: VecDeque::new(),
            weight: 0,
            options,
            waiters: Waiters::default(),
            twin: Events::NONE,
            heard: 0,
            twins_turn: false,
            blocked: false,
            error: None,
            failure: None,
        }))
    }

    pub(super) fn look<R>(&self, look: impl FnOnce(&Contents<T>) -> R) -> R {
        look(&self.0.lock())
    }

    pub(super) fn update<R>(
        &self,
        wakeups: &mut Wakeups,
        change: impl FnOnce(&mut Contents<T>) -> R,
    ) -> R {
        let mut contents = self.0.lock();
        let result = change(&mut contents);
        let events = contents.events();
        contents.waiters.tell(events, wakeups);
        result
    }

    fn change<R>(&self, change: impl FnOnce(&mut Contents<T>) -> R) -> R {
        self.update(&mut Wakeups::default(), change)
    }

    /// The next arrival, from the queue or from `ask_twin`, which is called without the lock. A
    /// `peek` leaves it to be the next again.
    pub(crate) fn take<R>(
        &self,
        peek: bool,
        ask_twin: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<Arrival<T, R>>
    where
        T: Clone,
    {
        let from_queue = |contents: &mut Contents<T>| {
            contents.twins_turn = !peek && !contents.twin.is_empty();
            match peek {
                true => contents.queue.front().map(|(item, _)| item.clone()),
                false => contents.pop(),
            }
        };
        let first = self.change(|contents| {
            if contents.error.is_some() {
                contents.check()?;
            }
            let item = (!contents.twins_turn)
                .then(|| from_queue(contents))
                .flatten();
            io::Result::Ok(item.ok_or(contents.heard))
        })?;
        let heard = match first {
            Ok(item) => return Ok(Arrival::Wire(item)),
            Err(heard) => heard,
        };
        let outcome = ask_twin();
        self.change(|contents| match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                contents.note_twin(heard, Events::NONE);
                match from_queue(contents) {
                    Some(item) => Ok(Arrival::Wire(item)),
                    None => contents.check().and(Err(error)),
                }
            }
            outcome => {
                // There may be more, and the poller reports only what is new.
                contents.note_twin(heard, Events::READABLE);
                contents.twins_turn = peek;
                outcome.map(Arrival::Twin)
            }
        })
    }

    /// As [`Waiters::watch`]. `ask_twin` says what holds for that now, and is called without the lock.
    pub(crate) fn watch(&self, waiter: Waiter<'_>, ask_twin: impl Fn() -> Events) -> Events {
        loop {
            let heard = self.look(|contents| contents.heard);
            let twin = ask_twin();
            // If the driver has spoken meanwhile, either of us may be out of date.
            let found = self.change(|contents| {
                (contents.heard == heard || !twin.is_empty()).then(|| {
                    contents.twin = twin;
                    let events = contents.events();
                    contents.waiters.watch(events, waiter)
                })
            });
            if let Some(found) = found {
                return found;
            }
        }
    }

    pub(crate) fn suppress(&self, events: Events, suppressed: bool) {
        self.change(|contents| contents.waiters.suppress(events, suppressed));
    }

    pub(crate) fn unwatch(&self, key: Key) {
        let _forgotten = self.0.lock().waiters.forget(key);
    }

    pub(crate) fn configure<R>(&self, change: impl FnOnce(&mut Options) -> R) -> R {
        change(&mut self.0.lock().options)
    }

    pub(crate) fn take_error(&self) -> Option<io::Error> {
        self.change(|contents| contents.error.take().map(Into::into))
    }

    /// Notes that a datagram found no room to leave. Returns whether that is news.
    pub(crate) fn block(&self) -> bool {
        self.change(|contents| !std::mem::replace(&mut contents.blocked, true))
    }
}

/// What the driver tells an inbox of either kind.
pub(crate) trait Twinned: Send + Sync {
    /// These hold for the twin now.
    fn hear_twin(&self, events: Events);

    /// With one, calls fail instead of wait.
    fn set_failure(&self, failure: Option<&io::Error>);
}

impl<T: Send> Twinned for Inbox<T> {
    fn hear_twin(&self, events: Events) {
        self.change(|contents| {
            contents.twin = contents.twin | events.without(Events::WRITABLE);
            contents.heard += 1;
            contents.waiters.expect(events & Events::READABLE);
            contents.blocked &= !events.contains(Events::WRITABLE);
        });
    }

    fn set_failure(&self, failure: Option<&io::Error>) {
        let failure = failure.map(|error| (error.kind(), error.to_string()));
        self.change(|contents| contents.failure = failure);
    }
}
