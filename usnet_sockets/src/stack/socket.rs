//! A connection behind its own lock, and the calls that a program makes on it.

use std::hash::BuildHasher;
use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};

use nix::errno::Errno;
use parking_lot::Mutex;
use smoltcp::time::{Duration, Instant};
use usnet_devices::packet::Tuple;

use super::connection::{Connection, Milestone, Options, Outlet};
use super::handshake::Offer;
use super::memory::LEASE;
use super::table::{Entry, Kind};
use super::wakeups::{Waiters, Wakeups};
use super::{Path, Stack};

/// How long an ended connection is remembered: Linux's `TCP_TIMEWAIT_LEN`.
const REMEMBER: Duration = Duration::from_secs(60);
/// The most that are. Any more are forgotten at once, as in Linux.
const MAX_REMEMBERED: usize = 65_536;

pub(crate) struct Socket {
    pub(crate) path: Path,
    dialled: bool,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) connection: Connection,
    readers: Waiters,
    writers: Waiters,
    /// When the table will look at it next. A later deadline leaves the table alone.
    pub(super) timer: Option<Instant>,
    /// Whether it is in line for a full queue.
    pub(super) blocked: bool,
    in_table: bool,
    outlives_listener: bool,
}

impl Socket {
    pub(super) fn new(path: Path, connection: Connection, dialled: bool) -> Arc<Self> {
        let state = State {
            connection,
            readers: Waiters::default(),
            writers: Waiters::default(),
            timer: None,
            blocked: false,
            in_table: true,
            outlives_listener: false,
        };
        Arc::new(Self {
            path,
            dialled,
            state: Mutex::new(state),
        })
    }

    /// Notes that its listener is gone. `false` if it has ended, or was noted before.
    pub(super) fn survive(&self) -> bool {
        let mut state = self.state.lock();
        state.in_table && !self.dialled && !std::mem::replace(&mut state.outlives_listener, true)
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
    ) -> io::Result<Option<Arc<Socket>>> {
        let mss = self.wire.lock().mss(&path).ok_or(Errno::ENETDOWN)?;
        let account = self.memory.admit().ok_or(Errno::ENOBUFS)?;
        let mut table = self.table.lock();
        // An unused tuple if there is one, and otherwise that of a connection that has ended.
        let draw = self
            .secret
            .hash_one(self.dials.fetch_add(1, Ordering::Relaxed));
        let (early, late) = ports.split_at(draw as usize % ports.len().max(1));
        let tuples = late.iter().chain(early).map(|&local_port| Tuple {
            local_port,
            ..path.tuple
        });
        let ended = |tuple| match table.get(&tuple) {
            Some(Entry::Ended(remains)) if reuse => Some((tuple, Some(*remains))),
            _ => None,
        };
        let unused = tuples
            .clone()
            .find(|tuple| table.get(tuple).is_none())
            .map(|tuple| (tuple, None));
        let Some((tuple, remains)) = unused.or_else(|| tuples.clone().find_map(ended)) else {
            return Ok(None);
        };
        path.tuple = tuple;
        let start = self.first_sequence_number(now, &tuple, remains);
        let ours = Offer::ours(start, mss, self.limits.max_window);
        let socket = Socket::new(path, Connection::dial(now, account, ours), true);
        table.insert(tuple, Entry::Open(Arc::clone(&socket)), None);
        drop(table);
        self.operate(now, &socket, |_| ());
        Ok(Some(socket))
    }

    pub(crate) fn poll_connected(&self, socket: &Socket, waker: &Waker) -> Poll<io::Result<()>> {
        let mut state = socket.state.lock();
        let result = state.connection.poll_connected();
        register(result, &mut state.writers, waker)
    }

    pub(crate) fn poll_read(
        &self,
        now: Instant,
        socket: &Socket,
        buffer: &mut [u8],
        waker: &Waker,
    ) -> Poll<io::Result<usize>> {
        self.operate(now, socket, |state| {
            register(state.connection.read(buffer), &mut state.readers, waker)
        })
    }

    /// Writes `bytes` from `written` on, and advances that. Ready once all are taken, or once the
    /// connection has failed: then with what was taken, if anything, and the error stays for later.
    pub(crate) fn poll_write_all(
        &self,
        now: Instant,
        socket: &Socket,
        bytes: &[u8],
        written: &mut usize,
        waker: &Waker,
    ) -> Poll<io::Result<usize>> {
        self.operate(now, socket, |state| {
            if *written == 0 || state.connection.is_open_for_writing() {
                *written += state.connection.write(&bytes[*written..])?;
                if *written < bytes.len() {
                    return register(Poll::Pending, &mut state.writers, waker);
                }
            }
            Poll::Ready(Ok(*written))
        })
    }

    pub(crate) fn shutdown(&self, now: Instant, socket: &Socket, how: Shutdown) -> io::Result<()> {
        self.operate(now, socket, |state| state.connection.shutdown(how))
    }

    /// The program has no more use for the socket.
    pub(crate) fn close(&self, now: Instant, socket: &Socket) {
        self.operate(now, socket, |state| state.connection.abandon(now));
    }

    /// Reads or changes the socket's options.
    pub(crate) fn configure<T>(
        &self,
        now: Instant,
        socket: &Socket,
        change: impl FnOnce(&mut Options) -> T,
    ) -> T {
        self.operate(now, socket, |state| change(&mut state.connection.options))
    }

    /// Ready once the peer has confirmed that much of a closed socket's stream, or never will.
    pub(crate) fn poll_past(
        &self,
        socket: &Socket,
        milestone: Milestone,
        waker: &Waker,
    ) -> Poll<()> {
        let mut state = socket.state.lock();
        if state.connection.is_past(milestone) {
            return Poll::Ready(());
        }
        register(Poll::Pending, &mut state.writers, waker)
    }

    /// Ends a connection at once, and tells the peer.
    pub(crate) fn reset(&self, now: Instant, socket: &Socket) {
        self.operate(now, socket, |state| {
            state.connection.abort(Errno::ECONNRESET);
            state.connection.abandon(now);
        });
    }

    pub(super) fn outlet<'a>(&'a self, now: Instant, path: &'a Path) -> Outlet<'a> {
        Outlet {
            now,
            wire: &self.wire,
            path,
            max_window: self.limits.max_window,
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
            self.flush(now, &mut wakeups);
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
        let (tuple, mut outlet) = (socket.path.tuple, self.outlet(now, &socket.path));
        state.connection.transmit(&mut outlet);
        if outlet.blocked && !std::mem::replace(&mut state.blocked, true) {
            self.wire.lock().block(&socket.path);
        }
        if let Some(deadline) = state.connection.deadline()
            && state.timer.is_none_or(|timer| deadline < timer)
        {
            state.timer = Some(deadline);
            self.table.lock().schedule(tuple, deadline);
            self.wake_driver_by(deadline, wakeups);
        }
        if let Some(remains) = state.connection.remains()
            && std::mem::take(&mut state.in_table)
        {
            let mut table = self.table.lock();
            // A peer in TIME-WAIT takes our next SYN only if its sequence number is higher.
            if (remains.time_wait || socket.dialled) && table.count(Kind::Ended) < MAX_REMEMBERED {
                // On a whole second, so that one wake-up forgets many.
                let expires = Instant::from_secs((now + REMEMBER).secs() + 1);
                table.insert(tuple, Entry::Ended(remains), Some(expires));
                self.wake_driver_by(expires, wakeups);
            } else {
                table.remove(tuple);
            }
            if state.outlives_listener {
                self.ended_survivors.lock().push(socket.path);
                wakeups.add_one(&self.driver);
            }
        }
        if !state.readers.is_empty() && state.connection.is_readable() {
            wakeups.add(&mut state.readers);
        }
        if !state.writers.is_empty() && state.connection.is_writable() {
            wakeups.add(&mut state.writers);
        }
        if self.memory.is_trim_owed() {
            self.wake_driver_by(now + LEASE, wakeups);
        }
        outlet.sent || outlet.blocked
    }
}

fn register<T>(result: Poll<T>, waiters: &mut Waiters, waker: &Waker) -> Poll<T> {
    if result.is_pending() {
        waiters.add(waker);
    }
    result
}
