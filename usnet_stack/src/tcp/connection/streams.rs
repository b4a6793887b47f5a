//! smoltcp's part of a connection: both byte streams, reassembly, and the states after the SYNs.
//!
//! smoltcp never sees the real peer, only a simulated one that loses nothing. That peer
//! acknowledges each byte as soon as our sender has pulled it, opens its window by exactly what the
//! sender asks for, and sends only what fits in the receive buffer.

use std::io::Write;

use smoltcp::config::ASSEMBLER_MAX_SEGMENT_COUNT;
use smoltcp::socket::tcp::{self, State};
use smoltcp::wire::TcpControl;

use super::smol_socket::{HEADROOM, SmolSocket};
use crate::memory::{Account, Buffer, MIN_BUFFER_SIZE};
use crate::segment::{MAX_PAYLOAD, Position, Span, distance};

/// The largest payload that smoltcp accepts in one packet.
pub(super) const MAX_RECEIVED: usize = 65_535 - HEADROOM;
/// How many bytes are copied at a time when the buffers are resized.
const COPY_CHUNK: usize = 8192;

/// The high-water marks of the buffers since they were last shrunk.
#[derive(Clone, Copy, Default)]
struct PeakUsage {
    received_in_order: usize,
    /// Including out-of-order data and the gaps before it.
    received: usize,
    unsent: usize,
}

/// The visible fields mirror smoltcp's state, so others must only read them.
pub(super) struct ByteStreams {
    socket: SmolSocket,
    /// The current sizes of the buffers.
    pub(super) receive_size: usize,
    pub(super) send_size: usize,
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
    /// Bytes that the application has written and the sender has not yet pulled.
    pub(super) unsent: usize,
    /// Whether the peer's FIN and all data before it have arrived.
    pub(super) fin_received: bool,
}

impl ByteStreams {
    pub(super) fn new(receive: Buffer, send: Buffer, read: Position) -> Self {
        Self {
            receive_size: receive.size,
            send_size: send.size,
            socket: SmolSocket::new(receive, send, read),
            peak: PeakUsage::default(),
            read,
            received: read,
            read_at_window_update: read,
            out_of_order: Vec::new(),
            unsent: 0,
            fin_received: false,
        }
    }

    pub(super) fn state(&self) -> State {
        self.socket.inspect(|socket| socket.state())
    }

    /// Acknowledges to smoltcp all that was pulled, and lets it send `window` more bytes.
    fn inject_ack(&mut self, window: u16) {
        self.socket.inject(TcpControl::None, self.rcv_nxt(), window);
    }

    /// Makes smoltcp advertise its current window, by sending it a duplicate byte.
    fn force_window_update(&mut self) {
        self.socket
            .inject_data(self.rcv_nxt() - 2, &mut [0; HEADROOM + 1]);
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
        if len > self.receive_size && (is_in_order || !account.is_under_pressure()) {
            let allowed = match account.is_nearly_exhausted() {
                true => len.min(distance(0, self.read)),
                false => len,
            };
            if let Some(receive) = account.grow(self.receive_size, allowed)
                && let Some(send) = account.replacement(self.send_size)
            {
                self.move_to(receive, send);
            }
        }
        self.read + self.receive_size as Position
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
        if distance(self.read_at_window_update, end) > self.receive_size {
            self.force_window_update();
        }
        self.socket.inject_data(start, packet);
        match is_in_order {
            true => self.received = merged.end,
            false => self.out_of_order.insert(0, merged),
        }
        assert_eq!(self.socket.inspect(|it| it.recv_queue()), self.unread());
    }

    /// Handles the peer's FIN. All data before it must have been received.
    pub(super) fn receive_fin(&mut self) {
        self.socket.inject(TcpControl::Fin, self.rcv_nxt(), 0);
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
            let result = self.socket.modify(|socket| socket.recv(read_slice));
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
        self.socket.modify(|it| it.peek_slice(buffer).unwrap_or(0))
    }

    /// Grows the send buffer for `wanted` more bytes if the budget allows. Returns how many fit.
    fn reserve_send(&mut self, account: &Account, wanted: usize) -> usize {
        let len = self.unsent + wanted;
        self.peak.unsent = self.peak.unsent.max(len);
        if len > self.send_size
            && let Some(send) = account.grow(self.send_size, len)
            && let Some(receive) = account.replacement(self.receive_size)
        {
            self.move_to(receive, send);
        }
        wanted.min(self.send_size - self.unsent)
    }

    /// Queues as many of `bytes` as the budget allows, and returns how many.
    pub(super) fn write(&mut self, account: &Account, bytes: &[u8]) -> usize {
        let room = self.reserve_send(account, bytes.len());
        self.enqueue(|socket| socket.send_slice(&bytes[..room]))
    }

    /// Lets `fill` write up to `wanted` bytes straight into the send buffer. `None` if it is full.
    pub(super) fn write_in_place(
        &mut self,
        account: &Account,
        wanted: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let room = self.reserve_send(account, wanted);
        let fill_slice = |free: &mut [u8]| {
            let len = free.len().min(room);
            // The buffer may hold another connection's old data.
            free[..len].fill(0);
            let used = fill(&mut free[..len]);
            (used, used)
        };
        (room > 0).then(|| self.enqueue(|socket| socket.send(fill_slice)))
    }

    fn enqueue<E>(&mut self, send: impl FnOnce(&mut tcp::Socket<'_>) -> Result<usize, E>) -> usize {
        // Free the space of the bytes that have been pulled.
        if self.socket.inspect(|socket| socket.send_queue()) > self.unsent {
            self.inject_ack(0);
        }
        let len = self.socket.modify(send).unwrap_or(0);
        self.unsent += len;
        len
    }

    /// Fills `buffer[HEADROOM..]` with unsent bytes, of which there must be enough. smoltcp writes
    /// its headers over the bytes before each chunk, so those are saved and restored.
    pub(super) fn pull(&mut self, mut buffer: &mut [u8]) {
        while let Some((&mut saved, rest @ [_, ..])) = buffer.split_first_chunk_mut::<HEADROOM>() {
            self.inject_ack(rest.len().min(MAX_PAYLOAD) as u16);
            let len = self.socket.emit(buffer).saturating_sub(HEADROOM);
            assert!(len > 0, "smoltcp withheld written data");
            buffer[..HEADROOM].copy_from_slice(&saved);
            buffer = &mut buffer[len..];
            self.socket.ack += len;
            self.unsent -= len;
            self.read_at_window_update = self.read;
        }
    }

    /// Closes our stream. All of its data must have been pulled.
    pub(super) fn send_fin(&mut self) {
        self.inject_ack(0);
        self.socket.close();
    }

    /// Passes on the real peer's ACK of our FIN. It changes the state, so it is never simulated.
    pub(super) fn on_fin_acknowledged(&mut self) {
        self.socket.ack += 1;
        self.inject_ack(0);
    }

    /// Whether either buffer has grown.
    pub(super) fn is_large(&self) -> bool {
        self.receive_size.max(self.send_size) > MIN_BUFFER_SIZE
    }

    /// Shrinks the buffers to the sizes that were needed since the last call. Under memory pressure
    /// out-of-order data is dropped, and the peer must retransmit it (reneging, RFC 2018 §8).
    pub(super) fn shrink_to_peak(&mut self, account: &Account) {
        let mut needed = self.peak.received_in_order.max(self.unread());
        if !account.is_under_pressure() {
            needed = needed.max(self.peak.received);
        }
        let receive_size = account.size_for(needed).min(self.receive_size);
        let send_size = account.size_for(self.peak.unsent).min(self.send_size);
        let end = self.out_of_order.iter().map(|range| range.end).max();
        self.peak = PeakUsage {
            received_in_order: self.unread(),
            received: end.map_or(0, |end| distance(self.read, end)),
            unsent: self.unsent,
        };
        if (receive_size, send_size) != (self.receive_size, self.send_size)
            && let Some(receive) = account.replacement(receive_size)
            && let Some(send) = account.replacement(send_size)
        {
            self.move_to(receive, send);
        }
    }

    /// Shrinks a send buffer that is far above the connection's fair share.
    pub(super) fn shrink_to_share(&mut self, account: &Account) {
        if let Some(send) = account.shrink_to_share(self.send_size, self.unsent)
            && let Some(receive) = account.replacement(self.receive_size)
        {
            self.move_to(receive, send);
        }
    }

    /// Switches to new buffers, which must fit all in-order data. A smoltcp socket cannot change
    /// its buffers, so this replays the data and the state transitions into a new socket.
    fn move_to(&mut self, receive: Buffer, send: Buffer) {
        let (state, mut buffer) = (self.state(), [0; HEADROOM + COPY_CHUNK]);
        let mut new = Self::new(receive, send, self.read);
        new.peak = self.peak;

        while self.unsent > 0 {
            let chunk = &mut buffer[..HEADROOM + self.unsent.min(COPY_CHUNK)];
            self.pull(chunk);
            new.enqueue(|socket| socket.send_slice(&chunk[HEADROOM..]));
        }

        let mut ranges = self.out_of_order.clone();
        ranges.retain(|range| distance(self.read, range.end) <= new.receive_size);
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
