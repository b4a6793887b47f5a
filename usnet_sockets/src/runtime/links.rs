//! Adds and removes links: the transmit queues go to the stack, and the receive queues to the event
//! loops.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use usnet_packet::host::Interface;

use super::devices::OpenLink;
use super::loop_handle::{LoopHandle, Receivers};
use super::stack::{DeviceQueue, SharedStack};

/// A change to one of the links that usnetd provides.
pub(super) enum LinkChange {
    Attached(OpenLink),
    /// The link has lost its channel, and may get another.
    Detached(u32),
    /// The link has a new MTU or Ethernet address.
    Updated(Interface),
    /// usnetd no longer holds the link's interface.
    Removed(u32),
}

pub(crate) struct Links {
    pub(super) stack: Arc<SharedStack>,
    /// One for each shard.
    pub(super) handles: Vec<Arc<LoopHandle>>,
    /// The kernel's indexes of the interfaces on which no daemon filters our shadow sockets.
    pub(super) unfiltered: Mutex<BTreeSet<u32>>,
    guards: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Links {
    pub(super) fn new(stack: Arc<SharedStack>, handles: Vec<Arc<LoopHandle>>) -> Self {
        Self {
            stack,
            handles,
            unfiltered: Mutex::default(),
            guards: Mutex::default(),
        }
    }

    /// Gives a link to the stack, and returns its receive queues.
    pub(super) fn add(&self, link: OpenLink) -> Receivers {
        self.unfiltered.lock().extend(link.unfiltered_parent);
        self.guards.lock().extend(link.guard);
        for (shard, queue) in self.stack.shards.iter().zip(link.queues.transmit) {
            let (interface, addressing) = (link.interface.clone(), link.addressing.clone());
            (shard.ip()).attach(self.stack.now(), interface, addressing, DeviceQueue(queue));
        }
        let receivers = link.queues.receive.into_iter();
        receivers.map(|it| (link.interface.index, it)).collect()
    }

    /// [`Self::wake_loops`] must follow.
    pub(super) fn apply(&self, change: LinkChange) {
        let shards = &self.stack.shards;
        match change {
            LinkChange::Attached(link) => {
                tracing::info!("attached to usnetd on {}", link.interface.name);
                self.replace_receivers(link.interface.index, self.add(link));
            }
            LinkChange::Detached(link) => {
                shards.for_each_ip(|ip| ip.detach(link));
                self.replace_receivers(link, Vec::new());
            }
            LinkChange::Updated(link) => shards.for_each_ip(|ip| ip.update_link(link.clone())),
            LinkChange::Removed(link) => shards.for_each_ip(|ip| ip.remove_link(link)),
        }
    }

    /// Replaces a link's receive queues, which are dealt out to the loops in turn.
    fn replace_receivers(&self, link: u32, receivers: Receivers) {
        let mut shares = Vec::from_iter(self.handles.iter().map(|_| Vec::new()));
        for (index, receiver) in receivers.into_iter().enumerate() {
            shares[index % self.handles.len()].push(receiver);
        }
        for (handle, share) in self.handles.iter().zip(shares) {
            handle.new_receivers.lock().push((link, share));
        }
    }

    pub(super) fn wake_loops(&self) {
        self.handles.iter().for_each(|it| it.notifier.notify());
    }
}
