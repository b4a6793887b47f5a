//! Per-second limits on the switch's own answers, and on the work that endpoints cause.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use super::verdict::OrDrop;
use super::{DropReason, Seconds};

const MAX_ANSWERS_PER_INTERFACE: usize = 10_000;
const MAX_ANSWERS_PER_PEER: usize = 1_000;

/// A counter that restarts each second.
#[derive(Clone, Copy, Debug, Default)]
struct Counter {
    second: Seconds,
    used: usize,
}

impl Counter {
    /// Adds `amount` and returns true, unless that would exceed `limit`.
    fn try_add(&mut self, amount: usize, limit: usize, now: Seconds) -> bool {
        if self.second != now {
            (self.second, self.used) = (now, 0);
        }
        let allowed = self.used + amount <= limit;
        self.used += if allowed { amount } else { 0 };
        allowed
    }
}

/// Work that an endpoint's frame can cause beyond being forwarded once.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// ARP and neighbour discovery, which every stack must read.
    NeighbourMessages,
    /// Flooded copies. Each counts once, and once more for every 128 bytes.
    Copies,
    /// GSO segments smaller than any real path needs.
    TinySegments,
    /// Frames that are held for the host's firewall.
    FirewallQueries,
}

/// The [`Work`] that each user's endpoints have caused in this second.
#[derive(Debug, Default)]
pub(crate) struct UserLimits(BTreeMap<u32, [Counter; 4]>);

impl UserLimits {
    /// Counts `cost` against a user's limit, or fails if that is exceeded. Root has no limit.
    pub(super) fn charge(
        &mut self,
        user: u32,
        work: Work,
        cost: usize,
        now: Seconds,
    ) -> OrDrop<()> {
        let limit = match work {
            Work::NeighbourMessages => 8_192,
            Work::Copies => 1_048_576,
            Work::TinySegments => 32_768,
            Work::FirewallQueries => 65_536,
        };
        let allowed =
            user == 0 || self.0.entry(user).or_default()[work as usize].try_add(cost, limit, now);
        allowed.then_some(()).ok_or(DropReason::RateLimit)
    }

    /// Forgets the users that have caused nothing in this second.
    pub(crate) fn sweep(&mut self, now: Seconds) {
        (self.0).retain(|_, counters| counters.iter().any(|counter| counter.second == now));
    }
}

/// The answers that the switch has sent on one interface in this second.
#[derive(Debug, Default)]
pub(crate) struct AnswerLimit {
    hasher: RandomState,
    total: Counter,
    by_peer: BTreeMap<u8, Counter>,
}

impl AnswerLimit {
    /// Counts an answer to `peer`, or returns false if it must not be sent.
    pub(crate) fn allow(&mut self, peer: IpAddr, now: Seconds) -> bool {
        // Peers share 256 counters, by a keyed hash, so that none can target another peer's counter.
        let bucket = self.by_peer.entry(self.hasher.hash_one(peer) as u8);
        bucket.or_default().try_add(1, MAX_ANSWERS_PER_PEER, now)
            && self.total.try_add(1, MAX_ANSWERS_PER_INTERFACE, now)
    }
}
