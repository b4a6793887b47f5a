//! Loss recovery: from ACKs and timeouts, works out what is lost and how much may be in flight.

mod congestion;
mod cubic;
mod hystart;
mod path_mtu;
mod rack;
mod rtt;
mod scoreboard;
mod tlp;

use std::ops::Range;

use smoltcp::time::{Duration, Instant};

use super::ack::{Ack, SackBlocks};
use super::window::WindowUpdate;
use crate::segment::{Position, SequenceSpace, distance};
use crate::tcp::handshake::Handshake;
use congestion::{AckSummary, CongestionControl, CongestionState};
use path_mtu::PathMtu;
use rack::Rack;
use rtt::RttEstimator;
pub(super) use scoreboard::Status;
use scoreboard::{Record, Scoreboard};
use tlp::{ProbeOutcome, TailLossProbe};

/// How long data or window probes may go unanswered: what Linux's default `tcp_retries2` comes to.
const USER_TIMEOUT: Duration = Duration::from_secs(924);
/// How many later segments must arrive for one to count as lost (RFC 5681 §3.2).
const DUP_THRESH: usize = 3;

/// Which of the sender's timers has expired.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Timeout {
    Retransmission,
    /// A zero-window probe is due (RFC 9293 §3.8.6.1).
    Persist,
    /// The peer has not answered for [`USER_TIMEOUT`].
    User,
}

pub(super) struct Recovery {
    sack: bool,
    scoreboard: Scoreboard,
    rtt: RttEstimator,
    congestion: CongestionControl,
    rack: Rack,
    tlp: TailLossProbe,
    /// The sender drives MTU probing. The results come from the ACKs and losses seen here.
    pub(super) mtu: PathMtu,
    is_window_closed: bool,
    /// Without SACK, each duplicate ACK stands for a segment that has left the network.
    duplicate_acks: usize,
    /// Consecutive RTOs.
    timeouts: u8,
    /// The start of the user timeout.
    waiting_since: Instant,
    /// Runs while data is outstanding, or is blocked by a zero window or a full transmit queue.
    rto_at: Option<Instant>,
    /// RACK's reordering timer.
    reordering_at: Option<Instant>,
}

impl Recovery {
    pub(super) fn new(now: Instant, handshake: &Handshake, ipv4: bool, window: usize) -> Self {
        let (mss, syn_timer) = (handshake.mss(), handshake.timer);
        Self {
            sack: handshake.remote.sack,
            scoreboard: Scoreboard::default(),
            rtt: RttEstimator::new(syn_timer.rtt(now), syn_timer.timeouts() > 0),
            congestion: CongestionControl::new(mss, syn_timer.timeouts()),
            rack: Rack::default(),
            tlp: TailLossProbe::default(),
            mtu: PathMtu::new(mss, handshake.options_len(), ipv4),
            is_window_closed: window == 0,
            duplicate_acks: 0,
            timeouts: 0,
            waiting_since: now,
            rto_at: None,
            reordering_at: None,
        }
    }

    pub(super) fn scoreboard(&self) -> &Scoreboard {
        &self.scoreboard
    }

    pub(super) fn base_rto(&self) -> Duration {
        self.rtt.base_rto()
    }

    pub(super) fn cwnd(&self) -> usize {
        self.congestion.cwnd()
    }

    /// How many more bytes the congestion window allows.
    pub(super) fn cwnd_available(&self) -> usize {
        match self.in_flight() {
            0 => self.cwnd().max(self.mtu.mss()),
            in_flight => self.cwnd().saturating_sub(in_flight),
        }
    }

    pub(super) fn is_recovering(&self) -> bool {
        self.congestion.state() != CongestionState::Open
    }

    fn in_flight(&self) -> usize {
        let left_network = self.duplicate_acks * self.mtu.mss();
        self.scoreboard
            .total(Status::InFlight)
            .saturating_sub(left_network)
    }

    /// Whether a retransmission or a tail loss probe waits to be sent.
    pub(super) fn wants_to_send(&self) -> bool {
        self.scoreboard.total(Status::Lost) > 0 || self.tlp.is_pending()
    }

    pub(super) fn take_pending_probe(&mut self) -> bool {
        self.tlp.take_pending()
    }

    /// Starts the retransmission timer, unless it is running.
    pub(super) fn start_timer(&mut self, now: Instant) {
        if self.rto_at.is_none() {
            let rto = self.rtt.rto();
            self.congestion.restart_after_idle(now, rto, self.mtu.mss());
            (self.waiting_since, self.rto_at) = (now, Some(now + rto));
        }
    }

    /// Records that `range` is sent, in segments of `mss` bytes. It is new data if it starts at
    /// SND.NXT, and otherwise a retransmission from within one record.
    pub(super) fn on_sent(&mut self, now: Instant, range: &Range<Position>, mss: usize) {
        if self.scoreboard.outstanding() == 0 {
            self.rto_at = Some(now + self.rtt.rto());
        }
        let is_retransmission = range.start < self.scoreboard.snd_nxt();
        if is_retransmission {
            self.scoreboard.retransmit(now, range);
            self.mtu.on_probe_result(now, range, false);
        } else {
            self.scoreboard.push(now, distance(range.start, range.end));
        }
        let in_flight = self.in_flight();
        self.congestion
            .on_sent(&self.scoreboard, range, is_retransmission, in_flight, mss);
        self.schedule_probe(now);
    }

    /// Picks the last segment in flight as a tail loss probe.
    pub(super) fn start_tail_probe(&mut self) -> Option<Range<Position>> {
        let is_in_flight = |record: &&Record| record.status == Status::InFlight;
        let tail = *self.scoreboard.records().rfind(is_in_flight)?;
        if !self.is_recovering() {
            self.tlp.start_episode(tail.end);
        }
        Some(tail.start.max(tail.end - self.mtu.mss() as Position)..tail.end)
    }

    fn schedule_probe(&mut self, now: Instant) {
        let outstanding = self.scoreboard.outstanding();
        let is_wanted = self.sack
            && self.congestion.state() != CongestionState::Loss
            && outstanding > 0
            && !self.is_window_closed;
        let rto_at = self.rto_at.filter(|_| is_wanted);
        let is_single_segment = outstanding <= self.mtu.mss();
        let has_seen_loss = self.congestion.has_seen_loss();
        self.tlp
            .schedule(now, rto_at, &self.rtt, is_single_segment, has_seen_loss);
    }

    /// Handles an ICMP "packet too big". `mss` includes TCP options.
    pub(super) fn on_too_big(&mut self, now: Instant, mss: usize) {
        if self.mtu.on_too_big(now, mss) {
            // Retransmit without reducing cwnd: this loss is not congestion.
            self.scoreboard.change_all(Status::InFlight, Status::Lost);
        }
    }

    /// Handles an ACK at or above SND.UNA.
    pub(super) fn on_ack(
        &mut self,
        now: Instant,
        ack: &Ack<'_>,
        space: SequenceSpace,
        window: WindowUpdate,
    ) {
        self.is_window_closed = window.is_closed;
        let SackBlocks { dsack, blocks } = match self.sack {
            true => ack.sack_blocks(space, self.scoreboard.snd_nxt()),
            false => SackBlocks::default(),
        };
        let mut summary = self.mark_delivered(now, ack.ack, &blocks);
        let has_advanced = summary.advanced > 0;
        let is_duplicate = ack.is_pure && !has_advanced && !window.has_moved;
        self.detect_spurious(ack.ack, dsack, is_duplicate && summary.delivered == 0);
        if self.congestion.finish_recovery(&self.scoreboard) {
            self.rack.on_recovery_finished();
        }
        if !self.sack {
            self.count_duplicate_acks(&mut summary, is_duplicate);
        }

        let has_outstanding = self.scoreboard.outstanding() > 0;
        if window.has_reopened {
            self.rtt.reset_backoff();
            if !has_advanced && has_outstanding {
                // The peer had no room for the data in flight. The ACK of this retransmission will
                // show how much it dropped.
                self.scoreboard.mark_head_lost(self.mtu.mss());
            }
        }
        if has_advanced || window.has_reopened {
            self.rto_at = has_outstanding.then(|| now + self.rtt.rto());
        }
        if has_advanced || window.has_reopened || window.is_closed {
            (self.waiting_since, self.timeouts) = (now, 0);
        }
        if has_advanced || summary.delivered > 0 || summary.loss {
            self.tlp.on_progress();
            self.detect_loss(now, summary);
            self.schedule_probe(now);
        }
    }

    /// Applies the cumulative ACK and the SACK blocks to the scoreboard, and samples the RTT.
    fn mark_delivered(
        &mut self,
        now: Instant,
        ack: Position,
        blocks: &[Range<Position>],
    ) -> AckSummary {
        let mut summary = AckSummary {
            advanced: distance(self.scoreboard.snd_una(), ack),
            ..AckSummary::default()
        };
        let (mut last_sent, mut is_ambiguous, min_rtt) = (None, false, self.rtt.min_rtt());
        let mut on_delivered = |record: &Record| {
            summary.delivered += record.len();
            is_ambiguous |= record.retransmitted;
            last_sent = last_sent.max(Some(record.sent_at));
            self.rack.on_delivered(now, record, min_rtt);
            self.mtu
                .on_probe_result(now, &(record.start..record.end), true);
        };
        self.scoreboard.acknowledge(ack, &mut on_delivered);
        for block in blocks.iter().filter(|block| !block.is_empty()) {
            self.scoreboard.sack(block, &mut on_delivered);
        }
        match last_sent.map(|sent_at| now - sent_at) {
            Some(sample) if is_ambiguous => self.rtt.on_ambiguous_sample(sample),
            Some(sample) => self.rtt.on_sample(*summary.rtt.insert(sample)),
            None => {}
        }
        summary
    }

    /// Finds out whether a tail loss probe or a retransmission was needed (RFC 3708).
    fn detect_spurious(
        &mut self,
        ack: Position,
        dsack: Option<Range<Position>>,
        is_duplicate: bool,
    ) {
        match self.tlp.on_ack(ack, dsack.as_ref(), is_duplicate) {
            Some(ProbeOutcome::Spurious) => return,
            Some(ProbeOutcome::RepairedLoss) => self.congestion.on_tlp_recovery(self.mtu.mss()),
            None => {}
        }
        if let Some(is_undone) = dsack.and_then(|dsack| self.congestion.on_dsack(&dsack)) {
            self.rack.on_spurious_retransmit(&self.scoreboard);
            if is_undone {
                self.scoreboard.change_all(Status::Lost, Status::InFlight);
            }
        }
    }

    /// NewReno (RFC 6582), for a peer without SACK.
    fn count_duplicate_acks(&mut self, summary: &mut AckSummary, is_duplicate: bool) {
        let mss = self.mtu.mss();
        let in_recovery = matches!(self.congestion.state(), CongestionState::Recovery { .. });
        if summary.advanced > 0 {
            let counted = self.duplicate_acks.min((summary.advanced - 1) / mss);
            summary.delivered -= counted * mss;
            self.duplicate_acks = if in_recovery {
                self.duplicate_acks - counted
            } else {
                0
            };
            // A partial ACK shows the next hole.
            summary.loss = in_recovery;
        } else if is_duplicate
            && self.in_flight() > 0
            && !self.is_window_closed
            && (in_recovery || self.congestion.is_past_recovery_point(&self.scoreboard))
        {
            self.duplicate_acks += 1;
            summary.delivered = if in_recovery { mss } else { 0 };
            summary.loss = !in_recovery && self.duplicate_acks == DUP_THRESH;
        }
        if summary.loss {
            self.scoreboard.mark_head_lost(mss);
        }
    }

    /// Runs RACK, and then updates the congestion window.
    fn detect_loss(&mut self, now: Instant, mut summary: AckSummary) {
        let mss = self.mtu.mss();
        if self.sack {
            let is_likely =
                self.is_recovering() || self.scoreboard.total(Status::Sacked) >= DUP_THRESH * mss;
            let window = self.rack.reordering_window(&self.rtt, is_likely);
            self.reordering_at =
                self.rack
                    .detect_loss(now, &mut self.scoreboard, window, |record| {
                        // A lost MTU probe is no sign of congestion (RFC 4821 §7.6.2).
                        summary.loss |= !self.mtu.is_probe(&(record.start..record.end));
                    });
        }
        if summary.loss {
            self.tlp.cancel_episode();
        }
        let in_flight = self.in_flight();
        self.congestion
            .update(now, &summary, &self.scoreboard, &self.rtt, in_flight, mss);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let timeout_at = self.rto_at?.min(self.waiting_since + USER_TIMEOUT);
        let earlier = [self.tlp.deadline(), self.reordering_at]
            .into_iter()
            .flatten();
        earlier.chain([timeout_at]).min()
    }

    /// `unacked_len` is the payload that is outstanding.
    pub(super) fn handle_timers(&mut self, now: Instant, unacked_len: usize) -> Option<Timeout> {
        let is_due = |deadline: &mut Instant| *deadline <= now;
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return None;
        }
        if now >= self.waiting_since + USER_TIMEOUT {
            return Some(Timeout::User);
        }
        if self.reordering_at.take_if(is_due).is_some() {
            self.detect_loss(now, AckSummary::default());
        }
        if self.tlp.handle_timer(now) {
            self.rto_at = Some(now + self.rtt.rto());
        }
        self.rto_at.take_if(is_due)?;
        self.rtt.back_off();
        self.rto_at = Some(now + self.rtt.rto());
        if self.scoreboard.outstanding() == 0 {
            return Some(Timeout::Persist);
        }
        self.on_rto(now, unacked_len);
        Some(Timeout::Retransmission)
    }

    fn on_rto(&mut self, now: Instant, unacked_len: usize) {
        self.timeouts = self.timeouts.saturating_add(1);
        self.congestion.on_rto(&self.scoreboard, self.mtu.mss());
        // The peer may have dropped data that it SACKed (reneging, RFC 2018 §8).
        let head = self.scoreboard.records().next().map(|record| record.status);
        if self.timeouts > 1 || head == Some(Status::Sacked) {
            self.scoreboard.change_all(Status::Sacked, Status::Lost);
        }
        self.scoreboard.change_all(Status::InFlight, Status::Lost);
        if self.timeouts.is_multiple_of(2) && !self.is_window_closed {
            self.mtu.on_black_hole(now, unacked_len);
        }
        (self.duplicate_acks, self.reordering_at) = (0, None);
        self.tlp.cancel_episode();
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.scoreboard.shrink_to_fit();
    }
}
