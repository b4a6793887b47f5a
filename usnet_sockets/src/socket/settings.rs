//! How a socket option is set and read.
//!
//! An option is set on the kernel's socket, if there is one, which checks the value and reports it
//! from then on; and in the [`Options`] that our stack heeds.

use std::time::Duration;
use std::{fmt, io};

use rustix::io::Errno;
use socket2::{Domain, SockRef, Type};

use super::unbound::zero_timeout;
use super::{Socket, Waitable};
use crate::options::Options;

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

    /// For the options that only types with a kernel socket have.
    pub(crate) fn ask<T>(&self, kernel: impl FnOnce(&Kernel) -> io::Result<T>) -> io::Result<T> {
        kernel(&*self.kernel().ok_or(Errno::NOPROTOOPT)?)
    }

    /// Sets an option that the kernel checks, rounds or clamps, and gives `ours` what it has kept.
    /// Without a socket of its own to do that, one is made for the purpose.
    pub(crate) fn set_as_kept<T: Copy>(
        &self,
        kernel: impl FnOnce(&Kernel) -> io::Result<T>,
        ours: impl Fn(&mut Options, T),
    ) -> io::Result<()> {
        let kept = match self.kernel() {
            Some(socket) => kernel(&socket),
            None => kernel(&Kernel::new(
                Domain::for_address(self.local_addr()?),
                Type::STREAM,
                None,
            )?),
        }?;
        self.configure(&mut |options| ours(options, kept))
    }

    pub(crate) fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        // A twin never blocks.
        if let Waitable::Descriptor(socket) = self.waitable() {
            SockRef::from(&socket).set_nonblocking(nonblocking)?;
        }
        self.configure(&mut |options| options.nonblocking = nonblocking)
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

/// A timeout as the kernel keeps it: in whole ticks, and none if there are too many of them.
pub(crate) fn in_ticks(timeout: Option<Duration>) -> io::Result<Option<Duration>> {
    #[cfg(target_os = "linux")]
    let tick =
        rustix::time::clock_getres(rustix::time::ClockId::MonotonicCoarse).tv_nsec as u128 / 1000;
    #[cfg(not(target_os = "linux"))]
    let tick = 1;
    if timeout == Some(Duration::ZERO) {
        return Err(zero_timeout());
    }
    let micros = timeout.map(|timeout| timeout.as_micros().max(1).next_multiple_of(tick.max(1)));
    Ok(micros
        .and_then(|micros| micros.try_into().ok())
        .map(Duration::from_micros))
}

/// As `IP_TTL` takes it.
pub(crate) fn hop_limit(ttl: u32) -> io::Result<u8> {
    match ttl {
        1..=255 => Ok(ttl as u8),
        u32::MAX => Ok(64),
        _ => Err(Errno::INVAL.into()),
    }
}
