//! What the sender learns from an acknowledgement.

use std::ops::Range;

use smoltcp::time::Instant;
use smoltcp::wire::TcpSeqNumber;

use super::scoreboard::Record;
use super::{Fate, News, Phase, Sender};
use crate::stack::segment::{Header, Position, distance};

/// How many segments must overtake one for it to count as lost (RFC 5681 §3.2).
const OVERTAKEN: usize = 3;

/// A segment that the guard has admitted.
pub(in crate::stack::connection) struct Acknowledgement<'a> {
    pub(in crate::stack::connection) header: &'a Header,
    /// What it acknowledges in our stream, and where it starts in the peer's.
    pub(in crate::stack::connection) end: Position,
    pub(in crate::stack::connection) start: Position,
    /// Whether it has neither data nor a FIN.
    pub(in crate::stack::connection) bare: bool,
}

impl Sender {
    pub(in crate::stack::connection) fn acknowledge(
        &mut self,
        now: Instant,
        ack: &Acknowledgement<'_>,
    ) {
        if ack.end < self.board.acknowledged() {
            return;
        }
        let (old_window_end, was_closed) = (self.window_end, self.is_window_closed());
        let advanced = distance(self.board.acknowledged(), ack.end);
        self.update_window(ack, advanced > 0);

        let (duplicate, blocks) = self.blocks(ack);
        let mut news = self.deliver(now, ack.end, &blocks);
        news.advanced = advanced;
        self.retained.release(advanced);
        let is_echo = ack.bare && advanced == 0 && self.window_end == old_window_end;
        self.judge_repetitions(ack.end, duplicate, is_echo && news.delivered == 0);
        if self.congestion.finish_recovery(&self.board) {
            self.rack.note_recovery();
        }
        if !self.sack {
            self.count_duplicates(&mut news, is_echo);
        }

        let reopened = was_closed && self.window_end > old_window_end.max(ack.end);
        if reopened && advanced == 0 && self.board.outstanding() > 0 {
            // The peer had no room for what is in flight. The answer to this will show how much.
            self.board.lose_first(self.mtu.mss());
        }
        if reopened {
            self.round_trip.forget_backoff();
        }
        if advanced > 0 || reopened {
            self.timeout_at =
                (self.board.outstanding() > 0).then(|| now + self.round_trip.timeout());
        }
        if advanced > 0 || reopened || self.is_window_closed() {
            (self.waiting_since, self.timeouts) = (now, 0);
        }
        if news.delivered > 0 || news.loss || advanced > 0 {
            (self.probes, self.probe_owed) = (0, false);
            self.detect_loss(now, news);
            self.schedule_probe(now);
        }
    }

    /// RFC 9293 §3.10.7.4: a segment that was overtaken has an old window.
    fn update_window(&mut self, ack: &Acknowledgement<'_>, advances: bool) {
        let window = usize::from(ack.header.window_len) << self.scale;
        let end = ack.end + window as Position;
        let is_newer = match ack.start.cmp(&self.window_stated_at) {
            std::cmp::Ordering::Equal => end > self.window_end || window == 0,
            order => order.is_gt(),
        };
        if advances || is_newer {
            (self.window_end, self.window_stated_at) = (end, ack.start);
            self.widest_window = self.widest_window.max(window);
        }
    }

    /// What the SACK option says has arrived twice (RFC 2883 §5), and its other blocks in order.
    /// Those that name what was never sent come out empty.
    fn blocks(&self, ack: &Acknowledgement<'_>) -> (Option<Range<Position>>, [Range<Position>; 3]) {
        let position = |number: u32| {
            self.numbering
                .position(TcpSeqNumber(number as i32), ack.end)
        };
        let mut blocks = ack.header.sack_ranges.map(|block| {
            block
                .map(|(start, end)| position(start)..position(end))
                .filter(|block| self.sack && block.start >= 0 && block.end <= self.board.next())
                .unwrap_or_default()
        });
        let [first, second, _] = &mut blocks;
        let is_duplicate =
            first.start < ack.end || (second.start <= first.start && first.end <= second.end);
        let duplicate = (is_duplicate && first.start < first.end).then(|| std::mem::take(first));
        blocks.sort_unstable_by_key(|block| block.start);
        (duplicate, blocks)
    }

    fn deliver(&mut self, now: Instant, end: Position, blocks: &[Range<Position>]) -> News {
        let (mut news, mut ambiguous) = (News::default(), false);
        let (mut latest, least) = (None, self.round_trip.least());
        let mut note = |record: &Record| {
            news.delivered += record.len();
            ambiguous |= record.ambiguous;
            latest = latest.max(Some(record.sent_at));
            self.rack.note_delivery(now, record, least);
            self.mtu
                .note_outcome(now, &(record.start..record.end), true);
        };
        self.board.acknowledge(end, &mut note);
        for block in blocks.iter().filter(|block| !block.is_empty()) {
            self.board.sack(block, &mut note);
        }
        match latest.map(|sent_at| now - sent_at) {
            Some(time) if ambiguous => self.round_trip.note_ambiguous(time),
            Some(time) => self.round_trip.measure(*news.round_trip.insert(time)),
            None => {}
        }
        news
    }

    /// Finds out whether what was sent again had to be (RFC 8985 §7.4.2, RFC 3708).
    fn judge_repetitions(
        &mut self,
        end: Position,
        duplicate: Option<Range<Position>>,
        is_echo: bool,
    ) {
        if let Some(tail) = self.repeated_tail.filter(|&tail| end >= tail) {
            if duplicate
                .as_ref()
                .map_or(is_echo, |duplicate| duplicate.end == tail)
            {
                self.repeated_tail = None;
                return;
            }
            if end > tail {
                self.repeated_tail = None;
                self.congestion.note_repaired_loss(self.mtu.mss());
            }
        }
        if let Some(undone) =
            duplicate.and_then(|duplicate| self.congestion.note_duplicate(&duplicate))
        {
            self.rack.note_mistake(&self.board);
            if undone {
                self.board.change_all(Fate::Lost, Fate::InFlight);
            }
        }
    }

    /// NewReno (RFC 6582), for a peer without SACK.
    fn count_duplicates(&mut self, news: &mut News, is_echo: bool) {
        let (mss, phase) = (self.mtu.mss(), self.congestion.phase());
        let recovering = matches!(phase, Phase::Recovery { .. });
        if news.advanced > 0 {
            let counted = self
                .duplicate_acks
                .min(news.advanced.saturating_sub(1) / mss);
            news.delivered -= counted * mss;
            self.duplicate_acks = if recovering {
                self.duplicate_acks - counted
            } else {
                0
            };
            news.loss = recovering;
        } else if is_echo
            && self.in_flight() > 0
            && !self.is_window_closed()
            && (recovering || self.congestion.is_past_loss(&self.board))
        {
            self.duplicate_acks += 1;
            news.delivered = if recovering { mss } else { 0 };
            news.loss = !recovering && self.duplicate_acks == OVERTAKEN;
        }
        if news.loss {
            self.board.lose_first(mss);
        }
    }

    /// Marks what is lost by now, and sets the congestion window by that and the other `news`.
    pub(super) fn detect_loss(&mut self, now: Instant, mut news: News) {
        let mss = self.mtu.mss();
        if self.sack {
            let likely = self.congestion.phase() != Phase::Open
                || self.board.total(Fate::Sacked) >= OVERTAKEN * mss;
            let window = self.rack.reordering_window(&self.round_trip, likely);
            self.reordering_at = self.rack.detect(now, &mut self.board, window, |record| {
                // A probe of the path's MTU is expected to be lost (RFC 4821 §7.6.2).
                news.loss |= !self.mtu.is_probe(&(record.start..record.end));
            });
        }
        if news.loss {
            self.repeated_tail = None;
        }
        let in_flight = self.in_flight();
        self.congestion
            .update(now, &news, &self.board, &self.round_trip, in_flight, mss);
    }
}
