//! The supervisor's handle on the forwarder: sends it commands and receives its requests.
//!
//! The forwarder parses packets, so it may have been compromised and may send anything. An error on
//! its socket, a timeout or an unexpected message kills it, and the event loop starts another.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;
use socket2::SockRef;
use usnet_control::{Code, MAX_UPDATE, Refusal};
use usnet_devices::backend::netmap::PortKind;
use usnet_devices::channel::unix;
use usnet_devices::host::{Tables, ephemeral_ports, rss_for};
use usnet_packet::host::{Addresses, DEFAULT_EPHEMERAL_PORTS};
use usnet_sys::{Context, Poller, retry_while_busy};

use super::conntrack;
use super::nics::Nics;
use super::privileged::{PrivilegedService, bind};
use super::settings::ActiveSettings;
use super::sockets::ListeningSockets;
use crate::config::{ForwarderOptions, ResolvedConfig};
use crate::host::child::Child;
use crate::host::owner_file::OwnerFile;
use crate::ipc::{
    BindRequests, Command, ForwarderConfig, MAX_ADDRESSES, MAX_PERMITS, MAX_RANGES,
    PrivilegedReply, PrivilegedRequest, Report, Start,
};
use crate::legacy::LegacySocket;
use crate::log::printable;
use crate::permits::Permit;
use crate::switch;

/// How long the forwarder may keep sending requests instead of answering a command.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
/// The most characters of an error text from the forwarder that are passed on.
const MAX_ERROR_LEN: usize = 400;

/// The forwarder's process, and the state that survives when that process is replaced.
#[derive(Default)]
pub(super) struct ForwarderHandle {
    /// `None` while none runs. Dropped first, since its queues keep a NIC in netmap mode.
    pub(super) process: Option<Process>,
    pub(super) nics: Nics,
    pub(super) privileged: PrivilegedService,
    /// Where the latest forwarder has recorded its connections.
    pub(super) owners: Option<OwnerFile>,
    crashes: u64,
}

/// A running forwarder. Dropping it kills the process.
pub(super) struct Process {
    child: Child,
    pub(super) options: ForwarderOptions,
    pub(super) workers: usize,
    tables: Tables,
    /// The host's addresses, as last sent.
    addresses: Addresses,
    /// Its ephemeral ports are as last sent.
    host: bind::Host,
    /// By name, the static endpoints whose NIC has not been opened yet, with their listening
    /// sockets. A netmap pipe has none.
    pending_endpoints: BTreeMap<String, Option<OwnedFd>>,
    _legacy_socket: Option<LegacySocket>,
}

impl ForwarderHandle {
    pub(super) fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub(super) fn process(&mut self) -> io::Result<&mut Process> {
        let process = self.process.as_mut();
        process.ok_or_else(|| io::Error::other("there is no forwarder at present"))
    }

    /// Starts a process, adds its socket to `poller`, and waits until it has confined itself.
    /// Returns the fds for [`Command::Serve`].
    pub(super) fn start(
        &mut self,
        resolved: &ResolvedConfig,
        sockets: &ListeningSockets,
        poller: &Poller,
    ) -> io::Result<Vec<OwnedFd>> {
        let (options, account) = (&resolved.config.forwarder, resolved.account);
        let child = Child::spawn("forwarder")?;
        poller.watch(child.socket.as_fd(), 0)?;
        let legacy = (options.prototype_socket.as_ref())
            .map(|path| LegacySocket::start(sockets.duplicate(path)?, resolved.group));
        let (legacy_socket, legacy_fd) = legacy.transpose()?.unzip();
        let mut pending_endpoints = BTreeMap::new();
        for endpoint in options.static_endpoints() {
            let socket = endpoint.socket.as_ref().map(|path| sockets.duplicate(path));
            pending_endpoints.insert(endpoint.name.clone(), socket.transpose()?);
        }
        let workers = self.nics.worker_count(options.workers);
        let rss = rss_for(
            options.interfaces.first().map(String::as_str),
            workers as u16,
        )?;
        let namespace = usnet_sys::namespace_cookie(&SockRef::from(&child.socket)).ok();
        self.process = Some(Process {
            child,
            options: options.clone(),
            workers,
            tables: Tables::open()?,
            addresses: Addresses::default(),
            host: bind::Host {
                namespace,
                ephemeral_ports: DEFAULT_EPHEMERAL_PORTS,
            },
            pending_endpoints,
            _legacy_socket: legacy_socket,
        });
        let config = ForwarderConfig {
            settings: switch::SwitchSettings {
                kernel: options.kernel,
                workers,
                ..switch::SwitchSettings::default()
            },
            rss,
            pipe_users: resolved.pipe_users.clone(),
            macs: options.macs.clone(),
            allowed_addresses: resolved.allowed_addresses.clone(),
            processors: options.processors.clone(),
            busy_poll: options.busy_poll,
            nics: options.interfaces.clone(),
            crashes: self.crashes,
        };
        self.call(&Start { account, config }, Vec::new())?;
        // The host's addresses decide which worker has a connection.
        self.update_addresses()?;
        match self.pass_owner_files(&resolved.config.control_socket) {
            Err(error) if self.is_running() => {
                tracing::warn!("{error}; services' connections may not survive a restart")
            }
            outcome => outcome?,
        }
        self.update_ephemeral_ports()?;
        let control = sockets.duplicate(&resolved.config.control_socket)?;
        Ok([control].into_iter().chain(legacy_fd).collect())
    }

    /// Gives the forwarder the connections that its predecessor has recorded, and a file of its own.
    fn pass_owner_files(&mut self, control_socket: &Path) -> io::Result<()> {
        let next = OwnerFile::beside(control_socket);
        let earlier = self.owners.as_ref().unwrap_or(&next).open();
        let files = [next.create()?].into_iter().chain(earlier);
        self.call(&Command::OwnerFiles, files.map(OwnedFd::from).collect())?;
        next.commit()?;
        // A reload may have moved the control socket.
        if let Some(old) = self
            .owners
            .replace(next)
            .filter(|old| Some(old) != self.owners.as_ref())
        {
            old.remove();
        }
        Ok(())
    }

    /// Sends the host's range of ephemeral ports if it has changed.
    pub(super) fn update_ephemeral_ports(&mut self) -> io::Result<()> {
        let ports = ephemeral_ports();
        match std::mem::replace(&mut self.process()?.host.ephemeral_ports, ports.clone()) == ports {
            true => Ok(()),
            false => self.send(&Command::EphemeralPorts(ports), &[]),
        }
    }

    /// Sends all settings that can change while the forwarder runs.
    pub(super) fn reconfigure(&mut self, settings: &ActiveSettings) -> io::Result<()> {
        self.set_permits(&settings.permits())?;
        let config = settings.config();
        let command = Command::Reconfigure {
            silent: config.silent,
            on_crash: config.on_crash,
            relays_outgoing: config.relay_outgoing,
            log: config.log.clone(),
        };
        self.call(&command, Vec::new())
    }

    pub(super) fn set_permits(&mut self, permits: &[Permit]) -> io::Result<()> {
        let pages = permits.chunks(MAX_PERMITS).map(|it| (it.to_vec(), false));
        for (list, is_last) in pages.chain([(Vec::new(), true)]) {
            self.call(&Command::Permits { list, is_last }, Vec::new())?;
        }
        Ok(())
    }

    /// Adds the pending static endpoints of an open NIC. Returns one log line for each pipe.
    pub(super) fn add_static_endpoints(&mut self, nic: usize) -> io::Result<Vec<String>> {
        let (options, mut log) = (self.process()?.options.clone(), Vec::new());
        let interface = &options.interfaces[nic];
        for endpoint in (options.static_endpoints()).filter(|it| it.interface == *interface) {
            let (name, id) = (endpoint.name.clone(), endpoint.pipe);
            let pending = self.process()?.pending_endpoints.get_mut(&name);
            let (pipe, fd) = match pending.map(Option::take) {
                None => continue, // Added when the NIC was last opened.
                Some(Some(socket)) => (None, socket),
                Some(None) => {
                    let takeover = self.nics.takeover(nic)?;
                    let open = || takeover.open_pipe(PortKind::Slave(id), false);
                    let (pipe, fd) = retry_while_busy(open).context(format!("static pipe {id}"))?;
                    log.push(format!("{interface}: static pipe {name}"));
                    (Some(pipe), fd)
                }
            };
            self.process()?.pending_endpoints.remove(&name);
            self.call(&Command::AddStaticEndpoint { nic, name, pipe }, vec![fd])?;
        }
        Ok(log)
    }

    /// Sends the host's addresses if they have changed.
    pub(super) fn update_addresses(&mut self) -> io::Result<()> {
        let process = self.process()?;
        let mut addresses = process.tables.addresses().context("listing addresses")?;
        let count = addresses.own.len();
        if count > MAX_ADDRESSES {
            tracing::warn!("endpoints can use only the first {MAX_ADDRESSES} of {count} addresses");
        }
        if addresses.ranges.len() > MAX_RANGES {
            tracing::warn!("endpoints can use only the first {MAX_RANGES} ranges of local routes");
        }
        addresses.ranges.truncate(MAX_RANGES);
        addresses.own.truncate(MAX_ADDRESSES);
        addresses.broadcast.truncate(MAX_ADDRESSES);
        if process.addresses != addresses {
            process.addresses = addresses.clone();
            self.send(&Command::Addresses(addresses), &[])?;
        }
        Ok(())
    }

    /// Creates flows for the connections that the kernel has made without the switch seeing them.
    pub(super) fn adopt_kernel_connections(&mut self) -> io::Result<()> {
        self.sync_connections(true)
    }

    /// Keeps the flows of the kernel's idle connections from timing out. With `adopt`, it also
    /// creates those that are missing.
    pub(super) fn sync_connections(&mut self, adopt: bool) -> io::Result<()> {
        let (own, mut sent) = (self.process()?.addresses.clone(), Ok(()));
        let listed = conntrack::list_connections(&own, adopt, |command| {
            if sent.is_ok() {
                sent = self.send(&command, &[]);
            }
        });
        sent.and(listed)
    }

    /// Sends a command and waits for its result, serving privileged requests meanwhile.
    pub(super) fn call(&mut self, command: &impl Serialize, fds: Vec<OwnedFd>) -> io::Result<()> {
        self.send(command, &fds)?;
        // Our copy of a netmap fd would keep the NIC in netmap mode after the forwarder has died.
        drop(fds);
        let start = Instant::now();
        while start.elapsed() < COMMAND_TIMEOUT {
            if let Some(result) = self.receive()? {
                let shorten = |text: String| String::from_iter(text.chars().take(MAX_ERROR_LEN));
                return result.map_err(|text| io::Error::other(printable(&shorten(text))));
            }
        }
        Err(self.kill(ErrorKind::InvalidData.into()))
    }

    /// Sends a command that is not answered.
    pub(super) fn send(&mut self, command: &impl Serialize, fds: &[OwnedFd]) -> io::Result<()> {
        let sent = self.process()?.child.socket.send_with_fds(command, fds);
        sent.map_err(|error| self.kill(error))
    }

    /// Serves one privileged request if one is waiting, and returns whether one was.
    pub(super) fn serve_pending_request(&mut self) -> io::Result<bool> {
        let is_waiting = self.process()?.child.socket.is_readable();
        if is_waiting && self.receive()?.is_some() {
            // That was a result, but no command is outstanding.
            return Err(self.kill(ErrorKind::InvalidData.into()));
        }
        Ok(is_waiting)
    }

    /// Receives one report. A request is served; a command's result is returned.
    fn receive(&mut self) -> io::Result<Option<Result<(), String>>> {
        let mut fds = ClientFds(Vec::new());
        let report = self.process()?.child.socket.receive_into(&mut fds.0);
        let served = match report.map_err(|error| self.kill(error))? {
            Report::Done(result) => return Ok(Some(result)),
            Report::Request(request) => self.serve(request, &fds.0),
        };
        // Before the reply: our copy of a shadow socket would keep its port bound.
        drop(fds);
        let (reply, fds) = match served {
            Ok((reply, fds)) => (Ok(reply), fds),
            Err(refusal) => (Err(refusal), Vec::new()),
        };
        self.send(&Command::PrivilegedReply(reply), &fds)?;
        Ok(None)
    }

    /// Carries out a request. The forwarder is untrusted, so the work for each is bounded.
    fn serve(
        &mut self,
        request: PrivilegedRequest,
        fds: &[OwnedFd],
    ) -> Result<(PrivilegedReply, Vec<OwnedFd>), Refusal> {
        match request {
            PrivilegedRequest::AuthoriseBinds(requests) => {
                return Ok((
                    PrivilegedReply::Binds(self.authorise(&requests, fds)?),
                    Vec::new(),
                ));
            }
            PrivilegedRequest::FindListener(claim) => {
                return Ok((
                    PrivilegedReply::HasListener(bind::has_listener(&claim)?),
                    Vec::new(),
                ));
            }
            PrivilegedRequest::JoinGroups { interface, groups } => {
                self.privileged.join(interface, &groups, &self.nics)?;
            }
            PrivilegedRequest::EnlargeBuffers => {
                for socket in fds {
                    unix::enlarge_send_buffer(socket.as_fd())?;
                }
            }
            PrivilegedRequest::OpenPipe { nic, poll_sends } => {
                if self.process()?.options.isolate {
                    return Err(Refusal::new(Code::Denied, "no pipes are handed out"));
                }
                let takeover = self.nics.takeover(nic)?;
                let (ends, fds) = self
                    .privileged
                    .open_pipe(takeover, poll_sends)?
                    .into_iter()
                    .unzip();
                return Ok((PrivilegedReply::Pipe(ends), fds));
            }
        }
        Ok((PrivilegedReply::Done, Vec::new()))
    }

    fn authorise(
        &mut self,
        client: &BindRequests,
        sockets: &[OwnedFd],
    ) -> io::Result<Vec<Result<bool, Refusal>>> {
        let (switched, mut answers) = (self.nics.switched_ifindexes(), Vec::new());
        for request in client.binds.iter().take(MAX_UPDATE) {
            let (claim, is_local) = (request.claim, self.is_local(request.claim.address)?);
            let host = &self.process.as_ref().ok_or(ErrorKind::NotFound)?.host;
            let answer =
                self.privileged
                    .bind((client, request), sockets, (is_local, host), &switched);
            answers.push(
                answer.map_err(|it| Refusal::new(it.code, format_args!("{claim}: {}", it.message))),
            );
        }
        Ok(answers)
    }

    /// Whether a socket could bind to `address`.
    fn is_local(&mut self, address: IpAddr) -> io::Result<bool> {
        if address.is_unspecified() || self.process()?.addresses.contains(address) {
            return Ok(true);
        }
        // A client may learn of a new address before we have read the netlink notification.
        self.update_addresses()?;
        Ok(self.process()?.addresses.contains(address))
    }

    /// Kills the process, counts a crash, and returns an error that says how it failed.
    pub(super) fn kill(&mut self, cause: io::Error) -> io::Error {
        let Some(process) = self.process.take() else {
            return cause;
        };
        self.crashes += 1;
        process.child.into_failure(&cause)
    }
}

/// A client's fds. They are closed with a timeout, since a client can make `close` block.
struct ClientFds(Vec<OwnedFd>);

impl Drop for ClientFds {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            usnet_sys::close_with_timeout(std::mem::take(&mut self.0));
        }
    }
}
