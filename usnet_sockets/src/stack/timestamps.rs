//! A connection's timestamps (RFC 7323 §3 to §5). The peer's value tells an old segment from a new
//! one (PAWS), and its echo of ours shows that a segment is from someone who sees our traffic.

use smoltcp::time::{Duration, Instant};
use smoltcp::wire::TcpTimestampRepr;

/// The bytes that the option takes from each segment's payload.
pub(super) const OPTION_LEN: usize = 12;
/// Our clock counts milliseconds, but pauses this far ahead of the peer's latest echo. So however
/// long a connection is idle, no more than 2¹⁶ + 1 values are a valid echo.
const MAX_LEAD: i32 = 1 << 15;
/// How long TS.Recent is valid. RFC 7323 §5.5 has 24 days, in which a millisecond clock wraps its
/// sign bit. Linux can count microseconds, and so takes this time.
const RECENT_LIFETIME: Duration = Duration::from_secs(2147);
/// A segment may be this many ticks older than TS.Recent: Linux's `TCP_PAWS_WINDOW`.
const PAWS_WINDOW: i32 = 1;

/// How many ticks `value` is ahead of `other`, on a clock that wraps.
pub(super) fn ticks_ahead(value: u32, other: u32) -> i32 {
    value.wrapping_sub(other) as i32
}

/// The PAWS test (RFC 7323 §5.3).
pub(super) fn is_older(value: u32, recent: u32) -> bool {
    ticks_ahead(value, recent) < -PAWS_WINDOW
}

/// What a segment's option says about the segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TimestampCheck {
    /// The connection does not use timestamps.
    NotNegotiated,
    /// It is new enough, and echoes a value that we have sent lately.
    Valid,
    /// It fails the PAWS test.
    Old,
    /// It has no option, or a wrong echo.
    Unproven,
}

pub(super) struct Timestamps {
    /// Our latest TSval, and when the clock was read for it.
    sent: u32,
    sent_at: Instant,
    /// The latest of ours that the peer has echoed.
    echoed: u32,
    /// TS.Recent: the peer's value that we echo.
    recent: u32,
    recent_at: Instant,
}

impl Timestamps {
    /// Goes on from the values in the two SYNs.
    pub(super) fn new(now: Instant, ours: u32, theirs: u32) -> Self {
        Self {
            sent: ours,
            sent_at: now,
            echoed: ours,
            recent: theirs,
            recent_at: now,
        }
    }

    /// The option for a segment that is sent now.
    pub(super) fn next(&mut self, now: Instant) -> TcpTimestampRepr {
        let elapsed = now.total_millis() - self.sent_at.total_millis();
        let room = MAX_LEAD - ticks_ahead(self.sent, self.echoed);
        self.sent = self.sent.wrapping_add(elapsed.clamp(0, room.into()) as u32);
        self.sent_at = now;
        self.latest()
    }

    /// The option without advancing the clock.
    pub(super) fn latest(&self) -> TcpTimestampRepr {
        TcpTimestampRepr::new(self.sent, self.recent)
    }

    pub(super) fn check(&self, now: Instant, option: Option<TcpTimestampRepr>) -> TimestampCheck {
        match option {
            Some(option) if self.is_old(now, option.tsval) => TimestampCheck::Old,
            Some(option) if self.is_valid_echo(option.tsecr) => TimestampCheck::Valid,
            _ => TimestampCheck::Unproven,
        }
    }

    fn is_old(&self, now: Instant, value: u32) -> bool {
        is_older(value, self.recent) && !self.has_expired(now)
    }

    fn has_expired(&self, now: Instant) -> bool {
        now >= self.recent_at + RECENT_LIFETIME
    }

    /// A segment that was overtaken echoes an older value than the latest echo.
    fn is_valid_echo(&self, echo: u32) -> bool {
        (-MAX_LEAD..=ticks_ahead(self.sent, self.echoed)).contains(&ticks_ahead(echo, self.echoed))
    }

    /// Takes the option of a segment that the guard has admitted. Its value is echoed from now on if
    /// the segment `starts_at_or_before` our last acknowledgement (RFC 7323 §4.3).
    pub(super) fn accept(
        &mut self,
        now: Instant,
        option: TcpTimestampRepr,
        starts_at_or_before: bool,
    ) {
        if self.is_valid_echo(option.tsecr) && ticks_ahead(option.tsecr, self.echoed) > 0 {
            self.echoed = option.tsecr;
        }
        if starts_at_or_before
            && (ticks_ahead(option.tsval, self.recent) >= 0 || self.has_expired(now))
        {
            (self.recent, self.recent_at) = (option.tsval, now);
        }
    }
}
