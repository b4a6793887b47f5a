//! TCP timestamps (RFC 7323 §3 to §5). TSval detects old duplicates (PAWS). A valid TSecr shows
//! that the sender sees our traffic, and so is no blind attacker.

use smoltcp::time::{Duration, Instant};
use smoltcp::wire::TcpTimestampRepr;

/// The bytes that the option takes from each segment's payload.
pub(super) const OPTION_LEN: usize = 12;
/// Our clock counts milliseconds, but pauses this far ahead of the peer's latest TSecr. However
/// long a connection is idle, at most 2¹⁶ + 1 values are then a valid TSecr.
const MAX_TICKS_AHEAD: i32 = 1 << 15;
/// How long TS.Recent is valid. RFC 7323 §5.5 says 24 days, in which a millisecond clock wraps its
/// sign bit. This is Linux's value, which also covers peers that count microseconds.
const RECENT_LIFETIME: Duration = Duration::from_secs(2147);
/// A segment may be this many ticks older than TS.Recent: Linux's `TCP_PAWS_WINDOW`.
const PAWS_WINDOW: i32 = 1;

/// How many ticks `value` is ahead of `other`, on a clock that wraps.
pub(super) fn ticks_ahead(value: u32, other: u32) -> i32 {
    value.wrapping_sub(other) as i32
}

/// The PAWS test (RFC 7323 §5.3).
pub(super) fn fails_paws(value: u32, recent: u32) -> bool {
    ticks_ahead(value, recent) < -PAWS_WINDOW
}

/// The result of checking a segment's timestamp option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TimestampCheck {
    /// The connection does not use timestamps.
    NotNegotiated,
    /// TSval passes PAWS, and TSecr is a value that we sent recently.
    Valid,
    /// TSval fails PAWS.
    Old,
    /// The option is absent, or TSecr is invalid.
    MissingOrBadEcho,
}

pub(super) struct Timestamps {
    /// Our latest TSval, and when it was sent.
    sent: u32,
    sent_at: Instant,
    /// The highest valid TSecr received.
    echoed: u32,
    /// TS.Recent: the peer's TSval that we echo.
    recent: u32,
    recent_at: Instant,
}

impl Timestamps {
    /// Starts from the TSvals of the two SYNs.
    pub(super) fn new(now: Instant, local: u32, remote: u32) -> Self {
        Self {
            sent: local,
            sent_at: now,
            echoed: local,
            recent: remote,
            recent_at: now,
        }
    }

    /// The option for a segment that is sent now.
    pub(super) fn next(&mut self, now: Instant) -> TcpTimestampRepr {
        let elapsed = now.total_millis() - self.sent_at.total_millis();
        let room = MAX_TICKS_AHEAD - ticks_ahead(self.sent, self.echoed);
        self.sent = self.sent.wrapping_add(elapsed.clamp(0, room.into()) as u32);
        self.sent_at = now;
        self.latest()
    }

    /// The latest option, without advancing the clock.
    pub(super) fn latest(&self) -> TcpTimestampRepr {
        TcpTimestampRepr::new(self.sent, self.recent)
    }

    pub(super) fn check(&self, now: Instant, option: Option<TcpTimestampRepr>) -> TimestampCheck {
        match option {
            Some(it) if fails_paws(it.tsval, self.recent) && !self.has_expired(now) => {
                TimestampCheck::Old
            }
            Some(it) if self.is_valid_echo(it.tsecr) => TimestampCheck::Valid,
            _ => TimestampCheck::MissingOrBadEcho,
        }
    }

    fn has_expired(&self, now: Instant) -> bool {
        now >= self.recent_at + RECENT_LIFETIME
    }

    /// Accepts values below the highest TSecr too, because segments may be reordered.
    fn is_valid_echo(&self, echo: u32) -> bool {
        (-MAX_TICKS_AHEAD..=ticks_ahead(self.sent, self.echoed))
            .contains(&ticks_ahead(echo, self.echoed))
    }

    /// Records the option of a valid segment. `updates_recent` is the test SEG.SEQ <= Last.ACK.sent
    /// of RFC 7323 §4.3.
    pub(super) fn accept(&mut self, now: Instant, option: TcpTimestampRepr, updates_recent: bool) {
        if self.is_valid_echo(option.tsecr) && ticks_ahead(option.tsecr, self.echoed) > 0 {
            self.echoed = option.tsecr;
        }
        if updates_recent && (ticks_ahead(option.tsval, self.recent) >= 0 || self.has_expired(now))
        {
            (self.recent, self.recent_at) = (option.tsval, now);
        }
    }
}
