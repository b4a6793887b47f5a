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
mod shard;
mod socket;
mod table;
mod timestamps;
mod udp;
mod wakeups;
mod wire;

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Waker;

use nix::errno::Errno;
use parking_lot::{Mutex, RwLock};
pub(crate) use smoltcp::time::{Duration, Instant};
use smoltcp::wire::TcpSeqNumber;
use usnet_devices::queue::Transmit;
use usnet_packet::host::Interface;
use usnet_packet::host::{Addresses, Route, StaticNeighbour};
use usnet_packet::{Reassembly, Tuple};

use connection::TimeWaitRecord;
pub(crate) use inbox::{Arrival, Inbox, Twinned};
pub(crate) use listener::Listener;
use memory::MemoryPool;
use shard::Shard;
pub(crate) use socket::Socket;
use udp::Ports;
pub(crate) use udp::{Datagram, Port};
use wakeups::Wakeups;
pub(crate) use wire::{Addressing, Cast, OwnWay, Path, Subnets};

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
    /// The first budget for all connections and their buffers.
    pub(crate) memory: usize,
    /// The most connections that wait in a listener, and the most half-open ones on a shard.
    pub(crate) backlog: usize,
    /// Room left in each packet for a tunnel on the way.
    pub(crate) mtu_reduction: usize,
    /// Whether timers run only within the program's calls, as without a background thread.
    pub(crate) has_lazy_timers: bool,
}

impl Default for Limits {
    fn default() -> Self {
        // The backlog is Linux's default `somaxconn`.
        Self {
            max_window: crate::options::WINDOW,
            memory: 1 << 30,
            backlog: 4096,
            mtu_reduction: 0,
            has_lazy_timers: false,
        }
    }
}

pub(crate) struct Stack {
    pub(crate) limits: Limits,
    shards: Box<[Shard]>,
    memory: Arc<MemoryPool>,
    ports: RwLock<Ports>,
    fragments: Mutex<Reassembly>,
    ended_claimants: Mutex<Vec<Path>>,
    /// Keys the hash behind sequence numbers and the choice of ports.
    secret: RandomState,
    dials: AtomicU64,
}

impl Stack {
    /// It has a shard for each of `drivers`.
    pub(crate) fn new(drivers: impl Iterator<Item = Waker>, limits: Limits) -> Self {
        let shard = |(number, driver)| Shard::new(number, driver, limits.mtu_reduction);
        Self {
            limits,
            shards: drivers.enumerate().map(shard).collect(),
            memory: MemoryPool::new(limits.memory),
            ports: RwLock::default(),
            fragments: Mutex::new(Reassembly::new(FRAGMENT_ROOM)),
            ended_claimants: Mutex::default(),
            secret: RandomState::new(),
            dials: AtomicU64::new(0),
        }
    }

    /// Adds an interface, or gives one its queues back: one for each shard. The drivers must run their
    /// timers next.
    pub(crate) fn connect_link(
        &self,
        now: Instant,
        interface: Interface,
        addressing: Addressing,
        queues: Vec<Box<dyn Transmit>>,
    ) {
        let seed = self.secret.hash_one(interface.mac);
        for (shard, queue) in self.shards.iter().zip(queues) {
            let mut wire = shard.wire.lock();
            wire.connect(now, interface.clone(), addressing.clone(), queue, seed);
        }
    }

    /// Takes an interface's queues away. Its connections stay, and carry on when it has them again.
    pub(crate) fn disconnect_link(&self, interface: u32) {
        self.on_each_wire(|wire| wire.disconnect(interface));
    }

    /// Gives an interface another MTU or Ethernet address.
    pub(crate) fn alter_link(&self, interface: Interface) {
        self.on_each_wire(|wire| wire.alter(interface.clone()));
    }

    /// Forgets an interface. Its connections carry on by another, if the routes lead there.
    pub(crate) fn remove_link(&self, interface: u32) {
        self.on_each_wire(|wire| wire.remove(interface));
    }

    /// Tells the neighbours where the addresses are that are ours and not the host's.
    pub(crate) fn announce(&self, now: Instant) {
        let mut wakeups = Wakeups::default();
        self.first().wire.lock().announce();
        self.first().flush(now, &mut wakeups);
    }

    pub(crate) fn has_link(&self, interface: u32) -> bool {
        self.first().wire.lock().has_link(interface)
    }

    /// Sets what the kernel has.
    pub(crate) fn set_tables(
        &self,
        addresses: Addresses,
        routes: &[Route],
        neighbours: &[StaticNeighbour],
    ) {
        self.on_each_wire(|wire| wire.set_tables(addresses.clone(), routes, neighbours));
    }

    /// Whether the address is ours and not the host's.
    pub(crate) fn is_own(&self, address: IpAddr) -> bool {
        self.first()
            .wire
            .lock()
            .own()
            .flatten()
            .any(|&(own, _)| own == address)
    }

    pub(crate) fn awaits_lease(&self) -> bool {
        self.first().wire.lock().own().any(Vec::is_empty)
    }

    pub(crate) fn own_way(
        &self,
        peer: IpAddr,
        source: Option<IpAddr>,
        scope: u32,
    ) -> Option<OwnWay> {
        self.first().wire.lock().own_way(peer, source, scope)
    }

    /// Replaces [`Limits::memory`]. Buffers above a lower budget shrink as they drain.
    pub(crate) fn set_memory_budget(&self, budget: usize) {
        self.memory.set_budget(budget);
    }

    /// Whether so much memory has been asked for since the last `true` that the budget is worth
    /// working out again.
    #[inline]
    pub(crate) fn take_budget_check(&self) -> bool {
        self.memory.take_budget_check()
    }

    /// All connections that have not ended.
    pub(crate) fn sockets(&self) -> Vec<Arc<Socket>> {
        let of = |shard: &Shard| Vec::from_iter(shard.table.lock().sockets().cloned());
        self.shards.iter().flat_map(of).collect()
    }

    /// Ends every connection with `error`.
    pub(crate) fn fail_connections(&self, now: Instant, error: Errno) {
        for socket in self.sockets() {
            self.operate(now, &socket, |state| state.connection.fail(error));
        }
    }

    /// Has each connection exchange a segment with its peer, one after the other. That is how a new
    /// usnetd learns of idle connections, so that it can reset their peers if this process is killed.
    pub(crate) fn show_connections(&self, now: Instant) {
        const SPACING_MICROS: u64 = 25;
        for (place, socket) in (0..).zip(self.sockets()) {
            let due = now + Duration::from_micros(place * SPACING_MICROS);
            self.operate(now, &socket, |state| state.connection.probe_at(due));
        }
    }

    /// A clock and a keyed hash (RFC 6528); and beyond all that the tuple's last connection sent.
    fn first_sequence_number(
        &self,
        now: Instant,
        tuple: &Tuple,
        before: Option<TimeWaitRecord>,
    ) -> TcpSeqNumber {
        let clock = (now.total_micros() / 4) as i32;
        let fresh = TcpSeqNumber((self.secret.hash_one(tuple) as i32).wrapping_add(clock));
        before.map_or(fresh, |before| fresh.max(before.snd_nxt + 65_537))
    }

    /// Milliseconds from a secret offset for each tuple (RFC 7323 §7.1). A tuple's next connection
    /// starts later than its last one ended, or a peer in TIME-WAIT would refuse it.
    fn first_timestamp(&self, now: Instant, tuple: &Tuple) -> u32 {
        let offset = (self.secret.hash_one(tuple) >> 32) as u32;
        offset.wrapping_add(now.total_millis() as u32)
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) mod rig;
#[cfg(test)]
mod tests;
