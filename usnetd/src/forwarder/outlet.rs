//! The sending side of all links. Each queue is one worker's, and the others reach it by mail.

use usnet_devices::packet::{Tag, Vlan};
use usnet_devices::queue::{Capabilities, Full, Transmit};
use usnet_devices::{Frame, Pool, offload};

use super::counts::{Counts, LinkCounts};
use super::mail::{Errand, Mail, Parcel};
use crate::messages::{MAX_NICS, MAX_VLANS};
use crate::switch::{InterfaceId, Link, Reason};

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

/// One of a link's transmit queues, as one worker has it.
pub(super) enum Way<Queue = Box<dyn Transmit>> {
    /// It is this worker's.
    Own(Queue),
    /// It is that of the worker with this number.
    By(usize),
}

struct Outlet {
    queue: Box<dyn Transmit>,
    capabilities: Capabilities,
    /// Where its losses are counted.
    interface: InterfaceId,
    unflushed: bool,
}

#[derive(Default)]
struct Exit {
    ways: Vec<Way<Outlet>>,
    counts: LinkCounts,
    /// How often its queues have been taken away.
    generation: u32,
}

pub(super) struct Outlets {
    /// Indexed by [`slot`].
    links: Vec<Exit>,
    /// The link and queue of each outlet that needs a flush.
    unflushed: Vec<(usize, usize)>,
    /// By interface, as are the counts.
    pub(super) carriers: [Option<Carrier>; MAX_NICS + MAX_VLANS],
    pub(super) counts: [Counts; MAX_NICS + MAX_VLANS],
    /// The frames offered to any link since this was last cleared.
    pub(super) offered: usize,
    pub(super) mail: Mail,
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
    pub(super) fn new(mail: Mail) -> Self {
        Self {
            links: Vec::from_iter((0..2 * MAX_NICS).map(|_| Exit::default())),
            unflushed: Vec::new(),
            offered: 0,
            carriers: [None; _],
            counts: [Counts::default(); _],
            mail,
        }
    }

    pub(super) fn add(&mut self, interface: InterfaceId, link: Link, ways: Vec<Way>) {
        let slot = slot(interface, link);
        self.links
            .resize_with(self.links.len().max(slot + 1), Exit::default);
        self.links[slot]
            .ways
            .extend(ways.into_iter().map(|way| match way {
                Way::By(worker) => Way::By(worker),
                Way::Own(queue) => Way::Own(Outlet {
                    capabilities: queue.capabilities(),
                    queue,
                    interface,
                    unflushed: false,
                }),
            }));
    }

    pub(super) fn remove(&mut self, interface: InterfaceId, link: Link) -> Vec<Box<dyn Transmit>> {
        let slot = slot(interface, link);
        self.unflushed.retain(|&(unflushed, _)| unflushed != slot);
        let exit = &mut self.links[slot];
        exit.generation = exit.generation.wrapping_add(1);
        let own = exit.ways.drain(..).filter_map(|way| match way {
            Way::Own(outlet) => Some(outlet.queue),
            Way::By(_) => None,
        });
        own.collect()
    }

    /// The counts of an endpoint, or of a NIC's link.
    #[inline]
    pub(super) fn counts_of(&mut self, nic: InterfaceId, link: Link) -> &mut LinkCounts {
        &mut self.links[slot(nic, link)].counts
    }

    /// `None` if this worker does not know the interface or the link.
    pub(super) fn generation(&self, interface: InterfaceId, link: Link) -> Option<u32> {
        let exit = self
            .links
            .get(slot(self.carriers[interface.0]?.nic, link))?;
        Some(exit.generation)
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

    /// Gives a frame to another worker, or drops it if that one is too far behind.
    pub(super) fn post(
        &mut self,
        worker: usize,
        errand: Errand,
        (lane, link): (Lane, Link),
        frame: Frame,
        pool: &mut Pool,
    ) {
        let parcel = Parcel {
            errand,
            lane,
            link,
            generation: self.generation(lane.interface, link).unwrap_or(u32::MAX),
            frame,
        };
        self.offered += 1;
        if let Err(Full(frame)) = self.mail.post(worker, parcel) {
            self.counts[lane.interface.0].drop(Reason::Overrun, 1);
            pool.recycle(frame);
        }
    }

    /// Enqueues a frame on a link, or drops it: a full link holds up nobody else.
    #[inline(always)]
    pub(super) fn send(&mut self, lane: Lane, to: Link, hash: u32, frame: Frame, pool: &mut Pool) {
        let counts = &mut self.counts[lane.interface.0];
        let found = self.carriers[lane.interface.0]
            .as_ref()
            .and_then(|carrier| {
                let slot = slot(carrier.nic, to);
                let Exit { ways, counts, .. } = self.links.get_mut(slot)?;
                let index = match ways.len() {
                    0 => {
                        counts.dropped.sent += 1;
                        return None;
                    }
                    1 => 0,
                    len => (hash % len as u32) as usize,
                };
                Some((carrier, (slot, index), &mut ways[index], counts))
            });
        let (carrier, place, outlet, own) = match found {
            Some((carrier, place, Way::Own(outlet), own)) => (carrier, place, outlet, own),
            Some((.., &mut Way::By(worker), _)) => {
                return self.post(worker, Errand::Send(hash), (lane, to), frame, pool);
            }
            // A NIC that is gone, or a static endpoint to which no program has connected.
            None => {
                counts.drop(Reason::LinkError, 1);
                return pool.recycle(frame);
            }
        };
        if !outlet.unflushed {
            outlet.unflushed = true;
            self.unflushed.push(place);
        }
        // The kernel gets a tag only for a VLAN that it is on, and an endpoint never.
        let tag = match (to, carrier.vlan) {
            (Link::Endpoint(_), _) | (Link::Host, None) => None,
            (_, vlan) => lane.tag.or(vlan.map(Tag::from)),
        };
        let mut capabilities = outlet.capabilities;
        capabilities.mtu = carrier.mtu;
        let mut entry = Entry {
            queue: &mut *outlet.queue,
            to,
            counts,
            own,
            offered: &mut self.offered,
        };
        match tag.is_none() && offload::suits(&frame, capabilities) {
            true => entry.enqueue(frame, pool),
            false => entry.fit(frame, tag, capabilities, pool),
        }
    }

    pub(super) fn flush(&mut self, pool: &mut Pool) {
        self.mail.flush();
        self.unflushed.retain(|&(link, index)| {
            let Exit { ways, counts, .. } = &mut self.links[link];
            let Way::Own(outlet) = &mut ways[index] else {
                return false;
            };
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

/// A queue, and where what enters it is counted.
struct Entry<'a> {
    queue: &'a mut dyn Transmit,
    to: Link,
    counts: &'a mut Counts,
    own: &'a mut LinkCounts,
    offered: &'a mut usize,
}

impl Entry<'_> {
    #[inline(always)]
    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) {
        *self.offered += 1;
        match self.queue.enqueue(frame, pool) {
            Ok(()) => {
                self.counts.on(self.to).sent += 1;
                self.own.frames.sent += 1;
            }
            Err(Full(frame)) => {
                self.own.dropped.sent += 1;
                self.counts.drop(Reason::LinkFull, 1);
                pool.recycle(frame);
            }
        }
    }

    #[inline(never)]
    fn fit(mut self, frame: Frame, tag: Option<Tag>, link: Capabilities, pool: &mut Pool) {
        let frame = match tag {
            Some(tag) => tag.put(frame, pool),
            None => Some(frame),
        };
        let fitted = frame
            .map(|frame| offload::fit(frame, link, pool, |piece, pool| self.enqueue(piece, pool)));
        if let Err(reason) = fitted.map_or(Err(Reason::TooBig), |outcome| Ok(outcome?)) {
            self.counts.drop(reason, 1);
        }
    }
}
