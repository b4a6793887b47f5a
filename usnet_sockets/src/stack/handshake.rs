//! A connection that a peer has asked for and not yet confirmed. It holds no buffers.

use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{TcpControl, TcpRepr, TcpSeqNumber};

use super::connection::{segment_size, window_shift};
use super::segment;

/// The SYN-ACK is repeated after 1, 2, 4, 8 and 16 s, and given up on after 63 s, as in Linux.
const MAX_REPEATS: u8 = 5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Handshake {
    pub(super) interface: u32,
    pub(super) our_start: TcpSeqNumber,
    pub(super) peer_start: TcpSeqNumber,
    our_mss: u16,
    /// The most payload that we will put in a segment.
    pub(super) mss: u16,
    peer_scale: Option<u8>,
    sack: bool,
    repeats: u8,
}

impl Handshake {
    pub(super) fn new(
        interface: u32,
        syn: &TcpRepr<'_>,
        our_start: TcpSeqNumber,
        our_mss: u16,
    ) -> Self {
        Self {
            interface,
            our_start,
            peer_start: syn.seq_number,
            our_mss,
            mss: segment_size(our_mss, syn.max_seg_size),
            peer_scale: syn.window_scale,
            sack: syn.sack_permitted,
            repeats: 0,
        }
    }

    /// What we answer, given the size of the receive buffer.
    pub(super) fn syn_ack(&self, buffer_len: usize) -> TcpRepr<'static> {
        TcpRepr {
            window_len: buffer_len.try_into().unwrap_or(u16::MAX),
            window_scale: self.peer_scale.map(|_| window_shift(buffer_len)),
            max_seg_size: Some(self.our_mss),
            sack_permitted: self.sack,
            ..segment::bare(TcpControl::Syn, self.our_start, Some(self.peer_start + 1))
        }
    }

    /// The peer's SYN again, to bring smoltcp to where we are.
    pub(super) fn syn(&self) -> TcpRepr<'static> {
        TcpRepr {
            window_scale: self.peer_scale,
            max_seg_size: Some(self.mss),
            sack_permitted: self.sack,
            ..segment::bare(TcpControl::Syn, self.peer_start, None)
        }
    }

    /// Whether a segment starts within the window that our SYN-ACK offered.
    pub(super) fn in_window(&self, sequence: TcpSeqNumber) -> bool {
        sequence > self.peer_start && sequence <= self.peer_start + usize::from(u16::MAX)
    }

    /// When to act next if the peer stays silent.
    pub(super) fn deadline(&self, now: Instant) -> Instant {
        now + Duration::from_secs(1 << self.repeats)
    }

    /// Counts a silence, and says whether the SYN-ACK is to be repeated once more.
    pub(super) fn repeat(&mut self) -> bool {
        self.repeats += 1;
        self.repeats <= MAX_REPEATS
    }
}
