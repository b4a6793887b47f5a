//! SYN cookies (RFC 4987 §3.6): the state of a handshake, encoded in our initial sequence number.
//!
//! Seven bits hold the peer's MSS, window scale and SACK-permitted options. The other 25 are a
//! keyed hash of those bits, the tuple, the peer's ISN and the time. Timestamps need no bit: the
//! peer's ACK carries the option if it was negotiated. ECN is not offered with a cookie.

use std::hash::{BuildHasher, RandomState};

use smoltcp::time::Instant;
use smoltcp::wire::TcpSeqNumber;
use usnet_packet::Tuple;

use super::handshake::SynOptions;
use crate::segment::Header;

/// A cookie is valid in the period in which it was made, and in the next.
const PERIOD_SECS: i64 = 64;
/// The peer's MSS is rounded down to one of these.
const MSS_TABLE: [u16; 4] = [536, 1220, 1440, 1460];
const NO_SCALE: u8 = 15;
const OPTION_BITS: u32 = 7;

#[derive(Default)]
pub(super) struct Cookies {
    secret: RandomState,
    /// When the latest cookie was made. Outside a SYN flood no cookie is accepted, so none can be
    /// guessed.
    latest_period: Option<i64>,
}

impl Cookies {
    /// The cookie for the peer's `syn`.
    pub(super) fn make(&mut self, now: Instant, tuple: &Tuple, syn: &SynOptions) -> TcpSeqNumber {
        let mss = MSS_TABLE.iter().rposition(|&it| it <= syn.mss).unwrap_or(0) as u8;
        let options = mss << 5 | syn.window_scale.unwrap_or(NO_SCALE) << 1 | u8::from(syn.sack);
        let period = *self.latest_period.insert(now.secs() / PERIOD_SECS);
        self.encode(tuple, syn.isn, options, period)
    }

    fn encode(&self, tuple: &Tuple, isn: TcpSeqNumber, options: u8, period: i64) -> TcpSeqNumber {
        let hash = self.secret.hash_one((tuple, isn.0, options, period)) as i32;
        TcpSeqNumber(hash << OPTION_BITS | i32::from(options))
    }

    /// Whether any cookie that we have sent is still valid.
    pub(super) fn are_in_use(&self, now: Instant) -> bool {
        self.latest_period >= Some(now.secs() / PERIOD_SECS - 1)
    }

    /// If `header` acknowledges a valid cookie, returns our ISN and the options of the peer's SYN.
    pub(super) fn check(
        &self,
        now: Instant,
        tuple: &Tuple,
        header: &Header,
    ) -> Option<(TcpSeqNumber, SynOptions)> {
        let cookie = header.ack_number.filter(|_| self.are_in_use(now))? - 1;
        let (isn, period) = (header.seq_number - 1, now.secs() / PERIOD_SECS);
        let options = cookie.0 as u8 & ((1 << OPTION_BITS) - 1);
        let remote = SynOptions {
            isn,
            mss: MSS_TABLE[usize::from(options >> 5)],
            window_scale: Some(options >> 1 & 15).filter(|&window_scale| window_scale != NO_SCALE),
            sack: options & 1 != 0,
            ecn: false,
            timestamp: header.timestamp.map(|option| option.tsval),
        };
        let is_from = |period| self.encode(tuple, isn, options, period) == cookie;
        (is_from(period) || is_from(period - 1)).then_some((cookie, remote))
    }
}
