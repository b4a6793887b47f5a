//! The exclusive right to change one NIC, and the undoing of those changes.
//!
//! The NIC's TAP serves as the lock: its name follows from the NIC's index, and only one process
//! can attach to it. Each change first goes into the [`UndoRecord`] in the TAP's alias.
//! If the owner is killed the TAP stays. The next owner then undoes the changes or, if the NIC was
//! left guarded, continues from there. `hooks` says what happens to the NIC's traffic meanwhile.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use netlink_packet_route::link::LinkAttribute;
use tracing::{error, info, warn};
use usnet_sys::bpf::{self, tcx};
use usnet_sys::ethtool::Offloads;
use usnet_sys::netlink::tc::{self, Direction, Hook};
use usnet_sys::netlink::{Netlink, qdisc};
use usnet_sys::{Context, ethtool, retry_while_busy, tap};

use super::lower::{self, Merging};
use super::record::{Journal, UndoRecord};
use super::{migration, stand_in, xdp_program};
use crate::host::netdev::Netdev;

/// Egress is hooked first, so that the switch has seen a flow's outgoing packet before it gets the
/// reply.
pub(super) const DIRECTIONS: [Direction; 2] = [Direction::Egress, Direction::Ingress];

const TAP_PREFIX: &str = "usnet";
/// The TAP's index is the NIC's plus this, so that it is the same after a restart.
const INDEX_OFFSET: u32 = 1_000_000;

/// The TAP of the NIC with this index, if it has one.
pub(super) fn find_tap(netlink: &mut Netlink, nic: u32) -> Option<Netdev> {
    Netdev::by_index(netlink, INDEX_OFFSET + nic).ok()
}

fn open_tap(netlink: &mut Netlink, nic: u32) -> io::Result<(Netdev, OwnedFd)> {
    let name = format!("{TAP_PREFIX}{nic}");
    let device = match retry_while_busy(|| tap::open(&name, INDEX_OFFSET + nic)) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            let why = format!("another usnetd holds it (the device {name} is in use)");
            return Err(io::Error::new(error.kind(), why));
        }
        result => result.context(format_args!("opening the TAP {name}"))?.0,
    };
    let tap = Netdev::by_name(netlink, &name)?;
    if tap.index != INDEX_OFFSET + nic {
        return Err(io::Error::other(format!("the device {name} is in the way")));
    }
    Ok((tap, device))
}

/// The lock on one NIC. Dropping it undoes all changes and removes the TAP, unless the record says
/// that the NIC stays guarded.
pub(super) struct NicLock {
    pub(super) netlink: Netlink,
    pub(super) tap: Netdev,
    /// The descriptor for the TAP's frames.
    pub(super) device: OwnedFd,
    /// The saved qdiscs are too large for the alias, so only this process can restore them.
    qdiscs: qdisc::Tree,
    /// Whether the previous owner ended without releasing the NIC.
    pub(super) inherited: bool,
    /// The NIC's index.
    pub(super) nic: u32,
    /// Change it only through [`Self::update_record`].
    record: UndoRecord,
}

impl NicLock {
    /// Takes the lock for a NIC. The error is `ResourceBusy` if a live process has it.
    pub(super) fn take(nic: u32) -> io::Result<Self> {
        let mut lock = Self::attach(nic)?;
        if lock.record.guarded {
            lock.inherited = true;
        } else if !lock.tap.alias.is_empty() {
            info!("cleaning up after a usnetd that was killed");
            lock.undo()?;
            drop(lock);
            lock = Self::attach(nic)?;
            lock.inherited = true;
        }
        Ok(lock)
    }

    fn attach(nic: u32) -> io::Result<Self> {
        let mut netlink = Netlink::route()?;
        let (tap, device) = open_tap(&mut netlink, nic)?;
        Ok(Self {
            record: UndoRecord::of(&tap),
            netlink,
            tap,
            device,
            qdiscs: qdisc::Tree::default(),
            inherited: false,
            nic,
        })
    }

    /// The indexes of the NICs that are locked, or were locked by a process that was killed.
    pub(super) fn locked_nics() -> io::Result<Vec<u32>> {
        let nic = |netdev: &Netdev| {
            let nic = netdev.index.checked_sub(INDEX_OFFSET)?;
            (netdev.name == format!("{TAP_PREFIX}{nic}")).then_some(nic)
        };
        let netdevs = Netdev::all(&mut Netlink::route()?)?;
        Ok(netdevs.iter().filter_map(nic).collect())
    }

    /// Finishes the work of an owner that was killed while it replaced the interface called `name`.
    pub(super) fn recover_missing(name: &str) -> io::Result<()> {
        let netlink = &mut Netlink::route()?;
        for nic in Self::locked_nics()? {
            let pci = find_tap(netlink, nic).and_then(|tap| UndoRecord::of(&tap).pci);
            if pci.is_some_and(|it| it.name == name) && Netdev::find(netlink, nic)?.is_none() {
                Self::attach(nic)?.undo()?;
            }
        }
        Ok(())
    }

    pub(super) fn record(&self) -> &UndoRecord {
        &self.record
    }

    /// Whether someone has deleted the TAP.
    fn has_lost_tap(&mut self) -> bool {
        matches!(Netdev::find(&mut self.netlink, self.tap.index), Ok(None))
    }

    /// Makes a new TAP with the same record, if someone has deleted the old one.
    pub(super) fn replace_lost_tap(&mut self) -> io::Result<()> {
        if self.has_lost_tap() {
            (self.tap, self.device) = open_tap(&mut self.netlink, self.nic)?;
            // The moved addresses were deleted with the old TAP.
            self.update_record(|record| record.moved_addresses = false)?;
        }
        Ok(())
    }

    pub(super) fn journal(&mut self) -> Journal<'_> {
        Journal {
            netlink: &mut self.netlink,
            nic: self.nic,
            tap: &self.tap,
            device: self.device.as_fd(),
            record: &mut self.record,
        }
    }

    pub(super) fn update_record(&mut self, change: impl FnOnce(&mut UndoRecord)) -> io::Result<()> {
        self.journal().update_record(change)
    }

    /// Looks the NIC up again, since it may have been renamed or deleted.
    fn find_nic(&mut self) -> io::Result<Option<Netdev>> {
        Netdev::find(&mut self.netlink, self.nic)
    }

    /// Turns offloads off, after recording the NIC's original features.
    pub(super) fn disable_offloads(&mut self, nic: &Netdev, offloads: Offloads) -> io::Result<()> {
        if self.record.offloads.is_empty() {
            let before = ethtool::requested(&nic.name).context("reading its offloads")?;
            self.update_record(|record| record.offloads = before)?;
        }
        // First, since the kernel passes a change of LRO on to the devices below.
        self.disable_lower_merging(nic)?;
        ethtool::disable(&nic.name, offloads).context("turning offloads off")
    }

    /// Turns merging off in the devices below the NIC, unless its own offloads are untouched.
    pub(super) fn disable_lower_merging(&mut self, nic: &Netdev) -> io::Result<()> {
        if self.record.offloads.is_empty() {
            return Ok(());
        }
        let all = Netdev::all(&mut self.netlink)?;
        let exists = |known: &Merging| all.iter().any(|it| it.index == known.index());
        if !self.record.lower.iter().all(exists) {
            self.update_record(|record| record.lower.retain(exists))?;
        }
        for (merging, name) in Merging::find(&mut self.netlink, nic)? {
            let known = &self.record.lower;
            if known.iter().all(|it| it.index() != merging.index()) {
                if known.len() == lower::MAX_DEVICES {
                    let fix = format!("ethtool -K {name} gro off lro off rx-gro-hw off");
                    warn!("{name} merges TCP segments before the switch gets them; run `{fix}`");
                    continue;
                }
                self.update_record(|record| record.lower.push(merging))?;
            }
            let turned_off = ethtool::set(&name, &ethtool::MERGING, false);
            turned_off.context(format_args!("turning {name}'s offloads off"))?;
        }
        Ok(())
    }

    /// Attaches an XDP program, in place of any that an earlier owner has left.
    pub(super) fn attach_xdp(&mut self, program: BorrowedFd<'_>) -> io::Result<()> {
        let (id, nic) = (bpf::program_id(program)?, self.nic);
        let nic = Netdev::by_index(&mut self.netlink, nic)?;
        self.update_record(|record| {
            record.xdp.retain(|&old| Some(old) == nic.xdp_program);
            record.xdp.push(id);
        })?;
        xdp_program::attach(&mut self.netlink, &nic, program, &self.record.xdp)
    }

    /// Saves the NIC's qdiscs for [`Self::restore_qdisc`].
    pub(super) fn save_qdisc(&mut self) -> io::Result<()> {
        let root = qdisc::root(&mut self.netlink, self.nic)?;
        self.qdiscs = qdisc::Tree::save(&mut self.netlink, self.nic)?;
        self.update_record(|record| record.root_qdisc = Some(root))
    }

    /// Restores the root qdisc. netmap's generic adapter replaces it, and leaves a `pfifo` behind.
    pub(super) fn restore_qdisc(&mut self) -> io::Result<()> {
        let Some((before, nic)) = self.record.root_qdisc.clone().zip(self.find_nic()?) else {
            return Ok(());
        };
        let (tree, netlink) = (mem::take(&mut self.qdiscs), &mut self.netlink);
        let now = qdisc::root(netlink, nic.index)?;
        if now == before {
            return Ok(());
        }
        if !now.is_empty() {
            qdisc::reset(netlink, nic.index)?;
        }
        if !before.is_empty() && !tree.restore(netlink, nic.index)? {
            let name = nic.name;
            warn!("{name}: the qdisc {before} could not be fully restored; set it up again");
        }
        Ok(())
    }

    /// Restores the NIC's XDP program, addresses, qdisc and offloads. The hooks stay.
    fn restore(&mut self, nic: &Netdev) -> io::Result<()> {
        // Before the offloads, which veth ties to having such a program.
        xdp_program::detach(&mut self.netlink, nic.index, &self.record.xdp)?;
        let has_new_interface = self.record.pci.is_some();
        if has_new_interface {
            stand_in::unpark(&mut self.journal(), nic)?;
        } else if self.record.moved_addresses {
            migration::migrate(&mut self.netlink, &self.tap, nic, migration::OnLoss::Warn)?;
        }
        self.restore_qdisc().context("restoring the qdisc")?;
        if !self.record.offloads.is_empty() {
            ethtool::restore(&nic.name, &self.record.offloads, has_new_interface)
                .context("restoring offloads")?;
        }
        Ok(())
    }

    /// The devices below the NIC may outlive it.
    fn restore_lower(&mut self) -> io::Result<()> {
        let mut devices = self.record.lower.iter();
        (devices.try_for_each(|it| it.restore(&mut self.netlink))).context("restoring offloads")
    }

    /// Undoes one backend's changes to the NIC and the TAP. The NIC's hooks stay.
    pub(super) fn undo_backend(&mut self, nic: &Netdev) -> io::Result<()> {
        self.restore(nic)?;
        self.restore_lower()?;
        tc::remove_qdisc(&mut self.netlink, self.tap.index)?;
        self.tap.take_down(&mut self.netlink)?;
        self.update_record(|record| {
            (record.offloads, record.lower, record.xdp, record.backend) = Default::default();
            (record.root_qdisc, record.moved_addresses, record.pci) = (None, false, None);
        })
    }

    /// Removes our hooks, and the `clsact` qdisc if we added it and nobody else uses it.
    fn remove_hooks(&mut self) -> io::Result<()> {
        let mut has_others = false;
        for hook in DIRECTIONS.map(|it| Hook(self.nic, it)) {
            tcx::detach(hook, &self.record.programs)?;
            if self.record.tc_filters {
                has_others |= tc::remove_filters(&mut self.netlink, hook)?.others;
            }
        }
        if self.record.added_clsact && !has_others {
            tc::remove_qdisc(&mut self.netlink, self.nic)?;
        }
        Ok(())
    }

    /// Undoes all changes. After an error the record stays, for another attempt.
    pub(super) fn undo(&mut self) -> io::Result<()> {
        stand_in::give_back(&mut self.journal()).context("returning it to its driver")?;
        if let Some(nic) = self.find_nic()? {
            self.remove_hooks().context("removing hooks")?;
            self.restore(&nic)?;
        }
        self.restore_lower()?;
        self.record = UndoRecord::default();
        if self.has_lost_tap() {
            return Ok(());
        }
        self.tap
            .set(&mut self.netlink, LinkAttribute::IfAlias("{}".into()))?;
        tap::persist(self.device.as_fd(), false)
    }
}

impl Drop for NicLock {
    fn drop(&mut self) {
        // If the NIC or the TAP with the record is gone, no later usnetd could take over.
        let stays_guarded =
            self.record.guarded && !matches!(self.find_nic(), Ok(None)) && !self.has_lost_tap();
        if !stays_guarded && let Err(error) = self.undo() {
            let nic = self.nic;
            error!("interface {nic} is not as it was ({error}); `usnetd --release` tries again");
        }
    }
}
