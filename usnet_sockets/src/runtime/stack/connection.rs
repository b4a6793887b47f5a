//! A connection behind its own lock: its beginning, and what follows each change to it.

use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use nix::errno::Errno;
use parking_lot::Mutex;
use smoltcp::time::{Duration, Instant};
use usnet_packet::Tuple;

use super::connection::{Connection, Egress};
use super::handshake::SynOptions;
use super::memory::{Account, SHRINK_INTERVAL};
use super::segment::Position;
use super::table::{Entry, Kind};
use super::wakeups::{Waiters, Wakeups};
use super::{Path, Stack};
use crate::events::{Events, Key, Waiter};
use crate::options::{Marks, Options};

/// How long an ended connection is remembered: Linux's `TCP_TIMEWAIT_LEN`.
const REMEMBER: Duration = Duration::from_secs(60);
/// The most that are on a shard. Any more are forgotten at once, as in Linux.
const MAX_REMEMBERED: usize = 65_536;

pub(crate) struct Socket {
    pub(crate) path: Path,
    pub(super) dialled: bool,
    /// Set by the first of its end and a claim of its own. It is not behind the lock, which the
    /// program may hold while it drops a listener.
    is_spoken_for: AtomicBool,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) connection: Connection,
    pub(super) waiters: Waiters,
    /// When the table will look at it next. A later deadline leaves the table alone.
    pub(super) timer: Option<Instant>,
    /// Whether it is in line for a full queue.
    pub(super) blocked: bool,
    in_table: bool,
    /// How much had arrived when the waiters were last told.
    received: Position,
}

impl Socket {
    pub(super) fn new(path: Path, connection: Connection, dialled: bool) -> Arc<Self> {
        let state = State {
            connection,
            waiters: Waiters::default(),
            timer: None,
            blocked: false,
            in_table: true,
            received: 0,
        };
        Arc::new(Self {
            path,
            dialled,
            is_spoken_for: AtomicBool::new(false),
            state: Mutex::new(state),
        })
    }

    /// Has [`Stack::take_ended_claimants`] report its end. `false` if it has ended, or is reported
    /// already.
    pub(crate) fn report_end(&self) -> bool {
        !self.is_spoken_for.swap(true, Ordering::SeqCst)
    }

    /// Ready once the handshake has succeeded or failed.
    pub(crate) fn poll_connected(&self) -> Poll<io::Result<()>> {
        self.state.lock().connection.poll_connected()
    }

    /// Whether it is established, and has not ended.
    pub(crate) fn is_open(&self) -> bool {
        self.state.lock().connection.is_open()
    }

    pub(crate) fn options(&self) -> Options {
        self.state.lock().connection.options
    }

    pub(crate) fn take_error(&self) -> Option<io::Error> {
        self.state.lock().connection.take_error()
    }

    pub(crate) fn watch(&self, waiter: Waiter<'_>) -> Events {
        let mut state = self.state.lock();
        let events = state.connection.events();
        state.waiters.watch(events, waiter)
    }

    pub(crate) fn unwatch(&self, key: Key) {
        let _forgotten = self.state.lock().waiters.forget(key);
    }
}

impl Stack {
    /// Starts a connection along `path` from one of `ports`. `None` if each of them has one to that
    /// peer already, or has had one of late and `reuse` is not allowed.
    pub(crate) fn connect(
        &self,
        now: Instant,
        mut path: Path,
        ports: &[u16],
        reuse: bool,
        options: Options,
    ) -> io::Result<Option<Arc<Socket>>> {
        let mss = self.first().wire.lock().mss(&path).ok_or(Errno::ENETDOWN)?;
        let account = Account::open(&self.memory).ok_or(Errno::ENOBUFS)?;
        // An unused tuple if there is one, and otherwise that of a connection that has ended.
        let draw = self
            .secret
            .hash_one(self.dials.fetch_add(1, Ordering::Relaxed));
        let (early, late) = ports.split_at(draw as usize % ports.len().max(1));
        let tuples = late.iter().chain(early).map(|&local_port| Tuple {
            local_port,
            ..path.tuple
        });
        let take = |tuple, may_reuse| {
            let table = self.shard_of(&tuple).table.lock();
            match table.get(&tuple) {
                None => Some((tuple, None, table)),
                Some(&Entry::Ended(record)) if may_reuse => Some((tuple, Some(record), table)),
                Some(_) => None,
            }
        };
        let found = (tuples.clone().find_map(|tuple| take(tuple, false)))
            .or_else(|| tuples.filter(|_| reuse).find_map(|tuple| take(tuple, true)));
        let Some((tuple, record, mut table)) = found else {
            return Ok(None);
        };
        path.tuple = tuple;
        let start = self.first_sequence_number(now, &tuple, record);
        let timestamp = self.first_timestamp(now, &tuple);
        let local = SynOptions::local(start, timestamp, mss, self.limits.max_window);
        let socket = Socket::new(
            path,
            Connection::connect(now, account, options, local),
            true,
        );
        table.insert(tuple, Entry::Open(Arc::clone(&socket)), None);
        drop(table);
        self.operate(now, &socket, |_| ());
        Ok(Some(socket))
    }

    pub(super) fn egress<'a>(&'a self, now: Instant, path: &'a Path) -> Egress<'a> {
        Egress {
            now,
            wire: &self.shard_of(&path.tuple).wire,
            path,
            max_window: self.limits.max_window,
            has_lazy_timers: self.limits.has_lazy_timers,
            marks: Marks::default(),
            sent: false,
            blocked: false,
        }
    }

    /// Changes a socket, and sends what follows from that on the caller's own thread.
    pub(super) fn operate<T>(
        &self,
        now: Instant,
        socket: &Socket,
        change: impl FnOnce(&mut State) -> T,
    ) -> T {
        let mut wakeups = Wakeups::default();
        let mut state = socket.state.lock();
        let result = change(&mut state);
        let sent = self.settle(now, socket, &mut state, &mut wakeups);
        drop(state);
        if sent {
            self.shard_of(&socket.path.tuple).flush(now, &mut wakeups);
        }
        result
    }

    /// Sends what is due, then brings the socket's timer, table entry and waiters up to date. Returns
    /// whether the wire needs a flush.
    pub(super) fn settle(
        &self,
        now: Instant,
        socket: &Socket,
        state: &mut State,
        wakeups: &mut Wakeups,
    ) -> bool {
        let (tuple, mut egress) = (socket.path.tuple, self.egress(now, &socket.path));
        let shard = self.shard_of(&tuple);
        state.connection.transmit(&mut egress);
        if egress.blocked && !std::mem::replace(&mut state.blocked, true) {
            shard.wire.lock().block(&socket.path);
        }
        if let Some(deadline) = state.connection.deadline()
            && state.timer.is_none_or(|timer| deadline < timer)
        {
            state.timer = Some(deadline);
            shard.table.lock().schedule(tuple, deadline);
            shard.wake_driver_by(deadline, wakeups);
        }
        if let Some(record) = state.connection.time_wait_record()
            && std::mem::take(&mut state.in_table)
        {
            let mut table = shard.table.lock();
            // A peer in TIME-WAIT takes our next SYN only if its sequence number is higher.
            if (record.time_wait || socket.dialled) && table.count(Kind::Ended) < MAX_REMEMBERED {
                // On a whole second, so that one wake-up forgets many.
                let expires = Instant::from_secs((now + REMEMBER).secs() + 1);
                table.insert(tuple, Entry::Ended(record), Some(expires));
                shard.wake_driver_by(expires, wakeups);
            } else {
                table.remove(tuple);
            }
            if socket.is_spoken_for.swap(true, Ordering::SeqCst) {
                self.ended_claimants.lock().push(socket.path);
                wakeups.add(&self.first().driver);
            }
        }
        if let Some(received) = state.connection.rcv_nxt()
            && std::mem::replace(&mut state.received, received) != received
        {
            state.waiters.expect(Events::READABLE);
        }
        if !state.waiters.is_empty() {
            state.waiters.tell(state.connection.events(), wakeups);
        }
        if self.memory.needs_trim() {
            self.first().wake_driver_by(now + SHRINK_INTERVAL, wakeups);
        }
        egress.sent || egress.blocked
    }
}
