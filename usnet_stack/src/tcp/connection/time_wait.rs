//! The TIME-WAIT record: what is kept of a connection after it has closed.

use smoltcp::wire::{TcpControl, TcpSeqNumber, TcpTimestampRepr};

use crate::segment::{self, Header};
use crate::tcp::timestamps::{fails_paws, ticks_ahead};

/// The final sequence numbers of a connection.
///
/// It is also made for a connection that skips TIME-WAIT, so that the next connection on the tuple
/// can start at a higher sequence number.
#[derive(Clone, Copy, Debug)]
pub struct TimeWaitRecord {
    pub(crate) snd_nxt: TcpSeqNumber,
    pub(crate) rcv_nxt: TcpSeqNumber,
    /// Our last TSval and the peer's, if the connection used timestamps.
    pub(super) timestamp: Option<TcpTimestampRepr>,
    /// Whether the state is TIME-WAIT: we closed first, and must acknowledge a retransmitted FIN.
    pub(crate) time_wait: bool,
}

impl TimeWaitRecord {
    /// Builds an ACK or RST for the closed connection.
    pub(crate) fn header(&self, control: TcpControl, sequence: TcpSeqNumber) -> Header {
        Header {
            timestamp: self.timestamp,
            ..segment::header(control, sequence, Some(self.rcv_nxt))
        }
    }

    /// The TSval in `header` and the peer's last, if there are both.
    fn timestamps(&self, header: &Header) -> Option<(u32, u32)> {
        Some((header.timestamp?.tsval, self.timestamp?.tsecr))
    }

    /// Whether `header` fails the PAWS test.
    pub(crate) fn is_old(&self, header: &Header) -> bool {
        (self.timestamps(header)).is_some_and(|(value, recent)| fails_paws(value, recent))
    }

    /// Whether `syn` may start a new connection on the tuple: it has a later timestamp (RFC 6191),
    /// or else a higher sequence number (RFC 1122 §4.2.2.13).
    pub(crate) fn may_be_reopened_by(&self, syn: &Header) -> bool {
        (self.timestamps(syn)).is_some_and(|(value, recent)| ticks_ahead(value, recent) > 0)
            || (syn.seq_number > self.rcv_nxt && !self.is_old(syn))
    }
}
