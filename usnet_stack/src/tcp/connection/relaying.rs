//! What the relay needs from a connection, beyond what a socket does.

use nix::errno::Errno;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::TcpControl;

use super::{Connection, ConnectionState};
use crate::ingress::IncomingSegment;
use crate::segment::Header;
use crate::tcp::handshake::Handshake;

impl Connection {
    /// Completes a handshake whose SYN was sent before this connection existed.
    pub(in crate::tcp) fn establish_actively(&mut self, handshake: &Handshake, syn_ack: &Header) {
        self.establish(handshake, syn_ack);
        self.acknowledge_by(Instant::ZERO);
    }

    /// Nobody can forge the peer's segments, so an active open needs no stricter checks. Call it before
    /// the handshake is complete.
    pub(in crate::tcp) fn trust_peer(&mut self) {
        self.is_active_open = false;
    }

    /// Sends an ACK at `due`, unless another segment leaves first.
    pub(in crate::tcp) fn acknowledge_by(&mut self, due: Instant) {
        if let ConnectionState::Open(open) = &mut self.state {
            open.receiver.ack_due = Some(due);
        }
    }

    /// Whether the segment is Linux's keep-alive or zero-window probe: empty, and just before RCV.NXT.
    pub(in crate::tcp) fn is_probe(&self, incoming: &IncomingSegment<'_>) -> bool {
        let (ConnectionState::Open(open), segment) = (&self.state, &incoming.segment) else {
            return false;
        };
        let before_next = || (open.receiver.sequence_space).sequence(open.stream.rcv_nxt() - 1);
        (segment.payload_len, segment.header.control) == (0, TcpControl::None)
            && segment.header.seq_number == before_next()
    }

    /// Whether a valid segment has arrived at `now`.
    pub(in crate::tcp) fn was_heard_at(&self, now: Instant) -> bool {
        matches!(&self.state, ConnectionState::Open(open) if open.idle_since >= now)
    }

    pub(in crate::tcp) fn unread(&self) -> usize {
        self.stream().map_or(0, |it| it.unread())
    }

    /// Whether the peer's FIN has arrived, and all data before it has been read.
    pub(in crate::tcp) fn is_at_end_of_stream(&self) -> bool {
        self.fin_received && self.unread() == 0
    }

    /// Whether it has closed, in good order or not.
    pub(in crate::tcp) fn has_closed(&self) -> bool {
        matches!(self.state, ConnectionState::Closed(..))
    }

    /// Whether it was reset or has timed out.
    pub(in crate::tcp) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// Whether the peer had sent its FIN, and had acknowledged all our data, when it closed.
    pub(in crate::tcp) fn had_finished(&self) -> bool {
        let is_delivered = match &self.state {
            ConnectionState::Closed(_, Some(open)) => open.is_delivered(),
            _ => true,
        };
        self.fin_received && is_delivered
    }

    /// Nobody will read any more. What is written is still sent, and then an RST if `ends_with_reset`.
    /// It is reset if it makes no progress for `timeout`.
    pub(in crate::tcp) fn abandon(
        &mut self,
        now: Instant,
        timeout: Duration,
        ends_with_reset: bool,
    ) {
        match &mut self.state {
            ConnectionState::Open(open) => open.abandon(now, timeout, ends_with_reset),
            _ => self.abort(Errno::ECONNRESET),
        }
    }
}
