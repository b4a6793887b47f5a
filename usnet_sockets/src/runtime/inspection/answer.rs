//! Answers one question from `usnetctl`. It holds a table's lock for one small batch at a time, and no
//! lock while it sends.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use nix::errno::Errno;
use usnet_control::{MAX_REPORTED, Query, Report, SocketFilter, SocketState, SocketStatus};
use usnet_stack::tcp::TupleUse;
use usnet_sys::Seqpacket;

use super::rows;
use crate::runtime::stack::{SharedConnection, SharedStack};

/// How long `usnetctl` may take to ask, or to read one message.
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn serve(stack: &SharedStack, socket: &Seqpacket) -> io::Result<()> {
    socket.set_timeout(TIMEOUT)?;
    let answer = |filter| Answer {
        stack,
        socket,
        filter,
    };
    match socket.receive()?.0 {
        Query::Ping => {}
        Query::List(filter) => answer(filter).list()?,
        Query::Kill(filter) => answer(filter).kill()?,
    }
    socket.send(&Report::End)
}

struct Answer<'a> {
    stack: &'a SharedStack,
    socket: &'a Seqpacket,
    filter: SocketFilter,
}

impl Answer<'_> {
    /// Sends those of `rows` that match.
    fn send(&self, mut rows: Vec<SocketStatus>) -> io::Result<()> {
        rows.retain(|row| self.filter.matches(row));
        (rows.chunks(MAX_REPORTED)).try_for_each(|it| self.socket.send(&Report::Sockets(it.into())))
    }

    fn list(&self) -> io::Result<()> {
        self.list_ports(|from| {
            self.stack
                .listeners_from(from)
                .into_iter()
                .map(rows::listener)
                .collect()
        })?;
        self.list_ports(|from| {
            self.stack
                .udp
                .ports
                .read()
                .first_from(from)
                .map(rows::udp)
                .collect()
        })?;
        let is_bound =
            |it: &SocketState| matches!(it, SocketState::Listen | SocketState::Unconnected);
        if !self.filter.states.is_empty() && self.filter.states.iter().all(is_bound) {
            return Ok(());
        }
        self.list_tuples(None)
    }

    /// `next` returns the sockets of the lowest port that is at least its argument.
    fn list_ports(&self, next: impl Fn(u16) -> Vec<SocketStatus>) -> io::Result<()> {
        let mut from = Some(0);
        while let Some(port) = from {
            let rows = next(port);
            from = rows.first().and_then(|it| it.local.port().checked_add(1));
            self.send(rows)?;
        }
        Ok(())
    }

    fn kill(&self) -> io::Result<()> {
        let mut count = 0;
        let outcome = self.list_tuples(Some(&mut |shared| {
            self.stack.tcp.update(self.stack.now(), shared, |it| {
                it.connection.abort(Errno::ECONNABORTED)
            });
            count += 1;
        }));
        if count > 0 {
            tracing::warn!("`usnetctl kill` has aborted {count} connections");
        }
        outcome
    }

    /// Sends the matching entries of the TCP tables. With `kill`, it sends only connections, and then
    /// passes each to that: the program may exit as soon as one has ended.
    fn list_tuples(&self, mut kill: Option<&mut dyn FnMut(&SharedConnection)>) -> io::Result<()> {
        for shard in 0..self.stack.shards.len() {
            let (mut cursor, mut seen) = (usize::MAX, HashSet::new());
            while cursor > 0 {
                // `usnetctl` may have given up long ago, on a stopped service. Nothing is killed then.
                if self.socket.is_hung_up() {
                    return Err(io::ErrorKind::BrokenPipe.into());
                }
                let (page, now) = (
                    self.stack.tuples(shard, &mut cursor, MAX_REPORTED),
                    self.stack.now(),
                );
                let (mut rows, mut connections) = (Vec::new(), Vec::new());
                for (tuple, usage) in page.iter().filter(|it| seen.insert(it.0)) {
                    let without_socket = |state| (Some(SocketStatus::of_tuple(tuple, state)), None);
                    let (row, shared) = match usage {
                        TupleUse::HalfOpen => without_socket(SocketState::SynRecv),
                        TupleUse::TimeWait => without_socket(SocketState::TimeWait),
                        TupleUse::Connection(shared) => {
                            let info = shared.lock().connection.info(now);
                            (SocketStatus::of_connection(tuple, &info), Some(&**shared))
                        }
                    };
                    if let Some(row) = row.filter(|it| self.filter.matches(it))
                        && (kill.is_none() || shared.is_some())
                    {
                        rows.push(row);
                        connections.extend(shared);
                    }
                }
                self.socket.send(&Report::Sockets(rows))?;
                if let Some(kill) = &mut kill {
                    connections.into_iter().for_each(kill);
                }
            }
        }
        Ok(())
    }
}
