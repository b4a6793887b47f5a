//! The supervisor's handle on the forwarder: sends it commands and receives its requests.
//!
//! The forwarder parses packets, so it may have been compromised and may send anything. An error on
//! its socket, a timeout or an unexpected message kills it, and the event loop starts another.
//!
//! The forwarder may need a privileged request served before it can answer a command. That is why
//! every method that waits for an answer takes the NICs.

mod process;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use serde::Serialize;
use usnet_control::Refusal;
use usnet_devices::backend::netmap::PortKind;
use usnet_sys::{Context, Poller, retry_while_busy};

use process::Process;

use super::addresses::HostAddresses;
use super::conntrack;
use super::listener_warnings::ListenerWarnings;
use super::privileged::{HeldNics, PipeEnds, PrivilegedService};
use super::recorder::Recorder;
use super::settings::Settings;
use super::sockets::ListeningSockets;
use crate::config::ForwarderOptions;
use crate::ipc::{Command, MAX_PERMITS, PrivilegedRequest, Report};
use crate::log::printable;
use crate::permits::Permit;

/// How long the forwarder may keep sending requests instead of answering a command.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
/// The most characters of an error text from the forwarder that are passed on.
const MAX_ERROR_LEN: usize = 400;

pub(super) struct Forwarder {
    /// `None` while no forwarder runs.
    process: Option<Process>,
    crashes: u64,
    addresses: HostAddresses,
    privileged: PrivilegedService,
}

impl Forwarder {
    pub(super) fn new(listener_warnings: ListenerWarnings) -> io::Result<Self> {
        Ok(Self {
            process: None,
            crashes: 0,
            addresses: HostAddresses::new()?,
            privileged: PrivilegedService::new(listener_warnings),
        })
    }

    pub(super) fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// The settings that the running process was started with.
    pub(super) fn options(&self) -> Option<&ForwarderOptions> {
        self.process.as_ref().map(|it| &it.options)
    }

    pub(super) fn workers(&self) -> usize {
        self.process.as_ref().map_or(1, |it| it.workers)
    }

    /// Starts a process, adds its socket to `poller`, and waits until it has confined itself.
    pub(super) fn start(
        &mut self,
        settings: &Settings,
        sockets: &ListeningSockets,
        poller: &Poller,
        nics: &impl HeldNics,
    ) -> io::Result<()> {
        let process = Process::spawn(settings.resolved(), nics.max_queues(), sockets)?;
        poller.watch(process.child.socket.as_fd(), 0)?;
        let start = process.start_message(settings.resolved(), self.crashes);
        self.process = Some(process);
        self.addresses.clear();
        self.call(&start, Vec::new(), nics)
    }

    pub(super) fn stop(&mut self) {
        self.process = None;
    }

    /// Kills the forwarder unless all its threads respond.
    pub(super) fn ping(&mut self, nics: &impl HeldNics) -> io::Result<()> {
        let answer = self.call(&Command::Ping, Vec::new(), nics);
        answer.map_err(|error| self.kill(error))
    }

    /// Sends all settings that can change while the forwarder runs.
    pub(super) fn reconfigure(
        &mut self,
        settings: &Settings,
        nics: &impl HeldNics,
    ) -> io::Result<()> {
        self.set_permits(&settings.permits(), nics)?;
        let config = settings.config();
        let command = Command::Reconfigure {
            silent: config.silent,
            on_crash: config.on_crash,
            log: config.log.clone(),
        };
        self.call(&command, Vec::new(), nics)
    }

    pub(super) fn set_permits(
        &mut self,
        permits: &[Permit],
        nics: &impl HeldNics,
    ) -> io::Result<()> {
        let pages = permits.chunks(MAX_PERMITS).map(|it| (it.to_vec(), false));
        for (list, is_last) in pages.chain([(Vec::new(), true)]) {
            self.call(&Command::Permits { list, is_last }, Vec::new(), nics)?;
        }
        Ok(())
    }

    pub(super) fn set_recorder(
        &mut self,
        recorder: Option<&Recorder>,
        nics: &impl HeldNics,
    ) -> io::Result<()> {
        let (filter, sink) = recorder.map(Recorder::input).transpose()?.unzip();
        self.call(&Command::Capture(filter), Vec::from_iter(sink), nics)
    }

    /// Adds those static endpoints of the open NIC `interface` that this process does not have yet.
    /// Returns a line for the log for each pipe.
    pub(super) fn add_static_endpoints(
        &mut self,
        nic: usize,
        interface: &str,
        nics: &impl HeldNics,
    ) -> io::Result<Vec<String>> {
        let (options, mut log) = (self.process()?.options.clone(), Vec::new());
        for endpoint in options.static_endpoints() {
            let (name, id) = (endpoint.name.clone(), endpoint.pipe);
            let pending = &mut self.process()?.static_endpoints;
            if endpoint.interface != interface || !pending.contains_key(&name) {
                continue;
            }
            let (pipe, fd) = match pending.get_mut(&name).and_then(Option::take) {
                Some(socket) => (None, socket),
                None => {
                    let takeover = nics.takeover(nic)?;
                    let (pipe, fd) =
                        retry_while_busy(|| takeover.open_pipe(PortKind::Slave(id), false))
                            .context(format_args!("static pipe {id}"))?;
                    log.push(format!("{interface}: static pipe {name}"));
                    (Some(pipe), fd)
                }
            };
            pending.remove(&name);
            let command = Command::AddStaticEndpoint { nic, name, pipe };
            self.call(&command, vec![fd], nics)?;
        }
        Ok(log)
    }

    /// The last step of a start. Until then, clients wait in the control socket's backlog.
    pub(super) fn serve_clients(&mut self) -> io::Result<()> {
        let sockets = std::mem::take(&mut self.process()?.client_sockets);
        self.send(&Command::Serve, &sockets)
    }

    /// Sends the host's addresses if they have changed.
    pub(super) fn update_addresses(&mut self) -> io::Result<()> {
        match self.addresses.update()? {
            Some(addresses) => self.send(&Command::Addresses(addresses), &[]),
            None => Ok(()),
        }
    }

    /// Creates flows for the connections that the kernel has made without the switch seeing them.
    pub(super) fn adopt_kernel_connections(&mut self) -> io::Result<()> {
        self.sync_connections(true)
    }

    /// Keeps the flows of the kernel's idle connections from timing out.
    pub(super) fn refresh_kernel_connections(&mut self) -> io::Result<()> {
        self.sync_connections(false)
    }

    fn sync_connections(&mut self, adopt: bool) -> io::Result<()> {
        let (own, mut sent) = (self.addresses.own().to_vec(), Ok(()));
        let listed = conntrack::list_connections(&own, adopt, |command| {
            if sent.is_ok() {
                sent = self.send(&command, &[]);
            }
        });
        sent.and(listed)
    }

    /// Call before [`Self::stop`], so that the kernel's IGMP and MLD reports still reach the wire.
    pub(super) fn leave_multicast_groups(&mut self) {
        self.privileged.leave_multicast_groups();
    }

    /// Sends a command and waits for its result, serving privileged requests meanwhile.
    pub(super) fn call(
        &mut self,
        command: &impl Serialize,
        fds: Vec<OwnedFd>,
        nics: &impl HeldNics,
    ) -> io::Result<()> {
        self.send(command, &fds)?;
        // Our copy of a netmap fd would keep the NIC in netmap mode after the forwarder has died.
        drop(fds);
        let start = Instant::now();
        while start.elapsed() < COMMAND_TIMEOUT {
            if let Some(result) = self.receive(nics)? {
                return result.map_err(|text| {
                    let text = String::from_iter(text.chars().take(MAX_ERROR_LEN));
                    io::Error::other(printable(&text))
                });
            }
        }
        Err(self.kill(ErrorKind::InvalidData.into()))
    }

    /// Serves one privileged request if one is waiting, and returns whether one was.
    pub(super) fn serve_pending_request(&mut self, nics: &impl HeldNics) -> io::Result<bool> {
        if !self.process()?.child.socket.is_readable() {
            return Ok(false);
        }
        match self.receive(nics)? {
            // No command is outstanding.
            Some(_) => Err(self.kill(ErrorKind::InvalidData.into())),
            None => Ok(true),
        }
    }

    /// Receives one report. A request is served; a command's result is returned.
    fn receive(&mut self, nics: &impl HeldNics) -> io::Result<Option<Result<(), String>>> {
        let mut fds = Vec::new();
        let report = self.process()?.child.socket.receive_into(&mut fds);
        let fds = ClientFds(fds);
        let served = match report.map_err(|error| self.kill(error))? {
            Report::Done(result) => return Ok(Some(result)),
            Report::Request(request) => self.serve(request, &fds.0, nics),
        };
        // Before the reply: our copy of a shadow socket would keep its port bound.
        drop(fds);
        let (reply, fds) = match served.map(|ends| ends.into_iter().unzip()) {
            Ok((registrations, fds)) => (Ok(registrations), fds),
            Err(refusal) => (Err(refusal), Vec::new()),
        };
        self.send(&Command::PrivilegedReply(reply), &fds)?;
        Ok(None)
    }

    fn serve(
        &mut self,
        request: PrivilegedRequest,
        fds: &[OwnedFd],
        nics: &impl HeldNics,
    ) -> Result<PipeEnds, Refusal> {
        // A client may learn of a new address before we have read the netlink notification.
        if let PrivilegedRequest::AuthoriseBind(bind) = &request
            && !self.addresses.is_local(bind.claim.address)
        {
            self.update_addresses()?;
        }
        let isolate = self.process()?.options.isolate;
        let (privileged, addresses) = (&mut self.privileged, &self.addresses);
        privileged.serve(request, fds, nics, addresses, isolate)
    }

    fn send(&mut self, message: &impl Serialize, fds: &[OwnedFd]) -> io::Result<()> {
        let sent = self.process()?.child.socket.send_with_fds(message, fds);
        sent.map_err(|error| self.kill(error))
    }

    fn process(&mut self) -> io::Result<&mut Process> {
        let process = self.process.as_mut();
        process.ok_or_else(|| io::Error::other("there is no forwarder at present"))
    }

    /// Counts a crash, and returns an error that says how the process has failed.
    fn kill(&mut self, cause: io::Error) -> io::Error {
        let Some(process) = self.process.take() else {
            return cause;
        };
        self.crashes += 1;
        process.child.into_failure(&cause)
    }
}

/// Fds that come from a client, which can make `close` block. They are closed with a timeout.
struct ClientFds(Vec<OwnedFd>);

impl Drop for ClientFds {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            usnet_sys::close_with_timeout(std::mem::take(&mut self.0));
        }
    }
}
