//! SYN cookies (RFC 4987 §3.6): a handshake kept in our first sequence number and nowhere else.
//!
//! Seven bits hold the peer's options. The other 25 are a keyed hash of those, of the tuple, of the
//! peer's first number and of the time. Timestamps need no bit: the peer's ACK has them if they
//! were agreed.

use std::hash::{BuildHasher, RandomState};

use smoltcp::time::Instant;
use smoltcp::wire::TcpSeqNumber;
use usnet_packet::Tuple;

use super::handshake::Offer;
use super::segment::Header;

/// A cookie is good in the period in which it was made and in the next, of this many seconds each.
const PERIOD: i64 = 64;
/// The peer's MSS is rounded down to one of these.
const SIZES: [u16; 4] = [536, 1220, 1440, 1460];
const NO_SCALE: u8 = 15;
const OPTION_BITS: u32 = 7;

#[derive(Default)]
pub(super) struct Cookies {
    secret: RandomState,
    /// The period of the latest. Outside a flood none is taken, and so none can be guessed.
    latest: Option<i64>,
}

impl Cookies {
    pub(super) fn make(&mut self, now: Instant, tuple: &Tuple, theirs: &Offer) -> TcpSeqNumber {
        let size = SIZES
            .iter()
            .rposition(|&size| size <= theirs.mss)
            .unwrap_or(0);
        let options =
            (size as u8) << 5 | theirs.scale.unwrap_or(NO_SCALE) << 1 | u8::from(theirs.sack);
        let period = *self.latest.insert(now.secs() / PERIOD);
        self.seal(tuple, theirs.start, options, period)
    }

    fn seal(&self, tuple: &Tuple, start: TcpSeqNumber, options: u8, period: i64) -> TcpSeqNumber {
        let hash = self.secret.hash_one((tuple, start.0, options, period)) as i32;
        TcpSeqNumber(hash << OPTION_BITS | i32::from(options))
    }

    /// Whether any cookie is still good.
    pub(super) fn are_in_use(&self, now: Instant) -> bool {
        self.latest
            .is_some_and(|latest| now.secs() / PERIOD <= latest + 1)
    }

    /// The cookie that `header` returns and the offer that it stands for, if it is one of ours.
    pub(super) fn check(
        &self,
        now: Instant,
        tuple: &Tuple,
        header: &Header,
    ) -> Option<(TcpSeqNumber, Offer)> {
        let cookie = header.ack_number.filter(|_| self.are_in_use(now))? - 1;
        let (start, period) = (header.seq_number - 1, now.secs() / PERIOD);
        let options = cookie.0 as u8 & ((1 << OPTION_BITS) - 1);
        let offer = Offer {
            start,
            mss: SIZES[usize::from(options >> 5)],
            scale: Some(options >> 1 & 15).filter(|&scale| scale != NO_SCALE),
            sack: options & 1 != 0,
            timestamp: header.timestamp.map(|option| option.tsval),
        };
        [period, period - 1]
            .into_iter()
            .any(|period| self.seal(tuple, start, options, period) == cookie)
            .then_some((cookie, offer))
    }
}
