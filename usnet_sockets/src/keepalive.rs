//! `TcpKeepalive`.

use std::io;
use std::time::Duration;

use rustix::io::Errno;

use crate::socket::Socket;

/// Linux's limits on the times, in seconds, and on the number of probes.
const MAX_SECONDS: u64 = 32_767;
const MAX_RETRIES: u32 = 127;

/// When an idle connection's peer is asked whether it is still there, as socket2's type of this
/// name. What is not set stays as it is; at first that is 7200 s, 75 s and 9 probes.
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
    /// Changes nothing.
    pub const fn new() -> Self {
        Self {
            time: None,
            interval: None,
            retries: None,
        }
    }

    /// Sets the silence before the first probe, in whole seconds from 1 to 32,767.
    #[must_use]
    pub const fn with_time(self, time: Duration) -> Self {
        Self {
            time: Some(time.as_secs()),
            ..self
        }
    }

    /// Sets the time between probes, in whole seconds from 1 to 32,767.
    #[must_use]
    pub const fn with_interval(self, interval: Duration) -> Self {
        Self {
            interval: Some(interval.as_secs()),
            ..self
        }
    }

    /// Sets how many probes may go unanswered before the connection fails, from 1 to 127.
    #[must_use]
    pub const fn with_retries(self, retries: u32) -> Self {
        Self {
            retries: Some(retries),
            ..self
        }
    }

    pub(crate) fn set_on(&self, socket: &dyn Socket) -> io::Result<()> {
        let mut times = self.time.iter().chain(&self.interval);
        let valid = times.all(|time| (1..=MAX_SECONDS).contains(time))
            && self
                .retries
                .is_none_or(|retries| (1..=MAX_RETRIES).contains(&retries));
        valid.then_some(()).ok_or(Errno::INVAL)?;

        let [time, interval] = [self.time, self.interval].map(|time| time.map(Duration::from_secs));
        let params = socket2::TcpKeepalive::new();
        let params = time
            .into_iter()
            .fold(params, socket2::TcpKeepalive::with_time);
        let params = interval
            .into_iter()
            .fold(params, socket2::TcpKeepalive::with_interval);
        let params = self
            .retries
            .into_iter()
            .fold(params, socket2::TcpKeepalive::with_retries);
        socket.set(
            |kernel| kernel.set_tcp_keepalive(&params),
            |options| {
                let keepalive = &mut options.keepalive;
                keepalive.enabled = true;
                keepalive.idle = time.unwrap_or(keepalive.idle);
                keepalive.interval = interval.unwrap_or(keepalive.interval);
                keepalive.probes = self.retries.unwrap_or(keepalive.probes);
            },
        )
    }
}
