//! The state of a three-way handshake, and the options that it negotiates. It holds no buffers.

use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{TcpControl, TcpSeqNumber, TcpTimestampRepr};

use super::timestamps::{self, Timestamps};
use crate::segment::{self, Header, MIN_MSS};

/// The initial sequence number and the options in one side's SYN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SynOptions {
    pub(super) isn: TcpSeqNumber,
    pub(super) mss: u16,
    pub(super) window_scale: Option<u8>,
    pub(super) sack: bool,
    pub(super) ecn: bool,
    /// TSval.
    pub(super) timestamp: Option<u32>,
}

impl SynOptions {
    /// Our options, with the smallest window scale that can express `max_window`.
    pub(super) fn local(isn: TcpSeqNumber, timestamp: u32, mss: usize, max_window: usize) -> Self {
        let scale = usize::BITS - (max_window >> 16).leading_zeros();
        Self {
            isn,
            mss: mss as u16,
            window_scale: Some(scale as u8),
            sack: true,
            ecn: false,
            timestamp: Some(timestamp),
        }
    }

    /// The peer's options, with the default MSS of RFC 9293 §3.7.1 and the window scale limit of
    /// RFC 7323 §2.3.
    pub(super) fn from_syn(syn: &Header, ipv4: bool) -> Self {
        let default_mss = if ipv4 { 536 } else { 1220 };
        let mss = syn.max_seg_size.filter(|&mss| mss != 0);
        Self {
            isn: syn.seq_number,
            mss: mss.unwrap_or(default_mss).max(MIN_MSS as u16),
            window_scale: syn.window_scale.map(|window_scale| window_scale.min(14)),
            sack: syn.sack_permitted,
            // RFC 3168 §6.1.1.
            ecn: syn.ece && syn.cwr == syn.ack_number.is_none(),
            timestamp: syn.timestamp.map(|option| option.tsval),
        }
    }

    /// Builds our SYN, or our SYN-ACK if the peer's options are given.
    pub(super) fn syn(&self, remote: Option<&Self>, max_window: usize) -> Header {
        let acknowledged = remote.map(|remote| remote.isn + 1);
        let echo = remote.map_or(Some(0), |remote| remote.timestamp);
        let remote = remote.unwrap_or(self);
        Header {
            window_len: max_window.try_into().unwrap_or(u16::MAX),
            window_scale: remote.window_scale.and(self.window_scale),
            max_seg_size: Some(self.mss),
            sack_permitted: remote.sack,
            ece: self.ecn && remote.ecn,
            cwr: self.ecn && acknowledged.is_none(),
            timestamp: (self.timestamp.zip(echo))
                .map(|(local, echo)| TcpTimestampRepr::new(local, echo)),
            ..segment::header(TcpControl::Syn, self.isn, acknowledged)
        }
    }
}

/// The retransmission timer of a SYN or SYN-ACK.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SynTimer {
    /// `None` before the first SYN, and for a SYN cookie, which keeps no state.
    sent_at: Option<Instant>,
    pub(super) timeouts: u8,
    /// Set by a timeout, and also when the peer's SYN causes a retransmission.
    pub(super) retransmitted: bool,
}

impl SynTimer {
    pub(super) fn started(now: Instant) -> Self {
        Self {
            sent_at: Some(now),
            ..Self::default()
        }
    }

    /// When the timer expires: after 1 s, then 2 s, and so on.
    pub(super) fn deadline(&self) -> Option<Instant> {
        Some(self.sent_at? + Duration::from_secs(1 << self.timeouts))
    }

    /// Restarts the timer with a doubled timeout. Returns `false` if it is time to give up.
    pub(super) fn on_timeout(&mut self, now: Instant, max_timeouts: u8) -> bool {
        (self.sent_at, self.retransmitted) = (Some(now), true);
        self.timeouts += 1;
        self.timeouts <= max_timeouts
    }

    /// The RTT sample from an answer at `now`. Karn's algorithm allows none after a retransmission.
    pub(super) fn rtt(&self, now: Instant) -> Option<Duration> {
        let sent = self.sent_at.filter(|_| !self.retransmitted)?;
        Some(now.max(sent) - sent)
    }
}

/// A handshake in which both SYNs are known.
#[derive(Clone, Copy, Debug)]
pub(super) struct Handshake {
    pub(super) local: SynOptions,
    pub(super) remote: SynOptions,
    pub(super) timer: SynTimer,
}

impl Handshake {
    pub(super) fn syn_ack(&self, max_window: usize) -> Header {
        self.local.syn(Some(&self.remote), max_window)
    }

    /// The largest payload of a segment in either direction, after options.
    pub(super) fn mss(&self) -> usize {
        usize::from(self.local.mss.min(self.remote.mss)) - self.options_len()
    }

    pub(super) fn has_ecn(&self) -> bool {
        self.local.ecn && self.remote.ecn
    }

    /// The bytes of options in each segment with data.
    pub(super) fn options_len(&self) -> usize {
        self.remote.timestamp.map_or(0, |_| timestamps::OPTION_LEN)
    }

    /// `None` unless both SYNs had the timestamp option.
    pub(super) fn timestamps(&self, now: Instant) -> Option<Timestamps> {
        let (local, remote) = self.local.timestamp.zip(self.remote.timestamp)?;
        Some(Timestamps::new(now, local, remote))
    }

    /// Handles a retransmitted SYN. Our SYN-ACK then echoes its timestamp, so that the peer
    /// measures the right RTT.
    pub(super) fn on_duplicate_syn(&mut self, syn: &Header) {
        self.timer.retransmitted = true;
        if let Some((recent, option)) = self.remote.timestamp.as_mut().zip(syn.timestamp)
            && syn.seq_number == self.remote.isn
            && timestamps::ticks_ahead(option.tsval, *recent) > 0
        {
            *recent = option.tsval;
        }
    }

    /// The negotiated options, given the segment that completes the handshake. If that has no
    /// timestamp, a middlebox has stripped the option from our SYN-ACK.
    pub(super) fn completed_by(mut self, final_segment: &Header) -> Self {
        self.remote.timestamp = final_segment.timestamp.and(self.remote.timestamp);
        self
    }

    /// Our window scale and the peer's.
    pub(super) fn window_scales(&self) -> (u8, u8) {
        (self.local.window_scale.zip(self.remote.window_scale)).unwrap_or((0, 0))
    }

    /// Whether `sequence` is within the window that our SYN-ACK advertised.
    pub(super) fn is_in_window(&self, sequence: TcpSeqNumber) -> bool {
        (1..=0x1_0000).contains(&sequence.0.wrapping_sub(self.remote.isn.0))
    }
}
