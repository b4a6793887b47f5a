//! The sending side of all links. Each queue is one worker's, and the others reach it by mail.

use std::vec::Drain;

use usnet_devices::queue::{Full, Transmit};
use usnet_packet::Capabilities;
use usnet_packet::{Frame, Offload, Pool, offload};
use usnet_packet::{Tag, Vlan};

use super::counts::{Counts, LinkCounts};
use super::mail::Mail;
use super::sack::{Errand, Label};
use crate::config::MAX_NICS;
use crate::ipc::MAX_VLANS;
use crate::switch::{DropReason, InterfaceId, Link};

/// How an interface's frames travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carrier {
    /// The NIC whose links they use. Only the first 16 interfaces are NICs.
    pub nic: InterfaceId,
    /// What they are tagged with there.
    pub vlan: Option<Vlan>,
    /// The index by which the kernel knows the interface.
    pub index: u32,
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
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Lane {
    pub(super) interface: InterfaceId,
    /// The tag that it came with, which keeps its priority.
    pub(super) tag: Option<Tag>,
}

/// Where a frame goes that has been judged: its link, and the hash that picks a queue.
pub(super) type Hop = (Link, u32);

/// Why a frame cannot enter a queue here.
enum Detour {
    /// The queue with this number is that worker's.
    By(u32, usize),
    /// A NIC that is gone, or a static endpoint to which no program has connected.
    Nowhere,
}

/// The queue that a hash comes to.
#[inline]
fn pick(hash: u32, queues: usize) -> usize {
    match queues {
        0 | 1 => 0,
        _ => (hash % queues as u32) as usize,
    }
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

    /// The kernel's index for an interface, or zero if that is gone.
    pub(super) fn index_of(&self, interface: InterfaceId) -> u32 {
        self.carriers[interface.0].map_or(0, |carrier| carrier.index)
    }

    /// Counts a frame that the switch has refused.
    #[inline]
    pub(super) fn refuse(&mut self, lane: Lane, from: Link, reason: DropReason) {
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

    #[inline]
    pub(super) fn label(&self, errand: Errand, lane: Lane, link: Link) -> Label {
        Label {
            errand,
            lane,
            link,
            generation: self.generation(lane.interface, link).unwrap_or(u32::MAX),
        }
    }

    /// Gives a frame to another worker, or drops it if that one is too far behind.
    #[inline(always)]
    pub(super) fn post(&mut self, worker: usize, label: Label, frame: Frame, pool: &mut Pool) {
        // The other worker may have to cut it.
        self.offered += match frame.offload {
            Offload::Segments(_, size) => frame.len().div_ceil(size.get().into()),
            _ => 1,
        };
        if self.mail.has_room(worker, label.errand) {
            self.mail.post(worker, label, frame, pool);
        } else {
            self.counts[label.lane.interface.0].drop(DropReason::Overrun, 1);
            pool.recycle(frame);
        }
    }

    /// Enqueues a frame on a link, or drops it: a full link holds up nobody else.
    pub(super) fn send(&mut self, lane: Lane, to: Link, hash: u32, frame: Frame, pool: &mut Pool) {
        match self.entry(lane, to, hash) {
            Ok(mut entry) if entry.suits(&frame) => entry.enqueue(frame, pool),
            Ok(entry) => entry.fit(frame, pool),
            Err(Detour::By(queue, worker)) => self.post(
                worker,
                self.label(Errand::Send(queue), lane, to),
                frame,
                pool,
            ),
            Err(Detour::Nowhere) => {
                let nic = self.carriers[lane.interface.0].map(|carrier| carrier.nic);
                if let Some(exit) = nic.and_then(|nic| self.links.get_mut(slot(nic, to))) {
                    exit.counts.dropped.sent += 1;
                }
                self.counts[lane.interface.0].drop(DropReason::LinkError, 1);
                pool.recycle(frame);
            }
        }
    }

    /// Takes a frame for each hop. Those in a row that are for one queue enter it together.
    #[inline]
    pub(super) fn send_all(
        &mut self,
        lane: Lane,
        mut hops: &[Hop],
        frames: &mut Drain<'_, Frame>,
        pool: &mut Pool,
    ) {
        while let &[(to, hash), ref rest @ ..] = hops {
            if let Ok(mut entry) = self.entry(lane, to, hash)
                && let count @ 1.. = entry.run_len(hops, frames.as_slice())
            {
                entry.enqueue_many(frames, count, pool);
                hops = &hops[count..];
                continue;
            }
            let Some(frame) = frames.next() else { return };
            self.send(lane, to, hash, frame, pool);
            hops = rest;
        }
    }

    #[inline(always)]
    fn entry(&mut self, lane: Lane, to: Link, hash: u32) -> Result<Entry<'_>, Detour> {
        let carrier = self.carriers[lane.interface.0].ok_or(Detour::Nowhere)?;
        let slot = slot(carrier.nic, to);
        let Exit { ways, counts, .. } = self.links.get_mut(slot).ok_or(Detour::Nowhere)?;
        let (index, queues) = (pick(hash, ways.len()), ways.len());
        let outlet = match ways.get_mut(index).ok_or(Detour::Nowhere)? {
            Way::Own(outlet) => outlet,
            Way::By(worker) => return Err(Detour::By(index as u32, *worker)),
        };
        if !outlet.unflushed {
            outlet.unflushed = true;
            self.unflushed.push((slot, index));
        }
        let mut capabilities = outlet.capabilities;
        capabilities.mtu = carrier.mtu;
        Ok(Entry {
            queue: &mut *outlet.queue,
            to,
            place: (index, queues),
            capabilities,
            // The kernel gets a tag only for a VLAN that it is on, and an endpoint never.
            tag: match (to, carrier.vlan) {
                (Link::Endpoint(_), _) | (Link::Host, None) => None,
                (_, vlan) => lane.tag.or(vlan.map(Tag::from)),
            },
            counts: &mut self.counts[lane.interface.0],
            own: counts,
            offered: &mut self.offered,
        })
    }

    pub(super) fn flush(&mut self, pool: &mut Pool) {
        self.mail.flush();
        // Endpoints first, so that they can work while we are in the NIC's system call.
        self.unflushed.sort_unstable_by(|a, b| b.cmp(a));
        self.unflushed.retain(|&(link, index)| {
            let Exit { ways, counts, .. } = &mut self.links[link];
            let Way::Own(outlet) = &mut ways[index] else {
                return false;
            };
            let flushed = outlet.queue.flush(pool);
            counts.dropped.sent += flushed.lost;
            self.counts[outlet.interface.0].drop(DropReason::LinkError, flushed.lost);
            outlet.unflushed = flushed.unfinished;
            flushed.unfinished
        });
    }

    pub(super) fn is_stalled(&self) -> bool {
        !self.unflushed.is_empty()
    }
}

/// A queue, what its frames must look like, and where they are counted.
struct Entry<'a> {
    queue: &'a mut dyn Transmit,
    to: Link,
    /// Which of the link's queues it is, of how many.
    place: (usize, usize),
    capabilities: Capabilities,
    tag: Option<Tag>,
    counts: &'a mut Counts,
    own: &'a mut LinkCounts,
    offered: &'a mut usize,
}

impl Entry<'_> {
    #[inline(always)]
    fn suits(&self, frame: &Frame) -> bool {
        self.tag.is_none() && offload::suits(frame, self.capabilities)
    }

    /// How many frames in a row are for this queue, and can enter it as they are.
    #[inline(always)]
    fn run_len(&self, hops: &[Hop], frames: &[Frame]) -> usize {
        let (index, queues) = self.place;
        let is_here = |(to, hash)| to == self.to && pick(hash, queues) == index;
        let pairs = hops.iter().zip(frames);
        pairs
            .take_while(|&(&hop, frame)| is_here(hop) && self.suits(frame))
            .count()
    }

    #[inline(always)]
    fn count(&mut self, offered: usize, entered: usize) {
        let (sent, refused) = (entered as u64, (offered - entered) as u64);
        *self.offered += offered;
        self.counts.on(self.to).sent += sent;
        self.own.frames.sent += sent;
        self.own.dropped.sent += refused;
        self.counts.drop(DropReason::LinkFull, refused);
    }

    #[inline(always)]
    fn enqueue_many(&mut self, frames: &mut Drain<'_, Frame>, count: usize, pool: &mut Pool) {
        let entered = self.queue.enqueue_many(frames, count, pool);
        self.count(count, entered);
    }

    #[inline(always)]
    fn enqueue(&mut self, frame: Frame, pool: &mut Pool) {
        let result = self.queue.enqueue(frame, pool);
        self.count(1, result.is_ok().into());
        result.unwrap_or_else(|Full(frame)| pool.recycle(frame));
    }

    #[inline(never)]
    fn fit(mut self, frame: Frame, pool: &mut Pool) {
        let frame = match self.tag {
            Some(tag) => tag.put(frame, pool),
            None => Some(frame),
        };
        let link = self.capabilities;
        let fitted = frame
            .map(|frame| offload::fit(frame, link, pool, |piece, pool| self.enqueue(piece, pool)));
        if let Err(reason) = fitted.map_or(Err(DropReason::TooBig), |outcome| Ok(outcome?)) {
            self.counts.drop(reason, 1);
        }
    }
}
