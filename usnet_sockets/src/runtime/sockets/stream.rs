//! A connection of our stack, with the blocking behaviour of a kernel socket.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Write};
use std::net::{Shutdown, SocketAddr};
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use nix::errno::Errno;
use socket2::SockRef;

use super::exit::is_barred;
use super::running::Running;
use super::{Driver, ensure_usable, present};
use crate::events::{Events, Key, Waiter};
use crate::options::Options;
use crate::poll::{retry, wait_for};
use crate::socket::{Drive, Socket, Stream, Waitable, Watch, timed_out};
use crate::stack::{self, Instant, Path, Stack};

/// What is waited for on a connection.
pub(super) struct Watched {
    pub(super) driver: Arc<Driver>,
    pub(super) socket: Arc<stack::Socket>,
}

/// It is closed when it is dropped.
pub(super) struct Connected {
    watched: Watched,
    /// Whether the program sees an IPv6 socket.
    ipv6: bool,
    /// Keeps the kernel off a port that the program has chosen.
    _twin: Option<socket2::Socket>,
    _running: Arc<Running>,
}

// As for `Running`.
impl RefUnwindSafe for Connected {}

impl Connected {
    pub(super) fn new(running: Arc<Running>, socket: Arc<stack::Socket>, ipv6: bool) -> Self {
        let driver = Arc::clone(&running.0);
        Self {
            watched: Watched { driver, socket },
            ipv6,
            _twin: None,
            _running: running,
        }
    }

    /// Holds a port that the program has chosen, and unless the options say not to block, waits for the
    /// handshake until `timeout` is over.
    pub(super) fn establish(
        mut self,
        twin: Option<socket2::Socket>,
        timeout: Option<Duration>,
    ) -> io::Result<Self> {
        self._twin = twin;
        let patience = || timeout;
        let attempt = || self.poll(|_, _, socket| socket.poll_connected());
        if self.watched.socket.options().nonblocking {
            return Ok(self);
        }
        match retry(self.waitable(), Events::WRITABLE, patience, attempt) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(timed_out()),
            outcome => outcome.map(|()| self),
        }
    }

    pub(super) fn peer(&self) -> SocketAddr {
        let Path { interface, tuple } = self.watched.socket.path;
        present(self.ipv6, interface, tuple.remote, tuple.remote_port)
    }

    fn call<T>(&self, call: impl FnOnce(&Stack, Instant, &stack::Socket) -> T) -> io::Result<T> {
        let Watched { driver, socket } = &self.watched;
        driver.enter()?;
        let result = call(&driver.stack, driver.now(), socket);
        // The process may have begun to exit, and closed the socket, in between.
        ensure_usable().map(|()| result)
    }

    fn poll<T>(
        &self,
        poll: impl FnOnce(&Stack, Instant, &stack::Socket) -> Poll<io::Result<T>>,
    ) -> io::Result<T> {
        match self.call(poll)? {
            Poll::Ready(result) => result,
            Poll::Pending => Err(Errno::EAGAIN.into()),
        }
    }

    /// Waits for `interest` as the options say, while `poll` is pending.
    fn wait<T>(
        &self,
        interest: Events,
        mut poll: impl FnMut(&Stack, Instant, &stack::Socket) -> Poll<io::Result<T>>,
    ) -> io::Result<T> {
        let patience = || self.watched.socket.options().timeout(interest);
        retry(self.waitable(), interest, patience, || self.poll(&mut poll))
    }

    /// Linux reports no timeout to a read into an empty buffer.
    fn excuse(&self, is_empty: bool, outcome: io::Result<usize>) -> io::Result<usize> {
        let has_waited = |error: &io::Error| {
            error.kind() == ErrorKind::WouldBlock && !self.watched.socket.options().nonblocking
        };
        outcome.or_else(|error| (is_empty && has_waited(&error)).then_some(0).ok_or(error))
    }

    /// Takes all of `parts`, unless the connection fails or the options say to give up. Then it
    /// returns what it has taken, if anything.
    fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (total, mut written) = (parts.iter().map(|part| part.len()).sum::<usize>(), 0);
        let outcome = self.wait(Events::WRITABLE, |stack, now, socket| {
            loop {
                let rest = parts.iter().scan(written, |skip, part| {
                    let skipped = part.len().min(*skip);
                    *skip -= skipped;
                    Some(&part[skipped..])
                });
                let len = std::task::ready!(stack.write(now, socket, rest, written > 0))?;
                written += len;
                if len == 0 || written == total {
                    return Poll::Ready(Ok(written));
                }
            }
        });
        if written > 0 { Ok(written) } else { outcome }
    }
}

impl Watch for Watched {
    fn watch(&self, waiter: Waiter<'_>) -> Events {
        match is_barred() {
            true => waiter.interest,
            false => self.socket.watch(waiter),
        }
    }

    fn unwatch(&self, key: Key) {
        if !is_barred() {
            self.socket.unwatch(key);
        }
    }

    fn suppress(&self, events: Events, suppressed: bool) {
        if !is_barred() {
            self.driver
                .stack
                .suppress(self.driver.now(), &self.socket, events, suppressed);
        }
    }

    fn needs_driving(&self) -> Option<Arc<dyn Drive>> {
        self.driver.needs_driving()
    }
}

impl Socket for Connected {
    fn waitable(&self) -> Waitable<'_> {
        Waitable::Ours(&self.watched)
    }

    fn kernel(&self) -> Option<SockRef<'_>> {
        None
    }

    fn configure(&self, change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        self.call(|stack, now, socket| stack.configure(now, socket, change))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        let Path { interface, tuple } = self.watched.socket.path;
        Ok(present(self.ipv6, interface, tuple.local, tuple.local_port))
    }

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.call(|_, _, socket| socket.take_error())
    }
}

impl Stream for Connected {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Stream>> {
        Ok(self)
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        let is_open = self.call(|_, _, socket| socket.is_open())?;
        Ok(is_open.then(|| self.peer()).ok_or(Errno::ENOTCONN)?)
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.call(|stack, now, socket| stack.shutdown(now, socket, how))?
    }

    fn read(&self, mut buffer: &mut [u8]) -> io::Result<usize> {
        let is_empty = buffer.is_empty();
        self.excuse(
            is_empty,
            self.read_in_place(&mut |bytes| buffer.write(bytes).unwrap_or(0)),
        )
    }

    fn read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let mut buffers = buffers
            .iter_mut()
            .map(|it| &mut **it)
            .filter(|it| !it.is_empty());
        let Some(mut buffer) = buffers.next() else {
            return Ok(0);
        };
        self.read_in_place(&mut |bytes| {
            let mut taken = buffer.write(bytes).unwrap_or(0);
            while taken < bytes.len()
                && let Some(next) = buffers.next()
            {
                buffer = next;
                taken += buffer.write(&bytes[taken..]).unwrap_or(0);
            }
            taken
        })
    }

    #[cfg(feature = "tokio")]
    fn read_into(&self, mut limit: usize, put: &mut dyn FnMut(&[u8])) -> io::Result<usize> {
        self.read_in_place(&mut |bytes| {
            let len = bytes.len().min(limit);
            put(&bytes[..len]);
            limit -= len;
            len
        })
    }

    fn read_in_place(&self, take: &mut dyn FnMut(&[u8]) -> usize) -> io::Result<usize> {
        self.wait(Events::READABLE, |stack, now, socket| {
            stack.read(now, socket, take)
        })
    }

    fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let outcome = self.wait(Events::READABLE, |stack, now, socket| {
            stack.peek(now, socket, buffer)
        });
        self.excuse(buffer.is_empty(), outcome)
    }

    fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.send(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match parts.iter().all(|part| part.is_empty()) {
            true => Ok(0),
            false => self.send(parts),
        }
    }

    fn write_in_place(&self, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> io::Result<usize> {
        self.wait(Events::WRITABLE, |stack, now, socket| {
            stack.write_in_place(now, socket, fill)
        })
    }

    fn quick_ack(&self, change: Option<bool>) -> io::Result<bool> {
        self.call(|stack, now, socket| stack.quick_ack(now, socket, change))
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        let Watched { driver, socket } = &self.watched;
        if ensure_usable().is_err() {
            // In a forked child, freeing its buffers could wait for a thread that is not there.
            return std::mem::forget(Arc::clone(socket));
        }
        if let Some(linger) = driver.stack.close(driver.now(), socket) {
            // Without the descriptors to wait with, it goes on closing unwatched.
            let _ = wait_for(self.waitable(), Events::FINISHED, Some(linger));
        }
    }
}
