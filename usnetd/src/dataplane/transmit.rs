//! A worker's transmit side: selects the queue for each frame, or hands the frame to the worker that
//! owns that queue. A frame for a full queue is dropped, so that one slow link delays no other.

use std::vec::Drain;

use usnet_devices::queue::Transmit;
use usnet_packet::{Frame, Offload, Pool, Tag, Vlan};

use super::counters::{InterfaceCounters, LinkCounters};
use super::handoff::{Handoff, Header, Message};
use super::meta::{FrameMeta, LinkRef};
use super::tx_queue::{TxQueue, TxTarget, TxWriter, select_queue};
use crate::config::MAX_NICS;
use crate::ipc::MAX_VLANS;
use crate::switch::{DropReason, InterfaceId, Link};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InterfaceConfig {
    /// The NIC whose links carry its frames. For a NIC, that is the interface itself.
    pub nic: InterfaceId,
    pub vlan: Option<Vlan>,
    /// The kernel's ifindex.
    pub index: u32,
    pub mtu: usize,
}

#[derive(Default)]
struct TxLink {
    queues: Vec<TxQueue>,
    counters: LinkCounters,
    /// The interface whose drop counters get the frames that a flush loses.
    interface: usize,
    /// Incremented each time that the queues are removed.
    generation: u32,
}

/// The table has a NIC link and a kernel link for each NIC, and then the endpoints.
const FIRST_ENDPOINT_SLOT: usize = 2 * MAX_NICS;

/// A link's index in the table. `nic` is ignored for an endpoint.
#[inline]
fn slot(nic: InterfaceId, link: Link) -> usize {
    match link {
        Link::Nic => 2 * nic.0,
        Link::Kernel => 2 * nic.0 + 1,
        Link::Endpoint(endpoint) => FIRST_ENDPOINT_SLOT + usize::from(endpoint.0),
        // It has no queues.
        Link::Relay => usize::MAX,
    }
}

/// Why this worker cannot enqueue a frame itself.
enum NoQueue {
    /// The queue's index, and the worker that owns it.
    Remote(u32, usize),
    /// The NIC is closed, or no program has connected to the static endpoint.
    LinkDown,
}

pub(crate) struct Transmitter {
    /// Indexed by [`slot`].
    links: Vec<TxLink>,
    /// The slot and index of each queue that needs a flush.
    unflushed: Vec<(usize, usize)>,
    /// Indexed by interface, as is `counters`.
    interfaces: [Option<InterfaceConfig>; MAX_NICS + MAX_VLANS],
    counters: [InterfaceCounters; MAX_NICS + MAX_VLANS],
    /// Counts each segment and copy that is offered to a queue, to measure the work that a batch causes.
    pub(super) offered: usize,
    pub(super) handoff: Handoff,
    /// The worker's spare buffers. Every frame that is sent or dropped ends here.
    pub(super) pool: Pool,
}

impl Transmitter {
    pub(super) fn new(handoff: Handoff) -> Self {
        Self {
            links: Vec::from_iter((0..FIRST_ENDPOINT_SLOT).map(|_| TxLink::default())),
            unflushed: Vec::new(),
            interfaces: [None; _],
            counters: [InterfaceCounters::default(); _],
            offered: 0,
            handoff,
            pool: Pool::default(),
        }
    }

    /// `None` removes the interface, and resets its counters.
    pub(super) fn set_interface(&mut self, id: InterfaceId, config: Option<InterfaceConfig>) {
        self.interfaces[id.0] = config;
        if config.is_none() {
            self.counters[id.0] = InterfaceCounters::default();
        }
    }

    /// Zero if the interface is gone.
    pub(super) fn ifindex(&self, interface: InterfaceId) -> u32 {
        self.interfaces[interface.0].map_or(0, |config| config.index)
    }

    /// The interface that a frame with this tag belongs to. VLAN 0 only carries a priority (802.1Q).
    pub(super) fn interface_for_tag(&self, nic: InterfaceId, tag: Tag) -> Option<InterfaceId> {
        let vlan = Some(tag.vlan()).filter(|vlan| vlan.id != 0);
        let mut configs = self.interfaces.iter();
        let found = configs.position(|it| it.is_some_and(|it| (it.nic, it.vlan) == (nic, vlan)));
        found.map(InterfaceId)
    }

    /// Returns how many the link has now.
    pub(super) fn add_queues(
        &mut self,
        interface: InterfaceId,
        link: Link,
        queues: Vec<TxQueue>,
    ) -> usize {
        let slot = slot(interface, link);
        let len = self.links.len().max(slot + 1);
        self.links.resize_with(len, TxLink::default);
        self.links[slot].interface = interface.0;
        self.links[slot].queues.extend(queues);
        self.links[slot].queues.len()
    }

    /// Removes a link's queues, and returns those that this worker owns.
    pub(super) fn remove_queues(&mut self, nic: InterfaceId, link: Link) -> Vec<Box<dyn Transmit>> {
        let slot = slot(nic, link);
        self.unflushed.retain(|&(other, _)| other != slot);
        let link = &mut self.links[slot];
        link.generation = link.generation.wrapping_add(1);
        Vec::from_iter(link.queues.drain(..).filter_map(|queue| match queue {
            TxQueue::Local(local) => Some(local.queue),
            TxQueue::Remote(_) => None,
        }))
    }

    #[inline]
    pub(super) fn counters(&mut self, interface: InterfaceId) -> &mut InterfaceCounters {
        &mut self.counters[interface.0]
    }

    #[inline]
    pub(super) fn link_counters(&mut self, nic: InterfaceId, link: Link) -> &mut LinkCounters {
        &mut self.links[slot(nic, link)].counters
    }

    #[inline]
    pub(super) fn drop_frame(&mut self, meta: FrameMeta, reason: DropReason, frame: Frame) {
        self.counters(meta.interface).count_drops(reason, 1);
        self.pool.recycle(frame);
    }

    /// Counts a frame that the switch refuses to forward.
    #[inline]
    pub(super) fn count_refused(&mut self, meta: FrameMeta, reason: DropReason) {
        self.counters(meta.interface).count_drops(reason, 1);
        if let Link::Endpoint(_) = meta.link {
            let counters = self.link_counters(meta.interface, meta.link);
            counters.dropped.received += 1;
        }
    }

    #[inline]
    pub(super) fn refuse(&mut self, meta: FrameMeta, reason: DropReason, frame: Frame) {
        self.count_refused(meta, reason);
        self.pool.recycle(frame);
    }

    fn generation(&self, meta: FrameMeta) -> Option<u32> {
        let nic = self.interfaces[meta.interface.0]?.nic;
        Some(self.links.get(slot(nic, meta.link))?.generation)
    }

    #[inline]
    pub(super) fn link_ref(&self, meta: FrameMeta) -> LinkRef {
        let generation = self.generation(meta).unwrap_or(u32::MAX);
        LinkRef { meta, generation }
    }

    /// Whether the link has been neither removed nor replaced since [`Self::link_ref`].
    pub(super) fn is_current(&self, link: LinkRef) -> bool {
        self.generation(link.meta) == Some(link.generation)
    }

    /// Hands a frame to another worker, or drops it if the hand-off queue is full.
    #[inline(always)]
    pub(super) fn hand_off(&mut self, worker: usize, header: Header, frame: Frame) {
        // The other worker may have to segment the frame, so count it as its segments.
        self.offered += match frame.offload {
            Offload::Segments(_, size) => frame.len().div_ceil(size.get().into()),
            _ => 1,
        };
        let (message, LinkRef { meta, .. }) = header;
        if self.handoff.has_room(worker, message) {
            self.handoff.push(worker, header, frame, &mut self.pool);
        } else {
            self.drop_frame(meta, DropReason::Overrun, frame);
        }
    }

    pub(super) fn send(&mut self, meta: FrameMeta, target: TxTarget, frame: Frame) {
        let (to, _) = target;
        match self.writer(meta, target) {
            Ok(mut writer) if writer.takes_unchanged(&frame) => writer.enqueue(frame),
            Ok(writer) => writer.adapt_and_enqueue(frame),
            Err(NoQueue::Remote(queue, worker)) => {
                let link_ref = self.link_ref(FrameMeta { link: to, ..meta });
                self.hand_off(worker, (Message::Transmit(queue), link_ref), frame);
            }
            Err(NoQueue::LinkDown) => {
                if let Some(config) = self.interfaces[meta.interface.0]
                    && let Some(link) = self.links.get_mut(slot(config.nic, to))
                {
                    link.counters.dropped.sent += 1;
                }
                self.drop_frame(meta, DropReason::LinkError, frame);
            }
        }
    }

    /// Sends one frame to each target. Consecutive frames for one queue are enqueued in one call.
    #[inline]
    pub(super) fn send_all(
        &mut self,
        meta: FrameMeta,
        mut targets: &[TxTarget],
        frames: &mut Drain<'_, Frame>,
    ) {
        while let &[target, ref rest @ ..] = targets {
            if let Ok(mut writer) = self.writer(meta, target)
                && let count @ 1.. = writer.run_len(targets, frames.as_slice())
            {
                writer.enqueue_many(frames, count);
                targets = &targets[count..];
                continue;
            }
            let Some(frame) = frames.next() else { return };
            self.send(meta, target, frame);
            targets = rest;
        }
    }

    #[inline(always)]
    fn writer(&mut self, meta: FrameMeta, (to, hash): TxTarget) -> Result<TxWriter<'_>, NoQueue> {
        let config = self.interfaces[meta.interface.0].ok_or(NoQueue::LinkDown)?;
        let slot = slot(config.nic, to);
        let link = self.links.get_mut(slot).ok_or(NoQueue::LinkDown)?;
        let queue_count = link.queues.len();
        let queue_index = select_queue(hash, queue_count);
        let local = match link.queues.get_mut(queue_index).ok_or(NoQueue::LinkDown)? {
            TxQueue::Local(local) => local,
            &mut TxQueue::Remote(worker) => {
                return Err(NoQueue::Remote(queue_index as u32, worker));
            }
        };
        if !local.needs_flush {
            local.needs_flush = true;
            self.unflushed.push((slot, queue_index));
        }
        let mut capabilities = local.capabilities;
        capabilities.mtu = config.mtu;
        Ok(TxWriter {
            queue: &mut *local.queue,
            link: to,
            queue_index,
            queue_count,
            capabilities,
            // Endpoints never get a tag, and the kernel gets no priority-only tag.
            tag: match (to, config.vlan) {
                (Link::Endpoint(_), _) | (Link::Kernel, None) => None,
                (_, vlan) => meta.tag.or(vlan.map(Tag::from)),
            },
            counters: &mut self.counters[meta.interface.0],
            link_counters: &mut link.counters,
            offered: &mut self.offered,
            pool: &mut self.pool,
        })
    }

    pub(super) fn flush(&mut self) {
        self.handoff.flush();
        // Endpoints have the highest slots. They go first, so that they can work while this thread is
        // in the NIC's system call.
        self.unflushed.sort_unstable_by(|a, b| b.cmp(a));
        self.unflushed.retain(|&(slot, index)| {
            let link = &mut self.links[slot];
            let TxQueue::Local(local) = &mut link.queues[index] else {
                return false;
            };
            let flushed = local.queue.flush(&mut self.pool);
            link.counters.dropped.sent += flushed.lost;
            self.counters[link.interface].count_drops(DropReason::LinkError, flushed.lost);
            local.needs_flush = flushed.unfinished;
            flushed.unfinished
        });
    }

    /// Whether a device did not take all frames at the last flush.
    pub(super) fn is_stalled(&self) -> bool {
        !self.unflushed.is_empty()
    }
}
