//! The host's sysctls that apply to TCP sockets.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use usnet_devices::host::{congestion_sysctls, sysctl};
use usnet_stack::options::{Congestion, Defaults, Limits};

use crate::config::{Config, MAX_BACKLOG, MAX_BUFFER};

/// How long a copy is used. The kernel announces no change.
const LIFETIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Sysctls {
    pub(super) defaults: Defaults,
    /// `somaxconn`.
    pub(super) max_backlog: usize,
}

/// A setting that cannot be read, or that a tuning variable replaces, sets no limit.
pub(super) struct HostSettings {
    follows_buffers: bool,
    follows_backlog: bool,
    copy: Mutex<Option<(Sysctls, Instant)>>,
}

impl HostSettings {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            follows_buffers: !config.is_buffer_set,
            follows_backlog: !config.is_backlog_set,
            copy: Mutex::default(),
        }
    }

    /// Raises the stack's limits to what the sysctls allow at present.
    pub(super) fn raise(&self, limits: &mut Limits) {
        let Sysctls {
            defaults,
            max_backlog,
        } = self.get();
        let raise = |limit: &mut usize, wanted: usize, max: usize| {
            if wanted != usize::MAX {
                *limit = wanted.min(max).max(*limit);
            }
        };
        raise(&mut limits.max_window, defaults.receive_window, MAX_BUFFER);
        raise(&mut limits.max_window, defaults.send_window, MAX_BUFFER);
        raise(&mut limits.backlog, max_backlog, MAX_BACKLOG);
    }

    pub(super) fn get(&self) -> Sysctls {
        let mut copy = self.copy.lock();
        copy.take_if(|(_, read_at)| read_at.elapsed() > LIFETIME);
        copy.get_or_insert_with(|| (self.read(), Instant::now())).0
    }

    fn read(&self) -> Sysctls {
        let number = |name, default| sysctl(name).map_or(default, |[value]| value);
        let buffer = |name| {
            let sizes: Option<[usize; 3]> = sysctl(name);
            sizes.map(|it| it[2]).filter(|_| self.follows_buffers)
        };
        let (linux, [algorithm, ecn]) = (Defaults::default(), congestion_sysctls());
        let defaults = Defaults {
            congestion: Congestion::from_sysctls(&algorithm, &ecn),
            keepalive_idle: number("ipv4/tcp_keepalive_time", linux.keepalive_idle),
            keepalive_interval: number("ipv4/tcp_keepalive_intvl", linux.keepalive_interval),
            keepalive_probes: number("ipv4/tcp_keepalive_probes", linux.keepalive_probes),
            // The kernel keeps about half of a receive buffer for its overhead.
            receive_window: buffer("ipv4/tcp_rmem").map_or(usize::MAX, |size| size / 2),
            send_window: buffer("ipv4/tcp_wmem").unwrap_or(usize::MAX),
        };
        let somaxconn = sysctl("core/somaxconn").filter(|_| self.follows_backlog);
        Sysctls {
            defaults,
            max_backlog: somaxconn.map_or(usize::MAX, |[value]| value),
        }
    }
}
