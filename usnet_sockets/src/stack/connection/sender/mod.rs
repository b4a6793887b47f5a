//! The sending half. It takes bytes from smoltcp when the windows allow, keeps them until they are
//! acknowledged, and repairs what is lost. This file has its state and its timers.

mod acknowledge;
mod burst;
mod congestion;
mod cubic;
mod hystart;
mod path_mtu;
mod rack;
mod retained;
mod round_trip;
mod scoreboard;

use std::ops::Range;

use smoltcp::time::{Duration, Instant};

use crate::stack::handshake::Handshake;
use crate::stack::memory::{Account, SMALL};
use crate::stack::segment::{Numbering, Position, distance};
pub(super) use acknowledge::Acknowledgement;
pub(super) use burst::Push;
use congestion::{Congestion, News, Phase};
use path_mtu::PathMtu;
use rack::Rack;
use retained::Retained;
use round_trip::{MIN_MARGIN, RoundTrip};
use scoreboard::{Fate, Scoreboard};

/// How long the peer may owe an answer: what Linux's `tcp_retries2` comes to.
const PATIENCE: Duration = Duration::from_secs(924);
/// What a tail probe waits beyond two round trips, for the peer's scheduler. It is Linux's, but on a
/// path that has lost something it is the jitter, down to the least.
const PROBE_MARGIN: Duration = Duration::from_millis(2);
const LEAST_PROBE_MARGIN: Duration = Duration::from_micros(100);
const MAX_PROBES: u8 = 2;
/// The least and the most that may wait to be sent, as the congestion window asks.
const UNSENT: Range<usize> = 128 << 10..1 << 20;

/// What a timer has found.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Expiry {
    /// Nothing has been heard for a whole timeout.
    Silence,
    /// The peer's window is still closed, and it is time to ask (RFC 9293 §3.8.6.1).
    ClosedWindow,
    Dead,
}

pub(super) struct Sender {
    pub(super) numbering: Numbering,
    scale: u8,
    sack: bool,
    retained: Retained,
    /// The most that is kept. The program and the memory budget may lower it.
    pub(super) max_retained: usize,
    is_memory_scarce: bool,
    board: Scoreboard,
    round_trip: RoundTrip,
    congestion: Congestion,
    rack: Rack,
    mtu: PathMtu,
    /// The end of the peer's window, where in its stream it said so, and its widest yet.
    window_end: Position,
    window_stated_at: Position,
    widest_window: usize,
    /// Without SACK, each stands for a segment that has left the network.
    duplicate_acks: usize,
    /// The end of the latest segment that was not full.
    small_end: Position,
    fin: Option<Position>,
    /// The end of the latest tail probe, until we know whether it repaired a loss.
    repeated_tail: Option<Position>,
    /// Whether a tail probe is to be sent, and how many have been since anything arrived.
    probe_owed: bool,
    probes: u8,
    /// Timeouts since anything arrived.
    timeouts: u8,
    waiting_since: Instant,
    /// Runs while anything is outstanding, or is held up by a closed window or a full queue.
    timeout_at: Option<Instant>,
    probe_at: Option<Instant>,
    reordering_at: Option<Instant>,
}

impl Sender {
    /// `window` is the peer's, from the segment that completed the handshake.
    pub(super) fn new(
        now: Instant,
        handshake: &Handshake,
        ipv4: bool,
        window: usize,
        max_retained: usize,
    ) -> Self {
        let (mss, attempts) = (handshake.mss(), handshake.attempts);
        Self {
            numbering: Numbering(handshake.ours.start),
            scale: handshake.scales().1,
            sack: handshake.theirs.sack,
            retained: Retained::new(),
            max_retained,
            is_memory_scarce: false,
            board: Scoreboard::default(),
            round_trip: RoundTrip::new(attempts.round_trip(now), attempts.timeouts() > 0),
            congestion: Congestion::new(mss, attempts.timeouts()),
            rack: Rack::default(),
            mtu: PathMtu::new(mss, handshake.options_len(), ipv4),
            window_end: window as Position,
            window_stated_at: -1,
            widest_window: window,
            duplicate_acks: 0,
            small_end: 0,
            fin: None,
            repeated_tail: None,
            probe_owed: false,
            probes: 0,
            timeouts: 0,
            waiting_since: now,
            timeout_at: None,
            probe_at: None,
            reordering_at: None,
        }
    }

    /// What has been sent and not acknowledged.
    pub(super) fn outstanding(&self) -> Range<Position> {
        self.board.acknowledged()..self.board.next()
    }

    /// The oldest acknowledgement that is no forgery (RFC 5961 §5.2).
    pub(super) fn oldest_acknowledgement(&self) -> Position {
        (self.board.acknowledged() - self.widest_window as Position).max(0)
    }

    /// The retransmission timeout, without its backoff.
    pub(super) fn timeout(&self) -> Duration {
        self.round_trip.base_timeout()
    }

    /// The position for a segment without data. The peer would drop one beyond its window.
    pub(super) fn bare_position(&self) -> Position {
        self.window_end
            .clamp(self.board.acknowledged(), self.board.next())
    }

    pub(super) fn is_fin_acknowledged(&self) -> bool {
        self.fin.is_some_and(|fin| self.board.acknowledged() > fin)
    }

    /// Whether the peer has acknowledged every byte that was sent, if not yet the FIN.
    pub(super) fn is_drained(&self) -> bool {
        self.retained.len() == 0
    }

    pub(super) fn keep_to_share(&mut self, account: &Account) {
        self.max_retained = self.max_retained.min(account.share());
        self.is_memory_scarce = account.is_scarce();
    }

    /// How much should wait to be sent, so that the window is kept full. When memory is scarce it is
    /// only what the peer has room for, so that a peer that never reads holds no large buffer.
    pub(super) fn appetite(&self) -> usize {
        let wanted = self.congestion.window().saturating_mul(2);
        let most = match self.is_memory_scarce {
            true => distance(self.board.next(), self.window_end).max(SMALL),
            false => usize::MAX,
        };
        wanted
            .clamp(UNSENT.start, UNSENT.end)
            .min(self.max_retained)
            .min(most)
    }

    fn in_flight(&self) -> usize {
        let gone = self.duplicate_acks * self.mtu.mss();
        self.board.total(Fate::InFlight).saturating_sub(gone)
    }

    fn is_window_closed(&self) -> bool {
        self.window_end <= self.board.acknowledged()
    }

    /// Takes a router's word that segments may carry no more than `mss` bytes of options and payload.
    pub(super) fn note_too_big(&mut self, now: Instant, mss: usize) {
        if self.mtu.note_limit(now, mss) {
            // They were not lost to congestion.
            self.board.change_all(Fate::InFlight, Fate::Lost);
        }
    }

    /// RFC 8985 §7.2, with two things from QUIC (RFC 9002 §6.2), without which one more loss costs a
    /// timeout: a probe is also sent in a recovery that has fallen silent, and it may have a second.
    fn schedule_probe(&mut self, now: Instant) {
        let wanted = self.sack
            && self.probes < MAX_PROBES
            && self.congestion.phase() != Phase::Timeout
            && self.board.outstanding() > 0
            && !self.is_window_closed();
        let margin = match self.board.outstanding() <= self.mtu.mss() {
            // The acknowledgement of a lone segment may be delayed, but not that of a duplicate.
            true if self.probes == 0 => MIN_MARGIN,
            _ if self.congestion.has_seen_loss() => self
                .round_trip
                .jitter()
                .clamp(LEAST_PROBE_MARGIN, PROBE_MARGIN),
            _ => PROBE_MARGIN,
        };
        let due = self
            .round_trip
            .smoothed()
            .map(|smoothed| now + (smoothed * 2 + margin) * (1 << self.probes));
        self.probe_at = match due.zip(self.timeout_at).filter(|_| wanted) {
            Some((due, timeout_at)) if self.probes == 0 => Some(due.min(timeout_at)),
            times => times.and_then(|(due, timeout_at)| (due < timeout_at).then_some(due)),
        };
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let timeout_at = self.timeout_at?.min(self.waiting_since + PATIENCE);
        [self.probe_at, self.reordering_at]
            .into_iter()
            .flatten()
            .chain([timeout_at])
            .min()
    }

    pub(super) fn handle_timers(&mut self, now: Instant) -> Option<Expiry> {
        let is_due = |deadline: &mut Instant| *deadline <= now;
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return None;
        }
        if now >= self.waiting_since + PATIENCE {
            return Some(Expiry::Dead);
        }
        if self.reordering_at.take_if(is_due).is_some() {
            self.detect_loss(now, News::default());
        }
        if self.probe_at.take_if(is_due).is_some() {
            (self.probe_owed, self.probes) = (true, self.probes + 1);
            self.timeout_at = Some(now + self.round_trip.timeout());
        }
        self.timeout_at.take_if(is_due)?;
        self.round_trip.back_off();
        self.timeout_at = Some(now + self.round_trip.timeout());
        if self.board.outstanding() == 0 {
            return Some(Expiry::ClosedWindow);
        }
        self.time_out(now);
        Some(Expiry::Silence)
    }

    fn time_out(&mut self, now: Instant) {
        self.timeouts = self.timeouts.saturating_add(1);
        self.congestion.time_out(&self.board, self.mtu.mss());
        // A peer may throw away what it has sacked (RFC 2018 §8).
        if self.timeouts > 1
            || self
                .board
                .records()
                .next()
                .is_some_and(|first| first.fate == Fate::Sacked)
        {
            self.board.change_all(Fate::Sacked, Fate::Lost);
        }
        self.board.change_all(Fate::InFlight, Fate::Lost);
        if self.timeouts.is_multiple_of(2) && !self.is_window_closed() {
            self.mtu.suspect_black_hole(now, self.retained.len());
        }
        (self.duplicate_acks, self.repeated_tail, self.reordering_at) = (0, None, None);
    }

    /// Whether it holds more memory than a new one.
    pub(super) fn is_large(&self) -> bool {
        self.retained.is_large() || self.board.is_large()
    }

    pub(super) fn yield_excess(&mut self, account: &Account) {
        self.retained.yield_excess(account);
    }

    pub(super) fn trim(&mut self, account: &Account) {
        self.retained.trim(account);
        self.board.trim();
    }
}
