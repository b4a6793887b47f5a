//! smoltcp's part of a connection: the received stream, its reassembly, and the states after the SYNs.
//!
//! smoltcp never sees the real peer, only a simulated one that loses nothing and sends only what fits in
//! the buffer. Of our own stream it learns only the FIN, which saves a copy of each byte.

use std::io::Write;

use smoltcp::config::ASSEMBLER_MAX_SEGMENT_COUNT;
use smoltcp::socket::tcp::State;
use smoltcp::wire::TcpControl;

use super::smol_socket::{HEADROOM, SmolSocket};
use crate::memory::{Account, Buffer, MIN_BUFFER_SIZE};
use crate::segment::{Position, Span, distance};

/// The largest payload that smoltcp accepts in one packet.
pub(super) const MAX_RECEIVED: usize = 65_535 - HEADROOM;
/// How many bytes are copied at a time when the buffer is resized.
const COPY_CHUNK: usize = 8192;

/// The high-water marks of the buffer since it was last shrunk.
#[derive(Clone, Copy, Default)]
struct PeakUsage {
    received_in_order: usize,
    /// Including out-of-order data and the gaps before it.
    received: usize,
}

/// The visible fields mirror smoltcp's state, so others must only read them.
pub(super) struct ReceiveStream {
    /// `None` while the connection is idle in ESTABLISHED, which saves most of its memory.
    socket: Option<Box<SmolSocket>>,
    /// The current size of the buffer.
    pub(super) size: usize,
    peak: PeakUsage,
    /// The application's read position. The simulated peer uses positions as sequence numbers.
    pub(super) read: Position,
    /// The end of the in-order data.
    received: Position,
    /// `read` when smoltcp last advertised its window. It accepts nothing beyond that window.
    read_at_window_update: Position,
    /// The ranges received beyond a gap, which smoltcp does not expose. No two touch. The latest to
    /// change comes first, as in SACK blocks (RFC 2018 §4).
    pub(super) out_of_order: Vec<Span>,
    /// Whether the peer's FIN and all data before it have arrived.
    pub(super) fin_received: bool,
}

impl Default for ReceiveStream {
    fn default() -> Self {
        Self::new(None, 0)
    }
}

impl ReceiveStream {
    fn new(buffer: Option<Buffer>, read: Position) -> Self {
        Self {
            size: buffer.as_ref().map_or(MIN_BUFFER_SIZE, |it| it.size),
            socket: buffer.map(|buffer| Box::new(SmolSocket::new(buffer, read))),
            peak: PeakUsage::default(),
            read,
            received: read,
            read_at_window_update: read,
            out_of_order: Vec::new(),
            fin_received: false,
        }
    }

    pub(super) fn state(&self) -> State {
        (self.socket.as_ref()).map_or(State::Established, |it| it.inspect(|socket| socket.state()))
    }

    fn socket(&mut self) -> &mut SmolSocket {
        let new = || Box::new(SmolSocket::new(Buffer::default(), self.received));
        self.socket.get_or_insert_with(new)
    }

    /// Makes smoltcp advertise its current window, by sending it a duplicate byte.
    fn force_window_update(&mut self) {
        let position = self.rcv_nxt() - 2;
        self.socket().inject_data(position, &mut [0; HEADROOM + 1]);
        self.read_at_window_update = self.read;
    }

    /// RCV.NXT. The FIN takes up one position.
    pub(super) fn rcv_nxt(&self) -> Position {
        self.received + Position::from(self.fin_received)
    }

    pub(super) fn unread(&self) -> usize {
        distance(self.read, self.received)
    }

    /// Grows the receive buffer to fit `range` if the budget allows. Returns the end of the buffer.
    ///
    /// One out-of-order byte could claim a whole window, so under memory pressure only in-order
    /// data grows the buffer. When memory is nearly exhausted, the buffer grows only to as much as
    /// the application has read from this connection.
    pub(super) fn reserve_receive(&mut self, account: &Account, range: Span) -> Position {
        let (len, is_in_order) = (distance(self.read, range.end), range.start == self.received);
        self.peak.received = self.peak.received.max(len);
        if is_in_order {
            self.peak.received_in_order = self.peak.received_in_order.max(len);
        }
        if len > self.size && (is_in_order || !account.is_under_pressure()) {
            let allowed = match account.is_nearly_exhausted() {
                true => len.min(distance(0, self.read)),
                false => len,
            };
            if let Some(buffer) = account.grow(self.size, allowed) {
                self.move_to(buffer);
            }
        }
        self.read + self.size as Position
    }

    /// Stores the payload that follows [`HEADROOM`] spare bytes in `packet`. It must lie between
    /// RCV.NXT and the end of the buffer. It is dropped if it would open one gap too many.
    pub(super) fn receive(&mut self, start: Position, packet: &mut [u8]) {
        let end = start + (packet.len() - HEADROOM) as Position;
        let mut merged = start..end;
        self.out_of_order.retain(|other| {
            let touches = other.start <= merged.end && merged.start <= other.end;
            if touches {
                merged = merged.start.min(other.start)..merged.end.max(other.end);
            }
            !touches
        });
        let is_in_order = merged.start == self.received;
        if !is_in_order && self.out_of_order.len() >= ASSEMBLER_MAX_SEGMENT_COUNT {
            return;
        }
        if distance(self.read_at_window_update, end) > self.size {
            self.force_window_update();
        }
        self.socket().inject_data(start, packet);
        match is_in_order {
            true => self.received = merged.end,
            false => self.out_of_order.insert(0, merged),
        }
        assert_eq!(self.socket().inspect(|it| it.recv_queue()), self.unread());
    }

    /// Handles the peer's FIN. All data before it must have been received.
    pub(super) fn receive_fin(&mut self) {
        let position = self.rcv_nxt();
        self.socket().inject(TcpControl::Fin, position);
        self.fin_received = true;
        // The FIN may have moved smoltcp's RCV.NXT past the edge of its own window.
        self.force_window_update();
    }

    /// Passes each contiguous slice of unread data to `consume`, which returns how much it used.
    /// Stops when that is less than the whole slice.
    pub(super) fn read_with(&mut self, consume: &mut dyn FnMut(&[u8]) -> usize) -> usize {
        let (before, mut wants_more) = (self.read, true);
        while wants_more && self.unread() > 0 {
            let read_slice = |bytes: &mut [u8]| {
                let len = consume(bytes);
                (len, (len, len == bytes.len()))
            };
            let result = self.socket().modify(|socket| socket.recv(read_slice));
            let (len, whole) = result.expect("smoltcp withheld received data");
            self.read += len as Position;
            wants_more = whole && len > 0;
        }
        distance(before, self.read)
    }

    fn read_into(&mut self, mut buffer: &mut [u8]) {
        self.read_with(&mut |bytes| buffer.write(bytes).unwrap_or(0));
    }

    pub(super) fn peek(&mut self, buffer: &mut [u8]) -> usize {
        self.socket()
            .modify(|it| it.peek_slice(buffer).unwrap_or(0))
    }

    /// Notes that we have sent our FIN.
    pub(super) fn send_fin(&mut self) {
        self.socket().close();
    }

    /// Passes on the real peer's ACK of our FIN. It changes the state, so it is never simulated.
    pub(super) fn on_fin_acknowledged(&mut self) {
        let (position, socket) = (self.rcv_nxt(), self.socket());
        socket.ack += 1;
        socket.inject(TcpControl::None, position);
    }

    /// Whether the buffer has grown.
    pub(super) fn is_large(&self) -> bool {
        self.size > MIN_BUFFER_SIZE
    }

    /// Whether it has a socket that holds nothing.
    fn is_dispensable(&self) -> bool {
        let is_empty = self.unread() == 0 && self.out_of_order.is_empty();
        self.socket.is_some() && is_empty && self.state() == State::Established
    }

    /// Whether [`Self::shrink_to_peak`] may free memory.
    pub(super) fn may_shrink(&self) -> bool {
        self.is_large() || self.is_dispensable()
    }

    /// Shrinks the buffer to the size that was needed since the last call. Under memory pressure
    /// out-of-order data is dropped, and the peer must retransmit it (reneging, RFC 2018 §8).
    pub(super) fn shrink_to_peak(&mut self, account: &Account) {
        let mut needed = self.peak.received_in_order.max(self.unread());
        if !account.is_under_pressure() {
            needed = needed.max(self.peak.received);
        }
        let size = account.size_for(needed);
        let end = self.out_of_order.iter().map(|range| range.end).max();
        self.peak = PeakUsage {
            received_in_order: self.unread(),
            received: end.map_or(0, |end| distance(self.read, end)),
        };
        if size == MIN_BUFFER_SIZE && self.is_dispensable() {
            *self = Self::new(None, self.read);
        } else if size < self.size
            && let Some(buffer) = account.replacement(size)
        {
            self.move_to(buffer);
        }
    }

    /// Switches to a new buffer, which must fit all in-order data. A smoltcp socket cannot change
    /// its buffer, so this replays the data and the state transitions into a new socket.
    fn move_to(&mut self, to: Buffer) {
        let (state, mut buffer) = (self.state(), [0; HEADROOM + COPY_CHUNK]);
        let mut new = Self::new(Some(to), self.read);
        new.peak = self.peak;

        let mut ranges = self.out_of_order.clone();
        ranges.retain(|range| distance(self.read, range.end) <= new.size);
        ranges.sort_unstable_by_key(|range| range.start);
        for range in std::iter::once(self.read..self.received).chain(ranges) {
            // smoltcp releases out-of-order data only once the gap before it is filled, so fill the
            // gap with junk and read that.
            while self.received < range.start {
                let len = distance(self.received, range.start).min(COPY_CHUNK);
                self.receive(self.received, &mut buffer[..HEADROOM + len]);
            }
            while self.read < range.start {
                let len = distance(self.read, range.start).min(COPY_CHUNK);
                self.read_into(&mut buffer[..len]);
            }
            for start in range.clone().step_by(COPY_CHUNK) {
                let chunk = &mut buffer[..HEADROOM + distance(start, range.end).min(COPY_CHUNK)];
                self.read_into(&mut chunk[HEADROOM..]);
                new.receive(start, chunk);
            }
        }

        let steps: &[fn(&mut Self)] = match state {
            State::CloseWait => &[Self::receive_fin],
            State::LastAck => &[Self::receive_fin, Self::send_fin],
            State::FinWait1 => &[Self::send_fin],
            State::FinWait2 => &[Self::send_fin, Self::on_fin_acknowledged],
            State::Closing => &[Self::send_fin, Self::receive_fin],
            _ => &[],
        };
        steps.iter().for_each(|step| step(&mut new));
        assert_eq!(new.state(), state);
        *self = new;
    }
}
