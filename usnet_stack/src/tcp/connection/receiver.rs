//! The receive side: trims segments to the window, sizes the window, and schedules ACKs.

use smoltcp::time::{Duration, Instant};
use smoltcp::wire::TcpControl;

use super::receive_stream::{MAX_RECEIVED, ReceiveStream};
use super::smol_socket::HEADROOM;
use crate::memory::Account;
use crate::options::Limits;
use crate::segment::{
    CONGESTION_EXPERIENCED, Header, Position, Segment, SequenceSpace, Span, distance,
};
use crate::tcp::handshake::Handshake;
use crate::tcp::timestamps;

/// The delayed-ACK timeout: Linux's `TCP_DELACK_MIN`.
const ACK_DELAY: Duration = Duration::from_millis(40);
/// The delayed-ACK timeout for a connection's first segment. That is usually a request whose
/// response can carry the ACK. It is short because Nagle's algorithm may be holding back the rest
/// of the request.
const FIRST_ACK_DELAY: Duration = Duration::from_millis(1);
/// For this long after a loss, each batch of segments gets two ACKs. A batch can be the sender's
/// whole window, and losing its only ACK would cost an RTO.
const DOUBLE_ACK_PERIOD: Duration = Duration::from_secs(1);
/// A segment coalesced by GRO counts as several of at least this size, however small the peer's
/// MSS. This bounds the duplicate ACKs that one packet can cause.
const MIN_COALESCED_MSS: usize = 536 - timestamps::OPTION_LEN;
/// The window in our SYN, unless `SO_RCVBUF` is smaller.
const INITIAL_WINDOW: usize = 65_535;

#[derive(Default)]
pub(super) struct Receiver {
    pub(super) sequence_space: SequenceSpace,
    window_scale: u8,
    sack: bool,
    mss: usize,
    /// The receive window, measured from the application's read position. It only grows.
    window_size: usize,
    max_window_size: usize,
    /// The limit from `SO_RCVBUF` and the memory budget. It never shrinks an advertised window.
    pub(super) window_clamp: usize,
    /// Set when the budget refuses a larger buffer, to limit the window to the buffer's size.
    pub(super) is_buffer_limited: bool,
    /// The ACK number in our latest segment: Last.ACK.sent of RFC 7323.
    pub(super) last_ack_sent: Position,
    /// The right edge of the window in our latest segment.
    advertised_end: Position,
    /// The position of the peer's FIN, which may have arrived out of order.
    fin: Option<Position>,
    /// A range received twice, for the next ACK to report by D-SACK (RFC 2883).
    dsack: Option<Span>,
    pub(super) ack_due: Option<Instant>,
    unacked_segments: usize,
    /// Linux's ping-pong mode: the application responds quickly enough for ACKs to be delayed.
    is_interactive: bool,
    delays_first_ack: bool,
    last_data_at: Option<Instant>,
    double_ack_until: Option<Instant>,
    /// Whether a router has marked a segment, and the peer has not reacted yet (RFC 3168 §6.1.3).
    echoes_congestion: bool,
}

impl Receiver {
    pub(super) fn new(handshake: &Handshake, limits: &Limits, window_clamp: usize) -> Self {
        let window_scale = handshake.window_scales().0;
        let window_size = window_clamp.min(INITIAL_WINDOW);
        Self {
            sequence_space: SequenceSpace(handshake.remote.isn),
            window_scale,
            sack: handshake.remote.sack,
            mss: handshake.mss(),
            window_size,
            max_window_size: limits.max_window.min(usize::from(u16::MAX) << window_scale),
            window_clamp,
            advertised_end: window_size as Position,
            delays_first_ack: !limits.has_lazy_timers,
            ..Self::default()
        }
    }

    /// The range of acceptable data. It includes all that was ever advertised, although window
    /// scaling rounds down and so can retract the right edge (RFC 7323 §2.4).
    pub(super) fn window(&self, stream: &ReceiveStream) -> Span {
        let end = stream.read + self.window_size as Position;
        stream.rcv_nxt()..end.max(stream.rcv_nxt())
    }

    /// Stores the payload of a valid segment, which is at `data` in the stream, and handles a FIN.
    /// Returns how many ACKs must be sent at once, without waiting for the end of the batch.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        stream: &mut ReceiveStream,
        account: &Account,
        data: Span,
        Segment { header, packet, .. }: Segment<'_>,
    ) -> usize {
        let fin = header.control == TcpControl::Fin;
        let (window, gaps) = (self.window(stream), stream.out_of_order.len());
        self.record_dsack(stream, &data);
        if stream.fin_received {
            return 1;
        }
        let start = data.start.max(window.start);
        let limit = window.end.min(start + MAX_RECEIVED as Position);
        let mut end = data.end.min(limit).min(self.fin.unwrap_or(limit));
        if start < end {
            let buffer_end = stream.reserve_receive(account, start..end);
            self.is_buffer_limited |= buffer_end < end && start == window.start;
            end = end.min(buffer_end);
        }
        if start < end {
            let at = |position| packet.len() - distance(position, data.end);
            let wanted = at(start) - HEADROOM..at(end);
            stream.receive(start, &mut packet[wanted]);
            self.last_data_at = Some(now);
        }
        // Accept a FIN only if no data before it was trimmed, and no data beyond it has arrived.
        let is_last = end >= window.start && stream.out_of_order.iter().all(|it| it.end <= end);
        if fin && end == data.end && is_last {
            self.fin = Some(end);
        }
        if self.fin == Some(stream.rcv_nxt()) {
            stream.receive_fin();
        }

        // Out-of-order data is acknowledged at once (RFC 5681 §4.2). With SACK, one ACK is enough
        // for all segments that extend the same block.
        let is_in_order = gaps == 0 && (data.start, data.end) == (window.start, end);
        let segments = (distance(data.start, data.end) / self.mss.max(MIN_COALESCED_MSS)).max(1);
        if !is_in_order {
            self.double_ack_until = Some(now + DOUBLE_ACK_PERIOD);
            // Without SACK the sender counts duplicate ACKs: send one for each segment GRO merged.
            if !self.sack && data.start > window.start {
                return segments;
            }
            if !self.sack || self.dsack.is_some() || stream.out_of_order.len() > gaps {
                return 1;
            }
        }
        self.unacked_segments += segments;
        let unacked_bytes = distance(self.last_ack_sent, stream.rcv_nxt());
        let has_room = distance(stream.rcv_nxt(), self.advertised_end) >= self.mss;
        let may_wait = is_in_order && unacked_bytes <= self.mss && !fin && has_room;
        let due = match may_wait {
            true if self.is_interactive => now + ACK_DELAY,
            true if self.delays_first_ack && data.start == 0 && unacked_bytes < self.mss => {
                now + FIRST_ACK_DELAY
            }
            _ => now,
        };
        self.ack_due = Some(self.ack_due.map_or(due, |earlier| earlier.min(due)));
        0
    }

    /// Reads the ECN signals of a valid segment. As in Linux, a pure ACK's CWR counts too.
    pub(super) fn handle_ecn(&mut self, now: Instant, header: &Header, is_pure: bool) {
        let is_marked = header.ecn == CONGESTION_EXPERIENCED && !is_pure;
        // The peer's window may be down to one segment, so it must not wait for a delayed ACK.
        if (header.cwr && !is_pure) || (is_marked && !self.echoes_congestion) {
            self.ack_due = Some(now);
        }
        self.echoes_congestion = is_marked || (self.echoes_congestion && !header.cwr);
    }

    pub(super) fn record_dsack(&mut self, stream: &ReceiveStream, data: &Span) {
        let in_order = Position::MIN..stream.rcv_nxt();
        self.dsack = (std::iter::once(&in_order).chain(&stream.out_of_order))
            .map(|received| received.start.max(data.start)..received.end.min(data.end))
            .find(|overlap| !overlap.is_empty());
    }

    /// Grows the window after a read of `len` bytes, if the application keeps up with the sender.
    pub(super) fn on_read(&mut self, stream: &ReceiveStream, len: usize) {
        if stream.unread() <= self.window_size / 4 {
            self.window_size = (self.window_size + 2 * len)
                .min(self.max_window_size)
                .min(self.window_clamp.max(self.window_size));
        }
    }

    /// The right edge to advertise, with silly window syndrome avoidance (RFC 9293 §3.8.6.2.2).
    fn right_edge(&self, stream: &ReceiveStream) -> Position {
        let window_size = match self.is_buffer_limited {
            true => self.window_size.min(stream.size),
            false => self.window_size,
        };
        let ahead = |len: usize| stream.read + len as Position;
        let right_edge = ahead(window_size).min(ahead(self.window_clamp).max(self.advertised_end));
        let min_step = self.mss.min(window_size.min(self.window_clamp) / 2);
        match distance(self.advertised_end, right_edge) < min_step {
            true => right_edge.min(self.advertised_end),
            false => right_edge,
        }
    }

    /// How many ACKs are due: for received data, or as a window update once the window has doubled.
    pub(super) fn acks_due(&mut self, now: Instant, stream: &ReceiveStream) -> usize {
        if let Some(due) = self.ack_due.filter(|&due| due <= now) {
            // Leave ping-pong mode if the ACK was delayed in full and no response came.
            self.is_interactive &= self.last_data_at.is_none_or(|at| due < at + ACK_DELAY);
            // Never send two ACKs for one segment (RFC 5681 §4.2), or to a sender without SACK,
            // which would count a duplicate.
            let follows_loss = self.double_ack_until.is_some_and(|until| now < until);
            return 1 + usize::from(self.unacked_segments > 1 && self.sack && follows_loss);
        }
        let open = |right_edge| distance(stream.rcv_nxt(), right_edge);
        let (left, available) = (open(self.advertised_end), open(self.right_edge(stream)));
        let has_doubled = left <= self.window_size / 2
            && available >> self.window_scale > (2 * left) >> self.window_scale;
        usize::from(has_doubled && !stream.fin_received)
    }

    /// The window field of our latest segment.
    pub(super) fn last_window_sent(&self) -> u16 {
        (distance(self.last_ack_sent, self.advertised_end) >> self.window_scale) as u16
    }

    /// Writes the ACK number and the window into an outgoing header.
    pub(super) fn fill_ack(&mut self, stream: &ReceiveStream, header: &mut Header) {
        (self.last_ack_sent, self.advertised_end) = (stream.rcv_nxt(), self.right_edge(stream));
        header.ack_number = Some(self.sequence_space.sequence(self.last_ack_sent));
        (header.window_len, header.ece) = (self.last_window_sent(), self.echoes_congestion);
        // Only pure ACKs carry SACK blocks, so one stays due while there are gaps.
        if !self.sack || stream.out_of_order.is_empty() {
            (self.ack_due, self.unacked_segments) = (None, 0);
        }
    }

    /// Gets `TCP_QUICKACK`, after setting it to any `change`. As in Linux, it is not permanent.
    pub(super) fn quick_ack(&mut self, change: Option<bool>) -> bool {
        if let Some(quick) = change {
            self.is_interactive = !quick;
            if quick && let Some(due) = &mut self.ack_due {
                *due = Instant::ZERO;
            }
        }
        !self.is_interactive
    }

    /// Enters ping-pong mode if data is sent soon after data was received.
    pub(super) fn on_data_sent(&mut self, now: Instant) {
        self.is_interactive |= self.last_data_at.is_some_and(|at| now < at + ACK_DELAY);
    }

    /// The SACK blocks for an outgoing pure ACK, with any D-SACK block first.
    pub(super) fn take_sack_blocks(&mut self, stream: &ReceiveStream) -> [Option<(u32, u32)>; 3] {
        let dsack = self.dsack.take();
        (self.ack_due, self.unacked_segments) = (None, 0);
        let ranges = dsack.iter().chain(&stream.out_of_order);
        let number = |position| self.sequence_space.sequence(position).0 as u32;
        let mut blocks = ranges.map(|it| (number(it.start), number(it.end)));
        std::array::from_fn(|_| self.sack.then(|| blocks.next())?)
    }
}
