//! The sole right to change one NIC, and the record of what was changed.
//!
//! Both are the NIC's TAP. Its name follows from the NIC's index, only one process can be attached
//! to it, and each change is noted in its alias before it is made. If the owner is killed, the TAP
//! stays, and the next owner either undoes what it says or, if the NIC was left shut, carries on.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_route::link::LinkAttribute;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use usnet_sys::netlink::Netlink;
use usnet_sys::{Context, ethtool, qdisc, retry_while_busy, tap, tc};

use super::{hooks, migration};
use crate::host::link::Link;

const TAP_PREFIX: &str = "usnet";
/// The TAP's index is the NIC's plus this, so that it is the same after a restart.
const INDEX_OFFSET: u32 = 1_000_000;

/// What there is to undo. A later release must still read it: fields may only be added.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Changes {
    /// The offloads that had been asked for.
    pub(super) offloads: Vec<u32>,
    /// Whether there may be tc filters.
    pub(super) hooks: bool,
    /// The ids of the tcx programs that there may be.
    #[serde(rename = "tcx")]
    pub(super) programs: Vec<u32>,
    pub(super) added_clsact: bool,
    /// The root qdisc, as [`qdisc::root`] gave it.
    pub(super) root_qdisc: Option<String>,
    pub(super) moved_addresses: bool,
    /// The name of the backend that they were made for.
    pub(super) backend: String,
    /// Whether the hooks are to keep the wire from the kernel when their owner is gone.
    #[serde(rename = "closed")]
    pub(super) guarded: bool,
    /// Whether they do that by the shield.
    pub(super) shield: bool,
}

/// The TAP of the NIC with this index, and what it has noted, if there is one.
pub(super) fn record(netlink: &mut Netlink, nic: u32) -> Option<(Link, Changes)> {
    let tap = Link::by_index(netlink, INDEX_OFFSET + nic).ok()?;
    let changes = serde_json::from_str(&tap.alias).unwrap_or_default();
    Some((tap, changes))
}

fn open_tap(netlink: &mut Netlink, nic: u32) -> io::Result<(Link, OwnedFd)> {
    let name = format!("{TAP_PREFIX}{nic}");
    let device = match retry_while_busy(|| tap::open(&name, INDEX_OFFSET + nic)) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            return Err(io::Error::new(
                error.kind(),
                format!("another usnetd holds it (the device {name} is in use)"),
            ));
        }
        result => result.context(format_args!("opening the TAP {name}"))?.0,
    };
    let tap = Link::by_name(netlink, &name)?;
    if tap.index != INDEX_OFFSET + nic {
        return Err(io::Error::other(format!("the device {name} is in the way")));
    }
    Ok((tap, device))
}

/// Unless the NIC is to stay shut, dropping it undoes all changes and removes the TAP.
pub(super) struct Lease {
    pub(super) netlink: Netlink,
    pub(super) tap: Link,
    pub(super) device: OwnedFd,
    /// Too large for the alias, so only its owner can put a configured root qdisc back.
    pub(super) qdiscs: qdisc::Tree,
    /// Whether the last owner did not hand the NIC back.
    pub(super) inherited: bool,
    pub(super) nic: u32,
    /// To be altered by [`Self::note`].
    pub(super) changes: Changes,
}

impl Lease {
    /// The error is `ResourceBusy` if a live process has it.
    pub(super) fn take(nic: u32) -> io::Result<Self> {
        let mut lease = Self::attach(nic)?;
        if lease.changes.guarded {
            lease.inherited = true;
        } else if !lease.tap.alias.is_empty() {
            tracing::info!("cleaning up after a usnetd that was killed");
            lease.undo()?;
            drop(lease);
            lease = Self::attach(nic)?;
            lease.inherited = true;
        }
        Ok(lease)
    }

    fn attach(nic: u32) -> io::Result<Self> {
        let mut netlink = Netlink::route()?;
        let (tap, device) = open_tap(&mut netlink, nic)?;
        let changes = serde_json::from_str(&tap.alias).unwrap_or_default();
        Ok(Self {
            netlink,
            tap,
            device,
            qdiscs: qdisc::Tree::default(),
            inherited: false,
            nic,
            changes,
        })
    }

    /// The indexes of the NICs that are held, or were by a process that was killed.
    pub(super) fn taken() -> io::Result<Vec<u32>> {
        let nic = |link: &Link| {
            link.index
                .checked_sub(INDEX_OFFSET)
                .filter(|nic| link.name == format!("{TAP_PREFIX}{nic}"))
        };
        Ok(Link::all(&mut Netlink::route()?)?
            .iter()
            .filter_map(nic)
            .collect())
    }

    /// Whether someone has deleted the TAP.
    pub(super) fn has_lost_tap(&mut self) -> bool {
        Link::by_index(&mut self.netlink, self.tap.index)
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// Makes a new TAP with the same record, if someone has deleted the old one.
    pub(super) fn replace_lost_tap(&mut self) -> io::Result<()> {
        if self.has_lost_tap() {
            (self.tap, self.device) = open_tap(&mut self.netlink, self.nic)?;
            // They have gone with it.
            self.note(|changes| changes.moved_addresses = false)?;
        }
        Ok(())
    }

    /// Notes a change that is about to be made.
    pub(super) fn note(&mut self, change: impl FnOnce(&mut Changes)) -> io::Result<()> {
        change(&mut self.changes);
        // An alias holds 255 bytes, so what is false is left out.
        let mut fields: BTreeMap<String, Value> = serde_json::from_value(json!(self.changes))?;
        fields.retain(|_, value| !matches!(value, Value::Null | Value::Bool(false)));
        let alias = LinkAttribute::IfAlias(serde_json::to_string(&fields)?);
        self.tap.set(&mut self.netlink, alias)?;
        tap::persist(self.device.as_fd(), true)
    }

    /// It may have been renamed. If it is gone, so is all that we did to it.
    fn nic(&mut self) -> io::Result<Option<Link>> {
        match Link::by_index(&mut self.netlink, self.nic) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            nic => nic.map(Some),
        }
    }

    /// netmap's generic adapter replaces the root qdisc, and leaves a `pfifo` behind.
    pub(super) fn restore_qdisc(&mut self) -> io::Result<()> {
        let Some((before, nic)) = self.changes.root_qdisc.clone().zip(self.nic()?) else {
            return Ok(());
        };
        let (tree, netlink) = (mem::take(&mut self.qdiscs), &mut self.netlink);
        let now = qdisc::root(netlink, nic.index)?;
        if now != before {
            if !now.is_empty() {
                qdisc::reset(netlink, nic.index)?;
            }
            if !before.is_empty() && !tree.restore(netlink, nic.index)? {
                tracing::warn!(
                    "{}: the qdisc {before} could not be put back whole; set it up again",
                    nic.name
                );
            }
        }
        Ok(())
    }

    /// Undoes all but the filters.
    fn restore(&mut self, nic: &Link) -> io::Result<()> {
        if self.changes.moved_addresses {
            migration::migrate(&mut self.netlink, &self.tap, nic)?;
        }
        self.restore_qdisc().context("restoring the qdisc")?;
        match &self.changes.offloads[..] {
            [] => Ok(()),
            offloads => ethtool::restore(&nic.name, offloads).context("restoring offloads"),
        }
    }

    /// Makes the NIC and the TAP ready for any backend, and leaves the NIC's filters as they are.
    pub(super) fn unwind(&mut self, nic: &Link) -> io::Result<()> {
        self.restore(nic)?;
        tc::remove_qdisc(&mut self.netlink, self.tap.index)?;
        self.tap.take_down(&mut self.netlink)?;
        self.note(|changes| {
            (changes.offloads, changes.backend) = Default::default();
            (changes.root_qdisc, changes.moved_addresses) = (None, false);
        })
    }

    /// Puts the NIC back as it was. After an error the record stays, for another try.
    pub(super) fn undo(&mut self) -> io::Result<()> {
        if let Some(nic) = self.nic()? {
            hooks::remove(&mut self.netlink, nic.index, &self.changes).context("removing hooks")?;
            self.restore(&nic)?;
        }
        self.changes = Changes::default();
        if self.has_lost_tap() {
            return Ok(());
        }
        self.tap
            .set(&mut self.netlink, LinkAttribute::IfAlias("{}".into()))?;
        tap::persist(self.device.as_fd(), false)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Without the NIC, or without the record, no later owner could carry on.
        let lasts = self.changes.guarded && !matches!(self.nic(), Ok(None)) && !self.has_lost_tap();
        if !lasts && let Err(error) = self.undo() {
            tracing::error!(
                "interface {} is not as it was ({error}); `usnetd --release` tries again",
                self.nic
            );
        }
    }
}
