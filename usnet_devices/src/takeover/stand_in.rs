//! Replaces a PCI NIC's interface by a *stand-in*, a TAP with the same name, index and settings, and back.
//!
//! The kernel deletes an interface with all its addresses and routes when its driver is unbound. So each swap first
//! *parks* them on the lock's TAP. The host never lacks an address, and if we are killed at any point, the
//! record tells the next owner enough to finish.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage, State};
use nix::sched::{CloneFlags, setns};
use usnet_sys::netlink::{Netlink, qdisc};
use usnet_sys::{Context, ethtool, retry_while_busy, tap};

use super::migration::{self, OnLoss};
use super::record::{Journal, PciRecord, UndoRecord};
use crate::backend::virtio;
use crate::host::namespace::{new_namespace, on_new_thread};
use crate::host::netdev::{self, Netdev};
use crate::pci::Slot;

pub(super) fn is_stand_in(record: &UndoRecord, nic: &Netdev) -> bool {
    record.pci.is_some() && nic.kind.as_deref() == Some("tun")
}

/// The PCI device of a NIC that the kernel drives, if it can be taken without loss.
pub(super) fn check(netlink: &mut Netlink, nic: &Netdev, pairs: usize) -> io::Result<Slot> {
    let slot = virtio::pci_slot(&nic.name)?;
    virtio::check_host(&slot, pairs)?;
    new_namespace().context(format_args!(
        "it needs CAP_SYS_ADMIN; {}",
        virtio::PRIVILEGES
    ))?;
    migration::check(netlink, nic)?;
    let upper = Netdev::all(netlink)?
        .into_iter()
        .find(|it| it.parent == Some(nic.index) || nic.master == Some(it.index));
    let obstacle = (upper.map(|it| it.name)).or(nic.xdp_program.map(|_| "an XDP program".into()));
    obstacle.map_or(Ok(slot), |what| Err(would_be_lost(&what)))
}

pub(super) fn would_be_lost(what: &str) -> io::Error {
    let why = format!(
        "{what} depends on the kernel's interface, which would disappear; use the backend packet"
    );
    io::Error::new(ErrorKind::Unsupported, why)
}

/// The settings that are not parked, but pass directly from an interface to its replacement.
struct LinkSettings {
    link: LinkMessage,
    qdiscs: Option<qdisc::Tree>,
}

impl LinkSettings {
    fn save(netlink: &mut Netlink, index: u32) -> io::Result<Self> {
        let Some(Message::NewLink(link)) = netlink
            .request(Message::GetLink(netdev::message(index)), 0)?
            .pop()
        else {
            return Err(ErrorKind::NotFound.into());
        };
        let has_own_qdisc = !qdisc::root(netlink, index)?.is_empty();
        let qdiscs = has_own_qdisc
            .then(|| qdisc::Tree::save(netlink, index))
            .transpose()?;
        Ok(Self { link, qdiscs })
    }

    fn restore(self, netlink: &mut Netlink, nic: &Netdev) -> io::Result<()> {
        for attribute in self.link.attributes {
            match attribute {
                LinkAttribute::TxQueueLen(_)
                | LinkAttribute::Group(_)
                | LinkAttribute::IfAlias(_) => nic.set(netlink, attribute)?,
                LinkAttribute::PropList(_) => {
                    let mut names = netdev::message(nic.index);
                    names.attributes.push(attribute);
                    // udev may have given it these names already.
                    let _ =
                        netlink.execute(Message::NewLinkProp(names), NLM_F_CREATE | NLM_F_APPEND);
                }
                _ => {}
            }
        }
        let mask =
            LinkFlags::Promisc | LinkFlags::Allmulti | LinkFlags::Multicast | LinkFlags::Noarp;
        nic.set_flags(netlink, self.link.header.flags & mask, mask)?;
        if self
            .qdiscs
            .is_some_and(|tree| !tree.restore(netlink, nic.index).unwrap_or(false))
        {
            tracing::warn!(
                "{}: its qdisc could not be fully restored; set it up again",
                nic.name
            );
        }
        Ok(())
    }
}

/// Parks the settings of `old`, and has `replace` make a new interface with its index. That one is still down.
fn swap(
    journal: &mut Journal<'_>,
    old: Option<&Netdev>,
    replace: impl FnOnce(&mut Netlink) -> io::Result<()>,
) -> io::Result<()> {
    let mut settings = None;
    if let Some(old) = old {
        settings = Some(LinkSettings::save(journal.netlink, old.index)?);
        let (is_parked, tap) = (journal.record.moved_addresses, journal.tap.clone());
        let on_loss = if is_stand_in(journal.record, old) {
            OnLoss::Warn
        } else {
            OnLoss::Fail
        };
        if !is_parked {
            migration::imitate(journal.netlink, old, &tap)?;
            journal.update_record(|record| record.moved_addresses = true)?;
        }
        migration::migrate(journal.netlink, old, &tap, on_loss)?;
        if !is_parked {
            migration::copy_address_generation(journal.netlink, old, &tap)?;
        }
    }
    replace(journal.netlink)?;
    // Our hooks have gone with the old interface.
    journal
        .update_record(|it| (it.tc_filters, it.programs, it.added_clsact) = Default::default())?;
    let new = Netdev::by_index(journal.netlink, journal.nic)?;
    settings.map_or(Ok(()), |it| it.restore(journal.netlink, &new))
}

/// Brings the NIC's present interface up with the parked settings, if there are any.
pub(super) fn unpark(journal: &mut Journal<'_>, nic: &Netdev) -> io::Result<()> {
    if !journal.record.moved_addresses {
        return Ok(());
    }
    let netlink = &mut *journal.netlink;
    let tap = Netdev::by_index(netlink, journal.tap.index)?;
    migration::imitate(netlink, &tap, nic)?;
    migration::migrate(netlink, &tap, nic, OnLoss::Warn)?;
    migration::copy_address_generation(netlink, &tap, nic)?;
    // Its link is up, but a TAP would report its state as unknown.
    nic.set(netlink, LinkAttribute::OperState(State::Up))?;
    journal.update_record(|record| record.moved_addresses = false)?;
    tap.take_down(journal.netlink)
}

/// Takes the NIC from its driver, unless that is done. Returns the device, and the stand-in's descriptor.
pub(super) fn take(journal: &mut Journal<'_>, nic: &Netdev) -> io::Result<(Slot, OwnedFd)> {
    let open =
        || retry_while_busy(|| tap::open(&nic.name, nic.index)).context("opening its stand-in");
    if let Some(pci) = journal
        .record
        .pci
        .as_ref()
        .filter(|_| is_stand_in(journal.record, nic))
    {
        return Ok((Slot::find(&pci.address)?, open()?.0));
    }
    let slot = virtio::pci_slot(&nic.name)?;
    let (offloads, queues) = (
        ethtool::requested(&nic.name)?,
        ethtool::receive_queues(&nic.name)?,
    );
    journal.update_record(|record| {
        let (address, name) = (slot.address.clone(), nic.name.clone());
        record.pci = Some(PciRecord {
            address,
            name,
            queues,
        });
        if record.offloads.is_empty() {
            record.offloads = offloads;
        }
    })?;
    let mut device = None;
    swap(journal, Some(nic), |_| {
        slot.take()?;
        tap::persist(device.insert(open()?.0).as_fd(), true)
    })?;
    Ok((slot, device.ok_or(ErrorKind::NotFound)?))
}

/// Returns the NIC to its driver, unless that has it. The device must be closed. Returns whether it did.
pub(super) fn give_back(journal: &mut Journal<'_>) -> io::Result<bool> {
    let old = Netdev::find(journal.netlink, journal.nic)?;
    let Some(mut pci) = journal.record.pci.clone() else {
        return Ok(false);
    };
    let slot = match Slot::find(&pci.address) {
        Ok(slot) => slot,
        Err(error) => {
            tracing::warn!("{} cannot be returned to its driver: {error}", pci.name);
            if old.is_some_and(|it| is_stand_in(journal.record, &it)) {
                journal
                    .netlink
                    .execute(Message::DelLink(netdev::message(journal.nic)), 0)?;
            }
            return Ok(false);
        }
    };
    match &old {
        Some(old) if !is_stand_in(journal.record, old) => return slot.give_back().map(|()| false),
        Some(old) => pci.name.clone_from(&old.name),
        None => {}
    }
    let index = journal.nic;
    journal.update_record(|record| record.pci = Some(pci.clone()))?;
    swap(journal, old.as_ref(), |netlink| {
        if old.is_some() {
            netlink.execute(Message::DelLink(netdev::message(index)), 0)?;
        }
        slot.give_back()?;
        claim_interface(&pci, index).context("restoring its name and index")?;
        ethtool::set_combined_queues(&pci.name, pci.queues)
    })?;
    Ok(true)
}

/// Finds the interface that the driver has made, in the machine's first network namespace, and gives it its old name
/// and index in ours. An index can change only on the way into a namespace, so it goes through a spare one.
fn claim_interface(pci: &PciRecord, index: u32) -> io::Result<()> {
    let (ours, spare) = (File::open("/proc/thread-self/ns/net")?, new_namespace()?);
    let move_on = |from: &File, to: &File, index: Option<u32>| {
        on_new_thread(|| {
            setns(from, CloneFlags::CLONE_NEWNET)?;
            let netlink = &mut Netlink::route()?;
            let is_it =
                |it: &Netdev| ethtool::bus_address(&it.name).is_ok_and(|it| it == pci.address);
            let found = Netdev::all(netlink)?.into_iter().find(is_it);
            let missing =
                io::Error::new(ErrorKind::ResourceBusy, "its driver has made no interface");
            let mut request = netdev::message(found.ok_or(missing)?.index);
            request.attributes = vec![
                LinkAttribute::NetNsFd(to.as_raw_fd()),
                LinkAttribute::IfName(pci.name.clone()),
            ];
            request
                .attributes
                .extend(index.map(|it| LinkAttribute::NewIfIndex(it as i32)));
            netlink.execute(Message::SetLink(request), 0)
        })
    };
    retry_while_busy(|| {
        let first = File::open("/proc/1/ns/net").ok();
        move_on(first.as_ref().unwrap_or(&ours), &spare, None)
    })?;
    move_on(&spare, &ours, Some(index))
}
