//! One TCP connection from its SYN to its end. A panic inside it ends it, and nothing else.

mod calls;
mod dial;
mod engine;
mod guard;
mod keepalive;
mod outlet;
mod receiver;
mod remains;
mod reset_check;
mod sender;
mod stream;

use std::mem;
use std::panic::{self, AssertUnwindSafe};

use nix::errno::Errno;
use smoltcp::time::Instant;
use smoltcp::wire::{TcpControl, TcpSeqNumber};
use usnet_packet::IcmpErrorKind;

use super::handshake::{Handshake, Offer};
use super::memory::Account;
use super::segment::{Header, Segment};
use crate::options::Options;
use dial::Dial;
pub(super) use outlet::Outlet;
pub(super) use remains::Remains;
use stream::Stream;

enum Phase {
    Dialling(Dial),
    Open(Box<Stream>),
    /// With the stream for as long as that has data for the program.
    Ended(Remains, Option<Box<Stream>>),
}

pub(super) struct Connection {
    phase: Phase,
    account: Account,
    pub(super) options: Options,
    /// The latest time that it was told. Threads read the clock before they get the lock.
    clock: Instant,
    was_established: bool,
    /// Whether the peer's FIN has come. This outlasts the stream.
    peer_finished: bool,
    abandoned: bool,
    /// With what the peer had acknowledged.
    reset_owed: Option<TcpSeqNumber>,
    /// Reported once, as the kernel does.
    error: Option<Errno>,
}

impl Connection {
    fn new(phase: Phase, account: Account, options: Options, now: Instant) -> Self {
        Self {
            was_established: matches!(phase, Phase::Open(_)),
            phase,
            account,
            options,
            clock: now,
            peer_finished: false,
            abandoned: false,
            reset_owed: None,
            error: None,
        }
    }

    /// A connection whose next [`Self::transmit`] sends a SYN.
    pub(super) fn dial(now: Instant, account: Account, options: Options, ours: Offer) -> Self {
        Self::new(Phase::Dialling(Dial::new(ours)), account, options, now)
    }

    /// The connection that `last` establishes. It is still to be given that segment.
    pub(super) fn accept(
        outlet: &mut Outlet<'_>,
        account: Account,
        options: Options,
        handshake: &Handshake,
        last: &Header,
    ) -> Self {
        let stream = Box::new(Stream::new(outlet, &options, handshake, last, false));
        Self::new(Phase::Open(stream), account, options, outlet.now)
    }

    fn contain<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let result = panic::catch_unwind(AssertUnwindSafe(|| work(self)));
        if result.is_err() {
            tracing::error!("a connection is reset after a panic in it");
            self.abort(Errno::ECONNABORTED);
            if let Phase::Ended(_, stream) = &mut self.phase {
                (*stream, self.error) = (None, Some(Errno::ECONNABORTED));
                self.peer_finished = false;
            }
        }
        result.ok()
    }

    fn prepare(&mut self, outlet: &mut Outlet<'_>) {
        self.clock = self.clock.max(outlet.now);
        (outlet.now, outlet.marks) = (self.clock, self.options.marks);
    }

    pub(super) fn receive(&mut self, outlet: &mut Outlet<'_>, segment: Segment<'_>) {
        self.prepare(outlet);
        self.contain(|this| {
            if let Err(error) = this.take(outlet, segment) {
                this.take_reset(error);
            }
            this.peer_finished |= this
                .stream()
                .is_some_and(|stream| stream.engine.peer_finished());
        });
    }

    fn take_reset(&mut self, error: Errno) {
        // Linux's word for a reset in CLOSE-WAIT.
        let may_write = self.peer_finished && self.is_open_for_writing();
        self.fail(if may_write { Errno::EPIPE } else { error });
    }

    fn take(&mut self, outlet: &mut Outlet<'_>, segment: Segment<'_>) -> Result<(), Errno> {
        if let Phase::Dialling(dial) = &mut self.phase
            && let Some(handshake) = dial.receive(outlet, &self.options, &segment)?
        {
            self.phase = Phase::Open(Box::new(Stream::new(
                outlet,
                &self.options,
                &handshake,
                &segment.header,
                true,
            )));
            self.was_established = true;
            if segment.header.control == TcpControl::Syn {
                return Ok(());
            }
        }
        match &mut self.phase {
            Phase::Open(stream) => stream.receive(outlet, &self.account, segment),
            _ => Ok(()),
        }
    }

    /// Takes an ICMP error that quotes the segment with this number.
    pub(super) fn complain(
        &mut self,
        outlet: &mut Outlet<'_>,
        sequence: TcpSeqNumber,
        problem: IcmpErrorKind,
    ) {
        self.prepare(outlet);
        self.contain(|this| match (&mut this.phase, problem) {
            (Phase::Dialling(dial), IcmpErrorKind::Undeliverable(error))
                if sequence == dial.ours.start =>
            {
                this.fail(error)
            }
            (Phase::Open(stream), _) => stream.complain(outlet, sequence, problem),
            _ => {}
        });
    }

    /// Notes that the next hop has not answered.
    pub(super) fn note_unreachable(&mut self) {
        match &mut self.phase {
            Phase::Open(stream) => stream.suspect(Errno::EHOSTUNREACH),
            _ => self.fail(Errno::EHOSTUNREACH),
        }
    }

    /// Sends what is due.
    pub(super) fn transmit(&mut self, outlet: &mut Outlet<'_>) {
        self.prepare(outlet);
        self.contain(|this| {
            let outcome = match &mut this.phase {
                Phase::Dialling(dial) => dial.transmit(outlet, &this.options).map(|()| None),
                Phase::Open(stream) if stream.reset_check.has_timed_out(outlet.now) => {
                    this.take_reset(Errno::ECONNRESET);
                    Ok(None)
                }
                Phase::Open(stream) => stream
                    .transmit(outlet, &this.account, &this.options)
                    .map(|()| stream.time_wait()),
                Phase::Ended(..) => Ok(None),
            };
            match outcome {
                Ok(None) => {}
                Ok(Some(time_wait)) => this.end(time_wait),
                Err(error) => this.abort(error),
            }
            this.release_stream();
        });
        if let Some((acknowledged, remains)) = self.reset_owed.take().zip(self.remains()) {
            // The peer takes only the number that it expects (RFC 5961 §3.2), which is most likely one
            // of these. After an exit, nobody is there to answer its challenge.
            let lost = Some(acknowledged).filter(|&number| number != remains.sent);
            for number in [remains.sent].into_iter().chain(lost) {
                outlet.send(&remains.header(TcpControl::Rst, number));
            }
        }
    }

    /// When [`Self::transmit`] has something to do next.
    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Dialling(dial) => dial.deadline(),
            Phase::Open(stream) => stream.deadline(&self.options),
            Phase::Ended(..) => None,
        }
    }

    fn end(&mut self, time_wait: bool) {
        let remains = match &self.phase {
            Phase::Dialling(dial) => Remains {
                sent: dial.ours.start + 1,
                received: TcpSeqNumber(0),
                timestamp: None,
                time_wait,
            },
            Phase::Open(stream) => stream.remains(time_wait),
            Phase::Ended(..) => return,
        };
        if let Phase::Open(stream) = mem::replace(&mut self.phase, Phase::Ended(remains, None)) {
            self.phase = Phase::Ended(remains, Some(stream));
        }
    }

    /// Frees the buffers of a connection that has ended, once nothing more will be read from them.
    fn release_stream(&mut self) {
        if let Phase::Ended(_, stream) = &mut self.phase {
            stream.take_if(|stream| self.abandoned || stream.engine.unread() == 0);
        }
    }

    /// Ends the connection without a word to the peer.
    pub(super) fn fail(&mut self, error: Errno) {
        if self.remains().is_none() {
            self.error = Some(error);
            self.end(false);
        }
    }

    /// Ends the connection, and has the next [`Self::transmit`] tell the peer.
    pub(super) fn abort(&mut self, error: Errno) {
        if let Phase::Open(stream) = &self.phase {
            self.reset_owed = Some(stream.acknowledged());
        }
        self.fail(error);
    }

    /// `Some` once the connection has ended. Data may still be waiting to be read.
    pub(super) fn remains(&self) -> Option<Remains> {
        match self.phase {
            Phase::Ended(remains, _) => Some(remains),
            _ => None,
        }
    }

    fn stream(&self) -> Option<&Stream> {
        match &self.phase {
            Phase::Open(stream) | Phase::Ended(_, Some(stream)) => Some(stream),
            _ => None,
        }
    }
}
