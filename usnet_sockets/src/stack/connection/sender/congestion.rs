//! How much may be in flight: slow start, recovery by proportional rate reduction (RFC 6937), and
//! undoing a recovery that was not needed (RFC 3708).

use std::ops::Range;

use smoltcp::time::{Duration, Instant};

use super::cubic::Cubic;
use super::hystart::HyStart;
use super::round_trip::RoundTrip;
use super::scoreboard::Scoreboard;
use crate::stack::segment::{Position, distance};

/// What an acknowledgement or a timer has shown.
#[derive(Default)]
pub(super) struct News {
    /// Bytes newly acknowledged, in order or not.
    pub(super) delivered: usize,
    /// Those in order.
    pub(super) advanced: usize,
    pub(super) round_trip: Option<Duration>,
    /// Whether more was found lost.
    pub(super) loss: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// Repairing a loss while acknowledgements keep coming. With what was outstanding at its start,
    /// and what has been delivered and sent since.
    Recovery {
        flight: usize,
        delivered: usize,
        sent: usize,
    },
    /// Sending all again after a timeout.
    Timeout,
}

/// The state before the latest loss.
struct Undo {
    cubic: Cubic,
    /// What has been sent again lies within this.
    repeated: Range<Position>,
    /// Bytes sent again that the peer has not reported as duplicates.
    unconfirmed: usize,
}

pub(super) struct Congestion {
    cubic: Cubic,
    hystart: HyStart,
    phase: Phase,
    /// The phase is open again once this is acknowledged.
    recovery_end: Position,
    undo: Option<Undo>,
    /// What was sent before this filled the window. Only that makes it grow (RFC 9438 §5.8).
    filled_until: Position,
    /// The most that has been in flight. Slow start goes to no more than twice that.
    widest_flight: usize,
    /// When the last acknowledgement came, or sending began again.
    clock: Instant,
}

/// RFC 6928 §2.
fn initial_window(mss: usize) -> usize {
    (10 * mss).min((2 * mss).max(14_600))
}

impl Congestion {
    pub(super) fn new(mss: usize, syn_timeouts: u8) -> Self {
        Self {
            cubic: Cubic::new(if syn_timeouts > 1 {
                mss
            } else {
                initial_window(mss)
            }),
            hystart: HyStart::default(),
            phase: Phase::Open,
            recovery_end: -1,
            undo: None,
            filled_until: 0,
            widest_flight: 0,
            clock: Instant::ZERO,
        }
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn window(&self) -> usize {
        self.cubic.window as usize
    }

    pub(super) fn has_seen_loss(&self) -> bool {
        self.recovery_end >= 0
    }

    /// Whether nothing that is outstanding was sent before the last loss was seen (RFC 6582 §3.2).
    pub(super) fn is_past_loss(&self, board: &Scoreboard) -> bool {
        board.acknowledged() > self.recovery_end
    }

    pub(super) fn note_sent(
        &mut self,
        board: &Scoreboard,
        range: &Range<Position>,
        repeated: bool,
        in_flight: usize,
        mss: usize,
    ) {
        let len = distance(range.start, range.end);
        if let Phase::Recovery { sent, .. } = &mut self.phase {
            *sent += len;
        }
        if let Some(undo) = self
            .undo
            .as_mut()
            .filter(|_| repeated && self.phase != Phase::Open)
        {
            undo.unconfirmed += len;
            undo.repeated.end = undo.repeated.end.max(range.end);
        }
        self.widest_flight = self.widest_flight.max(in_flight);
        let headroom = if self.cubic.is_in_slow_start() {
            in_flight.max(mss)
        } else {
            mss
        };
        if in_flight + headroom > self.window() {
            self.filled_until = board.next();
        }
    }

    /// Sending begins again. The window halves for each timeout of silence (RFC 2861 §3).
    pub(super) fn resume(&mut self, now: Instant, timeout: Duration, mss: usize) {
        let halvings = (now - self.clock).total_micros() / timeout.total_micros();
        let window = (self.window() >> halvings.min(31)).max(initial_window(mss));
        if halvings > 0 && window < self.window() {
            self.cubic.threshold = self.cubic.threshold.max(0.75 * self.cubic.window);
            self.cubic.restart(window as f64);
        }
        self.clock = now;
    }

    /// Ends a recovery if all that was outstanding at its start has arrived, and says so.
    pub(super) fn finish_recovery(&mut self, board: &Scoreboard) -> bool {
        let finished = self.phase != Phase::Open && board.acknowledged() >= self.recovery_end;
        if finished && std::mem::replace(&mut self.phase, Phase::Open) != Phase::Timeout {
            self.cubic.window = self.cubic.threshold;
        }
        finished
    }

    fn note_loss(&mut self, board: &Scoreboard, mss: usize) {
        if self.phase == Phase::Open {
            self.undo = Some(Undo {
                cubic: self.cubic,
                repeated: board.acknowledged()..board.acknowledged(),
                unconfirmed: 0,
            });
            self.cubic.note_loss(mss as f64);
        }
        self.recovery_end = board.next();
    }

    pub(super) fn time_out(&mut self, board: &Scoreboard, mss: usize) {
        self.note_loss(board, mss);
        self.phase = Phase::Timeout;
        self.cubic.restart(mss as f64);
    }

    /// Answers a loss that a tail probe has already repaired (RFC 8985 §7.4.2).
    pub(super) fn note_repaired_loss(&mut self, mss: usize) {
        self.cubic.note_loss(mss as f64);
        (self.cubic.window, self.undo) = (self.cubic.threshold, None);
    }

    /// Takes the peer's word that `range` has arrived twice. `None` unless it was sent again for the
    /// latest loss; `true` if that was all, so that nothing was lost and the window is as before.
    pub(super) fn note_duplicate(&mut self, range: &Range<Position>) -> Option<bool> {
        let undo = self
            .undo
            .as_mut()
            .filter(|undo| undo.repeated.start <= range.start && range.end <= undo.repeated.end)?;
        undo.unconfirmed = undo
            .unconfirmed
            .saturating_sub(distance(range.start, range.end));
        let undone = self.undo.take_if(|undo| undo.unconfirmed == 0);
        if let Some(Undo { cubic, .. }) = undone {
            (self.cubic, self.phase) = (cubic, Phase::Open);
        }
        Some(undone.is_some())
    }

    pub(super) fn update(
        &mut self,
        now: Instant,
        news: &News,
        board: &Scoreboard,
        round_trip: &RoundTrip,
        in_flight: usize,
        mss: usize,
    ) {
        let elapsed = now - std::mem::replace(&mut self.clock, now);
        if news.loss && self.phase == Phase::Open {
            self.note_loss(board, mss);
            self.phase = Phase::Recovery {
                flight: board.outstanding(),
                delivered: 0,
                sent: 0,
            };
        }
        if let Phase::Recovery {
            flight,
            delivered,
            sent,
        } = &mut self.phase
        {
            *delivered += news.delivered;
            let threshold = self.cubic.threshold as usize;
            let allowed = if in_flight > threshold {
                let share = *delivered as f64 * self.cubic.threshold / *flight as f64;
                (share.ceil() as usize).saturating_sub(*sent)
            } else {
                let growth = if news.advanced > 0 && !news.loss {
                    mss
                } else {
                    0
                };
                (delivered.saturating_sub(*sent).max(news.delivered) + growth)
                    .min(threshold - in_flight)
            };
            // The first repair waits for nothing.
            self.cubic.window = (in_flight
                + if *sent == 0 {
                    allowed.max(mss)
                } else {
                    allowed
                }) as f64;
            return;
        }
        if board.acknowledged() - news.advanced as Position >= self.filled_until {
            return;
        }
        let (mut delivered, cubic) = (news.delivered as f64, &mut self.cubic);
        let mut growth = 1.0;
        if cubic.threshold.is_infinite() {
            match self.hystart.growth(board, news.round_trip) {
                Some(allowed) => growth = allowed,
                None => cubic.threshold = cubic.window,
            }
        }
        if cubic.is_in_slow_start() {
            let used = delivered.min(cubic.threshold - cubic.window);
            let unproven = (2.0 * self.widest_flight as f64 - cubic.window).max(0.0);
            cubic.window += (used * growth).min(unproven);
            delivered -= used;
        }
        if delivered > 0.0 {
            cubic.grow(
                delivered,
                elapsed,
                round_trip.smoothed().unwrap_or_default(),
                mss as f64,
            );
        }
    }
}
