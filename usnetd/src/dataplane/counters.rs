//! The count of what was sent and dropped, on each interface and each link.

use std::iter::Sum;

use usnet_control::Traffic;

use crate::switch::{DropReason, Link};

/// What has become of one interface's frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// On the NIC link, the host link, and all endpoints together.
    pub traffic: [Traffic; 3],
    /// Those that the switch answered itself.
    pub answered: u64,
    drops: [u64; DropReason::ALL.len()],
}

impl Counts {
    #[inline]
    pub(super) fn drop(&mut self, reason: DropReason, frames: u64) {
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
    pub(super) fn dropped_since(&self, before: &Self) -> Option<DropReason> {
        let mut reasons = DropReason::ALL.iter().map(|&(reason, _)| reason);
        reasons.find(|&reason| self.drops[reason as usize] != before.drops[reason as usize])
    }

    /// The name of every reason, and how many frames were dropped for it.
    pub fn drops(&self) -> impl Iterator<Item = (&'static str, u64)> {
        DropReason::ALL
            .iter()
            .map(|&(reason, name)| (name, self.drops[reason as usize]))
    }
}

/// What has become of one link's frames.
#[derive(Clone, Copy, Default)]
pub(super) struct LinkCounts {
    pub(super) frames: Traffic,
    pub(super) dropped: Traffic,
}

fn add(total: &mut Traffic, part: Traffic) {
    total.received += part.received;
    total.sent += part.sent;
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut all, part| {
            all.answered += part.answered;
            (all.traffic.iter_mut().zip(part.traffic)).for_each(|(all, part)| add(all, part));
            (all.drops.iter_mut().zip(part.drops)).for_each(|(all, part)| *all += part);
            all
        })
    }
}

impl Sum for LinkCounts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut all, part| {
            add(&mut all.frames, part.frames);
            add(&mut all.dropped, part.dropped);
            all
        })
    }
}
