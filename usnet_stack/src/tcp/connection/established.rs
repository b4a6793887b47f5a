//! A connection after its handshake: passes segments between validation, the receiver, the sender
//! and smoltcp, and runs their timers.

use nix::errno::Errno;
use smoltcp::socket::tcp::State;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{TcpControl, TcpSeqNumber};
use usnet_packet::{IcmpError, IcmpErrorKind};

use super::egress::Egress;
use super::receive_stream::ReceiveStream;
use super::receiver::Receiver;
use super::reset_check::ResetCheck;
use super::sender::{Ack, Push, Sender, Timeout};
use super::time_wait::TimeWaitRecord;
use super::validate::{Acceptable, SegmentFields, Verdict, validate};
use crate::counters::Counter;
use crate::events::Events;
use crate::memory::{Account, SHRINK_INTERVAL};
use crate::options::{Limits, Options};
use crate::segment::{self, ECN_CAPABLE, Header, Position, Segment};
use crate::tcp::handover::{Handover, MAX_DATA, Stage};
use crate::tcp::handshake::{Handshake, SynOptions, SynTimer};
use crate::tcp::info::{TcpInfo, TcpState};
use crate::tcp::timestamps::{TimestampCheck, Timestamps};

/// How long an orphan (a connection that the application has closed) lives without SND.UNA
/// advancing. Under memory pressure, an orphan with large buffers gets no extension.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(120);
/// The least time between two challenge ACKs: Linux's `tcp_invalid_ratelimit`. The limit is per
/// connection, because a global one is a side channel (CVE-2016-5696).
const CHALLENGE_ACK_INTERVAL: Duration = Duration::from_millis(500);

/// No path MTU from ICMP leaves less room for payload than this.
const MIN_PATH_MSS: usize = 500;

pub(super) struct Established {
    pub(super) stream: ReceiveStream,
    pub(super) receiver: Receiver,
    pub(super) sender: Sender,
    /// When the last segment was received, or the last keep-alive probe sent (RFC 9293 §3.8.4).
    pub(super) idle_since: Instant,
    unanswered_keepalives: u32,
    /// Whether to send a one-off keep-alive probe, whose answer is not awaited.
    pub(super) is_probe_due: bool,
    /// `None` if the timestamp option was not negotiated.
    timestamps: Option<Timestamps>,
    /// Our SYN's options and the peer's, for a [`Handover`].
    syns: [SynOptions; 2],
    is_active_open: bool,
    /// Whether the cache of path MTUs has been consulted.
    has_path_mtu: bool,
    pub(super) reset_check: ResetCheck,
    /// After `SHUT_RD`, a read returns end of file instead of waiting.
    pub(super) read_shut: bool,
    /// After `SHUT_WR`, a FIN follows the written data.
    pub(super) write_shut: bool,
    /// When an orphan is reset. `None` until the application closes the socket.
    orphan_deadline: Option<Instant>,
    /// How far each ACK for new data moves that deadline from its own time.
    orphan_timeout: Duration,
    /// Whether received data was discarded because the application can no longer read it. An RST
    /// then takes the place of our FIN.
    has_discarded: bool,
    /// The latest ICMP or neighbour error. It replaces `ETIMEDOUT`; any valid segment clears it.
    pub(super) soft_error: Option<Errno>,
    next_challenge_ack_at: Instant,
    shrink_at: Option<Instant>,
    /// The segments that have been sent again.
    retransmissions: u64,
}

impl Established {
    /// `last` is the segment that completed the handshake.
    pub(super) fn new(
        now: Instant,
        ipv4: bool,
        limits: &Limits,
        options: &Options,
        handshake: &Handshake,
        last: &Header,
        is_active_open: bool,
    ) -> Self {
        let handshake = &handshake.completed_by(last);
        let mut sender = Sender::new(
            now,
            handshake,
            last,
            ipv4,
            options.defaults.congestion.algorithm,
        );
        sender.buffer_limit = options.send_window(limits.max_window);
        Self {
            stream: ReceiveStream::default(),
            receiver: Receiver::new(handshake, limits, options.receive_window(limits.max_window)),
            sender,
            idle_since: now,
            unanswered_keepalives: 0,
            is_probe_due: false,
            timestamps: handshake.timestamps(now),
            syns: [handshake.local, handshake.remote],
            is_active_open,
            has_path_mtu: false,
            reset_check: ResetCheck::default(),
            read_shut: false,
            write_shut: false,
            orphan_deadline: None,
            orphan_timeout: ORPHAN_TIMEOUT,
            has_discarded: false,
            soft_error: None,
            next_challenge_ack_at: now,
            shrink_at: None,
            retransmissions: 0,
        }
    }

    /// Handles a segment. An error means that the peer has reset the connection.
    pub(super) fn receive(
        &mut self,
        egress: &mut Egress<'_>,
        account: &Account,
        segment: Segment<'_>,
    ) -> Result<(), Errno> {
        let (now, header) = (egress.now, &segment.header);
        let acceptable = Acceptable {
            window: self.receiver.window(&self.stream),
            outstanding: self.sender.snd_una()..self.sender.snd_nxt(),
            oldest_ack: self.sender.oldest_ack(),
            is_active_open: self.is_active_open,
            fin_received: self.stream.fin_received,
        };
        let space = self.receiver.sequence_space;
        let seq = space.position(header.seq_number, acceptable.window.start);
        let incoming = SegmentFields {
            control: header.control,
            data: seq..seq + segment.payload_len as Position,
            ack: header.ack_number.map(|number| self.sent_position(number)),
            timestamp: match &self.timestamps {
                Some(timestamps) => timestamps.check(now, header.timestamp),
                None => TimestampCheck::NotNegotiated,
            },
        };
        let acks = match validate(&incoming, &acceptable) {
            Verdict::Reset => return Err(Errno::ECONNRESET),
            Verdict::CheckReset => {
                self.reset_check.start(now);
                0
            }
            _ if header.control == TcpControl::Rst && self.reset_check.is_answered_by(seq) => {
                return Err(Errno::ECONNRESET);
            }
            Verdict::Drop => 0,
            Verdict::ChallengeAck if now < self.next_challenge_ack_at => 0,
            Verdict::ChallengeAck => {
                self.next_challenge_ack_at = now + CHALLENGE_ACK_INTERVAL;
                1
            }
            Verdict::DuplicateAck => {
                self.receiver.record_dsack(&self.stream, &incoming.data);
                1
            }
            Verdict::Accept(ack) => self.process(now, account, segment, seq, ack),
        };
        for _ in 0..acks {
            self.send_ack(egress);
        }
        Ok(())
    }

    /// Processes a valid segment, and returns how many ACKs must be sent at once.
    fn process(
        &mut self,
        now: Instant,
        account: &Account,
        segment: Segment<'_>,
        seq: Position,
        ack: Position,
    ) -> usize {
        let (header, is_pure) = (&segment.header, segment.sequence_len() == 0);
        (self.idle_since, self.unanswered_keepalives) = (now, 0);
        (self.soft_error, self.reset_check.due) = (None, None);
        if let Some((timestamps, option)) = self.timestamps.as_mut().zip(header.timestamp) {
            timestamps.accept(now, option, seq <= self.receiver.last_ack_sent);
        }

        let has_advanced = ack > self.sender.snd_una();
        let ack = Ack {
            header,
            ack,
            seq,
            is_pure,
        };
        self.sender.on_ack(now, &ack);
        if self.sender.recovery.has_ecn {
            self.receiver.handle_ecn(now, header, is_pure);
        }
        if has_advanced
            && let Some(deadline) = &mut self.orphan_deadline
            && !((self.stream.is_large() || self.sender.is_large()) && account.is_under_pressure())
        {
            *deadline = now + self.orphan_timeout;
        }

        let data = seq..seq + segment.payload_len as Position;
        let has_new_data = !data.is_empty() && data.end > self.stream.rcv_nxt();
        let mut acks = 0;
        if has_new_data && self.read_shut && self.write_shut {
            // Nobody will read it, so reset the connection, as Linux does (RFC 1122 §4.2.2.13).
            self.has_discarded = true;
        } else if !is_pure {
            acks = (self.receiver).receive(now, &mut self.stream, account, data, segment);
        }
        if has_advanced && self.sender.is_fin_acknowledged() {
            self.stream.on_fin_acknowledged();
        }
        acks
    }

    /// The position in our stream of one of our sequence numbers.
    fn sent_position(&self, sequence: TcpSeqNumber) -> Position {
        (self.sender.sequence_space).position(sequence, self.sender.snd_una())
    }

    /// Handles an ICMP error, if the segment that it quotes is outstanding (RFC 5927 §4.1). No
    /// ICMP error closes an established connection.
    pub(super) fn on_icmp_error(&mut self, egress: &Egress<'_>, error: &IcmpError) {
        let position = self.sent_position(TcpSeqNumber(error.sequence as i32));
        match error.kind {
            _ if !(self.sender.snd_una()..self.sender.snd_nxt()).contains(&position) => {}
            IcmpErrorKind::TooBig(mtu) => {
                let mss = segment::mss_for(&egress.path.tuple, mtu as usize);
                self.sender.recovery.on_too_big(egress.now, mss);
                egress
                    .ip
                    .set_path_mtu(egress.now, &egress.path, mtu as usize);
            }
            IcmpErrorKind::Undeliverable(error) => self.soft_error = Some(error),
        }
    }

    /// Runs the timers and sends what is due. An error means that the connection must be reset.
    pub(super) fn transmit(
        &mut self,
        egress: &mut Egress<'_>,
        account: &Account,
        options: &Options,
    ) -> Result<(), Errno> {
        let (now, max_window) = (egress.now, egress.max_window);
        self.receiver.window_clamp = account.share().min(options.receive_window(max_window));
        self.sender.buffer_limit = options.send_window(max_window);
        self.sender.limit_to_share(account);
        if self.orphan_deadline.is_some() && self.stream.unread() > 0 {
            self.stream.read_with(&mut |discarded| discarded.len());
            self.has_discarded = true;
        }
        if self.has_discarded && self.is_delivered() {
            // A FIN would tell the peer that all its data was read (RFC 1122 §4.2.2.13).
            return Err(Errno::ECONNRESET);
        }
        if !self.handle_timers(egress, options) {
            egress.ip.count(Counter::TcpExtTCPAbortOnTimeout);
            return Err(self.soft_error.unwrap_or(Errno::ETIMEDOUT));
        }
        if self.reset_check.due.is_some_and(|due| due <= now) {
            self.send_reset_probe(egress);
        }
        if self.is_probe_due && egress.has_room() {
            self.is_probe_due = false;
            self.send_probe(egress);
        }
        self.send_data(egress, options);
        for _ in 0..self.receiver.acks_due(now, &self.stream) {
            self.send_ack(egress);
        }
        self.shrink_buffers(now, account);
        Ok(())
    }

    /// Returns `false` if the connection has timed out.
    fn handle_timers(&mut self, egress: &mut Egress<'_>, options: &Options) -> bool {
        let now = egress.now;
        match self.sender.handle_timers(now) {
            Some(Timeout::User) => return false,
            Some(Timeout::Retransmission) => {
                egress.ip.count(Counter::TcpExtTCPTimeouts);
                egress.reprobe_neighbour()
            }
            Some(Timeout::Persist) => self.send_probe(egress),
            None if self.keepalive_at(options).is_none_or(|due| now < due) => {}
            None if self.unanswered_keepalives >= options.keepalive_probes() => return false,
            None => {
                self.idle_since = now;
                self.unanswered_keepalives += 1;
                self.send_probe(egress);
            }
        }
        self.orphan_deadline.is_none_or(|deadline| now < deadline)
    }

    /// When the next keep-alive probe is due. `None` while the retransmission timer runs.
    fn keepalive_at(&self, options: &Options) -> Option<Instant> {
        let is_running = options.keepalive.enabled && self.sender.recovery.deadline().is_none();
        let delay = || options.keepalive_delay(self.unanswered_keepalives);
        is_running.then(|| self.idle_since + delay().into())
    }

    /// When [`Self::transmit`] must next be called.
    pub(super) fn deadline(&self, options: &Options) -> Option<Instant> {
        let deadlines = [
            self.sender.recovery.deadline(),
            self.receiver.ack_due,
            self.reset_check.due,
            self.keepalive_at(options),
            self.orphan_deadline,
            self.shrink_at,
        ];
        deadlines.into_iter().flatten().min()
    }

    fn send_data(&mut self, egress: &mut Egress<'_>, options: &Options) {
        let push = if self.write_shut && !self.has_discarded {
            Push::Fin
        } else if self.write_shut || options.nodelay {
            Push::Now
        } else {
            Push::Nagle
        };
        let (now, sender, stream) = (egress.now, &mut self.sender, &mut self.stream);
        let (space, has_ecn) = (sender.sequence_space, sender.recovery.has_ecn);
        // Before the first full segment, use what other connections have learned of the path.
        if sender.buffer.unsent > MIN_PATH_MSS
            && !std::mem::replace(&mut self.has_path_mtu, true)
            && let Some(mtu) = egress.ip.path_mtu(now, &egress.path)
        {
            sender
                .recovery
                .set_cached_mss(now, segment::mss_for(&egress.path.tuple, mtu));
        }
        while sender.prepare_send(now, push)
            && egress.has_room()
            && let snd_nxt = sender.snd_nxt()
            && let Some(data) = sender.next_segment(now, stream, push)
        {
            let mut header = segment::header(data.control, space.sequence(data.start), None);
            header.timestamp = self.timestamps.as_mut().map(|it| it.next(now));
            self.receiver.on_data_sent(now);
            self.receiver.fill_ack(stream, &mut header);
            let is_retransmission = data.start < snd_nxt;
            header.cwr = data.cwr;
            header.ecn = if has_ecn && !is_retransmission {
                ECN_CAPABLE
            } else {
                0
            };
            let count = egress.send_data(&header, data.payload, data.mss, is_retransmission);
            self.retransmissions += count * u64::from(is_retransmission);
        }
    }

    pub(super) fn send_ack(&mut self, egress: &mut Egress<'_>) {
        self.send_ack_at(egress, self.sender.pure_ack_position());
    }

    /// Sends a keep-alive or zero-window probe. Its old sequence number makes the peer answer.
    fn send_probe(&mut self, egress: &mut Egress<'_>) {
        self.send_ack_at(egress, self.sender.snd_una() - 1);
    }

    fn send_ack_at(&mut self, egress: &mut Egress<'_>, position: Position) {
        let mut header = self.header(egress.now, position);
        self.receiver.fill_ack(&self.stream, &mut header);
        header.sack_ranges = self.receiver.take_sack_blocks(&self.stream);
        egress.send(&header);
    }

    /// Sends the next probe of the [`ResetCheck`].
    fn send_reset_probe(&mut self, egress: &mut Egress<'_>) {
        let (now, rto) = (egress.now, self.sender.recovery.rtt.base_rto());
        let nonce = self.reset_check.probe(now, self.stream.rcv_nxt(), rto);
        egress.send(&Header {
            ack_number: Some(self.receiver.sequence_space.sequence(nonce)),
            window_len: self.receiver.last_window_sent(),
            ..self.header(now, self.sender.snd_una() - 1)
        });
    }

    /// A header with a sequence number and timestamp, but no ACK or window yet.
    fn header(&mut self, now: Instant, position: Position) -> Header {
        let sequence = self.sender.sequence_space.sequence(position);
        Header {
            timestamp: self.timestamps.as_mut().map(|it| it.next(now)),
            ..segment::header(TcpControl::None, sequence, None)
        }
    }

    fn shrink_buffers(&mut self, now: Instant, account: &Account) {
        // A send buffer far above its share shrinks at once, for other connections to use the memory.
        // All else waits for `shrink_at`.
        if !self.is_closed() {
            self.sender.buffer.shrink_to_share(account);
        }
        if !self.is_closed() && self.shrink_at.take_if(|due| *due <= now).is_some() {
            self.stream.shrink_to_peak(account);
            self.sender.shrink_to_peak(account);
            // Let the window exceed the buffer again, so that the next data makes the buffer grow.
            // Not while memory is nearly exhausted and data is unread: it would be dropped again.
            if self.stream.unread() == 0 || !account.is_nearly_exhausted() {
                self.receiver.is_buffer_limited = false;
            }
        }
        if self.shrink_at.is_none()
            && (self.stream.may_shrink()
                || self.sender.is_large()
                || self.receiver.is_buffer_limited)
        {
            self.shrink_at = Some(now + SHRINK_INTERVAL);
        }
    }

    /// Whether both FINs have been exchanged and ours is acknowledged.
    fn is_closed(&self) -> bool {
        matches!(self.stream.state(), State::TimeWait | State::Closed)
    }

    pub(super) fn snd_una(&self) -> TcpSeqNumber {
        self.sender.sequence_space.sequence(self.sender.snd_una())
    }

    pub(super) fn time_wait_record(&self, time_wait: bool) -> TimeWaitRecord {
        TimeWaitRecord {
            snd_nxt: self.sender.sequence_space.sequence(self.sender.snd_nxt()),
            rcv_nxt: (self.receiver.sequence_space).sequence(self.stream.rcv_nxt()),
            timestamp: self.timestamps.as_ref().map(Timestamps::latest),
            time_wait,
        }
    }

    /// The state and the received data of a connection that the application has never used. `None`
    /// if there is too much data.
    pub(super) fn handover(&mut self) -> Option<(Handover, Vec<u8>)> {
        let [mut local, mut remote] = self.syns;
        if let Some(latest) = self.timestamps.as_ref().map(Timestamps::latest) {
            (local.timestamp, remote.timestamp) = (Some(latest.tsval), Some(latest.tsecr));
        }
        let timer = SynTimer::default();
        let handshake = Handshake {
            local,
            remote,
            timer,
        };
        let window = self.sender.window_from(0) >> handshake.window_scales().1;
        let handover = Handover {
            handshake,
            stage: match self.stream.fin_received {
                true => Stage::CloseWait,
                false => Stage::Established,
            },
            window: window.try_into().unwrap_or(u16::MAX),
        };
        let mut data = vec![0; Some(self.stream.unread()).filter(|&len| len <= MAX_DATA)?];
        self.stream.peek(&mut data);
        Some((handover, data))
    }

    pub(super) fn state(&self) -> TcpState {
        match self.stream.state() {
            // As in Linux, a shutdown changes the state although the FIN still waits behind data.
            State::Established if self.write_shut => TcpState::FinWait1,
            State::CloseWait if self.write_shut => TcpState::LastAck,
            State::Established => TcpState::Established,
            State::FinWait1 => TcpState::FinWait1,
            State::FinWait2 => TcpState::FinWait2,
            State::CloseWait => TcpState::CloseWait,
            State::Closing => TcpState::Closing,
            State::LastAck => TcpState::LastAck,
            State::TimeWait => TcpState::TimeWait,
            State::Closed | State::Listen | State::SynSent | State::SynReceived => TcpState::Closed,
        }
    }

    pub(super) fn fill_info(&self, info: &mut TcpInfo) {
        info.recv_queue = self.stream.unread() as u64;
        info.send_queue = self.sender.buffer.len() as u64;
        info.bytes_received = self.stream.read as u64 + info.recv_queue;
        info.bytes_acked =
            self.sender.snd_una() as u64 - u64::from(self.sender.is_fin_acknowledged());
        info.peer_window = self.sender.window_from(self.sender.snd_una()) as u32;
        info.retransmissions = self.retransmissions;
        self.sender.recovery.fill_info(info);
    }

    /// The events of Linux's `tcp_poll`, and whether our data and our FIN are acknowledged.
    pub(super) fn events(&self) -> Events {
        let read_closed = self.stream.fin_received || self.read_shut;
        Events::READABLE.when(read_closed || self.stream.unread() > 0)
            | Events::READ_CLOSED.when(read_closed)
            | Events::WRITABLE.when(self.write_shut || self.sender.has_room())
            | Events::HANGUP.when(read_closed && self.write_shut)
            | Events::DELIVERED.when(self.is_delivered())
            | Events::FINISHED.when(self.sender.is_fin_acknowledged())
    }

    /// Whether the peer has acknowledged every byte that was written.
    pub(super) fn is_delivered(&self) -> bool {
        self.sender.buffer.len() == 0
    }

    pub(super) fn read(&mut self, consume: &mut dyn FnMut(&[u8]) -> usize) -> usize {
        let len = self.stream.read_with(consume);
        self.receiver.on_read(&self.stream, len);
        len
    }

    /// Makes it an orphan that may still be written to. See [`Connection::abandon`](super::Connection).
    pub(super) fn abandon(&mut self, now: Instant, timeout: Duration, ends_with_reset: bool) {
        self.orphan_timeout = timeout;
        self.orphan_deadline.get_or_insert(now + timeout);
        self.has_discarded |= ends_with_reset;
    }

    pub(super) fn orphan(&mut self, now: Instant) {
        self.write_shut = true;
        self.orphan_deadline.get_or_insert(now + ORPHAN_TIMEOUT);
    }
}
