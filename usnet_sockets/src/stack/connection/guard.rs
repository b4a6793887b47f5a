//! Stands between smoltcp and the wire. It gives the connection sequence numbers of our choosing,
//! and keeps from smoltcp the segments that would panic it, spin it or make it lose data.

use smoltcp::socket::tcp::State;
use smoltcp::wire::{TcpPacket, TcpSeqNumber};

const MSS_OPTION: [u8; 2] = [2, 4];

pub(super) struct Guard {
    /// Our first sequence number. Like those below, it is as the peer sees it.
    start: TcpSeqNumber,
    /// What is added to smoltcp's sequence numbers.
    offset: i32,
    /// One past the highest number that we have sent.
    pub(super) sent: TcpSeqNumber,
    /// The highest number that the peer has acknowledged.
    pub(super) acknowledged: TcpSeqNumber,
    /// The highest number that we have acknowledged.
    pub(super) received: TcpSeqNumber,
    sent_fin: bool,
    /// One past the last number that the receive buffer has room for.
    pub(super) buffer_end: TcpSeqNumber,
    pub(super) buffer_len: usize,
    /// The MSS that we announce.
    our_mss: u16,
}

impl Guard {
    pub(super) fn new(start: TcpSeqNumber, our_mss: u16, buffer_len: usize) -> Self {
        Self {
            start,
            offset: 0,
            sent: start,
            acknowledged: start,
            received: TcpSeqNumber(0),
            sent_fin: false,
            buffer_end: TcpSeqNumber(0),
            buffer_len,
            our_mss,
        }
    }

    /// Rewrites a segment that smoltcp has made.
    pub(super) fn outgoing(&mut self, tcp: &mut TcpPacket<&mut [u8]>) {
        if tcp.syn() {
            self.offset = self.start.0.wrapping_sub(tcp.seq_number().0);
            if let Some(value) = tcp
                .options_mut()
                .split_first_chunk_mut()
                .filter(|(kind, _)| **kind == MSS_OPTION)
            {
                value.1[..2].copy_from_slice(&self.our_mss.to_be_bytes());
            }
        }
        let mut sequence = TcpSeqNumber(tcp.seq_number().0.wrapping_add(self.offset));
        if tcp.segment_len() == 0 && !tcp.rst() && sequence + 1 != self.sent {
            // After a timeout smoltcp numbers even its bare acknowledgements from the first lost
            // byte, and a peer that has got further discards them. A window probe does not count.
            sequence = self.sent;
        }
        tcp.set_seq_number(sequence);
        if tcp.rst() {
            return;
        }
        self.sent = self.sent.max(sequence + tcp.segment_len());
        self.sent_fin |= tcp.fin();
        if !tcp.syn() {
            // Scaling rounds the window down, so its end can move back, and smoltcp then ignores a
            // peer that is out there, acknowledgements and all. Offering one unit less than
            // smoltcp takes keeps every earlier offer good (RFC 7323 §2.4).
            tcp.set_window_len(tcp.window_len().saturating_sub(1));
        }
        if tcp.ack() {
            self.received = tcp.ack_number();
        }
    }

    /// Rewrites a segment from the peer, and says whether smoltcp may see it.
    pub(super) fn incoming(&mut self, tcp: &mut TcpPacket<&mut [u8]>, state: State) -> bool {
        let (sequence, len) = (tcp.seq_number(), tcp.payload_mut().len());
        if matches!(state, State::Listen | State::SynSent) {
            self.buffer_end = sequence + 1 + self.buffer_len;
        } else if len > 0 && sequence + len > self.buffer_end {
            // smoltcp takes the window in its SYN for a scaled one, and would write past its
            // buffer. Moved far away, the segment draws the acknowledgement that it should.
            tcp.set_seq_number(self.buffer_end + (1 << 30));
        }
        let synchronized = !matches!(state, State::Listen | State::SynSent | State::SynReceived);
        if !tcp.ack() {
            return true;
        }
        let acknowledged = tcp.ack_number();
        if synchronized && !tcp.rst() {
            // smoltcp would free data that it has not sent.
            if acknowledged > self.sent {
                return false;
            }
            self.acknowledged = self.acknowledged.max(acknowledged);
            // A closed window puts smoltcp's probe timer in the place of all others. Once our FIN
            // is acknowledged that timer fires without end, and while more than a probe is in
            // flight its end leaves nothing to resend the data.
            let in_flight = self.sent.0.wrapping_sub(acknowledged.0);
            if tcp.window_len() == 0 && (in_flight > 1 || self.sent_fin) {
                tcp.set_window_len(1);
            }
        }
        tcp.set_ack_number(TcpSeqNumber(acknowledged.0.wrapping_sub(self.offset)));
        true
    }
}
