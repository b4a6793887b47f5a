//! The TCP/IP stack. Pure: frames and the time go in, and frames and wake-ups come out. It starts
//! no thread and reads no clock.
//!
//! Any thread may call it. Locks are taken in the order socket, table or UDP ports, and then one
//! of the others; nobody is woken while one is held.

mod calls;
mod connection;
mod cookie;
mod handshake;
mod inbox;
mod ingress;
mod listener;
mod memory;
mod passive;
mod segment;
mod socket;
mod table;
mod udp;
mod wakeups;
mod wire;

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::task::Waker;

use nix::errno::Errno;
use parking_lot::Mutex;
pub(crate) use smoltcp::time::Instant;
use smoltcp::wire::TcpSeqNumber;
use usnet_devices::control::Interface;
use usnet_devices::os::network::{Addresses, Route, StaticNeighbour};
use usnet_devices::packet::{Reassembly, Tuple, protocol};
use usnet_devices::queue::Transmit;

use connection::Remains;
pub(crate) use inbox::{Arrival, Inbox, Twinned};
pub(crate) use listener::Listener;
use memory::Memory;
pub(crate) use socket::Socket;
use table::{Entry, Table};
use udp::Ports;
pub(crate) use udp::{Datagram, Port};
use wakeups::Wakeups;
use wire::Wire;
pub(crate) use wire::{Addressing, Cast, OwnWay, Path, Subnets};

/// The most timers, and connections in line for a queue, that are handled in one go, so that frames
/// get their turn.
const MAX_TIMERS: usize = 256;
/// The bytes for datagrams that are not yet whole: Linux's `ipfrag_high_thresh`.
const FRAGMENT_ROOM: usize = 4 << 20;

/// The address that stands for all of the same IP version.
pub(crate) fn wildcard(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// What the program may tune.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    /// The widest window of a connection, each way.
    pub(crate) max_window: usize,
    /// The budget for all connections and their buffers.
    pub(crate) memory: usize,
    /// The most connections that wait in a listener, and the most half-open ones in all.
    pub(crate) backlog: usize,
    /// Room left in each packet for a tunnel on the way.
    pub(crate) mtu_reduction: usize,
}

impl Default for Limits {
    fn default() -> Self {
        // The backlog is Linux's default `somaxconn`.
        Self {
            max_window: crate::options::WINDOW,
            memory: 1 << 30,
            backlog: 4096,
            mtu_reduction: 0,
        }
    }
}

pub(crate) struct Stack {
    pub(crate) limits: Limits,
    table: Mutex<Table>,
    wire: Mutex<Wire>,
    memory: Arc<Memory>,
    ports: Mutex<Ports>,
    fragments: Mutex<Reassembly>,
    ended_claimants: Mutex<Vec<Path>>,
    /// Keys the hash behind sequence numbers and the choice of ports.
    secret: RandomState,
    dials: AtomicU64,
    /// Wakes whoever calls [`Self::handle_timers`].
    driver: Waker,
    /// When that will next happen unasked, in microseconds.
    driver_due: AtomicI64,
}

impl Stack {
    pub(crate) fn new(driver: Waker, limits: Limits) -> Self {
        Self {
            limits,
            table: Mutex::default(),
            wire: Mutex::new(Wire::new(limits.mtu_reduction)),
            memory: Memory::new(limits.memory),
            ports: Mutex::default(),
            fragments: Mutex::new(Reassembly::new(FRAGMENT_ROOM)),
            ended_claimants: Mutex::default(),
            secret: RandomState::new(),
            dials: AtomicU64::new(0),
            driver,
            driver_due: AtomicI64::new(i64::MIN),
        }
    }

    /// Adds an interface, or gives one its queue back. The driver must run its timers next.
    pub(crate) fn connect_link(
        &self,
        now: Instant,
        interface: Interface,
        addressing: Addressing,
        queue: Box<dyn Transmit>,
    ) {
        let seed = self.secret.hash_one(interface.mac);
        self.wire
            .lock()
            .connect(now, interface, addressing, queue, seed);
    }

    /// Takes an interface's queue away. Its connections stay, and carry on when it has one again.
    pub(crate) fn disconnect_link(&self, interface: u32) {
        self.wire.lock().disconnect(interface);
    }

    /// Gives an interface another MTU or Ethernet address.
    pub(crate) fn alter_link(&self, interface: Interface) {
        self.wire.lock().alter(interface);
    }

    /// Forgets an interface. Its connections carry on by another, if the routes lead there.
    pub(crate) fn remove_link(&self, interface: u32) {
        self.wire.lock().remove(interface);
    }

    /// Tells the neighbours where the addresses are that are ours and not the host's.
    pub(crate) fn announce(&self, now: Instant) {
        let mut wakeups = Wakeups::default();
        self.wire.lock().announce();
        self.flush(now, &mut wakeups);
    }

    pub(crate) fn has_link(&self, interface: u32) -> bool {
        self.wire.lock().has_link(interface)
    }

    /// Sets what the kernel has.
    pub(crate) fn set_tables(
        &self,
        addresses: Addresses,
        routes: &[Route],
        neighbours: &[StaticNeighbour],
    ) {
        self.wire.lock().set_tables(addresses, routes, neighbours);
    }

    /// Whether the address is ours and not the host's.
    pub(crate) fn is_own(&self, address: IpAddr) -> bool {
        self.wire
            .lock()
            .own()
            .flatten()
            .any(|&(own, _)| own == address)
    }

    pub(crate) fn awaits_lease(&self) -> bool {
        self.wire.lock().own().any(Vec::is_empty)
    }

    pub(crate) fn own_way(
        &self,
        peer: IpAddr,
        source: Option<IpAddr>,
        scope: u32,
    ) -> Option<OwnWay> {
        self.wire.lock().own_way(peer, source, scope)
    }

    /// All connections that have not ended.
    pub(crate) fn sockets(&self) -> Vec<Arc<Socket>> {
        self.table.lock().sockets().cloned().collect()
    }

    /// Ends every connection with `error`.
    pub(crate) fn fail_connections(&self, now: Instant, error: Errno) {
        for socket in self.sockets() {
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
                Some((tuple, Entry::HalfOpen(half))) => {
                    let interface = half.interface;
                    self.repeat_syn_ack(now, &mut table, Path { interface, tuple }, half.handshake);
                }
                Some((tuple, Entry::Ended(_))) => table.remove(tuple),
            }
        }
        for tuple in std::iter::from_fn(|| self.wire.lock().unblock()).take(MAX_TIMERS) {
            if tuple.protocol == protocol::UDP {
                self.unblock_ports(tuple.local_port, &mut wakeups);
            }
            let socket = self.table.lock().socket(&tuple);
            if let Some(socket) = socket {
                let mut state = socket.state.lock();
                state.blocked = false;
                self.settle(now, &socket, &mut state, &mut wakeups);
            }
        }
        let unreachable = self.wire.lock().ask_again(now);
        for tuple in unreachable {
            let socket = self.table.lock().socket(&tuple);
            socket.inspect(|socket| {
                self.operate(now, socket, |state| state.connection.note_unreachable())
            });
        }
        self.fragments.lock().expire(now.secs() as u32);
        // A deadline that is set after we have looked must find a value here that makes it wake us.
        self.driver_due.store(i64::MAX, Ordering::SeqCst);
        let wire = self.wire.lock().flush(now, &mut wakeups.doorbells);
        let table = self.table.lock().deadline();
        let deadline = [wire, table, self.memory.trim(now)]
            .into_iter()
            .flatten()
            .min();
        self.driver_due.store(
            deadline.map_or(i64::MAX, |deadline| deadline.total_micros()),
            Ordering::SeqCst,
        );
        deadline
    }

    fn wake_driver_by(&self, deadline: Instant, wakeups: &mut Wakeups) {
        if deadline.total_micros() < self.driver_due.load(Ordering::SeqCst) {
            wakeups.add(&self.driver);
        }
    }

    fn flush(&self, now: Instant, wakeups: &mut Wakeups) {
        let deadline = self.wire.lock().flush(now, &mut wakeups.doorbells);
        if let Some(deadline) = deadline {
            self.wake_driver_by(deadline, wakeups);
        }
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

#[cfg(any(test, fuzzing))]
pub(crate) mod rig;
#[cfg(test)]
mod tests;
