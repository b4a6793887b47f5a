//! smoltcp's part of a connection: both byte streams, reassembly, and the states from ESTABLISHED
//! on.
//!
//! smoltcp never sees the real peer, only a simulated one that loses nothing. That peer
//! acknowledges each byte as soon as our sender has pulled it, opens its window by exactly what the
//! sender asks for, and sends only what fits in the receive buffer.

mod out_of_order;
mod smol_socket;
mod usage;

use std::io::Write;
use std::ops::Range;

use smoltcp::socket::tcp::{self, State};
use smoltcp::wire::TcpControl;

use crate::memory::{Account, Buffer, MIN_BUFFER_SIZE};
use crate::segment::{MAX_PAYLOAD, Position, distance};
use out_of_order::OutOfOrder;
pub(super) use smol_socket::HEADROOM;
use smol_socket::SmolSocket;
use usage::{PeakUsage, Sizes};

/// The largest payload that smoltcp accepts in one packet.
pub(super) const MAX_RECEIVED: usize = 65_535 - HEADROOM;
/// How many bytes are copied at a time when the buffers are resized.
const COPY_CHUNK: usize = 8192;

pub(super) struct ByteStreams {
    socket: SmolSocket,
    sizes: Sizes,
    peak: PeakUsage,
    /// The application's read position, and the end of the in-order data. The simulated peer uses
    /// positions as its sequence numbers.
    read: Position,
    received: Position,
    /// `read` when smoltcp last advertised its window. It accepts nothing beyond that window.
    read_at_window_update: Position,
    out_of_order: OutOfOrder,
    /// Bytes that the application has written and the sender has not yet pulled.
    unsent: usize,
    /// Whether the peer's FIN and all data before it have arrived.
    fin_received: bool,
}

impl ByteStreams {
    pub(super) fn new() -> Self {
        Self::with_buffers(Buffer::minimal(), Buffer::minimal(), 0)
    }

    fn with_buffers(receive: Buffer, send: Buffer, read: Position) -> Self {
        Self {
            sizes: Sizes {
                receive: receive.size(),
                send: send.size(),
            },
            socket: SmolSocket::new(receive, send, read),
            peak: PeakUsage::default(),
            read,
            received: read,
            read_at_window_update: read,
            out_of_order: OutOfOrder::default(),
            unsent: 0,
            fin_received: false,
        }
    }

    pub(super) fn state(&self) -> State {
        self.socket.inspect(|socket| socket.state())
    }

    /// Acknowledges to smoltcp all that was pulled, and lets it send `window` more bytes.
    fn inject_ack(&mut self, window: u16) {
        self.socket
            .inject_control(TcpControl::None, self.rcv_nxt(), window);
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

    pub(super) fn read_position(&self) -> Position {
        self.read
    }

    pub(super) fn unread(&self) -> usize {
        distance(self.read, self.received)
    }

    pub(super) fn fin_received(&self) -> bool {
        self.fin_received
    }

    /// The ranges received beyond a gap, the most recent first.
    pub(super) fn out_of_order(&self) -> &[Range<Position>] {
        &self.out_of_order
    }

    /// The current size of the receive buffer.
    pub(super) fn receive_size(&self) -> usize {
        self.sizes.receive
    }

    /// Grows the receive buffer to fit `range` if the budget allows. Returns the end of the buffer.
    ///
    /// One out-of-order byte could claim a whole window, so under memory pressure only in-order
    /// data grows the buffer. When memory is nearly exhausted, the buffer grows only to as much as
    /// the application has read from this connection.
    pub(super) fn reserve_receive(
        &mut self,
        account: &Account,
        range: Range<Position>,
    ) -> Position {
        let (len, is_in_order) = (distance(self.read, range.end), range.start == self.received);
        self.peak.record_receive(len, is_in_order);
        if len > self.sizes.receive && (is_in_order || !account.pool().is_under_pressure()) {
            let allowed = match account.pool().is_nearly_exhausted() {
                true => len.min(distance(0, self.read)),
                false => len,
            };
            if let Some(receive) = account.grow(self.sizes.receive, allowed)
                && let Some(send) = account.replacement(self.sizes.send)
            {
                self.move_to(receive, send);
            }
        }
        self.read + self.sizes.receive as Position
    }

    /// Stores the payload that follows [`HEADROOM`] spare bytes in `packet`. It must lie between
    /// RCV.NXT and the end of the buffer. It is dropped if it would open one gap too many.
    pub(super) fn receive(&mut self, start: Position, packet: &mut [u8]) {
        let end = start + (packet.len() - HEADROOM) as Position;
        let Some(received) = self.out_of_order.add(self.received, start..end) else {
            return;
        };
        if distance(self.read_at_window_update, end) > self.sizes.receive {
            self.force_window_update();
        }
        self.socket.inject_data(start, packet);
        self.received = received;
        assert_eq!(
            self.socket.inspect(|socket| socket.recv_queue()),
            self.unread()
        );
    }

    /// Handles the peer's FIN. All data before it must have been received.
    pub(super) fn receive_fin(&mut self) {
        self.socket
            .inject_control(TcpControl::Fin, self.rcv_nxt(), 0);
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

    fn read(&mut self, mut buffer: &mut [u8]) -> usize {
        self.read_with(&mut |bytes| buffer.write(bytes).unwrap_or(0))
    }

    pub(super) fn peek(&mut self, buffer: &mut [u8]) -> usize {
        self.socket
            .modify(|socket| socket.peek_slice(buffer).unwrap_or(0))
    }

    pub(super) fn discard_unread(&mut self) {
        self.read_with(&mut <[u8]>::len);
    }

    pub(super) fn unsent(&self) -> usize {
        self.unsent
    }

    /// The current size of the send buffer.
    pub(super) fn send_size(&self) -> usize {
        self.sizes.send
    }

    /// Grows the send buffer for `wanted` more bytes if the budget allows. Returns how many fit.
    fn reserve_send(&mut self, account: &Account, wanted: usize) -> usize {
        let len = self.unsent + wanted;
        self.peak.record_send(len);
        if len > self.sizes.send
            && let Some(send) = account.grow(self.sizes.send, len)
            && let Some(receive) = account.replacement(self.sizes.receive)
        {
            self.move_to(receive, send);
        }
        wanted.min(self.sizes.send - self.unsent)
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

    fn enqueue(
        &mut self,
        send: impl FnOnce(&mut tcp::Socket<'_>) -> Result<usize, tcp::SendError>,
    ) -> usize {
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
            self.socket.advance_ack(len);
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
        self.socket.advance_ack(1);
        self.inject_ack(0);
    }

    /// Whether either buffer has grown.
    pub(super) fn is_large(&self) -> bool {
        self.sizes.receive.max(self.sizes.send) > MIN_BUFFER_SIZE
    }

    /// Shrinks the buffers to the sizes that were needed since the last call.
    pub(super) fn shrink_to_peak(&mut self, account: &Account) {
        let needed = self.peak.needed(account, self.sizes, self.unread());
        let end = self.out_of_order.iter().map(|range| range.end).max();
        let queued = Sizes {
            receive: self.unread(),
            send: self.unsent,
        };
        self.peak = PeakUsage::new(queued, end.map_or(0, |end| distance(self.read, end)));
        if needed != self.sizes
            && let Some(receive) = account.replacement(needed.receive)
            && let Some(send) = account.replacement(needed.send)
        {
            self.move_to(receive, send);
        }
    }

    /// Shrinks a send buffer that is far above the connection's fair share.
    pub(super) fn shrink_to_share(&mut self, account: &Account) {
        if let Some(send) = account.shrink_to_share(self.sizes.send, self.unsent)
            && let Some(receive) = account.replacement(self.sizes.receive)
        {
            self.move_to(receive, send);
        }
    }

    /// Switches to new buffers, which must fit all in-order data. A smoltcp socket cannot change
    /// its buffers, so this replays the data and the state transitions into a new socket.
    fn move_to(&mut self, receive: Buffer, send: Buffer) {
        let (state, mut buffer) = (self.state(), [0; HEADROOM + COPY_CHUNK]);
        let mut new = Self::with_buffers(receive, send, self.read);
        new.peak = self.peak;

        while self.unsent > 0 {
            let chunk = &mut buffer[..HEADROOM + self.unsent.min(COPY_CHUNK)];
            self.pull(chunk);
            new.enqueue(|socket| socket.send_slice(&chunk[HEADROOM..]));
        }

        let mut ranges = self.out_of_order.to_vec();
        ranges.retain(|range| distance(self.read, range.end) <= new.sizes.receive);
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
                self.read(&mut buffer[..len]);
            }
            for start in range.clone().step_by(COPY_CHUNK) {
                let chunk = &mut buffer[..HEADROOM + distance(start, range.end).min(COPY_CHUNK)];
                self.read(&mut chunk[HEADROOM..]);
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
