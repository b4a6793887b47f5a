//! The control thread's loop: the supervisor, new connections, and one message from each client in turn.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use usnet_control::{Code, Confinement, Refusal, Reply};
use usnet_devices::backend::netmap::Registration;
use usnet_sys::{Notifier, Poller, Seqpacket, SeqpacketListener};

use super::clients::{Client, Tie};
use super::grants::Permits;
use super::interfaces::{Opened, Switched};
use super::worker::Workers;
use crate::config::OnCrash;
use crate::ipc::{Command, ForwarderConfig, PrivilegedRequest, Report};
use crate::switch::InterfaceId;

const SUPERVISOR: u64 = 0;
const LISTENER: u64 = 1;
const RELAY: u64 = 2;
const QUESTIONS: u64 = 3;
const FIRST_CLIENT: u64 = 4;

type Granted = Result<(Vec<Registration>, Vec<OwnedFd>), Refusal>;

pub(super) struct Server {
    supervisor: Seqpacket,
    /// Orders that came while a favour was awaited. The supervisor waits for the outcome of each.
    deferred: VecDeque<(Command, Vec<OwnedFd>)>,
    listener: Option<SeqpacketListener>,
    relay: Option<Arc<Seqpacket>>,
    pub(super) policy: ForwarderConfig,
    pub(super) poller: Poller,
    pub(super) workers: Workers,
    pub(super) switched: BTreeMap<InterfaceId, Switched>,
    pub(super) opened: BTreeMap<InterfaceId, Opened>,
    pub(super) permits: Permits,
    pub(super) confinement: Confinement,
    pub(super) on_crash: OnCrash,
    pub(super) started: Instant,
    /// By token, which is never used twice.
    pub(super) clients: BTreeMap<u64, Client>,
    pub(super) next_token: u64,
    /// What came of the datagrams on the prototype's socket.
    pub(super) datagrams: BTreeMap<String, u64>,
}

impl Server {
    pub(super) fn new(
        supervisor: Seqpacket,
        policy: ForwarderConfig,
        confinement: Confinement,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        poller.watch(supervisor.as_fd(), SUPERVISOR)?;
        Ok(Self {
            supervisor,
            deferred: VecDeque::new(),
            listener: None,
            relay: None,
            workers: Workers::start(&policy, || Notifier::new(&poller, QUESTIONS))?,
            policy,
            poller,
            switched: BTreeMap::new(),
            opened: BTreeMap::new(),
            permits: Permits::default(),
            confinement,
            on_crash: OnCrash::default(),
            started: Instant::now(),
            clients: BTreeMap::new(),
            next_token: FIRST_CLIENT,
            datagrams: BTreeMap::new(),
        })
    }

    /// Takes one message from each socket that has any, round after round.
    pub(super) fn run(mut self) -> io::Result<()> {
        let mut ready = BTreeSet::new();
        loop {
            ready.extend(
                self.poller
                    .wait((!ready.is_empty()).then_some(Duration::ZERO))?,
            );
            for token in std::mem::take(&mut ready) {
                let more = match (token, self.relay.clone()) {
                    (SUPERVISOR, _) => {
                        self.supervisor.is_readable() && self.hear_supervisor()?.is_none()
                    }
                    (LISTENER, _) => self.accept(),
                    (RELAY, Some(relay)) => {
                        relay.is_readable() && self.hear_relay(&relay).map(|()| true)?
                    }
                    (QUESTIONS, _) => self.settle_questions(),
                    _ => self.hear_client(token),
                };
                ready.extend(more.then_some(token));
                while let Some((order, descriptors)) = self.deferred.pop_front() {
                    self.obey_supervisor(order, descriptors)?;
                }
            }
        }
    }

    /// Takes one message from the supervisor, and returns it if it answers a request for a favour.
    fn hear_supervisor(&mut self) -> io::Result<Option<Granted>> {
        match self.supervisor.receive()? {
            (Command::PrivilegedReply(outcome), descriptors) => {
                return Ok(Some(outcome.map(|ports| (ports, descriptors))));
            }
            (Command::Addresses(addresses), _) => self
                .workers
                .all(move |plane, _| plane.switch().set_addresses(addresses)),
            (Command::KernelConnections { list, adopt }, _) => self
                .workers
                .all(move |plane, now| plane.switch().sync_kernel_flows(&list, adopt, now)),
            (Command::ServiceConnections(list), _) => self
                .workers
                .all(move |plane, now| plane.switch().inherit_connections(&list, now)),
            // It may take away the very client whose request is in hand.
            other => self.deferred.push_back(other),
        }
        Ok(None)
    }

    fn obey_supervisor(&mut self, order: Command, mut descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let outcome = match order {
            Command::Ping => self.workers.all(|_, _| Ok(())),
            Command::Reconfigure {
                silent,
                on_crash,
                log,
            } => {
                crate::log::set_filter(&log);
                self.on_crash = on_crash;
                self.workers
                    .all(move |plane, _| plane.switch().set_silent(silent));
                Ok(())
            }
            Command::Permits { list, is_last } => self.take_permits(list, is_last),
            Command::Capture(filter) => {
                self.workers
                    .each(|plane, _| plane.captures().end(SUPERVISOR));
                if let Some((filter, outlet)) = filter.zip(descriptors.pop()) {
                    self.begin_capture(SUPERVISOR, filter, outlet);
                }
                Ok(())
            }
            Command::OpenNic {
                nic,
                handover,
                inherited,
            } => self.open(InterfaceId(nic), &handover, descriptors, inherited),
            Command::AddQueues { nic, growth } => self.grow(InterfaceId(nic), growth, descriptors),
            Command::CloseNic { nic } => {
                self.close(InterfaceId(nic));
                Ok(())
            }
            Command::UpdateInterfaces {
                nic,
                interface,
                vlans,
            } => self.describe(InterfaceId(nic), interface, vlans),
            Command::AddStaticEndpoint { nic, name, pipe } => {
                let descriptor = descriptors.pop().ok_or(ErrorKind::InvalidData)?;
                self.add_static(InterfaceId(nic), name, pipe, descriptor)
            }
            Command::ConnectFirewall {
                worker,
                key,
                probe_sockets,
            } => {
                let supervisor = descriptors.pop().ok_or(ErrorKind::InvalidData)?;
                let probe_sockets = probe_sockets.into_iter().zip(descriptors).collect();
                (self.workers).one(worker, move |plane, _| {
                    plane.connect_firewall(key, supervisor, probe_sockets)
                })
            }
            Command::Serve => return self.serve(descriptors),
            _ => return Err(ErrorKind::InvalidData.into()),
        };
        let outcome = outcome.map_err(|error| error.to_string());
        self.supervisor.send(&Report::Done(outcome))
    }

    fn serve(&mut self, descriptors: Vec<OwnedFd>) -> io::Result<()> {
        let mut descriptors = descriptors.into_iter();
        let listener = descriptors.next().ok_or(ErrorKind::InvalidData)?;
        self.poller.watch(listener.as_fd(), LISTENER)?;
        self.listener = Some(listener.into());
        if let Some(relay) = descriptors.next() {
            self.poller.watch(relay.as_fd(), RELAY)?;
            self.relay = Some(Arc::new(relay.into()));
            self.datagrams = super::prototype::OUTCOMES
                .map(|outcome| (outcome.into(), 0))
                .into();
        }
        Ok(())
    }

    /// Has the supervisor do what takes privileges.
    pub(super) fn ask(
        &mut self,
        favour: PrivilegedRequest,
        descriptors: &[BorrowedFd<'_>],
    ) -> Granted {
        let exchange = || -> io::Result<Granted> {
            self.supervisor
                .send_with_fds(&Report::Request(favour), descriptors)?;
            loop {
                if let Some(outcome) = self.hear_supervisor()? {
                    return Ok(outcome);
                }
            }
        };
        let outcome = exchange();
        // A call can fail a moment before the socket shows that the supervisor is gone.
        if let Err(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =
            outcome.as_ref().map_err(io::Error::kind)
        {
            self.supervisor.hang_up();
        }
        outcome?
    }

    /// Returns whether more connections may be waiting.
    fn accept(&mut self) -> bool {
        let Some(listener) = &self.listener else {
            return false;
        };
        match listener
            .accept()
            .and_then(|socket| Ok((socket.peer()?, Arc::new(socket))))
        {
            Ok((peer, socket)) => {
                if let Err(refusal) = self.admit(
                    Tie::Control(Arc::clone(&socket)),
                    Some(peer.pid()),
                    peer.uid(),
                ) {
                    let _ = socket.send(&Reply::Refused(refusal));
                    usnet_sys::close_with_timeout(socket);
                }
                true
            }
            Err(error) => {
                if error.kind() != ErrorKind::WouldBlock {
                    tracing::warn!("could not accept a control connection: {error}");
                }
                false
            }
        }
    }

    /// Sees to one event of a client's, and returns whether more may be waiting.
    pub(super) fn hear_client(&mut self, token: u64) -> bool {
        let alive = match self.clients.get(&token).map(|client| &client.tie) {
            Some(Tie::Control(socket)) => match self.hear_request(token, &Arc::clone(socket)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                outcome => outcome.is_ok(),
            },
            Some(Tie::Static(..)) => return self.accept_static(token),
            // Its process has exited.
            Some(Tie::Prototype(..)) | None => false,
        };
        if !alive {
            self.dismiss(token);
        }
        alive
    }

    fn hear_request(&mut self, token: u64, socket: &Seqpacket) -> io::Result<()> {
        let mut descriptors = Vec::new();
        let answer = match socket.receive_into(&mut descriptors) {
            Ok(request) => self.answer(token, request, descriptors.last().map(AsFd::as_fd)),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                Err(Refusal::new(Code::Invalid, error))
            }
            Err(error) => return Err(error),
        };
        // Before the reply: a copy of a twin would keep its port from being bound again.
        if !descriptors.is_empty() {
            usnet_sys::close_with_timeout(descriptors);
        }
        // Without a supervisor we are about to end, and the client can ask the next daemon. A refusal it
        // would take as final, and to dismiss it would reset its connections.
        if answer.is_err() && self.supervisor.is_hung_up() {
            return Ok(());
        }
        let (reply, descriptors) =
            answer.unwrap_or_else(|refusal| (Reply::Refused(refusal), Vec::new()));
        // This fails, and does not wait, for a client that leaves its replies unread.
        socket
            .send_with_fds(&reply, &descriptors)
            .map_err(io::Error::other)
    }
}
