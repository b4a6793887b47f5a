//! The forwarder process. It confines itself, starts the [workers](crate::dataplane), and then runs the
//! control thread's event loop, which serves the supervisor and the [clients](crate::control).

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use usnet_sys::{Notifier, Poller, Seqpacket, SeqpacketListener};

use crate::control::{
    ClientId, FIRST_CLIENT_TOKEN, Nic, Registry, RelayLink, Relays, claiming, server,
};
use crate::dataplane::{HostFirewall, Workers};
use crate::host::owner_file::{self, OwnerWriter};
use crate::host::{child, confinement};
use crate::ipc::{Command, ForwarderConfig, Report, Start};
use crate::legacy;
use crate::switch::InterfaceId;

// The epoll tokens. Ready fds are served in this order, and then the clients.
const SUPERVISOR: u64 = 0;
const LISTENER: u64 = 1;
const LEGACY_RELAY: u64 = 2;
const PENDING_BINDS: u64 = FIRST_CLIENT_TOKEN - 1;
/// The id of the capture for `--pcap`. A client's capture has the client's id, which is never zero.
const PCAP_ID: u64 = 0;

/// Runs the forwarder until the supervisor closes its socket, which is our standard input.
pub fn run() -> io::Result<()> {
    let supervisor = child::init(c"usnetd")?;
    let result = match start(supervisor.as_fd().try_clone_to_owned()?.into()) {
        Ok(forwarder) => supervisor
            .send(&Report::Done(Ok(())))
            .and_then(|()| forwarder.run()),
        // The supervisor reports the error to the operator.
        Err(error) => supervisor.send(&Report::Done(Err(error.to_string()))),
    };
    result.or_else(|error| match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(()),
        _ => Err(error),
    })
}

fn start(supervisor: Seqpacket) -> io::Result<Forwarder> {
    let (Start { account, config }, _) = supervisor.receive()?;
    account.assume()?;
    // systemd leaves the supervisor's children alone, for the relays' sake. This one must not stay behind.
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
    let confinement = confinement::enter()?;
    let mut forwarder = Forwarder::new(supervisor, config)?;
    forwarder.registry.confinement = confinement;
    Ok(forwarder)
}

/// The state of the control thread.
pub struct Forwarder {
    poller: Rc<Poller>,
    /// This and `legacy_relay` are `None` until [`Command::Serve`].
    listener: Option<SeqpacketListener>,
    legacy_relay: Option<Seqpacket>,
    relays: Relays,
    pub registry: Registry,
}

impl Forwarder {
    /// Starts the workers.
    pub fn new(supervisor: Seqpacket, config: ForwarderConfig) -> io::Result<Self> {
        let poller = Rc::new(Poller::new()?);
        poller.watch(supervisor.as_fd(), SUPERVISOR)?;
        let workers = Workers::start(&config, Notifier::new(&poller, PENDING_BINDS)?)?;
        Ok(Self {
            registry: Registry::new(config, Rc::clone(&poller), workers, supervisor),
            poller,
            listener: None,
            legacy_relay: None,
            relays: Relays::default(),
        })
    }

    /// Handles one message from each ready fd in turn, so that no client can starve another. The epoll
    /// is edge-triggered, so an fd counts as ready until it has run empty.
    pub fn run(mut self) -> io::Result<()> {
        let mut ready = BTreeSet::new();
        loop {
            let timeout = (!ready.is_empty()).then_some(Duration::ZERO);
            ready.extend(self.poller.wait(timeout)?);
            for token in std::mem::take(&mut ready) {
                if self.handle_event(token)? {
                    ready.insert(token);
                }
                while let Some((command, fds)) = self.registry.supervisor.next_command() {
                    if let Command::Serve = command {
                        self.start_serving(fds)?;
                    } else {
                        let result = self.execute(command, fds).map_err(|it| it.to_string());
                        let supervisor = &self.registry.supervisor.socket;
                        supervisor.send(&Report::Done(result))?;
                    }
                }
            }
        }
    }

    /// Handles one event on the fd with this epoll token. Returns whether more may be waiting.
    pub fn handle_event(&mut self, token: u64) -> io::Result<bool> {
        let (registry, listener) = (&mut self.registry, self.listener.as_ref());
        Ok(match token {
            SUPERVISOR => registry.supervisor.poll()?,
            LISTENER => listener.is_some_and(|it| server::accept(it, registry)),
            LEGACY_RELAY => {
                let Some(relay) = self.legacy_relay.as_ref().filter(|it| it.is_readable()) else {
                    return Ok(false);
                };
                let outcome = legacy::serve(relay, registry)?;
                *registry.legacy_outcomes.entry(outcome.into()).or_default() += 1;
                true
            }
            PENDING_BINDS => claiming::resolve_pending_binds(registry),
            _ => server::handle_event(ClientId(token), registry),
        })
    }

    fn start_serving(&mut self, fds: Vec<OwnedFd>) -> io::Result<()> {
        let mut fds = fds.into_iter();
        let listener = fds.next().ok_or(ErrorKind::InvalidData)?;
        self.poller.watch(listener.as_fd(), LISTENER)?;
        self.listener = Some(listener.into());
        if let Some(relay) = fds.next() {
            self.poller.watch(relay.as_fd(), LEGACY_RELAY)?;
            self.legacy_relay = Some(relay.into());
            self.registry.legacy_outcomes = legacy::OUTCOMES.map(|name| (name.into(), 0)).into();
        }
        Ok(())
    }

    /// Executes a command whose result the supervisor waits for.
    fn execute(&mut self, command: Command, mut fds: Vec<OwnedFd>) -> io::Result<()> {
        let (workers, registry) = (self.registry.workers.clone(), &mut self.registry);
        match command {
            Command::Ping => workers.all(|_, _| ()),
            Command::Reconfigure {
                silent,
                on_crash,
                relays_outgoing,
                log,
            } => {
                crate::log::set_filter(&log);
                registry.on_crash = on_crash;
                workers.all(move |worker, _| {
                    let topology = &mut worker.switch().topology;
                    (topology.is_silent, topology.relays_outgoing) = (silent, relays_outgoing);
                });
            }
            Command::Permits { list, is_last } => registry.load_permits(list, is_last)?,
            Command::Capture(filter) => {
                workers.all(|worker, _| worker.capture().stop(PCAP_ID));
                if let Some((filter, socket)) = filter.zip(fds.pop()) {
                    workers.start_capture(PCAP_ID, filter, socket);
                }
            }
            Command::OwnerFiles => {
                let mut files = fds.into_iter().map(File::from);
                let new = Arc::new(files.next().ok_or(ErrorKind::InvalidData)?);
                let earlier = Arc::<[_]>::from_iter(files.flat_map(owner_file::records));
                let started = workers.each(move |worker, now| {
                    let switch = worker.switch();
                    let writer = OwnerWriter::new(new, switch.worker.index, switch.worker.count);
                    let recording =
                        writer.map(|it| switch.connections.record_owners_in(Box::new(it)));
                    switch.restore_connections(&earlier, now);
                    recording
                });
                started.collect::<io::Result<()>>()?;
            }
            Command::OpenNic {
                nic,
                handover,
                inherited,
            } => {
                let links = handover.open(fds)?;
                let state = Nic {
                    backend: handover.backend.to_string(),
                    queue_count: links.nic.receive.len().max(links.nic.transmit.len()),
                    memory: links.memory,
                    max_mtu: links.max_mtu,
                    inherited,
                    stacked: Vec::new(),
                };
                let interface = handover.interface.clone();
                registry.open_nic(InterfaceId(nic), state, interface, [links.nic, links.host])?;
                self.relays.attach_all(registry);
            }
            Command::AddQueues { nic, growth } => {
                let (nic, (queues, _)) = (InterfaceId(nic), growth.open(fds)?);
                registry.interfaces.add_nic_queues(nic, queues)?;
            }
            Command::CloseNic { nic } => registry.close_nic(InterfaceId(nic)),
            Command::UpdateInterfaces {
                nic,
                interface,
                vlans,
                stacked,
            } => {
                registry.update_nic(InterfaceId(nic), interface, vlans, stacked)?;
                self.relays.attach_all(registry);
            }
            Command::AddRelay {
                identity,
                is_current,
            } => {
                let socket = fds.pop().ok_or(ErrorKind::InvalidData)?.into();
                self.relays.add(RelayLink {
                    socket,
                    identity,
                    is_current,
                });
                self.relays.attach_all(registry);
            }
            Command::AddStaticEndpoint { nic, name, pipe } => {
                let fd = fds.pop().ok_or(ErrorKind::InvalidData)?;
                registry.add_static_endpoint(InterfaceId(nic), name, pipe, fd)?;
            }
            Command::ConnectFirewall {
                worker,
                key,
                probe_sockets,
            } => {
                let supervisor = fds.pop().ok_or(ErrorKind::InvalidData)?;
                let sockets = probe_sockets.into_iter().zip(fds).collect();
                let firewall = HostFirewall::new(key, worker, supervisor, sockets);
                workers.one(worker, |it, _| it.connect_firewall(firewall))?;
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        }
        Ok(())
    }
}
