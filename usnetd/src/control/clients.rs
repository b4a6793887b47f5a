//! The table of clients, with their limits, their rights and their endpoints on the workers.

use std::collections::BTreeMap;
use std::io;
use std::ops::Index;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use usnet_control::{ChannelKind, Claim, Code, Refusal, Reply};
use usnet_devices::queue::Queues;
use usnet_packet::Cidr;
use usnet_sys::{Poller, close_with_timeout};

use super::client::{Client, ClientId, ClientKind, Endpoint, FIRST_CLIENT_TOKEN};
use crate::dataplane::{OnFailure, Workers};
use crate::ipc::BindRequest;
use crate::switch::{EndpointId, InterfaceId, Link, Rights};

/// The most clients of root, and again of all other users together, so that those cannot lock root out.
const MAX_CLIENTS: usize = 1024;
/// The most endpoints on one interface.
const MAX_ENDPOINTS: usize = 256;
/// The parts of those that one user other than root may have.
const MAX_CLIENTS_PER_USER: usize = 256;
const MAX_ENDPOINTS_PER_USER: usize = 64;

pub struct Clients {
    table: BTreeMap<ClientId, Client>,
    next_id: ClientId,
    /// From `--allow-address`.
    allowed_addresses: Vec<(u32, Cidr)>,
    poller: Rc<Poller>,
    workers: Workers,
}

impl Index<ClientId> for Clients {
    type Output = Client;

    fn index(&self, id: ClientId) -> &Client {
        &self.table[&id]
    }
}

impl Clients {
    pub(super) fn new(
        allowed_addresses: Vec<(u32, Cidr)>,
        poller: Rc<Poller>,
        workers: Workers,
    ) -> Self {
        Self {
            table: BTreeMap::new(),
            next_id: ClientId(FIRST_CLIENT_TOKEN),
            allowed_addresses,
            poller,
            workers,
        }
    }

    pub(super) fn get(&self, id: ClientId) -> Option<&Client> {
        self.table.get(&id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ClientId, &Client)> {
        self.table.iter().map(|(&id, client)| (id, client))
    }

    /// The client whose endpoint is `link`.
    pub(super) fn owner_of(&self, link: Link) -> Option<(ClientId, &Client)> {
        let is_link = |endpoint: Endpoint| Link::Endpoint(endpoint.id) == link;
        self.iter()
            .find(|(_, client)| client.endpoint.is_some_and(is_link))
    }

    pub(super) fn endpoint_of(&self, id: ClientId) -> Result<Endpoint, Refusal> {
        let endpoint = self.get(id).and_then(|client| client.endpoint);
        endpoint.ok_or_else(|| Refusal::new(Code::Invalid, "attach first"))
    }

    fn rights(&self, id: ClientId) -> Rights {
        let client = &self[id];
        let allowed = self.allowed_addresses.iter();
        let own = allowed.filter(|(user, _)| *user == client.user);
        Rights {
            user: client.user,
            group: client.group().unwrap_or(Rights::of(client.user).group),
            process: client.process.unwrap_or(0) as u32,
            learns_flows: !matches!(client.kind, ClientKind::Control(_)),
            addresses: own.map(|&(_, addresses)| addresses).collect(),
        }
    }

    pub(super) fn bind_request(&self, id: ClientId, claim: Claim) -> BindRequest {
        BindRequest {
            claim,
            user: self[id].user,
            process: self[id].process,
            may_own: self.rights(id).may_own(claim.address),
        }
    }

    pub fn add(
        &mut self,
        kind: ClientKind,
        process: Option<i32>,
        user: u32,
    ) -> Result<ClientId, Refusal> {
        let users = || self.table.values().map(|client| client.user);
        let own = users().filter(|&other| other == user).count();
        let same_class = users().filter(|&other| (other == 0) == (user == 0)).count();
        if same_class >= MAX_CLIENTS || (user != 0 && own >= MAX_CLIENTS_PER_USER) {
            let why = format!(
                "at most {MAX_CLIENTS_PER_USER} connections for a user and {MAX_CLIENTS} for all"
            );
            return Err(Refusal::new(Code::Limit, why));
        }
        let id = self.next_id;
        let client = Client {
            kind,
            process,
            user,
            endpoint: None,
            watches_interfaces: false,
        };
        if let Some(fd) = client.fd() {
            self.poller.watch(fd, id.0)?;
        }
        self.next_id.0 += 1;
        self.table.insert(id, client);
        Ok(id)
    }

    /// Removes a client, after forwarding what its endpoint has sent. Returns that endpoint.
    pub(super) fn remove(&mut self, id: ClientId) -> Option<Endpoint> {
        let (client, workers) = (self.table.remove(&id)?, &self.workers);
        client.fd().inspect(|&fd| self.poller.unwatch(fd));
        let queues = client.endpoint.map(|Endpoint { interface, id, .. }| {
            workers.drain(id);
            workers.each(move |worker, now| worker.detach(interface, id, now))
        });
        // Unread messages in its sockets can hold fds whose `close` blocks.
        close_with_timeout((client.kind, queues));
        client.endpoint
    }

    /// Gives a client an endpoint with these queues. `name` is the interface's, for the log.
    pub(super) fn add_endpoint(
        &mut self,
        client: ClientId,
        interface: InterfaceId,
        name: &str,
        channel: ChannelKind,
        queues: Queues,
    ) -> io::Result<EndpointId> {
        let rights = self.rights(client);
        let neighbours = self.table.values().filter(|other| other.is_on(interface));
        check_endpoint_limits(neighbours.map(|other| other.user), rights.user)?;
        let client = self.table.get_mut(&client).ok_or(io::ErrorKind::NotFound)?;
        let who = match client.process {
            Some(process) => format!("process {process} of user {}", client.user),
            None => "the configuration".into(),
        };
        let mut on_failure = None::<OnFailure>;
        if let ClientKind::Control(socket) = &client.kind {
            let (socket, who) = (Arc::clone(socket), who.clone());
            on_failure = Some(Arc::new(move |error| {
                tracing::warn!("detaching {who}: {error}");
                socket.hang_up();
            }));
        }
        let workers = &self.workers;
        let id = workers.all(move |worker, _| worker.attach(interface, rights, on_failure));
        // With several queue pairs, pair n must go to worker n, which owns the flows that hash to it.
        // Endpoints with one pair are spread over the workers.
        let first = if queues.receive.len() > 1 { 0 } else { id.0 };
        if let Err(error) = workers.add_queues(interface, Link::Endpoint(id), queues, first.into())
        {
            workers.all(move |worker, now| worker.detach(interface, id, now));
            return Err(error);
        }
        client.endpoint = Some(Endpoint {
            interface,
            id,
            channel,
        });
        tracing::info!("{name}: endpoint {} is a {channel} for {who}", id.0);
        Ok(id)
    }

    /// Accepts a connection for a static endpoint. Unless the previous one is still open, `open` makes
    /// it the endpoint's channel. Returns whether more connections may be waiting.
    pub(super) fn accept_static(
        &mut self,
        client_id: ClientId,
        open: impl FnOnce(InterfaceId, OwnedFd) -> io::Result<Queues>,
    ) -> bool {
        let Some(client) = self.table.get_mut(&client_id) else {
            return false;
        };
        let (Some(endpoint), ClientKind::Static(config)) = (client.endpoint, &mut client.kind)
        else {
            return false;
        };
        let Some(Ok(socket)) = config.listener.as_ref().map(|it| it.accept()) else {
            return false;
        };
        let (Endpoint { interface, id, .. }, connection) = (endpoint, &mut config.connection);
        if connection.as_ref().is_some_and(|it| !it.is_hung_up()) {
            close_with_timeout(socket);
            return true;
        }
        let (peer, fd) = (socket.peer().ok(), socket.as_fd().try_clone_to_owned());
        client.process = peer.map(|peer| peer.pid());
        client.user = peer.map_or(u32::MAX, |peer| peer.uid());
        let previous = connection.replace(socket);
        let (rights, link) = (self.rights(client_id), Link::Endpoint(id));
        let old_queues = fd.and_then(|fd| {
            let queues = open(interface, fd)?;
            let old = self.workers.each(move |worker, now| {
                worker.switch().reset_endpoint(id, rights, now);
                worker.remove_queues(interface, link)
            });
            self.workers
                .add_queues(interface, link, queues, id.0.into())?;
            Ok(old)
        });
        if let Err(error) = &old_queues {
            tracing::warn!("static endpoint {}: {error}", id.0);
        }
        close_with_timeout((previous, old_queues));
        true
    }

    pub(super) fn watch_interfaces(&mut self, id: ClientId) {
        self.table
            .entry(id)
            .and_modify(|client| client.watches_interfaces = true);
    }

    /// Sends an update to the clients that watch the interfaces, and disconnects any that cannot
    /// take it.
    pub(super) fn notify_watchers(&self, update: &Reply) {
        for client in self.table.values().filter(|it| it.watches_interfaces) {
            if let ClientKind::Control(socket) = &client.kind
                && socket.send(update).is_err()
            {
                socket.hang_up();
            }
        }
    }
}

/// `owners` has the user of each endpoint on the interface.
fn check_endpoint_limits(owners: impl Iterator<Item = u32> + Clone, user: u32) -> io::Result<()> {
    let own = owners.clone().filter(|&owner| owner == user).count();
    if owners.count() < MAX_ENDPOINTS && (user == 0 || own < MAX_ENDPOINTS_PER_USER) {
        return Ok(());
    }
    let why = format!(
        "at most {MAX_ENDPOINTS_PER_USER} endpoints for a user and {MAX_ENDPOINTS} in all on an interface"
    );
    Err(io::Error::new(io::ErrorKind::QuotaExceeded, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_has_64_endpoints_on_an_interface_and_all_together_256() {
        let mut owners = Vec::new();
        let counts = [1000, 1001, 0].map(|user| {
            let attach = |_: &u16| {
                let checked = check_endpoint_limits(owners.iter().copied(), user);
                checked.map(|()| owners.push(user)).is_ok()
            };
            (0..300).filter(attach).count()
        });
        assert_eq!(counts, [64, 64, 128]);
    }
}
