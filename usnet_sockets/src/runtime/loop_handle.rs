//! How other threads reach the event loops: their epoll sets, a wake-up, and new receive queues.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use usnet_devices::queue::Receive;
use usnet_sys::{Notifier, Poller};

/// The epoll tokens. All after `WAKE` occur only in the first event loop.
pub(super) mod token {
    pub(crate) const FRAMES: u64 = 0;
    pub(crate) const WAKE: u64 = 1;
    /// A control connection to usnetd has closed, or has a message.
    pub(crate) const DAEMON: u64 = 2;
    /// The kernel's addresses, routes or neighbours have changed.
    pub(crate) const NETLINK: u64 = 3;
    /// A shadow socket's token is this plus its fd.
    pub(crate) const FIRST_SHADOW: u64 = 4;
}

/// Receive queues, each with the index of its link.
pub(super) type Receivers = Vec<(u32, Box<dyn Receive>)>;

pub(crate) struct LoopHandle {
    pub(super) poller: Poller,
    pub(super) notifier: Arc<Notifier>,
    /// Each replaces all the queues that the loop has for a link.
    new_receivers: Mutex<Vec<(u32, Receivers)>>,
    /// Set whenever the loop handles a wake-up, which shows that it is not stuck.
    has_responded: AtomicBool,
}

impl LoopHandle {
    /// The loop calls this when it is woken. Returns its new receive queues.
    pub(super) fn respond(&self) -> Vec<(u32, Receivers)> {
        self.has_responded.store(true, Ordering::SeqCst);
        std::mem::take(&mut self.new_receivers.lock())
    }

    pub(super) fn has_new_receivers(&self, link: u32) -> bool {
        self.new_receivers.lock().iter().any(|new| new.0 == link)
    }
}

/// One for each shard.
#[derive(Clone)]
pub(crate) struct LoopHandles(Arc<[LoopHandle]>);

impl LoopHandles {
    pub(super) fn new(count: usize) -> io::Result<Self> {
        let handle = |_| {
            let poller = Poller::new()?;
            Ok(LoopHandle {
                notifier: Arc::new(Notifier::new(&poller, token::WAKE)?),
                poller,
                new_receivers: Mutex::default(),
                has_responded: AtomicBool::new(false),
            })
        };
        (0..count).map(handle).collect::<io::Result<_>>().map(Self)
    }

    pub(super) fn wake_all(&self) {
        self.iter().for_each(|handle| handle.notifier.notify());
    }

    /// Wakes all loops, and returns whether all have responded since the last `true`.
    pub(super) fn ping(&self) -> bool {
        let responses = || self.iter().map(|handle| &handle.has_responded);
        let are_alive = responses().all(|response| response.load(Ordering::SeqCst));
        if are_alive {
            responses().for_each(|response| response.store(false, Ordering::SeqCst));
        }
        self.wake_all();
        are_alive
    }

    /// Replaces a link's receive queues, which are dealt out to the loops in turn.
    pub(super) fn replace_receivers(&self, link: u32, receivers: Receivers) {
        let mut shares = Vec::from_iter(self.iter().map(|_| Vec::new()));
        for (index, receiver) in receivers.into_iter().enumerate() {
            shares[index % self.len()].push(receiver);
        }
        for (handle, share) in self.iter().zip(shares) {
            handle.new_receivers.lock().push((link, share));
        }
    }
}

impl Deref for LoopHandles {
    type Target = [LoopHandle];

    fn deref(&self) -> &[LoopHandle] {
        &self.0
    }
}
