//! What is remembered of a connection that has ended: the TIME-WAIT record.

use smoltcp::wire::{TcpControl, TcpSeqNumber, TcpTimestampRepr};

use crate::stack::segment::{self, Header};
use crate::stack::timestamps::{is_older, ticks_ahead};

#[derive(Clone, Copy, Debug)]
pub(in crate::stack) struct Remains {
    pub(in crate::stack) sent: TcpSeqNumber,
    pub(in crate::stack) received: TcpSeqNumber,
    /// Our last value and the peer's, if the connection used timestamps.
    pub(super) timestamp: Option<TcpTimestampRepr>,
    /// Whether we closed first, and must answer if the peer repeats its FIN.
    pub(in crate::stack) time_wait: bool,
}

impl Remains {
    /// A segment without data in the connection's name.
    pub(in crate::stack) fn header(&self, control: TcpControl, sequence: TcpSeqNumber) -> Header {
        Header {
            timestamp: self.timestamp,
            ..segment::bare(control, sequence, Some(self.received))
        }
    }

    /// The TSval in `header` and the peer's last, if there are both.
    fn timestamps(&self, header: &Header) -> Option<(u32, u32)> {
        Some((header.timestamp?.tsval, self.timestamp?.tsecr))
    }

    /// Whether `header` fails the PAWS test.
    pub(in crate::stack) fn is_old(&self, header: &Header) -> bool {
        (self.timestamps(header)).is_some_and(|(value, recent)| is_older(value, recent))
    }

    /// Whether `syn` may start a new connection: it is later by its timestamp (RFC 6191), or else by
    /// its sequence number (RFC 1122 §4.2.2.13).
    pub(in crate::stack) fn is_followed_by(&self, syn: &Header) -> bool {
        (self.timestamps(syn)).is_some_and(|(value, recent)| ticks_ahead(value, recent) > 0)
            || (syn.seq_number > self.received && !self.is_old(syn))
    }
}
