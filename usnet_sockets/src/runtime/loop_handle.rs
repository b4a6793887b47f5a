//! How other threads reach an event loop: its epoll set, a wake-up, and new receive queues.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use usnet_devices::queue::Receive;
use usnet_sys::{Notifier, Poller};

/// The epoll tokens. All after `WAKE` occur only in the first event loop.
pub(super) mod token {
    pub(crate) const FRAMES: u64 = 0;
    pub(crate) const WAKE: u64 = 1;
    /// A control connection to usnetd has closed, or has a message.
    pub(crate) const DAEMON: u64 = 2;
    /// There is no routing thread, and its work is due.
    pub(crate) const ROUTING: u64 = 3;
    /// A shadow socket's token is this plus its fd.
    pub(crate) const FIRST_SHADOW: u64 = 4;
}

/// Receive queues, each with the index of its interface.
pub(super) type Receivers = Vec<(u32, Box<dyn Receive>)>;

pub(crate) struct LoopHandle {
    pub(super) poller: Poller,
    pub(super) notifier: Arc<Notifier>,
    /// By interface index: queues that replace all those the loop has for that interface.
    pub(super) new_receivers: Mutex<Vec<(u32, Receivers)>>,
    /// Set whenever the loop handles a wake-up, which shows that it is not stuck.
    pub(super) has_responded: AtomicBool,
}

impl LoopHandle {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        let poller = Poller::new()?;
        Ok(Arc::new(Self {
            notifier: Arc::new(Notifier::new(&poller, token::WAKE)?),
            poller,
            new_receivers: Mutex::default(),
            has_responded: AtomicBool::new(false),
        }))
    }
}
