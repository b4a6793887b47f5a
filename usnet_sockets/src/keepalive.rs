//! The parameters for `set_tcp_keepalive`.

use std::io;
use std::time::Duration;

use nix::errno::Errno;
use usnet_stack::options::Keepalive;

/// Linux's limits on the times, in seconds, and on the number of probes.
const MAX_SECONDS: u64 = 32_767;
const MAX_RETRIES: u64 = 127;

/// TCP keep-alive parameters, like socket2's `TcpKeepalive`.
///
/// A parameter that is not set keeps its current value on the socket. The defaults are the host's
/// `tcp_keepalive_time`, `tcp_keepalive_intvl` and `tcp_keepalive_probes`.
///
/// ```no_run
/// # use std::time::Duration;
/// # use usnet_sockets::{TcpKeepalive, TcpStream};
/// let stream = TcpStream::connect("198.51.100.2:80")?;
/// stream.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct TcpKeepalive {
    time: Option<u64>,
    interval: Option<u64>,
    retries: Option<u32>,
}

impl TcpKeepalive {
    /// Creates an empty set of parameters.
    pub const fn new() -> Self {
        Self {
            time: None,
            interval: None,
            retries: None,
        }
    }

    /// Sets how long the connection must be idle before the first probe (`TCP_KEEPIDLE`). It is
    /// rounded down to whole seconds, and must be from 1 to 32,767.
    #[must_use]
    pub const fn with_time(mut self, time: Duration) -> Self {
        self.time = Some(time.as_secs());
        self
    }

    /// Sets the time between probes (`TCP_KEEPINTVL`). It is rounded down to whole seconds, and
    /// must be from 1 to 32,767.
    #[must_use]
    pub const fn with_interval(mut self, interval: Duration) -> Self {
        self.interval = Some(interval.as_secs());
        self
    }

    /// Sets how many probes may go unanswered before the connection fails (`TCP_KEEPCNT`). It must
    /// be from 1 to 127.
    #[must_use]
    pub const fn with_retries(mut self, retries: u32) -> Self {
        self.retries = Some(retries);
        self
    }

    /// Fails with `EINVAL` if a value is out of range.
    pub(crate) fn to_socket2(&self) -> io::Result<socket2::TcpKeepalive> {
        let checked = |value: u64, max: u64| match (1..=max).contains(&value) {
            true => Ok(value),
            false => Err(Errno::EINVAL),
        };
        let mut params = socket2::TcpKeepalive::new();
        if let Some(time) = self.time {
            params = params.with_time(Duration::from_secs(checked(time, MAX_SECONDS)?));
        }
        if let Some(interval) = self.interval {
            params = params.with_interval(Duration::from_secs(checked(interval, MAX_SECONDS)?));
        }
        if let Some(retries) = self.retries {
            params = params.with_retries(checked(retries.into(), MAX_RETRIES)? as u32);
        }
        Ok(params)
    }

    pub(crate) fn apply(&self, options: &mut Keepalive) {
        options.enabled = true;
        options.idle = self.time.map(|seconds| seconds as u32).or(options.idle);
        options.interval = (self.interval.map(|seconds| seconds as u32)).or(options.interval);
        options.probes = self.retries.or(options.probes);
    }
}
