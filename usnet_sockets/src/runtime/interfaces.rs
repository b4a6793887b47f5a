//! Adds and removes interfaces: the transmit queues go to the stack, and the receive queues to the
//! event loops.

use std::any::Any;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use usnet_packet::host::Interface;
use usnet_stack::ip::Addressing;

use super::devices::OpenInterface;
use super::loop_handle::{LoopHandle, Receivers};
use super::stack::{DeviceQueue, SharedStack};
use crate::config::{Config, Device};

/// A change to one of the interfaces that usnetd provides.
pub(super) enum InterfaceChange {
    Attached(OpenInterface),
    /// The interface has lost its channel, and may get another.
    Detached(u32),
    /// The interface has a new MTU or Ethernet address.
    Updated(Interface),
    /// usnetd no longer manages the interface.
    Removed(u32),
}

pub(crate) struct Interfaces {
    pub(super) stack: Arc<SharedStack>,
    /// One for each shard.
    pub(super) handles: Vec<Arc<LoopHandle>>,
    /// The kernel's indexes of the interfaces on which no daemon filters our shadow sockets.
    pub(super) unfiltered: Mutex<BTreeSet<u32>>,
    /// The addresses that the configuration gives the stack.
    configured: Vec<IpAddr>,
    guards: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Interfaces {
    pub(super) fn new(
        config: &Config,
        stack: Arc<SharedStack>,
        handles: Vec<Arc<LoopHandle>>,
    ) -> Self {
        let addresses_of = |device: &Device| match &device.addressing {
            Addressing::Static(subnets) => subnets.addresses.clone(),
            _ => Vec::new(),
        };
        Self {
            configured: config
                .devices
                .iter()
                .flat_map(addresses_of)
                .map(|it| it.0)
                .collect(),
            stack,
            handles,
            unfiltered: Mutex::default(),
            guards: Mutex::default(),
        }
    }

    /// Whether only this stack has the address, and the kernel does not. It may not be attached yet.
    pub(super) fn is_own(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.configured.contains(&address) || self.stack.shards.ip().is_own(address)
    }

    /// Gives an interface to the stack, and returns its receive queues.
    pub(super) fn add(&self, iface: OpenInterface) -> Receivers {
        self.unfiltered.lock().extend(iface.unfiltered_parent);
        self.guards.lock().extend(iface.guard);
        for (shard, queue) in self.stack.shards.iter().zip(iface.queues.transmit) {
            let (interface, addressing) = (iface.interface.clone(), iface.addressing.clone());
            let takes_signals = iface.takes_signals;
            (shard.ip()).attach(
                self.stack.now(),
                interface,
                addressing,
                DeviceQueue {
                    queue,
                    takes_signals,
                },
            );
        }
        let receivers = iface.queues.receive.into_iter();
        receivers.map(|it| (iface.interface.index, it)).collect()
    }

    /// The caller must call [`Self::wake_loops`] afterwards.
    pub(super) fn apply(&self, change: InterfaceChange) {
        let shards = &self.stack.shards;
        match change {
            InterfaceChange::Attached(iface) => {
                tracing::info!("attached to usnetd on {}", iface.interface.name);
                iface.rss.iter().for_each(|rss| shards.follow(rss));
                self.replace_receivers(iface.interface.index, self.add(iface));
            }
            InterfaceChange::Detached(iface) => {
                shards.for_each_ip(|ip| ip.detach(iface));
                self.replace_receivers(iface, Vec::new());
            }
            InterfaceChange::Updated(iface) => {
                shards.for_each_ip(|ip| ip.update_interface(iface.clone()))
            }
            InterfaceChange::Removed(iface) => shards.for_each_ip(|ip| ip.remove_interface(iface)),
        }
    }

    /// Replaces an interface's receive queues, which are dealt out to the loops in turn.
    fn replace_receivers(&self, iface: u32, receivers: Receivers) {
        let mut shares = Vec::from_iter(self.handles.iter().map(|_| Vec::new()));
        for (index, receiver) in receivers.into_iter().enumerate() {
            shares[index % self.handles.len()].push(receiver);
        }
        for (handle, share) in self.handles.iter().zip(shares) {
            handle.new_receivers.lock().push((iface, share));
        }
    }

    pub(super) fn wake_loops(&self) {
        self.handles.iter().for_each(|it| it.notifier.notify());
    }
}
