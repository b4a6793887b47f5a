//! What has become of each range that was sent and is not yet acknowledged in order.

use std::collections::VecDeque;
use std::ops::Range;

use smoltcp::time::Instant;

use crate::stack::segment::{Position, distance};

/// There is room for this many records, and one more for each so many bytes, up to a most. Then a
/// peer's SACK blocks split none, so that it cannot make each acknowledgement cost more.
const FEWEST_RECORDS: usize = 64;
const BYTES_PER_RECORD: usize = 512;
const MOST_RECORDS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    InFlight,
    /// And not yet sent again.
    Lost,
    Sacked,
}

/// Bytes that were sent together, and have fared alike. The FIN counts as a byte.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) start: Position,
    pub(super) end: Position,
    pub(super) sent_at: Instant,
    pub(super) fate: Fate,
    /// Whether any of it was also sent at an earlier time.
    pub(super) ambiguous: bool,
}

impl Record {
    pub(super) fn len(&self) -> usize {
        distance(self.start, self.end)
    }
}

#[derive(Default)]
pub(super) struct Scoreboard {
    /// In order and without gaps, from `acknowledged` to `next`.
    records: VecDeque<Record>,
    acknowledged: Position,
    next: Position,
    /// The bytes with each fate.
    totals: [usize; 3],
}

impl Scoreboard {
    /// RFC 9293's SND.UNA.
    pub(super) fn acknowledged(&self) -> Position {
        self.acknowledged
    }

    /// RFC 9293's SND.NXT.
    pub(super) fn next(&self) -> Position {
        self.next
    }

    pub(super) fn outstanding(&self) -> usize {
        distance(self.acknowledged, self.next)
    }

    pub(super) fn total(&self, fate: Fate) -> usize {
        self.totals[fate as usize]
    }

    fn room(&self) -> usize {
        (FEWEST_RECORDS + self.outstanding() / BYTES_PER_RECORD).min(MOST_RECORDS)
    }

    pub(super) fn is_full(&self) -> bool {
        self.records.len() >= self.room()
    }

    /// Whether merging has not helped, and no new data may be sent.
    pub(super) fn is_overfull(&self) -> bool {
        self.records.len() >= 2 * self.room()
    }

    pub(super) fn records(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.records.iter()
    }

    /// Notes that `len` new bytes are being sent.
    pub(super) fn push(&mut self, now: Instant, len: usize) {
        let start = self.next;
        self.next += len as Position;
        self.totals[Fate::InFlight as usize] += len;
        self.records.push_back(Record {
            start,
            end: self.next,
            sent_at: now,
            fate: Fate::InFlight,
            ambiguous: false,
        });
        if self.is_full() {
            self.join(self.records.len() - 1, Fate::InFlight);
        }
    }

    /// Notes that part of one record is being sent again.
    pub(super) fn repeat(&mut self, now: Instant, range: &Range<Position>) {
        let index = self.split(range.start);
        self.split(range.end);
        self.set_fate(index, Fate::InFlight);
        (self.records[index].sent_at, self.records[index].ambiguous) = (now, true);
        if self.is_full() {
            self.join(index, Fate::InFlight);
        }
    }

    /// Takes a cumulative acknowledgement, and reports what that newly delivers.
    pub(super) fn acknowledge(&mut self, end: Position, delivered: &mut impl FnMut(&Record)) {
        while let Some(first) = self.records.front_mut().filter(|first| first.start < end) {
            let part = Record {
                end: end.min(first.end),
                ..*first
            };
            first.start = part.end;
            if first.start == first.end {
                self.records.pop_front();
            }
            self.totals[part.fate as usize] -= part.len();
            if part.fate != Fate::Sacked {
                delivered(&part);
            }
        }
        self.acknowledged = end;
    }

    /// Takes a SACK block, and reports what that newly delivers.
    pub(super) fn sack(&mut self, block: &Range<Position>, delivered: &mut impl FnMut(&Record)) {
        if !self.is_full() {
            self.split(block.start);
            self.split(block.end);
        }
        let mut index = self
            .records
            .partition_point(|record| record.start < block.start);
        while let Some(record) = self
            .records
            .get(index)
            .filter(|record| record.end <= block.end)
        {
            if record.fate != Fate::Sacked {
                delivered(record);
                self.set_fate(index, Fate::Sacked);
            }
            index += usize::from(!self.join(index, Fate::Sacked));
        }
        self.join(index, Fate::Sacked);
    }

    /// Asks `is_lost` about each record in flight, in order, until it returns `None`.
    pub(super) fn lose(&mut self, mut is_lost: impl FnMut(&Record) -> Option<bool>) {
        for index in 0..self.records.len() {
            if self.records[index].fate == Fate::InFlight {
                match is_lost(&self.records[index]) {
                    Some(true) => self.set_fate(index, Fate::Lost),
                    Some(false) => {}
                    None => break,
                }
            }
        }
    }

    /// Takes up to the first `len` bytes for lost.
    pub(super) fn lose_first(&mut self, len: usize) {
        self.split(self.acknowledged + len as Position);
        self.set_fate(0, Fate::Lost);
    }

    pub(super) fn change_all(&mut self, from: Fate, to: Fate) {
        for index in 0..self.records.len() {
            if self.records[index].fate == from {
                self.set_fate(index, to);
            }
        }
    }

    pub(super) fn is_large(&self) -> bool {
        self.records.capacity() > 16
    }

    pub(super) fn trim(&mut self) {
        self.records.shrink_to_fit();
    }

    fn set_fate(&mut self, index: usize, fate: Fate) {
        let record = &mut self.records[index];
        self.totals[record.fate as usize] -= record.len();
        self.totals[fate as usize] += record.len();
        record.fate = fate;
    }

    /// Makes a record start at `position`, unless that is within a sacked one. Returns its index.
    fn split(&mut self, position: Position) -> usize {
        let index = self
            .records
            .partition_point(|record| record.end <= position);
        match self.records.get_mut(index) {
            Some(record) if record.start < position && record.fate != Fate::Sacked => {
                let rest = Record {
                    start: position,
                    ..*record
                };
                record.end = position;
                self.records.insert(index + 1, rest);
                index + 1
            }
            _ => index,
        }
    }

    /// Makes a record part of the one before it, if both have this fate.
    fn join(&mut self, index: usize, fate: Fate) -> bool {
        let has_fate = |index: usize| {
            self.records
                .get(index)
                .is_some_and(|record| record.fate == fate)
        };
        let joins = index > 0 && has_fate(index - 1) && has_fate(index);
        if joins && let Some(later) = self.records.remove(index) {
            let earlier = &mut self.records[index - 1];
            (earlier.end, earlier.ambiguous) = (later.end, true);
            earlier.sent_at = earlier.sent_at.max(later.sent_at);
        }
        joins
    }
}
