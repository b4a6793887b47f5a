//! The send side: chooses what to send next, within the peer's window and the congestion window,
//! and keeps the data until it is acknowledged.

mod recovery;
mod send_buffer;

use smoltcp::time::Instant;
use smoltcp::wire::TcpControl;

use super::receive_stream::ReceiveStream;
use crate::memory::{Account, MIN_BUFFER_SIZE};
use crate::options::Algorithm;
use crate::segment::{Header, MAX_PAYLOAD, Position, SequenceSpace, Span, distance};
use crate::tcp::handshake::Handshake;
pub(super) use recovery::{Ack, Timeout};
use recovery::{Delivery, Recovery};
use send_buffer::SendBuffer;

/// The limit on unsent data is twice cwnd, within these bounds.
const MIN_SEND_LIMIT: usize = 128 << 10;
const MAX_SEND_LIMIT: usize = 1 << 20;
/// The most segments in one GSO frame, however small the peer's MSS.
const MAX_GSO_SEGMENTS: usize = 64;
/// The most that one `write_in_place` exposes. That part of the buffer is zeroed first.
const MAX_IN_PLACE_WRITE: usize = 16 * 1024;
/// An MTU probe is sent only if this many segments can follow it, so that its loss shows at once.
const SEGMENTS_AFTER_MTU_PROBE: usize = 3;

/// How to send the last written bytes if they do not fill a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Push {
    /// Wait while an earlier short segment is unacknowledged: Minshall's form of Nagle's algorithm.
    Nagle,
    Now,
    /// Send them now, with a FIN.
    Fin,
}

/// Consecutive segments that leave as one frame, which is later split at `mss`.
pub(super) struct GsoSegment<'a> {
    pub(super) start: Position,
    pub(super) control: TcpControl,
    pub(super) payload: [&'a [u8]; 2],
    pub(super) mss: usize,
    /// Whether it has the CWR flag of ECN.
    pub(super) cwr: bool,
}

pub(super) struct Sender {
    pub(super) sequence_space: SequenceSpace,
    pub(super) recovery: Recovery,
    pub(super) buffer: SendBuffer,
    /// The limit on unacknowledged data, from `SO_SNDBUF` and the memory budget.
    pub(super) buffer_limit: usize,
    unsent_share: usize,
    is_under_pressure: bool,
    /// The end of the latest segment shorter than the MSS.
    short_segment_end: Position,
    /// The position of our FIN, once it is sent.
    fin: Option<Position>,
}

impl Sender {
    /// `last` is the segment that completed the handshake.
    pub(super) fn new(
        now: Instant,
        handshake: &Handshake,
        last: &Header,
        ipv4: bool,
        algorithm: Algorithm,
    ) -> Self {
        Self {
            sequence_space: SequenceSpace(handshake.local.isn),
            recovery: Recovery::new(now, handshake, last, ipv4, algorithm),
            buffer: SendBuffer::new(),
            buffer_limit: 0,
            unsent_share: usize::MAX,
            is_under_pressure: false,
            short_segment_end: 0,
            fin: None,
        }
    }

    pub(super) fn snd_una(&self) -> Position {
        self.recovery.scoreboard.snd_una
    }

    pub(super) fn snd_nxt(&self) -> Position {
        self.recovery.scoreboard.snd_nxt
    }

    /// The oldest acceptable ACK (RFC 5961 §5.2).
    pub(super) fn oldest_ack(&self) -> Position {
        (self.snd_una() - self.recovery.window.largest as Position).max(0)
    }

    /// The position for a pure ACK: SND.NXT, unless the peer would drop that as out of window.
    pub(super) fn pure_ack_position(&self) -> Position {
        (self.recovery.window.end).clamp(self.snd_una(), self.snd_nxt())
    }

    pub(super) fn is_fin_acknowledged(&self) -> bool {
        self.fin.is_some_and(|fin| self.snd_una() > fin)
    }

    /// Lowers the buffer limit to the connection's fair share of memory.
    pub(super) fn limit_to_share(&mut self, account: &Account) {
        self.buffer_limit = self.buffer_limit.min(account.share());
        (self.unsent_share, self.is_under_pressure) =
            (account.unsent_share(), account.is_under_pressure());
    }

    /// How much unsent data to accept from the application: enough to keep cwnd full. Under memory
    /// pressure it is only what fits in the peer's window, so that a peer that never reads cannot
    /// pin a large buffer.
    fn send_limit(&self) -> usize {
        let wanted = self.recovery.congestion.cwnd().saturating_mul(2);
        let limit = (wanted.clamp(MIN_SEND_LIMIT, MAX_SEND_LIMIT))
            .min(self.buffer_limit.min(self.unsent_share));
        match self.is_under_pressure {
            true => limit.min(self.window_from(self.snd_nxt()).max(MIN_BUFFER_SIZE)),
            false => limit,
        }
    }

    /// As in Linux, a writer is woken only once a third of the buffer is free.
    pub(super) fn has_room(&self) -> bool {
        self.buffer.unsent * 3 < self.send_limit().min(self.buffer.capacity()) * 2
    }

    fn write_capacity(&mut self, account: &Account) -> usize {
        if self.buffer.unsent < self.recovery.mtu.mss {
            self.recovery.check_app_limited();
        }
        self.limit_to_share(account);
        self.send_limit().saturating_sub(self.buffer.unsent)
    }

    /// Queues as many of `bytes` as fit, and returns how many.
    pub(super) fn write(&mut self, account: &Account, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.write_capacity(account));
        self.buffer.write(account, &bytes[..len])
    }

    /// `None` if the send buffer is full.
    pub(super) fn write_in_place(
        &mut self,
        account: &Account,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let len = self.write_capacity(account).min(MAX_IN_PLACE_WRITE);
        self.buffer.write_in_place(account, len, fill)
    }

    pub(super) fn window_from(&self, start: Position) -> usize {
        distance(start, self.recovery.window.end)
    }

    pub(super) fn on_ack(&mut self, now: Instant, ack: &Ack<'_>) {
        if ack.ack >= self.snd_una() {
            self.buffer.release(distance(self.snd_una(), ack.ack));
            self.recovery.on_ack(now, ack, self.sequence_space);
        }
    }

    pub(super) fn handle_timers(&mut self, now: Instant) -> Option<Timeout> {
        self.recovery.handle_timers(now, self.buffer.unacked)
    }

    /// Returns whether anything waits to be sent, and if so starts the retransmission timer.
    pub(super) fn prepare_send(&mut self, now: Instant, push: Push) -> bool {
        let has_work = self.buffer.unsent > 0
            || self.recovery.scoreboard.total(Delivery::Lost) > 0
            || self.recovery.tlp.is_pending
            || (push == Push::Fin && self.fin.is_none());
        if has_work {
            self.recovery.start_timer(now);
        }
        has_work
    }

    /// Picks a tail loss probe, a retransmission or new data, in that order, and marks it as sent.
    pub(super) fn next_segment(
        &mut self,
        now: Instant,
        stream: &mut ReceiveStream,
        push: Push,
    ) -> Option<GsoSegment<'_>> {
        // A writer that waits for room has more.
        let unsent = if self.has_room() {
            self.buffer.unsent
        } else {
            usize::MAX
        };
        let wanted = unsent.min(self.window_from(self.snd_nxt()));
        let (mss, available) = (self.recovery.mtu.mss, self.recovery.allowance(now, wanted));
        let (old_snd_nxt, owes_cwr) = (
            self.snd_nxt(),
            self.recovery.has_ecn && self.recovery.congestion.owes_cwr,
        );
        let (range, mss) = if std::mem::take(&mut self.recovery.tlp.is_pending) {
            // A probe ignores cwnd (RFC 8985 §7.3). It is never new data: if only an ACK was lost,
            // the peer would delay the ACK for new data.
            let lost = self.next_retransmission(mss);
            (lost.or_else(|| self.recovery.start_tail_probe())?, mss)
        } else if self.recovery.scoreboard.total(Delivery::Lost) > 0 {
            (self.next_retransmission(available)?, mss)
        } else {
            // A NIC might repeat the CWR flag in each piece of a large segment.
            self.take_new_data(
                now,
                stream,
                if owes_cwr {
                    available.min(mss)
                } else {
                    available
                },
                push,
            )?
        };
        self.recovery.on_sent(now, &range, mss);

        let cwr = owes_cwr && range.start == old_snd_nxt;
        self.recovery.congestion.owes_cwr &= !cwr;
        let has_fin = self.fin.is_some_and(|fin| range.end > fin);
        let control = if has_fin {
            TcpControl::Fin
        } else if range.end == self.snd_nxt() && self.buffer.unsent == 0 {
            TcpControl::Psh
        } else {
            TcpControl::None
        };
        let len = distance(range.start, range.end) - usize::from(has_fin);
        let offset = distance(self.snd_una(), range.start);
        Some(GsoSegment {
            start: range.start,
            control,
            payload: self.buffer.bytes(offset, len),
            cwr,
            mss,
        })
    }

    fn max_gso_len(&self) -> usize {
        let mss = self.recovery.mtu.mss;
        (MAX_PAYLOAD / mss).min(MAX_GSO_SEGMENTS) * mss
    }

    /// The start of the first lost range, up to `limit` bytes.
    fn next_retransmission(&self, limit: usize) -> Option<Span> {
        let mss = self.recovery.mtu.mss;
        let mut records = self.recovery.scoreboard.records();
        let lost = records.find(|record| record.status == Delivery::Lost)?;
        let mut window = self.window_from(lost.start);
        if lost.start == self.snd_una() {
            // If the peer has shrunk its window, this segment serves as the window probe.
            window = window.max(mss);
        }
        let limit = limit.min(window).min(self.max_gso_len());
        let has_fin = self.fin.is_some_and(|fin| lost.end > fin);
        let fits = lost.len() - usize::from(has_fin) <= limit;
        let len = if fits { lost.len() } else { limit / mss * mss };
        (len > 0).then(|| lost.start..lost.start + len as Position)
    }

    /// Counts up to `limit` unsent bytes as sent. Returns their range, including any FIN, and their
    /// segment size, which exceeds the MSS for an MTU probe.
    fn take_new_data(
        &mut self,
        now: Instant,
        stream: &mut ReceiveStream,
        limit: usize,
        push: Push,
    ) -> Option<(Span, usize)> {
        if self.fin.is_some() || self.recovery.scoreboard.is_overfull() {
            return None;
        }
        let (start, unsent, mss) = (self.snd_nxt(), self.buffer.unsent, self.recovery.mtu.mss);
        let room = self.buffer_limit.saturating_sub(self.buffer.unacked);
        let sendable = unsent.min(self.window_from(start)).min(room);
        let mtu_probe = self.recovery.mtu.probe_size(now).filter(|&size| {
            !self.recovery.is_recovering()
                && !self.recovery.scoreboard.is_full()
                && size + SEGMENTS_AFTER_MTU_PROBE * mss
                    <= sendable.min(self.recovery.congestion.cwnd())
        });

        let len = if let Some(size) = mtu_probe {
            if limit == 0 || size > self.recovery.cwnd_available() {
                return None;
            }
            self.recovery.mtu.probe = Some(start..start + size as Position);
            size
        } else {
            let len = sendable.min(limit).min(self.max_gso_len());
            let may_be_short = match len == unsent {
                true => push != Push::Nagle || self.short_segment_end <= self.snd_una(),
                // With nothing outstanding, no ACK will come to make room for a full segment.
                false => len < mss && start == self.snd_una(),
            };
            if may_be_short && !len.is_multiple_of(mss) {
                self.short_segment_end = start + len as Position;
            }
            if may_be_short { len } else { len - len % mss }
        };
        self.buffer.mark_sent(len);
        let mut end = start + len as Position;
        if push == Push::Fin && len == unsent {
            stream.send_fin();
            self.fin = Some(end);
            end += 1;
        }
        (end > start).then(|| (start..end, mtu_probe.unwrap_or(mss)))
    }

    /// Whether it holds more memory than a new sender.
    pub(super) fn is_large(&self) -> bool {
        self.buffer.is_large() || self.recovery.scoreboard.is_large()
    }

    pub(super) fn shrink_to_peak(&mut self, account: &Account) {
        self.buffer.shrink_to_peak(account);
        self.recovery.scoreboard.shrink_to_fit();
    }
}
