//! A TCP connection of our stack, with the blocking behaviour of a kernel socket.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Write};
use std::net::{Shutdown, SocketAddr};
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use nix::errno::Errno;
use usnet_stack::options::Options;
use usnet_stack::tcp::{Connection, TcpInfo};
use usnet_stack::{Instant, Path};

use crate::events::Events;
use crate::poll::{retry, wait_for, would_block};
use crate::runtime::Runtime;
use crate::runtime::addresses::for_program;
use crate::runtime::daemon::Lease;
use crate::runtime::process::ensure_usable;
use crate::runtime::stack::SharedConnection;
use crate::runtime::watch::ConnectionWatch;
use crate::socket::{Socket, Stream, Waitable, timed_out};

/// The result of one attempt to read or write.
type Transfer = Poll<io::Result<usize>>;

/// The claim, if any, and the kernel socket for a source port that the program has chosen.
pub(super) type BoundPort = (Option<Lease>, socket2::Socket);

/// Dropping it closes the connection.
pub(super) struct UserTcpStream {
    watch: ConnectionWatch,
    /// Whether the program sees an IPv6 socket.
    ipv6: bool,
    _bound_port: Option<Box<BoundPort>>,
    runtime: Arc<Runtime>,
}

// A panic in a connection resets it, so no inconsistent state can be seen.
impl RefUnwindSafe for UserTcpStream {}

impl UserTcpStream {
    pub(super) fn new(
        runtime: Arc<Runtime>,
        shared: Arc<SharedConnection>,
        ipv6: bool,
        bound_port: Option<Box<BoundPort>>,
    ) -> Self {
        Self {
            watch: ConnectionWatch::new(&runtime.loops, shared),
            ipv6,
            _bound_port: bound_port,
            runtime,
        }
    }

    pub(super) fn wait_until_established(&self, timeout: Option<Duration>) -> io::Result<()> {
        let attempt = || or_would_block(self.inspect(Connection::poll_connected)?);
        match retry(self.waitable(), Events::WRITABLE, || timeout, attempt) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(timed_out()),
            outcome => outcome,
        }
    }

    pub(super) fn peer(&self) -> SocketAddr {
        let Path { interface, tuple } = self.watch.shared.path();
        for_program(self.ipv6, interface, tuple.remote, tuple.remote_port)
    }

    fn options(&self) -> Options {
        self.watch.shared.lock().connection.options
    }

    /// Runs `call` on the connection without transmitting, so it must leave nothing to send.
    fn inspect<T>(&self, call: impl FnOnce(&mut Connection) -> T) -> io::Result<T> {
        self.runtime.enter()?;
        let result = call(&mut self.watch.shared.lock().connection);
        // An exit may have begun meanwhile and closed the socket. The program must not see that.
        ensure_usable().map(|()| result)
    }

    /// Runs `call` on the connection, and then transmits.
    fn update<T>(&self, call: impl FnOnce(&mut Connection) -> T) -> io::Result<T> {
        self.runtime.enter()?;
        let result = self.watch.update(|locked, _| call(&mut locked.connection));
        ensure_usable().map(|()| result)
    }

    /// Repeats `attempt` while it is pending, waiting for `interest` as the options allow.
    fn block_on(
        &self,
        interest: Events,
        mut attempt: impl FnMut(Instant) -> Transfer,
    ) -> io::Result<usize> {
        let timeout = || self.options().timeout(interest);
        retry(self.waitable(), interest, timeout, || {
            self.runtime.enter()?;
            let outcome = attempt(self.runtime.stack.now());
            ensure_usable().and_then(|()| or_would_block(outcome))
        })
    }

    fn receive(&self, mut read: impl FnMut(&mut Connection) -> Transfer) -> io::Result<usize> {
        self.block_on(Events::READABLE, |now| {
            let mut locked = self.watch.shared.lock();
            let result = ready!(read(&mut locked.connection));
            // The read may have opened the receive window.
            (self.runtime.stack.tcp).commit(now, &self.watch.shared, locked);
            Poll::Ready(result)
        })
    }

    fn try_write(&self, now: Instant, write: impl FnOnce(&mut Connection) -> Transfer) -> Transfer {
        let mut locked = self.watch.shared.lock();
        let outcome = write(&mut locked.connection);
        if outcome.is_pending() {
            // The commit may make room at once. Edge-triggered waiters must see that as an edge.
            locked.waiters.rearm(Events::WRITABLE);
        }
        (self.runtime.stack.tcp).commit(now, &self.watch.shared, locked);
        outcome
    }

    /// As in Linux, a blocking read of zero bytes returns `Ok(0)` when it times out.
    fn ignore_timeout_if(&self, is_empty: bool, outcome: io::Result<usize>) -> io::Result<usize> {
        match is_empty && would_block(&outcome) && !self.options().nonblocking {
            true => Ok(0),
            false => outcome,
        }
    }

    /// Writes all of `parts`. After an error or a timeout, returns the count so far unless that is
    /// zero. The error then stays for the next call, as in Linux.
    fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (total, mut written) = (parts.iter().map(|part| part.len()).sum::<usize>(), 0);
        let outcome = self.block_on(Events::WRITABLE, |now| {
            loop {
                let rest = parts.iter().scan(written, |skip, part| {
                    let skipped = part.len().min(*skip);
                    *skip -= skipped;
                    Some(&part[skipped..])
                });
                let len = ready!(self.try_write(now, |connection| {
                    match written > 0 && !connection.is_open_for_writing() {
                        true => Poll::Ready(Ok(0)),
                        false => connection.write(rest),
                    }
                }))?;
                written += len;
                if len == 0 || written == total {
                    return Poll::Ready(Ok(written));
                }
            }
        });
        if written > 0 { Ok(written) } else { outcome }
    }
}

fn or_would_block<T>(poll: Poll<io::Result<T>>) -> io::Result<T> {
    match poll {
        Poll::Ready(result) => result,
        Poll::Pending => Err(Errno::EAGAIN.into()),
    }
}

impl Socket for UserTcpStream {
    fn waitable(&self) -> Waitable<'_> {
        Waitable::Ours(&self.watch)
    }

    fn configure(&self, change: &mut dyn FnMut(&mut Options)) -> io::Result<()> {
        self.update(|connection| change(&mut connection.options))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        let Path { interface, tuple } = self.watch.shared.path();
        let (address, port) = (tuple.local, tuple.local_port);
        Ok(for_program(self.ipv6, interface, address, port))
    }

    fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.inspect(Connection::take_error)
    }
}

impl Stream for UserTcpStream {
    fn duplicate(self: Arc<Self>) -> io::Result<Arc<dyn Stream>> {
        Ok(self)
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        let is_open = self.inspect(|connection| connection.is_open())?;
        Ok(is_open.then(|| self.peer()).ok_or(Errno::ENOTCONN)?)
    }

    fn tcp_info(&self) -> io::Result<TcpInfo> {
        self.inspect(|connection| connection.info(self.runtime.stack.now()))
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.update(|connection| connection.shutdown(how))?
    }

    fn read(&self, mut buffer: &mut [u8]) -> io::Result<usize> {
        let is_empty = buffer.is_empty();
        let outcome = self.receive(|it| it.read(&mut |bytes| buffer.write(bytes).unwrap_or(0)));
        self.ignore_timeout_if(is_empty, outcome)
    }

    fn read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let mut buffers = (buffers.iter_mut().map(|it| &mut **it)).filter(|it| !it.is_empty());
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
        self.receive(|connection| connection.read(take))
    }

    fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let outcome = self.receive(|connection| connection.peek(buffer));
        self.ignore_timeout_if(buffer.is_empty(), outcome)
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
        self.block_on(Events::WRITABLE, |now| {
            self.try_write(now, |connection| connection.write_in_place(fill))
        })
    }

    fn quick_ack(&self, change: Option<bool>) -> io::Result<bool> {
        self.update(|connection| connection.quick_ack(change))
    }
}

impl Drop for UserTcpStream {
    fn drop(&mut self) {
        if ensure_usable().is_err() {
            // In a forked child, freeing the buffers could wait for a lock whose holder is gone.
            return std::mem::forget(Arc::clone(&self.watch.shared));
        }
        let linger = self.watch.update(|locked, now| {
            locked.connection.close(now);
            locked.connection.options.linger
        });
        if linger.is_some() {
            // If there is no fd left to wait with, the connection closes in the background.
            let _ = wait_for(self.waitable(), Events::FINISHED, linger);
        }
    }
}
