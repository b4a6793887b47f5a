//! One TCP connection from SYN to close, with the results and errors of a Linux socket.
//!
//! A panic inside a connection resets that connection and affects no other.

mod egress;
mod established;
mod keepalive;
mod receiver;
mod reset_check;
mod sender;
mod streams;
mod syn_sent;
mod time_wait;
mod validate;

use std::net::Shutdown;
use std::panic::{self, AssertUnwindSafe};
use std::task::Poll;
use std::time::Duration;
use std::{io, mem};

use nix::errno::Errno;
use smoltcp::socket::tcp;
use smoltcp::time::Instant;
use smoltcp::wire::{TcpControl, TcpSeqNumber};
use usnet_packet::IcmpErrorKind;

use super::handshake::{Handshake, SynOptions};
use super::memory::Account;
use super::segment::{Header, Position, Segment};
use crate::events::Events;
use crate::options::Options;
pub(super) use egress::Egress;
use established::Established;
use syn_sent::SynSent;
pub(super) use time_wait::TimeWaitRecord;

enum State {
    SynSent(SynSent),
    /// ESTABLISHED and the closing states, which smoltcp tells apart.
    Open(Box<Established>),
    /// CLOSED or TIME-WAIT. The buffers are kept while they hold unread data.
    Closed(TimeWaitRecord, Option<Box<Established>>),
}

pub(super) struct Connection {
    state: State,
    account: Account,
    pub(super) options: Options,
    /// The latest time seen. Threads read the clock before they lock, so `now` can go backwards.
    clock: Instant,
    was_established: bool,
    /// Whether the peer's FIN has arrived. It is kept here because it outlives the buffers.
    fin_received: bool,
    /// Whether the application has closed the socket.
    is_orphan: bool,
    /// SND.UNA, if an RST is waiting to be sent.
    pending_reset: Option<TcpSeqNumber>,
    /// `SO_ERROR`. It is reported once, as in Linux.
    error: Option<Errno>,
}

impl Connection {
    fn new(state: State, account: Account, options: Options, now: Instant) -> Self {
        Self {
            was_established: matches!(state, State::Open(_)),
            state,
            account,
            options,
            clock: now,
            fin_received: false,
            is_orphan: false,
            pending_reset: None,
            error: None,
        }
    }

    /// An active open. The next [`Self::transmit`] sends the SYN.
    pub(super) fn connect(
        now: Instant,
        account: Account,
        options: Options,
        syn: SynOptions,
    ) -> Self {
        Self::new(State::SynSent(SynSent::new(syn)), account, options, now)
    }

    /// A passive open that the segment `last` completes. The caller must still pass that segment to
    /// [`Self::receive`].
    pub(super) fn accept(
        egress: &mut Egress<'_>,
        account: Account,
        options: Options,
        handshake: &Handshake,
        last: &Header,
    ) -> Self {
        let open = Box::new(Established::new(egress, &options, handshake, last, false));
        Self::new(State::Open(open), account, options, egress.now)
    }

    /// Runs `work`. If it panics, aborts the connection and drops the buffers, which may be corrupt.
    fn catch_panic<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let result = panic::catch_unwind(AssertUnwindSafe(|| work(self)));
        if result.is_err() {
            tracing::error!("a connection is reset after a panic in it");
            self.abort(Errno::ECONNABORTED);
            if let State::Closed(_, buffers) = &mut self.state {
                (*buffers, self.error) = (None, Some(Errno::ECONNABORTED));
                self.fin_received = false;
            }
        }
        result.ok()
    }

    /// Gives `egress` a monotonic time and this socket's IP options.
    fn prepare(&mut self, egress: &mut Egress<'_>) {
        self.clock = self.clock.max(egress.now);
        (egress.now, egress.marks) = (self.clock, self.options.marks);
    }

    pub(super) fn receive(&mut self, egress: &mut Egress<'_>, segment: Segment<'_>) {
        self.prepare(egress);
        self.catch_panic(|this| {
            if let Err(error) = this.process(egress, segment) {
                this.on_reset(error);
            }
            this.fin_received |= this
                .established()
                .is_some_and(|it| it.streams.fin_received());
        });
    }

    fn process(&mut self, egress: &mut Egress<'_>, segment: Segment<'_>) -> Result<(), Errno> {
        if let State::SynSent(syn_sent) = &mut self.state
            && let Some(handshake) = syn_sent.receive(egress, &self.options, &segment)?
        {
            let open = Established::new(egress, &self.options, &handshake, &segment.header, true);
            (self.state, self.was_established) = (State::Open(Box::new(open)), true);
            if segment.header.control == TcpControl::Syn {
                return Ok(());
            }
        }
        match &mut self.state {
            State::Open(open) => open.receive(egress, &self.account, segment),
            _ => Ok(()),
        }
    }

    fn on_reset(&mut self, error: Errno) {
        // Linux reports an RST in CLOSE-WAIT as EPIPE.
        let is_close_wait = self.fin_received && self.is_open_for_writing();
        self.fail(if is_close_wait { Errno::EPIPE } else { error });
    }

    /// Handles an ICMP error that quotes our segment with this sequence number.
    pub(super) fn on_icmp_error(
        &mut self,
        egress: &mut Egress<'_>,
        sequence: TcpSeqNumber,
        kind: IcmpErrorKind,
    ) {
        self.prepare(egress);
        self.catch_panic(|this| match (&mut this.state, kind) {
            (State::SynSent(syn_sent), IcmpErrorKind::Undeliverable(error))
                if sequence == syn_sent.isn() =>
            {
                this.fail(error)
            }
            (State::Open(open), _) => open.on_icmp_error(egress, sequence, kind),
            _ => {}
        });
    }

    /// Handles a failure to resolve the next hop by ARP or neighbour discovery.
    pub(super) fn on_neighbour_unreachable(&mut self) {
        match &mut self.state {
            State::Open(open) => open.soft_error = Some(Errno::EHOSTUNREACH),
            _ => self.fail(Errno::EHOSTUNREACH),
        }
    }

    /// Runs the timers and sends what is due.
    pub(super) fn transmit(&mut self, egress: &mut Egress<'_>) {
        self.prepare(egress);
        self.catch_panic(|this| {
            if let Err(error) = this.try_transmit(egress) {
                this.abort(error);
            }
            if let State::Closed(_, buffers) = &mut this.state {
                buffers.take_if(|it| this.is_orphan || it.streams.unread() == 0);
            }
        });
        if let Some((snd_una, record)) = self.pending_reset.take().zip(self.time_wait_record()) {
            // The peer accepts an RST only at exactly its RCV.NXT (RFC 5961 §3.2), which is most
            // likely SND.NXT or SND.UNA. Send both: after an exit nobody would answer a challenge ACK.
            egress.send(&record.header(TcpControl::Rst, record.snd_nxt));
            if snd_una != record.snd_nxt {
                egress.send(&record.header(TcpControl::Rst, snd_una));
            }
        }
    }

    fn try_transmit(&mut self, egress: &mut Egress<'_>) -> Result<(), Errno> {
        match &mut self.state {
            State::SynSent(syn_sent) => syn_sent.transmit(egress, &self.options)?,
            State::Open(open) if open.reset_check.has_timed_out(egress.now) => {
                self.on_reset(Errno::ECONNRESET)
            }
            State::Open(open) => {
                open.transmit(egress, &self.account, &self.options)?;
                match open.streams.state() {
                    tcp::State::TimeWait => self.enter_closed(true),
                    tcp::State::Closed => self.enter_closed(false),
                    _ => {}
                }
            }
            State::Closed(..) => {}
        }
        Ok(())
    }

    /// When [`Self::transmit`] must next be called.
    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.state {
            State::SynSent(syn_sent) => syn_sent.deadline(),
            State::Open(open) => open.deadline(&self.options),
            State::Closed(..) => None,
        }
    }

    fn enter_closed(&mut self, time_wait: bool) {
        let record = match &self.state {
            State::SynSent(syn_sent) => TimeWaitRecord {
                snd_nxt: syn_sent.isn() + 1,
                rcv_nxt: TcpSeqNumber(0),
                timestamp: None,
                time_wait,
            },
            State::Open(open) => open.time_wait_record(time_wait),
            State::Closed(..) => return,
        };
        if let State::Open(open) = mem::replace(&mut self.state, State::Closed(record, None)) {
            self.state = State::Closed(record, Some(open));
        }
    }

    /// Closes the connection with `error`, without sending an RST.
    pub(super) fn fail(&mut self, error: Errno) {
        if !matches!(self.state, State::Closed(..)) {
            self.error = Some(error);
            self.enter_closed(false);
        }
    }

    /// Closes the connection with `error`. The next [`Self::transmit`] sends an RST.
    pub(super) fn abort(&mut self, error: Errno) {
        if let State::Open(open) = &self.state {
            self.pending_reset = Some(open.snd_una());
        }
        self.fail(error);
    }

    /// `Some` once the connection has closed. There may still be unread data.
    pub(super) fn time_wait_record(&self) -> Option<TimeWaitRecord> {
        match self.state {
            State::Closed(record, _) => Some(record),
            _ => None,
        }
    }

    fn established(&self) -> Option<&Established> {
        match &self.state {
            State::Open(it) | State::Closed(_, Some(it)) => Some(it),
            _ => None,
        }
    }

    pub(super) fn events(&self) -> Events {
        match &self.state {
            State::SynSent(_) => Events::NONE,
            State::Open(open) => open.events(),
            State::Closed(..) => Events::ENDED | Events::ERROR.when(self.error.is_some()),
        }
    }

    pub(super) fn rcv_nxt(&self) -> Option<Position> {
        self.established().map(|it| it.streams.rcv_nxt())
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }

    pub(super) fn is_open_for_writing(&self) -> bool {
        matches!(&self.state, State::Open(open) if !open.write_shut)
    }

    pub(super) fn poll_connected(&mut self) -> Poll<io::Result<()>> {
        match self.error {
            _ if self.was_established => Poll::Ready(Ok(())),
            Some(error) => Poll::Ready(Err(error.into())),
            None => Poll::Pending,
        }
    }

    /// `SO_ERROR`: the error that closed the connection, or the soft error of an open one.
    pub(super) fn take_error(&mut self) -> Option<io::Error> {
        let error = match &mut self.state {
            State::Open(open) => open.soft_error.take(),
            _ => self.error.take(),
        };
        error.map(Into::into)
    }

    /// `false` only if a read would be pending.
    pub(super) fn may_read(&self) -> bool {
        match &self.state {
            State::Open(open) => open.is_readable(),
            _ => true,
        }
    }

    /// Passes each contiguous slice of unread data to `consume`, which returns how much it used.
    /// Stops when that is less than the whole slice.
    pub(super) fn read(
        &mut self,
        consume: &mut dyn FnMut(&[u8]) -> usize,
    ) -> Poll<io::Result<usize>> {
        self.poll_read(|it| it.read(consume))
    }

    pub(super) fn peek(&mut self, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll_read(|it| it.streams.peek(buffer))
    }

    /// Calls `read` if there is unread data. Otherwise reports end of file, the error, or `Pending`.
    fn poll_read(
        &mut self,
        read: impl FnOnce(&mut Established) -> usize,
    ) -> Poll<io::Result<usize>> {
        let len = self.catch_panic(|this| match &mut this.state {
            State::Open(it) | State::Closed(_, Some(it)) if it.streams.unread() > 0 => {
                Some(read(it))
            }
            _ => None,
        });
        match (len.flatten(), &self.state) {
            (Some(len), _) => Poll::Ready(Ok(len)),
            _ if self.fin_received => Poll::Ready(Ok(0)),
            (_, State::Open(open)) if open.read_shut => Poll::Ready(Ok(0)),
            (_, State::Closed(..)) => Poll::Ready(self.take_error().map_or(Ok(0), Err)),
            _ => Poll::Pending,
        }
    }

    /// Queues as much of `parts` as fits in the send buffer.
    pub(super) fn write<'a>(
        &mut self,
        parts: impl Iterator<Item = &'a [u8]>,
    ) -> Poll<io::Result<usize>> {
        self.poll_write(|open, account| {
            let mut written = 0;
            for part in parts {
                let len = open.write(account, part);
                written += len;
                if len < part.len() {
                    return (written > 0).then_some(written);
                }
            }
            Some(written)
        })
    }

    /// Lets `fill` write straight into the send buffer. It returns how many bytes it wrote.
    pub(super) fn write_in_place(
        &mut self,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Poll<io::Result<usize>> {
        self.poll_write(|open, account| open.write_in_place(account, fill))
    }

    /// Calls `write` if the connection is open for writing. `write` returns `None` if nothing fits.
    fn poll_write(
        &mut self,
        write: impl FnOnce(&mut Established, &Account) -> Option<usize>,
    ) -> Poll<io::Result<usize>> {
        let written = self.catch_panic(|this| match &mut this.state {
            State::SynSent(_) => Some(None),
            State::Open(open) if !open.write_shut => Some(write(open, &this.account)),
            _ => None,
        });
        match written.flatten() {
            Some(Some(len)) => Poll::Ready(Ok(len)),
            Some(None) => Poll::Pending,
            None => Poll::Ready(Err(self.error.take().unwrap_or(Errno::EPIPE).into())),
        }
    }

    pub(super) fn shutdown(&mut self, how: Shutdown) -> io::Result<()> {
        match &mut self.state {
            State::Open(open) => {
                open.read_shut |= how != Shutdown::Write;
                open.write_shut |= how != Shutdown::Read;
            }
            State::SynSent(_) => self.fail(Errno::ECONNRESET),
            State::Closed(..) => return Err(Errno::ENOTCONN.into()),
        }
        Ok(())
    }

    /// Gets `TCP_QUICKACK`, after setting it to `change` if that is given.
    pub(super) fn quick_ack(&mut self, change: Option<bool>) -> bool {
        match &mut self.state {
            State::Open(open) => open.receiver.quick_ack(change),
            _ => true,
        }
    }

    /// Schedules one keep-alive probe, whether or not `SO_KEEPALIVE` is set.
    pub(super) fn probe_at(&mut self, due: Instant) {
        if let State::Open(open) = &mut self.state {
            open.extra_probe_at = Some(due);
        }
    }

    /// The application has closed the socket. Written data is still sent, unless `SO_LINGER` is 0.
    pub(super) fn close(&mut self, now: Instant) {
        self.is_orphan = true;
        match &mut self.state {
            State::Open(open) if self.options.linger != Some(Duration::ZERO) => open.orphan(now),
            _ => self.abort(Errno::ECONNABORTED),
        }
    }
}
