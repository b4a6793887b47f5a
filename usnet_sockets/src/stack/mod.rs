//! The TCP/IP stack. Pure: frames and the time go in, and frames and wake-ups come out. It starts
//! no thread and reads no clock.
//!
//! Any thread may call it. Locks are taken in the order socket, table, and then one of listener,
//! wire and the two lists; nobody is woken while one is held.

mod connection;
mod handshake;
mod ingress;
mod listener;
mod segment;
mod socket;
mod table;
mod wakeups;
mod wire;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicI64, Ordering};
use std::task::Waker;

use nix::errno::Errno;
use parking_lot::Mutex;
pub(crate) use smoltcp::time::Instant;
use smoltcp::wire::TcpSeqNumber;
use usnet_devices::control::Interface;
use usnet_devices::os::network::{Route, StaticNeighbour};
use usnet_devices::packet::Tuple;
use usnet_devices::queue::Transmit;

use connection::{Buffers, Remains};
pub(crate) use listener::{Arrival, Listener};
pub(crate) use socket::Socket;
use table::{Entry, Table};
use wakeups::Wakeups;
pub(crate) use wire::Path;
use wire::Wire;

/// The most timers that are handled in one go, so that frames get their turn.
const MAX_TIMERS: usize = 256;

pub(crate) struct Stack {
    table: Mutex<Table>,
    wire: Mutex<Wire>,
    spare_buffers: Mutex<Vec<Buffers>>,
    ended_survivors: Mutex<Vec<Path>>,
    /// Keys the hash behind sequence numbers and the choice of ports.
    secret: RandomState,
    /// Wakes whoever calls [`Self::handle_timers`].
    driver: Waker,
    /// When that will next happen unasked, in microseconds.
    driver_due: AtomicI64,
}

impl Stack {
    pub(crate) fn new(driver: Waker) -> Self {
        Self {
            table: Mutex::default(),
            wire: Mutex::default(),
            spare_buffers: Mutex::default(),
            ended_survivors: Mutex::default(),
            secret: RandomState::new(),
            driver,
            driver_due: AtomicI64::new(i64::MIN),
        }
    }

    /// Replaces the interfaces. Connections stay, and carry on when theirs is there again.
    pub(crate) fn set_links(&self, links: Vec<(Interface, Box<dyn Transmit>)>) {
        self.wire.lock().set_links(links);
    }

    pub(crate) fn set_tables(&self, routes: &[Route], neighbours: &[StaticNeighbour]) {
        self.wire.lock().set_tables(routes, neighbours);
    }

    /// Ends every connection with `error`.
    pub(crate) fn fail_connections(&self, now: Instant, error: Errno) {
        let sockets: Vec<_> = self.table.lock().sockets().cloned().collect();
        for socket in sockets {
            self.operate(now, &socket, |state| state.connection.fail(error));
        }
    }

    /// Says that the driver is at work, and will call [`Self::handle_timers`] before it sleeps.
    pub(crate) fn driver_is_awake(&self) {
        self.driver_due.store(i64::MIN, Ordering::SeqCst);
    }

    /// Does what is due, and returns when to be called again. The driver is woken if that changes.
    pub(crate) fn handle_timers(&self, now: Instant) -> Option<Instant> {
        let mut wakeups = Wakeups::default();
        for _ in 0..MAX_TIMERS {
            let mut table = self.table.lock();
            match table.pop_due(now) {
                None => break,
                Some((_, Entry::Open(socket))) => {
                    drop(table);
                    let mut state = socket.state.lock();
                    state.timer = None;
                    self.settle(now, &socket, &mut state, &mut wakeups);
                }
                Some((tuple, Entry::HalfOpen(mut handshake))) => {
                    if handshake.repeat() {
                        table.insert(
                            tuple,
                            Entry::HalfOpen(handshake),
                            Some(handshake.deadline(now)),
                        );
                        let path = Path {
                            interface: handshake.interface,
                            tuple,
                        };
                        self.wire
                            .lock()
                            .send_segment(now, &path, &handshake.syn_ack());
                    } else {
                        table.remove(tuple);
                    }
                }
                Some((tuple, Entry::Ended(_))) => table.remove(tuple),
            }
        }
        // A deadline that is set after we have looked must find a value here that makes it wake us.
        self.driver_due.store(i64::MAX, Ordering::SeqCst);
        let wire = self.wire.lock().flush(now, &mut wakeups.doorbells);
        let deadline = wire.into_iter().chain(self.table.lock().deadline()).min();
        self.driver_due.store(
            deadline.map_or(i64::MAX, |deadline| deadline.total_micros()),
            Ordering::SeqCst,
        );
        deadline
    }

    fn wake_driver_by(&self, deadline: Instant, wakeups: &mut Wakeups) {
        if deadline.total_micros() < self.driver_due.load(Ordering::SeqCst) {
            wakeups.add_one(&self.driver);
        }
    }

    fn flush(&self, now: Instant, wakeups: &mut Wakeups) {
        let deadline = self.wire.lock().flush(now, &mut wakeups.doorbells);
        if let Some(deadline) = deadline {
            self.wake_driver_by(deadline, wakeups);
        }
    }

    fn take_buffers(&self) -> Buffers {
        let spare = self.spare_buffers.lock().pop();
        spare.unwrap_or_default()
    }

    /// A clock and a keyed hash (RFC 6528); and beyond all that the tuple's last connection sent.
    fn first_sequence_number(
        &self,
        now: Instant,
        tuple: &Tuple,
        before: Option<Remains>,
    ) -> TcpSeqNumber {
        let clock = (now.total_micros() / 4) as i32;
        let fresh = TcpSeqNumber((self.secret.hash_one(tuple) as i32).wrapping_add(clock));
        before.map_or(fresh, |before| fresh.max(before.sent + 65_537))
    }
}

#[cfg(test)]
mod tests;
