//! A connection behind its own lock, and the calls that a program makes on it.

use std::hash::BuildHasher;
use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::task::{Poll, Waker};

use nix::errno::Errno;
use parking_lot::Mutex;
use smoltcp::time::{Duration, Instant};
use usnet_devices::packet::Tuple;

use super::connection::Connection;
use super::table::{Entry, Kind};
use super::wakeups::{Waiters, Wakeups};
use super::{Path, Stack};

/// How long an ended connection is remembered: Linux's `TCP_TIMEWAIT_LEN`.
const REMEMBER: Duration = Duration::from_secs(60);
/// The most buffers that are kept, warm, for the next connections.
const MAX_SPARE_BUFFERS: usize = 128;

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
    /// peer already.
    pub(crate) fn connect(
        &self,
        now: Instant,
        mut path: Path,
        ports: &[u16],
    ) -> io::Result<Option<Arc<Socket>>> {
        let mss = self.wire.lock().mss(&path).ok_or(Errno::ENETDOWN)?;
        let mut table = self.table.lock();
        if !table.has_room(Kind::Open) {
            return Err(Errno::ENOBUFS.into());
        }
        // An unused tuple if there is one, and otherwise that of a connection that has ended.
        let (early, late) =
            ports.split_at(self.secret.hash_one(now.total_micros()) as usize % (ports.len() + 1));
        let tuples = late.iter().chain(early).map(|&local_port| Tuple {
            local_port,
            ..path.tuple
        });
        let ended = |tuple| match table.get(&tuple) {
            Some(Entry::Ended(remains)) => Some((tuple, Some(*remains))),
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
        let socket = Socket::new(
            path,
            Connection::dial(self.take_buffers(), path, start, mss, now),
            true,
        );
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
                *written += state.connection.write(now, &bytes[*written..])?;
                if *written < bytes.len() {
                    return register(Poll::Pending, &mut state.writers, waker);
                }
            }
            Poll::Ready(Ok(*written))
        })
    }

    pub(crate) fn shutdown(&self, now: Instant, socket: &Socket, how: Shutdown) -> io::Result<()> {
        self.operate(now, socket, |state| state.connection.shutdown(now, how))
    }

    /// The program has no more use for the socket.
    pub(crate) fn close(&self, now: Instant, socket: &Socket) {
        self.operate(now, socket, |state| state.connection.abandon(now));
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
        self.settle(now, socket, &mut state, &mut wakeups);
        let sent = state.connection.take_sent();
        drop(state);
        if sent {
            self.flush(now, &mut wakeups);
        }
        result
    }

    /// Sends what is due, then brings the socket's timer, table entry and waiters up to date.
    pub(super) fn settle(
        &self,
        now: Instant,
        socket: &Socket,
        state: &mut State,
        wakeups: &mut Wakeups,
    ) {
        let tuple = socket.path.tuple;
        state.connection.transmit(now, &self.wire);
        if let Some(deadline) = state.connection.deadline(now)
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
            if (remains.time_wait || socket.dialled) && table.has_room(Kind::Ended) {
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
        if let Some(buffers) = state.connection.take_buffers() {
            let mut spare = self.spare_buffers.lock();
            if spare.len() < MAX_SPARE_BUFFERS {
                spare.push(buffers);
            }
        }
    }
}

fn register<T>(result: Poll<T>, waiters: &mut Waiters, waker: &Waker) -> Poll<T> {
    if result.is_pending() {
        waiters.add(waker);
    }
    result
}
