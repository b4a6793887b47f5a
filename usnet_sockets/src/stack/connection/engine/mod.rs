//! smoltcp's part of a connection: both byte streams, reassembly, and the states from ESTABLISHED on.
//!
//! smoltcp sees a perfect peer. That peer acknowledges each byte as soon as the sender has taken it,
//! opens its window by just what the sender asks for, and sends only what the buffer has room for.

mod held;
mod resize;
mod socket;

use std::io::Write;
use std::ops::Range;

use smoltcp::socket::tcp::{self, State};
use smoltcp::wire::{TcpControl, TcpPacket, TcpSeqNumber};

use crate::stack::memory::{Account, Block};
use crate::stack::segment::{self, Header, MAX_PAYLOAD, Position, distance};
use held::Held;
pub(super) use socket::HEADROOM;
use socket::{BARE_LEN, Socket};

/// The most payload that smoltcp takes at a time.
pub(super) const MAX_RECEIVED: usize = 65_535 - HEADROOM;

/// A length for each of the two buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Sizes {
    receive: usize,
    send: usize,
}

pub(super) struct Engine {
    socket: Socket,
    sizes: Sizes,
    /// The most that they have held in order since they were last trimmed, and the furthest that
    /// anything has lain in the receive buffer.
    peaks: Sizes,
    reach: usize,
    /// How far the program has read, and how far it could. smoltcp has these for sequence numbers.
    read: Position,
    received: Position,
    /// How far it had read when smoltcp last stated its window, beyond which that takes nothing.
    read_when_offered: Position,
    held: Held,
    /// Written and not yet pulled.
    unsent: usize,
    /// What is acknowledged to smoltcp, in numbers of its own.
    pulled: TcpSeqNumber,
    /// Whether the peer's FIN has come, and all before it.
    peer_finished: bool,
}

impl Engine {
    pub(super) fn new() -> Self {
        Self::established(Block::small(), Block::small(), 0)
    }

    /// Plays a handshake to a new socket, after which the peer's stream goes on at `read`.
    fn established(receive: Block, send: Block, read: Position) -> Self {
        let sizes = Sizes {
            receive: receive.size(),
            send: send.size(),
        };
        let (mut socket, mut packet) = (Socket::new(receive, send), [0; BARE_LEN]);
        let syn = Header {
            max_seg_size: Some(MAX_PAYLOAD as u16),
            window_scale: Some(0),
            ..segment::bare(TcpControl::Syn, TcpSeqNumber((read - 1) as i32), None)
        };
        socket.feed(&syn, &mut packet[..20 + syn.header_len()]);
        socket.emit(&mut packet);
        let mut engine = Self {
            socket,
            sizes,
            peaks: Sizes::default(),
            reach: 0,
            read,
            received: read,
            read_when_offered: read,
            held: Held::default(),
            unsent: 0,
            pulled: TcpPacket::new_unchecked(&packet[20..]).seq_number() + 1,
            peer_finished: false,
        };
        engine.signal(TcpControl::None, 0);
        engine
    }

    pub(super) fn state(&self) -> State {
        self.socket.look(|socket| socket.state())
    }

    fn header(&self, control: TcpControl, start: Position) -> Header {
        segment::bare(control, TcpSeqNumber(start as i32), Some(self.pulled))
    }

    /// Feeds smoltcp a segment without payload.
    fn signal(&mut self, control: TcpControl, window_len: u16) {
        let header = Header {
            window_len,
            ..self.header(control, self.next())
        };
        self.socket.feed(&header, &mut [0; HEADROOM]);
    }

    /// Makes smoltcp state its window afresh, by giving it a byte that it has had.
    fn reopen(&mut self) {
        let header = self.header(TcpControl::None, self.next() - 2);
        self.socket.feed(&header, &mut [0; HEADROOM + 1]);
        self.read_when_offered = self.read;
    }

    /// What is expected of the peer next. Its FIN takes up a position.
    pub(super) fn next(&self) -> Position {
        self.received + Position::from(self.peer_finished)
    }

    pub(super) fn read_so_far(&self) -> Position {
        self.read
    }

    pub(super) fn unread(&self) -> usize {
        distance(self.read, self.received)
    }

    pub(super) fn peer_finished(&self) -> bool {
        self.peer_finished
    }

    /// What has arrived beyond a gap, the latest first.
    pub(super) fn held(&self) -> &[Range<Position>] {
        &self.held
    }

    /// The most that may wait to be read without the buffer growing.
    pub(super) fn receive_size(&self) -> usize {
        self.sizes.receive
    }

    /// Grows the receive buffer to take `range` if the budget allows, and returns where it does end.
    ///
    /// One byte beyond a gap would claim a whole window, so that gets no memory that is scarce. The
    /// last of the memory goes only to a connection whose program has read as much as it asks for.
    pub(super) fn room_to_receive(
        &mut self,
        account: &Account,
        range: Range<Position>,
    ) -> Position {
        let (len, in_order) = (distance(self.read, range.end), range.start == self.received);
        self.reach = self.reach.max(len);
        if in_order {
            self.peaks.receive = self.peaks.receive.max(len);
        }
        if len > self.sizes.receive
            && (in_order || !account.is_scarce())
            && let earned = if account.is_nearly_spent() {
                distance(0, self.read)
            } else {
                len
            }
            && let Some(receive) = account.larger(self.sizes.receive, len.min(earned))
            && let Some(send) = account.replacement(self.sizes.send)
        {
            self.move_to(receive, send);
        }
        self.read + self.sizes.receive as Position
    }

    /// Takes the bytes from `start` on, which follow [`HEADROOM`] spare bytes in `packet`. They lie
    /// between [`Self::next`] and the end of the buffer. They are lost if they leave one gap too many.
    pub(super) fn receive(&mut self, start: Position, packet: &mut [u8]) {
        let end = start + (packet.len() - HEADROOM) as Position;
        let Some(received) = self.held.add(self.received, start..end) else {
            return;
        };
        if distance(self.read_when_offered, end) > self.sizes.receive {
            self.reopen();
        }
        let header = self.header(TcpControl::None, start);
        self.socket.feed(&header, packet);
        self.received = received;
        assert_eq!(
            self.socket.look(|socket| socket.recv_queue()),
            self.unread()
        );
    }

    /// Takes the peer's FIN, once all before it has been received.
    pub(super) fn receive_fin(&mut self) {
        self.signal(TcpControl::Fin, 0);
        self.peer_finished = true;
        // The FIN may have taken smoltcp past the end of its own window.
        self.reopen();
    }

    /// Shows `take` each piece of the unread bytes, for as long as it takes all of one.
    pub(super) fn read_with(&mut self, take: &mut dyn FnMut(&[u8]) -> usize) -> usize {
        let (before, mut wants_more) = (self.read, true);
        while wants_more && self.unread() > 0 {
            let offer = |bytes: &mut [u8]| {
                let len = take(bytes);
                (len, (len, len == bytes.len()))
            };
            let taken = self.socket.call(|socket| socket.recv(offer));
            let (len, whole) = taken.expect("smoltcp keeps back what has arrived");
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
            .call(|socket| socket.peek_slice(buffer).unwrap_or(0))
    }

    /// Reads all that there is, and throws it away.
    pub(super) fn discard(&mut self) {
        self.read_with(&mut <[u8]>::len);
    }

    pub(super) fn unsent(&self) -> usize {
        self.unsent
    }

    /// The most that may wait to be sent without the buffer growing.
    pub(super) fn send_size(&self) -> usize {
        self.sizes.send
    }

    /// How many of `wanted` further bytes the budget gives it room for.
    fn room_to_send(&mut self, account: &Account, wanted: usize) -> usize {
        let len = self.unsent + wanted;
        self.peaks.send = self.peaks.send.max(len);
        if len > self.sizes.send
            && let Some(send) = account.larger(self.sizes.send, len)
            && let Some(receive) = account.replacement(self.sizes.receive)
        {
            self.move_to(receive, send);
        }
        wanted.min(self.sizes.send - self.unsent)
    }

    /// Takes as many of `bytes` as the budget gives it room for.
    pub(super) fn write(&mut self, account: &Account, bytes: &[u8]) -> usize {
        let room = self.room_to_send(account, bytes.len());
        self.append(&bytes[..room])
    }

    /// Lends `fill` from 1 to `wanted` bytes of the buffer, if there are any.
    pub(super) fn write_in_place(
        &mut self,
        account: &Account,
        wanted: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let room = self.room_to_send(account, wanted);
        let lend = |free: &mut [u8]| {
            let len = free.len().min(room);
            // It may hold another connection's old data.
            free[..len].fill(0);
            let used = fill(&mut free[..len]);
            (used, used)
        };
        (room > 0).then(|| self.enqueue(|socket| socket.send(lend)))
    }

    fn append(&mut self, bytes: &[u8]) -> usize {
        self.enqueue(|socket| socket.send_slice(bytes))
    }

    fn enqueue(
        &mut self,
        send: impl FnOnce(&mut tcp::Socket<'_>) -> Result<usize, tcp::SendError>,
    ) -> usize {
        if self.socket.look(|socket| socket.send_queue()) > self.unsent {
            self.signal(TcpControl::None, 0);
        }
        let len = self.socket.call(send).unwrap_or(0);
        self.unsent += len;
        len
    }

    /// Fills `buffer` with unsent bytes, of which there are enough. It starts with [`HEADROOM`] bytes
    /// that are borrowed and put back.
    pub(super) fn pull(&mut self, mut buffer: &mut [u8]) {
        while let Some((&mut borrowed, rest @ [_, ..])) = buffer.split_first_chunk_mut::<HEADROOM>()
        {
            self.signal(TcpControl::None, rest.len().min(MAX_PAYLOAD) as u16);
            let len = self.socket.emit(buffer).saturating_sub(HEADROOM);
            assert!(len > 0, "smoltcp keeps back what was written");
            buffer[..HEADROOM].copy_from_slice(&borrowed);
            buffer = &mut buffer[len..];
            self.pulled += len;
            self.unsent -= len;
            self.read_when_offered = self.read;
        }
    }

    /// Ends our stream, all of which has been pulled.
    pub(super) fn send_fin(&mut self) {
        self.signal(TcpControl::None, 0);
        self.socket.call(|socket| socket.close());
        self.socket.emit(&mut [0; BARE_LEN]);
    }

    /// Passes on the one acknowledgement that must be the real peer's.
    pub(super) fn fin_acknowledged(&mut self) {
        self.pulled += 1;
        self.signal(TcpControl::None, 0);
    }
}
