//! An established connection: joins the guard, the receiver and the sender to smoltcp. This file has
//! its state, and what the program does to it.

mod arrivals;
mod departures;

use nix::errno::Errno;
use smoltcp::socket::tcp::State;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{TcpControl, TcpSeqNumber};

use super::engine::Engine;
use super::keepalive::Silence;
use super::receiver::Receiver;
use super::reset_check::ResetCheck;
use super::sender::Sender;
use super::{Outlet, Remains};
use crate::options::Options;
use crate::stack::handshake::Handshake;
use crate::stack::memory::Account;
use crate::stack::segment::Header;
use crate::stack::timestamps::Timestamps;

/// How long a dropped connection lives without the peer acknowledging anything new; and at all,
/// if it holds memory that is scarce.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(120);
/// The most of the send buffer that the program gets to fill at a time. It is cleared for that.
const MAX_LENT: usize = 16 * 1024;

pub(super) struct Stream {
    pub(super) engine: Engine,
    receiver: Receiver,
    sender: Sender,
    silence: Silence,
    /// When to send a probe that is none of keep-alive's, and whose answer is not waited for.
    pub(super) extra_probe: Option<Instant>,
    /// `None` if the peer does not use them.
    timestamps: Option<Timestamps>,
    /// Whether we opened the connection.
    dialled: bool,
    pub(super) reset_check: ResetCheck,
    /// Whether a read finds the end of the stream instead of waiting.
    pub(super) read_shut: bool,
    /// Whether a FIN is to follow what was written.
    pub(super) write_shut: bool,
    /// Once the program has dropped it, when it is given up.
    orphan_until: Option<Instant>,
    /// Whether data has been thrown away, because it came after that or after both were shut.
    discarded: bool,
    /// What an ICMP error or a silent neighbour has said, until the peer shows otherwise.
    suspicion: Option<Errno>,
    challenge_at: Instant,
    /// When to shrink the buffers.
    trim_at: Option<Instant>,
}

impl Stream {
    /// `last` is the segment that completed the handshake.
    pub(super) fn new(
        outlet: &mut Outlet<'_>,
        options: &Options,
        handshake: &Handshake,
        last: &Header,
        dialled: bool,
    ) -> Self {
        let handshake = &handshake.completed_by(last);
        let (now, ipv4) = (outlet.now, outlet.path.tuple.local.is_ipv4());
        let answers_syn = last.control == TcpControl::Syn;
        let window =
            usize::from(last.window_len) << if answers_syn { 0 } else { handshake.scales().1 };
        let mut stream = Self {
            engine: Engine::new(),
            receiver: Receiver::new(
                handshake,
                outlet.max_window,
                options.window(outlet.max_window),
                !outlet.has_lazy_timers,
            ),
            sender: Sender::new(
                now,
                handshake,
                ipv4,
                window,
                options.send_window(outlet.max_window),
            ),
            silence: Silence::since(now),
            extra_probe: None,
            timestamps: handshake.timestamps(now),
            dialled,
            reset_check: ResetCheck::default(),
            read_shut: false,
            write_shut: false,
            orphan_until: None,
            discarded: false,
            suspicion: None,
            challenge_at: now,
            trim_at: None,
        };
        if answers_syn {
            stream.acknowledge(outlet);
        }
        stream
    }

    /// Keeps to the buffer sizes that the program has set, and to its share of the memory.
    fn obey(&mut self, outlet: &Outlet<'_>, account: &Account, options: &Options) {
        self.receiver.cap = options.window(outlet.max_window).min(account.share());
        self.sender.max_retained = options.send_window(outlet.max_window);
        self.sender.keep_to_share(account);
    }

    /// Names the error for a timeout, should one follow.
    pub(super) fn suspect(&mut self, error: Errno) {
        self.suspicion = Some(error);
    }

    pub(super) fn take_soft_error(&mut self) -> Option<Errno> {
        self.suspicion.take()
    }

    /// `Some` once both sides have finished; `true` if we did so first.
    pub(super) fn time_wait(&self) -> Option<bool> {
        match self.engine.state() {
            State::TimeWait => Some(true),
            State::Closed => Some(false),
            _ => None,
        }
    }

    pub(super) fn acknowledged(&self) -> TcpSeqNumber {
        self.sender
            .numbering
            .number(self.sender.outstanding().start)
    }

    pub(super) fn remains(&self, time_wait: bool) -> Remains {
        Remains {
            sent: self.sender.numbering.number(self.sender.outstanding().end),
            received: self.receiver.numbering.number(self.engine.next()),
            timestamp: self.timestamps.as_ref().map(Timestamps::latest),
            time_wait,
        }
    }

    pub(super) fn read(&mut self, take: &mut dyn FnMut(&[u8]) -> usize) -> usize {
        let len = self.engine.read_with(take);
        self.receiver.note_read(&self.engine, len);
        len
    }

    fn room(&mut self, account: &Account) -> usize {
        self.sender.keep_to_share(account);
        self.sender.appetite().saturating_sub(self.engine.unsent())
    }

    pub(super) fn write(&mut self, account: &Account, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.room(account));
        self.engine.write(account, &bytes[..len])
    }

    /// `None` if there is no room.
    pub(super) fn write_in_place(
        &mut self,
        account: &Account,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let len = self.room(account).min(MAX_LENT);
        self.engine.write_in_place(account, len, fill)
    }

    pub(super) fn quick_ack(&mut self, change: Option<bool>) -> bool {
        self.receiver.quick_ack(change)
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
