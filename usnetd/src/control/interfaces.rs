//! The switched interfaces as the control thread knows them, and the supervisor's orders about them.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use usnet_control::{Code, Refusal, Reply};
use usnet_devices::backend::netmap::Memory;
use usnet_devices::backend::{Handover, XdpQueues};
use usnet_packet::Vlan;
use usnet_packet::host::Interface;

use super::Carrier;
use super::clients::Tie;
use super::server::Server;
use crate::config::MAX_NICS;
use crate::ipc::{MAX_VLANS, PrivilegedRequest};
use crate::switch::{InterfaceId, Link};

/// A NIC, or a VLAN on one.
pub(super) struct Switched {
    pub(super) interface: Interface,
    /// For a NIC, itself.
    pub(super) nic: InterfaceId,
    vlan: Option<Vlan>,
    /// The groups that the supervisor has joined for it.
    groups: Vec<IpAddr>,
}

/// A NIC whose queues are open.
#[derive(Default)]
pub(super) struct Opened {
    pub(super) backend: String,
    pub(super) queues: usize,
    /// On netmap, where pipes are opened.
    pub(super) memory: Option<Memory>,
    max_mtu: Option<usize>,
    inherited: bool,
}

impl Server {
    /// The interfaces that are there now.
    pub(super) fn present(&self) -> impl Iterator<Item = (InterfaceId, &Interface)> {
        let open = self.switched.iter();
        open.filter(|(_, switched)| self.opened.contains_key(&switched.nic))
            .map(|(&id, switched)| (id, &switched.interface))
    }

    pub(super) fn interfaces(&self) -> Reply {
        let interfaces = self.present().map(|(_, interface)| interface.clone());
        Reply::Interfaces {
            interfaces: interfaces.collect(),
        }
    }

    pub(super) fn interface_named(&self, name: &str) -> Result<InterfaceId, Refusal> {
        let mut all = self.switched.iter();
        let found = all.find(|(_, switched)| switched.interface.name == name);
        let why = format_args!("the switch holds no interface {name:?}");
        found
            .map(|(&id, _)| id)
            .ok_or_else(|| Refusal::new(Code::NotFound, why))
    }

    pub(super) fn open(
        &mut self,
        nic: InterfaceId,
        handover: &Handover,
        descriptors: Vec<OwnedFd>,
        inherited: bool,
    ) -> io::Result<()> {
        let mut links = handover.open(descriptors)?;
        let opened = Opened {
            backend: handover.backend().to_string(),
            queues: links.nic.receive.len().max(links.nic.transmit.len()),
            memory: links.memory.take(),
            max_mtu: links.max_mtu,
            inherited,
        };
        self.opened.insert(nic, opened);
        let outcome = self.update(nic, nic, None, handover.interface().clone());
        let outcome = outcome.and_then(|()| {
            self.workers
                .all(move |plane, now| plane.switch().take_over(nic, inherited, now));
            self.workers.add(nic, Link::Nic, links.nic, 0)?;
            // The first has all that belongs to no flow already.
            self.workers
                .add(nic, Link::Host, links.host, self.workers.count() - 1)
        });
        outcome.inspect_err(|_| self.close(nic))
    }

    pub(super) fn grow(
        &mut self,
        nic: InterfaceId,
        growth: XdpQueues,
        descriptors: Vec<OwnedFd>,
    ) -> io::Result<()> {
        let opened = self.opened.get_mut(&nic).ok_or(io::ErrorKind::NotFound)?;
        let (queues, _) = growth.open(descriptors)?;
        let first = opened.queues;
        opened.queues += queues.receive.len();
        self.workers.add(nic, Link::Nic, queues, first)
    }

    pub(super) fn close(&mut self, nic: InterfaceId) {
        self.keep_vlans(nic, &[]);
        self.opened.remove(&nic);
        let links = [Link::Nic, Link::Host];
        drop(self.workers.each(move |plane, now| {
            plane.switch().suspend_interface(nic, now);
            links.map(|link| plane.remove(nic, link))
        }));
        self.announce();
    }

    pub(super) fn describe(
        &mut self,
        nic: InterfaceId,
        interface: Interface,
        vlans: Vec<(Vlan, Interface)>,
    ) -> io::Result<()> {
        let opened = self.opened.get(&nic).ok_or(io::ErrorKind::NotFound)?;
        if let Some(most) = opened.max_mtu.filter(|&most| interface.mtu > most) {
            let (name, backend) = (&interface.name, &opened.backend);
            tracing::error!("{name}: on this kernel, {backend} loses packets above {most} bytes");
        }
        self.update(nic, nic, None, interface)?;
        self.keep_vlans(nic, &vlans);
        for (vlan, interface) in vlans {
            let ids = || (MAX_NICS..MAX_NICS + MAX_VLANS).map(InterfaceId);
            let has = |id| self.switched.get(&id).map(|known| (known.nic, known.vlan));
            let id = ids()
                .find(|&id| has(id) == Some((nic, Some(vlan))))
                .or_else(|| ids().find(|&id| has(id).is_none()));
            self.update(
                id.ok_or(io::ErrorKind::QuotaExceeded)?,
                nic,
                Some(vlan),
                interface,
            )?;
        }
        self.announce();
        Ok(())
    }

    /// Adds an interface, or changes it.
    fn update(
        &mut self,
        id: InterfaceId,
        nic: InterfaceId,
        vlan: Option<Vlan>,
        interface: Interface,
    ) -> io::Result<()> {
        let (inherited, before) = (self.opened[&nic].inherited, self.switched.remove(&id));
        let (is_new, name) = (before.is_none(), interface.name.clone());
        let macs = [&[interface.mac], &self.policy.macs[..]].concat();
        let (mtu, index) = (interface.mtu, interface.index);
        let same_device = before.filter(|before| before.interface.index == index);
        let switched = Switched {
            interface,
            nic,
            vlan,
            groups: same_device.map_or(Vec::new(), |before| before.groups),
        };
        self.switched.insert(id, switched);
        if is_new {
            self.workers.all(move |plane, now| {
                plane.switch().clear_interface(id);
                plane.switch().take_over(id, inherited, now);
            });
            self.regrant(&[id])?;
        }
        self.workers.all(move |plane, _| {
            plane.switch().set_macs(id, macs);
            plane.captures().names.insert(id, name);
            plane.set_carrier(
                id,
                Some(Carrier {
                    nic,
                    vlan,
                    index,
                    mtu,
                }),
            );
        });
        self.mend_groups(id);
        Ok(())
    }

    /// Removes a NIC's other VLANs, with their endpoints.
    fn keep_vlans(&mut self, nic: InterfaceId, kept: &[(Vlan, Interface)]) {
        let is_gone = |vlan| kept.iter().all(|&(kept, _)| kept != vlan);
        let all = self.switched.iter();
        let gone = all.filter(|(_, known)| known.nic == nic && known.vlan.is_some_and(is_gone));
        for id in Vec::from_iter(gone.map(|(&id, _)| id)) {
            let clients = self.clients.iter();
            let on_it = clients
                .filter(|(_, client)| client.endpoint.is_some_and(|own| own.interface == id));
            for token in Vec::from_iter(on_it.map(|(&token, _)| token)) {
                self.dismiss(token);
            }
            self.switched.remove(&id);
            self.workers.all(move |plane, _| {
                plane.set_carrier(id, None);
                plane.switch().clear_interface(id);
            });
        }
    }

    /// Tells those who watch the interfaces how they are now.
    fn announce(&mut self) {
        let reply = self.interfaces();
        for client in self.clients.values().filter(|client| client.watches) {
            if let Tie::Control(socket) = &client.tie
                && socket.send(&reply).is_err()
            {
                socket.hang_up();
            }
        }
    }

    /// Has the host in the groups that the interface's endpoints have joined, so that the NIC and
    /// the network let them through.
    pub(super) fn follow_groups(&mut self, id: InterfaceId) -> Result<(), Refusal> {
        let mut groups: Vec<_> = self.workers.one(0, move |plane, _| {
            plane.switch().claims(id).groups().collect()
        });
        groups.dedup();
        let Switched {
            interface,
            groups: joined,
            ..
        } = &self.switched[&id];
        if groups != *joined {
            let favour = PrivilegedRequest::JoinGroups {
                interface: interface.index,
                groups: groups.clone(),
            };
            self.switched
                .entry(id)
                .and_modify(|known| known.groups = groups);
            self.ask(favour, &[])?;
        }
        Ok(())
    }

    /// As [`Self::follow_groups`], where no client is waiting for the outcome.
    pub(super) fn mend_groups(&mut self, id: InterfaceId) {
        if let Err(refusal) = self.follow_groups(id) {
            tracing::warn!("{}: {}", self.switched[&id].interface.name, refusal.message);
        }
    }
}
