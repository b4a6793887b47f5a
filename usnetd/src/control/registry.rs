//! The operations that change clients, claims and interfaces, and keep those consistent with each other.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;

use usnet_control::{ChannelKind, Claim, Code, Refusal};
use usnet_devices::backend::netmap::Registration;
use usnet_devices::queue::Queues;
use usnet_packet::Vlan;
use usnet_packet::host::Interface;
use usnet_sys::{Poller, Seqpacket};

use super::captures::Captures;
use super::channels::{ChannelFactory, ChannelOptions, ClientEnd};
use super::claims;
use super::client::{Client, ClientId, ClientKind, Endpoint, StaticClient};
use super::clients::Clients;
use super::interfaces::{Interfaces, Nic};
use super::permits::PermitTable;
use super::supervisor::SupervisorClient;
use crate::dataplane::{Worker, Workers};
use crate::ipc::ForwarderConfig;
use crate::permits::Permit;
use crate::switch::{ClaimError, EndpointId, InterfaceId};

/// The control thread's state. Both control protocols and the supervisor's commands act on it.
///
/// A change that concerns one table is a method of that table. The methods here span several.
pub struct Registry {
    pub clients: Clients,
    pub(crate) interfaces: Interfaces,
    pub(crate) captures: Captures,
    permits: PermitTable,
    channels: ChannelFactory,
    pub workers: Workers,
    pub(crate) supervisor: Rc<SupervisorClient>,
}

impl Registry {
    pub(crate) fn new(
        config: ForwarderConfig,
        poller: Rc<Poller>,
        workers: Workers,
        supervisor: Seqpacket,
    ) -> Self {
        let supervisor = Rc::new(SupervisorClient::new(supervisor, workers.clone()));
        Self {
            clients: Clients::new(config.allowed_addresses, poller, workers.clone()),
            interfaces: Interfaces::new(config.macs, workers.clone(), supervisor.clone()),
            channels: ChannelFactory::new(config.pipe_users, supervisor.clone()),
            permits: PermitTable::new(workers.clone()),
            captures: Captures::new(workers.clone()),
            workers,
            supervisor,
        }
    }

    /// Removes a client with its capture, its endpoint and its claims.
    pub(crate) fn remove_client(&mut self, id: ClientId) {
        let _ = self.captures.stop(id);
        if let Some(Endpoint { interface, id, .. }) = self.clients.remove(id) {
            let name = &self.interfaces[interface].name;
            tracing::info!("{name}: endpoint {} is gone", id.0);
            self.interfaces.sync_groups_or_warn(interface);
        }
    }

    /// Removes the clients for which `predicate` holds.
    pub fn remove_clients(&mut self, predicate: impl Fn(&Client) -> bool) {
        let matching = self.clients.iter().filter(|(_, client)| predicate(client));
        for id in Vec::from_iter(matching.map(|(id, _)| id)) {
            self.remove_client(id);
        }
    }

    /// Gives a client an endpoint on an interface.
    pub(crate) fn attach(
        &mut self,
        client: ClientId,
        interface: InterfaceId,
        options: &ChannelOptions<'_>,
    ) -> Result<ClientEnd, Refusal> {
        let (requester, interfaces) = (&self.clients[client], &self.interfaces);
        if requester.endpoint.is_some() {
            let why = "this connection is attached already";
            return Err(Refusal::new(Code::Invalid, why));
        }
        let (kind, queues, end) = self
            .channels
            .open(requester, interfaces, interface, options)?;
        let (clients, name) = (&mut self.clients, &interfaces[interface].name);
        let EndpointId(id) = clients.add_endpoint(client, interface, name, kind, queues)?;
        if let Err(error) = self.grant_permitted_ports(client, interface) {
            tracing::warn!("endpoint {id} lacks a port that it was allowed: {error}");
        }
        Ok(end)
    }

    /// `fd` is the netmap pipe's if there is one, and otherwise a listening socket.
    pub(crate) fn add_static_endpoint(
        &mut self,
        nic: InterfaceId,
        name: String,
        pipe: Option<Registration>,
        fd: OwnedFd,
    ) -> io::Result<()> {
        let (interface, mtu) = (&self.interfaces[nic].name, self.interfaces[nic].mtu);
        let (channel, queues, listener) = match pipe.zip(self.interfaces.netmap_memory(nic)) {
            Some((pipe, memory)) => (ChannelKind::Pipe, memory.open(&pipe, fd, mtu)?, None),
            None => (ChannelKind::Socket, Queues::default(), Some(fd.into())),
        };
        let kind = ClientKind::Static(StaticClient {
            name,
            listener,
            connection: None,
        });
        let added = self.clients.add(kind, None, 0);
        let client = added.map_err(|refusal| io::Error::other(refusal.message))?;
        self.clients
            .add_endpoint(client, nic, interface, channel, queues)?;
        self.grant_permitted_ports(client, nic)
    }

    /// Accepts a connection for a static endpoint. Returns whether more may be waiting.
    pub(super) fn accept_static(&mut self, client: ClientId) -> bool {
        let open = |id, fd| self.channels.open_connected(fd, self.interfaces[id].mtu);
        self.clients.accept_static(client, open)
    }

    fn grant_permitted_ports(&self, client: ClientId, interface: InterfaceId) -> io::Result<()> {
        let (permits, clients) = (&self.permits, &self.clients);
        match permits.names(&clients[client]) {
            true => permits.apply(&[interface], &self.interfaces, clients),
            false => Ok(()),
        }
    }

    pub(crate) fn load_permits(&mut self, page: Vec<Permit>, is_last: bool) -> io::Result<()> {
        self.permits
            .load(page, is_last, &self.interfaces, &self.clients)
    }

    /// `shadow` is the client's kernel socket on the same port.
    pub(crate) fn claim(
        &mut self,
        client: ClientId,
        claim: Claim,
        shared: bool,
        shadow: Option<BorrowedFd<'_>>,
    ) -> Result<(), Refusal> {
        let Endpoint { interface, id, .. } = self.clients.endpoint_of(client)?;
        // If the endpoint holds the port already, the supervisor is needed only to filter a new socket.
        let has_port = move |worker: &mut Worker, _| worker.switch().has_port(id, &claim);
        if shadow.is_some() || !self.workers.one(0, has_port) {
            let request = self.clients.bind_request(client, claim);
            claims::authorise(&self.supervisor, request, shadow)?;
        }
        while let Err(error) = claims::insert(&self.workers, id, claim, shared) {
            let holder = match error {
                ClaimError::Refused(refusal) => return Err(refusal),
                ClaimError::Conflict(holder) => holder,
            };
            // A restarted service can claim its port before we have seen its old process end.
            match self.clients.owner_of(holder) {
                Some((dead, owner)) if owner.has_ended() => self.remove_client(dead),
                _ => {
                    let why = format_args!("{claim} is held by {holder}");
                    return Err(Refusal::new(Code::InUse, why));
                }
            }
        }
        if claim.joins_group() {
            let joined = self.interfaces.sync_groups(interface);
            joined.inspect_err(|_| drop(self.release(client, claim)))?;
        }
        Ok(())
    }

    pub(crate) fn release(&mut self, client: ClientId, claim: Claim) -> Result<(), Refusal> {
        let Endpoint { interface, id, .. } = self.clients.endpoint_of(client)?;
        let result = claims::release(&self.workers, id, claim);
        if claim.joins_group() {
            self.interfaces.sync_groups_or_warn(interface);
        }
        result
    }

    /// Starts switching a NIC, with the queues of its NIC link and of its host link.
    pub fn open_nic(
        &mut self,
        id: InterfaceId,
        nic: Nic,
        interface: Interface,
        [wire, host]: [Queues; 2],
    ) -> io::Result<()> {
        self.interfaces.insert_nic(id, nic);
        self.set_interface(id, None, interface)
            .and_then(|()| self.interfaces.start_nic(id, wire, host))
            .inspect_err(|_| self.close_nic(id))
    }

    /// Closes a NIC's queues and removes its VLANs. The NIC's own endpoints and claims stay.
    pub(crate) fn close_nic(&mut self, id: InterfaceId) {
        self.retain_vlans(id, &[]);
        self.interfaces.close_nic(id);
        self.clients.notify_watchers(&self.interfaces.to_reply());
    }

    /// Applies the current properties of an open NIC and of the VLANs on it.
    pub fn update_nic(
        &mut self,
        id: InterfaceId,
        interface: Interface,
        vlans: Vec<(Vlan, Interface)>,
    ) -> io::Result<()> {
        let nic = self.interfaces.nic(id).ok_or(ErrorKind::NotFound)?;
        if let Some(max) = nic.max_mtu.filter(|&max| interface.mtu > max) {
            let (name, backend) = (&interface.name, &nic.backend);
            tracing::error!("{name}: on this kernel, {backend} loses packets above {max} bytes");
        }
        self.set_interface(id, None, interface)?;
        self.retain_vlans(id, &vlans);
        for (vlan, interface) in vlans {
            self.set_interface(id, Some(vlan), interface)?;
        }
        self.clients.notify_watchers(&self.interfaces.to_reply());
        Ok(())
    }

    fn set_interface(
        &mut self,
        nic: InterfaceId,
        vlan: Option<Vlan>,
        interface: Interface,
    ) -> io::Result<()> {
        let grant = |all: &Interfaces, id| self.permits.apply(&[id], all, &self.clients);
        self.interfaces.set(nic, vlan, interface, grant)
    }

    /// Removes a NIC's VLANs other than `kept`, and the clients that are attached to them.
    fn retain_vlans(&mut self, nic: InterfaceId, kept: &[(Vlan, Interface)]) {
        for (id, vlan) in self.interfaces.vlans(nic) {
            if kept.iter().all(|&(other, _)| other != vlan) {
                self.remove_clients(|client| client.is_on(id));
                self.interfaces.remove(id);
            }
        }
    }
}
