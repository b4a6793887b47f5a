//! Passes segments and events between the shards' TCP tables and the connections.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};
use usnet_packet::Tuple;
use usnet_stack::ingress::IncomingSegment;
use usnet_stack::memory::MemoryPool;
use usnet_stack::options::Options;
use usnet_stack::tcp::IncomingSignal;
use usnet_stack::tcp::{Connection, Dispatch};
use usnet_stack::{Instant, Path, SocketQueue};

use super::connection::{Locked, SharedConnection, SourcePort};
use super::inbox::{AcceptQueue, Inbox};
use super::shard::{Shard, ShardSet, Shards};
use super::wakeups::Wakeups;
use crate::events::Events;
use crate::runtime::source_ports::SourcePorts;

pub(crate) struct Tcp {
    shards: Shards,
    memory: Arc<MemoryPool>,
    pub(crate) source_ports: Mutex<SourcePorts>,
    has_shared_a_port: AtomicBool,
}

/// Puts a new connection in a listener's queue.
fn enqueue(
    listener: &AcceptQueue,
    connection: Connection,
    wakeups: &mut Wakeups,
) -> Arc<SharedConnection> {
    let shared = SharedConnection::new(connection, SourcePort::Bound);
    listener.update(wakeups, |queue| queue.push_connection(Arc::clone(&shared)));
    shared
}

impl Tcp {
    pub(super) fn new(shards: Shards, memory: Arc<MemoryPool>) -> Self {
        Self {
            shards,
            memory,
            source_ports: Mutex::default(),
            has_shared_a_port: AtomicBool::new(false),
        }
    }

    /// Sends a SYN.
    pub(crate) fn connect(
        &self,
        now: Instant,
        path: Path,
        options: Options,
        port: SourcePort,
    ) -> Result<Arc<SharedConnection>, Errno> {
        let mut demux = self.shards.of(&path.tuple).tcp();
        if !demux.table.is_free(&path.tuple, true) {
            return Err(Errno::EADDRNOTAVAIL);
        }
        let shared = demux.connect(now, path, options, |it| SharedConnection::new(it, port))?;
        drop(demux);
        self.commit(now, &shared, shared.lock());
        Ok(shared)
    }

    /// As [`Self::connect`], with an ephemeral port in place of the path's.
    pub(crate) fn connect_from_any_port(
        &self,
        now: Instant,
        mut path: Path,
        options: Options,
    ) -> io::Result<Arc<SharedConnection>> {
        let mut ports = self.source_ports.lock();
        let reservation = ports.choose(false, |local_port, may_reuse| {
            let tuple = Tuple {
                local_port,
                ..path.tuple
            };
            self.shards
                .of(&tuple)
                .tcp()
                .table
                .is_free(&tuple, may_reuse)
        })?;
        path.tuple.local_port = reservation.port;
        Ok(self.connect(now, path, options, SourcePort::Chosen(reservation, 0))?)
    }

    /// Gives a connection whose tuple the switch has refused another port, or makes it fail.
    fn change_port(&self, now: Instant, shard: &Shard, shared: &SharedConnection) {
        let (mut ports, mut locked, old) =
            (self.source_ports.lock(), shared.lock(), shared.path().tuple);
        let refusals = match locked.source_port {
            _ if !locked.connection.is_connecting() => return,
            SourcePort::Claiming => return,
            SourcePort::Claimed => {
                locked.source_port = SourcePort::Bound;
                return locked.connection.announce();
            }
            SourcePort::Chosen(_, refusals) => refusals.checked_add(1),
            SourcePort::Bound => None,
        };
        let is_free = |local_port, may_reuse| {
            let tuple = Tuple { local_port, ..old };
            std::ptr::eq(self.shards.of(&tuple), shard)
                && shard.tcp().table.is_free(&tuple, may_reuse)
        };
        match refusals.and_then(|count| Some((ports.choose(true, is_free).ok()?, count))) {
            Some((reservation, count)) => {
                shard
                    .tcp()
                    .change_port(now, &mut locked.connection, reservation.port);
                shared.set_local_port(reservation.port);
                locked.source_port = SourcePort::Chosen(reservation, count);
            }
            None => locked.connection.fail(Errno::EADDRNOTAVAIL),
        }
    }

    /// Sends the SYN of a connection whose port has been claimed, or makes it fail with the `refusal`.
    pub(crate) fn handle_claim(
        &self,
        now: Instant,
        shared: &SharedConnection,
        refusal: Option<&io::Error>,
    ) {
        self.update(
            now,
            shared,
            |Locked {
                 connection,
                 source_port,
                 ..
             }| match refusal {
                _ if !connection.is_connecting() => {}
                None => {
                    *source_port = SourcePort::Claimed;
                    connection.announce()
                }
                Some(refusal) => {
                    tracing::error!("{refusal}");
                    connection.fail(match refusal.kind() {
                        ErrorKind::PermissionDenied => Errno::EACCES,
                        ErrorKind::AddrInUse => Errno::EADDRINUSE,
                        _ => Errno::ENETDOWN,
                    })
                }
            },
        );
    }

    /// `is_shared` says that other processes may listen on the port too.
    pub(crate) fn listen(
        &self,
        local: (&[IpAddr], u16),
        backlog: usize,
        options: Options,
        is_shared: bool,
    ) -> Arc<AcceptQueue> {
        let listener = Inbox::new(SocketQueue::for_listener(options));
        self.has_shared_a_port.fetch_or(is_shared, Ordering::SeqCst);
        for shard in self.shards.iter() {
            shard.tcp().listen(&listener, local, backlog, is_shared);
        }
        listener
    }

    pub(crate) fn has_shared_a_port(&self) -> bool {
        self.has_shared_a_port.load(Ordering::SeqCst)
    }

    /// Stops listening. Accepted connections live on.
    pub(crate) fn unlisten(&self, now: Instant, listener: &Arc<AcceptQueue>) {
        for shard in self.shards.iter() {
            shard.tcp().unlisten(listener, &|| shard.ip());
        }
        self.pass_on_queued(now, [Arc::clone(listener)]);
    }

    pub(crate) fn unlisten_all(&self, now: Instant) {
        let listeners = self
            .shards
            .iter()
            .flat_map(|shard| shard.tcp().unlisten_all(&|| shard.ip()));
        self.pass_on_queued(now, Vec::from_iter(listeners));
    }

    /// Gives each connection that was never accepted to another listener, in this process or through the
    /// switch. If there can be none, it is reset.
    fn pass_on_queued(&self, now: Instant, listeners: impl IntoIterator<Item = Arc<AcceptQueue>>) {
        let mut wakeups = Wakeups::default();
        for shared in listeners
            .into_iter()
            .flat_map(|it| std::iter::from_fn(move || it.pop()))
        {
            let path = shared.path();
            let shard = self.shards.of(&path.tuple);
            let (demux, ip) = (shard.tcp(), || shard.ip());
            if let Some(successor) = demux.successor(&path) {
                successor.update(&mut wakeups, |queue| queue.push_connection(shared));
                continue;
            }
            let is_for_others = demux.is_for_others(&path, &ip);
            drop(demux);
            let mut locked = shared.lock();
            match is_for_others {
                true => locked.connection.hand_over(now, &ip),
                false => locked.connection.reset(now),
            }
            self.transmit(now, &shared, &mut locked, &mut wakeups);
        }
        self.shards
            .iter()
            .for_each(|shard| shard.flush(now, &mut wakeups));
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

    /// [Announces](Connection::announce) connections to a switch that has just been attached. One that
    /// was begun before that, on an interface that the switch turns out not to hold, fails.
    pub(crate) fn announce(&self, now: Instant, connections: Vec<Arc<SharedConnection>>) {
        let (mut wakeups, mut used) = (Wakeups::default(), ShardSet::default());
        for shared in &connections {
            let (path, mut locked) = (shared.path(), shared.lock());
            let shard = used.insert(self.shards.of(&path.tuple));
            match locked.connection.is_connecting() && !shard.ip().has_interface(path.interface) {
                true => locked.connection.fail(Errno::ENETUNREACH),
                false => locked.connection.announce(),
            }
            self.transmit(now, shared, &mut locked, &mut wakeups);
        }
        for shard in self.shards.iter().filter(|shard| used.contains(shard)) {
            shard.flush(now, &mut wakeups);
        }
    }

    /// As [`Self::handle_segment`], for a signal. One that no switch has sent is ignored.
    pub(super) fn handle_signal(
        &self,
        now: Instant,
        signal: IncomingSignal<'_>,
        used: &mut ShardSet,
        wakeups: &mut Wakeups,
    ) -> Option<Arc<SharedConnection>> {
        let path = match &signal {
            IncomingSignal::Taken(path) => *path,
            IncomingSignal::Handover(_, first) => first.path,
        };
        let shard = used.insert(self.shards.of(&path.tuple));
        let ip = || shard.ip();
        ip().has_switch(path.interface).then_some(())?;
        match signal {
            IncomingSignal::Taken(_) => {
                let shared = shard.tcp().table.connection(&path.tuple)?;
                self.change_port(now, shard, &shared);
                Some(shared)
            }
            IncomingSignal::Handover(state, first) => {
                let accept = |listener: &Arc<_>, connection| enqueue(listener, connection, wakeups);
                let adopted = shard.tcp().adopt(now, (state, first), &ip, accept);
                adopted.send_reply(now, &ip)
            }
        }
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
            let accept = |listener: &Arc<_>, connection| enqueue(listener, connection, wakeups);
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
        let is_reply = !locked.connection.is_connecting();
        drop(locked);
        if needs_flush {
            let shard = self.shards.of(&shared.path().tuple);
            if is_reply {
                shard.cork.lock().count_reply();
            }
            shard.flush(now, &mut wakeups);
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
        let tuple = &shared.path().tuple;
        let (shard, first) = (self.shards.of(tuple), &self.shards[0]);
        let transmitted = locked.connection.transmit(now, &|| shard.ip());
        if let Some(event) = transmitted.event {
            let deadline = shard.tcp().table.handle_event(now, tuple, event);
            shard.wake_by(deadline, wakeups);
            if event.is_close() {
                // That ends the port's reservation.
                locked.source_port = SourcePort::Bound;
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
