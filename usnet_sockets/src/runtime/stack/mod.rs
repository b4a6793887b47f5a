//! Shares the parts of `usnet_stack` between threads. This folder has the locks and the wakers, and
//! makes no protocol decision.
//!
//! Each connection has a lock, and so have each shard's TCP table and IP layer. A writer builds its
//! frames on its own thread. The lock order is: (1) the source ports, (2) a connection, (3) a TCP
//! table or the UDP ports, (4) at most one other lock. Nobody is woken while a lock is held.

mod connection;
mod cork;
mod inbox;
mod shard;
mod tcp;
#[cfg(test)]
mod tests;
mod udp;
mod wakeups;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use usnet_devices::memory::MappedMemory;
use usnet_packet::{Batch, Pool, Reassembly, Tuple, offload, protocol};
use usnet_stack::ingress::{self, ParsedFrame, REASSEMBLY_LIMIT};
use usnet_stack::memory::MemoryPool;
use usnet_stack::options::Limits;
use usnet_stack::tcp::{Connection, TupleUse};
use usnet_stack::{BoundSocket, Counters, Instant};

pub(super) use connection::{Locked, SharedConnection, SourcePort};
pub(super) use inbox::{AnyInbox, Arrival, Inbox};
pub(super) use shard::DeviceQueue;
use shard::{ShardSet, Shards};
use tcp::Tcp;
use udp::Udp;
use wakeups::Wakeups;

/// The most timers, and the most blocked flows, that are handled before frames get a turn again.
const MAX_TIMERS: usize = 256;

pub(crate) struct SharedStack {
    pub(super) shards: Shards,
    pub(super) tcp: Tcp,
    pub(super) udp: Udp,
    pub(super) memory: Arc<MemoryPool>,
    reassembly: Mutex<Reassembly>,
    epoch: std::time::Instant,
    /// A cork needs a thread that keeps its deadline.
    may_cork: bool,
}

impl SharedStack {
    /// Makes a shard for each of the wakers in `event_loops`. `router` is woken when one of them has
    /// questions for the kernel.
    pub(super) fn new(
        event_loops: impl Iterator<Item = Waker>,
        router: &Waker,
        limits: Limits,
    ) -> Self {
        let memory = MemoryPool::new(limits.memory, MappedMemory::default());
        let shards = Shards::new(event_loops, router, limits, &memory);
        Self {
            tcp: Tcp::new(shards.clone(), Arc::clone(&memory)),
            udp: Udp::new(shards.clone()),
            shards,
            memory,
            reassembly: Mutex::new(Reassembly::new(REASSEMBLY_LIMIT)),
            epoch: std::time::Instant::now(),
            may_cork: !limits.has_lazy_timers,
        }
    }

    pub(super) fn now(&self) -> Instant {
        Instant::from_micros(self.epoch.elapsed().as_micros() as i64)
    }

    /// The sum of the counters of all parts.
    pub(super) fn counters(&self) -> Counters {
        let mut sum = self.udp.counters();
        for shard in self.shards.iter() {
            sum += shard.tcp().counters;
            sum += shard.ip().counters;
        }
        sum
    }

    /// The listeners on the lowest port that is at least `from`. Every shard has all listeners.
    pub(super) fn listeners_from(&self, from: u16) -> Vec<BoundSocket> {
        self.shards[0].tcp().listeners_from(from)
    }

    /// A [page](usnet_stack::tcp::Table::page) of a shard's TCP table.
    pub(super) fn tuples(
        &self,
        shard: usize,
        cursor: &mut usize,
        count: usize,
    ) -> Vec<(Tuple, TupleUse<Arc<SharedConnection>>)> {
        self.shards[shard].tcp().table.page(cursor, count)
    }

    /// Handles a batch of frames from one interface. Each connection transmits once for the whole
    /// batch, unless it sees loss, and each waiter is woken once.
    pub(super) fn handle_frames(
        &self,
        now: Instant,
        interface: u32,
        batch: &mut Batch,
        pool: &mut Pool,
    ) {
        let (mut wakeups, mut used) = (Wakeups::default(), ShardSet::default());
        let mut touched = Vec::with_capacity(batch.len());
        offload::merge(batch, pool, |mut frame, pool| {
            // A panic outside a connection costs only the frame.
            let handle = AssertUnwindSafe(|| {
                if let Some(signal) = usnet_stack::tcp::parse_signal(interface, &mut frame) {
                    return self.tcp.handle_signal(now, signal, &mut used, &mut wakeups);
                }
                let incoming =
                    ingress::parse(now, interface, &mut frame, pool, || self.reassembly.lock())?;
                self.dispatch(now, interface, incoming, &mut used, &mut wakeups)
            });
            if let Ok(Some(connection)) = panic::catch_unwind(handle)
                && !touched.iter().rev().any(|it| Arc::ptr_eq(it, &connection))
            {
                touched.push(connection);
            }
            pool.recycle(frame);
        });
        for shared in touched {
            (self.tcp).transmit(now, &shared, &mut shared.lock(), &mut wakeups);
        }
        // A batch that spans shards has not followed our steering. Its replies leave at once.
        let woken = wakeups.waiter_count() * usize::from(self.may_cork && used.is_single());
        for shard in self.shards.iter().filter(|shard| used.contains(shard)) {
            shard.flush(now, &mut wakeups);
            shard.cork.lock().await_replies(now, woken);
        }
    }

    /// Passes a frame on. If a TCP connection got it, returns that for the caller to transmit on.
    fn dispatch(
        &self,
        now: Instant,
        interface: u32,
        incoming: ParsedFrame<'_>,
        used: &mut ShardSet,
        wakeups: &mut Wakeups,
    ) -> Option<Arc<SharedConnection>> {
        match incoming {
            ParsedFrame::Segment(segment) => {
                let shard = used.insert(self.shards.of(&segment.path.tuple));
                return self.tcp.handle_segment(now, shard, segment, wakeups);
            }
            ParsedFrame::TcpError(error) => {
                let shard = used.insert(self.shards.of(&error.tuple));
                let shared = shard.tcp().table.connection(&error.tuple)?;
                (shared.lock().connection).handle_icmp_error(now, &error, &|| shard.ip());
                return Some(shared);
            }
            ParsedFrame::Datagram(datagram) => {
                let shard = used.insert(self.shards.of(&datagram.path.tuple));
                self.udp.handle_datagram(now, shard, &datagram, wakeups);
            }
            ParsedFrame::UdpError(error) => {
                self.udp.handle_icmp_error(now, interface, &error, wakeups)
            }
            ParsedFrame::Control(packet, frame) => {
                for shard in self.shards.iter() {
                    (used.insert(shard).ip()).handle_control(now, interface, &packet, frame);
                }
            }
        }
        None
    }

    /// Runs a shard's expired timers, and returns when to be called again. If that time changes,
    /// the shard's event loop is woken.
    pub(super) fn handle_timers(&self, index: usize, now: Instant) -> Option<Instant> {
        let (shard, mut wakeups) = (&self.shards[index], Wakeups::default());
        let handle = |shared: Option<Arc<SharedConnection>>, event: fn(&mut _), wakeups: &mut _| {
            if let Some(shared) = shared {
                let mut locked = shared.lock();
                event(&mut locked.connection);
                self.tcp.transmit(now, &shared, &mut locked, wakeups);
            }
        };
        for expired in std::iter::from_fn(|| shard.tcp().pop_expired(now)).take(MAX_TIMERS) {
            let shared = expired.send_reply(now, &|| shard.ip());
            handle(shared, Connection::handle_timeout, &mut wakeups);
        }
        let find = |tuple| shard.tcp().table.connection(&tuple);
        for tuple in std::iter::from_fn(|| shard.ip().pop_unblocked()).take(MAX_TIMERS) {
            match tuple.protocol {
                protocol::UDP => self.udp.unblock(tuple.local_port, &mut wakeups),
                _ => handle(find(tuple), Connection::handle_unblocked, &mut wakeups),
            }
        }
        let unreachable = shard.ip().expire_neighbours(now);
        for tuple in unreachable {
            handle(find(tuple), Connection::handle_unreachable, &mut wakeups);
        }
        shard.prepare_to_sleep(now, &mut wakeups, || {
            // The first shard's event loop also runs the timers that belong to no shard.
            (index == 0).then(|| {
                self.reassembly.lock().expire(now.secs() as u32);
                self.memory.trim(now)
            })?
        })
    }
}
