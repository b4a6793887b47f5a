//! What the program does to a connection, with the results that a kernel socket would give.

use std::io;
use std::net::Shutdown;
use std::task::Poll;

use nix::errno::Errno;
use smoltcp::time::Instant;

use super::{Connection, Phase};

/// How far the peer has confirmed our stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Milestone {
    /// All that was written.
    Data,
    /// Its end too.
    Fin,
}

impl Connection {
    pub(in crate::stack) fn poll_connected(&mut self) -> Poll<io::Result<()>> {
        match self.error {
            _ if self.was_established => Poll::Ready(Ok(())),
            Some(error) => Poll::Ready(Err(error.into())),
            None => Poll::Pending,
        }
    }

    pub(in crate::stack) fn is_readable(&self) -> bool {
        self.stream()
            .is_some_and(|stream| stream.engine.unread() > 0)
            || self.is_finished_by_peer()
            || self.read_shut
            || self.remains().is_some()
    }

    pub(in crate::stack) fn is_writable(&self) -> bool {
        match &self.phase {
            Phase::Dialling(_) => false,
            Phase::Open(stream) => stream.write_shut || stream.wants_more(),
            Phase::Ended(..) => true,
        }
    }

    pub(in crate::stack) fn read(&mut self, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        if !self.is_readable() && !buffer.is_empty() {
            return Poll::Pending;
        }
        let read = self.contain(|this| match &mut this.phase {
            Phase::Open(stream) | Phase::Ended(_, Some(stream)) => stream.read(buffer),
            _ => 0,
        });
        Poll::Ready(match read {
            Some(len @ 1..) => Ok(len),
            _ => self
                .error
                .take_if(|_| !buffer.is_empty())
                .map_or(Ok(0), |error| Err(error.into())),
        })
    }

    pub(in crate::stack) fn is_open_for_writing(&self) -> bool {
        matches!(&self.phase, Phase::Open(stream) if !stream.write_shut)
    }

    /// Takes as many of `bytes` as there is room for.
    pub(in crate::stack) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.contain(|this| match &mut this.phase {
            Phase::Open(stream) if !stream.write_shut => Some(stream.write(&this.account, bytes)),
            _ => None,
        });
        written
            .flatten()
            .ok_or_else(|| self.error.take().unwrap_or(Errno::EPIPE).into())
    }

    pub(in crate::stack) fn shutdown(&mut self, how: Shutdown) -> io::Result<()> {
        let Phase::Open(stream) = &mut self.phase else {
            return Err(Errno::ENOTCONN.into());
        };
        self.read_shut |= how != Shutdown::Write;
        stream.write_shut |= how != Shutdown::Read;
        Ok(())
    }

    /// The program has dropped the socket. What it wrote is still sent.
    pub(in crate::stack) fn abandon(&mut self, now: Instant) {
        (self.abandoned, self.read_shut) = (true, true);
        match &mut self.phase {
            Phase::Open(stream) => stream.abandon(now),
            _ => self.fail(Errno::ECONNABORTED),
        }
    }

    /// Whether waiting for `milestone` is over, because it is reached or never will be.
    pub(in crate::stack) fn is_past(&self, milestone: Milestone) -> bool {
        match (&self.phase, milestone) {
            (Phase::Open(stream), Milestone::Data) => stream.is_delivered(),
            (Phase::Open(stream), Milestone::Fin) => stream.is_fin_acknowledged(),
            _ => true,
        }
    }
}
