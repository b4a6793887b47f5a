//! Reassembles IP fragments, with limits on memory and time.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU16;

use crate::wire::ip::rewrite_header;
use crate::{DatagramId, ETHERNET_HEADER_LEN, Fragment, Frame, Offload, Pool, ip_header_len};

/// How long an incomplete datagram is kept, as Linux's `ipfrag_time`.
const TIMEOUT_SECS: u32 = 30;
/// The most fragments of one datagram. The longest needs 119 at IPv4's minimum of 576 bytes.
const MAX_FRAGMENTS: usize = 128;
/// The memory charged for bookkeeping, including the allocator's overhead.
const DATAGRAM_COST: usize = 512;
const FRAGMENT_COST: usize = 96;

/// The outcome of [`Reassembly::add`].
#[derive(Debug)]
pub enum ReassemblyOutcome {
    /// The datagram is still incomplete.
    Waiting,
    /// The datagram is complete. It has no IPv4 options or IPv6 headers from before the fragment
    /// header, and has a new identification in case it must be fragmented again.
    Whole(Frame),
    /// The fragment overlaps or contradicts another, so the whole datagram is discarded (RFC 5722).
    Refused,
}

/// An incomplete datagram.
#[derive(Debug, Default)]
struct PartialDatagram {
    /// The first fragment's Ethernet header and fixed IP header, and the payload's protocol.
    first: Option<(Vec<u8>, u8)>,
    /// Each fragment's offset and payload, sorted by offset.
    fragments: Vec<(usize, Box<[u8]>)>,
    received: usize,
    /// The payload's total length, known once the last fragment has arrived.
    len: Option<usize>,
    /// The length of the largest fragment, with its IP header.
    largest: usize,
    congested: bool,
    /// The datagram's key in [`Reassembly::deadlines`].
    deadline: (u32, u64),
}

impl PartialDatagram {
    fn cost(&self) -> usize {
        DATAGRAM_COST + self.fragments.len() * FRAGMENT_COST + self.received
    }

    /// Returns `false` if the fragment contradicts the earlier ones.
    fn add(&mut self, fragment: &Fragment, frame: &[u8]) -> bool {
        let (bytes, source) = (&frame[fragment.payload()], fragment.datagram.source);
        let start = usize::from(fragment.offset);
        let end = start + bytes.len();
        let index = self.fragments.partition_point(|it| it.0 < start);
        let (before, after) = self.fragments.split_at(index);
        let end_of = |(offset, bytes): &(usize, Box<[u8]>)| offset + bytes.len();
        // An exact duplicate is normal, and is ignored (RFC 8200 §4.5).
        if matches!(after, [(offset, known), ..] if *offset == start && **known == *bytes) {
            return true;
        }
        let has_valid_end = match fragment.more {
            true => bytes.len().is_multiple_of(8) && self.len.is_none_or(|len| end < len),
            false => self.len.is_none() && after.is_empty(),
        };
        let max_len = 0xffff - if source.is_ipv4() { 20 } else { 0 };
        if !has_valid_end
            || bytes.is_empty()
            || end > max_len
            || self.fragments.len() == MAX_FRAGMENTS
            || before.last().is_some_and(|it| end_of(it) > start)
            || after.first().is_some_and(|&(offset, _)| offset < end)
        {
            return false;
        }
        self.fragments.insert(index, (start, bytes.into()));
        self.received += bytes.len();
        self.len = self.len.or((!fragment.more).then_some(end));
        self.largest = (self.largest).max(fragment.payload().end - ETHERNET_HEADER_LEN);
        let mark = congestion_mark(source.is_ipv4());
        self.congested |= frame[ECN] & mark == mark;
        if start == 0 {
            let head = &frame[..ETHERNET_HEADER_LEN + ip_header_len(source)];
            self.first = Some((head.into(), fragment.protocol));
        }
        true
    }

    fn join(self, ipv4: bool, identification: u32, pool: &mut Pool) -> Option<Frame> {
        let (head, protocol) = self.first?;
        let mut frame = pool.take(head.len() + self.received);
        frame[..head.len()].copy_from_slice(&head);
        for (offset, bytes) in &self.fragments {
            frame[head.len() + offset..][..bytes.len()].copy_from_slice(bytes);
        }
        // If any fragment has ECN's CE mark, so does the datagram (RFC 3168 §5.3).
        if self.congested {
            frame[ECN] |= congestion_mark(ipv4);
        }
        let packet = &mut frame[ETHERNET_HEADER_LEN..];
        rewrite_header(packet, protocol, identification as u16, 0);
        frame.offload = Offload::Reassembled {
            size: NonZeroU16::new(self.largest.min(0xffff) as u16),
            identification,
        };
        Some(frame)
    }
}

/// The byte of a frame that holds the ECN field, in both IP versions.
const ECN: usize = ETHERNET_HEADER_LEN + 1;

fn congestion_mark(ipv4: bool) -> u8 {
    if ipv4 { 0x03 } else { 0x30 }
}

/// The incomplete datagrams. When memory runs out, the oldest is discarded. The tables are B-trees,
/// so a peer cannot slow them down with hash collisions.
#[derive(Debug, Default)]
pub struct Reassembly {
    /// Keyed by link too, so that fragments from different links never mix.
    partials: BTreeMap<(u16, DatagramId), PartialDatagram>,
    /// The keys of `partials`, ordered by expiry time and then by arrival.
    deadlines: BTreeMap<(u32, u64), (u16, DatagramId)>,
    arrivals: u64,
    /// Counts reassembled datagrams. A datagram's new IP identification is this count plus a keyed
    /// hash of its destination, so that one receiver cannot predict another's (RFC 7739 §5.3).
    completed: u32,
    key: RandomState,
    max_memory: usize,
    cost: usize,
    /// The number of discarded fragments, by link.
    abandoned: BTreeMap<u16, u64>,
}

impl Reassembly {
    /// A table that uses at most about `max_memory` bytes.
    pub fn new(max_memory: usize) -> Self {
        Self {
            max_memory,
            ..Self::default()
        }
    }

    /// Copies in the fragment that was parsed from `frame`. `now` is in seconds.
    pub fn add(
        &mut self,
        link: u16,
        fragment: &Fragment,
        frame: &[u8],
        now: u32,
        pool: &mut Pool,
    ) -> ReassemblyOutcome {
        self.expire(now);
        let key = (link, fragment.datagram);
        // An atomic fragment is not combined with any others (RFC 6946 §4).
        let is_atomic = fragment.offset == 0 && !fragment.more;
        let known = (!is_atomic).then(|| self.remove(&key)).flatten();
        let mut partial = known.unwrap_or_else(|| {
            self.arrivals += 1;
            PartialDatagram {
                deadline: (now.saturating_add(TIMEOUT_SECS), self.arrivals),
                ..PartialDatagram::default()
            }
        });
        if !partial.add(fragment, frame) {
            *self.abandoned.entry(link).or_default() += partial.fragments.len() as u64;
            return ReassemblyOutcome::Refused;
        }
        if partial.len == Some(partial.received) {
            self.completed = self.completed.wrapping_add(1);
            let to = fragment.datagram.destination;
            let identification = self.completed.wrapping_add(self.key.hash_one(to) as u32);
            return partial
                .join(to.is_ipv4(), identification, pool)
                .map_or(ReassemblyOutcome::Refused, ReassemblyOutcome::Whole);
        }
        self.cost += partial.cost();
        self.deadlines.insert(partial.deadline, key);
        self.partials.insert(key, partial);
        self.expire(now);
        ReassemblyOutcome::Waiting
    }

    fn remove(&mut self, key: &(u16, DatagramId)) -> Option<PartialDatagram> {
        let partial = self.partials.remove(key)?;
        self.deadlines.remove(&partial.deadline);
        self.cost -= partial.cost();
        Some(partial)
    }

    /// Discards the datagrams that have timed out, and the oldest while memory is over the limit.
    pub fn expire(&mut self, now: u32) {
        while let Some((&(end, _), &key)) = self.deadlines.first_key_value()
            && (end <= now || self.cost > self.max_memory)
            && let Some(partial) = self.remove(&key)
        {
            *self.abandoned.entry(key.0).or_default() += partial.fragments.len() as u64;
        }
    }

    /// The memory in use, in bytes.
    pub fn memory(&self) -> usize {
        self.cost
    }

    /// How many of a link's queued fragments have been discarded since the last call.
    pub fn take_abandoned(&mut self, link: u16) -> u64 {
        self.abandoned.remove(&link).unwrap_or(0)
    }
}
