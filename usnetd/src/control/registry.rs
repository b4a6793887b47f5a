//! The operations that change clients and interfaces, and keep those consistent with each other.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Instant;

use usnet_control::{ChannelKind, Code, Confinement, Refusal};
use usnet_devices::backend::netmap::Registration;
use usnet_devices::queue::Queues;
use usnet_packet::Vlan;
use usnet_packet::host::{Interface, StackedDevice};
use usnet_sys::{Poller, Seqpacket};

use super::channels::{ChannelOpener, ChannelOptions, ClientEnd};
use super::clients::{Client, ClientEndpoint, ClientId, ClientKind, Clients, StaticClient};
use super::interfaces::{Interfaces, Nic};
use super::permits::PermitTable;
use super::supervisor_client::{OrRefusal, SupervisorClient};
use crate::config::OnCrash;
use crate::dataplane::Workers;
use crate::ipc::ForwarderConfig;
use crate::permits::Permit;
use crate::switch::{EndpointId, InterfaceId};

/// The control thread's state. Both control protocols and the supervisor's commands act on it.
///
/// A change that concerns one table is a method of that table. The methods here span several.
pub struct Registry {
    pub clients: Clients,
    pub(crate) interfaces: Interfaces,
    permits: PermitTable,
    pub workers: Workers,
    pub(crate) supervisor: SupervisorClient,
    pub(super) config: ForwarderConfig,
    // The rest is only for status reports.
    pub(super) started: Instant,
    pub(crate) confinement: Confinement,
    pub(crate) on_crash: OnCrash,
    /// How many datagrams on the prototype's socket had each outcome.
    pub(crate) legacy_outcomes: BTreeMap<String, u64>,
}

impl Registry {
    pub(crate) fn new(
        config: ForwarderConfig,
        poller: Rc<Poller>,
        workers: Workers,
        supervisor: Seqpacket,
    ) -> Self {
        Self {
            clients: Clients::new(config.allowed_addresses.clone(), poller, workers.clone()),
            interfaces: Interfaces::new(config.macs.clone(), workers.clone()),
            permits: PermitTable::default(),
            supervisor: SupervisorClient {
                socket: supervisor,
                workers: workers.clone(),
                commands: Default::default(),
            },
            workers,
            config,
            started: Instant::now(),
            confinement: Confinement::default(),
            on_crash: OnCrash::default(),
            legacy_outcomes: BTreeMap::new(),
        }
    }

    /// Removes a client with its capture, its endpoint and its claims.
    pub(crate) fn remove_client(&mut self, id: ClientId) {
        let Some((client, queues)) = self.clients.remove(id) else {
            return;
        };
        if let Some(ClientEndpoint { interface, id, .. }) = client.endpoint {
            let name = &self.interfaces[interface].name;
            tracing::info!("{name}: endpoint {} is gone", id.0);
            self.sync_groups_or_warn(interface);
        }
        // Unread messages in its sockets can hold fds whose `close` blocks.
        usnet_sys::close_with_timeout((client.kind, queues));
    }

    pub fn remove_clients(&mut self, predicate: impl Fn(&Client) -> bool) {
        for id in self.clients.ids(predicate) {
            self.remove_client(id);
        }
    }

    /// Gives a client an endpoint on an interface.
    pub(crate) fn attach(
        &mut self,
        client: ClientId,
        interface: InterfaceId,
        options: ChannelOptions,
    ) -> OrRefusal<ClientEnd> {
        if self.clients[client].endpoint.is_some() {
            let why = "this connection is attached already";
            return Err(Refusal::new(Code::Invalid, why));
        }
        let opener = ChannelOpener {
            client: &self.clients[client],
            id: interface,
            interfaces: &self.interfaces,
            pipe_users: &self.config.pipe_users,
            supervisor: &self.supervisor,
        };
        let (kind, (queues, end)) = opener.open(options)?;
        let (clients, name) = (&mut self.clients, &self.interfaces[interface].name);
        let EndpointId(id) = clients.add_endpoint(client, interface, name, kind, queues)?;
        if let Err(error) = self.grant_permitted_ports(client, interface) {
            tracing::warn!("endpoint {id} did not get a port that a rule allows it: {error}");
        }
        Ok(end)
    }

    /// `fd` belongs to the netmap `pipe`. Without a pipe, it is a listening socket.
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
        let clients = &mut self.clients;
        let client = clients.add(kind, None, 0);
        let client = client.map_err(|refusal| io::Error::other(refusal.message))?;
        clients.add_endpoint(client, nic, interface, channel, queues)?;
        self.grant_permitted_ports(client, nic)
    }

    fn grant_permitted_ports(&self, client: ClientId, interface: InterfaceId) -> io::Result<()> {
        let tables = (&self.interfaces, &self.clients, &self.workers);
        match self.permits.names(&self.clients[client]) {
            true => self.permits.apply(&[interface], tables),
            false => Ok(()),
        }
    }

    pub(crate) fn load_permits(&mut self, page: Vec<Permit>, is_last: bool) -> io::Result<()> {
        let tables = (&self.interfaces, &self.clients, &self.workers);
        self.permits.load(page, is_last, tables)
    }

    pub(super) fn sync_groups_or_warn(&mut self, id: InterfaceId) {
        if let Err(refusal) = self.interfaces.sync_groups(id, &self.supervisor) {
            tracing::warn!("{}: {}", self.interfaces[id].name, refusal.message);
        }
    }

    /// Starts switching a NIC, with its queues to the wire and to the kernel.
    pub fn open_nic(
        &mut self,
        id: InterfaceId,
        nic: Nic,
        interface: Interface,
        links: [Queues; 2],
    ) -> io::Result<()> {
        self.interfaces.open_nics.insert(id, nic);
        self.set_interface(id, None, interface)
            .and_then(|()| self.interfaces.start_nic(id, links))
            .inspect_err(|_| self.close_nic(id))
    }

    /// Closes a NIC's queues and removes its VLANs. The NIC's own endpoints and claims stay.
    pub(crate) fn close_nic(&mut self, id: InterfaceId) {
        self.retain_vlans(id, &[]);
        self.interfaces.close_nic(id);
        self.clients.notify_watchers(&self.interfaces.to_reply());
    }

    /// Applies the current properties of an open NIC and of the devices on it.
    pub fn update_nic(
        &mut self,
        id: InterfaceId,
        interface: Interface,
        vlans: Vec<(Vlan, Interface)>,
        stacked: Vec<StackedDevice>,
    ) -> io::Result<()> {
        let nic = self.interfaces.open_nics.get_mut(&id);
        let nic = nic.ok_or(ErrorKind::NotFound)?;
        nic.stacked = stacked;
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
        to: Interface,
    ) -> io::Result<()> {
        let (clients, workers) = (&self.clients, &self.workers);
        let grant = |all: &Interfaces, id| self.permits.apply(&[id], (all, clients, workers));
        let id = self.interfaces.set(nic, vlan, to, grant)?;
        self.sync_groups_or_warn(id);
        Ok(())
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
