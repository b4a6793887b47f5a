//! What to send next: a repair, new data, or a probe.

use std::ops::Range;

use smoltcp::time::Instant;

use super::{Fate, Phase, Sender};
use crate::stack::connection::engine::Engine;
use crate::stack::memory::Account;
use crate::stack::segment::{MAX_PAYLOAD, Position, distance};

/// The most segments in a burst, however small a peer has them be.
const MAX_SEGMENTS: usize = 64;
/// How many segments must be able to follow a probe of the MTU, so that its loss shows at once.
const FOLLOWERS: usize = 3;

/// What becomes of the last bytes that were written, if they do not fill a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::stack::connection) enum Push {
    /// They wait while an earlier such segment is unacknowledged: Nagle's rule in Minshall's form.
    Nagle,
    Now,
    /// They go now, with a FIN.
    Finish,
}

/// Segments that leave in one frame.
pub(in crate::stack::connection) struct Burst<'a> {
    pub(in crate::stack::connection) start: Position,
    pub(in crate::stack::connection) payload: [&'a [u8]; 2],
    pub(in crate::stack::connection) mss: usize,
    pub(in crate::stack::connection) fin: bool,
    /// Whether it ends with the last byte that was written.
    pub(in crate::stack::connection) last: bool,
}

impl Sender {
    /// Whether anything waits to be sent. If so, the timeout is running from now at the latest.
    pub(in crate::stack::connection) fn look_for_work(
        &mut self,
        now: Instant,
        engine: &Engine,
        push: Push,
    ) -> bool {
        let has_work = engine.unsent() > 0
            || self.board.total(Fate::Lost) > 0
            || self.probe_owed
            || (push == Push::Finish && self.fin.is_none());
        if has_work && self.timeout_at.is_none() {
            let timeout = self.round_trip.timeout();
            self.congestion.resume(now, timeout, self.mtu.mss());
            (self.waiting_since, self.timeout_at) = (now, Some(now + timeout));
        }
        has_work
    }

    /// Notes the next burst as sent, and returns it.
    pub(in crate::stack::connection) fn next_burst(
        &mut self,
        now: Instant,
        (engine, account): (&mut Engine, &Account),
        push: Push,
    ) -> Option<Burst<'_>> {
        let (mss, idle) = (self.mtu.mss(), self.board.outstanding() == 0);
        let room = match self.in_flight() {
            0 => self.congestion.window().max(mss),
            in_flight => self.congestion.window().saturating_sub(in_flight),
        };
        let sent_before = self.board.next();
        let (range, mss) = if std::mem::take(&mut self.probe_owed) {
            (self.probe(now)?, mss)
        } else if self.board.total(Fate::Lost) > 0 {
            (self.repair(now, room)?, mss)
        } else {
            self.fresh(now, (engine, account), room, push)?
        };
        let (len, repeated) = (distance(range.start, range.end), range.start < sent_before);
        let in_flight = self.in_flight();
        self.congestion
            .note_sent(&self.board, &range, repeated, in_flight, mss);
        if idle {
            self.timeout_at = Some(now + self.round_trip.timeout());
        }
        self.schedule_probe(now);

        let fin = self.fin.is_some_and(|fin| range.end > fin);
        let offset = distance(self.board.acknowledged(), range.start);
        Some(Burst {
            start: range.start,
            payload: self.retained.bytes(offset, len - usize::from(fin)),
            mss,
            fin,
            last: range.end == self.board.next() && engine.unsent() == 0,
        })
    }

    fn most_in_burst(&self) -> usize {
        (MAX_PAYLOAD / self.mtu.mss()).min(MAX_SEGMENTS) * self.mtu.mss()
    }

    fn repair(&mut self, now: Instant, room: usize) -> Option<Range<Position>> {
        let (mss, lost) = (
            self.mtu.mss(),
            *self
                .board
                .records()
                .find(|record| record.fate == Fate::Lost)?,
        );
        let mut window = distance(lost.start, self.window_end);
        if lost.start == self.board.acknowledged() {
            // Where the peer has taken its window back, this is what asks for a new one.
            window = window.max(mss);
        }
        let room = room.min(window).min(self.most_in_burst());
        let data_len = lost.len() - usize::from(self.fin.is_some_and(|fin| lost.end > fin));
        let len = if data_len <= room {
            lost.len()
        } else {
            room - room % mss
        };
        (len > 0).then(|| self.repeat(now, lost.start..lost.start + len as Position))
    }

    /// Sends a repair or else the last segment in flight, whatever the window (RFC 8985 §7.3). It is
    /// never new data: if only an acknowledgement was lost, the peer would delay the one for that.
    fn probe(&mut self, now: Instant) -> Option<Range<Position>> {
        if let Some(repair) = self.repair(now, self.mtu.mss()) {
            return Some(repair);
        }
        let tail = *self
            .board
            .records()
            .rfind(|record| record.fate == Fate::InFlight)?;
        if self.congestion.phase() == Phase::Open {
            self.repeated_tail = Some(tail.end);
        }
        Some(self.repeat(
            now,
            tail.start.max(tail.end - self.mtu.mss() as Position)..tail.end,
        ))
    }

    fn repeat(&mut self, now: Instant, range: Range<Position>) -> Range<Position> {
        self.board.repeat(now, &range);
        self.mtu.note_outcome(now, &range, false);
        range
    }

    /// Takes new bytes from the engine. Returns their range and the size of their segments.
    fn fresh(
        &mut self,
        now: Instant,
        (engine, account): (&mut Engine, &Account),
        room: usize,
        push: Push,
    ) -> Option<(Range<Position>, usize)> {
        if self.fin.is_some() || self.board.is_overfull() {
            return None;
        }
        let (start, unsent, mss) = (self.board.next(), engine.unsent(), self.mtu.mss());
        let window = distance(start, self.window_end)
            .min(self.max_retained.saturating_sub(self.retained.len()));
        let can_follow =
            |size| size + FOLLOWERS * mss <= unsent.min(window).min(self.congestion.window());
        let calm = self.congestion.phase() == Phase::Open && !self.board.is_full();
        let probe = self
            .mtu
            .probe_size(now)
            .filter(|&size| calm && can_follow(size));
        let probe = probe.filter(|&size| self.retained.reserve(account, size) == size);

        let len = if let Some(size) = probe {
            (size <= room).then(|| self.mtu.note_probe(start..start + size as Position))?;
            size
        } else {
            let wanted = unsent.min(window).min(room).min(self.most_in_burst());
            let len = self.retained.reserve(account, wanted);
            let may_be_small = match len == unsent {
                true => push != Push::Nagle || self.small_end <= self.board.acknowledged(),
                // No acknowledgement is coming that would make room for a full one.
                false => len < mss && self.board.outstanding() == 0,
            };
            if may_be_small && !len.is_multiple_of(mss) {
                self.small_end = start + len as Position;
            }
            if may_be_small { len } else { len - len % mss }
        };
        self.retained.pull(engine, len);
        if push == Push::Finish && len == unsent {
            engine.send_fin();
            self.fin = Some(start + len as Position);
        }
        let len = len + usize::from(self.fin.is_some());
        (len > 0).then(|| {
            self.board.push(now, len);
            (start..self.board.next(), probe.unwrap_or(mss))
        })
    }
}
