//! Whoever has or may get an endpoint: admitting them, their claims, and their end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use usnet_devices::control::{ChannelKind, Claim, Code, Refusal};
use usnet_devices::os::{self, Lifeline, Seqpacket, SeqpacketListener};

use super::server::Server;
use crate::switch::{Denied, EndpointId, Holder, Link};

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

pub(super) fn refusal(code: Code, message: impl ToString) -> Refusal {
    // It may quote the request, and must stay short enough to send.
    Refusal {
        code,
        message: message.to_string().chars().take(400).collect(),
    }
}

pub(super) fn failure(error: io::Error) -> Refusal {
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

    pub(super) fn endpoint_of(&self, token: u64) -> Result<Endpoint, Refusal> {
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
