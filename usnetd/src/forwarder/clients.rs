//! Whoever has or may get an endpoint: admitting them, their channels and claims, and their end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::time::Duration;

use usnet_devices::control::{Channel, ChannelKind, Claim, Code, Refusal};
use usnet_devices::netmap::Registration;
use usnet_devices::os::{self, Lifeline, Seqpacket, SeqpacketListener};
use usnet_devices::queue::{Capabilities, Queues};
use usnet_devices::{ring, unix};

use super::server::Server;
use super::{OnFailure, grant};
use crate::config::Rule;
use crate::messages::Favour;
use crate::switch::{Denied, EndpointId, Holder, Link, Rights};

/// The most clients in all, and for one user other than root.
const MAX_CLIENTS: usize = 1024;
const MAX_CLIENTS_EACH: usize = 128;

/// What a client's life is tied to.
pub(super) enum Tie {
    /// The worker holds it too, to hang up on an endpoint whose channel is broken.
    Control(Arc<Seqpacket>),
    /// Its socket's address, and its process unless that is in another PID namespace.
    Prototype(String, Option<Lifeline>),
    /// The configuration: a pipe, or a listening socket with its latest connection.
    Static(Option<(SeqpacketListener, Option<Seqpacket>)>),
}

impl Tie {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Control(socket) => Some(socket.as_fd()),
            Self::Prototype(_, lifeline) => lifeline.as_ref().map(AsFd::as_fd),
            Self::Static(socket) => socket.as_ref().map(|(listener, _)| listener.as_fd()),
        }
    }

    fn is_cut(&self) -> bool {
        match self {
            Self::Control(socket) => socket.is_hung_up(),
            Self::Prototype(_, lifeline) => lifeline
                .as_ref()
                .is_some_and(|process| process.ends_within(Duration::ZERO)),
            Self::Static(_) => false,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Endpoint {
    /// Its index among the switched interfaces.
    pub(super) interface: usize,
    pub(super) id: EndpointId,
    pub(super) channel: ChannelKind,
}

pub(super) struct Client {
    pub(super) tie: Tie,
    pub(super) process: Option<i32>,
    pub(super) user: u32,
    pub(super) endpoint: Option<Endpoint>,
}

/// What an endpoint asks of its channel.
pub(super) struct Wanted<'a> {
    pub(super) kinds: &'a [ChannelKind],
    pub(super) pairs: usize,
    pub(super) offloads: bool,
}

pub(super) fn refusal(code: Code, message: impl ToString) -> Refusal {
    // It may quote the request, and must stay short enough to send.
    Refusal {
        code,
        message: message.to_string().chars().take(400).collect(),
    }
}

fn failure(error: io::Error) -> Refusal {
    let full = error.kind() == io::ErrorKind::QuotaExceeded;
    refusal(if full { Code::Limit } else { Code::Failed }, error)
}

impl Server {
    pub(super) fn admit(
        &mut self,
        tie: Tie,
        process: Option<i32>,
        user: u32,
    ) -> Result<u64, Refusal> {
        let own = self
            .clients
            .values()
            .filter(|client| client.user == user)
            .count();
        if self.clients.len() >= MAX_CLIENTS || (user != 0 && own >= MAX_CLIENTS_EACH) {
            return Err(refusal(
                Code::Limit,
                format_args!(
                    "at most {MAX_CLIENTS_EACH} connections for a user and {MAX_CLIENTS} in all"
                ),
            ));
        }
        let token = self.next_token;
        tie.descriptor()
            .map_or(Ok(()), |descriptor| self.poller.watch(descriptor, token))
            .map_err(failure)?;
        self.next_token += 1;
        self.clients.insert(
            token,
            Client {
                tie,
                process,
                user,
                endpoint: None,
            },
        );
        Ok(token)
    }

    pub(super) fn interface_named(&self, name: &str) -> Result<usize, Refusal> {
        let found = self
            .switched
            .iter()
            .position(|switched| switched.interface.name == name);
        found.ok_or_else(|| {
            refusal(
                Code::NotFound,
                format_args!("the switch holds no interface {name:?}"),
            )
        })
    }

    fn endpoint_of(&self, token: u64) -> Result<Endpoint, Refusal> {
        self.clients
            .get(&token)
            .and_then(|client| client.endpoint)
            .ok_or_else(|| refusal(Code::Invalid, "attach first"))
    }

    pub(super) fn client_of(&self, interface: usize, link: Link) -> Option<(&u64, &Client)> {
        let is_it = |endpoint: Endpoint| {
            endpoint.interface == interface && Link::Endpoint(endpoint.id) == link
        };
        self.clients
            .iter()
            .find(|(_, client)| client.endpoint.is_some_and(is_it))
    }

    /// Gives a client an endpoint, on the first kind of channel that can be had.
    pub(super) fn attach(
        &mut self,
        token: u64,
        interface: usize,
        wanted: &Wanted<'_>,
    ) -> Result<(Channel, Vec<OwnedFd>), Refusal> {
        if self.endpoint_of(token).is_ok() {
            return Err(refusal(
                Code::Invalid,
                "this connection is attached already",
            ));
        }
        let foreign = matches!(self.clients[&token].tie, Tie::Prototype(..));
        let mut why_not = io::Error::other("no kind of channel was named");
        for &kind in wanted.kinds {
            match self.open_channel(interface, kind, wanted, foreign) {
                Ok((queues, channel, descriptors)) => {
                    self.add_endpoint(token, interface, kind, queues)
                        .map_err(failure)?;
                    return Ok((channel, descriptors));
                }
                Err(error) if error.kind() == io::ErrorKind::Unsupported => why_not = error,
                Err(error) => {
                    tracing::warn!(
                        "{}: no {kind} for an endpoint: {error}",
                        self.switched[interface].interface.name
                    );
                    why_not = error;
                }
            }
        }
        Err(failure(why_not))
    }

    fn open_channel(
        &mut self,
        interface: usize,
        kind: ChannelKind,
        wanted: &Wanted<'_>,
        poll_sends: bool,
    ) -> io::Result<(Queues, Channel, Vec<OwnedFd>)> {
        let switched = &self.switched[interface];
        let mtu = switched.interface.mtu;
        let unsupported =
            |why: &str| Err(io::Error::new(io::ErrorKind::Unsupported, why.to_owned()));
        match (kind, switched.memory.clone()) {
            (ChannelKind::Ring, _) => {
                let takes = if wanted.offloads {
                    Capabilities::offloading(mtu)
                } else {
                    Capabilities::plain(mtu)
                };
                let (queues, layout, descriptors) = ring::create(wanted.pairs, takes)?;
                Ok((queues, Channel::Ring(layout), descriptors))
            }
            (ChannelKind::Socket, _) => {
                let (ours, theirs) = UnixDatagram::pair()?;
                self.ask(Favour::Enlarge, &[ours.as_fd(), theirs.as_fd()])?;
                Ok((
                    unix::open(ours.into(), mtu)?,
                    Channel::Socket,
                    vec![theirs.into()],
                ))
            }
            (ChannelKind::Pipe, None) => unsupported("pipes need the netmap backend"),
            (ChannelKind::Pipe, Some(_)) if !switched.pipes => {
                unsupported("this usnetd hands out no pipes (--isolate)")
            }
            (ChannelKind::Pipe, Some(memory)) => {
                let (ports, descriptors) = self.ask(
                    Favour::Pipe {
                        interface,
                        poll_sends,
                    },
                    &[],
                )?;
                let mut ends = ports.into_iter().zip(descriptors);
                let ((ours, device), (nmreq, theirs)) = ends
                    .next()
                    .zip(ends.next())
                    .ok_or(io::ErrorKind::InvalidData)?;
                Ok((
                    memory.open(&ours, device, mtu)?,
                    Channel::Pipe { nmreq },
                    vec![theirs],
                ))
            }
            _ => unsupported("that kind of channel is unknown"),
        }
    }

    fn add_endpoint(
        &mut self,
        token: u64,
        interface: usize,
        channel: ChannelKind,
        queues: Queues,
    ) -> io::Result<EndpointId> {
        let client = self
            .clients
            .get_mut(&token)
            .ok_or(io::ErrorKind::NotFound)?;
        let who = client
            .process
            .map_or("the configuration".into(), |process| {
                format!("process {process} of user {}", client.user)
            });
        let rights = Rights {
            root: client.user == 0,
            learns: !matches!(client.tie, Tie::Control(_)),
        };
        let on_failure = match &client.tie {
            Tie::Control(socket) => {
                let (socket, who) = (Arc::clone(socket), who.clone());
                Some(Box::new(move |error| {
                    tracing::warn!("detaching {who}: {error}");
                    socket.hang_up();
                }) as OnFailure)
            }
            _ => None,
        };
        let id = self.worker.call(interface, move |plane, _| {
            plane.attach(queues, rights, on_failure)
        })?;
        client.endpoint = Some(Endpoint {
            interface,
            id,
            channel,
        });
        tracing::info!(
            "{}: endpoint {} is a {channel} for {who}",
            self.switched[interface].interface.name,
            id.0
        );
        Ok(id)
    }

    /// Adds one of the configuration's endpoints. `descriptor` is the pipe's, or a listening socket.
    pub(super) fn add_static(
        &mut self,
        interface: usize,
        rules: Vec<Rule>,
        pipe: Option<Registration>,
        descriptor: OwnedFd,
    ) -> io::Result<()> {
        let switched = &self.switched[interface];
        let (tie, channel, queues) = match pipe.zip(switched.memory.as_ref()) {
            Some((pipe, memory)) => (
                Tie::Static(None),
                ChannelKind::Pipe,
                memory.open(&pipe, descriptor, switched.interface.mtu)?,
            ),
            None => (
                Tie::Static(Some((descriptor.into(), None))),
                ChannelKind::Socket,
                Queues::default(),
            ),
        };
        let token = self
            .admit(tie, None, 0)
            .map_err(|refusal| io::Error::other(refusal.message))?;
        let id = self.add_endpoint(token, interface, channel, queues)?;
        self.worker.call(interface, move |plane, _| {
            grant(&mut plane.switch, &rules, Link::Endpoint(id))
        })
    }

    /// Makes a new connection a static endpoint's channel, unless the last one is still open.
    /// Returns whether more may be waiting.
    pub(super) fn accept_static(&mut self, token: u64) -> bool {
        let Some(Client {
            tie: Tie::Static(Some((listener, latest))),
            endpoint: Some(endpoint),
            ..
        }) = self.clients.get_mut(&token)
        else {
            return false;
        };
        let (Ok(socket), Endpoint { interface, id, .. }) = (listener.accept(), *endpoint) else {
            return false;
        };
        if latest.as_ref().is_some_and(|latest| !latest.is_hung_up()) {
            os::discard(socket);
            return true;
        }
        let rights = Rights {
            root: socket.peer().is_ok_and(|peer| peer.uid() == 0),
            learns: true,
        };
        let copy = socket.as_fd().try_clone_to_owned();
        let previous = latest.replace(socket);
        let connected = copy.and_then(|socket| {
            self.ask(Favour::Enlarge, &[socket.as_fd()])?;
            let queues = unix::open(socket, self.switched[interface].interface.mtu)?;
            self.worker.call(interface, move |plane, _| {
                plane.replace_channel(id, queues, rights)
            })
        });
        os::discard((
            previous,
            connected.inspect_err(|error| tracing::warn!("static endpoint {}: {error}", id.0)),
        ));
        true
    }

    pub(super) fn claim(&mut self, token: u64, claim: Claim) -> Result<(), Refusal> {
        let Endpoint { interface, id, .. } = self.endpoint_of(token)?;
        let holder = Holder {
            link: Link::Endpoint(id),
            user: self.clients[&token].user,
        };
        loop {
            let rival = match self.worker.call(interface, move |plane, _| {
                plane.switch.claims.add(claim, holder)
            }) {
                Ok(()) => return Ok(()),
                Err(Denied::Refused(refusal)) => return Err(refusal),
                Err(Denied::Held(rival)) => rival,
            };
            // A service that was killed and started again can get here before its death does.
            match self.client_of(interface, rival) {
                Some((&dead, client)) if client.tie.is_cut() => self.dismiss(dead),
                _ => {
                    return Err(refusal(
                        Code::InUse,
                        format_args!("{claim} is held by {rival}"),
                    ));
                }
            }
        }
    }

    pub(super) fn release(&mut self, token: u64, claim: Claim) -> Result<(), Refusal> {
        let Endpoint { interface, id, .. } = self.endpoint_of(token)?;
        let released = self.worker.call(interface, move |plane, now| {
            plane.drain(id, now);
            plane.switch.claims.remove(&claim, Link::Endpoint(id))
        });
        released.then_some(()).ok_or_else(|| {
            refusal(
                Code::NotFound,
                format_args!("this endpoint does not hold {claim}"),
            )
        })
    }

    /// Ends a client, with its endpoint and claims.
    pub(super) fn dismiss(&mut self, token: u64) {
        let Some(client) = self.clients.remove(&token) else {
            return;
        };
        client
            .tie
            .descriptor()
            .inspect(|&descriptor| self.poller.forget(descriptor));
        let channel = client.endpoint.map(|Endpoint { interface, id, .. }| {
            tracing::info!(
                "{}: endpoint {} is gone",
                self.switched[interface].interface.name,
                id.0
            );
            self.worker.call(interface, move |plane, now| {
                plane.drain(id, now);
                plane.detach(id)
            })
        });
        // Its unread messages may hold descriptors.
        os::discard((client.tie, channel));
    }
}
