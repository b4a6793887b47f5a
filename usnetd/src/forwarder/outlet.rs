//! The sending side of one interface's links, and the count of what was sent and dropped.

use std::mem;

use usnet_devices::control::Traffic;
use usnet_devices::queue::{Capabilities, Full, Transmit};
use usnet_devices::{Frame, Pool, offload};

use crate::switch::{Link, Reason};

/// Dropped frames, by reason.
#[derive(Debug, Default)]
pub struct Drops([u64; Reason::ALL.len()]);

impl Drops {
    #[inline]
    pub(super) fn count(&mut self, reason: Reason, frames: u64) {
        self.0[reason as usize] += frames;
    }

    /// The name and count of every reason.
    pub fn by_name(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Reason::ALL
            .iter()
            .map(|&(reason, name)| (name, self.0[reason as usize]))
    }
}

struct Outlet {
    queue: Box<dyn Transmit>,
    capabilities: Capabilities,
    unflushed: bool,
}

#[derive(Default)]
pub(super) struct Outlets {
    /// Each link's queues, indexed by [`slot`].
    links: Vec<Vec<Outlet>>,
    /// The link and queue of each outlet that needs a flush.
    unflushed: Vec<(usize, usize)>,
    traffic: [Traffic; 3],
    pub(super) drops: Drops,
}

#[inline]
fn slot(link: Link) -> usize {
    match link {
        Link::Nic => 0,
        Link::Host => 1,
        Link::Endpoint(endpoint) => 2 + usize::from(endpoint.0),
    }
}

impl Outlets {
    pub(super) fn add(&mut self, link: Link, queues: Vec<Box<dyn Transmit>>) {
        self.links
            .resize_with(self.links.len().max(slot(link) + 1), Vec::new);
        let outlet = |queue: Box<dyn Transmit>| Outlet {
            capabilities: queue.capabilities(),
            queue,
            unflushed: false,
        };
        self.links[slot(link)] = queues.into_iter().map(outlet).collect();
    }

    pub(super) fn remove(&mut self, link: Link) -> Vec<Box<dyn Transmit>> {
        self.unflushed
            .retain(|&(unflushed, _)| unflushed != slot(link));
        self.links[slot(link)]
            .drain(..)
            .map(|outlet| outlet.queue)
            .collect()
    }

    /// Enqueues a frame on an attached link, or drops it: a full link holds up nobody else.
    #[inline]
    pub(super) fn send(&mut self, to: Link, hash: u32, frame: Frame, pool: &mut Pool) {
        let queues = &mut self.links[slot(to)];
        let index = if queues.len() <= 1 {
            0
        } else {
            hash as usize % queues.len()
        };
        let Some(outlet) = queues.get_mut(index) else {
            // A static endpoint to which no program has connected.
            self.drops.count(Reason::LinkError, 1);
            return pool.recycle(frame);
        };
        if !mem::replace(&mut outlet.unflushed, true) {
            self.unflushed.push((slot(to), index));
        }
        let (traffic, drops) = (&mut self.traffic[slot(to).min(2)], &mut self.drops);
        let fitted = offload::fit(frame, outlet.capabilities, pool, |frame, pool| match outlet
            .queue
            .enqueue(frame, pool)
        {
            Ok(()) => traffic.sent += 1,
            Err(Full(frame)) => {
                drops.count(Reason::LinkFull, 1);
                pool.recycle(frame);
            }
        });
        if let Err(unfit) = fitted {
            drops.count(unfit.into(), 1);
        }
    }

    pub(super) fn flush(&mut self, pool: &mut Pool) {
        self.unflushed.retain(|&(link, index)| {
            let outlet = &mut self.links[link][index];
            let flushed = outlet.queue.flush(pool);
            self.drops.count(Reason::LinkError, flushed.lost);
            outlet.unflushed = flushed.unfinished;
            flushed.unfinished
        });
    }

    pub(super) fn is_stalled(&self) -> bool {
        !self.unflushed.is_empty()
    }

    pub(super) fn traffic(&mut self, link: Link) -> &mut Traffic {
        &mut self.traffic[slot(link).min(2)]
    }

    pub(super) fn totals(&self) -> [Traffic; 3] {
        self.traffic
    }
}
