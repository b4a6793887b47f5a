//! A worker's frame counters, for each interface and each link. Reports add up those of all workers.

use std::iter::{Sum, zip};

use usnet_control::Traffic;

use crate::switch::{DropReason, Link};

/// The counters of one interface.
#[derive(Clone, Copy, Debug, Default)]
pub struct InterfaceCounters {
    /// Frames on the NIC link, on the host link, and on all endpoints together.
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
            Link::Host => 1,
            Link::Endpoint(_) => 2,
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
}

/// The counters of one link.
#[derive(Clone, Copy, Default)]
pub struct LinkCounters {
    /// Frames taken from the link, and frames enqueued on it.
    pub frames: Traffic,
    /// Frames from the link that the switch refused, and frames for it that were lost.
    pub dropped: Traffic,
}

fn add(total: &mut Traffic, part: Traffic) {
    total.received += part.received;
    total.sent += part.sent;
}

impl Sum for InterfaceCounters {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut total, part| {
            total.answered += part.answered;
            zip(&mut total.traffic, part.traffic).for_each(|(total, part)| add(total, part));
            zip(&mut total.drops, part.drops).for_each(|(total, part)| *total += part);
            total
        })
    }
}

impl Sum for LinkCounters {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut total, part| {
            add(&mut total.frames, part.frames);
            add(&mut total.dropped, part.dropped);
            total
        })
    }
}
