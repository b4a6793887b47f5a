//! One forwarder process, and the sockets and static endpoints that it has yet to be given.

use std::io;
use std::os::fd::OwnedFd;

use usnet_devices::backend::netmap::{PortKind, Registration};
use usnet_devices::takeover::Takeover;
use usnet_sys::{Context, Seqpacket, retry_while_busy};

use crate::config::{ForwarderOptions, ResolvedConfig, Workers};
use crate::host::child::Child;
use crate::ipc::{ForwarderConfig, Start};
use crate::legacy::LegacySocket;
use crate::supervisor::sockets::ListeningSockets;
use crate::switch::{self, MAX_WORKERS};

/// Dropping it kills the process.
pub(crate) struct Process {
    child: Child,
    options: ForwarderOptions,
    workers: usize,
    /// The fds for `Command::Serve`.
    client_sockets: Vec<OwnedFd>,
    /// Each waits until its NIC is first opened.
    static_endpoints: Vec<PendingEndpoint>,
    _legacy_socket: Option<LegacySocket>,
}

struct PendingEndpoint {
    interface: String,
    name: String,
    /// Its listening socket. Without one it is the netmap pipe with the id `pipe`.
    socket: Option<OwnedFd>,
    pipe: u16,
}

impl Process {
    /// `nic_queues` is the most receive queues of any NIC, which `--workers auto` goes by.
    pub(crate) fn spawn(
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
        let mut static_endpoints = Vec::new();
        for it in options.static_endpoints() {
            let path = it.socket.as_ref();
            static_endpoints.push(PendingEndpoint {
                interface: it.interface.clone(),
                name: it.name.clone(),
                socket: path.map(|path| sockets.duplicate(path)).transpose()?,
                pipe: it.pipe,
            });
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

    pub(crate) fn socket(&self) -> &Seqpacket {
        &self.child.socket
    }

    pub(crate) fn workers(&self) -> usize {
        self.workers
    }

    pub(super) fn options(&self) -> &ForwarderOptions {
        &self.options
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

    pub(super) fn take_client_sockets(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.client_sockets)
    }

    /// Takes the next pending static endpoint of a NIC: its name, its pipe if it is one, and its fd.
    /// An endpoint whose pipe cannot be opened stays pending.
    pub(super) fn take_static_endpoint(
        &mut self,
        interface: &str,
        takeover: &Takeover,
    ) -> io::Result<Option<(String, Option<Registration>, OwnedFd)>> {
        let pending = &mut self.static_endpoints;
        let Some(index) = pending.iter().position(|it| it.interface == interface) else {
            return Ok(None);
        };
        let (registration, fd) = match (pending[index].socket.take(), pending[index].pipe) {
            (Some(socket), _) => (None, socket),
            (None, id) => retry_while_busy(|| takeover.open_pipe(PortKind::Slave(id), false))
                .map(|(registration, fd)| (Some(registration), fd))
                .context(format_args!("static pipe {id}"))?,
        };
        Ok(Some((pending.remove(index).name, registration, fd)))
    }

    /// See [`Child::into_failure`].
    pub(super) fn into_failure(self, cause: &io::Error) -> io::Error {
        self.child.into_failure(cause)
    }
}
