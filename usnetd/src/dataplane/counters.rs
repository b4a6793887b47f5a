//! A worker's frame counters, for each interface and each link. Reports add up those of all workers.

use std::iter::zip;

use usnet_control::Traffic;

use crate::switch::{DropReason, Link};

#[derive(Clone, Copy, Debug, Default)]
pub struct InterfaceCounters {
    /// Frames on the NIC link, on the kernel link, and on all endpoints together.
    pub traffic: [Traffic; 3],
    /// Frames that the switch answered itself.
    pub answered: u64,
    drops: [u64; DropReason::ALL.len()],
}

impl InterfaceCounters {
    #[inline]
    pub(super) fn count_drops(&mut self, reason: DropReason, frames: u64) {
        self.drops[reason as usize] += frames;
    }

    #[inline]
    pub(super) fn traffic_on(&mut self, link: Link) -> &mut Traffic {
        &mut self.traffic[match link {
            Link::Nic => 0,
            Link::Kernel => 1,
            Link::Endpoint(_) | Link::Relay => 2,
        }]
    }

    /// The first drop reason whose counter has changed since `before`.
    pub(super) fn dropped_since(&self, before: &Self) -> Option<DropReason> {
        let index = zip(self.drops, before.drops).position(|(now, then)| now != then)?;
        Some(DropReason::ALL[index].0)
    }

    /// The name of every drop reason, with its count.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        zip(DropReason::ALL, self.drops).map(|(&(_, name), count)| (name, count))
    }

    pub(crate) fn merge(mut self, part: Self) -> Self {
        self.answered += part.answered;
        zip(&mut self.traffic, part.traffic).for_each(|(total, part)| add(total, part));
        zip(&mut self.drops, part.drops).for_each(|(total, part)| *total += part);
        self
    }
}

#[derive(Clone, Copy, Default)]
pub struct LinkCounters {
    /// Frames taken from the link, and frames enqueued on it.
    pub frames: Traffic,
    /// Frames from the link that the switch refused, and frames for it that were lost.
    pub dropped: Traffic,
}

impl LinkCounters {
    pub(crate) fn merge(mut self, part: Self) -> Self {
        add(&mut self.frames, part.frames);
        add(&mut self.dropped, part.dropped);
        self
    }
}

fn add(total: &mut Traffic, part: Traffic) {
    total.received += part.received;
    total.sent += part.sent;
}
