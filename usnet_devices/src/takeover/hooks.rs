//! The BPF hooks on a NIC's ingress and egress, which run before every other program's.
//!
//! They are tcx programs if the kernel has tcx (Linux 6.6), because those run before all tc
//! filters. Otherwise they are tc filters. Both kinds stay after their owner has died.
//!
//! So each hook is a *gate*: it tail-calls the real program through a program array. The kernel
//! empties that array when our descriptor for it closes. The tail call then fails, and the gate
//! continues with its own code, which is the fallback.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use usnet_sys::bpf::{Map, MapKind, tcx};
use usnet_sys::netlink::tc::{self, Direction, Hook};
use usnet_sys::{Context, bpf};

use super::nic_lock::{DIRECTIONS, NicLock};
use super::programs::{HookAction, RuleSet};

/// What stands between the wire and the kernel while no switch does: the `--on-crash` setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// Nothing: the kernel gets every frame.
    Open,
    /// Hooks that drop every frame.
    Closed,
    /// The shield, with these rules.
    Shield(Vec<RuleSet>),
}

/// The position of our hooks among those of other programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HookOrder {
    /// Whether ours run first, in both directions.
    pub is_first: bool,
    /// Whether another program has a hook on the ingress.
    pub others_on_ingress: bool,
    pub(super) others_on_egress: bool,
}

/// The gates on one NIC. Dropping this switches them to their fallback.
#[derive(Default)]
pub(super) struct Hooks {
    program_array: Option<Map>,
    /// By direction.
    gates: [Option<OwnedFd>; 2],
}

impl Hooks {
    /// Installs hooks that take the action `now`, and `afterwards` once `self` is dropped. They run
    /// before all others, and replace our earlier hooks with no gap for a frame to pass.
    pub(super) fn install(
        &mut self,
        lock: &mut NicLock,
        now: HookAction<'_>,
        afterwards: HookAction<'_>,
    ) -> io::Result<()> {
        let program_array =
            Map::of_descriptors(MapKind::Programs, 2).context("creating a BPF map")?;
        for direction in DIRECTIONS {
            let program = now.load(direction).context("loading BPF")?;
            program_array.set(direction as u32, program.as_fd())?;
            let gate = afterwards.load_gate(direction, &program_array);
            let gate = gate.context("loading BPF")?;
            let hook = Hook(lock.nic, direction);
            let previous = self.gates[direction as usize].as_ref();
            match tcx::programs(hook)? {
                Some(present) => attach_by_tcx(lock, hook, &gate, previous, &present)?,
                None => attach_by_tc(lock, hook, &gate)?,
            }
            self.gates[direction as usize] = Some(gate);
        }
        self.program_array = Some(program_array);
        Ok(())
    }
}

/// Attaches `gate` in first place. `previous` is our last gate, `present` the hook's program ids.
fn attach_by_tcx(
    lock: &mut NicLock,
    hook: Hook,
    gate: &OwnedFd,
    previous: Option<&OwnedFd>,
    present: &[u32],
) -> io::Result<()> {
    let (id, ours) = (bpf::program_id(gate.as_fd())?, &lock.record().programs);
    let earlier = Vec::from_iter(present.iter().copied().filter(|it| ours.contains(it)));
    let is_first = |old: &&OwnedFd| bpf::program_id(old.as_fd()).ok().as_ref() == present.first();
    let replaced = previous.filter(is_first);
    lock.update_record(|record| record.programs.push(id))?;
    tcx::attach_first(hook, gate, replaced).context("attaching a tcx program")?;
    tcx::detach(hook, &earlier)?;
    // A daemon of an earlier release used tc filters on every kernel.
    if lock.record().tc_filters {
        tc::remove_filters(&mut lock.netlink, hook)?;
    }
    let attached = DIRECTIONS.map(|direction| tcx::programs(Hook(lock.nic, direction)));
    let attached = attached.into_iter().collect::<io::Result<Vec<_>>>()?;
    let is_attached = |id: &u32| attached.iter().flatten().any(|all| all.contains(id));
    lock.update_record(|record| record.programs.retain(is_attached))
}

fn attach_by_tc(lock: &mut NicLock, hook: Hook, gate: &OwnedFd) -> io::Result<()> {
    // Remove any qdisc or filter that displaced ours, or the kernel would stay unguarded.
    if lock.record().tc_filters
        && let Some(obstacle) = tc::remove_obstacle(&mut lock.netlink, hook)?
    {
        tracing::warn!("removed {obstacle}, which another program had put in place of our hook");
    }
    let added = tc::ensure_qdisc(&mut lock.netlink, lock.nic).context("adding a clsact qdisc")?;
    lock.update_record(|record| {
        record.tc_filters = true;
        record.added_clsact |= added;
    })?;
    tc::set_filter(&mut lock.netlink, hook, gate)
        .context("adding a tc filter at priority 1 (other filters must use 2 and up)")
}

pub(super) fn order(lock: &mut NicLock) -> io::Result<HookOrder> {
    let (mut is_first, mut has_others) = (true, [false; 2]);
    for direction in DIRECTIONS {
        let hook = Hook(lock.nic, direction);
        let (filters, programs) = (tc::filters(&mut lock.netlink, hook)?, tcx::programs(hook)?);
        let is_ours = |id: &u32| lock.record().programs.contains(id);
        is_first &= match &programs {
            Some(programs) => programs.first().is_some_and(is_ours),
            None => filters.is_first,
        };
        has_others[direction as usize] = filters.others || !programs.iter().flatten().all(is_ours);
    }
    Ok(HookOrder {
        is_first,
        others_on_ingress: has_others[Direction::Ingress as usize],
        others_on_egress: has_others[Direction::Egress as usize],
    })
}
