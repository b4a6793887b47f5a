//! The control thread's event loop, and the execution of the supervisor's commands.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use usnet_control::Confinement;

use usnet_sys::{Notifier, Poller, Seqpacket, SeqpacketListener};

use crate::config::OnCrash;
use crate::control::{self, ClientId, DaemonInfo, FIRST_CLIENT_TOKEN, Nic, Registry, server};
use crate::dataplane::Workers;
use crate::ipc::{Command, ForwarderConfig};
use crate::legacy;
use crate::switch::InterfaceId;

// The epoll tokens. Ready fds are served in this order, and then the clients.
const SUPERVISOR: u64 = 0;
const LISTENER: u64 = 1;
const LEGACY_RELAY: u64 = 2;
const PENDING_BINDS: u64 = FIRST_CLIENT_TOKEN - 1;

/// The state of the control thread.
pub struct Forwarder {
    poller: Rc<Poller>,

    /// Both are `None` until [`Command::Serve`].
    listener: Option<SeqpacketListener>,
    legacy_relay: Option<Seqpacket>,
    registry: Registry,
    info: DaemonInfo,
}

impl Forwarder {
    /// Starts the workers.
    pub fn new(
        supervisor: Seqpacket,
        config: ForwarderConfig,
        confinement: Confinement,
    ) -> io::Result<Self> {
        let poller = Rc::new(Poller::new()?);
        poller.watch(supervisor.as_fd(), SUPERVISOR)?;
        let workers = Workers::start(&config, || Notifier::new(&poller, PENDING_BINDS))?;

        let info = DaemonInfo {
            started: Instant::now(),
            confinement,
            on_crash: OnCrash::default(),
            crashes: config.crashes,
            has_kernel: config.settings.kernel,
            nic_names: config.nics.clone(),
            legacy_outcomes: BTreeMap::new(),
        };
        Ok(Self {
            registry: Registry::new(config, Rc::clone(&poller), workers, supervisor),
            poller,
            listener: None,
            legacy_relay: None,
            info,
        })
    }

    pub fn registry(&mut self) -> &mut Registry {
        &mut self.registry
    }

    /// Handles one message from each ready fd in turn, so that no client can starve another. The epoll
    /// is edge-triggered, so an fd counts as ready until it has run empty.
    pub fn run(mut self) -> io::Result<()> {
        let (supervisor, mut ready) = (Rc::clone(&self.registry.supervisor), BTreeSet::new());
        loop {
            let timeout = (!ready.is_empty()).then_some(Duration::ZERO);
            ready.extend(self.poller.wait(timeout)?);
            for token in std::mem::take(&mut ready) {
                if self.handle_event(token)? {
                    ready.insert(token);
                }
                while let Some((command, fds)) = supervisor.next_command() {
                    match command {
                        Command::Serve => self.start_serving(fds)?,
                        _ => supervisor.report(self.execute(command, fds))?,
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
                *self.info.legacy_outcomes.entry(outcome.into()).or_default() += 1;
                true
            }
            PENDING_BINDS => control::resolve_pending_binds(
                &registry.workers,
                &registry.supervisor,
                &registry.clients,
            ),
            _ => server::handle_event(ClientId(token), registry, &self.info),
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
            self.info.legacy_outcomes = legacy::OUTCOMES.map(|name| (name.into(), 0)).into();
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
                log,
            } => {
                crate::log::set_filter(&log);
                self.info.on_crash = on_crash;
                workers.all(move |worker, _| worker.switch().topology.is_silent = silent);
            }
            Command::Permits { list, is_last } => registry.load_permits(list, is_last)?,
            Command::Capture(filter) => registry.captures.set_pcap(filter.zip(fds.pop())),
            Command::OpenNic {
                nic,
                handover,
                inherited,
            } => {
                let links = handover.open(fds)?;
                let state = Nic {
                    backend: handover.backend().to_string(),
                    queue_count: links.nic.receive.len().max(links.nic.transmit.len()),
                    memory: links.memory,
                    max_mtu: links.max_mtu,
                    inherited,
                };
                let interface = handover.interface().clone();
                registry.open_nic(InterfaceId(nic), state, interface, [links.nic, links.host])?;
            }
            Command::AddQueues { nic, growth } => {
                let (queues, _) = growth.open(fds)?;
                registry
                    .interfaces
                    .add_nic_queues(InterfaceId(nic), queues)?;
            }
            Command::CloseNic { nic } => registry.close_nic(InterfaceId(nic)),
            Command::UpdateInterfaces {
                nic,
                interface,
                vlans,
            } => registry.update_nic(InterfaceId(nic), interface, vlans)?,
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
                workers.one(worker, move |it, _| {
                    it.connect_firewall(key, supervisor, sockets)
                })?;
            }
            _ => return Err(ErrorKind::InvalidData.into()),
        }
        Ok(())
    }
}
