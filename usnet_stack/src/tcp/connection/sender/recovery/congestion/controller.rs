//! The interface of an algorithm for congestion control, and what it is told.

use smoltcp::time::{Duration, Instant};

use crate::segment::Position;
use crate::tcp::connection::sender::recovery::delivery_rate::RateSample;

/// What an ACK, or the reordering timer, has revealed.
#[derive(Default)]
pub(crate) struct AckSummary {
    /// Bytes newly acknowledged, cumulatively or by SACK.
    pub(crate) delivered: usize,
    /// How far SND.UNA advanced.
    pub(crate) advanced: usize,
    pub(crate) rtt: Option<Duration>,
    pub(crate) srtt: Duration,
    pub(crate) rate: Option<RateSample>,
    /// Whether more data was marked lost.
    pub(crate) loss: bool,
}

/// What is outstanding.
#[derive(Clone, Copy)]
pub(crate) struct Flight {
    pub(crate) snd_una: Position,
    pub(crate) snd_nxt: Position,
    /// The bytes that are still in the network: "pipe" of RFC 6675.
    pub(crate) size: usize,
    pub(crate) mss: usize,
}

/// As Linux's `tcp_ca_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CongestionState {
    Open,
    Recovery,
    /// Retransmitting everything after an RTO.
    Loss,
}

/// One algorithm. Sizes are in bytes, and rates in bytes a second.
pub(crate) trait Controller: Send {
    fn cwnd(&self) -> usize;
    fn pacing_rate(&self, srtt: Duration) -> f64;
    fn on_sent(&mut self, _len: usize, _: Flight) {}
    /// Pacing has held data back.
    fn on_paced(&mut self, _: Flight) {}
    fn restart_after_idle(&mut self, now: Instant, rto: Duration, mss: usize);
    /// The first loss of an episode of recovery.
    fn on_loss(&mut self, flight: Flight);
    fn on_rto(&mut self, flight: Flight);
    /// `state` is the one that has ended.
    fn on_recovery_finished(&mut self, state: CongestionState);
    /// The latest episode has proved spurious.
    fn undo(&mut self);
    /// A tail loss probe has repaired a loss (RFC 8985 §7.4.2).
    fn reduce(&mut self, _: Flight) {}
    /// The first ECN echo for a window of data (RFC 3168 §6.1.2).
    fn on_ecn_echo(&mut self, _: Flight) {}
    fn on_ack(&mut self, now: Instant, ack: &AckSummary, flight: Flight, state: CongestionState);
}

/// RFC 6928 §2.
pub(super) fn initial_window(mss: usize) -> usize {
    (10 * mss).min((2 * mss).max(14_600))
}
