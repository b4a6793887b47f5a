//! The clients, with their limits, and their endpoints and captures on the workers.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::ops::Index;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use usnet_control::{COUNTERS, CaptureCounts, ChannelKind, Code, Refusal, Reply};
use usnet_devices::queue::Queues;
use usnet_packet::{Cidr, Side};
use usnet_sys::{PidFd, Poller, Seqpacket, SeqpacketListener, close_with_timeout};

use super::supervisor_client::OrRefusal;
use crate::dataplane::{OnFailure, Workers};
use crate::switch::{EndpointId, InterfaceId, Link, Rights};

/// The epoll tokens below this are for the control thread's own fds.
pub(crate) const FIRST_CLIENT_TOKEN: u64 = 4;
/// Root's clients and all other users' clients are each limited to this, so nobody can lock root out.
const MAX_CLIENTS: usize = 16_384;
/// The most endpoints on one interface.
const MAX_ENDPOINTS: usize = 4096;
/// Limits for each user other than root.
const MAX_CLIENTS_PER_USER: usize = 8192;
const MAX_ENDPOINTS_PER_USER: usize = 2048;

/// Identifies a client, and is its epoll token. Never reused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(pub u64);

/// How a client reaches the daemon, which also determines when it ends.
pub enum ClientKind {
    /// Ends with its connection to the control socket. A worker shuts that down if the channel fails.
    Control(Arc<Seqpacket>),
    /// Speaks the prototype's protocol from this address, and ends with its process. There is no pidfd
    /// for a process in another PID namespace.
    Legacy(String, Option<PidFd>),
    /// A static endpoint from the configuration, which never ends.
    Static(StaticClient),
}

pub struct StaticClient {
    pub(super) name: String,
    /// `None` if its channel is a netmap pipe.
    pub(super) listener: Option<SeqpacketListener>,
    /// The last connection that was accepted.
    pub(super) connection: Option<Seqpacket>,
}

#[derive(Clone, Copy)]
pub(crate) struct ClientEndpoint {
    pub(crate) interface: InterfaceId,
    pub(crate) id: EndpointId,
    pub(crate) channel: ChannelKind,
}

/// What is kept of a stack that can be inspected.
#[derive(Default)]
pub(super) struct Inspectable {
    /// The `inspect` messages that it has not read.
    pub(super) unread: u8,
    /// In the order of [`COUNTERS`].
    pub(super) counters: [Option<u64>; COUNTERS.len()],
}

/// A program, or an entry in the configuration, that has an endpoint or may get one.
pub struct Client {
    pub(crate) kind: ClientKind,
    pub(crate) process: Option<i32>,
    pub(crate) user: u32,
    pub(crate) endpoint: Option<ClientEndpoint>,
    /// The number by which its stack has named itself.
    pub(super) stack_id: Option<u64>,
    /// Set if that stack is one side of a relay.
    pub(super) relay: Option<Side>,
    /// The addresses that this stack has declared as its own.
    pub(super) own_addresses: Vec<IpAddr>,
    /// Set if that stack answers `usnetctl`.
    pub(super) inspectable: Option<Inspectable>,
    /// A named stack ends with its process, even if a forked child keeps the connection open.
    pidfd: Option<PidFd>,
    pub(super) watches_interfaces: bool,
    pub(super) is_capturing: bool,
}

impl Client {
    fn polled_fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.kind {
            ClientKind::Control(socket) => Some(socket.as_fd()),
            ClientKind::Legacy(_, pidfd) => pidfd.as_ref().map(AsFd::as_fd),
            ClientKind::Static(it) => it.listener.as_ref().map(AsFd::as_fd),
        }
    }

    /// `allowed` is the list from `--allow-address`.
    pub(super) fn rights(&self, allowed: &[(u32, Cidr)]) -> Rights {
        let peer = match &self.kind {
            ClientKind::Control(socket) => socket.peer().ok(),
            ClientKind::Static(it) => it.connection.as_ref().and_then(|it| it.peer().ok()),
            ClientKind::Legacy(..) => None,
        };
        let own = allowed.iter().filter(|(user, _)| *user == self.user);
        let mut rights = Rights {
            user: self.user,
            group: peer.map_or(Rights::of(self.user).group, |peer| peer.gid()),
            process: self.process.unwrap_or(0) as u32,
            learns_flows: !matches!(self.kind, ClientKind::Control(_)),
            addresses: own.map(|&(_, addresses)| addresses).collect(),
            stack_id: None,
            relay: self.relay,
        };
        if self.stack_id.is_some() {
            let declared = self.own_addresses.iter().filter(|&&it| rights.may_own(it));
            let addresses = declared.map(|&address| address.into()).collect();
            (rights.addresses, rights.stack_id) = (addresses, self.stack_id);
        }
        rights
    }

    /// Whether the client has disconnected or exited, even if epoll has not reported that yet.
    pub(super) fn has_ended(&self) -> bool {
        match &self.kind {
            ClientKind::Control(socket) => socket.is_hung_up() || self.has_exited(),
            ClientKind::Legacy(_, Some(pidfd)) => pidfd.ends_within(Duration::ZERO),
            _ => false,
        }
    }

    /// Whether the process of a named stack has exited.
    pub(super) fn has_exited(&self) -> bool {
        self.pidfd
            .as_ref()
            .is_some_and(|it| it.ends_within(Duration::ZERO))
    }

    pub(super) fn static_name(&self) -> Option<String> {
        match &self.kind {
            ClientKind::Static(it) => Some(it.name.clone()),
            _ => None,
        }
    }

    pub(crate) fn is_on(&self, interface: InterfaceId) -> bool {
        self.endpoint.is_some_and(|it| it.interface == interface)
    }
}

pub struct Clients {
    pub(super) table: BTreeMap<ClientId, Client>,
    next_id: ClientId,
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
    pub(super) fn new(allowed: Vec<(u32, Cidr)>, poller: Rc<Poller>, workers: Workers) -> Self {
        Self {
            table: BTreeMap::new(),
            next_id: ClientId(FIRST_CLIENT_TOKEN),
            allowed_addresses: allowed,
            poller,
            workers,
        }
    }

    pub(crate) fn ids(&self, predicate: impl Fn(&Client) -> bool) -> Vec<ClientId> {
        let matching = self.table.iter().filter(|(_, client)| predicate(client));
        matching.map(|(&id, _)| id).collect()
    }

    /// The client whose endpoint is `link`.
    pub(super) fn owner_of(&self, link: Link) -> Option<ClientId> {
        let is_link = |endpoint: ClientEndpoint| Link::Endpoint(endpoint.id) == link;
        let mut all = self.table.iter();
        all.find_map(|(&id, client)| client.endpoint.is_some_and(is_link).then_some(id))
    }

    pub(super) fn endpoint_of(&self, id: ClientId) -> OrRefusal<ClientEndpoint> {
        let endpoint = self.table.get(&id).and_then(|client| client.endpoint);
        endpoint.ok_or_else(|| Refusal::new(Code::Invalid, "attach first"))
    }

    pub fn add(&mut self, kind: ClientKind, pid: Option<i32>, user: u32) -> OrRefusal<ClientId> {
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
            process: pid,
            user,
            endpoint: None,
            stack_id: None,
            relay: None,
            own_addresses: Vec::new(),
            inspectable: None,
            pidfd: None,
            is_capturing: false,
            watches_interfaces: false,
        };
        if let Some(fd) = client.polled_fd() {
            self.poller.watch(fd, id.0)?;
        }
        self.next_id.0 += 1;
        self.table.insert(id, client);
        Ok(id)
    }

    /// Names the stack of a client that is about to attach, and watches its process.
    pub(super) fn name_stack(
        &mut self,
        id: ClientId,
        stack_id: Option<u64>,
        own_addresses: Vec<IpAddr>,
    ) -> io::Result<()> {
        let client = self.table.get_mut(&id).filter(|it| it.endpoint.is_none());
        let Some(client) = client else { return Ok(()) };
        client.own_addresses = own_addresses;
        // A process in another PID namespace has no pidfd here.
        let process = client.process.filter(|_| stack_id.is_some());
        (client.stack_id, client.pidfd) = (stack_id, process.and_then(|it| PidFd::of(it).ok()));
        (client.pidfd.iter()).try_for_each(|pidfd| self.poller.watch(pidfd.as_fd(), id.0))
    }

    /// Removes a client, after forwarding what its endpoint has sent. Returns it with its queues.
    pub(super) fn remove(&mut self, id: ClientId) -> Option<(Client, Vec<Queues>)> {
        let _ = self.stop_capture(id);
        let (client, workers) = (self.table.remove(&id)?, &self.workers);
        client.polled_fd().inspect(|&fd| self.poller.unwatch(fd));
        let queues = client.endpoint.map(|ClientEndpoint { interface, id, .. }| {
            workers.drain(id);
            workers.each(move |worker, now| worker.detach(interface, id, now))
        });
        Some((client, queues.into_iter().flatten().collect()))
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
        let rights = self[client].rights(&self.allowed_addresses);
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
        let added = workers.add_queues(interface, Link::Endpoint(id), queues, first.into());
        added.inspect_err(|_| drop(workers.all(move |it, now| it.detach(interface, id, now))))?;
        client.endpoint = Some(ClientEndpoint {
            interface,
            id,
            channel,
        });
        tracing::info!("{name}: endpoint {} is a {channel} for {who}", id.0);
        Ok(id)
    }

    /// Accepts a connection for a static endpoint. `open` makes it the endpoint's channel, unless the
    /// previous connection is still open. Returns `None` if no connection was waiting.
    pub(super) fn accept_static(
        &mut self,
        client: ClientId,
        open: impl FnOnce(InterfaceId, OwnedFd) -> io::Result<Queues>,
    ) -> Option<()> {
        let (client, workers) = (self.table.get_mut(&client)?, &self.workers);
        let ClientEndpoint { interface, id, .. } = client.endpoint?;
        let ClientKind::Static(state) = &mut client.kind else {
            return None;
        };
        let socket = state.listener.as_ref()?.accept().ok()?;
        if state.connection.as_ref().is_some_and(|it| !it.is_hung_up()) {
            close_with_timeout(socket);
            return Some(());
        }
        let (peer, fd) = (socket.peer().ok(), socket.as_fd().try_clone_to_owned());
        client.process = peer.map(|peer| peer.pid());
        client.user = peer.map_or(u32::MAX, |peer| peer.uid());
        let previous = state.connection.replace(socket);
        let (rights, link) = (client.rights(&self.allowed_addresses), Link::Endpoint(id));
        let old_queues = fd.and_then(|fd| {
            let queues = open(interface, fd)?;
            let old = workers.each(move |worker, now| {
                worker.switch().reset_endpoint(id, rights, now);
                worker.remove_queues(interface, link)
            });
            workers.add_queues(interface, link, queues, id.0.into())?;
            Ok(old)
        });
        if let Err(error) = &old_queues {
            tracing::warn!("static endpoint {}: {error}", id.0);
        }
        close_with_timeout((previous, old_queues));
        Some(())
    }

    pub(super) fn get_mut(&mut self, id: ClientId) -> &mut Client {
        self.table.get_mut(&id).expect("the client is being served")
    }

    pub(super) fn stop_capture(&mut self, id: ClientId) -> OrRefusal<CaptureCounts> {
        let client = self.table.get_mut(&id).filter(|it| it.is_capturing);
        let why = "this connection has no capture";
        let client = client.ok_or_else(|| Refusal::new(Code::NotFound, why))?;
        client.is_capturing = false;
        let stopped = self.workers.each(move |it, _| it.capture().stop(id.0));
        let (counts, sockets): (Vec<_>, Vec<_>) = stopped.flatten().unzip();
        close_with_timeout(sockets);
        Ok(counts.into_iter().sum())
    }

    /// Sends an update to the clients that watch the interfaces, and disconnects any that is too slow.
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

/// Checks that `user` may add an endpoint. `owners` has the uid of each endpoint on the interface.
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
    fn a_user_has_2048_endpoints_on_an_interface_and_all_together_4096() {
        let mut owners = Vec::new();
        let counts = [(1000, 3000), (1001, 1000), (0, 3000)].map(|(user, attempts)| {
            let attach = |_: &u16| {
                let checked = check_endpoint_limits(owners.iter().copied(), user);
                checked.map(|()| owners.push(user)).is_ok()
            };
            (0..attempts).filter(attach).count()
        });
        assert_eq!(counts, [2048, 1000, 1048]);
    }
}
