//! A smoltcp socket keeps its buffers for life. So to change their size, the connection is played
//! to a new one.

use smoltcp::socket::tcp::State;

use super::{Engine, HEADROOM, Sizes};
use crate::stack::memory::{Account, Block, SMALL};
use crate::stack::segment::distance;

/// How many bytes are carried over at a time.
const PIECE: usize = 8192;

impl Engine {
    /// Whether either buffer has grown.
    pub(in crate::stack::connection) fn is_large(&self) -> bool {
        self.sizes.receive.max(self.sizes.send) > SMALL
    }

    /// Shrinks the buffers to what they have needed since the last call. When memory is scarce, what
    /// lies beyond a gap does not count, and the peer has to send it again (RFC 2018 §8).
    pub(in crate::stack::connection) fn trim(&mut self, account: &Account) {
        let in_order = self.peaks.receive.max(self.unread());
        let receive = if account.is_scarce() {
            in_order
        } else {
            self.reach.max(in_order)
        };
        let wanted = Sizes {
            receive: account.size_for(receive).min(self.sizes.receive),
            send: account.size_for(self.peaks.send).min(self.sizes.send),
        };
        self.peaks = Sizes {
            receive: self.unread(),
            send: self.unsent,
        };
        self.reach = self
            .held
            .iter()
            .map(|range| distance(self.read, range.end))
            .max()
            .unwrap_or(0);
        if wanted != self.sizes
            && let Some(receive) = account.replacement(wanted.receive)
            && let Some(send) = account.replacement(wanted.send)
        {
            self.move_to(receive, send);
        }
    }

    /// Gives back what the send buffer has above the connection's share.
    pub(in crate::stack::connection) fn yield_excess(&mut self, account: &Account) {
        if let Some(send) = account.smaller(self.sizes.send, self.unsent)
            && let Some(receive) = account.replacement(self.sizes.receive)
        {
            self.move_to(receive, send);
        }
    }

    /// Goes on in these buffers, which have room for all that the present ones hold in order.
    pub(super) fn move_to(&mut self, receive: Block, send: Block) {
        let (state, mut buffer) = (self.state(), [0; HEADROOM + PIECE]);
        let mut new = Self::established(receive, send, self.read);
        (new.peaks, new.reach) = (self.peaks, self.reach);

        while self.unsent > 0 {
            let piece = &mut buffer[..HEADROOM + self.unsent.min(PIECE)];
            self.pull(piece);
            new.append(&piece[HEADROOM..]);
        }

        // What lies beyond a gap can be read only once that is filled, and anything will do for it.
        let mut held = self.held.to_vec();
        held.retain(|range| distance(self.read, range.end) <= new.sizes.receive);
        held.sort_unstable_by_key(|range| range.start);
        for range in std::iter::once(self.read..self.received).chain(held) {
            while self.received < range.start {
                let len = distance(self.received, range.start).min(PIECE);
                self.receive(self.received, &mut buffer[..HEADROOM + len]);
            }
            while self.read < range.start {
                let len = distance(self.read, range.start).min(PIECE);
                self.read(&mut buffer[..len]);
            }
            for start in range.clone().step_by(PIECE) {
                let piece = &mut buffer[..HEADROOM + distance(start, range.end).min(PIECE)];
                self.read(&mut piece[HEADROOM..]);
                new.receive(start, piece);
            }
        }

        let steps: &[fn(&mut Self)] = match state {
            State::CloseWait => &[Self::receive_fin],
            State::LastAck => &[Self::receive_fin, Self::send_fin],
            State::FinWait1 => &[Self::send_fin],
            State::FinWait2 => &[Self::send_fin, Self::fin_acknowledged],
            State::Closing => &[Self::send_fin, Self::receive_fin],
            _ => &[],
        };
        steps.iter().for_each(|step| step(&mut new));
        assert_eq!(new.state(), state);
        *self = new;
    }
}
