//! What the two SYNs settle. A connection that has got no further than this holds no buffers.

use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{TcpControl, TcpSeqNumber, TcpTimestampRepr};

use super::segment::{self, Header, MIN_MSS};
use super::timestamps::{self, Timestamps};

/// What one side says in its SYN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) start: TcpSeqNumber,
    pub(super) mss: u16,
    pub(super) scale: Option<u8>,
    pub(super) sack: bool,
    /// Its TSval.
    pub(super) timestamp: Option<u32>,
}

impl Offer {
    /// Ours, with the least window scale that can express `max_window`.
    pub(super) fn ours(start: TcpSeqNumber, timestamp: u32, mss: usize, max_window: usize) -> Self {
        Self {
            start,
            mss: mss as u16,
            scale: Some(
                (max_window >> 16)
                    .checked_ilog2()
                    .map_or(0, |log| log as u8 + 1),
            ),
            sack: true,
            timestamp: Some(timestamp),
        }
    }

    /// The peer's, with the defaults of RFC 9293 §3.7.1 and the limit of RFC 7323 §2.3.
    pub(super) fn of(syn: &Header, ipv4: bool) -> Self {
        let mss = syn.max_seg_size.filter(|&mss| mss != 0);
        Self {
            start: syn.seq_number,
            mss: mss
                .unwrap_or(if ipv4 { 536 } else { 1220 })
                .max(MIN_MSS as u16),
            scale: syn.window_scale.map(|scale| scale.min(14)),
            sack: syn.sack_permitted,
            timestamp: syn.timestamp.map(|option| option.tsval),
        }
    }

    /// The SYN that makes this offer, or the SYN-ACK that answers `theirs` with it.
    pub(super) fn syn(&self, theirs: Option<&Self>, max_window: usize) -> Header {
        let acknowledged = theirs.map(|theirs| theirs.start + 1);
        let echo = theirs.map_or(Some(0), |theirs| theirs.timestamp);
        let theirs = theirs.unwrap_or(self);
        Header {
            window_len: max_window.try_into().unwrap_or(u16::MAX),
            window_scale: theirs.scale.and(self.scale),
            max_seg_size: Some(self.mss),
            sack_permitted: theirs.sack,
            timestamp: (self.timestamp.zip(echo))
                .map(|(ours, echo)| TcpTimestampRepr::new(ours, echo)),
            ..segment::bare(TcpControl::Syn, self.start, acknowledged)
        }
    }
}

/// When a SYN or SYN-ACK was sent, and how often.
#[derive(Clone, Copy, Debug)]
pub(super) struct Attempts {
    /// `None` for a cookie, of which nothing is remembered.
    latest: Option<Instant>,
    timeouts: u8,
    repeated: bool,
}

impl Attempts {
    pub(super) const UNKNOWN: Self = Self {
        latest: None,
        timeouts: 0,
        repeated: false,
    };

    pub(super) fn first(now: Instant) -> Self {
        Self {
            latest: Some(now),
            ..Self::UNKNOWN
        }
    }

    /// When to act next if the peer stays silent: after 1 s, then 2 s, and so on.
    pub(super) fn deadline(&self) -> Option<Instant> {
        Some(self.latest? + Duration::from_secs(1 << self.timeouts))
    }

    /// Counts a silence, and says whether there have been no more than `limit`.
    pub(super) fn time_out(&mut self, now: Instant, limit: u8) -> bool {
        (self.latest, self.repeated) = (Some(now), true);
        self.timeouts += 1;
        self.timeouts <= limit
    }

    /// Notes a copy that the peer has asked for.
    pub(super) fn repeat(&mut self) {
        self.repeated = true;
    }

    pub(super) fn timeouts(&self) -> u8 {
        self.timeouts
    }

    /// The round trip that an answer at `now` shows, unless it could be to either of two copies.
    pub(super) fn round_trip(&self, now: Instant) -> Option<Duration> {
        let sent = self.latest.filter(|_| !self.repeated)?;
        Some(now.max(sent) - sent)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Handshake {
    pub(super) ours: Offer,
    pub(super) theirs: Offer,
    pub(super) attempts: Attempts,
}

impl Handshake {
    pub(super) fn syn_ack(&self, max_window: usize) -> Header {
        self.ours.syn(Some(&self.theirs), max_window)
    }

    /// The most payload in a segment, either way.
    pub(super) fn mss(&self) -> usize {
        usize::from(self.ours.mss.min(self.theirs.mss)) - self.options_len()
    }

    /// The bytes of options in each segment with data.
    pub(super) fn options_len(&self) -> usize {
        self.theirs.timestamp.map_or(0, |_| timestamps::OPTION_LEN)
    }

    /// `None` unless both sides have offered them.
    pub(super) fn timestamps(&self, now: Instant) -> Option<Timestamps> {
        Some(Timestamps::new(
            now,
            self.ours.timestamp?,
            self.theirs.timestamp?,
        ))
    }

    /// Takes a copy of the peer's SYN. The answer echoes this copy, so that the peer measures the
    /// right round trip.
    pub(super) fn note_repeated_syn(&mut self, syn: &Header) {
        self.attempts.repeat();
        if let Some((recent, option)) = self.theirs.timestamp.as_mut().zip(syn.timestamp)
            && syn.seq_number == self.theirs.start
            && timestamps::ticks_ahead(option.tsval, *recent) > 0
        {
            *recent = option.tsval;
        }
    }

    /// What is agreed once `last` completes it. If that has no timestamp, a middlebox has taken the
    /// option out of our SYN-ACK.
    pub(super) fn completed_by(mut self, last: &Header) -> Self {
        self.theirs.timestamp = last.timestamp.and(self.theirs.timestamp);
        self
    }

    /// The scale of our windows and that of the peer's.
    pub(super) fn scales(&self) -> (u8, u8) {
        self.ours.scale.zip(self.theirs.scale).unwrap_or((0, 0))
    }

    /// Whether a segment starts within the window that our SYN-ACK offered.
    pub(super) fn in_window(&self, sequence: TcpSeqNumber) -> bool {
        (1..=0x1_0000).contains(&sequence.0.wrapping_sub(self.theirs.start.0))
    }
}
