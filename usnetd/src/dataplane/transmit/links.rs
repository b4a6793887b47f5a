//! A worker's table of links and their transmit queues.

use usnet_devices::queue::Transmit;
use usnet_packet::{Capabilities, Vlan};

use crate::config::MAX_NICS;
use crate::dataplane::counters::LinkCounters;
use crate::switch::{InterfaceId, Link};

/// What the data plane knows about an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InterfaceConfig {
    /// The NIC whose links carry its frames. For a NIC, that is the interface itself.
    pub nic: InterfaceId,
    /// The VLAN that its frames are tagged with on the NIC.
    pub vlan: Option<Vlan>,
    /// The kernel's ifindex.
    pub index: u32,
    /// The longest IP packet.
    pub mtu: usize,
}

/// One of a link's transmit queues, as one worker sees it.
pub(crate) enum TxQueue {
    Local(LocalQueue),
    /// The worker with this number owns the queue.
    Remote(usize),
}

pub(crate) struct LocalQueue {
    pub(super) queue: Box<dyn Transmit>,
    pub(super) capabilities: Capabilities,
    pub(super) needs_flush: bool,
}

impl TxQueue {
    pub(crate) fn local(queue: Box<dyn Transmit>) -> Self {
        Self::Local(LocalQueue {
            capabilities: queue.capabilities(),
            queue,
            needs_flush: false,
        })
    }
}

#[derive(Default)]
pub(super) struct TxLink {
    pub(super) queues: Vec<TxQueue>,
    pub(super) counters: LinkCounters,
    /// The number of the interface against which frames lost in a flush are counted.
    pub(super) interface: usize,
    /// Incremented each time that the queues are removed.
    pub(super) generation: u32,
}

impl TxLink {
    /// Removes all queues, and returns those that this worker owns.
    pub(super) fn remove_queues(&mut self) -> Vec<Box<dyn Transmit>> {
        self.generation = self.generation.wrapping_add(1);
        let local = self.queues.drain(..).filter_map(|queue| match queue {
            TxQueue::Local(local) => Some(local.queue),
            TxQueue::Remote(_) => None,
        });
        local.collect()
    }
}

/// The table has a NIC link and a host link for each NIC, and then the endpoints.
pub(super) const FIRST_ENDPOINT_SLOT: usize = 2 * MAX_NICS;

/// A link's index in the table. `nic` is ignored for an endpoint.
#[inline]
pub(super) fn slot(nic: InterfaceId, link: Link) -> usize {
    match link {
        Link::Nic => 2 * nic.0,
        Link::Host => 2 * nic.0 + 1,
        Link::Endpoint(endpoint) => FIRST_ENDPOINT_SLOT + usize::from(endpoint.0),
    }
}
