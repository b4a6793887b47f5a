//! The sole right to change one NIC, and the record of what was changed.
//!
//! Both are the NIC's TAP. Its name follows from the NIC's index, only one process can be attached
//! to it, and each change is noted in its alias before it is made. If the owner is killed, the TAP
//! stays, and the next owner begins by undoing what it says.

use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_route::link::LinkAttribute;
use serde::{Deserialize, Serialize};

use super::{hooks, migration};
use crate::os::link::Link;
use crate::os::netlink::Netlink;
use crate::os::{Context, ethtool, qdisc, tap, while_busy};

const TAP_PREFIX: &str = "usnet";
/// The TAP's index is the NIC's plus this, so that it is the same after a restart.
const INDEX_OFFSET: u32 = 1_000_000;

/// What there is to undo. A later release must still read it: fields may only be added.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Changes {
    /// The offloads that had been asked for.
    pub(super) offloads: Vec<u32>,
    pub(super) hooks: bool,
    pub(super) added_clsact: bool,
    /// The root qdisc, as [`qdisc::root`] gave it.
    pub(super) root_qdisc: Option<String>,
    pub(super) moved_addresses: bool,
}

/// Dropping it undoes all changes and removes the TAP.
pub(super) struct Lease {
    pub(super) netlink: Netlink,
    pub(super) tap: Link,
    pub(super) device: OwnedFd,
    /// Too large for the alias, so only its owner can put a configured root qdisc back.
    pub(super) qdiscs: qdisc::Tree,
    /// Whether the last owner was killed.
    pub(super) inherited: bool,
    nic: u32,
    changes: Changes,
}

impl Lease {
    /// The error is `ResourceBusy` if a live process has it.
    pub(super) fn take(nic: u32) -> io::Result<Self> {
        let mut lease = Self::attach(nic)?;
        if !lease.tap.alias.is_empty() {
            tracing::info!("cleaning up after a usnetd that was killed");
            lease.undo()?;
            drop(lease);
            lease = Self::attach(nic)?;
            lease.inherited = true;
        }
        Ok(lease)
    }

    fn attach(nic: u32) -> io::Result<Self> {
        let (name, mut netlink) = (format!("{TAP_PREFIX}{nic}"), Netlink::open()?);
        let device = match while_busy(|| tap::open(&name, INDEX_OFFSET + nic)) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                return Err(io::Error::new(
                    error.kind(),
                    format!("another usnetd holds it (the device {name} is in use)"),
                ));
            }
            result => result.context(format_args!("opening the TAP {name}"))?.0,
        };
        let tap = Link::by_name(&mut netlink, &name)?;
        if tap.index != INDEX_OFFSET + nic {
            return Err(io::Error::other(format!("the device {name} is in the way")));
        }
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
        Ok(Link::all(&mut Netlink::open()?)?
            .iter()
            .filter_map(nic)
            .collect())
    }

    /// Whether someone has deleted the TAP.
    pub(super) fn has_lost_tap(&mut self) -> bool {
        Link::by_index(&mut self.netlink, self.tap.index)
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// Notes a change that is about to be made.
    pub(super) fn note(&mut self, change: impl FnOnce(&mut Changes)) -> io::Result<()> {
        change(&mut self.changes);
        self.tap.set(
            &mut self.netlink,
            LinkAttribute::IfAlias(serde_json::to_string(&self.changes)?),
        )?;
        tap::persist(self.device.as_fd(), true)
    }

    /// Puts the NIC back as it was. After an error the record stays, for another try.
    pub(super) fn undo(&mut self) -> io::Result<()> {
        let Self {
            netlink, changes, ..
        } = self;
        // It may have been renamed. If it is gone, so is all that we did to it.
        match Link::by_index(netlink, self.nic) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            nic => {
                let nic = nic?;
                if changes.hooks {
                    hooks::remove(netlink, nic.index, changes.added_clsact)
                        .context("removing tc filters")?;
                }
                if changes.moved_addresses {
                    migration::migrate(netlink, &self.tap, &nic)?;
                }
                if let Some(before) = &changes.root_qdisc {
                    restore_qdisc(netlink, &nic, before, mem::take(&mut self.qdiscs))
                        .context("restoring the qdisc")?;
                }
                if !changes.offloads.is_empty() {
                    ethtool::restore(&nic.name, &changes.offloads).context("restoring offloads")?;
                }
            }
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

/// netmap's generic adapter replaces the root qdisc, and leaves a `pfifo` behind.
fn restore_qdisc(
    netlink: &mut Netlink,
    nic: &Link,
    before: &str,
    tree: qdisc::Tree,
) -> io::Result<()> {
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

impl Drop for Lease {
    fn drop(&mut self) {
        if let Err(error) = self.undo() {
            tracing::error!(
                "interface {} is not as it was ({error}); `usnetd --release` tries again",
                self.nic
            );
        }
    }
}
