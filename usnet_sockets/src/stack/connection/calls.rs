//! What the program does to a connection, with the results that a kernel socket would give.

use std::io;
use std::net::Shutdown;
use std::task::Poll;
use std::time::Duration;

use nix::errno::Errno;
use smoltcp::time::Instant;

use super::stream::Stream;
use super::{Connection, Phase};
use crate::events::Events;
use crate::stack::memory::Account;
use crate::stack::segment::Position;

impl Connection {
    /// As Linux's `tcp_poll`, and how far the peer has confirmed our stream.
    pub(in crate::stack) fn events(&self) -> Events {
        match &self.phase {
            Phase::Dialling(_) => Events::NONE,
            Phase::Open(stream) => {
                let read_closed = self.peer_finished || stream.read_shut;
                Events::READABLE.when(read_closed || stream.engine.unread() > 0)
                    | Events::READ_CLOSED.when(read_closed)
                    | Events::WRITABLE.when(stream.write_shut || stream.wants_more())
                    | Events::HANGUP.when(read_closed && stream.write_shut)
                    | Events::DELIVERED.when(stream.is_delivered())
                    | Events::FINISHED.when(stream.is_fin_acknowledged())
            }
            Phase::Ended(..) => Events::ENDED | Events::ERROR.when(self.error.is_some()),
        }
    }

    /// How far the peer's stream has come.
    pub(in crate::stack) fn received(&self) -> Option<Position> {
        self.stream().map(|stream| stream.engine.next())
    }

    pub(in crate::stack) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open(_))
    }

    pub(in crate::stack) fn poll_connected(&mut self) -> Poll<io::Result<()>> {
        match self.error {
            _ if self.was_established => Poll::Ready(Ok(())),
            Some(error) => Poll::Ready(Err(error.into())),
            None => Poll::Pending,
        }
    }

    /// As `SO_ERROR`: what has ended the connection, or else a soft error that it has outlived.
    pub(in crate::stack) fn take_error(&mut self) -> Option<io::Error> {
        let error = match &mut self.phase {
            Phase::Open(stream) => stream.take_soft_error(),
            _ => self.error.take(),
        };
        error.map(Into::into)
    }

    /// `false` only where a read would be pending.
    pub(in crate::stack) fn may_read(&self) -> bool {
        match &self.phase {
            Phase::Open(stream) => {
                self.peer_finished || stream.read_shut || stream.engine.unread() > 0
            }
            _ => true,
        }
    }

    /// Lets `reader` at the stream if that has unread bytes. At its end the result is 0.
    fn reading(&mut self, reader: impl FnOnce(&mut Stream) -> usize) -> Poll<io::Result<usize>> {
        let read = self.contain(|this| match &mut this.phase {
            Phase::Open(stream) | Phase::Ended(_, Some(stream)) if stream.engine.unread() > 0 => {
                Some(reader(stream))
            }
            _ => None,
        });
        match (read.flatten(), &self.phase) {
            (Some(len), _) => Poll::Ready(Ok(len)),
            _ if self.peer_finished => Poll::Ready(Ok(0)),
            (_, Phase::Open(stream)) if stream.read_shut => Poll::Ready(Ok(0)),
            (_, Phase::Ended(..)) => Poll::Ready(self.take_error().map_or(Ok(0), Err)),
            _ => Poll::Pending,
        }
    }

    /// Shows `take` each piece of what has arrived, for as long as it takes all of one.
    pub(in crate::stack) fn read(
        &mut self,
        take: &mut dyn FnMut(&[u8]) -> usize,
    ) -> Poll<io::Result<usize>> {
        self.reading(|stream| stream.read(take))
    }

    pub(in crate::stack) fn peek(&mut self, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.reading(|stream| stream.engine.peek(buffer))
    }

    pub(in crate::stack) fn is_open_for_writing(&self) -> bool {
        matches!(&self.phase, Phase::Open(stream) if !stream.write_shut)
    }

    /// Lets `writer` at the stream if that may be written to. It says `None` if there is no room.
    fn writing(
        &mut self,
        writer: impl FnOnce(&mut Stream, &Account) -> Option<usize>,
    ) -> Poll<io::Result<usize>> {
        let written = self.contain(|this| match &mut this.phase {
            Phase::Dialling(_) => Some(None),
            Phase::Open(stream) if !stream.write_shut => Some(writer(stream, &this.account)),
            _ => None,
        });
        match written.flatten() {
            Some(Some(len)) => Poll::Ready(Ok(len)),
            Some(None) => Poll::Pending,
            None => Poll::Ready(Err(self.error.take().unwrap_or(Errno::EPIPE).into())),
        }
    }

    /// Takes as much of `parts` as there is room for.
    pub(in crate::stack) fn write<'a>(
        &mut self,
        parts: impl Iterator<Item = &'a [u8]>,
    ) -> Poll<io::Result<usize>> {
        self.writing(|stream, account| {
            let mut written = 0;
            for part in parts {
                let len = stream.write(account, part);
                written += len;
                if len < part.len() {
                    return (written > 0).then_some(written);
                }
            }
            Some(written)
        })
    }

    /// Lends `fill` a free piece of the send buffer, and takes as many bytes as it returns.
    pub(in crate::stack) fn write_in_place(
        &mut self,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Poll<io::Result<usize>> {
        self.writing(|stream, account| stream.write_in_place(account, fill))
    }

    pub(in crate::stack) fn shutdown(&mut self, how: Shutdown) -> io::Result<()> {
        match &mut self.phase {
            Phase::Open(stream) => {
                stream.read_shut |= how != Shutdown::Write;
                stream.write_shut |= how != Shutdown::Read;
            }
            Phase::Dialling(_) => self.fail(Errno::ECONNRESET),
            Phase::Ended(..) => return Err(Errno::ENOTCONN.into()),
        }
        Ok(())
    }

    /// Whether acknowledgements go out without waiting for an answer, after `change` if there is one.
    pub(in crate::stack) fn quick_ack(&mut self, change: Option<bool>) -> bool {
        match &mut self.phase {
            Phase::Open(stream) => stream.quick_ack(change),
            _ => true,
        }
    }

    /// Has a keep-alive probe sent then, whether or not keep-alive is on.
    pub(in crate::stack) fn probe_at(&mut self, due: Instant) {
        if let Phase::Open(stream) = &mut self.phase {
            stream.extra_probe = Some(due);
        }
    }

    /// The program has dropped the socket. What it wrote is still sent, unless it set a linger of 0.
    pub(in crate::stack) fn abandon(&mut self, now: Instant) {
        self.abandoned = true;
        match &mut self.phase {
            Phase::Open(stream) if self.options.linger != Some(Duration::ZERO) => {
                stream.abandon(now)
            }
            _ => self.abort(Errno::ECONNABORTED),
        }
    }
}
