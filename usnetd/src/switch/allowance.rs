//! Limits on how often something happens in a second.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use super::Seconds;

/// The most answers in a second on one interface, and to one peer.
const ANSWERS: u32 = 10_000;
const ANSWERS_EACH: u32 = 1_000;
/// Peers are counted in this many groups, by a hash that they cannot aim at.
const GROUPS: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Allowance {
    second: Seconds,
    used: u32,
}

impl Allowance {
    /// Counts one, unless there have been `most` in this second.
    pub(super) fn take(&mut self, most: u32, now: Seconds) -> bool {
        if self.second != now {
            (self.second, self.used) = (now, 0);
        }
        let allowed = self.used < most;
        self.used += u32::from(allowed);
        allowed
    }
}

#[derive(Debug)]
pub(super) struct Answers {
    key: RandomState,
    all: Allowance,
    each: Vec<Allowance>,
}

impl Default for Answers {
    fn default() -> Self {
        Self {
            key: RandomState::new(),
            all: Allowance::default(),
            each: vec![Allowance::default(); GROUPS],
        }
    }
}

impl Answers {
    pub(super) fn take(&mut self, peer: IpAddr, now: Seconds) -> bool {
        let group = self.key.hash_one(peer) as usize % GROUPS;
        self.each[group].take(ANSWERS_EACH, now) && self.all.take(ANSWERS, now)
    }
}
