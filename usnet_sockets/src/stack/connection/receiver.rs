//! The receiving half: trims what arrives, sizes the window, and decides when to acknowledge.

use std::ops::Range;

use smoltcp::time::{Duration, Instant};

use super::engine::{Engine, HEADROOM, MAX_RECEIVED};
use crate::stack::handshake::Handshake;
use crate::stack::memory::Account;
use crate::stack::segment::{Header, Numbering, Position, distance};
use crate::stack::timestamps;

/// How long an acknowledgement waits for an answer to travel with: Linux's `TCP_DELACK_MIN`.
const ACK_DELAY: Duration = Duration::from_millis(40);
/// The same for a connection's first segment. Most are requests that are answered at once, but a peer
/// may also be holding the rest back by Nagle's algorithm.
const FIRST_ACK_DELAY: Duration = Duration::from_millis(1);
/// How long after a loss a batch is acknowledged twice. A batch can be the sender's whole window,
/// and the loss of its only acknowledgement would cost a timeout.
const CAUTION: Duration = Duration::from_secs(1);
/// A long segment counts as several of at least this length, whatever size the peer has announced.
const LEAST_JOINED: usize = 536 - timestamps::OPTION_LEN;
/// What our SYN offers, if the limits allow.
const FIRST_WINDOW: usize = 65_535;

pub(super) struct Receiver {
    pub(super) numbering: Numbering,
    scale: u8,
    sack: bool,
    mss: usize,
    /// How far ahead of the reader the peer may get. It only grows, and up to `max_lead`.
    lead: usize,
    max_lead: usize,
    /// The program's limit on that. Lowering it takes back nothing that was offered.
    pub(super) cap: usize,
    /// Whether the budget has refused a buffer for that, so that the window is what the buffer holds.
    starved: bool,
    /// What our latest segment acknowledged, and where its window ended.
    acknowledged: Position,
    offered: Position,
    /// Where the peer's FIN is, if it has come before its turn.
    fin: Option<Position>,
    /// What has arrived twice, for the next acknowledgement to say (RFC 2883).
    duplicate: Option<Range<Position>>,
    ack_due: Option<Instant>,
    /// The segments that wait for that.
    unanswered: usize,
    /// Whether the program answers soon enough for acknowledgements to wait for it.
    interactive: bool,
    delays_first_ack: bool,
    data_at: Option<Instant>,
    cautious_until: Instant,
}

impl Receiver {
    pub(super) fn new(
        handshake: &Handshake,
        max_window: usize,
        cap: usize,
        delays_first_ack: bool,
    ) -> Self {
        let (scale, lead) = (handshake.scales().0, cap.min(FIRST_WINDOW));
        Self {
            numbering: Numbering(handshake.theirs.start),
            scale,
            sack: handshake.theirs.sack,
            mss: handshake.mss(),
            lead,
            max_lead: max_window.min(usize::from(u16::MAX) << scale),
            cap,
            starved: false,
            acknowledged: 0,
            offered: lead as Position,
            fin: None,
            duplicate: None,
            ack_due: None,
            unanswered: 0,
            interactive: false,
            delays_first_ack,
            data_at: None,
            cautious_until: Instant::ZERO,
        }
    }

    /// What would be taken. That includes all that was ever offered, although scaling rounds a
    /// window down and so can move its end back (RFC 7323 §2.4).
    pub(super) fn window(&self, engine: &Engine) -> Range<Position> {
        engine.next()
            ..engine
                .next()
                .max(engine.read_so_far() + self.lead as Position)
    }

    /// Takes the payload of an admitted segment, with which `packet` ends, and its FIN. Returns
    /// how often to acknowledge it now, before the rest of its batch.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        (engine, account): (&mut Engine, &Account),
        data: Range<Position>,
        fin: bool,
        packet: &mut [u8],
    ) -> usize {
        let (window, gaps) = (self.window(engine), engine.held().len());
        self.note_duplicate(engine, &data);
        if engine.peer_finished() {
            return 1;
        }
        let start = data.start.max(window.start);
        let most = self
            .fin
            .unwrap_or(Position::MAX)
            .min(start + MAX_RECEIVED as Position);
        let mut end = data.end.min(window.end).min(most);
        if start < end {
            let buffer_end = engine.room_to_receive(account, start..end);
            self.starved |= buffer_end < end && start == window.start;
            end = end.min(buffer_end);
        }
        if start < end {
            let at = |position| packet.len() - distance(position, data.end);
            let wanted = at(start) - HEADROOM..at(end);
            engine.receive(start, &mut packet[wanted]);
            self.data_at = Some(now);
        }
        // A FIN counts only if nothing was cut off before it, and nothing has come after it.
        let is_last = end >= window.start && engine.held().iter().all(|held| held.end <= end);
        if fin && end == data.end && is_last {
            self.fin = Some(end);
        }
        if self.fin == Some(engine.next()) {
            engine.receive_fin();
        }

        // RFC 5681 §4.2. With SACK, one acknowledgement can tell of all the segments of a block.
        let is_plain = gaps == 0 && (data.start, data.end) == (window.start, end);
        let segments = (distance(data.start, data.end) / self.mss.max(LEAST_JOINED)).max(1);
        if !is_plain {
            self.cautious_until = now + CAUTION;
            // This sender counts duplicates, so it needs one for each segment that was joined.
            if !self.sack && data.start > window.start {
                return segments;
            }
            if !self.sack || self.duplicate.is_some() || engine.held().len() > gaps {
                return 1;
            }
        }
        self.unanswered += segments;
        let owed = distance(self.acknowledged, engine.next());
        let may_wait = is_plain && owed <= self.mss && !fin && !self.is_nearly_shut(engine);
        let due = match may_wait {
            true if self.interactive => now + ACK_DELAY,
            true if self.delays_first_ack && data.start == 0 && owed < self.mss => {
                now + FIRST_ACK_DELAY
            }
            _ => now,
        };
        self.ack_due = Some(self.ack_due.map_or(due, |earlier| earlier.min(due)));
        0
    }

    pub(super) fn note_duplicate(&mut self, engine: &Engine, data: &Range<Position>) {
        let whole = Position::MIN..engine.next();
        self.duplicate = [&whole]
            .into_iter()
            .chain(engine.held())
            .map(|have| have.start.max(data.start)..have.end.min(data.end))
            .find(|overlap| !overlap.is_empty());
    }

    fn is_nearly_shut(&self, engine: &Engine) -> bool {
        distance(engine.next(), self.offered) < self.mss
    }

    /// Notes that the program has read `len` bytes. The window grows while it keeps up.
    pub(super) fn note_read(&mut self, engine: &Engine, len: usize) {
        if engine.unread() <= self.lead / 4 {
            self.lead = (self.lead + 2 * len)
                .min(self.max_lead)
                .min(self.cap.max(self.lead));
        }
    }

    /// Lets the window try once more for what the budget refused.
    pub(super) fn forget_starving(&mut self) {
        self.starved = false;
    }

    pub(super) fn is_starved(&self) -> bool {
        self.starved
    }

    /// Where the window should end. It opens in no silly steps (RFC 9293 §3.8.6.2.2).
    fn edge(&self, engine: &Engine) -> Position {
        let lead = match self.starved {
            true => self.lead.min(engine.receive_size()),
            false => self.lead,
        };
        let ahead = |len: usize| engine.read_so_far() + len as Position;
        let edge = ahead(lead).min(ahead(self.cap).max(self.offered));
        match distance(self.offered, edge) < self.mss.min(lead.min(self.cap) / 2) {
            true => edge.min(self.offered),
            false => edge,
        }
    }

    /// How many segments must go out now: to acknowledge, or because the window has doubled.
    pub(super) fn acks_due(&mut self, now: Instant, engine: &Engine) -> usize {
        if let Some(due) = self.ack_due.filter(|&due| due <= now) {
            // It has waited in vain.
            self.interactive &= self.data_at.is_none_or(|data_at| due < data_at + ACK_DELAY);
            // Never two for one segment (RFC 5681 §4.2), nor to a sender that counts duplicates.
            return 1 + usize::from(self.unanswered > 1 && self.sack && now < self.cautious_until);
        }
        let open = |edge| distance(engine.next(), edge);
        let (left, could) = (open(self.offered), open(self.edge(engine)));
        let has_doubled = left <= self.lead / 2 && could >> self.scale > (2 * left) >> self.scale;
        usize::from(has_doubled && !engine.peer_finished())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.ack_due
    }

    /// Last.ACK.sent of RFC 7323.
    pub(super) fn last_ack_sent(&self) -> Position {
        self.acknowledged
    }

    /// The window field of our latest segment.
    pub(super) fn last_window_sent(&self) -> u16 {
        (distance(self.acknowledged, self.offered) >> self.scale) as u16
    }

    /// Puts the acknowledgement and the window into a segment that is about to be sent.
    pub(super) fn stamp(&mut self, engine: &Engine, header: &mut Header) {
        (self.acknowledged, self.offered) = (engine.next(), self.edge(engine));
        header.ack_number = Some(self.numbering.number(self.acknowledged));
        header.window_len = self.last_window_sent();
        // Only a segment without data can tell of gaps.
        if !self.sack || engine.held().is_empty() {
            (self.ack_due, self.unanswered) = (None, 0);
        }
    }

    /// Whether acknowledgements do not wait for the program's answer. As `TCP_QUICKACK`, a `change`
    /// holds only until the program shows otherwise.
    pub(super) fn quick_ack(&mut self, change: Option<bool>) -> bool {
        if let Some(quick) = change {
            self.interactive = !quick;
            self.ack_due = self
                .ack_due
                .map(|due| if quick { Instant::ZERO } else { due });
        }
        !self.interactive
    }

    /// Notes that the program's data is going out.
    pub(super) fn note_answer(&mut self, now: Instant) {
        self.interactive |= self
            .data_at
            .is_some_and(|data_at| now < data_at + ACK_DELAY);
    }

    /// The SACK option for a segment without data that is about to be sent.
    pub(super) fn blocks(&mut self, engine: &Engine) -> [Option<(u32, u32)>; 3] {
        let duplicate = self.duplicate.take();
        (self.ack_due, self.unanswered) = (None, 0);
        let mut ranges = duplicate.iter().chain(engine.held()).filter(|_| self.sack);
        let number = |position| self.numbering.number(position).0 as u32;
        std::array::from_fn(|_| {
            ranges
                .next()
                .map(|range| (number(range.start), number(range.end)))
        })
    }
}
