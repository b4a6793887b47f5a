//! One forwarder process, and the sockets and static endpoints that it has yet to be given.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use crate::config::{ForwarderOptions, ResolvedConfig, Workers};
use crate::host::child::Child;
use crate::ipc::{ForwarderConfig, Start};
use crate::legacy::LegacySocket;
use crate::supervisor::sockets::ListeningSockets;
use crate::switch::{self, MAX_WORKERS};

/// Dropping it kills the process.
pub(super) struct Process {
    pub(super) child: Child,
    pub(super) options: ForwarderOptions,
    pub(super) workers: usize,
    /// The fds for `Command::Serve`.
    pub(super) client_sockets: Vec<OwnedFd>,
    /// By name, the static endpoints whose NIC has not been opened yet, with their listening
    /// sockets. A netmap pipe has none.
    pub(super) static_endpoints: BTreeMap<String, Option<OwnedFd>>,
    _legacy_socket: Option<LegacySocket>,
}

impl Process {
    /// `nic_queues` is the most receive queues of any NIC, which `--workers auto` goes by.
    pub(super) fn spawn(
        resolved: &ResolvedConfig,
        nic_queues: usize,
        sockets: &ListeningSockets,
    ) -> io::Result<Self> {
        let options = resolved.config.forwarder.clone();
        let child = Child::spawn("forwarder")?;
        let mut client_sockets = vec![sockets.duplicate(&resolved.config.control_socket)?];
        let mut legacy_socket = None;
        if let Some(path) = &options.prototype_socket {
            let (thread, forwarders_end) =
                LegacySocket::start(sockets.duplicate(path)?, resolved.group)?;
            legacy_socket = Some(thread);
            client_sockets.push(forwarders_end);
        }
        let mut static_endpoints = BTreeMap::new();
        for endpoint in options.static_endpoints() {
            let socket = endpoint.socket.as_ref().map(|path| sockets.duplicate(path));
            static_endpoints.insert(endpoint.name.clone(), socket.transpose()?);
        }
        let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = match options.workers {
            Workers::Count(count) => count,
            Workers::Auto => nic_queues.min(cpus()).min(MAX_WORKERS),
        };
        Ok(Self {
            child,
            options,
            workers,
            client_sockets,
            static_endpoints,
            _legacy_socket: legacy_socket,
        })
    }

    pub(super) fn start_message(&self, resolved: &ResolvedConfig, crashes: u64) -> Start {
        let options = &self.options;
        let config = ForwarderConfig {
            settings: switch::Settings {
                kernel: options.kernel,
                workers: self.workers,
                ..switch::Settings::default()
            },
            pipe_users: resolved.pipe_users.clone(),
            macs: options.macs.clone(),
            allowed_addresses: resolved.allowed_addresses.clone(),
            processors: options.processors.clone(),
            busy_poll: options.busy_poll,
            nics: options.interfaces.clone(),
            crashes,
        };
        let account = resolved.account;
        Start { account, config }
    }
}
