//! The tc hooks that put the switch between a NIC and the kernel, and their removal.
//!
//! Classic tc filters outlive their owner, and Linux 6.1 has no other kind. So each filter on the
//! NIC is only a gate that jumps through a program array, which the kernel empties when our
//! descriptor for it closes: if the process is killed, the gates stand open. The filters' name
//! records what else was changed, so that the next owner can put that back.

use std::io;
use std::os::fd::AsFd;

use super::programs;
use crate::os::bpf::{Map, MapKind};
use crate::os::link::Link;
use crate::os::netlink::Netlink;
use crate::os::tc::{self, Direction};
use crate::os::{Context, ethtool};

const DIRECTIONS: [Direction; 2] = [Direction::Ingress, Direction::Egress];
const ADDED_QDISC: &str = "+clsact";
const DISABLED_GRO: &str = "-gro";

/// Hooks on a NIC. Dropping them leaves the NIC as it was before any were installed.
pub(super) struct Hooks {
    netlink: Netlink,
    nic: u32,
    tap: u32,
    programs: Map,
    added_qdisc: bool,
    disabled_gro: bool,
}

impl Hooks {
    /// Installs the hooks with their gates open. The caller must be the NIC's only owner.
    pub(super) fn install(nic: &Link, tap: &Link) -> io::Result<Self> {
        let mut netlink = Netlink::open()?;
        let programs = Map::new(MapKind::Programs, 2).context("creating a BPF map")?;
        let inherited = tc::filters(&mut netlink, nic.index, Direction::Ingress)?.ours;
        let inherited = inherited.unwrap_or_default();
        let mut hooks = Self {
            netlink,
            nic: nic.index,
            tap: tap.index,
            programs,
            added_qdisc: inherited.contains(ADDED_QDISC),
            disabled_gro: inherited.contains(DISABLED_GRO),
        };
        let netlink = &mut hooks.netlink;

        hooks.added_qdisc |=
            tc::ensure_qdisc(netlink, nic.index).context("adding a clsact qdisc")?;
        hooks.disabled_gro |= ethtool::gro(&nic.name).context("reading its offloads")?;
        let note = |applies, text| if applies { text } else { "" };
        let name = [
            "usnetd",
            note(hooks.added_qdisc, ADDED_QDISC),
            note(hooks.disabled_gro, DISABLED_GRO),
        ]
        .concat();
        for direction in DIRECTIONS {
            let gate = programs::gate(&hooks.programs, direction as u32).context("loading BPF")?;
            tc::set_filter(netlink, nic.index, direction, gate.as_fd(), &name)
                .context("adding a tc filter at priority 1 (other filters must use 2 and up)")?;
        }
        // GRO is kernel C that parses TCP headers, and runs before any of our hooks but XDP.
        if hooks.disabled_gro {
            ethtool::set_gro(&nic.name, false).context("turning GRO off")?;
        }

        tc::ensure_qdisc(netlink, tap.index)?;
        let reinject = programs::tap_ingress(nic.index).context("loading BPF")?;
        tc::set_filter(
            netlink,
            tap.index,
            Direction::Ingress,
            reinject.as_fd(),
            "usnetd",
        )?;
        tap.bring_up_silent(netlink)
            .context("bringing the TAP up")?;
        Ok(hooks)
    }

    /// Shuts the gates; egress first, so that the switch learns a flow before it must judge it.
    pub(super) fn engage(&self) -> io::Result<()> {
        self.programs.set(
            Direction::Egress as u32,
            programs::nic_egress(self.tap)?.as_fd(),
        )?;
        self.programs
            .set(Direction::Ingress as u32, programs::nic_ingress()?.as_fd())
    }

    fn remove(&mut self) -> io::Result<()> {
        // It may have been renamed. If it is gone, so is all that we did to it.
        let Ok(name) = nix::net::if_::if_indextoname(self.nic) else {
            return Ok(());
        };
        let mut others = false;
        for direction in DIRECTIONS {
            let filters = tc::filters(&mut self.netlink, self.nic, direction)?;
            others |= filters.others;
            if filters.ours.is_some() {
                tc::remove_filter(&mut self.netlink, self.nic, direction)?;
            }
        }
        if self.disabled_gro {
            ethtool::set_gro(&name.to_string_lossy(), true)?;
        }
        if self.added_qdisc && !others {
            tc::remove_qdisc(&mut self.netlink, self.nic)?;
        }
        Ok(())
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            tracing::error!("could not fully restore interface {}: {error}", self.nic);
        }
    }
}
