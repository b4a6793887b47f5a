//! What the program does to a connection, with the results that a kernel socket would give.

use std::io;
use std::net::Shutdown;
use std::task::Poll;

use nix::errno::Errno;
use smoltcp::time::Instant;

use super::{Connection, Engine};

impl Connection {
    pub(in crate::stack) fn poll_connected(&mut self) -> Poll<io::Result<()>> {
        match self.error.filter(|_| !self.synchronized) {
            Some(error) => Poll::Ready(Err(error.into())),
            None if self.synchronized => Poll::Ready(Ok(())),
            None => Poll::Pending,
        }
    }

    pub(in crate::stack) fn is_readable(&mut self) -> bool {
        self.unread() > 0 || self.peer_finished || self.read_shut || self.remains.is_some()
    }

    /// Whether a writer is worth waking: as in Linux, not before a third of the buffer is free.
    pub(in crate::stack) fn is_writable(&mut self) -> bool {
        let queued = self
            .engine
            .as_mut()
            .map_or(0, |engine| engine.socket().send_queue());
        (self.synchronized && queued <= self.outlet.guard.buffer_len / 3 * 2)
            || !self.is_open_for_writing()
    }

    pub(super) fn unread(&mut self) -> usize {
        self.engine
            .as_mut()
            .map_or(0, |engine| engine.socket().recv_queue())
    }

    pub(in crate::stack) fn read(&mut self, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        if !self.is_readable() && !buffer.is_empty() {
            return Poll::Pending;
        }
        let read = self
            .engine
            .as_mut()
            .and_then(|engine| engine.socket().recv_slice(buffer).ok());
        Poll::Ready(match read {
            Some(len @ 1..) => {
                self.outlet.guard.buffer_end += len;
                Ok(len)
            }
            _ => self
                .error
                .take_if(|_| !buffer.is_empty())
                .map_or(Ok(0), |error| Err(error.into())),
        })
    }

    pub(in crate::stack) fn is_open_for_writing(&self) -> bool {
        !self.write_shut && self.remains.is_none()
    }

    /// Takes as many of `bytes` as there is room for.
    pub(in crate::stack) fn write(&mut self, now: Instant, bytes: &[u8]) -> io::Result<usize> {
        let open = self.is_open_for_writing();
        let Some(socket) = self.engine.as_mut().filter(|_| open).map(Engine::socket) else {
            return Err(self.error.take().unwrap_or(Errno::EPIPE).into());
        };
        if socket.send_queue() == 0 {
            self.waiting_since = now;
        }
        let len = socket.send_slice(bytes).map_err(|_| Errno::EPIPE)?;
        self.written += len;
        Ok(len)
    }

    pub(in crate::stack) fn shutdown(&mut self, now: Instant, how: Shutdown) -> io::Result<()> {
        if self.remains.is_some() {
            return Err(Errno::ENOTCONN.into());
        }
        self.read_shut |= how != Shutdown::Write;
        if how != Shutdown::Read && !self.write_shut {
            self.write_shut = true;
            self.waiting_since = now;
            self.contain(|engine, _| engine.socket().set_nagle_enabled(false));
        }
        Ok(())
    }

    /// The program has dropped the socket. What it wrote is still sent.
    pub(in crate::stack) fn abandon(&mut self, now: Instant) {
        let _ = self.shutdown(now, Shutdown::Both);
        (self.abandoned, self.waiting_since) = (true, now);
    }
}
