//! A listening port and its queue of established connections.

use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use smoltcp::time::Instant;

use super::inbox::{Contents, Inbox};
use super::shard::Shard;
use super::wakeups::Wakeups;
use super::{Path, Socket, Stack};
use crate::options::Options;

pub(crate) struct Listener {
    pub(crate) inbox: Arc<Inbox<Arc<Socket>>>,
    capacity: usize,
}

impl Listener {
    pub(super) fn has_room(&self) -> bool {
        self.inbox.look(|contents| contents.weight < self.capacity)
    }

    /// Those of its next connection.
    pub(super) fn options(&self) -> Options {
        Options {
            nonblocking: false,
            ..self.inbox.look(|contents| contents.options)
        }
    }

    pub(super) fn push(&self, socket: Arc<Socket>, wakeups: &mut Wakeups) {
        self.inbox
            .update(wakeups, |contents| contents.push(socket, 1));
    }
}

impl Stack {
    /// Listens on a port of each of `addresses`. Listeners that have the same share its connections.
    pub(crate) fn listen(
        &self,
        addresses: &[IpAddr],
        port: u16,
        backlog: usize,
        options: Options,
    ) -> Arc<Listener> {
        let listener = Arc::new(Listener {
            inbox: Arc::new(Inbox::new(options)),
            // Linux, too, takes one more than it is asked to.
            capacity: backlog.saturating_add(1).min(self.limits.backlog),
        });
        // Nothing is ever sent on it, so it is never writable.
        listener.inbox.block();
        for shard in &self.shards {
            let listeners = &mut shard.table.lock().listeners;
            for &address in addresses {
                let sharers = listeners.entry((port, address)).or_default();
                sharers.push(Arc::clone(&listener));
            }
        }
        listener
    }

    /// Stops listening, and resets the connections that were never accepted. Returns those that
    /// live on without a listener; [`Self::take_ended_claimants`] reports the end of each.
    pub(crate) fn unlisten(&self, now: Instant, listener: &Arc<Listener>) -> Vec<Path> {
        let orphans = |shard: &Shard| {
            let mut table = shard.table.lock();
            let accepted = table
                .sockets()
                .filter(|socket| !socket.dialled && table.listener(&socket.path).is_some());
            let mut accepted: Vec<_> = accepted.cloned().collect();
            table.listeners.retain(|_, sharers| {
                sharers.retain(|other| !Arc::ptr_eq(other, listener));
                !sharers.is_empty()
            });
            accepted.retain(|socket| table.listener(&socket.path).is_none());
            accepted
        };
        let accepted = Vec::from_iter(self.shards.iter().flat_map(orphans));
        self.reset_queue(now, listener);
        accepted
            .iter()
            .filter(|socket| socket.report_end())
            .map(|socket| socket.path)
            .collect()
    }

    /// Refuses all further connections.
    pub(crate) fn unlisten_all(&self, now: Instant) {
        for shard in &self.shards {
            let listeners = mem::take(&mut shard.table.lock().listeners);
            listeners
                .values()
                .flatten()
                .for_each(|listener| self.reset_queue(now, listener));
        }
    }

    fn reset_queue(&self, now: Instant, listener: &Listener) {
        while let Some(socket) = listener
            .inbox
            .update(&mut Wakeups::default(), Contents::pop)
        {
            self.reset(now, &socket);
        }
    }

    /// The connections with a claim of their own that have ended since the last call.
    pub(crate) fn has_ended_claimants(&self) -> bool {
        !self.ended_claimants.lock().is_empty()
    }

    pub(crate) fn take_ended_claimants(&self) -> Vec<Path> {
        mem::take(&mut self.ended_claimants.lock())
    }
}
