//! The tc hooks that put the switch between a NIC and the kernel.
//!
//! Classic tc filters outlive their owner, and Linux 6.1 has no other kind. So each filter on the
//! NIC is only a gate that jumps through a program array, which the kernel empties when our
//! descriptor for it closes: if the process is killed, the gates stand open.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_route::link::LinkFlags;

use super::programs;
use crate::os::Context;
use crate::os::bpf::{Map, MapKind};
use crate::os::link::Link;
use crate::os::netlink::Netlink;
use crate::os::tc::{self, Direction};

const DIRECTIONS: [Direction; 2] = [Direction::Ingress, Direction::Egress];

const ADDING: &str = "adding a tc filter at priority 1 (other filters must use 2 and up)";

/// The hold on a NIC's gates.
pub(super) struct Gates {
    programs: Map,
    tap: u32,
}

impl Gates {
    /// Installs the hooks, with their gates open, in the NIC's `clsact` qdisc.
    pub(super) fn install(netlink: &mut Netlink, nic: &Link, tap: &Link) -> io::Result<Self> {
        let programs = Map::new(MapKind::Programs, 2).context("creating a BPF map")?;
        for direction in DIRECTIONS {
            let gate = programs::gate(&programs, direction as u32).context("loading BPF")?;
            tc::set_filter(netlink, nic.index, direction, gate.as_fd()).context(ADDING)?;
        }
        tc::ensure_qdisc(netlink, tap.index)?;
        let reinject = programs::tap_ingress(nic.index).context("loading BPF")?;
        tc::set_filter(netlink, tap.index, Direction::Ingress, reinject.as_fd())?;
        // Without an address or ARP the kernel has nothing of its own to say there.
        tap.bring_up(netlink, LinkFlags::Noarp)
            .context("bringing the TAP up")?;
        Ok(Self {
            programs,
            tap: tap.index,
        })
    }

    /// Egress first, so that the switch learns a flow before it must judge it.
    pub(super) fn shut(&self) -> io::Result<()> {
        self.programs.set(
            Direction::Egress as u32,
            programs::nic_egress(self.tap)?.as_fd(),
        )?;
        self.programs
            .set(Direction::Ingress as u32, programs::nic_ingress()?.as_fd())
    }
}

/// Keeps from the kernel what a macvtap or netmap lets pass.
pub(super) fn install_guard(
    netlink: &mut Netlink,
    nic: &Link,
    program: io::Result<OwnedFd>,
) -> io::Result<()> {
    let program = program.context("loading BPF")?;
    tc::set_filter(netlink, nic.index, Direction::Ingress, program.as_fd()).context(ADDING)
}

/// Removes the hooks from a NIC, and its qdisc too if that is ours and nobody else uses it.
pub(super) fn remove(netlink: &mut Netlink, nic: u32, our_qdisc: bool) -> io::Result<()> {
    let mut others = false;
    for direction in DIRECTIONS {
        let filters = tc::filters(netlink, nic, direction)?;
        others |= filters.others;
        if filters.ours {
            tc::remove_filter(netlink, nic, direction)?;
        }
    }
    if our_qdisc && !others {
        tc::remove_qdisc(netlink, nic)?;
    }
    Ok(())
}
