//! The pending queries of one direction, oldest first, with the limits that protect them from floods.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::BuildHasher;
use std::time::Duration;

use usnet_packet::probe::Kind;
use usnet_packet::{Frame, Tuple};

use super::query::PendingQuery;
use crate::dataplane::meta::LinkRef;

/// The kernel does not report a probe that it drops, so a query fails after this long. That is before
/// the peer retransmits its SYN, which takes 1 s (RFC 6298 2.1).
const TIMEOUT: Duration = Duration::from_millis(500);
/// The most queries that wait to be sent.
const MAX_UNSENT: usize = 4096;
/// Peers are hashed to 256 buckets. Even beyond `MAX_UNSENT`, each bucket may have this many unsent
/// queries for new flows to a service's port. Thus neither one peer's flood nor junk for closed ports
/// locks other peers out.
const RESERVED_PER_BUCKET: u16 = 16;
/// The most queries, and bytes of held frames. Beyond either limit, the oldest query fails. That loses
/// little, because a result comes within microseconds or never.
const MAX_QUERIES: usize = 16_384;
const MAX_BYTES: usize = 32 << 20;
/// Serial numbers wrap here, so that they fit in a probe's token.
pub(super) const SERIALS: u32 = 1 << 28;

struct QueuedQuery {
    pending: PendingQuery,
    deadline: Duration,
    /// The serial number of the next query about the same flow.
    successor: Option<u32>,
    /// The peer's bucket, if the query may use the reserve.
    bucket: Option<u8>,
}

#[derive(Default)]
pub(super) struct QueryQueue {
    /// In the order of their serial numbers. `None` is a query that was decided before an older one.
    entries: VecDeque<Option<QueuedQuery>>,
    first_serial: u32,
    /// How many entries at the front have been sent.
    sent: usize,
    /// The newest query about each flow.
    serials: HashMap<(Tuple, Kind), u32>,
    unsent_per_bucket: BTreeMap<u8, u16>,
    bytes: usize,
}

impl QueryQueue {
    fn index(&self, serial: u32) -> usize {
        (serial.wrapping_sub(self.first_serial) % SERIALS) as usize
    }

    fn serial(&self, index: usize) -> u32 {
        (self.first_serial + index as u32) % SERIALS
    }

    /// Adds a query, or merges it into a pending one about the same flow. Returns it if there is no room.
    pub(super) fn push(&mut self, new: PendingQuery) -> Option<PendingQuery> {
        if self.bytes > MAX_BYTES && self.sent == 0 {
            return Some(new);
        }
        let (query, bytes) = (new.query, new.bytes());
        let may_use_reserve = query.credentials.is_some() && query.kind != Kind::Ack;
        let bucket =
            may_use_reserve.then(|| self.serials.hasher().hash_one(query.tuple.remote) as u8);
        let unsent_in = |bucket| self.unsent_per_bucket.get(&bucket).copied().unwrap_or(0);
        let has_room = self.entries.len() - self.sent < MAX_UNSENT
            || bucket.is_some_and(|it| unsent_in(it) < RESERVED_PER_BUCKET);
        let serial = self.serial(self.entries.len());
        let earlier = self.find(query.tuple, query.kind).map(|it| self.index(it));
        match earlier.and_then(|index| self.entries[index].as_mut()) {
            Some(earlier) if new.observer.is_some() => earlier.pending.observer = new.observer,
            // One endpoint's frames must never be released as another's.
            Some(earlier) if earlier.pending.origin != new.origin => return Some(new),
            Some(earlier) if !earlier.pending.needs_new_probe() => {
                earlier.pending.frames.extend(new.frames)
            }
            _ if !has_room => return Some(new),
            earlier => {
                if let Some(earlier) = earlier {
                    earlier.successor = Some(serial);
                }
                if let Some(bucket) = bucket {
                    *self.unsent_per_bucket.entry(bucket).or_default() += 1;
                }
                self.serials.insert((query.tuple, query.kind), serial);
                self.entries.push_back(Some(QueuedQuery {
                    pending: new,
                    deadline: Duration::MAX,
                    successor: None,
                    bucket,
                }));
            }
        }
        self.bytes += bytes;
        None
    }

    /// The serial number of the newest query about a flow.
    pub(super) fn find(&self, tuple: Tuple, kind: Kind) -> Option<u32> {
        self.serials.get(&(tuple, kind)).copied()
    }

    /// Marks the oldest unsent query as sent, starts its timeout, and returns its serial number.
    pub(super) fn next_to_send(&mut self, time: Duration) -> Option<u32> {
        let entry = self.entries.get_mut(self.sent)?.as_mut()?;
        entry.deadline = time + TIMEOUT;
        if let Some(bucket) = entry.bucket {
            *self.unsent_per_bucket.get_mut(&bucket)? -= 1;
        }
        self.sent += 1;
        Some(self.serial(self.sent - 1))
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.sent < self.entries.len()
    }

    fn sent_slot(&mut self, serial: u32) -> Option<&mut Option<QueuedQuery>> {
        let index = self.index(serial);
        (index < self.sent).then(|| &mut self.entries[index])
    }

    /// `None` unless the query has been sent and is still pending.
    pub(super) fn get_mut(&mut self, serial: u32) -> Option<&mut PendingQuery> {
        Some(&mut self.sent_slot(serial)?.as_mut()?.pending)
    }

    /// Removes a query that has been sent.
    pub(super) fn take(&mut self, serial: u32) -> Option<PendingQuery> {
        let pending = self.sent_slot(serial)?.take()?.pending;
        let key = (pending.query.tuple, pending.query.kind);
        if self.serials.get(&key) == Some(&serial) {
            self.serials.remove(&key);
        }
        self.bytes -= pending.bytes();
        while self.entries.pop_front_if(|it| it.is_none()).is_some() {
            (self.first_serial, self.sent) = (self.serial(1), self.sent - 1);
        }
        Some(pending)
    }

    /// Removes an admitted query, and adds its successors' frames to it. Otherwise the flow's next
    /// frames, which are not held, would overtake them.
    pub(super) fn take_admitted(&mut self, serial: u32) -> Option<PendingQuery> {
        let successor = self.sent_slot(serial)?.as_ref()?.successor;
        let mut pending = self.take(serial)?;
        if let Some((_, later)) = successor.and_then(|it| self.take_frames(it)) {
            pending.frames.extend(later);
        }
        Some(pending)
    }

    /// Takes the frames from a query and its successors. The queries themselves stay.
    pub(super) fn take_frames(&mut self, first: u32) -> Option<(LinkRef, Vec<Frame>)> {
        let (mut next, mut origin, mut frames) = (Some(first), None, Vec::new());
        while let Some(index) = next.map(|serial| self.index(serial))
            && let Some(Some(entry)) = self.entries.get_mut(index)
        {
            self.bytes -= entry.pending.bytes();
            frames.append(&mut entry.pending.frames);
            (next, origin) = (entry.successor.take(), Some(entry.pending.origin));
        }
        Some((origin?, frames))
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        Some(self.entries.front()?.as_ref()?.deadline)
    }

    /// Removes the oldest query, if it has timed out or the queue is over its limits.
    pub(super) fn take_failed(&mut self, time: Duration) -> Option<PendingQuery> {
        let is_full = self.entries.len() > MAX_QUERIES || self.bytes > MAX_BYTES;
        (is_full || self.deadline()? <= time).then(|| self.take(self.first_serial))?
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use usnet_packet::Pool;

    use super::*;
    use crate::dataplane::firewall::query::ProbeState;
    use crate::dataplane::meta::FrameMeta;
    use crate::switch::{Direction, FirewallQuery, InterfaceId, Link};

    fn query(peer: u32, port: u16, kind: Kind, is_for_service: bool) -> PendingQuery {
        let tuple = Tuple {
            protocol: 17,
            local: [198, 51, 100, 1].into(),
            local_port: 80,
            remote: Ipv4Addr::from(peer).into(),
            remote_port: port,
        };
        let query = FirewallQuery {
            tuple,
            direction: Direction::Inbound,
            kind,
            credentials: is_for_service.then_some((0, 0)),
            sender_verified: false,
            is_open_to_kernel: false,
        };
        let meta = FrameMeta::untagged(InterfaceId(0), Link::Nic);
        let mut pending = PendingQuery::new(
            query,
            LinkRef {
                meta,
                generation: 0,
            },
            [[2; 6]; 2],
        );
        pending.frames.push(Pool::default().take(1));
        pending
    }

    #[test]
    fn neither_junk_nor_one_peers_flood_keeps_other_peers_out() {
        let floods: [fn(u16) -> PendingQuery; 3] = [
            |n| query(n.into(), n, Kind::Syn, false),
            |n| query(n.into(), n, Kind::Ack, true),
            |n| query(0, n, Kind::Syn, true),
        ];
        for flood in floods {
            let mut queue = QueryQueue::default();
            let taken = (0..10_000).filter(|&n| queue.push(flood(n)).is_none());
            assert_eq!(taken.count(), MAX_UNSENT);
            // A few hash to the flooding peer's bucket.
            let others = (1..=100).map(|peer| query(peer, 1, Kind::Syn, true));
            assert!(others.filter_map(|it| queue.push(it)).count() < 10);
        }
    }

    #[test]
    fn a_datagram_after_an_unanswered_probe_gets_its_own_and_keeps_its_order() {
        let mut queue = QueryQueue::default();
        let serials = [(); 3].map(|()| {
            assert!(queue.push(query(1, 1, Kind::Udp, true)).is_none());
            let serial = queue.next_to_send(Duration::ZERO).unwrap();
            queue.get_mut(serial).unwrap().probe = ProbeState::InFlight;
            serial
        });
        let admitted = queue.take_admitted(serials[1]).unwrap();
        assert_eq!(admitted.frames.len(), 2);
        let failed = std::iter::from_fn(|| queue.take_failed(TIMEOUT));
        assert_eq!(Vec::from_iter(failed.map(|it| it.frames.len())), [1, 0]);
        assert_eq!((queue.bytes, queue.serials.len()), (0, 0));
    }
}
