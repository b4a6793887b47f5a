//! The neighbour cache of one interface, and the frames that wait for address resolution. Its answers
//! come from the kernel's table where the kernel is on the link, and otherwise from our own ARP.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use smoltcp::time::{Duration, Instant};
use usnet_packet::host::NextHop;
use usnet_packet::{Frame, Mac, Pool, Tuple};

const MAX_RESOLVED: usize = 4096;
const MAX_PENDING: usize = 1024;
/// The most bytes of buffers that wait for one neighbour, and for all.
const MAX_QUEUED_EACH: usize = 2 << 20;
const MAX_QUEUED: usize = 8 << 20;
// From RFC 4861 §10. They are used for ARP too.
pub(super) const REACHABLE_TIME: Duration = Duration::from_secs(30);
pub(super) const RETRANS_TIMER: Duration = Duration::from_secs(1);

/// An address that is being resolved.
struct Resolution {
    /// The source address of the solicitations.
    source: IpAddr,
    solicitations: u8,
    deadline: Instant,
    frames: Vec<(Tuple, Frame)>,
    queued_bytes: usize,
}

/// Only solicited addresses are learned, so a peer cannot fill the cache. When too many are
/// pending, the one with the earliest deadline is dropped.
#[derive(Default)]
pub(super) struct Neighbours {
    /// Each with the time at which it goes stale.
    resolved: BTreeMap<NextHop, (Mac, Instant)>,
    pending: BTreeMap<NextHop, Resolution>,
    timers: BTreeSet<(Instant, NextHop)>,
    queued_bytes: usize,
}

/// What an expired timer calls for.
pub(super) enum Expired {
    /// Another solicitation, from this source address for this next hop.
    Solicit(IpAddr, NextHop),
    /// The next hop of these flows has not answered.
    Unreachable(Vec<Tuple>),
}

/// Removes the entry that expires first, if the cache has more than `max`.
pub(super) fn evict_oldest<K: Copy + Ord, T>(cache: &mut BTreeMap<K, (T, Instant)>, max: usize) {
    if cache.len() > max
        && let Some((&oldest, _)) = cache.iter().min_by_key(|(_, (_, expiry))| expiry)
    {
        cache.remove(&oldest);
    }
}

impl Neighbours {
    /// The Ethernet address of `hop`, even if it is stale, and whether the caller must solicit it.
    pub(super) fn resolve(
        &mut self,
        now: Instant,
        hop: NextHop,
        source: IpAddr,
        pool: &mut Pool,
    ) -> (Option<Mac>, bool) {
        let entry = self.resolved.get(&hop).copied();
        let must_solicit =
            entry.is_none_or(|(_, stale_at)| now >= stale_at) && !self.pending.contains_key(&hop);
        if must_solicit {
            if self.pending.len() == MAX_PENDING {
                self.evict(pool);
            }
            let pending = Resolution {
                source,
                solicitations: 1,
                deadline: now + RETRANS_TIMER,
                frames: Vec::new(),
                queued_bytes: 0,
            };
            self.timers.insert((pending.deadline, hop));
            self.pending.insert(hop, pending);
        }
        (entry.map(|(mac, _)| mac), must_solicit)
    }

    /// Makes the next frame for `hop` trigger a solicitation, unless `hop` has only just answered.
    pub(super) fn mark_stale(&mut self, now: Instant, hop: NextHop) {
        if let Some((_, stale_at)) = self.resolved.get_mut(&hop)
            && *stale_at + RETRANS_TIMER <= now + REACHABLE_TIME
        {
            *stale_at = now;
        }
    }

    /// Keeps a frame of the flow `tuple` until `hop` is resolved, if there is room.
    pub(super) fn enqueue(&mut self, hop: NextHop, tuple: Tuple, frame: Frame, pool: &mut Pool) {
        let size = frame.capacity();
        match self.pending.get_mut(&hop) {
            Some(pending) if pending.queued_bytes + size <= MAX_QUEUED_EACH => {
                pending.frames.push((tuple, frame));
                pending.queued_bytes += size;
                self.queued_bytes += size;
            }
            _ => pool.recycle(frame),
        }
        while self.queued_bytes > MAX_QUEUED {
            self.evict(pool);
        }
    }

    /// The flows of the queued frames.
    pub(super) fn queued(&self) -> impl Iterator<Item = &Tuple> {
        let frames = self.pending.values().flat_map(|pending| &pending.frames);
        frames.map(|(tuple, _)| tuple)
    }

    fn evict(&mut self, pool: &mut Pool) {
        if let Some(&(_, hop)) = self.timers.first() {
            self.give_up(hop, pool);
        }
    }

    /// Forgets the Ethernet address of `hop`. Its frames keep waiting.
    pub(super) fn forget(&mut self, hop: NextHop) {
        self.resolved.remove(&hop);
    }

    pub(super) fn forget_all(&mut self) {
        self.resolved.clear();
    }

    pub(super) fn mac_of(&self, hop: NextHop) -> Option<Mac> {
        self.resolved.get(&hop).map(|it| it.0)
    }

    pub(super) fn is_pending(&self, hop: NextHop) -> bool {
        self.pending.contains_key(&hop)
    }

    /// Forgets `hop`, drops its frames, and returns their flows.
    pub(super) fn give_up(&mut self, hop: NextHop, pool: &mut Pool) -> Vec<Tuple> {
        self.forget(hop);
        let (tuples, frames): (_, Vec<_>) = self.take_pending(hop).into_iter().flatten().unzip();
        frames.into_iter().for_each(|frame| pool.recycle(frame));
        tuples
    }

    fn take_pending(&mut self, hop: NextHop) -> Option<Vec<(Tuple, Frame)>> {
        let pending = self.pending.remove(&hop)?;
        self.timers.remove(&(pending.deadline, hop));
        self.queued_bytes -= pending.queued_bytes;
        Some(pending.frames)
    }

    /// Records a neighbour's Ethernet address, and returns the frames that were waiting for it.
    pub(super) fn learn(
        &mut self,
        hop: NextHop,
        mac: Mac,
        stale_at: Instant,
    ) -> Vec<(Tuple, Frame)> {
        let frames = self.take_pending(hop);
        if frames.is_some() || self.resolved.contains_key(&hop) {
            self.resolved.insert(hop, (mac, stale_at));
            evict_oldest(&mut self.resolved, MAX_RESOLVED);
        }
        frames.unwrap_or_default()
    }

    /// Handles one expired timer. Without `max_solicitations`, they are lost and so not counted.
    pub(super) fn pop_expired(
        &mut self,
        now: Instant,
        max_solicitations: Option<u8>,
        pool: &mut Pool,
    ) -> Option<Expired> {
        let &(deadline, hop) = self.timers.first().filter(|timer| timer.0 <= now)?;
        let pending = self.pending.get_mut(&hop)?;
        if max_solicitations.is_none() {
            pending.solicitations = 0;
        } else if Some(pending.solicitations) == max_solicitations {
            return Some(Expired::Unreachable(self.give_up(hop, pool)));
        }
        pending.solicitations += 1;
        pending.deadline = now + RETRANS_TIMER;
        self.timers.remove(&(deadline, hop));
        self.timers.insert((pending.deadline, hop));
        Some(Expired::Solicit(pending.source, hop))
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }
}
