//! The tc hooks that put the switch between a NIC and the kernel.
//!
//! Classic tc filters outlive their owner, and Linux 6.1 has no other kind. A filter that is to end
//! with the process is therefore only a gate that jumps through a program array, which the kernel
//! empties when our descriptor for it closes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_route::link::LinkFlags;

use super::programs;
use crate::os::Context;
use crate::os::bpf::{Map, MapKind};
use crate::os::link::Link;
use crate::os::netlink::Netlink;
use crate::os::tc::{self, Direction};

/// Egress first, so that the switch learns a flow before it must judge it.
const DIRECTIONS: [Direction; 2] = [Direction::Egress, Direction::Ingress];

const ADDING: &str = "adding a tc filter at priority 1 (other filters must use 2 and up)";

/// What the filters on a NIC do.
#[derive(Clone, Copy)]
pub(super) enum Duty {
    /// Nothing yet.
    Pass,
    /// They divert all frames, by the TAP with this index.
    Divert(u32),
    /// They keep from the kernel what a macvtap lets pass.
    BesideMacvtap,
    /// The same for netmap.
    BesideNetmap,
    /// They drop all, while no backend stands between the NIC and the kernel.
    Seal,
}

impl Duty {
    fn program(self, direction: Direction) -> io::Result<Option<OwnedFd>> {
        let program = match (self, direction) {
            (Self::Divert(tap), Direction::Egress) => programs::nic_egress(tap),
            (Self::Divert(_), Direction::Ingress) => programs::nic_ingress(),
            (Self::BesideMacvtap, Direction::Ingress) => programs::disown(),
            (Self::BesideNetmap, Direction::Ingress) => programs::untagged_only(),
            (Self::Seal, _) => programs::discard(),
            _ => return Ok(None),
        };
        program.map(Some).context("loading BPF")
    }
}

/// Gives the filters in the NIC's `clsact` qdisc a duty, in one step for each direction. Unless it is
/// `lasting`, the duty ends when the result is dropped.
pub(super) fn assign(
    netlink: &mut Netlink,
    nic: u32,
    duty: Duty,
    lasting: bool,
) -> io::Result<Map> {
    let behind_gates = Map::new(MapKind::Programs, 2).context("creating a BPF map")?;
    for direction in DIRECTIONS {
        let filter = match duty.program(direction)? {
            Some(program) if lasting => program,
            program => {
                let slot = direction as u32;
                program.map_or(Ok(()), |program| behind_gates.set(slot, program.as_fd()))?;
                programs::gate(&behind_gates, slot).context("loading BPF")?
            }
        };
        tc::set_filter(netlink, nic, direction, filter.as_fd()).context(ADDING)?;
    }
    Ok(behind_gates)
}

/// Makes what is written to the TAP arrive on the NIC.
pub(super) fn join_tap(netlink: &mut Netlink, nic: &Link, tap: &Link) -> io::Result<()> {
    tc::ensure_qdisc(netlink, tap.index)?;
    let reinject = programs::tap_ingress(nic.index).context("loading BPF")?;
    tc::set_filter(netlink, tap.index, Direction::Ingress, reinject.as_fd())?;
    // Without an address or ARP the kernel has nothing of its own to say there.
    tap.bring_up(netlink, LinkFlags::Noarp)
        .context("bringing the TAP up")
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
