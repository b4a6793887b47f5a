//! The hooks that put the switch between a NIC and the kernel, ahead of every other program's.
//!
//! They are tcx programs where the kernel has those (Linux 6.6), because every tcx program runs before
//! all tc filters. Otherwise they are tc filters. Both kinds outlive their owner. So each hook is a
//! *gate*: it jumps through a program array, which the kernel empties when our descriptor for it
//! closes, and then does a second duty of its own.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_route::link::LinkFlags;
use usnet_sys::bpf;
use usnet_sys::bpf::{Map, MapKind};
use usnet_sys::netlink::Netlink;
use usnet_sys::tc;
use usnet_sys::tc::Direction;
use usnet_sys::{Context, tcx};

use super::lease::{Changes, Lease};
use super::programs::{self, Duty};
use crate::host::link::Link;

/// Egress first, so that the switch learns a flow before it must judge it.
const DIRECTIONS: [Direction; 2] = [Direction::Egress, Direction::Ingress];

/// Where our hooks stand among those of other programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HookOrder {
    /// Whether ours run first, in both directions.
    pub is_first: bool,
    /// Whether another program has a hook on the ingress.
    pub others_on_ingress: bool,
    /// Whether one has a hook on the egress.
    pub others_on_egress: bool,
}

/// The gates on one NIC. Dropping this leaves them to their second duty.
#[derive(Default)]
pub(super) struct Hooks {
    behind_gates: Option<Map>,
    /// By direction.
    gates: [Option<OwnedFd>; 2],
}

impl Hooks {
    /// Has the hooks do `now`, and `afterwards` once this is dropped. It puts them first, and no frame
    /// passes between the old hooks and the new.
    pub(super) fn assign(
        &mut self,
        lease: &mut Lease,
        now: Duty<'_>,
        afterwards: Duty<'_>,
    ) -> io::Result<()> {
        let behind_gates =
            Map::of_descriptors(MapKind::Programs, 2).context("creating a BPF map")?;
        for direction in DIRECTIONS {
            let program = now.load(direction).context("loading BPF")?;
            behind_gates.set(direction as u32, program.as_fd())?;
            let gate = afterwards.load_gate(direction, &behind_gates);
            let gate = gate.context("loading BPF")?;
            match tcx::programs(lease.nic, direction)? {
                Some(present) => self.attach_by_tcx(lease, direction, &gate, &present)?,
                None => attach_by_tc(lease, direction, &gate)?,
            }
            self.gates[direction as usize] = Some(gate);
        }
        self.behind_gates = Some(behind_gates);
        Ok(())
    }

    fn attach_by_tcx(
        &self,
        lease: &mut Lease,
        direction: Direction,
        gate: &OwnedFd,
        present: &[u32],
    ) -> io::Result<()> {
        let (nic, id) = (lease.nic, bpf::program_id(gate.as_fd())?);
        let ours = &lease.changes.programs;
        let earlier = Vec::from_iter(present.iter().copied().filter(|it| ours.contains(it)));
        let is_first =
            |old: &&OwnedFd| bpf::program_id(old.as_fd()).ok().as_ref() == present.first();
        let replaced = self.gates[direction as usize].as_ref().filter(is_first);
        lease.note(|changes| changes.programs.push(id))?;
        tcx::attach_first(nic, direction, gate.as_fd(), replaced.map(AsFd::as_fd))
            .context("attaching a tcx program")?;
        tcx::detach(nic, direction, &earlier)?;
        // A daemon of an earlier release used tc filters on every kernel.
        if lease.changes.hooks {
            tc::remove_filters(&mut lease.netlink, nic, direction)?;
        }
        let attached = DIRECTIONS.map(|direction| tcx::programs(nic, direction));
        let attached = attached.into_iter().collect::<io::Result<Vec<_>>>()?;
        let is_attached = |id: &u32| attached.iter().flatten().any(|all| all.contains(id));
        lease.note(|changes| changes.programs.retain(is_attached))
    }
}

fn attach_by_tc(lease: &mut Lease, direction: Direction, gate: &OwnedFd) -> io::Result<()> {
    // What is in the way now has taken the place of our filters, and would leave the kernel open.
    if lease.changes.hooks
        && let Some(obstacle) = tc::remove_obstacle(&mut lease.netlink, lease.nic, direction)?
    {
        tracing::warn!("removed {obstacle}, which another program had put in place of our hook");
    }
    let added = tc::ensure_qdisc(&mut lease.netlink, lease.nic).context("adding a clsact qdisc")?;
    lease.note(|changes| {
        changes.hooks = true;
        changes.added_clsact |= added;
    })?;
    tc::set_filter(&mut lease.netlink, lease.nic, direction, gate.as_fd())
        .context("adding a tc filter at priority 1 (other filters must use 2 and up)")
}

pub(super) fn standing(lease: &mut Lease) -> io::Result<HookOrder> {
    let mut standing = HookOrder {
        is_first: true,
        ..HookOrder::default()
    };
    for direction in DIRECTIONS {
        let filters = tc::filters(&mut lease.netlink, lease.nic, direction)?;
        let is_ours = |id: &u32| lease.changes.programs.contains(id);
        let programs = tcx::programs(lease.nic, direction)?;
        standing.is_first &= match &programs {
            Some(programs) => programs.first().is_some_and(is_ours),
            None => filters.is_first,
        };
        *match direction {
            Direction::Ingress => &mut standing.others_on_ingress,
            Direction::Egress => &mut standing.others_on_egress,
        } = filters.others || !programs.iter().flatten().all(is_ours);
    }
    Ok(standing)
}

/// Gives the TAP's ingress a program.
pub(super) fn hook_tap(netlink: &mut Netlink, tap: &Link, program: &OwnedFd) -> io::Result<()> {
    tc::ensure_qdisc(netlink, tap.index)?;
    tc::set_filter(netlink, tap.index, Direction::Ingress, program.as_fd())
}

/// Makes what is written to the TAP arrive on the NIC.
pub(super) fn join_tap(netlink: &mut Netlink, nic: &Link, tap: &Link) -> io::Result<()> {
    let reinject = programs::reinject(nic.index).context("loading BPF")?;
    hook_tap(netlink, tap, &reinject)?;
    // Without an address or ARP the kernel has nothing of its own to say there.
    tap.bring_up(netlink, LinkFlags::Noarp)
        .context("bringing the TAP up")
}

/// Removes the hooks from a NIC, and its qdisc too if that is ours and nobody else uses it.
pub(super) fn remove(netlink: &mut Netlink, nic: u32, changes: &Changes) -> io::Result<()> {
    let mut others = false;
    for direction in DIRECTIONS {
        tcx::detach(nic, direction, &changes.programs)?;
        if changes.hooks {
            others |= tc::remove_filters(netlink, nic, direction)?.others;
        }
    }
    if changes.added_clsact && !others {
        tc::remove_qdisc(netlink, nic)?;
    }
    Ok(())
}
