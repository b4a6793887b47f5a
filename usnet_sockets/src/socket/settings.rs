//! How a socket option is set and read.
//!
//! An option is set twice: on the kernel socket, if there is one, which validates the value and
//! answers later reads; and in the [`Options`] that our stack uses.

use std::time::Duration;
use std::{fmt, io};

use nix::errno::Errno;
use socket2::{Domain, SockRef, Type};
use usnet_stack::options::Options;

use super::{Socket, Waitable};

type Kernel = socket2::Socket;

impl dyn Socket + '_ {
    pub(crate) fn set(
        &self,
        kernel: impl FnOnce(&Kernel) -> io::Result<()>,
        mut ours: impl FnMut(&mut Options),
    ) -> io::Result<()> {
        self.kernel().map_or(Ok(()), |socket| kernel(&socket))?;
        self.configure(&mut ours)
    }

    pub(crate) fn get<T>(
        &self,
        kernel: impl FnOnce(&Kernel) -> io::Result<T>,
        ours: impl FnOnce(&Options) -> T,
    ) -> io::Result<T> {
        if let Some(socket) = self.kernel() {
            return kernel(&socket);
        }
        let mut copy = Options::default();
        self.configure(&mut |options| copy = *options)?;
        Ok(ours(&copy))
    }

    /// As `get`, for an option that has the kernel's default unless `ours` returns a value.
    pub(crate) fn get_or_default<T>(
        &self,
        kernel: impl Fn(&Kernel) -> io::Result<T>,
        ours: impl FnOnce(&Options) -> Option<T>,
    ) -> io::Result<T> {
        let set = self.get(|socket| kernel(socket).map(Some), ours)?;
        set.map_or_else(|| kernel(&self.temporary()?), Ok)
    }

    /// A kernel socket with default options.
    fn temporary(&self) -> io::Result<Kernel> {
        Kernel::new(Domain::for_address(self.local_addr()?), Type::STREAM, None)
    }

    /// Runs `kernel` on the kernel socket. Fails with `ENOPROTOOPT` if there is none.
    pub(crate) fn ask<T>(&self, kernel: impl FnOnce(&Kernel) -> io::Result<T>) -> io::Result<T> {
        kernel(&*self.kernel().ok_or(Errno::ENOPROTOOPT)?)
    }

    /// Sets an option that the kernel checks, rounds or clamps, and gives `ours` the resulting
    /// value. If there is no kernel socket, a temporary one does that.
    pub(crate) fn set_as_kept<T: Copy>(
        &self,
        kernel: impl FnOnce(&Kernel) -> io::Result<T>,
        ours: impl Fn(&mut Options, T),
    ) -> io::Result<()> {
        let kept = match self.kernel() {
            Some(socket) => kernel(&socket)?,
            None => kernel(&self.temporary()?)?,
        };
        self.configure(&mut |options| ours(options, kept))
    }

    pub(crate) fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        // A shadow socket is always non-blocking.
        if let Waitable::Descriptor(socket) = self.waitable() {
            SockRef::from(&socket).set_nonblocking(nonblocking)?;
        }
        self.configure(&mut |options| options.nonblocking = nonblocking)
    }

    /// Waits for the socket's latest claim, for as long as its blocking mode allows.
    pub(crate) fn wait_for_claim(&self) -> io::Result<()> {
        let (pending, mut nonblocking) = (self.pending(), false);
        if pending.is_some() {
            self.configure(&mut |options| nonblocking = options.nonblocking)?;
        }
        super::pending::wait(pending, nonblocking)
    }

    pub(crate) fn describe(
        &self,
        f: &mut fmt::Formatter<'_>,
        name: &str,
        peer: Option<std::net::SocketAddr>,
    ) -> fmt::Result {
        let mut fields = f.debug_struct(name);
        for (name, address) in [("addr", self.local_addr().ok()), ("peer", peer)] {
            address.inspect(|address| _ = fields.field(name, address));
        }
        fields.finish()
    }
}

/// Rejects a zero timeout, with std's error.
pub(super) fn check_timeout(timeout: Option<Duration>) -> io::Result<()> {
    let message = "cannot set a 0 duration timeout";
    match timeout {
        Some(Duration::ZERO) => Err(io::Error::new(io::ErrorKind::InvalidInput, message)),
        _ => Ok(()),
    }
}

/// Rounds a timeout up to whole jiffies, as `SO_RCVTIMEO` does. One that overflows becomes `None`.
pub(crate) fn in_ticks(timeout: Option<Duration>) -> io::Result<Option<Duration>> {
    #[cfg(target_os = "linux")]
    let tick = Duration::from(nix::time::ClockId::CLOCK_MONOTONIC_COARSE.res()?).as_micros();
    #[cfg(not(target_os = "linux"))]
    let tick = 1;
    check_timeout(timeout)?;
    let micros = timeout.map(|timeout| timeout.as_micros().max(1).next_multiple_of(tick.max(1)));
    Ok(micros.and_then(|micros| Some(Duration::from_micros(micros.try_into().ok()?))))
}

/// Validates a TTL as `IP_TTL` does, where -1 means the default.
pub(crate) fn hop_limit(ttl: u32) -> io::Result<Option<u8>> {
    match ttl {
        1..=255 => Ok(Some(ttl as u8)),
        u32::MAX => Ok(None),
        _ => Err(Errno::EINVAL.into()),
    }
}
