//! Passes segments and events between the shards' TCP tables and the connections.

use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};
use usnet_stack::ingress::IncomingSegment;
use usnet_stack::memory::MemoryPool;
use usnet_stack::options::Options;
use usnet_stack::tcp::{ConnectRequest, Dispatch};
use usnet_stack::{Duration, Instant, Path, SocketQueue};

use super::connection::{Locked, SharedConnection};
use super::inbox::{AcceptQueue, Inbox};
use super::shard::{Shard, Shards};
use super::wakeups::Wakeups;
use crate::events::Events;

pub(crate) struct Tcp {
    shards: Shards,
    memory: Arc<MemoryPool>,
    /// Connections with a claim of their own that have closed.
    pub(crate) closed_claims: Mutex<Vec<Path>>,
}

impl Tcp {
    pub(super) fn new(shards: Shards, memory: Arc<MemoryPool>) -> Self {
        Self {
            shards,
            memory,
            closed_claims: Mutex::default(),
        }
    }

    /// Sends a SYN. Returns `None` if none of the request's ports is free for that peer.
    pub(crate) fn connect(
        &self,
        now: Instant,
        request: &ConnectRequest<'_>,
    ) -> Result<Option<Arc<SharedConnection>>, Errno> {
        let (ip, demux) = (|| self.shards.ip(), |tuple: &_| self.shards.of(tuple).tcp());
        let shared = request.connect(now, &self.memory, &ip, demux, SharedConnection::new)?;
        Ok(shared.inspect(|shared| self.commit(now, shared, shared.lock())))
    }

    pub(crate) fn listen(
        &self,
        addresses: &[IpAddr],
        port: u16,
        backlog: usize,
        options: Options,
    ) -> Arc<AcceptQueue> {
        let listener = Inbox::new(SocketQueue::for_listener(options));
        for shard in self.shards.iter() {
            shard.tcp().listen(&listener, addresses, port, backlog);
        }
        listener
    }

    /// Stops listening, and resets the connections that were never accepted. Returns those that
    /// live on without a listener, each of which the caller must claim.
    pub(crate) fn unlisten(&self, now: Instant, listener: &Arc<AcceptQueue>) -> Vec<Path> {
        let remove = |shard: &Shard| shard.tcp().unlisten(listener);
        let orphans = Vec::from_iter(self.shards.iter().flat_map(remove));
        self.reset_queued(now, listener);
        let open = orphans.iter().filter(|orphan| orphan.mark_claimed());
        open.map(|orphan| orphan.path).collect()
    }

    pub(crate) fn unlisten_all(&self, now: Instant) {
        for listener in self.shards.iter().flat_map(|it| it.tcp().unlisten_all()) {
            self.reset_queued(now, &listener);
        }
    }

    fn reset_queued(&self, now: Instant, listener: &AcceptQueue) {
        while let Some(shared) = listener.pop() {
            self.update(now, &shared, |locked| locked.connection.reset(now));
        }
    }

    /// All connections that have not closed.
    pub(crate) fn connections(&self) -> Vec<Arc<SharedConnection>> {
        let of = |shard: &Shard| Vec::from_iter(shard.tcp().table.connections().cloned());
        self.shards.iter().flat_map(of).collect()
    }

    /// Ends every connection with `error`, without an RST.
    pub(crate) fn fail_all(&self, now: Instant, error: Errno) {
        for shared in self.connections() {
            self.update(now, &shared, |locked| locked.connection.fail(error));
        }
    }

    /// Sends a keep-alive probe on each connection, spread out in time. That is how a new usnetd
    /// learns of idle connections, so that it can reset their peers if this process is killed.
    pub(crate) fn send_keepalives(&self, now: Instant) {
        const SPACING_MICROS: u64 = 25;
        for (index, shared) in (0..).zip(self.connections()) {
            let due = now + Duration::from_micros(index * SPACING_MICROS);
            self.update(now, &shared, |locked| locked.connection.probe_at(due));
        }
    }

    pub(crate) fn take_closed_claims(&self) -> Vec<Path> {
        mem::take(&mut self.closed_claims.lock())
    }

    /// Returns the connection that got the segment. The caller must [`Self::transmit`] on it.
    pub(super) fn handle_segment(
        &self,
        now: Instant,
        shard: &Shard,
        segment: IncomingSegment<'_>,
        wakeups: &mut Wakeups,
    ) -> Option<Arc<SharedConnection>> {
        let ip = || shard.ip();
        let look_up = |wakeups: &mut Wakeups| {
            let accept = |listener: &Arc<AcceptQueue>, connection| {
                let shared = SharedConnection::new(connection);
                listener.update(wakeups, |queue| queue.push_connection(Arc::clone(&shared)));
                shared
            };
            shard.tcp().handle_segment(now, &segment, &ip, accept)
        };
        let mut dispatch = look_up(wakeups);
        if let Dispatch::Connection(shared) = &dispatch
            && segment.is_syn()
        {
            // An earlier segment of this batch may have closed the connection, and freed its tuple.
            self.transmit(now, shared, &mut shared.lock(), wakeups);
            dispatch = look_up(wakeups);
        }
        let shared = dispatch.send_reply(now, &ip)?;
        shared.lock().connection.handle_segment(now, segment, &ip);
        Some(shared)
    }

    /// Locks a connection, changes it, and [commits](Self::commit).
    pub(crate) fn update<T>(
        &self,
        now: Instant,
        shared: &SharedConnection,
        change: impl FnOnce(&mut Locked) -> T,
    ) -> T {
        let mut locked = shared.lock();
        let result = change(&mut locked);
        self.commit(now, shared, locked);
        result
    }

    /// Transmits after a change, on the caller's thread. Then unlocks, flushes and wakes waiters.
    pub(crate) fn commit(
        &self,
        now: Instant,
        shared: &SharedConnection,
        mut locked: MutexGuard<'_, Locked>,
    ) {
        let mut wakeups = Wakeups::default();
        let needs_flush = self.transmit(now, shared, &mut locked, &mut wakeups);
        drop(locked);
        if needs_flush {
            self.shards.of(&shared.path.tuple).flush(now, &mut wakeups);
        }
    }

    /// Sends what is due, and updates the connection's table entry and waiters. Returns whether the
    /// shard needs a flush.
    pub(super) fn transmit(
        &self,
        now: Instant,
        shared: &SharedConnection,
        locked: &mut Locked,
        wakeups: &mut Wakeups,
    ) -> bool {
        let tuple = &shared.path.tuple;
        let (shard, first) = (self.shards.of(tuple), &self.shards[0]);
        let transmitted = locked.connection.transmit(now, &|| shard.ip());
        if let Some(event) = transmitted.event {
            let deadline = shard.tcp().table.handle_event(now, tuple, event);
            shard.wake_by(deadline, wakeups);
            if event.is_close() && shared.mark_closed() {
                self.closed_claims.lock().push(shared.path);
                wakeups.add(&first.event_loop);
            }
        }
        if transmitted.has_new_data {
            locked.waiters.rearm(Events::READABLE);
        }
        if !locked.waiters.is_idle() {
            locked.waiters.notify(locked.connection.events(), wakeups);
        }
        first.wake_by(self.memory.unscheduled_trim(now), wakeups);
        transmitted.needs_flush
    }
}
