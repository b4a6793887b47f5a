//! Loss recovery: from ACKs and timeouts, works out what is lost and how much may be in flight.

mod ack;
mod congestion;
mod delivery_rate;
mod pacer;
mod path_mtu;
mod rack;
mod rtt;
mod scoreboard;
mod tlp;

use smoltcp::time::{Duration, Instant};

use crate::options::Algorithm;
use crate::segment::{Header, Position, SequenceSpace, Span, distance};
use crate::tcp::handshake::Handshake;
use crate::tcp::info::TcpInfo;
pub(crate) use ack::Ack;
use ack::SendWindow;
use congestion::{AckSummary, CongestionControl, CongestionState, Flight};
use delivery_rate::DeliveryRate;
use pacer::Pacer;
use path_mtu::PathMtu;
use rack::Rack;
use rtt::RttEstimator;
pub(super) use scoreboard::Delivery;
use scoreboard::{Scoreboard, SentRecord};
use tlp::{ProbeOutcome, TailLossProbe};

/// How long data or window probes may go unanswered: what Linux's default `tcp_retries2` comes to.
const USER_TIMEOUT: Duration = Duration::from_secs(924);
/// How many later segments must arrive for one to count as lost (RFC 5681 §3.2).
const DUP_THRESH: usize = 3;
/// This many segments at the start of a connection are not paced, as in Linux.
const UNPACED_SEGMENTS: usize = 10;

/// Which of the sender's timers has expired.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Timeout {
    Retransmission,
    /// A zero-window probe is due (RFC 9293 §3.8.6.1).
    Persist,
    /// The peer has not answered for [`USER_TIMEOUT`].
    User,
}

pub(crate) struct Recovery {
    sack: bool,
    pub(super) scoreboard: Scoreboard,
    pub(super) window: SendWindow,
    pub(crate) rtt: RttEstimator,
    pub(super) congestion: CongestionControl,
    delivery_rate: DeliveryRate,
    pacer: Pacer,
    /// Whether ECN was negotiated.
    pub(crate) has_ecn: bool,
    rack: Rack,
    pub(super) tlp: TailLossProbe,
    /// The sender drives MTU probing. The results come from the ACKs and losses seen here.
    pub(super) mtu: PathMtu,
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
    /// `last` is the segment that completed the handshake.
    pub(super) fn new(
        now: Instant,
        handshake: &Handshake,
        last: &Header,
        ipv4: bool,
        algorithm: Algorithm,
    ) -> Self {
        let (mss, syn_timer) = (handshake.mss(), handshake.timer);
        Self {
            sack: handshake.remote.sack,
            scoreboard: Scoreboard::default(),
            window: SendWindow::new(last, handshake.window_scales().1),
            rtt: RttEstimator::new(now, syn_timer.rtt(now), syn_timer.timeouts > 0),
            congestion: CongestionControl::new(now, algorithm, mss, syn_timer.timeouts),
            delivery_rate: DeliveryRate::new(now),
            pacer: Pacer::new(now),
            has_ecn: handshake.has_ecn(),
            rack: Rack::default(),
            tlp: TailLossProbe::default(),
            mtu: PathMtu::new(mss, handshake.options_len(), ipv4),
            duplicate_acks: 0,
            timeouts: 0,
            waiting_since: now,
            rto_at: None,
            reordering_at: None,
        }
    }

    pub(crate) fn fill_info(&self, info: &mut TcpInfo) {
        info.rtt = self.rtt.srtt().map(Into::into);
        info.rtt_variance = (self.rtt.jitter() / 4).into();
        info.rto = self.rtt.rto().into();
        info.mss = self.mtu.mss as u32;
        info.congestion_window = (self.congestion.cwnd() / self.mtu.mss).max(1) as u32;
    }

    /// How many more bytes the congestion window allows.
    pub(super) fn cwnd_available(&self) -> usize {
        match self.flight().size {
            0 => self.congestion.cwnd().max(self.mtu.mss),
            in_flight => self.congestion.cwnd().saturating_sub(in_flight),
        }
    }

    /// `None` while it is not paced.
    fn pacing_rate(&self) -> Option<f64> {
        let is_paced = distance(0, self.scoreboard.snd_nxt) >= UNPACED_SEGMENTS * self.mtu.mss;
        (self.rtt.srtt().filter(|_| is_paced))
            .map(|srtt| self.congestion.controller.pacing_rate(srtt))
    }

    /// How many more bytes the congestion window and pacing allow now. Without those, `wanted` could leave.
    pub(super) fn allowance(&mut self, now: Instant, wanted: usize) -> usize {
        let (window, mss) = (self.cwnd_available(), self.mtu.mss);
        let rate = self.pacing_rate().filter(|_| window > 0);
        let paced = rate.map_or(window, |rate| match self.pacer.is_free(now) {
            true => pacer::burst_len(rate, self.rtt.min_rtt(), mss),
            false => 0,
        });
        if paced == 0 && (1..=wanted).contains(&window) {
            let flight = self.flight();
            self.congestion.controller.on_paced(flight);
        }
        window.min(paced)
    }

    /// Call before a write, if the program has left less than a segment unsent.
    pub(super) fn check_app_limited(&mut self) {
        if self.cwnd_available() > 0 && self.scoreboard.total(Delivery::Lost) == 0 {
            self.delivery_rate.mark_app_limited(self.flight().size);
        }
    }

    pub(super) fn is_recovering(&self) -> bool {
        self.congestion.state != CongestionState::Open
    }

    fn is_window_closed(&self) -> bool {
        self.window.end <= self.scoreboard.snd_una
    }

    fn flight(&self) -> Flight {
        let (board, mss) = (&self.scoreboard, self.mtu.mss);
        Flight {
            snd_una: board.snd_una,
            snd_nxt: board.snd_nxt,
            size: (board.total(Delivery::InFlight)).saturating_sub(self.duplicate_acks * mss),
            mss,
        }
    }

    /// Starts the retransmission timer, unless it is running.
    pub(super) fn start_timer(&mut self, now: Instant) {
        if self.rto_at.is_none() {
            let rto = self.rtt.rto();
            self.congestion
                .controller
                .restart_after_idle(now, rto, self.mtu.mss);
            (self.waiting_since, self.rto_at) = (now, Some(now + rto));
        }
    }

    /// Records that `range` is sent, in segments of `mss` bytes. It is new data if it starts at
    /// SND.NXT, and otherwise a retransmission from within one record.
    pub(super) fn on_sent(&mut self, now: Instant, range: &Span, mss: usize) {
        let (is_first, len) = (
            self.scoreboard.outstanding() == 0,
            distance(range.start, range.end),
        );
        if is_first {
            self.rto_at = Some(now + self.rtt.rto());
        }
        self.pacing_rate()
            .inspect(|&rate| self.pacer.on_sent(now, len, rate));
        let progress = self.delivery_rate.on_sent(now, is_first);
        let is_retransmission = range.start < self.scoreboard.snd_nxt;
        if is_retransmission {
            self.scoreboard.retransmit(now, range, progress);
            self.mtu.on_probe_result(now, range, false);
        } else {
            self.scoreboard.push(now, len, progress);
        }
        let mut flight = self.flight();
        // For an MTU probe, `mss` exceeds the path's MSS.
        flight.mss = mss;
        self.congestion.on_sent(range, is_retransmission, flight);
        self.schedule_probe(now);
    }

    /// Picks the last segment in flight as a tail loss probe.
    pub(super) fn start_tail_probe(&mut self) -> Option<Span> {
        let mut records = self.scoreboard.records();
        let tail = records.rfind(|it| it.status == Delivery::InFlight)?;
        if !self.is_recovering() {
            self.tlp.end = Some(tail.end);
        }
        Some(tail.start.max(tail.end - self.mtu.mss as Position)..tail.end)
    }

    fn schedule_probe(&mut self, now: Instant) {
        let outstanding = self.scoreboard.outstanding();
        let is_wanted = self.sack
            && self.congestion.state != CongestionState::Loss
            && outstanding > 0
            && !self.is_window_closed();
        let (is_single, is_lossy) = (outstanding <= self.mtu.mss, self.congestion.has_seen_loss());
        let timeout = self.tlp.timeout(&self.rtt, is_single, is_lossy);
        let due = timeout.filter(|_| is_wanted).map(|timeout| now + timeout);
        self.tlp.schedule(due.zip(self.rto_at));
    }

    /// Handles an ICMP "packet too big". `mss` includes TCP options.
    pub(crate) fn on_too_big(&mut self, now: Instant, mss: usize) {
        if self.mtu.on_too_big(now, mss) {
            // Retransmit without reducing cwnd: this loss is not congestion.
            self.scoreboard
                .change_all(Delivery::InFlight, Delivery::Lost);
        }
    }

    /// Takes the MSS from what another connection has learned. All that is in flight fits it.
    pub(crate) fn set_cached_mss(&mut self, now: Instant, mss: usize) {
        self.mtu.on_too_big(now, mss);
    }

    /// Handles an ACK at or above SND.UNA.
    pub(super) fn on_ack(&mut self, now: Instant, ack: &Ack<'_>, space: SequenceSpace) {
        let (old_window_end, was_closed) = (self.window.end, self.is_window_closed());
        self.window.update(ack, self.scoreboard.snd_una);
        let has_reopened = was_closed && self.window.end > old_window_end.max(ack.ack);
        let (dsack, blocks) = match self.sack {
            true => ack.sack_blocks(space, self.scoreboard.snd_nxt),
            false => Default::default(),
        };
        let mut summary = self.mark_delivered(now, ack.ack, &blocks);
        let has_advanced = summary.advanced > 0;
        let is_duplicate = ack.is_pure && !has_advanced && self.window.end == old_window_end;
        self.detect_spurious(ack.ack, dsack, is_duplicate && summary.delivered == 0);
        if self.congestion.finish_recovery(ack.ack) {
            self.rack.on_recovery_finished();
        }
        if self.has_ecn && ack.header.ece && !self.is_recovering() {
            self.congestion.on_ecn_echo(self.flight());
        }
        if !self.sack {
            self.count_duplicate_acks(&mut summary, is_duplicate);
        }

        let has_outstanding = self.scoreboard.outstanding() > 0;
        if has_reopened {
            self.rtt.backoff = 0;
            if !has_advanced && has_outstanding {
                // The peer had no room for the data in flight. The ACK of this retransmission will
                // show how much it dropped.
                self.scoreboard.mark_head_lost(self.mtu.mss);
            }
        }
        if has_advanced || has_reopened {
            self.rto_at = has_outstanding.then(|| now + self.rtt.rto());
        }
        if has_advanced || has_reopened || self.is_window_closed() {
            (self.waiting_since, self.timeouts) = (now, 0);
        }
        if has_advanced || summary.delivered > 0 || summary.loss {
            (self.tlp.count, self.tlp.is_pending) = (0, false);
            self.detect_loss(now, summary);
            self.schedule_probe(now);
        }
    }

    /// Applies the cumulative ACK and the SACK blocks to the scoreboard, and samples the RTT.
    fn mark_delivered(&mut self, now: Instant, ack: Position, sacked: &[Span]) -> AckSummary {
        let mut summary = AckSummary {
            advanced: distance(self.scoreboard.snd_una, ack),
            ..AckSummary::default()
        };
        let (mut newest, mut is_ambiguous, min_rtt) = (None, false, self.rtt.min_rtt());
        let mut on_delivered = |record: &SentRecord| {
            summary.delivered += record.len();
            is_ambiguous |= record.retransmitted;
            if newest.is_none_or(|(sent_at, _)| record.sent_at >= sent_at) {
                newest = Some((record.sent_at, record.progress));
            }
            self.rack.on_delivered(now, record, min_rtt);
            self.mtu.on_probe_result(now, &record.span(), true);
        };
        self.scoreboard.acknowledge(ack, &mut on_delivered);
        for block in sacked.iter().filter(|block| !block.is_empty()) {
            self.scoreboard.sack(block, &mut on_delivered);
        }
        let len = summary.delivered;
        summary.rate = newest.map(|it| self.delivery_rate.on_delivered(now, len, it, min_rtt));
        match newest.map(|(sent_at, _)| now - sent_at) {
            Some(sample) if is_ambiguous => self.rtt.on_ambiguous_sample(sample),
            Some(sample) => self.rtt.on_sample(now, *summary.rtt.insert(sample)),
            None => {}
        }
        summary
    }

    /// Finds out whether a tail loss probe or a retransmission was needed (RFC 3708).
    fn detect_spurious(&mut self, ack: Position, dsack: Option<Span>, is_duplicate: bool) {
        match self.tlp.on_ack(ack, dsack.as_ref(), is_duplicate) {
            Some(ProbeOutcome::Spurious) => return,
            Some(ProbeOutcome::RepairedLoss) => self.congestion.on_tlp_recovery(self.flight()),
            None => {}
        }
        if let Some(is_undone) = dsack.and_then(|dsack| self.congestion.on_dsack(&dsack)) {
            self.rack.on_spurious_retransmit(&self.scoreboard);
            if is_undone {
                self.scoreboard
                    .change_all(Delivery::Lost, Delivery::InFlight);
            }
        }
    }

    /// NewReno (RFC 6582), for a peer without SACK.
    fn count_duplicate_acks(&mut self, summary: &mut AckSummary, is_duplicate: bool) {
        let mss = self.mtu.mss;
        let in_recovery = self.congestion.state == CongestionState::Recovery;
        if summary.advanced > 0 {
            let counted = self.duplicate_acks.min((summary.advanced - 1) / mss);
            summary.delivered -= counted * mss;
            let remaining = self.duplicate_acks - counted;
            self.duplicate_acks = if in_recovery { remaining } else { 0 };
            // A partial ACK shows the next hole.
            summary.loss = in_recovery;
        } else if is_duplicate
            && self.flight().size > 0
            && !self.is_window_closed()
            // Not for data that was sent before the last loss (RFC 6582 §3.2).
            && (in_recovery || self.scoreboard.snd_una > self.congestion.recovery_point)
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
        if self.sack {
            let sacked = self.scoreboard.total(Delivery::Sacked);
            let is_likely = self.is_recovering() || sacked >= DUP_THRESH * self.mtu.mss;
            let window = self.rack.reordering_window(&self.rtt, is_likely);
            // A lost MTU probe is no sign of congestion (RFC 4821 §7.6.2).
            let on_lost = |record: &SentRecord| summary.loss |= !self.mtu.is_probe(&record.span());
            let board = &mut self.scoreboard;
            self.reordering_at = self.rack.detect_loss(now, board, window, on_lost);
        }
        if summary.loss {
            self.tlp.end = None;
        }
        summary.srtt = self.rtt.srtt().unwrap_or_default();
        self.congestion.update(now, &summary, self.flight());
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let timeout_at = self.rto_at?.min(self.waiting_since + USER_TIMEOUT);
        let deadlines = [
            self.tlp.deadline,
            self.reordering_at,
            self.pacer.deadline,
            Some(timeout_at),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// `unacked_len` is the payload that is outstanding.
    pub(super) fn handle_timers(&mut self, now: Instant, unacked_len: usize) -> Option<Timeout> {
        let is_due = |deadline: &mut Instant| *deadline <= now;
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return None;
        }
        self.pacer.deadline.take_if(is_due);
        if now >= self.waiting_since + USER_TIMEOUT {
            return Some(Timeout::User);
        }
        if self.reordering_at.take_if(is_due).is_some() {
            self.detect_loss(now, AckSummary::default());
        }
        if self.tlp.deadline.take_if(is_due).is_some() {
            (self.tlp.count, self.tlp.is_pending) = (self.tlp.count + 1, true);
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
        self.congestion.on_rto(self.flight());
        // The peer may have dropped data that it SACKed (reneging, RFC 2018 §8).
        let head = self.scoreboard.records().next().map(|record| record.status);
        if self.timeouts > 1 || head == Some(Delivery::Sacked) {
            self.scoreboard.change_all(Delivery::Sacked, Delivery::Lost);
        }
        self.scoreboard
            .change_all(Delivery::InFlight, Delivery::Lost);
        if self.timeouts.is_multiple_of(2) && !self.is_window_closed() {
            self.mtu.on_black_hole(now, unacked_len);
        }
        (self.duplicate_acks, self.reordering_at, self.tlp.end) = (0, None, None);
    }
}
