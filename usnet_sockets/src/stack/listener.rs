//! A listening port and its queue of established connections.

use std::collections::VecDeque;
use std::io;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use smoltcp::time::Instant;

use super::wakeups::{Waiters, Wakeups};
use super::{Path, Socket, Stack};

#[derive(Default)]
pub(crate) struct Listener(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    ready: VecDeque<Arc<Socket>>,
    waiters: Waiters,
    twin_ready: bool,
    /// While both have connections waiting, the two sources take turns.
    twins_turn: bool,
    failure: Option<(io::ErrorKind, String)>,
}

/// What there is to accept.
pub(crate) enum Arrival {
    Wire(Arc<Socket>),
    /// The kernel's socket on the same port may have a connection.
    Twin,
}

impl Listener {
    pub(crate) fn poll_accept(&self, waker: &Waker) -> Poll<io::Result<Arrival>> {
        let mut queue = self.0.lock();
        if queue.twin_ready && (queue.twins_turn || queue.ready.is_empty()) {
            (queue.twin_ready, queue.twins_turn) = (false, false);
            return Poll::Ready(Ok(Arrival::Twin));
        }
        queue.twins_turn = true;
        if let Some(socket) = queue.ready.pop_front() {
            return Poll::Ready(Ok(Arrival::Wire(socket)));
        }
        if let Some((kind, message)) = &queue.failure {
            return Poll::Ready(Err(io::Error::new(*kind, message.clone())));
        }
        queue.waiters.add(waker);
        Poll::Pending
    }

    fn update(&self, wakeups: &mut Wakeups, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.0.lock();
        change(&mut queue);
        wakeups.add(&mut queue.waiters);
    }

    /// Makes one `poll_accept` return [`Arrival::Twin`].
    pub(crate) fn announce_twin(&self) {
        self.update(&mut Wakeups::default(), |queue| queue.twin_ready = true);
    }

    /// Makes `poll_accept` fail instead of wait, from now on.
    pub(crate) fn fail(&self, error: &io::Error) {
        self.update(&mut Wakeups::default(), |queue| {
            queue.failure = Some((error.kind(), error.to_string()))
        });
    }

    pub(super) fn has_room(&self, backlog: usize) -> bool {
        self.0.lock().ready.len() < backlog
    }

    pub(super) fn push(&self, socket: Arc<Socket>, wakeups: &mut Wakeups) {
        self.update(wakeups, |queue| queue.ready.push_back(socket));
    }
}

impl Stack {
    /// Listens on a port of each of `addresses`, which no other listener has.
    pub(crate) fn listen(&self, addresses: &[IpAddr], port: u16) -> Arc<Listener> {
        let listener = Arc::<Listener>::default();
        let entries = addresses
            .iter()
            .map(|&address| ((port, address), Arc::clone(&listener)));
        self.table.lock().listeners.extend(entries);
        listener
    }

    /// Stops listening, and resets the connections that were never accepted. Returns those that
    /// live on; [`Self::take_ended_survivors`] reports the end of each.
    pub(crate) fn unlisten(&self, now: Instant, listener: &Arc<Listener>) -> Vec<Path> {
        let mut table = self.table.lock();
        let is_ours = |other: &Arc<Listener>| Arc::ptr_eq(other, listener);
        let accepted = table
            .sockets()
            .filter(|socket| table.listener(&socket.path.tuple).is_some_and(is_ours));
        let accepted: Vec<_> = accepted.cloned().collect();
        table.listeners.retain(|_, other| !is_ours(other));
        drop(table);

        self.reset_queue(now, listener);
        accepted
            .iter()
            .filter(|socket| socket.survive())
            .map(|socket| socket.path)
            .collect()
    }

    /// Refuses all further connections.
    pub(crate) fn unlisten_all(&self, now: Instant) {
        let listeners = mem::take(&mut self.table.lock().listeners);
        listeners
            .values()
            .for_each(|listener| self.reset_queue(now, listener));
    }

    fn reset_queue(&self, now: Instant, listener: &Listener) {
        let never_accepted = mem::take(&mut listener.0.lock().ready);
        never_accepted
            .iter()
            .for_each(|socket| self.reset(now, socket));
    }

    /// The connections that outlived their listener and have ended since the last call.
    pub(crate) fn take_ended_survivors(&self) -> Vec<Path> {
        mem::take(&mut self.ended_survivors.lock())
    }
}
