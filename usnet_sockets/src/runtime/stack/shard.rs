//! A shard is a TCP table and an IP layer for a subset of the flows. Threads that work on different
//! shards share no lock.

use std::hash::RandomState;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use derive_more::Deref;
use parking_lot::{Mutex, MutexGuard};
use usnet_devices::queue::{Full, Transmit, Wakeup};
use usnet_packet::{Capabilities, Frame, Offload, Pool, Rss, Steering, Tuple};
use usnet_stack::Instant;
use usnet_stack::ip::{IpLayer, TransmitQueue};
use usnet_stack::memory::MemoryPool;
use usnet_stack::options::Limits;
use usnet_stack::tcp::Demux;

use super::connection::SharedConnection;
use super::cork::Cork;
use super::inbox::AcceptQueue;
use super::wakeups::Wakeups;

type ShardDemux = Demux<Arc<SharedConnection>, Arc<AcceptQueue>>;

pub(crate) struct DeviceQueue {
    pub(crate) queue: Box<dyn Transmit>,
    pub(crate) takes_signals: bool,
}

impl TransmitQueue for DeviceQueue {
    type Wakeups = Vec<Wakeup>;

    fn capabilities(&self) -> Capabilities {
        self.queue.capabilities()
    }

    fn takes_signals(&self) -> bool {
        self.takes_signals
    }

    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) -> Result<(), Frame> {
        self.queue.enqueue(frame, pool).map_err(|Full(frame)| frame)
    }

    fn enqueue_parts(&mut self, parts: [&[u8]; 3], offload: Offload) -> bool {
        self.queue.enqueue_parts(&parts, offload)
    }

    fn flush(&mut self, pool: &mut Pool, wakeups: &mut Vec<Wakeup>) -> bool {
        let flushed = self.queue.flush(pool);
        wakeups.extend(Some(flushed.wakeup).filter(Wakeup::is_owed));
        !flushed.unfinished
    }
}

/// Each has its own copy of the listeners, interfaces, routes, neighbours and groups. It is aligned
/// to two cache lines, since processors fetch them in pairs.
#[repr(align(128))]
pub(crate) struct Shard {
    index: usize,
    tcp: Mutex<ShardDemux>,
    ip: Mutex<IpLayer<DeviceQueue>>,
    pub(super) cork: Mutex<Cork>,
    pub(super) event_loop: Waker,
    router: Waker,
    /// When the event loop will next run the timers by itself, in microseconds.
    wakes_at: AtomicI64,
}

impl Shard {
    pub(super) fn tcp(&self) -> MutexGuard<'_, ShardDemux> {
        self.tcp.lock()
    }

    pub(crate) fn ip(&self) -> MutexGuard<'_, IpLayer<DeviceQueue>> {
        self.ip.lock()
    }

    /// Wakes the event loop if it would sleep past `deadline`.
    pub(super) fn wake_by(&self, deadline: Option<Instant>, wakeups: &mut Wakeups) {
        if deadline.is_some_and(|due| due.total_micros() < self.wakes_at.load(Ordering::SeqCst)) {
            wakeups.add(&self.event_loop);
        }
    }

    pub(super) fn flush(&self, now: Instant, wakeups: &mut Wakeups) {
        let deadline = self.flush_ip(now, wakeups);
        self.wake_by(deadline, wakeups);
    }

    fn flush_ip(&self, now: Instant, wakeups: &mut Wakeups) -> Option<Instant> {
        let mut ip = self.ip();
        if ip.take_has_new_queries() {
            wakeups.add(&self.router);
        }
        let retry = ip.flush(now, &mut wakeups.receivers);
        drop(ip);
        let uncork = self.cork.lock().filter(now, &mut wakeups.receivers);
        retry.into_iter().chain(uncork).min()
    }

    /// The event loop is running, and will run the timers before it sleeps, so nobody need wake it.
    pub(crate) fn mark_awake(&self) {
        self.wakes_at.store(i64::MIN, Ordering::SeqCst);
    }

    /// Flushes, and returns the earliest of the shard's deadlines and `other`.
    pub(super) fn prepare_to_sleep(
        &self,
        now: Instant,
        wakeups: &mut Wakeups,
        other: impl FnOnce() -> Option<Instant>,
    ) -> Option<Instant> {
        // Until the result is stored, any thread that sets a deadline must wake the event loop.
        self.wakes_at.store(i64::MAX, Ordering::SeqCst);
        let ip = self.flush_ip(now, wakeups);
        let tcp = self.tcp().table.deadline();
        let deadline = [ip, tcp, other()].into_iter().flatten().min();
        let micros = deadline.map_or(i64::MAX, |deadline| deadline.total_micros());
        self.wakes_at.store(micros, Ordering::SeqCst);
        deadline
    }
}

/// All shards. There is at least one.
#[derive(Clone, Deref)]
pub(crate) struct Shards {
    #[deref]
    all: Arc<[Shard]>,
    /// Fixed at its first use, since a connection cannot change its shard.
    steering: Arc<OnceLock<Steering>>,
}

impl Shards {
    pub(super) fn new(
        event_loops: impl Iterator<Item = Waker>,
        router: &Waker,
        limits: Limits,
        memory: &Arc<MemoryPool>,
    ) -> Self {
        let shard = |(index, event_loop)| Shard {
            index,
            tcp: Mutex::new(Demux::new(limits, Arc::clone(memory))),
            ip: Mutex::new(IpLayer::new(index == 0, limits.mtu_reduction)),
            cork: Mutex::default(),
            event_loop,
            router: router.clone(),
            wakes_at: AtomicI64::new(i64::MIN),
        };
        Self {
            all: event_loops.enumerate().map(shard).collect(),
            steering: Arc::default(),
        }
    }

    /// Picks shards as the switch picks pairs of rings, so that each event loop gets its own shard's frames.
    pub(crate) fn follow(&self, rss: &Rss) {
        self.steering.get_or_init(|| Steering::new(rss));
    }

    /// The shard of a flow.
    #[inline]
    pub(super) fn of(&self, tuple: &Tuple) -> &Shard {
        let random = || Steering::new(&Rss::even(RandomState::new()));
        match &*self.all {
            [only] => only,
            all => &all[self.steering.get_or_init(random).queue(tuple) as usize % all.len()],
        }
    }

    /// The first shard's IP layer, for questions to which all give the same answer.
    pub(crate) fn ip(&self) -> MutexGuard<'_, IpLayer<DeviceQueue>> {
        self[0].ip()
    }

    pub(crate) fn for_each_ip(&self, mut change: impl FnMut(&mut IpLayer<DeviceQueue>)) {
        self.iter().for_each(|shard| change(&mut shard.ip()));
    }

    /// Sends what [`Self::for_each_ip`] has queued.
    pub(crate) fn flush_all(&self, now: Instant) {
        let mut wakeups = Wakeups::default();
        self.iter().for_each(|shard| shard.flush(now, &mut wakeups));
    }
}

/// The shards that a batch has used, and that need a flush.
#[derive(Default)]
pub(super) struct ShardSet(u32);

impl ShardSet {
    pub(super) fn insert<'a>(&mut self, shard: &'a Shard) -> &'a Shard {
        self.0 |= 1 << shard.index;
        shard
    }

    pub(super) fn is_single(&self) -> bool {
        self.0.is_power_of_two()
    }

    pub(super) fn contains(&self, shard: &Shard) -> bool {
        self.0 & 1 << shard.index != 0
    }
}
