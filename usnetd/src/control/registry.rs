//! The operations that change clients, claims and interfaces, and keep those consistent with each other.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;

use usnet_control::{ChannelKind, Claim, Code, Filter, Refusal};
use usnet_devices::backend::netmap::Registration;
use usnet_devices::queue::Queues;
use usnet_packet::Vlan;
use usnet_packet::host::Interface;
use usnet_sys::Poller;

use super::captures::Captures;
use super::channels::{ChannelFactory, ChannelOptions, ClientEnd};
use super::claims::ClaimBroker;
use super::client::{Client, ClientId, ClientKind, Endpoint};
use super::clients::Clients;
use super::interfaces::{Interfaces, Nic};
use super::permits::PermitTable;
use super::supervisor::SupervisorClient;
use crate::dataplane::Workers;
use crate::ipc::ForwarderConfig;
use crate::permits::Permit;
use crate::switch::{ClaimError, InterfaceId};

/// The control thread's state. Both control protocols and the supervisor's commands act on it.
pub struct Registry {
    clients: Clients,
    interfaces: Interfaces,
    channels: ChannelFactory,
    claims: ClaimBroker,
    permits: PermitTable,
    captures: Captures,
    workers: Workers,
}

impl Registry {
    pub(crate) fn new(
        config: ForwarderConfig,
        poller: Rc<Poller>,
        workers: Workers,
        supervisor: &Rc<SupervisorClient>,
    ) -> Self {
        Self {
            clients: Clients::new(config.allowed_addresses, poller, workers.clone()),
            interfaces: Interfaces::new(config.macs, workers.clone(), supervisor.clone()),
            channels: ChannelFactory::new(config.pipe_users, supervisor.clone()),
            claims: ClaimBroker::new(workers.clone(), supervisor.clone()),
            permits: PermitTable::new(workers.clone()),
            captures: Captures::new(workers.clone()),
            workers,
        }
    }

    pub(crate) fn clients(&self) -> &Clients {
        &self.clients
    }

    pub(crate) fn interfaces(&self) -> &Interfaces {
        &self.interfaces
    }

    pub(crate) fn captures(&mut self) -> &mut Captures {
        &mut self.captures
    }

    pub fn workers(&self) -> &Workers {
        &self.workers
    }

    pub fn add_client(
        &mut self,
        kind: ClientKind,
        process: Option<i32>,
        user: u32,
    ) -> Result<ClientId, Refusal> {
        self.clients.add(kind, process, user)
    }

    /// Removes a client with its capture, its endpoint and its claims.
    pub fn remove_client(&mut self, id: ClientId) {
        let _ = self.captures.stop(id);
        let Some((client, queues)) = self.clients.remove(id) else {
            return;
        };
        if let Some(Endpoint { interface, id, .. }) = client.endpoint {
            tracing::info!(
                "{}: endpoint {} is gone",
                self.interfaces[interface].name,
                id.0
            );
            self.interfaces.sync_groups_or_warn(interface);
        }
        usnet_sys::close_with_timeout((client, queues));
    }

    /// Removes the clients for which `predicate` holds.
    pub fn remove_clients(&mut self, predicate: impl Fn(&Client) -> bool) {
        let matching = self.clients.iter().filter(|(_, client)| predicate(client));
        for id in Vec::from_iter(matching.map(|(id, _)| id)) {
            self.remove_client(id);
        }
    }

    pub(super) fn watch_interfaces(&mut self, client: ClientId) {
        self.clients.watch_interfaces(client);
    }

    /// Gives a client an endpoint on an interface.
    pub(crate) fn attach(
        &mut self,
        client: ClientId,
        interface: InterfaceId,
        options: &ChannelOptions<'_>,
    ) -> Result<ClientEnd, Refusal> {
        if self.clients[client].endpoint.is_some() {
            let why = "this connection is attached already";
            return Err(Refusal::new(Code::Invalid, why));
        }
        let (kind, queues, end) =
            self.channels
                .open(&self.clients[client], &self.interfaces, interface, options)?;
        let named = (interface, &*self.interfaces[interface].name);
        let id = self.clients.add_endpoint(client, named, kind, queues)?;
        if let Err(error) = self.grant_permitted_ports(client, interface) {
            tracing::warn!(
                "endpoint {} lacks a port that it was allowed: {error}",
                id.0
            );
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
        let interface = &self.interfaces[nic];
        let (channel, queues, listener) = match pipe.zip(self.interfaces.netmap_memory(nic)) {
            Some((pipe, memory)) => (
                ChannelKind::Pipe,
                memory.open(&pipe, fd, interface.mtu)?,
                None,
            ),
            None => (ChannelKind::Socket, Queues::default(), Some(fd.into())),
        };
        let kind = ClientKind::Static {
            name,
            listener,
            connection: None,
        };
        let added = self.clients.add(kind, None, 0);
        let client = added.map_err(|refusal| io::Error::other(refusal.message))?;
        self.clients
            .add_endpoint(client, (nic, &interface.name), channel, queues)?;
        self.grant_permitted_ports(client, nic)
    }

    /// Accepts a connection for a static endpoint. Returns whether more may be waiting.
    pub(super) fn accept_static(&mut self, client: ClientId) -> bool {
        let open = |id, socket| {
            self.channels
                .open_connected(socket, self.interfaces[id].mtu)
        };
        self.clients.accept_static(client, open)
    }

    fn grant_permitted_ports(&self, client: ClientId, interface: InterfaceId) -> io::Result<()> {
        match self.permits.names(&self.clients[client]) {
            true => self
                .permits
                .apply(&[interface], &self.interfaces, &self.clients),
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
        self.claims
            .authorise(&self.clients, client, claim, shadow)?;
        while let Err(error) = self.claims.insert(id, claim, shared) {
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
        let result = self.claims.release(id, claim);
        if claim.joins_group() {
            self.interfaces.sync_groups_or_warn(interface);
        }
        result
    }

    /// See [`ClaimBroker::resolve_pending_binds`].
    pub(crate) fn resolve_pending_binds(&self) -> bool {
        self.claims.resolve_pending_binds(&self.clients)
    }

    pub(super) fn start_capture(
        &mut self,
        client: ClientId,
        filter: Filter,
        socket: Option<BorrowedFd<'_>>,
    ) -> Result<(), Refusal> {
        if self.clients[client].user != 0 {
            let why = "only root may capture; use sudo";
            return Err(Refusal::new(Code::Denied, why));
        }
        self.captures
            .start(client, filter, socket, &self.interfaces)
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
        self.set_interface((id, interface), id, None)
            .and_then(|()| self.interfaces.start_nic(id, wire, host))
            .inspect_err(|_| self.close_nic(id))
    }

    pub(crate) fn add_nic_queues(&mut self, id: InterfaceId, queues: Queues) -> io::Result<()> {
        self.interfaces.add_nic_queues(id, queues)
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
        self.set_interface((id, interface), id, None)?;
        self.retain_vlans(id, &vlans);
        for (vlan, interface) in vlans {
            let vlan_id = self.interfaces.vlan_id(id, vlan)?;
            self.set_interface((vlan_id, interface), id, Some(vlan))?;
        }
        self.clients.notify_watchers(&self.interfaces.to_reply());
        Ok(())
    }

    fn set_interface(
        &mut self,
        new: (InterfaceId, Interface),
        nic: InterfaceId,
        vlan: Option<Vlan>,
    ) -> io::Result<()> {
        let id = new.0;
        let grant = |all: &Interfaces| self.permits.apply(&[id], all, &self.clients);
        self.interfaces.set(new, nic, vlan, grant)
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
