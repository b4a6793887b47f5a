//! The sending side of all links, and the count of what was sent and dropped on each interface.

use std::mem;

use usnet_devices::control::Traffic;
use usnet_devices::packet::{Tag, Vlan};
use usnet_devices::queue::{Capabilities, Full, Transmit};
use usnet_devices::{Frame, Pool, offload};

use crate::messages::{MAX_NICS, MAX_VLANS};
use crate::switch::{InterfaceId, Link, Reason};

/// What has become of one interface's frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// On the NIC link, the host link, and all endpoints together.
    pub traffic: [Traffic; 3],
    /// Those that the switch answered itself.
    pub answered: u64,
    drops: [u64; Reason::ALL.len()],
}

impl Counts {
    #[inline]
    pub(super) fn drop(&mut self, reason: Reason, frames: u64) {
        self.drops[reason as usize] += frames;
    }

    #[inline]
    pub(super) fn on(&mut self, link: Link) -> &mut Traffic {
        &mut self.traffic[match link {
            Link::Nic => 0,
            Link::Host => 1,
            Link::Endpoint(_) => 2,
        }]
    }

    /// A reason whose count has grown.
    pub(super) fn dropped_since(&self, before: &Self) -> Option<Reason> {
        let mut reasons = Reason::ALL.iter().map(|&(reason, _)| reason);
        reasons.find(|&reason| self.drops[reason as usize] != before.drops[reason as usize])
    }

    /// The name of every reason, and how many frames were dropped for it.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Reason::ALL
            .iter()
            .map(|&(reason, name)| (name, self.drops[reason as usize]))
    }
}

/// How an interface's frames travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carrier {
    /// The NIC whose links they use. Only the first 16 interfaces are NICs.
    pub nic: InterfaceId,
    /// What they are tagged with there.
    pub vlan: Option<Vlan>,
    /// The longest IP packet.
    pub mtu: usize,
}

struct Outlet {
    queue: Box<dyn Transmit>,
    capabilities: Capabilities,
    /// Where its losses are counted.
    interface: InterfaceId,
    unflushed: bool,
}

/// What has become of one link's frames.
#[derive(Clone, Copy, Default)]
pub(super) struct LinkCounts {
    pub(super) frames: Traffic,
    pub(super) dropped: Traffic,
}

#[derive(Default)]
struct Exit {
    queues: Vec<Outlet>,
    counts: LinkCounts,
}

pub(super) struct Outlets {
    /// Indexed by [`slot`].
    links: Vec<Exit>,
    /// The link and queue of each outlet that needs a flush.
    unflushed: Vec<(usize, usize)>,
    /// By interface, as are the counts.
    pub(super) carriers: Vec<Option<Carrier>>,
    pub(super) counts: Vec<Counts>,
    /// The frames offered to any link since this was last cleared.
    pub(super) offered: usize,
}

impl Default for Outlets {
    fn default() -> Self {
        Self {
            links: Vec::from_iter((0..2 * MAX_NICS).map(|_| Exit::default())),
            unflushed: Vec::new(),
            offered: 0,
            carriers: vec![None; MAX_NICS + MAX_VLANS],
            counts: vec![Counts::default(); MAX_NICS + MAX_VLANS],
        }
    }
}

#[inline]
fn slot(nic: InterfaceId, link: Link) -> usize {
    match link {
        Link::Nic => 2 * nic.0,
        Link::Host => 2 * nic.0 + 1,
        Link::Endpoint(endpoint) => 2 * MAX_NICS + usize::from(endpoint.0),
    }
}

/// Where a frame is being forwarded.
#[derive(Clone, Copy)]
pub(super) struct Lane {
    pub(super) interface: InterfaceId,
    /// The tag that it came with, which keeps its priority.
    pub(super) tag: Option<Tag>,
}

impl Outlets {
    pub(super) fn add(
        &mut self,
        interface: InterfaceId,
        link: Link,
        queues: Vec<Box<dyn Transmit>>,
    ) {
        let slot = slot(interface, link);
        self.links
            .resize_with(self.links.len().max(slot + 1), Exit::default);
        self.links[slot]
            .queues
            .extend(queues.into_iter().map(|queue| Outlet {
                capabilities: queue.capabilities(),
                queue,
                interface,
                unflushed: false,
            }));
    }

    pub(super) fn remove(&mut self, interface: InterfaceId, link: Link) -> Vec<Box<dyn Transmit>> {
        let slot = slot(interface, link);
        self.unflushed.retain(|&(unflushed, _)| unflushed != slot);
        self.links[slot]
            .queues
            .drain(..)
            .map(|outlet| outlet.queue)
            .collect()
    }

    /// The counts of an endpoint, or of a NIC's link.
    #[inline]
    pub(super) fn counts_of(&mut self, nic: InterfaceId, link: Link) -> &mut LinkCounts {
        &mut self.links[slot(nic, link)].counts
    }

    /// Counts a frame that the switch has refused.
    #[inline]
    pub(super) fn refuse(&mut self, lane: Lane, from: Link, reason: Reason) {
        self.counts[lane.interface.0].drop(reason, 1);
        if let Link::Endpoint(_) = from {
            self.counts_of(lane.interface, from).dropped.received += 1;
        }
    }

    /// The interface that a NIC's frame with this tag belongs to.
    pub(super) fn interface_of(&self, nic: InterfaceId, tag: Tag) -> Option<InterfaceId> {
        let vlan = Some(tag.vlan()).filter(|vlan| vlan.id != 0);
        let carries = |carrier: &Option<Carrier>| {
            carrier.is_some_and(|carrier| (carrier.nic, carrier.vlan) == (nic, vlan))
        };
        self.carriers.iter().position(carries).map(InterfaceId)
    }

    /// Enqueues a frame on a link, or drops it: a full link holds up nobody else.
    #[inline]
    pub(super) fn send(&mut self, lane: Lane, to: Link, hash: u32, frame: Frame, pool: &mut Pool) {
        let counts = &mut self.counts[lane.interface.0];
        let found = self.carriers[lane.interface.0].and_then(|carrier| {
            let slot = slot(carrier.nic, to);
            let Exit { queues, counts } = &mut self.links[slot];
            let index = match queues.len() {
                ..=1 => 0,
                len => hash as usize % len,
            };
            counts.dropped.sent += u64::from(queues.is_empty());
            Some((carrier, (slot, index), queues.get_mut(index)?, counts))
        });
        // A NIC that is gone, or a static endpoint to which no program has connected.
        let Some((carrier, place, outlet, own)) = found else {
            counts.drop(Reason::LinkError, 1);
            return pool.recycle(frame);
        };
        // The kernel gets a tag only for a VLAN that it is on, and an endpoint never.
        let tag = match (to, carrier.vlan) {
            (Link::Endpoint(_), _) | (Link::Host, None) => None,
            (_, vlan) => lane.tag.or(vlan.map(Tag::from)),
        };
        let frame = match tag {
            None => frame,
            Some(tag) => match tag.put(frame, pool) {
                Some(tagged) => tagged,
                None => return counts.drop(Reason::TooBig, 1),
            },
        };
        if !mem::replace(&mut outlet.unflushed, true) {
            self.unflushed.push(place);
        }
        outlet.capabilities.mtu = carrier.mtu;
        let enqueue = |frame, pool: &mut Pool| {
            self.offered += 1;
            match outlet.queue.enqueue(frame, pool) {
                Ok(()) => {
                    counts.on(to).sent += 1;
                    own.frames.sent += 1;
                }
                Err(Full(frame)) => {
                    own.dropped.sent += 1;
                    counts.drop(Reason::LinkFull, 1);
                    pool.recycle(frame);
                }
            }
        };
        if let Err(unfit) = offload::fit(frame, outlet.capabilities, pool, enqueue) {
            counts.drop(unfit.into(), 1);
        }
    }

    pub(super) fn flush(&mut self, pool: &mut Pool) {
        self.unflushed.retain(|&(link, index)| {
            let Exit { queues, counts } = &mut self.links[link];
            let outlet = &mut queues[index];
            let flushed = outlet.queue.flush(pool);
            counts.dropped.sent += flushed.lost;
            self.counts[outlet.interface.0].drop(Reason::LinkError, flushed.lost);
            outlet.unflushed = flushed.unfinished;
            flushed.unfinished
        });
    }

    pub(super) fn is_stalled(&self) -> bool {
        !self.unflushed.is_empty()
    }
}
