//! Finds the pending query that a probe or a reply belongs to, and collects the decided ones.

use std::collections::VecDeque;
use std::time::Duration;

use usnet_packet::probe::{Kind, ProbeResult};

use super::query::{Decision, Denial, PendingQuery, SeenAt};
use super::queue::{QueryQueue, SERIALS};
use crate::switch::Direction::{self, Inbound, Outbound};
use crate::switch::MAX_WORKERS;

/// A query's direction and serial number.
pub(super) type QueryId = (Direction, u32);

pub(super) struct QueryTable {
    /// The secret upper half of this worker's tokens, which keeps others from forging results.
    key: u32,
    worker: usize,
    /// Indexed by direction.
    pub(super) queues: [QueryQueue; 2],
    pub(super) decided: VecDeque<(PendingQuery, Decision)>,
}

impl QueryTable {
    pub(super) fn new(key: u32, worker: usize) -> Self {
        Self {
            key,
            worker,
            queues: Default::default(),
            decided: VecDeque::new(),
        }
    }

    pub(super) fn queue(&mut self, direction: Direction) -> &mut QueryQueue {
        &mut self.queues[direction as usize]
    }

    pub(super) fn get_mut(&mut self, (direction, serial): QueryId) -> Option<&mut PendingQuery> {
        self.queue(direction).get_mut(serial)
    }

    /// The token that a query's probe and flow check carry. From the highest bits down, it holds the
    /// key, the serial number, the direction and the worker's number.
    pub(super) fn token(&self, (direction, serial): QueryId) -> u64 {
        let id = u64::from(serial) * 2 + direction as u64;
        u64::from(self.key) << 32 | (id * MAX_WORKERS as u64) | self.worker as u64
    }

    pub(super) fn parse_token(&self, token: u64) -> Option<QueryId> {
        let id = token as u32 / MAX_WORKERS as u32;
        let direction = [Inbound, Outbound][id as usize % 2];
        (token >> 32 == u64::from(self.key)).then_some((direction, id / 2 % SERIALS))
    }

    /// The query that a packet from the kernel is about.
    pub(super) fn identify(&mut self, result: ProbeResult, seen_at: SeenAt) -> Option<QueryId> {
        let tuple = match result {
            ProbeResult::Probe { token, .. }
            | ProbeResult::EchoReply { token }
            | ProbeResult::Error { token, .. } => return self.parse_token(token),
            ProbeResult::Reset(tuple) | ProbeResult::SynAck(tuple) => tuple,
        };
        // A TCP response has no token. The kernel sends its response to an inbound probe towards the
        // wire, and loops its response to an outbound probe back.
        let (direction, tuple) = match seen_at {
            SeenAt::Egress(_) => (Inbound, tuple),
            SeenAt::RawSocket => (Outbound, tuple.reversed()),
        };
        let queue = self.queue(direction);
        let find = |kind| queue.find(tuple, kind);
        Some((direction, find(Kind::Syn).or_else(|| find(Kind::Ack))?))
    }

    pub(super) fn decide(&mut self, (direction, serial): QueryId, decision: Decision) {
        let pending = match decision {
            Ok(_) => self.queue(direction).take_admitted(serial),
            Err(_) => self.queue(direction).take(serial),
        };
        self.decided.extend(pending.map(|it| (it, decision)));
    }

    /// Denies the queries that have timed out or must make room.
    pub(super) fn expire(&mut self, time: Duration) {
        for queue in &mut self.queues {
            while let Some(failed) = queue.take_failed(time) {
                self.decided.push_back((failed, Err(Denial::Dropped)));
            }
        }
    }
}
