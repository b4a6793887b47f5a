//! Who is waiting, and waking them once no lock is held.

use std::task::Waker;

use usnet_devices::queue::Wakeup;

use crate::events::{Events, Key, Waiter};

/// The tasks or threads that wait on one socket, one for each key.
#[derive(Default)]
pub(super) struct Waiters {
    entries: Vec<Entry>,
    /// What a caller has found of no use, and so is not reported until there is more of it.
    suppressed: Events,
}

struct Entry {
    key: Key,
    interest: Events,
    waker: Waker,
    /// For one that stays after it is woken: what it was told, for as long as that holds.
    told: Option<Events>,
}

impl Waiters {
    /// Returns those of `events` that interest the waiter, and lists it unless that ends its wait.
    pub(super) fn watch(&mut self, events: Events, waiter: Waiter<'_>) -> Events {
        let (key, interest) = (waiter.key, waiter.interest);
        let found = events.without(self.suppressed) & interest;
        if found.is_empty() || waiter.edge_triggered {
            let told = waiter.edge_triggered.then_some(found);
            match self.entries.iter_mut().find(|entry| entry.key == key) {
                Some(entry) => {
                    (entry.interest, entry.told) = (interest, told);
                    entry.waker.clone_from(waiter.waker);
                }
                None => self.entries.push(Entry {
                    key,
                    interest,
                    waker: waiter.waker.clone(),
                    told,
                }),
            }
        }
        found
    }

    /// Returns the waker, to be dropped once no lock is held.
    pub(super) fn forget(&mut self, key: Key) -> Option<Waker> {
        let place = self.entries.iter().position(|entry| entry.key == key)?;
        Some(self.entries.swap_remove(place).waker)
    }

    /// Wakes those for whom `events` holds news.
    pub(super) fn tell(&mut self, events: Events, wakeups: &mut Wakeups) {
        self.suppressed = self.suppressed & events;
        let events = events.without(self.suppressed);
        let done = self.entries.extract_if(.., |entry| {
            entry.told.is_none() && !(events & entry.interest).is_empty()
        });
        wakeups.wakers.extend(done.map(|entry| entry.waker));
        for entry in &mut self.entries {
            let found = events & entry.interest;
            if let Some(told) = &mut entry.told
                && !std::mem::replace(told, found).contains(found)
            {
                wakeups.add(&entry.waker);
            }
        }
    }

    /// Makes `events` news again.
    pub(super) fn expect(&mut self, events: Events) {
        self.suppressed = self.suppressed.without(events);
        for told in self
            .entries
            .iter_mut()
            .filter_map(|entry| entry.told.as_mut())
        {
            *told = told.without(events);
        }
    }

    /// Hushes `events`, or makes them news again. [`Self::tell`] must follow.
    pub(super) fn suppress(&mut self, events: Events, suppressed: bool) {
        match suppressed {
            true => self.suppressed = self.suppressed | events,
            false => self.expect(events),
        }
    }

    /// Whether [`Self::tell`] has nothing to do.
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.suppressed.is_empty()
    }
}

/// Wake-ups that are sent when this is dropped. Declared before any lock is taken, it goes last.
#[derive(Default)]
pub(super) struct Wakeups {
    pub(super) doorbells: Vec<Wakeup>,
    wakers: Vec<Waker>,
}

impl Wakeups {
    pub(super) fn add(&mut self, waker: &Waker) {
        self.wakers.push(waker.clone());
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        self.wakers.drain(..).for_each(Waker::wake);
    }
}
