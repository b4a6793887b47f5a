//! The table of switched interfaces, which are NICs and the VLANs on them, and their multicast groups.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::ops::Index;

use usnet_control::{Code, Refusal, Reply};
use usnet_devices::backend::netmap::Memory;
use usnet_devices::queue::Queues;
use usnet_packet::host::{Interface, StackedDevice};
use usnet_packet::{Mac, Vlan};

use super::supervisor_client::{OrRefusal, SupervisorClient};
use crate::config::MAX_NICS;
use crate::dataplane::{InterfaceConfig, Worker, Workers};
use crate::ipc::{MAX_VLANS, PrivilegedRequest};
use crate::switch::{InterfaceId, Link};

/// A NIC whose queues are open.
#[derive(Default)]
pub struct Nic {
    pub(crate) backend: String,
    pub(crate) queue_count: usize,
    /// With netmap, the memory region in which pipes are opened.
    pub(crate) memory: Option<Memory>,
    /// The longest packet that the backend can carry, if it has a limit.
    pub(crate) max_mtu: Option<usize>,
    /// Whether the previous daemon on this NIC was killed.
    pub(crate) inherited: bool,
    /// The macvlans on it and on its VLANs. Their MAC addresses are the host's too.
    pub(crate) stacked: Vec<StackedDevice>,
}

struct InterfaceEntry {
    interface: Interface,
    config: InterfaceConfig,
    /// The multicast groups that the supervisor has joined on it.
    groups: Vec<IpAddr>,
}

pub(crate) struct Interfaces {
    /// The ids below `MAX_NICS` are NICs, and the rest VLANs. A NIC's entry stays while it is closed.
    table: BTreeMap<InterfaceId, InterfaceEntry>,
    pub(super) open_nics: BTreeMap<InterfaceId, Nic>,
    /// MAC addresses that the host has on every interface, besides the interface's own.
    extra_macs: Vec<Mac>,
    workers: Workers,
}

impl Index<InterfaceId> for Interfaces {
    type Output = Interface;

    fn index(&self, id: InterfaceId) -> &Interface {
        &self.table[&id].interface
    }
}

impl Interfaces {
    pub(super) fn new(extra_macs: Vec<Mac>, workers: Workers) -> Self {
        Self {
            table: BTreeMap::new(),
            open_nics: BTreeMap::new(),
            extra_macs,
            workers,
        }
    }

    /// All interfaces, including closed NICs.
    pub(crate) fn ids(&self) -> Vec<InterfaceId> {
        self.table.keys().copied().collect()
    }

    /// The interfaces whose NIC is open.
    pub(super) fn open(&self) -> impl Iterator<Item = (InterfaceId, &Interface)> {
        let all = self.table.iter();
        let open = all.filter(|(_, it)| self.open_nics.contains_key(&it.config.nic));
        open.map(|(&id, entry)| (id, &entry.interface))
    }

    pub(super) fn to_reply(&self) -> Reply {
        let interfaces = self.open().map(|(_, it)| it.clone()).collect();
        Reply::Interfaces { interfaces }
    }

    pub(crate) fn find(&self, name: &str) -> OrRefusal<InterfaceId> {
        let found = self.table.iter().find(|(_, it)| it.interface.name == name);
        let why = format_args!("the switch holds no interface {name:?}");
        Ok(*found.ok_or_else(|| Refusal::new(Code::NotFound, why))?.0)
    }

    pub(super) fn nic_of(&self, id: InterfaceId) -> InterfaceId {
        self.table[&id].config.nic
    }

    /// The NIC that carries an interface, unless it is closed.
    pub(super) fn nic(&self, id: InterfaceId) -> Option<&Nic> {
        self.open_nics.get(&self.nic_of(id))
    }

    pub(super) fn netmap_memory(&self, id: InterfaceId) -> Option<&Memory> {
        self.nic(id)?.memory.as_ref()
    }

    /// Starts forwarding on a NIC's two links: to the wire and to the kernel.
    pub(super) fn start_nic(&self, id: InterfaceId, links: [Queues; 2]) -> io::Result<()> {
        let (workers, inherited) = (&self.workers, self.open_nics[&id].inherited);
        workers.all(move |worker, now| worker.switch().topology[id].take_over(inherited, now));
        let [wire, kernel] = links;
        workers.add_queues(id, Link::Nic, wire, 0)?;
        // The last worker gets the kernel link, because the first handles all frames without a flow.
        workers.add_queues(id, Link::Kernel, kernel, workers.count() - 1)
    }

    pub(crate) fn add_nic_queues(&mut self, id: InterfaceId, queues: Queues) -> io::Result<()> {
        let nic = self.open_nics.get_mut(&id).ok_or(ErrorKind::NotFound)?;
        let first = nic.queue_count;
        nic.queue_count += queues.receive.len();
        self.workers.add_queues(id, Link::Nic, queues, first)
    }

    pub(super) fn close_nic(&mut self, id: InterfaceId) {
        self.open_nics.remove(&id);
        self.workers.all(move |worker, now| {
            worker.switch().topology.suspend_interface(id, now);
            [Link::Nic, Link::Kernel].map(|link| worker.remove_queues(id, link))
        });
    }

    pub(super) fn vlans(&self, nic: InterfaceId) -> Vec<(InterfaceId, Vlan)> {
        let on_nic = self.table.iter().filter(|(_, it)| it.config.nic == nic);
        Vec::from_iter(on_nic.filter_map(|(&id, entry)| Some((id, entry.config.vlan?))))
    }

    /// Adds or changes a NIC, or with `vlan` a VLAN on it. A new interface starts without claims, and
    /// `on_added` is called for it before it carries any frame.
    pub(super) fn set(
        &mut self,
        nic: InterfaceId,
        vlan: Option<Vlan>,
        interface: Interface,
        on_added: impl FnOnce(&Self, InterfaceId) -> io::Result<()>,
    ) -> io::Result<InterfaceId> {
        let known = self.vlans(nic).into_iter().find(|it| Some(it.1) == vlan);
        let vlan_ids = (MAX_NICS..MAX_NICS + MAX_VLANS).map(InterfaceId);
        let mut free = vlan_ids.filter(|id| !self.table.contains_key(id));
        let id = match (vlan, known) {
            (None, _) => nic,
            (_, Some((id, _))) => id,
            (_, None) => free.next().ok_or(ErrorKind::QuotaExceeded)?,
        };
        let (name, index, mtu) = (interface.name.clone(), interface.index, interface.mtu);
        let mut macs = [&[interface.mac], &self.extra_macs[..]].concat();
        let stacked = self
            .open_nics
            .get(&nic)
            .into_iter()
            .flat_map(|it| &it.stacked);
        macs.extend(
            stacked
                .filter(|it| it.parent == index)
                .map(|it| it.interface.mac),
        );
        let config = InterfaceConfig {
            nic,
            vlan,
            index,
            mtu,
        };
        let before = self.table.remove(&id);
        let is_new = before.is_none();
        // Group memberships belong to the kernel's device, so a new ifindex starts without any.
        let same_device = before.filter(|it| it.config.index == index);
        let entry = InterfaceEntry {
            interface,
            config,
            groups: same_device.map_or(Vec::new(), |it| it.groups),
        };
        self.table.insert(id, entry);
        if is_new {
            let inherited = self.open_nics[&nic].inherited;
            self.workers.all(move |worker, now| {
                worker.switch().topology.clear_interface(id);
                worker.switch().topology[id].take_over(inherited, now);
            });
            on_added(self, id)?;
        }
        self.workers.all(move |worker, _| {
            let interface = &mut worker.switch().topology[id];
            (interface.index, interface.host_macs) = (index, macs);
            worker.capture().interface_names.insert(id, name);
            worker.set_interface(id, Some(config));
        });
        Ok(id)
    }

    /// Removes a VLAN, which must have no endpoints.
    pub(super) fn remove(&mut self, id: InterfaceId) {
        self.table.remove(&id);
        self.workers.all(move |worker, _| {
            worker.set_interface(id, None);
            worker.switch().topology.clear_interface(id);
        });
    }

    /// Makes the host a member of exactly the multicast groups that the interface's claims name. The
    /// kernel then programs the NIC's filter, and sends the IGMP and MLD reports.
    pub(super) fn sync_groups(&mut self, id: InterfaceId, via: &SupervisorClient) -> OrRefusal {
        let list = move |it: &mut Worker, _| Vec::from_iter(it.switch().claims(id).groups());
        let mut groups = self.workers.one(0, list);
        groups.dedup();
        if let Some(entry) = self.table.get_mut(&id).filter(|it| it.groups != groups) {
            entry.groups.clone_from(&groups);
            let interface = entry.interface.index;
            via.request(PrivilegedRequest::JoinGroups { interface, groups }, &[])?;
        }
        Ok(())
    }
}
