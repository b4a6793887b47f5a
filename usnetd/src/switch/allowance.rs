//! Limits on how often something happens in a second.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use super::Seconds;

/// The most answers in a second on one interface, and to one peer.
const ANSWERS: usize = 10_000;
const ANSWERS_EACH: usize = 1_000;
/// Peers are counted in this many groups, by a hash that they cannot aim at.
const GROUPS: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
struct Allowance {
    second: Seconds,
    used: usize,
}

impl Allowance {
    /// Counts `amount`, unless that would make more than `most` in this second.
    fn take(&mut self, amount: usize, most: usize, now: Seconds) -> bool {
        if self.second != now {
            (self.second, self.used) = (now, 0);
        }
        let allowed = self.used + amount <= most;
        self.used += if allowed { amount } else { 0 };
        allowed
    }
}

/// The ways in which one frame makes much work.
#[derive(Clone, Copy)]
pub(super) enum Extra {
    /// Messages about neighbours, which every stack must read.
    Neighbours,
    /// Copies for other stacks, each counted once and again for every 128 bytes.
    Copies,
    /// Segments of a size that hardly any path needs.
    TinySegments,
    /// Frames that are held back for the host's firewall.
    Questions,
}

/// What one user's endpoints have caused.
#[derive(Debug, Default)]
pub(super) struct Extras([Allowance; 4]);

impl Extras {
    pub(super) fn take(&mut self, extra: Extra, amount: usize, now: Seconds) -> bool {
        let most = match extra {
            Extra::Neighbours => 8_192,
            Extra::Copies => 1_048_576,
            Extra::TinySegments => 32_768,
            Extra::Questions => 65_536,
        };
        self.0[extra as usize].take(amount, most, now)
    }

    pub(super) fn counts(&self, now: Seconds) -> bool {
        self.0.iter().any(|allowance| allowance.second == now)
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
        self.each[group].take(1, ANSWERS_EACH, now) && self.all.take(1, ANSWERS, now)
    }
}
