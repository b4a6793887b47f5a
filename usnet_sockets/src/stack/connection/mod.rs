//! One TCP connection: its segments, its deadlines and its end.

mod calls;
mod engine;
mod guard;

use std::panic::{self, AssertUnwindSafe};

use nix::errno::Errno;
use parking_lot::Mutex;
use smoltcp::socket::tcp::State;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};

use super::handshake::Handshake;
use super::segment::{self, MAX_HEADERS_LEN};
use super::wire::{Path, Wire};
pub(super) use engine::{Buffers, window_shift};
use engine::{Engine, Output};
use guard::Guard;

/// How long a connection waits for the peer before it is given up. The first two are Linux's.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(127);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(924);
/// After the program has dropped it, counted from the last new acknowledgement.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(120);
/// The most packets that a connection sends in one go, and how soon it may go on.
const MAX_BURST: usize = 64;
pub(super) const RETRY: Duration = Duration::from_millis(1);

/// The most payload to put in a segment, given both sides' MSS options (RFC 9293 §3.7.1).
pub(super) fn segment_size(ours: u16, theirs: Option<u16>) -> u16 {
    theirs
        .filter(|&mss| mss != 0)
        .unwrap_or(536)
        .min(ours)
        .max(48)
}

/// What must be remembered of a connection that has ended.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remains {
    pub(super) sent: TcpSeqNumber,
    pub(super) received: TcpSeqNumber,
    /// Whether we closed first, and must answer if the peer repeats its FIN.
    pub(super) time_wait: bool,
}

pub(super) struct Connection {
    /// Gone after a panic in it, and once nobody can read from it any more.
    engine: Option<Engine>,
    outlet: Outlet,
    /// One past the sequence number of the last byte that was written.
    written: TcpSeqNumber,
    /// Since when we have waited for the peer.
    waiting_since: Instant,
    synchronized: bool,
    peer_finished: bool,
    read_shut: bool,
    write_shut: bool,
    abandoned: bool,
    /// Reported once, as the kernel does.
    error: Option<Errno>,
    remains: Option<Remains>,
}

struct Outlet {
    path: Path,
    guard: Guard,
    mss: u16,
    /// Whether anything has gone to the wire since [`Connection::take_sent`].
    sent: bool,
}

/// An [`Outlet`] for the length of one call. Without a wire, packets only pass the guard.
struct Sending<'a>(&'a mut Outlet, Option<&'a Mutex<Wire>>, Instant);

impl Output for Sending<'_> {
    fn has_room(&mut self) -> bool {
        self.1
            .is_none_or(|wire| wire.lock().has_room(self.0.path.interface))
    }

    fn send<R>(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> R) -> R {
        let Self(
            Outlet {
                path,
                guard,
                mss,
                sent,
            },
            wire,
            now,
        ) = self;
        *sent = true;
        let fill = |packet: &mut [u8]| {
            let result = fill(packet);
            guard.outgoing(&mut TcpPacket::new_unchecked(
                &mut packet[segment::ip_header_len(&path.tuple)..],
            ));
            result
        };
        match wire {
            Some(wire) => wire.lock().send(*now, path, len, *mss, fill),
            None => fill(&mut [0; MAX_HEADERS_LEN][..len]),
        }
    }
}

impl Connection {
    fn new(mut engine: Engine, path: Path, start: TcpSeqNumber, mss: u16, now: Instant) -> Self {
        let guard = Guard::new(start, mss, engine.socket().recv_capacity());
        Self {
            engine: Some(engine),
            outlet: Outlet {
                path,
                guard,
                mss,
                sent: false,
            },
            written: start + 1,
            waiting_since: now,
            synchronized: false,
            peer_finished: false,
            read_shut: false,
            write_shut: false,
            abandoned: false,
            error: None,
            remains: None,
        }
    }

    /// A connection whose next [`Self::transmit`] sends a SYN.
    pub(super) fn dial(
        buffers: Buffers,
        path: Path,
        start: TcpSeqNumber,
        mss: u16,
        now: Instant,
    ) -> Self {
        Self::new(
            Engine::connect(buffers, &path.tuple, mss, now),
            path,
            start,
            mss,
            now,
        )
    }

    /// An established connection, made by playing a finished handshake to smoltcp.
    pub(super) fn accept(
        buffers: Buffers,
        path: Path,
        handshake: &Handshake,
        window_len: u16,
        now: Instant,
    ) -> Self {
        let engine = Engine::listen(buffers, &path.tuple, handshake.mss, now);
        let mut connection = Self::new(engine, path, handshake.our_start, handshake.mss, now);
        connection.play(now, &handshake.syn(), None);
        connection.contain(|engine, outlet| engine.transmit(now, &mut Sending(outlet, None, now)));
        let ack = segment::bare(
            TcpControl::None,
            handshake.peer_start + 1,
            Some(handshake.our_start + 1),
        );
        connection.play(now, &TcpRepr { window_len, ..ack }, None);
        connection
    }

    /// Runs smoltcp. If it panics, this connection is lost and nothing else is.
    fn contain<T>(&mut self, work: impl FnOnce(&mut Engine, &mut Outlet) -> T) -> Option<T> {
        let engine = self.engine.as_mut().filter(|_| self.remains.is_none())?;
        let result = panic::catch_unwind(AssertUnwindSafe(|| work(engine, &mut self.outlet)));
        if result.is_err() {
            self.engine = None;
            self.fail(Errno::ECONNABORTED);
        }
        result.ok()
    }

    /// Takes an IP packet from the peer. `segment` is its header, parsed.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        segment: &TcpRepr<'_>,
        packet: &mut [u8],
        wire: &Mutex<Wire>,
    ) {
        let start = segment::ip_header_len(&self.outlet.path.tuple);
        let mut tcp = TcpPacket::new_unchecked(&mut packet[start..]);
        let len = tcp.payload_mut().len();
        if segment.control == TcpControl::Syn && !self.synchronized {
            // smoltcp must not count in segments longer than our own link takes.
            let (tuple, mss) = (
                self.outlet.path.tuple,
                segment_size(self.outlet.mss, segment.max_seg_size),
            );
            self.play(
                now,
                &TcpRepr {
                    max_seg_size: Some(mss),
                    ..*segment
                },
                Some(wire),
            );
            if self.state() != State::SynSent {
                self.outlet.mss = mss;
                self.contain(|engine, _| engine.set_mss(&tuple, mss, now));
            }
        } else if segment.control == TcpControl::Fin && len > 0 {
            // smoltcp honours a FIN even when it had no room for all the data before it.
            tcp.set_fin(false);
            self.feed(now, packet, Some(wire));
            self.play(
                now,
                &TcpRepr {
                    seq_number: segment.seq_number + len,
                    ..*segment
                },
                Some(wire),
            );
        } else {
            self.feed(now, packet, Some(wire));
        }
    }

    /// Feeds smoltcp a segment of our making, as if from the peer.
    fn play(&mut self, now: Instant, segment: &TcpRepr<'_>, wire: Option<&Mutex<Wire>>) {
        let segment = TcpRepr {
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
            ..*segment
        };
        let from_peer = self.outlet.path.tuple.reversed();
        self.feed(
            now,
            segment::write(&from_peer, &segment, &mut [0; MAX_HEADERS_LEN]),
            wire,
        );
    }

    fn feed(&mut self, now: Instant, packet: &mut [u8], wire: Option<&Mutex<Wire>>) {
        let state = self.state();
        let Outlet { path, guard, .. } = &mut self.outlet;
        let (before, was_synchronized) = (guard.acknowledged, self.synchronized);
        let mut tcp = TcpPacket::new_unchecked(&mut packet[segment::ip_header_len(&path.tuple)..]);
        let reset = tcp.rst();
        if !guard.incoming(&mut tcp, state) {
            return;
        }
        if guard.acknowledged != before || (self.synchronized && !self.abandoned) {
            self.waiting_since = now;
        }
        self.contain(|engine, outlet| engine.receive(now, packet, &mut Sending(outlet, wire, now)));
        match self.state() {
            _ if self.remains.is_some() => {}
            State::Listen | State::SynSent | State::SynReceived => {}
            State::Established | State::FinWait1 | State::FinWait2 => self.synchronized = true,
            State::Closed if !self.synchronized => self.fail(Errno::ECONNREFUSED),
            State::Closed if reset && !self.peer_finished => self.fail(Errno::ECONNRESET),
            State::Closed => self.end(false),
            _ => (self.synchronized, self.peer_finished) = (true, true),
        }
        if self.synchronized && !was_synchronized {
            // Nothing is written before the SYN is acknowledged.
            self.outlet.guard.acknowledged = self.written;
        }
    }

    fn state(&mut self) -> State {
        self.engine
            .as_mut()
            .map_or(State::Closed, |engine| engine.socket().state())
    }

    /// Sends what is due.
    pub(super) fn transmit(&mut self, now: Instant, wire: &Mutex<Wire>) {
        if self.abandoned && (self.unread() > 0 || !self.synchronized) {
            // Nobody will read it, and the peer must not think otherwise (RFC 1122 §4.2.2.13).
            return self.abort(now, Errno::ECONNRESET, wire);
        }
        if self.give_up_at().is_some_and(|deadline| now >= deadline) {
            return self.abort(now, Errno::ETIMEDOUT, wire);
        }
        let (closing, written) = (self.write_shut, self.written);
        self.contain(|engine, outlet| {
            for _ in 0..MAX_BURST {
                // Not before all data is out: in LAST-ACK smoltcp ignores window updates.
                if closing && outlet.guard.sent >= written {
                    engine.socket().close();
                }
                if !engine.transmit(now, &mut Sending(outlet, Some(wire), now)) {
                    break;
                }
            }
        });
        // smoltcp's own TIME-WAIT would discard unread data when it ends, so it never gets to.
        // Once the last acknowledgement is out, that end is its only deadline.
        if self.state() == State::TimeWait
            && self.contain(|engine, _| engine.deadline(now) > Some(now + Duration::from_secs(1)))
                == Some(true)
        {
            self.end(true);
        }
    }

    fn give_up_at(&mut self) -> Option<Instant> {
        let unacknowledged =
            self.outlet.guard.acknowledged < self.written.max(self.outlet.guard.sent);
        let patience = match self.state() {
            _ if self.remains.is_some() => return None,
            _ if !self.synchronized => CONNECT_TIMEOUT,
            _ if self.abandoned => ORPHAN_TIMEOUT,
            _ if unacknowledged => SILENCE_TIMEOUT,
            _ => return None,
        };
        Some(self.waiting_since + patience)
    }

    /// When [`Self::transmit`] has something to do next.
    pub(super) fn deadline(&mut self, now: Instant) -> Option<Instant> {
        let smoltcp = self.contain(|engine, _| engine.deadline(now)).flatten();
        smoltcp
            .into_iter()
            .chain(self.give_up_at())
            .min()
            .map(|deadline| deadline.max(now + RETRY))
    }

    fn end(&mut self, time_wait: bool) {
        let Guard { sent, received, .. } = self.outlet.guard;
        self.remains.get_or_insert(Remains {
            sent,
            received,
            time_wait,
        });
    }

    /// Ends the connection without a word to the peer.
    pub(super) fn fail(&mut self, error: Errno) {
        if self.remains.is_none() {
            self.error = Some(error);
            self.end(false);
        }
    }

    /// Ends the connection, and tells the peer.
    pub(super) fn abort(&mut self, now: Instant, error: Errno, wire: &Mutex<Wire>) {
        if self.remains.is_none() && self.synchronized {
            let Guard { sent, received, .. } = self.outlet.guard;
            wire.lock().send_segment(
                now,
                &self.outlet.path,
                &segment::bare(TcpControl::Rst, sent, Some(received)),
            );
            self.outlet.sent = true;
        }
        self.fail(error);
    }

    /// Whether the wire may need a flush on this connection's account.
    pub(super) fn take_sent(&mut self) -> bool {
        std::mem::take(&mut self.outlet.sent)
    }

    /// `Some` once the connection has ended. Data may still be waiting to be read.
    pub(super) fn remains(&self) -> Option<Remains> {
        self.remains
    }

    /// The buffers, once nobody has a use for them.
    pub(super) fn take_buffers(&mut self) -> Option<Buffers> {
        self.engine
            .take_if(|_| self.abandoned && self.remains.is_some())
            .map(Engine::into_buffers)
    }
}
