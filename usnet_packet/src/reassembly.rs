//! Puts fragments together again, within bounds on memory and time.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU16;

use crate::offload::rewrite_ip_header;
use crate::{Datagram, ETHERNET_HEADER_LEN, Fragment, ip_header_len};
use crate::{Frame, Offload, Pool};

/// How long a datagram may take, in seconds, as Linux's `ipfrag_time`.
const PATIENCE: u32 = 30;
/// The most pieces of one datagram: the longest has 119 at the least MTU that IPv4 hosts must take.
const MAX_PIECES: usize = 128;
/// What a datagram's and a piece's records cost beside the bytes, with the allocator's share.
const DATAGRAM_COST: usize = 512;
const PIECE_COST: usize = 96;

/// What came of a fragment.
#[derive(Debug)]
pub enum ReassemblyOutcome {
    /// It waits for others.
    Waiting,
    /// The datagram is whole. It has no options from before the fragment header, and a new
    /// identification in case it must be cut again.
    Whole(Frame),
    /// It overlaps another, or does not fit with them. Its datagram is given up (RFC 5722).
    Refused,
}

#[derive(Debug, Default)]
struct Partial {
    /// The first fragment's Ethernet header and bare IP header, and what its payload starts with.
    first: Option<(Vec<u8>, u8)>,
    /// By offset.
    pieces: Vec<(usize, Box<[u8]>)>,
    received: usize,
    /// Known once the last fragment has come.
    len: Option<usize>,
    /// The longest of the IP packets.
    largest: usize,
    congested: bool,
    /// Its key in `ages`.
    age: (u32, u64),
}

impl Partial {
    fn cost(&self) -> usize {
        DATAGRAM_COST + self.pieces.len() * PIECE_COST + self.received
    }

    /// Returns `false` if the fragment contradicts what is there.
    fn add(&mut self, fragment: &Fragment, frame: &[u8]) -> bool {
        let (bytes, source) = (&frame[fragment.payload()], fragment.datagram.source);
        let start = usize::from(fragment.offset);
        let end = start + bytes.len();
        let place = self.pieces.partition_point(|&(offset, _)| offset < start);
        let (before, after) = self.pieces.split_at(place);
        let end_of = |(offset, bytes): &(usize, Box<[u8]>)| offset + bytes.len();
        // Networks duplicate packets, which is no attack (RFC 8200 §4.5).
        if after
            .first()
            .is_some_and(|(offset, known)| *offset == start && **known == *bytes)
        {
            return true;
        }
        let ends_well = match fragment.more {
            true => bytes.len().is_multiple_of(8) && self.len.is_none_or(|len| end < len),
            false => self.len.is_none() && after.is_empty(),
        };
        let most = 0xffff - if source.is_ipv4() { 20 } else { 0 };
        if !ends_well
            || bytes.is_empty()
            || end > most
            || self.pieces.len() == MAX_PIECES
            || before.last().is_some_and(|piece| end_of(piece) > start)
            || after.first().is_some_and(|&(offset, _)| offset < end)
        {
            return false;
        }
        self.pieces.insert(place, (start, bytes.into()));
        self.received += bytes.len();
        self.len = self.len.or((!fragment.more).then_some(end));
        self.largest = self
            .largest
            .max(fragment.payload().end - ETHERNET_HEADER_LEN);
        self.congested |=
            frame[ECN] & congestion_mark(source.is_ipv4()) == congestion_mark(source.is_ipv4());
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
        for (offset, bytes) in &self.pieces {
            frame[head.len() + offset..][..bytes.len()].copy_from_slice(bytes);
        }
        // One marked fragment marks the whole (RFC 3168 §5.3).
        if self.congested {
            frame[ECN] |= congestion_mark(ipv4);
        }
        let packet = &mut frame[ETHERNET_HEADER_LEN..];
        rewrite_ip_header(packet, protocol, identification as u16, 0);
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

/// The datagrams from one source of frames that are not yet whole. When memory runs out, the oldest
/// makes room. The tables are ordered, so no peer can aim at a hash.
#[derive(Debug)]
pub struct Reassembly {
    /// By the caller's number for the link, too.
    partials: BTreeMap<(u16, Datagram), Partial>,
    /// By the time at which each is given up, and then in the order of their arrival.
    ages: BTreeMap<(u32, u64), (u16, Datagram)>,
    arrivals: u64,
    /// A whole datagram's identification is this plus a keyed hash of its receiver, so that no
    /// receiver can tell another's (RFC 7739 §5.3).
    joined: u32,
    key: RandomState,
    room: usize,
    cost: usize,
    /// Fragments, by link.
    abandoned: BTreeMap<u16, u64>,
}

impl Reassembly {
    /// A table that takes about `room` bytes at most.
    pub fn new(room: usize) -> Self {
        Self {
            partials: BTreeMap::new(),
            ages: BTreeMap::new(),
            arrivals: 0,
            joined: 0,
            key: RandomState::new(),
            room,
            cost: 0,
            abandoned: BTreeMap::new(),
        }
    }

    /// Takes a copy of the fragment that was parsed from `frame`. `now` is in seconds.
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
        // A datagram in one fragment stands apart from any others (RFC 6946 §4).
        let alone = fragment.offset == 0 && !fragment.more;
        let known = (!alone).then(|| self.remove(&key)).flatten();
        let mut partial = known.unwrap_or_else(|| {
            self.arrivals += 1;
            Partial {
                age: (now.saturating_add(PATIENCE), self.arrivals),
                ..Partial::default()
            }
        });
        if !partial.add(fragment, frame) {
            *self.abandoned.entry(link).or_default() += partial.pieces.len() as u64;
            return ReassemblyOutcome::Refused;
        }
        if partial.len == Some(partial.received) {
            self.joined = self.joined.wrapping_add(1);
            let to = fragment.datagram.destination;
            let identification = self.joined.wrapping_add(self.key.hash_one(to) as u32);
            return partial
                .join(to.is_ipv4(), identification, pool)
                .map_or(ReassemblyOutcome::Refused, ReassemblyOutcome::Whole);
        }
        self.cost += partial.cost();
        self.ages.insert(partial.age, key);
        self.partials.insert(key, partial);
        self.expire(now);
        ReassemblyOutcome::Waiting
    }

    fn remove(&mut self, key: &(u16, Datagram)) -> Option<Partial> {
        let partial = self.partials.remove(key)?;
        self.ages.remove(&partial.age);
        self.cost -= partial.cost();
        Some(partial)
    }

    /// Gives up the datagrams that have had their time, or for which there is no room.
    pub fn expire(&mut self, now: u32) {
        while let Some((&(end, _), &key)) = self.ages.first_key_value()
            && (end <= now || self.cost > self.room)
            && let Some(partial) = self.remove(&key)
        {
            *self.abandoned.entry(key.0).or_default() += partial.pieces.len() as u64;
        }
    }

    /// The bytes that it holds.
    pub fn memory(&self) -> usize {
        self.cost
    }

    /// How many of a link's waiting fragments have been given up since the last call.
    pub fn take_abandoned(&mut self, link: u16) -> u64 {
        self.abandoned.remove(&link).unwrap_or(0)
    }
}
