//! Holds frames while the supervisor makes a [`Lookup`] for them.

use std::collections::{BTreeMap, VecDeque};

use usnet_packet::Frame;

use crate::dataplane::meta::LinkRef;
use crate::switch::Lookup;

/// With this many frames held, a further one is treated as if its lookup had found nothing. Any peer can
/// cause socket lookups, so those get only a part.
const MAX_FRAMES: usize = 1024;
const MAX_FRAMES_FOR_SOCKETS: usize = 64;

#[derive(Default)]
pub(crate) struct Lookups {
    waiting: BTreeMap<Lookup, Vec<(LinkRef, Frame)>>,
    /// The frames whose lookup has ended.
    ready: VecDeque<(LinkRef, Frame)>,
    count: usize,
}

impl Lookups {
    /// Returns whether the supervisor has yet to be asked.
    pub(super) fn hold(&mut self, lookup: Lookup, origin: LinkRef, frame: Frame) -> bool {
        self.count += 1;
        let limit = match lookup {
            Lookup::Socket(_) => MAX_FRAMES_FOR_SOCKETS,
            Lookup::Route(_) => MAX_FRAMES,
        };
        if self.count > limit {
            self.ready.push_back((origin, frame));
            return false;
        }
        let frames = self.waiting.entry(lookup).or_default();
        frames.push((origin, frame));
        frames.len() == 1
    }

    pub(super) fn finish(&mut self, lookup: Lookup) {
        self.ready
            .extend(self.waiting.remove(&lookup).into_iter().flatten());
    }

    #[inline]
    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(crate) fn next_ready(&mut self) -> Option<(LinkRef, Frame)> {
        self.ready.pop_front().inspect(|_| self.count -= 1)
    }
}
