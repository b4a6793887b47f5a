//! One TCP connection from SYN to close, with the results and errors of a Linux socket.
//!
//! A panic inside a connection resets that connection and affects no other.

mod egress;
mod established;
mod receive_stream;
mod receiver;
mod registration;
mod relaying;
mod reset_check;
mod sender;
mod smol_socket;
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
use usnet_packet::{IcmpError, IcmpErrorKind};

use super::handshake::{Handshake, SynOptions};
use super::info::{TcpInfo, TcpState};
use crate::counters::Counter;
use crate::events::Events;
use crate::ingress::IncomingSegment;
use crate::ip::Output;
use crate::memory::Account;
use crate::options::{Limits, Options};
use crate::path::Path;
use crate::segment::{Header, Segment};
use egress::Egress;
use established::Established;
use receive_stream::ReceiveStream;
use registration::Registration;
pub use registration::{TableEvent, Transmitted};
use syn_sent::SynSent;
pub(super) use time_wait::TimeWaitRecord;

enum ConnectionState {
    SynSent(SynSent),
    /// ESTABLISHED and the closing states, which smoltcp tells apart.
    Open(Box<Established>),
    /// CLOSED or TIME-WAIT. The buffers are kept while they hold unread data.
    Closed(TimeWaitRecord, Option<Box<Established>>),
}

/// One TCP connection. Call [`Self::transmit`] after each call that takes `&mut self`.
pub struct Connection {
    /// The socket's options.
    pub options: Options,
    state: ConnectionState,
    path: Path,
    limits: Limits,
    registration: Registration,
    account: Account,
    is_active_open: bool,
    /// The latest time seen. Threads read the clock before they lock, so `now` can go backwards.
    clock: Instant,
    created: Instant,
    /// How it has failed, until [`Self::transmit`] counts that.
    uncounted: Option<Counter>,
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
    /// An active open. The next [`Self::transmit`] sends the SYN.
    pub(super) fn connect(
        now: Instant,
        path: Path,
        limits: &Limits,
        account: Account,
        options: Options,
        local: SynOptions,
    ) -> Self {
        Self {
            options,
            state: ConnectionState::SynSent(SynSent::new(local)),
            path,
            limits: *limits,
            registration: Registration::default(),
            account,
            is_active_open: true,
            clock: now,
            created: now,
            uncounted: None,
            was_established: false,
            fin_received: false,
            is_orphan: false,
            pending_reset: None,
            error: None,
        }
    }

    /// A passive open that the segment `last` completes. That segment must still be passed to
    /// [`Self::handle_segment`].
    pub(super) fn accept(
        now: Instant,
        last: &IncomingSegment<'_>,
        limits: &Limits,
        account: Account,
        options: Options,
        handshake: &Handshake,
    ) -> Self {
        let mut this = Self::connect(now, last.path, limits, account, options, handshake.local);
        this.establish_passively(handshake, &last.segment.header);
        this
    }

    /// Completes a handshake in which we have sent the SYN-ACK. `last` is the peer's answer.
    pub(super) fn establish_passively(&mut self, handshake: &Handshake, last: &Header) {
        self.is_active_open = false;
        self.establish(handshake, last);
    }

    /// Gives a connection from another process its `first` segment. The peer will not send that data
    /// again, so the connection is reset if it cannot store all of it.
    pub(super) fn resume(&mut self, now: Instant, first: IncomingSegment<'_>, ip: &dyn Output) {
        let len = first.segment.payload_len;
        self.handle_segment(now, first, ip);
        if self.stream().is_none_or(|it| it.unread() < len) {
            self.abort(Errno::ECONNRESET);
        }
        // That shows the switch that we have taken the connection up.
        self.announce();
    }

    /// Gives a connection that was never accepted to the switch, for another process, and closes it
    /// here. If that is not possible, it is reset. The IP layer must be flushed afterwards.
    pub fn hand_over(&mut self, now: Instant, ip: &dyn Output) {
        if let ConnectionState::Open(open) = &mut self.state
            && let Some((handover, data)) = open.handover()
            && ip.hand_over(&self.path, [&handover.encode(), &data])
        {
            self.fail(Errno::ECONNRESET);
            self.uncounted = None;
        }
        self.reset(now);
    }

    /// Goes back to before the first SYN, with another local port.
    pub(super) fn restart(&mut self, local_port: u16, syn: SynOptions) {
        self.path.tuple.local_port = local_port;
        self.state = ConnectionState::SynSent(SynSent::new(syn));
        self.registration = Registration::default();
    }

    fn establish(&mut self, handshake: &Handshake, last: &Header) {
        let (now, ipv4) = (self.clock, self.path.tuple.local.is_ipv4());
        let (limits, options, is_active) = (&self.limits, &self.options, self.is_active_open);
        let open = Established::new(now, ipv4, limits, options, handshake, last, is_active);
        (self.state, self.was_established) = (ConnectionState::Open(Box::new(open)), true);
    }

    /// The connection's tuple, and the interface that it began on.
    pub fn path(&self) -> Path {
        self.path
    }

    fn state(&self) -> TcpState {
        match &self.state {
            ConnectionState::SynSent(it) if it.remote.is_some() => TcpState::SynReceived,
            ConnectionState::SynSent(_) => TcpState::SynSent,
            ConnectionState::Open(open) => open.state(),
            ConnectionState::Closed(..) => TcpState::Closed,
        }
    }

    /// Its state and figures.
    pub fn info(&self, now: Instant) -> TcpInfo {
        let mut info = TcpInfo {
            state: self.state(),
            age: Some((now.max(self.created) - self.created).into()),
            ..TcpInfo::default()
        };
        match &self.state {
            ConnectionState::SynSent(it) => info.retransmissions = it.timer.timeouts.into(),
            ConnectionState::Open(it) | ConnectionState::Closed(_, Some(it)) => {
                it.fill_info(&mut info)
            }
            ConnectionState::Closed(_, None) => {}
        }
        info
    }

    /// Runs `work`. If it panics, aborts the connection and drops the possibly corrupt buffers.
    fn catch_panic<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let result = panic::catch_unwind(AssertUnwindSafe(|| work(self)));
        if result.is_err() {
            tracing::error!("a connection is reset after a panic in it");
            self.abort(Errno::ECONNABORTED);
            if let ConnectionState::Closed(_, buffers) = &mut self.state {
                (*buffers, self.error) = (None, Some(Errno::ECONNABORTED));
                self.fin_received = false;
            }
        }
        result.ok()
    }

    fn egress<'a>(&mut self, now: Instant, ip: &'a dyn Output) -> Egress<'a> {
        self.clock = self.clock.max(now);
        Egress {
            now: self.clock,
            path: self.path,
            max_window: self.limits.max_window,
            settings: self.options.ip,
            ip,
            has_sent: false,
            is_blocked: false,
        }
    }

    /// Handles a segment that the `Demux` has dispatched to this connection. The IP layer must be
    /// flushed afterwards.
    pub fn handle_segment(&mut self, now: Instant, incoming: IncomingSegment<'_>, ip: &dyn Output) {
        let egress = &mut self.egress(now, ip);
        self.catch_panic(|this| {
            if let Err(error) = this.process(egress, incoming.segment) {
                this.on_reset(error);
            }
            this.fin_received |= this.stream().is_some_and(|it| it.fin_received);
        });
    }

    fn process(&mut self, egress: &mut Egress<'_>, segment: Segment<'_>) -> Result<(), Errno> {
        if let ConnectionState::SynSent(syn_sent) = &mut self.state
            && let window = self.options.receive_window(self.limits.max_window)
            && let Some(handshake) = syn_sent.receive(egress, window, &segment)?
        {
            self.establish(&handshake, &segment.header);
            if let (TcpControl::Syn, ConnectionState::Open(open)) =
                (segment.header.control, &mut self.state)
            {
                open.send_ack(egress);
                return Ok(());
            }
        }
        match &mut self.state {
            ConnectionState::Open(open) => open.receive(egress, &self.account, segment),
            _ => Ok(()),
        }
    }

    fn on_reset(&mut self, error: Errno) {
        // Linux reports an RST in CLOSE-WAIT as EPIPE.
        let is_close_wait = self.fin_received && self.is_open_for_writing();
        self.fail(if is_close_wait { Errno::EPIPE } else { error });
    }

    /// Handles an ICMP error about one of our segments. The IP layer must be flushed afterwards.
    pub fn handle_icmp_error(&mut self, now: Instant, error: &IcmpError, ip: &dyn Output) {
        let (egress, sequence) = (&self.egress(now, ip), TcpSeqNumber(error.sequence as i32));
        self.catch_panic(|this| match (&mut this.state, error.kind) {
            (ConnectionState::SynSent(syn), _) if sequence != syn.local.isn => {}
            (ConnectionState::SynSent(_), IcmpErrorKind::Undeliverable(error)) => this.fail(error),
            (ConnectionState::Open(open), _) => open.on_icmp_error(egress, error),
            _ => {}
        });
    }

    /// Handles a failure to resolve the next hop by ARP or neighbour discovery.
    pub fn handle_unreachable(&mut self) {
        match &mut self.state {
            ConnectionState::Open(open) => open.soft_error = Some(Errno::EHOSTUNREACH),
            _ => self.fail(Errno::EHOSTUNREACH),
        }
    }

    /// Notes that the `Demux` has returned this connection's timer as expired.
    pub fn handle_timeout(&mut self) {
        self.registration.timer = None;
    }

    /// Notes that the IP layer has returned this connection as unblocked.
    pub fn handle_unblocked(&mut self) {
        self.registration.is_blocked = false;
    }

    /// Runs the timers, sends what is due, and reports what has changed.
    pub fn transmit(&mut self, now: Instant, ip: &dyn Output) -> Transmitted {
        let mut egress = self.egress(now, ip);
        self.send_due(&mut egress);
        if let Some(counter) = self.uncounted.take() {
            ip.count(counter);
        }
        if egress.is_blocked && !mem::replace(&mut self.registration.is_blocked, true) {
            ip.block(now, &self.path, self.options.ip);
        }
        let event = match &self.state {
            ConnectionState::SynSent(syn_sent) => {
                self.registration.schedule(syn_sent.timer.deadline())
            }
            ConnectionState::Open(open) => self.registration.schedule(open.deadline(&self.options)),
            // An active open always leaves a record. The peer may be in TIME-WAIT, and then accepts
            // our next SYN only with a higher sequence number.
            &ConnectionState::Closed(record, _) => (self.registration)
                .close((record.time_wait || self.is_active_open).then_some(record)),
        };
        let rcv_nxt = self.stream().map(ReceiveStream::rcv_nxt);
        Transmitted {
            needs_flush: egress.has_sent || egress.is_blocked,
            has_new_data: self.registration.has_advanced(rcv_nxt),
            event,
        }
    }

    fn send_due(&mut self, egress: &mut Egress<'_>) {
        self.catch_panic(|this| {
            if let Err(error) = this.try_transmit(egress) {
                this.abort(error);
            }
            if let ConnectionState::Closed(_, buffers) = &mut this.state {
                buffers.take_if(|it| this.is_orphan || it.stream.unread() == 0);
            }
        });
        if let (Some(snd_una), ConnectionState::Closed(record, _)) =
            (self.pending_reset.take(), &self.state)
        {
            // The peer accepts an RST only at its RCV.NXT (RFC 5961 §3.2), most likely SND.NXT or
            // SND.UNA. Send both: after an exit nobody would answer a challenge ACK.
            egress.send(&record.header(TcpControl::Rst, record.snd_nxt));
            if snd_una != record.snd_nxt {
                egress.send(&record.header(TcpControl::Rst, snd_una));
            }
        }
    }

    fn try_transmit(&mut self, egress: &mut Egress<'_>) -> Result<(), Errno> {
        match &mut self.state {
            ConnectionState::SynSent(syn_sent) => {
                syn_sent.transmit(egress, self.options.receive_window(self.limits.max_window))?
            }
            ConnectionState::Open(open) if open.reset_check.has_timed_out(egress.now) => {
                self.on_reset(Errno::ECONNRESET)
            }
            ConnectionState::Open(open) => {
                open.transmit(egress, &self.account, &self.options)?;
                match open.stream.state() {
                    tcp::State::TimeWait => self.enter_closed(true),
                    tcp::State::Closed => self.enter_closed(false),
                    _ => {}
                }
            }
            ConnectionState::Closed(..) => {}
        }
        Ok(())
    }

    fn enter_closed(&mut self, time_wait: bool) {
        let record = match &self.state {
            ConnectionState::SynSent(syn_sent) => TimeWaitRecord {
                snd_nxt: syn_sent.local.isn + 1,
                rcv_nxt: TcpSeqNumber(0),
                timestamp: None,
                time_wait,
            },
            ConnectionState::Open(open) => open.time_wait_record(time_wait),
            ConnectionState::Closed(..) => return,
        };
        if let ConnectionState::Open(open) =
            mem::replace(&mut self.state, ConnectionState::Closed(record, None))
        {
            self.state = ConnectionState::Closed(record, Some(open));
        }
    }

    /// Closes the connection with `error`, without sending an RST.
    pub fn fail(&mut self, error: Errno) {
        if !matches!(self.state, ConnectionState::Closed(..)) {
            self.uncounted = match &self.state {
                ConnectionState::Open(open) => {
                    (!open.write_shut).then_some(Counter::TcpEstabResets)
                }
                _ => Some(Counter::TcpAttemptFails),
            };
            self.error = Some(error);
            self.enter_closed(false);
        }
    }

    /// Closes the connection with `error`. The next [`Self::transmit`] sends an RST.
    pub fn abort(&mut self, error: Errno) {
        if let ConnectionState::Open(open) = &self.state {
            self.pending_reset = Some(open.snd_una());
        }
        self.fail(error);
    }

    fn stream(&self) -> Option<&ReceiveStream> {
        match &self.state {
            ConnectionState::Open(it) | ConnectionState::Closed(_, Some(it)) => Some(&it.stream),
            _ => None,
        }
    }

    /// The events that are ready, as Linux's `tcp_poll` reports them.
    pub fn events(&self) -> Events {
        match &self.state {
            ConnectionState::SynSent(_) => Events::NONE,
            ConnectionState::Open(open) => open.events(),
            ConnectionState::Closed(..) => Events::ENDED | Events::ERROR.when(self.error.is_some()),
        }
    }

    /// Whether it is established, and has not closed.
    pub fn is_open(&self) -> bool {
        matches!(self.state, ConnectionState::Open(_))
    }

    /// Whether it is in SYN-SENT.
    pub fn is_connecting(&self) -> bool {
        matches!(self.state, ConnectionState::SynSent(_))
    }

    /// Whether it is open, and writing has not been shut down.
    #[inline]
    pub fn is_open_for_writing(&self) -> bool {
        matches!(&self.state, ConnectionState::Open(open) if !open.write_shut)
    }

    /// Ready once the handshake has succeeded or failed.
    pub fn poll_connected(&mut self) -> Poll<io::Result<()>> {
        match self.error {
            _ if self.was_established => Poll::Ready(Ok(())),
            Some(error) => Poll::Ready(Err(error.into())),
            None => Poll::Pending,
        }
    }

    /// `SO_ERROR`: the error that closed the connection, or the soft error of an open one.
    pub fn take_error(&mut self) -> Option<io::Error> {
        let error = match &mut self.state {
            ConnectionState::Open(open) => open.soft_error.take(),
            _ => self.error.take(),
        };
        error.map(Into::into)
    }

    /// Passes each contiguous slice of unread data to `consume`, which returns how much it used.
    /// Stops when that is less than the whole slice.
    pub fn read(&mut self, consume: &mut dyn FnMut(&[u8]) -> usize) -> Poll<io::Result<usize>> {
        self.poll_read(|it| it.read(consume))
    }

    /// Copies unread data without consuming it.
    pub fn peek(&mut self, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll_read(|it| it.stream.peek(buffer))
    }

    /// Calls `read` if there is unread data. Otherwise reports EOF, the error, or `Pending`.
    fn poll_read(
        &mut self,
        read: impl FnOnce(&mut Established) -> usize,
    ) -> Poll<io::Result<usize>> {
        let len = self.catch_panic(|this| match &mut this.state {
            ConnectionState::Open(it) | ConnectionState::Closed(_, Some(it))
                if it.stream.unread() > 0 =>
            {
                Some(read(it))
            }
            _ => None,
        });
        match (len.flatten(), &self.state) {
            (Some(len), _) => Poll::Ready(Ok(len)),
            _ if self.fin_received => Poll::Ready(Ok(0)),
            (_, ConnectionState::Open(open)) if open.read_shut => Poll::Ready(Ok(0)),
            (_, ConnectionState::Closed(..)) => Poll::Ready(self.take_error().map_or(Ok(0), Err)),
            _ => Poll::Pending,
        }
    }

    /// Queues as much of `parts` as fits in the send buffer.
    pub fn write<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>) -> Poll<io::Result<usize>> {
        self.poll_write(|open, account| {
            let mut written = 0;
            for part in parts {
                let len = open.sender.write(account, part);
                written += len;
                if len < part.len() {
                    return (written > 0).then_some(written);
                }
            }
            Some(written)
        })
    }

    /// Lets `fill` write straight into the send buffer. It returns how many bytes it wrote.
    pub fn write_in_place(
        &mut self,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Poll<io::Result<usize>> {
        self.poll_write(|open, account| open.sender.write_in_place(account, fill))
    }

    /// Calls `write` if the connection is open for writing. `write` returns `None` if nothing fits.
    fn poll_write(
        &mut self,
        write: impl FnOnce(&mut Established, &Account) -> Option<usize>,
    ) -> Poll<io::Result<usize>> {
        let written = self.catch_panic(|this| match &mut this.state {
            ConnectionState::SynSent(_) => Some(None),
            ConnectionState::Open(open) if !open.write_shut => Some(write(open, &this.account)),
            _ => None,
        });
        match written.flatten() {
            Some(Some(len)) => Poll::Ready(Ok(len)),
            Some(None) => Poll::Pending,
            None => Poll::Ready(Err(self.error.take().unwrap_or(Errno::EPIPE).into())),
        }
    }

    /// As `shutdown(2)`.
    pub fn shutdown(&mut self, how: Shutdown) -> io::Result<()> {
        match &mut self.state {
            ConnectionState::Open(open) => {
                open.read_shut |= how != Shutdown::Write;
                open.write_shut |= how != Shutdown::Read;
            }
            ConnectionState::SynSent(_) => self.fail(Errno::ECONNRESET),
            ConnectionState::Closed(..) => return Err(Errno::ENOTCONN.into()),
        }
        Ok(())
    }

    /// Gets `TCP_QUICKACK`, after setting it to `change` if that is given.
    pub fn quick_ack(&mut self, change: Option<bool>) -> bool {
        match &mut self.state {
            ConnectionState::Open(open) => open.receiver.quick_ack(change),
            _ => true,
        }
    }

    /// Makes the next [`Self::transmit`] send something, so that a switch learns of the connection:
    /// the SYN again, or a keep-alive probe whether or not `SO_KEEPALIVE` is set.
    pub fn announce(&mut self) {
        match &mut self.state {
            ConnectionState::SynSent(syn_sent) => syn_sent.is_syn_due = true,
            ConnectionState::Open(open) => open.is_probe_due = true,
            ConnectionState::Closed(..) => {}
        }
    }

    /// The application has closed the socket. Written data is still sent, unless `SO_LINGER` is 0.
    pub fn close(&mut self, now: Instant) {
        self.is_orphan = true;
        match &mut self.state {
            ConnectionState::Open(open) if self.options.linger != Some(Duration::ZERO) => {
                open.orphan(now)
            }
            _ => self.abort(Errno::ECONNABORTED),
        }
    }

    /// Closes the socket at once, with an RST.
    pub fn reset(&mut self, now: Instant) {
        self.abort(Errno::ECONNRESET);
        self.close(now);
    }
}
