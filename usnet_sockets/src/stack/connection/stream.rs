//! An established connection: joins the guard, the receiver and the sender to smoltcp.

use nix::errno::Errno;
use smoltcp::socket::tcp::State;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{TcpControl, TcpSeqNumber};
use usnet_devices::packet::Problem;

use super::engine::Engine;
use super::guard::{self, Expected, Placed, Verdict};
use super::keepalive::Silence;
use super::receiver::Receiver;
use super::sender::{Acknowledgement, Expiry, Push, Sender};
use super::{Options, Outlet, RETRY, Remains};
use crate::stack::handshake::Handshake;
use crate::stack::memory::{Account, LEASE};
use crate::stack::segment::{self, Header, Position, Segment};

/// The least time between two answers to segments that were refused: Linux's
/// `tcp_invalid_ratelimit`. A limit for all connections together would tell on each (CVE-2016-5696).
const CHALLENGE_INTERVAL: Duration = Duration::from_millis(500);
/// How long a dropped connection lives without the peer acknowledging anything new.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Stream {
    pub(super) engine: Engine,
    receiver: Receiver,
    sender: Sender,
    silence: Silence,
    /// Whether a FIN is to follow what was written.
    pub(super) write_shut: bool,
    /// Once the program has dropped it, when it is given up.
    orphan_until: Option<Instant>,
    /// Whether data has been thrown away since then.
    discarded: bool,
    /// What an ICMP error or a silent neighbour has said, until the peer shows otherwise.
    suspicion: Option<Errno>,
    challenge_at: Instant,
    /// When to try a full queue again, and when to shrink the buffers.
    retry_at: Option<Instant>,
    trim_at: Option<Instant>,
}

impl Stream {
    /// `last` is the segment that completed the handshake.
    pub(super) fn new(outlet: &mut Outlet<'_>, handshake: &Handshake, last: &Header) -> Self {
        let (now, ipv4) = (outlet.now, outlet.path.tuple.local.is_ipv4());
        let answers_syn = last.control == TcpControl::Syn;
        let window =
            usize::from(last.window_len) << if answers_syn { 0 } else { handshake.scales().1 };
        let mut stream = Self {
            engine: Engine::new(),
            receiver: Receiver::new(handshake, outlet.max_window),
            sender: Sender::new(now, handshake, ipv4, window, outlet.max_window),
            silence: Silence::since(now),
            write_shut: false,
            orphan_until: None,
            discarded: false,
            suspicion: None,
            challenge_at: now,
            retry_at: None,
            trim_at: None,
        };
        if answers_syn {
            stream.acknowledge(outlet);
        }
        stream
    }

    /// An error means that the peer has reset the connection.
    pub(super) fn receive(
        &mut self,
        outlet: &mut Outlet<'_>,
        account: &Account,
        segment: Segment<'_>,
    ) -> Result<(), Errno> {
        let (now, header) = (outlet.now, &segment.header);
        let (window, outstanding) = (
            self.receiver.window(&self.engine),
            self.sender.outstanding(),
        );
        let start = self
            .receiver
            .numbering
            .position(header.seq_number, window.start);
        let placed = Placed {
            control: header.control,
            data: start..start + segment.len as Position,
            acknowledged: header
                .ack_number
                .map(|number| self.sender.numbering.position(number, outstanding.start)),
        };
        let expected = Expected {
            window,
            acknowledged: self.sender.oldest_acknowledgement()..outstanding.end,
            peer_finished: self.engine.peer_finished(),
        };
        let answer = match guard::judge(&placed, &expected) {
            Verdict::Reset => return Err(Errno::ECONNRESET),
            Verdict::Ignore => false,
            Verdict::Challenge if now < self.challenge_at => false,
            Verdict::Challenge => {
                self.challenge_at = now + CHALLENGE_INTERVAL;
                true
            }
            Verdict::Acknowledge => {
                self.receiver.note_duplicate(&self.engine, &placed.data);
                true
            }
            Verdict::Admit(end) => {
                let bare = segment.span() == 0;
                (self.silence, self.suspicion) = (Silence::since(now), None);
                self.sender.acknowledge(
                    now,
                    &Acknowledgement {
                        header,
                        end,
                        start,
                        bare,
                    },
                );
                if end > outstanding.start {
                    self.orphan_until = self.orphan_until.and(Some(now + ORPHAN_PATIENCE));
                }
                let (buffers, fin) = (
                    (&mut self.engine, account),
                    header.control == TcpControl::Fin,
                );
                let answer = !bare
                    && self
                        .receiver
                        .receive(now, buffers, placed.data, fin, segment.packet);
                if end > outstanding.start && self.sender.is_fin_acknowledged() {
                    self.engine.fin_acknowledged();
                }
                answer
            }
        };
        if answer {
            self.acknowledge(outlet);
        }
        Ok(())
    }

    /// Takes an ICMP error that quotes `sequence`, if that is in flight (RFC 5927 §4.1). None ends an
    /// established connection.
    pub(super) fn complain(
        &mut self,
        outlet: &Outlet<'_>,
        sequence: TcpSeqNumber,
        problem: Problem,
    ) {
        let outstanding = self.sender.outstanding();
        let position = self.sender.numbering.position(sequence, outstanding.start);
        match problem {
            _ if !outstanding.contains(&position) => {}
            Problem::TooBig(mtu) => {
                let mss = segment::mss_for(&outlet.path.tuple, mtu as usize);
                self.sender.note_too_big(outlet.now, mss);
            }
            Problem::Undeliverable(error) => self.suspect(error),
        }
    }

    /// Names the error for a timeout, should one follow.
    pub(super) fn suspect(&mut self, error: Errno) {
        self.suspicion = Some(error);
    }

    fn acknowledge(&mut self, outlet: &mut Outlet<'_>) {
        self.send_bare(outlet, self.sender.bare_position());
    }

    /// Sends a segment that the peer must answer, as it is old.
    fn probe(&mut self, outlet: &mut Outlet<'_>) {
        self.send_bare(outlet, self.sender.outstanding().start - 1);
    }

    fn send_bare(&mut self, outlet: &mut Outlet<'_>, position: Position) {
        let mut header = segment::bare(
            TcpControl::None,
            self.sender.numbering.number(position),
            None,
        );
        self.receiver.stamp(&self.engine, &mut header);
        header.sack_ranges = self.receiver.blocks(&self.engine);
        outlet.send(&header);
    }

    /// Sends what is due. An error means that the connection is to be reset.
    pub(super) fn transmit(
        &mut self,
        outlet: &mut Outlet<'_>,
        account: &Account,
        options: &Options,
    ) -> Result<(), Errno> {
        if self.orphan_until.is_some() && self.engine.unread() > 0 {
            self.engine.discard();
            self.discarded = true;
        }
        if self.discarded && self.is_delivered() {
            // The peer must not think that it was read (RFC 1122 §4.2.2.13).
            return Err(Errno::ECONNRESET);
        }
        if !self.handle_timers(outlet, options) {
            return Err(self.suspicion.unwrap_or(Errno::ETIMEDOUT));
        }
        self.send_data(outlet, account, options);
        for _ in 0..self.receiver.acks_due(outlet.now, &self.engine) {
            self.acknowledge(outlet);
        }
        self.trim(outlet.now, account);
        Ok(())
    }

    /// Returns whether the peer is still worth waiting for.
    fn handle_timers(&mut self, outlet: &mut Outlet<'_>, options: &Options) -> bool {
        let now = outlet.now;
        match self.sender.handle_timers(now) {
            Some(Expiry::Dead) => return false,
            Some(Expiry::Silence) => outlet.doubt_neighbour(),
            Some(Expiry::ClosedWindow) => self.probe(outlet),
            None if self.keepalive_at(options).is_none_or(|due| now < due) => {}
            None if self.silence.probe(now, &options.keepalive) => self.probe(outlet),
            None => return false,
        }
        self.orphan_until.is_none_or(|until| now < until)
    }

    fn keepalive_at(&self, options: &Options) -> Option<Instant> {
        self.silence
            .deadline(&options.keepalive)
            .filter(|_| self.sender.deadline().is_none())
    }

    fn send_data(&mut self, outlet: &mut Outlet<'_>, account: &Account, options: &Options) {
        let push = match () {
            () if self.write_shut && !self.discarded => Push::Finish,
            () if self.write_shut || options.nodelay => Push::Now,
            () => Push::Nagle,
        };
        let (now, numbering) = (outlet.now, self.sender.numbering);
        self.retry_at = None;
        while self.sender.has_work(&self.engine, push) {
            if !outlet.has_room() {
                self.retry_at = Some(now + RETRY);
                return;
            }
            let Some(burst) = self
                .sender
                .next_burst(now, (&mut self.engine, account), push)
            else {
                return;
            };
            let control = match (burst.fin, burst.last) {
                (true, _) => TcpControl::Fin,
                (false, true) => TcpControl::Psh,
                (false, false) => TcpControl::None,
            };
            let mut header = segment::bare(control, numbering.number(burst.start), None);
            self.receiver.note_answer(now);
            self.receiver.stamp(&self.engine, &mut header);
            outlet.send_data(&header, burst.payload, burst.mss);
        }
    }

    fn trim(&mut self, now: Instant, account: &Account) {
        if self.time_wait().is_none() && self.trim_at.take_if(|due| *due <= now).is_some() {
            self.engine.trim(account);
            self.sender.trim(account);
            self.receiver.forget_starving();
        }
        if self.engine.is_large() || self.sender.is_large() || self.receiver.is_starved() {
            self.trim_at.get_or_insert(now + LEASE);
        }
    }

    /// When [`Self::transmit`] has something to do next.
    pub(super) fn deadline(&self, options: &Options) -> Option<Instant> {
        let own = [
            self.keepalive_at(options),
            self.orphan_until,
            self.retry_at,
            self.trim_at,
        ];
        let halves = [self.sender.deadline(), self.receiver.deadline()];
        own.into_iter().chain(halves).flatten().min()
    }

    /// `Some` once both sides have finished; `true` if we did so first.
    pub(super) fn time_wait(&self) -> Option<bool> {
        match self.engine.state() {
            State::TimeWait => Some(true),
            State::Closed => Some(false),
            _ => None,
        }
    }

    pub(super) fn remains(&self, time_wait: bool) -> Remains {
        Remains {
            sent: self.sender.numbering.number(self.sender.outstanding().end),
            received: self.receiver.numbering.number(self.engine.next()),
            time_wait,
        }
    }

    pub(super) fn read(&mut self, buffer: &mut [u8]) -> usize {
        let len = self.engine.read(buffer);
        self.receiver.note_read(&self.engine, len);
        len
    }

    pub(super) fn write(&mut self, account: &Account, bytes: &[u8]) -> usize {
        let room = self.sender.appetite().saturating_sub(self.engine.unsent());
        self.engine.write(account, &bytes[..bytes.len().min(room)])
    }

    /// Whether a writer is worth waking: as in Linux, not before a third of the buffer is free.
    pub(super) fn wants_more(&self) -> bool {
        self.engine.unsent() <= self.sender.appetite().min(self.engine.send_size()) / 3 * 2
    }

    /// Whether the peer has acknowledged every byte that was written.
    pub(super) fn is_delivered(&self) -> bool {
        self.engine.unsent() == 0 && self.sender.is_drained()
    }

    pub(super) fn is_fin_acknowledged(&self) -> bool {
        self.sender.is_fin_acknowledged()
    }

    pub(super) fn abandon(&mut self, now: Instant) {
        self.write_shut = true;
        self.orphan_until.get_or_insert(now + ORPHAN_PATIENCE);
    }
}
