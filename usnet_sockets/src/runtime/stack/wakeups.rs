//! The threads and tasks that wait for a socket, and waking them once no lock is held.

use std::sync::Arc;
use std::task::Waker;

use usnet_devices::queue::Wakeup;

use crate::events::{Events, UniqueKey, Waiter};
use crate::wake_group::WakeGroup;

/// The waiters of one socket, one for each key.
#[derive(Default)]
pub(crate) struct Waiters {
    entries: Vec<WaiterEntry>,
    /// Events that are not reported until they occur anew.
    suppressed: Events,
}

struct WaiterEntry {
    key: UniqueKey,
    interest: Events,
    waker: Waker,
    group: Option<Arc<WakeGroup>>,
    /// For an edge-triggered waiter, the events that it was woken for and that are still ready.
    /// `None` for a one-shot waiter.
    reported: Option<Events>,
}

impl Waiters {
    /// Returns those of `events` that interest the waiter. Registers it if there are none, or if it
    /// is edge-triggered.
    pub(super) fn watch(&mut self, events: Events, waiter: Waiter<'_>) -> Events {
        let (key, interest) = (waiter.key, waiter.interest);
        let ready = events.without(self.suppressed) & interest;
        if ready.is_empty() || waiter.edge_triggered {
            let reported = waiter.edge_triggered.then_some(ready);
            match self.entries.iter_mut().find(|entry| entry.key == key) {
                Some(entry) => {
                    (entry.interest, entry.reported) = (interest, reported);
                    entry.waker.clone_from(waiter.waker);
                }
                None => {
                    // Most sockets never have a second waiter.
                    self.entries
                        .reserve_exact(usize::from(self.entries.is_empty()));
                    self.entries.push(WaiterEntry {
                        key,
                        interest,
                        waker: waiter.waker.clone(),
                        group: waiter.group.cloned(),
                        reported,
                    })
                }
            }
        }
        ready
    }

    /// Returns the waker. It may own a socket, so it must be dropped once no lock is held.
    pub(super) fn unwatch(&mut self, key: UniqueKey) -> Option<Waker> {
        let index = self.entries.iter().position(|entry| entry.key == key)?;
        Some(self.entries.swap_remove(index).waker)
    }

    /// Given the socket's ready `events`, wakes each waiter that has not yet been told of them.
    pub(super) fn notify(&mut self, events: Events, wakeups: &mut Wakeups) {
        self.suppressed = self.suppressed & events;
        let events = events.without(self.suppressed);
        let one_shot = self.entries.extract_if(.., |entry| {
            entry.reported.is_none() && !(events & entry.interest).is_empty()
        });
        wakeups
            .wakers
            .extend(one_shot.map(|entry| (entry.waker, entry.group)));
        for entry in &mut self.entries {
            let ready = events & entry.interest;
            if let Some(reported) = &mut entry.reported
                && !std::mem::replace(reported, ready).contains(ready)
            {
                wakeups.add(&entry.waker);
            }
        }
    }

    /// Makes `events` count as new at the next [`Self::notify`], even if they have stayed ready.
    pub(crate) fn rearm(&mut self, events: Events) {
        self.suppressed = self.suppressed.without(events);
        for entry in &mut self.entries {
            entry.reported = entry.reported.map(|reported| reported.without(events));
        }
    }

    /// Suppresses `events`, or rearms them. The caller must then call [`Self::notify`].
    pub(crate) fn suppress(&mut self, events: Events, suppressed: bool) {
        match suppressed {
            true => self.suppressed = self.suppressed | events,
            false => self.rearm(events),
        }
    }

    /// Whether [`Self::notify`] has nothing to do.
    pub(super) fn is_idle(&self) -> bool {
        self.entries.is_empty() && self.suppressed.is_empty()
    }
}

/// Wake-ups that are sent when this is dropped. Declare it before taking any lock.
#[derive(Default)]
pub(super) struct Wakeups {
    /// For whoever reads our transmit queues.
    pub(super) receivers: Vec<Wakeup>,
    wakers: Vec<(Waker, Option<Arc<WakeGroup>>)>,
}

impl Wakeups {
    pub(super) fn add(&mut self, waker: &Waker) {
        self.wakers.push((waker.clone(), None));
    }

    pub(super) fn waiter_count(&self) -> usize {
        self.wakers.len()
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        while self.wakers.len() > 1
            && let Some(group) = self.wakers.iter().find_map(|(_, group)| group.clone())
        {
            let is_member = |(_, of): &mut (_, Option<_>)| {
                of.as_ref().is_some_and(|it| Arc::ptr_eq(it, &group))
            };
            group.wake(
                self.wakers
                    .extract_if(.., is_member)
                    .map(|(waker, _)| waker),
            );
        }
        self.wakers.drain(..).for_each(|(waker, _)| waker.wake());
    }
}
