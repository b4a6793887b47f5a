//! One share of the flows, with all that their frames need, so that threads on different shards do
//! not meet.

use std::sync::atomic::{AtomicI64, Ordering};
use std::task::Waker;

use parking_lot::Mutex;
use smoltcp::time::Instant;
use usnet_packet::{Tuple, protocol};

use super::table::{Entry, Table};
use super::wakeups::Wakeups;
use super::wire::Wire;
use super::{Path, Stack};

/// The most timers, and connections in line for a queue, that are handled in one go, so that frames
/// get their turn.
const MAX_TIMERS: usize = 256;

/// Each has its own copy of the listeners, links, routes, neighbours and groups. It is aligned to a
/// pair of cache lines, since processors fetch them in pairs.
#[repr(align(128))]
pub(super) struct Shard {
    number: usize,
    pub(super) table: Mutex<Table>,
    pub(super) wire: Mutex<Wire>,
    /// Wakes whoever calls [`Stack::handle_timers`] for it.
    pub(super) driver: Waker,
    /// When that will next happen unasked, in microseconds.
    driver_due: AtomicI64,
}

/// The shards whose wires a batch has used.
#[derive(Default)]
pub(super) struct Used(u32);

impl Used {
    pub(super) fn note<'a>(&mut self, shard: &'a Shard) -> &'a Shard {
        self.0 |= 1 << shard.number;
        shard
    }

    pub(super) fn has(&self, shard: &Shard) -> bool {
        self.0 & 1 << shard.number != 0
    }
}

impl Shard {
    pub(super) fn new(number: usize, driver: Waker, mtu_reduction: usize) -> Self {
        Self {
            number,
            table: Mutex::default(),
            wire: Mutex::new(Wire::new(number == 0, mtu_reduction)),
            driver,
            driver_due: AtomicI64::new(i64::MIN),
        }
    }

    pub(super) fn wake_driver_by(&self, deadline: Instant, wakeups: &mut Wakeups) {
        if deadline.total_micros() < self.driver_due.load(Ordering::SeqCst) {
            wakeups.add(&self.driver);
        }
    }

    pub(super) fn flush(&self, now: Instant, wakeups: &mut Wakeups) {
        let deadline = self.wire.lock().flush(now, &mut wakeups.doorbells);
        if let Some(deadline) = deadline {
            self.wake_driver_by(deadline, wakeups);
        }
    }
}

impl Stack {
    /// The switch picks a ring pair and a worker in the same way.
    #[inline]
    pub(super) fn shard_of(&self, tuple: &Tuple) -> &Shard {
        match &*self.shards {
            [only] => only,
            all => &all[tuple.symmetric_hash() as usize % all.len()],
        }
    }

    /// Its driver also sees to what all have in common.
    pub(super) fn first(&self) -> &Shard {
        &self.shards[0]
    }

    pub(super) fn on_each_wire(&self, mut change: impl FnMut(&mut Wire)) {
        (self.shards.iter()).for_each(|shard| change(&mut shard.wire.lock()));
    }

    /// Says that a shard's driver is at work, and will call [`Self::handle_timers`] before it sleeps.
    pub(crate) fn driver_is_awake(&self, shard: usize) {
        self.shards[shard]
            .driver_due
            .store(i64::MIN, Ordering::SeqCst);
    }

    /// Does what is due on a shard, and returns when to be called again. Its driver is woken if that
    /// changes.
    pub(crate) fn handle_timers(&self, shard: usize, now: Instant) -> Option<Instant> {
        let (is_first, shard) = (shard == 0, &self.shards[shard]);
        let mut wakeups = Wakeups::default();
        for _ in 0..MAX_TIMERS {
            let mut table = shard.table.lock();
            match table.pop_due(now) {
                None => break,
                Some((_, Entry::Open(socket))) => {
                    drop(table);
                    let mut state = socket.state.lock();
                    state.timer = None;
                    self.settle(now, &socket, &mut state, &mut wakeups);
                }
                Some((tuple, Entry::HalfOpen(half))) => {
                    let interface = half.interface;
                    self.repeat_syn_ack(now, &mut table, Path { interface, tuple }, half.handshake);
                }
                Some((tuple, Entry::Ended(_))) => table.remove(tuple),
            }
        }
        for tuple in std::iter::from_fn(|| shard.wire.lock().unblock()).take(MAX_TIMERS) {
            if tuple.protocol == protocol::UDP {
                self.unblock_ports(tuple.local_port, &mut wakeups);
            }
            let socket = shard.table.lock().socket(&tuple);
            if let Some(socket) = socket {
                let mut state = socket.state.lock();
                state.blocked = false;
                self.settle(now, &socket, &mut state, &mut wakeups);
            }
        }
        let unreachable = shard.wire.lock().ask_again(now);
        for tuple in unreachable {
            let socket = shard.table.lock().socket(&tuple);
            socket.inspect(|socket| {
                self.operate(now, socket, |state| {
                    state.connection.on_neighbour_unreachable()
                })
            });
        }
        // A deadline that is set after we have looked must find a value here that makes it wake us.
        shard.driver_due.store(i64::MAX, Ordering::SeqCst);
        let wire = shard.wire.lock().flush(now, &mut wakeups.doorbells);
        let table = shard.table.lock().deadline();
        let memory = is_first.then(|| {
            self.fragments.lock().expire(now.secs() as u32);
            self.memory.trim(now)
        });
        let deadline = [wire, table, memory.flatten()].into_iter().flatten().min();
        shard.driver_due.store(
            deadline.map_or(i64::MAX, |deadline| deadline.total_micros()),
            Ordering::SeqCst,
        );
        deadline
    }
}
