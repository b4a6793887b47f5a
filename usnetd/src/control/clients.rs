//! Whoever has or may get an endpoint: admitting them, their rights, and their end.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use usnet_control::{ChannelKind, Code, Refusal};
use usnet_sys::{PidFd, Seqpacket, SeqpacketListener};

use super::Plane;
use super::server::Server;
use crate::switch::{EndpointId, InterfaceId, Link, Rights};

/// The most clients of root, of all other users together, and of each of those.
const MAX_CLIENTS: usize = 1024;
const MAX_CLIENTS_EACH: usize = 256;

/// What a client's life is tied to.
pub(super) enum Tie {
    /// The worker holds it too, to hang up on an endpoint whose channel is broken.
    Control(Arc<Seqpacket>),
    /// Its socket's address, and its process unless that is in another PID namespace.
    Prototype(String, Option<PidFd>),
    /// The configuration, by a name: a pipe, or a listening socket with its latest connection.
    Static(String, Option<(SeqpacketListener, Option<Seqpacket>)>),
}

impl Tie {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Control(socket) => Some(socket.as_fd()),
            Self::Prototype(_, lifeline) => lifeline.as_ref().map(AsFd::as_fd),
            Self::Static(_, socket) => socket.as_ref().map(|(listener, _)| listener.as_fd()),
        }
    }

    pub(super) fn is_cut(&self) -> bool {
        match self {
            Self::Control(socket) => socket.is_hung_up(),
            Self::Prototype(_, lifeline) => lifeline
                .as_ref()
                .is_some_and(|process| process.ends_within(Duration::ZERO)),
            Self::Static(..) => false,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Endpoint {
    pub(super) interface: InterfaceId,
    pub(super) id: EndpointId,
    pub(super) channel: ChannelKind,
}

pub(super) struct Client {
    pub(super) tie: Tie,
    pub(super) process: Option<i32>,
    pub(super) user: u32,
    pub(super) endpoint: Option<Endpoint>,
    /// Whether it is told when the interfaces change.
    pub(super) watches: bool,
    pub(super) captures: bool,
}

impl Server {
    pub(super) fn admit(
        &mut self,
        tie: Tie,
        process: Option<i32>,
        user: u32,
    ) -> Result<u64, Refusal> {
        let users = || self.clients.values().map(|client| client.user);
        let own = users().filter(|&other| other == user).count();
        let alike = users().filter(|&other| (other == 0) == (user == 0)).count();
        if alike >= MAX_CLIENTS || (user != 0 && own >= MAX_CLIENTS_EACH) {
            let why = format_args!(
                "at most {MAX_CLIENTS_EACH} connections for a user and {MAX_CLIENTS} for all"
            );
            return Err(Refusal::new(Code::Limit, why));
        }
        let token = self.next_token;
        tie.descriptor()
            .map_or(Ok(()), |descriptor| self.poller.watch(descriptor, token))?;
        self.next_token += 1;
        self.clients.insert(
            token,
            Client {
                tie,
                process,
                user,
                endpoint: None,
                watches: false,
                captures: false,
            },
        );
        Ok(token)
    }

    pub(super) fn rights(&self, client: &Client) -> Rights {
        let leave = self.policy.allowed_addresses.iter();
        let peer = match &client.tie {
            Tie::Control(socket) => socket.peer().ok(),
            Tie::Static(_, Some((_, Some(socket)))) => socket.peer().ok(),
            _ => None,
        };
        Rights {
            user: client.user,
            group: peer.map_or(Rights::of(client.user).group, |peer| peer.gid()),
            process: client.process.unwrap_or(0) as u32,
            learns_flows: !matches!(client.tie, Tie::Control(_)),
            addresses: leave
                .filter_map(|&(user, addresses)| (user == client.user).then_some(addresses))
                .collect(),
        }
    }

    pub(super) fn endpoint_of(&self, token: u64) -> Result<Endpoint, Refusal> {
        self.clients
            .get(&token)
            .and_then(|client| client.endpoint)
            .ok_or_else(|| Refusal::new(Code::Invalid, "attach first"))
    }

    pub(super) fn client_of(&self, link: Link) -> Option<(u64, &Client)> {
        let is_it = |endpoint: Endpoint| Link::Endpoint(endpoint.id) == link;
        let mut clients = self.clients.iter().map(|(&token, client)| (token, client));
        clients.find(|(_, client)| client.endpoint.is_some_and(is_it))
    }

    /// Forwards what an endpoint has sent so far, while it still has the claims to send it.
    pub(super) fn drain(&self, id: EndpointId) {
        const MAX_ROUNDS: usize = 8;
        for _ in 0..MAX_ROUNDS {
            let done = self.workers.each(move |plane, now| plane.drain(id, now));
            // A frame may go to another worker to be judged, and from there to a third to be sent.
            for _ in 0..2 * usize::from(self.workers.count() > 1) {
                self.workers.all(Plane::catch_up);
            }
            if !done.contains(&false) {
                break;
            }
        }
    }

    /// Ends a client, with its endpoint and claims.
    pub(super) fn dismiss(&mut self, token: u64) {
        let _ = self.end_capture(token);
        let Some(client) = self.clients.remove(&token) else {
            return;
        };
        client
            .tie
            .descriptor()
            .inspect(|&descriptor| self.poller.unwatch(descriptor));
        let channel = client.endpoint.map(|Endpoint { interface, id, .. }| {
            tracing::info!(
                "{}: endpoint {} is gone",
                self.switched[&interface].interface.name,
                id.0
            );
            self.drain(id);
            let channel = self
                .workers
                .each(move |plane, now| plane.detach(interface, id, now));
            self.mend_groups(interface);
            channel
        });
        // Its unread messages may hold descriptors.
        usnet_sys::close_with_timeout((client.tie, channel));
    }
}
