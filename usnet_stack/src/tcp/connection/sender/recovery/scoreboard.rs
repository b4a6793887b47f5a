//! The SACK scoreboard: whether each range from SND.UNA to SND.NXT is in flight, lost or SACKed.

use std::collections::VecDeque;

use smoltcp::time::Instant;

use super::delivery_rate::Progress;
use crate::segment::{Position, Span, distance};

/// The limit on records is `MIN_RECORDS`, plus one for each `BYTES_PER_RECORD` outstanding, up to
/// `MAX_RECORDS`. At the limit SACK blocks split no more records, so a peer cannot make ACKs
/// arbitrarily expensive.
const MIN_RECORDS: usize = 64;
const BYTES_PER_RECORD: usize = 512;
const MAX_RECORDS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    InFlight,
    /// Considered lost, and not yet retransmitted.
    Lost,
    Sacked,
}

/// A range that was sent at one time and has one status. The FIN counts as a byte.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SentRecord {
    pub(crate) start: Position,
    pub(crate) end: Position,
    pub(crate) sent_at: Instant,
    pub(crate) progress: Progress,
    pub(crate) status: Delivery,
    /// Whether any part was also sent before `sent_at`, so that the record gives no RTT sample.
    /// Merging records sets this too.
    pub(crate) retransmitted: bool,
}

impl SentRecord {
    pub(crate) fn len(&self) -> usize {
        distance(self.start, self.end)
    }

    pub(crate) fn span(&self) -> Span {
        self.start..self.end
    }
}

#[derive(Default)]
pub(crate) struct Scoreboard {
    /// In order and without gaps, from `snd_una` to `snd_nxt`.
    records: VecDeque<SentRecord>,
    pub(crate) snd_una: Position,
    pub(crate) snd_nxt: Position,
    /// The number of bytes in each [`Delivery`] state.
    totals: [usize; 3],
}

impl Scoreboard {
    pub(crate) fn outstanding(&self) -> usize {
        distance(self.snd_una, self.snd_nxt)
    }

    pub(crate) fn total(&self, status: Delivery) -> usize {
        self.totals[status as usize]
    }

    fn record_limit(&self) -> usize {
        (MIN_RECORDS + self.outstanding() / BYTES_PER_RECORD).min(MAX_RECORDS)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.records.len() >= self.record_limit()
    }

    /// Whether there are too many records despite merging, so that no new data may be sent.
    pub(crate) fn is_overfull(&self) -> bool {
        self.records.len() >= 2 * self.record_limit()
    }

    pub(crate) fn records(&self) -> impl DoubleEndedIterator<Item = &SentRecord> {
        self.records.iter()
    }

    /// Records the transmission of `len` new bytes.
    pub(crate) fn push(&mut self, now: Instant, len: usize, progress: Progress) {
        let start = self.snd_nxt;
        self.snd_nxt += len as Position;
        self.totals[Delivery::InFlight as usize] += len;
        self.records.push_back(SentRecord {
            start,
            end: self.snd_nxt,
            sent_at: now,
            progress,
            status: Delivery::InFlight,
            retransmitted: false,
        });
        if self.is_full() {
            self.merge(self.records.len() - 1, Delivery::InFlight);
        }
    }

    /// Records the retransmission of `range`, which lies within one record.
    pub(crate) fn retransmit(&mut self, now: Instant, range: &Span, progress: Progress) {
        let index = self.split(range.start);
        self.split(range.end);
        self.set_status(index, Delivery::InFlight);
        let record = &mut self.records[index];
        (record.sent_at, record.progress, record.retransmitted) = (now, progress, true);
        if self.is_full() {
            self.merge(index, Delivery::InFlight);
        }
    }

    /// Handles a cumulative ACK, and calls `delivered` for each range that was not SACKed before.
    pub(crate) fn acknowledge(&mut self, end: Position, delivered: &mut impl FnMut(&SentRecord)) {
        while let Some(first) = self.records.front_mut().filter(|first| first.start < end) {
            let part = SentRecord {
                end: end.min(first.end),
                ..*first
            };
            first.start = part.end;
            if first.start == first.end {
                self.records.pop_front();
            }
            self.totals[part.status as usize] -= part.len();
            if part.status != Delivery::Sacked {
                delivered(&part);
            }
        }
        self.snd_una = end;
    }

    /// Handles a SACK block, and calls `delivered` for each newly SACKed range.
    pub(crate) fn sack(&mut self, block: &Span, delivered: &mut impl FnMut(&SentRecord)) {
        if !self.is_full() {
            self.split(block.start);
            self.split(block.end);
        }
        let mut index = self.records.partition_point(|it| it.start < block.start);
        while let Some(record) = self.records.get(index).filter(|it| it.end <= block.end) {
            if record.status != Delivery::Sacked {
                delivered(record);
                self.set_status(index, Delivery::Sacked);
            }
            index += usize::from(!self.merge(index, Delivery::Sacked));
        }
        self.merge(index, Delivery::Sacked);
    }

    /// Marks the records in flight for which `is_lost` returns `true`. Stops at the first `None`.
    pub(crate) fn mark_lost(&mut self, mut is_lost: impl FnMut(&SentRecord) -> Option<bool>) {
        for index in 0..self.records.len() {
            if self.records[index].status == Delivery::InFlight {
                match is_lost(&self.records[index]) {
                    Some(true) => self.set_status(index, Delivery::Lost),
                    Some(false) => {}
                    None => break,
                }
            }
        }
    }

    /// Marks at most `len` bytes at SND.UNA as lost.
    pub(crate) fn mark_head_lost(&mut self, len: usize) {
        self.split(self.snd_una + len as Position);
        self.set_status(0, Delivery::Lost);
    }

    pub(crate) fn change_all(&mut self, from: Delivery, to: Delivery) {
        for record in self.records.iter_mut().filter(|it| it.status == from) {
            record.status = to;
        }
        self.totals[to as usize] += std::mem::take(&mut self.totals[from as usize]);
    }

    pub(crate) fn is_large(&self) -> bool {
        self.records.capacity() > 16
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.records.shrink_to_fit();
    }

    fn set_status(&mut self, index: usize, status: Delivery) {
        let record = &mut self.records[index];
        self.totals[record.status as usize] -= record.len();
        self.totals[status as usize] += record.len();
        record.status = status;
    }

    /// Splits the record that contains `position`, unless it is SACKed. Returns the index of the
    /// record that then contains `position`.
    fn split(&mut self, position: Position) -> usize {
        let index = self.records.partition_point(|it| it.end <= position);
        match self.records.get_mut(index) {
            Some(record) if record.start < position && record.status != Delivery::Sacked => {
                let rest = SentRecord {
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

    /// Merges a record into the previous one, if both have this status.
    fn merge(&mut self, index: usize, status: Delivery) -> bool {
        let has_status = |index| matches!(self.records.get(index), Some(it) if it.status == status);
        let merges = index > 0 && has_status(index - 1) && has_status(index);
        if merges && let Some(later) = self.records.remove(index) {
            let earlier = &mut self.records[index - 1];
            (earlier.end, earlier.retransmitted) = (later.end, true);
            earlier.sent_at = earlier.sent_at.max(later.sent_at);
        }
        merges
    }
}
