//! Chooses the initial sequence numbers and timestamps of our SYNs.

use std::hash::{BuildHasher, RandomState};

use smoltcp::time::Instant;
use smoltcp::wire::TcpSeqNumber;
use usnet_packet::Tuple;

use super::connection::TimeWaitRecord;
use super::handshake::SynOptions;

pub(super) struct SynSource {
    secret: RandomState,
    max_window: usize,
}

impl SynSource {
    pub(super) fn new(max_window: usize) -> Self {
        let secret = RandomState::new();
        Self { secret, max_window }
    }

    /// A clock plus a keyed hash (RFC 6528), but beyond all that the `previous` connection sent.
    pub(super) fn isn(
        &self,
        now: Instant,
        tuple: &Tuple,
        previous: Option<TimeWaitRecord>,
    ) -> TcpSeqNumber {
        let clock = (now.total_micros() / 4) as i32;
        let fresh = TcpSeqNumber((self.secret.hash_one(tuple) as i32).wrapping_add(clock));
        previous.map_or(fresh, |previous| fresh.max(previous.snd_nxt + 65_537))
    }

    pub(super) fn syn(
        &self,
        now: Instant,
        tuple: &Tuple,
        isn: TcpSeqNumber,
        mss: usize,
    ) -> SynOptions {
        // Milliseconds from a secret offset for each tuple (RFC 7323 §7.1). So a tuple's timestamps
        // keep rising from one connection to the next, which a peer in TIME-WAIT requires.
        let offset = (self.secret.hash_one(tuple) >> 32) as u32;
        let timestamp = offset.wrapping_add(now.total_millis() as u32);
        SynOptions::local(isn, timestamp, mss, self.max_window)
    }
}
