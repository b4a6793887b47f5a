//! The calls that a program makes on a connection. None of them waits.

use std::io;
use std::net::Shutdown;
use std::task::Poll;
use std::time::Duration;

use nix::errno::Errno;
use smoltcp::time::Instant;

use super::connection::Connection;
use super::{Socket, Stack};
use crate::events::Events;
use crate::options::Options;

impl Stack {
    /// Shows `take` each piece of what has arrived, for as long as it takes all of one.
    pub(crate) fn read(
        &self,
        now: Instant,
        socket: &Socket,
        take: &mut dyn FnMut(&[u8]) -> usize,
    ) -> Poll<io::Result<usize>> {
        // Finding nothing changes nothing.
        if !socket.state.lock().connection.may_read() {
            return Poll::Pending;
        }
        self.operate(now, socket, |state| state.connection.read(take))
    }

    pub(crate) fn peek(
        &self,
        now: Instant,
        socket: &Socket,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.operate(now, socket, |state| state.connection.peek(buffer))
    }

    /// Takes as much of `parts` as there is room for. If this `resumes` a write and the connection
    /// has failed meanwhile, it takes nothing, and the error stays for later.
    pub(crate) fn write<'a>(
        &self,
        now: Instant,
        socket: &Socket,
        parts: impl Iterator<Item = &'a [u8]>,
        resumes: bool,
    ) -> Poll<io::Result<usize>> {
        self.writing(now, socket, |connection| {
            match resumes && !connection.is_open_for_writing() {
                true => Poll::Ready(Ok(0)),
                false => connection.write(parts),
            }
        })
    }

    /// Lends `fill` a free piece of the send buffer, and takes as many bytes as it returns.
    pub(crate) fn write_in_place(
        &self,
        now: Instant,
        socket: &Socket,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Poll<io::Result<usize>> {
        self.writing(now, socket, |connection| connection.write_in_place(fill))
    }

    fn writing<T>(
        &self,
        now: Instant,
        socket: &Socket,
        write: impl FnOnce(&mut Connection) -> Poll<T>,
    ) -> Poll<T> {
        self.operate(now, socket, |state| {
            let outcome = write(&mut state.connection);
            // What is sent next may make room, and no waiter would have seen it lacking.
            if outcome.is_pending() {
                state.waiters.expect(Events::WRITABLE);
            }
            outcome
        })
    }

    pub(crate) fn suppress(&self, now: Instant, socket: &Socket, events: Events, suppressed: bool) {
        self.operate(now, socket, |state| {
            state.waiters.suppress(events, suppressed)
        });
    }

    /// Whether acknowledgements go out at once, after `change` if there is one.
    pub(crate) fn quick_ack(&self, now: Instant, socket: &Socket, change: Option<bool>) -> bool {
        self.operate(now, socket, |state| state.connection.quick_ack(change))
    }

    pub(crate) fn shutdown(&self, now: Instant, socket: &Socket, how: Shutdown) -> io::Result<()> {
        self.operate(now, socket, |state| state.connection.shutdown(how))
    }

    /// The program has no more use for the socket. Returns how long it wants to linger.
    pub(crate) fn close(&self, now: Instant, socket: &Socket) -> Option<Duration> {
        self.operate(now, socket, |state| {
            state.connection.close(now);
            state.connection.options.linger
        })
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

    /// Ends a connection at once, and tells the peer.
    pub(crate) fn reset(&self, now: Instant, socket: &Socket) {
        self.operate(now, socket, |state| {
            state.connection.abort(Errno::ECONNRESET);
            state.connection.close(now);
        });
    }
}
