//! Finds a segment's connection, and answers the segments that have none: passive opens, TIME-WAIT
//! and closed ports.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use nix::errno::Errno;
use smoltcp::time::Instant;
use smoltcp::wire::TcpControl;
use usnet_packet::Tuple;
use usnet_packet::signal::SWITCH_MAC;

use super::connection::{Connection, TimeWaitRecord};
use super::cookie::Cookies;
use super::handover::{Handover, Stage};
use super::handshake::{Handshake, SynOptions, SynTimer};
use super::listeners::{Listener, Listeners};
use super::syn_source::SynSource;
use super::table::{Table, TupleEntry};
use crate::counters::{Counter, Counters};
use crate::ingress::IncomingSegment;
use crate::ip::{OutgoingSegment, Output};
use crate::memory::{Account, MemoryPool};
use crate::options::{IpSettings, Limits, Options};
use crate::path::Path;
use crate::segment::{Header, MIN_MSS};
use crate::socket_queue::{BoundSocket, QueueHandle};

/// Linux's `tcp_synack_retries`. The handshake is given up after 63 s.
const SYN_ACK_RETRIES: u8 = 5;

/// What is to be done about a segment or an expired timer, once the `Demux` is no longer borrowed.
pub enum Dispatch<C> {
    /// This connection must handle it.
    Connection(C),
    /// A segment that belongs to no connection must be sent: a SYN-ACK, an RST, or an ACK from
    /// TIME-WAIT.
    Reply(Path, Header, IpSettings),
    /// Nothing.
    Done,
}

impl<C> Dispatch<C> {
    /// Sends a `Reply`, or returns a `Connection`.
    pub fn send_reply(self, now: Instant, ip: &dyn Output) -> Option<C> {
        match self {
            Self::Connection(connection) => return Some(connection),
            Self::Reply(path, header, settings) => {
                ip.send(now, &path, &OutgoingSegment::empty(&header, settings))
            }
            Self::Done => {}
        }
        None
    }

    fn return_to_switch(incoming: &IncomingSegment<'_>, ip: &dyn Output) -> Self {
        let segment = OutgoingSegment {
            header: &incoming.segment.header,
            payload: [incoming.segment.payload(), &[]],
            mss: usize::MAX,
            is_retransmission: false,
            settings: IpSettings::default(),
        };
        ip.return_segment(&incoming.path, &segment);
        Self::Done
    }

    /// Answers with an RST, unless the segment is itself an RST.
    fn reset(incoming: &IncomingSegment<'_>) -> Self {
        let reply = |reset| Self::Reply(incoming.path, reset, IpSettings::default());
        incoming.segment.reset_reply().map_or(Self::Done, reply)
    }
}

/// The TCP state that is not in a connection. `C` is the user's handle to a [`Connection`], and `L`
/// points to a listener's [`QueueHandle`].
pub struct Demux<C, L> {
    /// The tuples in use, and their timers.
    pub table: Table<C>,
    /// What it has counted of received segments and of handshakes.
    pub counters: Counters,
    listeners: Listeners<L>,
    cookies: Cookies,
    syns: SynSource,
    limits: Limits,
    memory: Arc<MemoryPool>,
}

impl<C: Clone, L: Clone + Deref<Target: QueueHandle>> Demux<C, L> {
    /// The connections that it accepts are charged to `memory`.
    pub fn new(limits: Limits, memory: Arc<MemoryPool>) -> Self {
        Self {
            table: Table::new(),
            counters: Counters::default(),
            listeners: Listeners::new(),
            cookies: Cookies::default(),
            syns: SynSource::new(limits.max_window),
            limits,
            memory,
        }
    }

    /// Listens on `port` of each of `addresses`. Listeners on the same address and port share the
    /// incoming connections. `is_shared` says that other processes may listen there too.
    pub fn listen(
        &mut self,
        queue: &L,
        (addresses, port): (&[IpAddr], u16),
        backlog: usize,
        is_shared: bool,
    ) {
        (self.listeners.shared_ports).extend(is_shared.then_some(port));
        // Linux, too, queues one more than the backlog.
        let capacity = backlog.saturating_add(1).min(self.limits.backlog);
        for &address in addresses {
            self.listeners.add(port, address, queue.clone(), capacity);
        }
    }

    /// Removes a listener. The caller then takes each connection from its queue, and gives it to the
    /// [successor](Self::successor), [hands it over](Connection::hand_over) or resets it.
    pub fn unlisten(&mut self, queue: &L, ip: &dyn Output) {
        self.listeners.remove(queue);
        self.hand_over_handshakes(ip);
    }

    /// As [`Self::unlisten`] for all listeners, which it returns.
    pub fn unlisten_all(&mut self, ip: &dyn Output) -> Vec<L> {
        let listeners = self.listeners.remove_all();
        self.hand_over_handshakes(ip);
        listeners
    }

    fn hand_over_handshakes(&mut self, ip: &dyn Output) {
        let leaving = (self.table.half_open()).filter(|(path, _)| self.is_for_others(path, ip));
        for (path, handshake) in Vec::from_iter(leaving.map(|(path, &it)| (path, it))) {
            ip.hand_over(&path, [&Handover::half_open(handshake).encode(), &[]]);
            self.table.remove(path.tuple);
        }
    }

    /// The listeners on the lowest port that is at least `from`.
    pub fn listeners_from(&self, from: u16) -> Vec<BoundSocket> {
        self.listeners.first_from(from)
    }

    /// The listener that now gets connections on this path.
    pub fn successor(&self, path: &Path) -> Option<L> {
        Some(self.listeners.find(path)?.queue.clone())
    }

    /// Whether we have stopped listening for this path, and the switch may know another listener.
    pub fn is_for_others(&self, path: &Path, ip: &dyn Output) -> bool {
        self.listeners.shared_ports.contains(&path.tuple.local_port)
            && self.listeners.find(path).is_none()
            && ip.has_switch(path)
    }

    /// Takes up a connection from another process, even if the accept queue is full. `accept` is as
    /// for [`Self::handle_segment`]. A connection that is returned has had `first`, and must transmit.
    pub fn adopt(
        &mut self,
        now: Instant,
        (handover, first): (Handover, IncomingSegment<'_>),
        ip: &dyn Output,
        accept: impl FnOnce(&L, Connection) -> C,
    ) -> Dispatch<C> {
        let (path, mut handshake) = (first.path, handover.handshake);
        let Some(listener) = self.listeners.find(&path) else {
            // We are leaving too.
            ip.hand_over(&path, [&handover.encode(), first.segment.payload()]);
            return Dispatch::Done;
        };
        if !self.table.is_free(&path.tuple, true) {
            return Dispatch::Done;
        }
        if handover.stage == Stage::SynReceived {
            if self.table.counts.half_open >= 2 * self.limits.backlog {
                return Dispatch::Done;
            }
            handshake.timer = SynTimer::started(now);
            handshake.timer.retransmitted = true;
            self.insert_half_open(path, handshake);
            return self.syn_ack(path, &handshake);
        }
        let Some(account) = Account::open(&self.memory) else {
            return Dispatch::Done;
        };
        let options = listener.options();
        let mut connection =
            Connection::accept(now, &first, &self.limits, account, options, &handshake);
        connection.resume(now, first, ip);
        let connection = accept(&listener.queue, connection);
        (self.table).insert(path.tuple, TupleEntry::Open(connection.clone()), None);
        Dispatch::Connection(connection)
    }

    /// Handles one expired timer. A connection gets [`Connection::handle_timeout`].
    pub fn pop_expired(&mut self, now: Instant) -> Option<Dispatch<C>> {
        let (tuple, entry) = self.table.pop_expired(now)?;
        match entry {
            TupleEntry::Open(connection) => return Some(Dispatch::Connection(connection)),
            TupleEntry::HalfOpen(mut handshake, interface) => {
                if handshake.timer.on_timeout(now, SYN_ACK_RETRIES) {
                    let path = Path { interface, tuple };
                    self.counters.add(Counter::TcpRetransSegs, 1);
                    self.counters.add(Counter::TcpExtTCPSynRetrans, 1);
                    self.insert_half_open(path, *handshake);
                    return Some(self.syn_ack(path, &handshake));
                }
            }
            TupleEntry::Closed(_) => {}
        }
        self.table.remove(tuple);
        Some(Dispatch::Done)
    }

    /// An active open on a tuple that [is free](Table::is_free). `wrap` makes the handle, and the
    /// connection's first [`Connection::transmit`] sends the SYN.
    pub fn connect(
        &mut self,
        now: Instant,
        path: Path,
        options: Options,
        wrap: impl FnOnce(Connection) -> C,
    ) -> Result<C, Errno> {
        let account = Account::open(&self.memory).ok_or(Errno::ENOBUFS)?;
        let syn = self.first_syn(now, &path.tuple, &options);
        self.counters.add(Counter::TcpActiveOpens, 1);
        let connection = wrap(Connection::connect(
            now,
            path,
            &self.limits,
            account,
            options,
            syn,
        ));
        (self.table).insert(path.tuple, TupleEntry::Open(connection.clone()), None);
        Ok(connection)
    }

    /// Starts a [connecting](Connection::is_connecting) connection again from another local port,
    /// whose tuple must be free.
    pub fn change_port(&mut self, now: Instant, connection: &mut Connection, local_port: u16) {
        let old = connection.path().tuple;
        if let Some(handle) = self.table.connection(&old) {
            let new = Tuple { local_port, ..old };
            connection.restart(local_port, self.first_syn(now, &new, &connection.options));
            self.table.remove(old);
            self.table.insert(new, TupleEntry::Open(handle), None);
        }
    }

    /// The options for an active open. The MSS is set when the SYN is sent.
    fn first_syn(&self, now: Instant, tuple: &Tuple, options: &Options) -> SynOptions {
        let isn = self.syns.isn(now, tuple, self.table.record(tuple));
        SynOptions {
            ecn: options.defaults.congestion.requests_ecn,
            ..self.syns.syn(now, tuple, isn, MIN_MSS)
        }
    }

    /// Says what to do with a segment. If it completes a handshake, `accept` gets the listener and
    /// the new connection: it makes the handle, and adds it to the listener's queue.
    ///
    /// A connection leaves the table only when it transmits. So if a SYN is dispatched to one that
    /// has not transmitted since it last got a segment, call [`Connection::transmit`] and then this
    /// again: the connection may have closed, which frees the tuple for the SYN.
    pub fn handle_segment(
        &mut self,
        now: Instant,
        incoming: &IncomingSegment<'_>,
        ip: &dyn Output,
        accept: impl FnOnce(&L, Connection) -> C,
    ) -> Dispatch<C> {
        let (path, header) = (incoming.path, &incoming.segment.header);
        self.counters.add(Counter::TcpInSegs, 1);
        // We have returned this segment to the switch, which has found no other listener.
        if incoming.destination_mac == SWITCH_MAC && ip.has_switch(&path) {
            return Dispatch::reset(incoming);
        }
        let completed = match self.table.get_mut(&path.tuple) {
            Some(TupleEntry::Open(connection)) => {
                return Dispatch::Connection(connection.clone());
            }
            None if !ip.is_for_us(&path, incoming.destination_mac) => return Dispatch::Done,
            // If the peer has started over, it resets this handshake when it sees the old SYN-ACK.
            Some(TupleEntry::HalfOpen(handshake, _)) if header.control == TcpControl::Syn => {
                handshake.on_duplicate_syn(header);
                let handshake = **handshake;
                return self.syn_ack(path, &handshake);
            }
            Some(TupleEntry::HalfOpen(handshake, _)) => {
                let handshake = **handshake;
                self.check_final_ack(incoming, handshake)
            }
            Some(&mut TupleEntry::Closed(record))
                if incoming.is_syn() && record.may_be_reopened_by(header) =>
            {
                return self.handle_syn(now, incoming, ip, Some(record));
            }
            Some(&mut TupleEntry::Closed(record)) if record.time_wait => {
                let ack = (self.table).answer_in_time_wait(path.tuple, record, &incoming.segment);
                let reply = |ack| Dispatch::Reply(path, ack, IpSettings::default());
                return ack.map_or(Dispatch::Done, reply);
            }
            _ if incoming.is_syn() => return self.handle_syn(now, incoming, ip, None),
            _ => self.check_cookie(now, incoming, ip),
        };
        match completed {
            Completion::Complete(mut handshake) => {
                // The route may not have been known when the SYN came.
                let limit = ip.mss(&path).map_or(u16::MAX, |mss| mss as u16);
                handshake.local.mss = handshake.local.mss.min(limit);
                self.establish(now, incoming, &handshake, accept)
            }
            Completion::Invalid => Dispatch::reset(incoming),
            Completion::ForOthers => Dispatch::return_to_switch(incoming, ip),
            Completion::Ignored => Dispatch::Done,
        }
    }

    /// A SYN for a closed port gets an RST. One for a full accept queue is dropped, to be retried.
    fn handle_syn(
        &mut self,
        now: Instant,
        incoming: &IncomingSegment<'_>,
        ip: &dyn Output,
        previous: Option<TimeWaitRecord>,
    ) -> Dispatch<C> {
        let (path, tuple) = (incoming.path, &incoming.path.tuple);
        let options = match self.listeners.find(&path) {
            None if self.is_for_others(&path, ip) => {
                return Dispatch::return_to_switch(incoming, ip);
            }
            None => return Dispatch::reset(incoming),
            Some(listener) if !listener.has_room() => return self.drop_at_listener(true),
            Some(listener) => listener.options(),
        };
        let remote = SynOptions::from_syn(&incoming.segment.header, tuple.local.is_ipv4());
        let uses_cookie = self.table.counts.half_open >= self.limits.backlog;
        let isn = match uses_cookie {
            true => self.cookies.make(now, tuple, &remote),
            false => self.syns.isn(now, tuple, previous),
        };
        let Some(mss) = ip.mss(&path) else {
            return Dispatch::Done;
        };
        let handshake = Handshake {
            local: SynOptions {
                ecn: options.defaults.congestion.accepts_ecn && !uses_cookie,
                ..self.syns.syn(now, tuple, isn, mss)
            },
            remote,
            timer: SynTimer::started(now),
        };
        self.counters
            .add(Counter::TcpExtSyncookiesSent, uses_cookie.into());
        match uses_cookie {
            true => self.table.remove(*tuple),
            false => self.insert_half_open(path, handshake),
        }
        self.syn_ack(path, &handshake)
    }

    fn drop_at_listener(&mut self, is_full: bool) -> Dispatch<C> {
        self.counters
            .add(Counter::TcpExtListenOverflows, is_full.into());
        self.counters.add(Counter::TcpExtListenDrops, 1);
        Dispatch::Done
    }

    fn insert_half_open(&mut self, Path { interface, tuple }: Path, handshake: Handshake) {
        let entry = TupleEntry::HalfOpen(Box::new(handshake), interface);
        self.table.insert(tuple, entry, handshake.timer.deadline());
    }

    /// The window and the IP settings come from the listener's options.
    fn syn_ack(&self, path: Path, handshake: &Handshake) -> Dispatch<C> {
        let listener = self.listeners.find(&path);
        let options = listener.map(Listener::options).unwrap_or_default();
        let window = options.receive_window(self.limits.max_window);
        Dispatch::Reply(path, handshake.syn_ack(window), options.ip)
    }

    /// Checks a segment in SYN-RECEIVED (RFC 9293 §3.10.7.4).
    fn check_final_ack(&mut self, incoming: &IncomingSegment, handshake: Handshake) -> Completion {
        let header = &incoming.segment.header;
        match (header.control, header.ack_number) {
            (TcpControl::Rst, _) if header.seq_number == handshake.remote.isn + 1 => {
                self.table.remove(incoming.path.tuple);
                self.counters.add(Counter::TcpAttemptFails, 1);
                Completion::Ignored
            }
            (TcpControl::Rst, _) | (_, None) => Completion::Ignored,
            (_, Some(ack)) if ack != handshake.local.isn + 1 => Completion::Invalid,
            _ if handshake.is_in_window(header.seq_number) => Completion::Complete(handshake),
            _ => Completion::Ignored,
        }
    }

    /// Checks whether a segment for an unknown tuple returns a SYN cookie.
    fn check_cookie(&mut self, now: Instant, ack: &IncomingSegment, ip: &dyn Output) -> Completion {
        let IncomingSegment { path, segment, .. } = ack;
        if self.is_for_others(path, ip) {
            return Completion::ForOthers;
        }
        if matches!(segment.header.control, TcpControl::Syn | TcpControl::Rst)
            || self.listeners.find(path).is_none()
        {
            return Completion::Invalid;
        }
        if let Some((isn, remote)) = self.cookies.check(now, &path.tuple, &segment.header)
            && let Some(mss) = ip.mss(path)
        {
            self.counters.add(Counter::TcpExtSyncookiesRecv, 1);
            return Completion::Complete(Handshake {
                local: self.syns.syn(now, &path.tuple, isn, mss),
                remote,
                timer: SynTimer::default(),
            });
        }
        // Only a stream's first segment matches the cookie. If that was lost, a later one must not
        // draw an RST before it is retransmitted.
        match segment.sequence_len() > 0 && self.cookies.are_in_use(now) {
            true => Completion::Ignored,
            false => Completion::Invalid,
        }
    }

    fn establish(
        &mut self,
        now: Instant,
        incoming: &IncomingSegment<'_>,
        handshake: &Handshake,
        accept: impl FnOnce(&L, Connection) -> C,
    ) -> Dispatch<C> {
        let path = incoming.path;
        let Some(listener) = self.listeners.find(&path) else {
            self.table.remove(path.tuple);
            return Dispatch::reset(incoming);
        };
        // If the accept queue or the budget is full, stay half-open until the peer sends data or
        // answers our next SYN-ACK.
        let account = match listener.has_room().then(|| Account::open(&self.memory)) {
            Some(Some(account)) => account,
            refused => return self.drop_at_listener(refused.is_none()),
        };
        self.counters.add(Counter::TcpPassiveOpens, 1);
        let options = listener.options();
        let connection =
            Connection::accept(now, incoming, &self.limits, account, options, handshake);
        let connection = accept(&listener.queue, connection);
        (self.table).insert(path.tuple, TupleEntry::Open(connection.clone()), None);
        Dispatch::Connection(connection)
    }
}

/// Whether a segment completes a passive open.
enum Completion {
    Complete(Handshake),
    /// It is answered with an RST.
    Invalid,
    /// It may be for a connection that we have handed over.
    ForOthers,
    Ignored,
}
