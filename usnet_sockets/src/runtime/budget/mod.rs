//! The default memory budget, which follows the RAM and the cgroup's limit.

mod cgroup;

use parking_lot::Mutex;

use cgroup::Cgroups;

/// The memory that a shard uses outside the budget: 8 MiB of rings, and under load its frame pool
/// and TIME-WAIT records.
const SHARD_OVERHEAD: u64 = 24 << 20;

pub(super) struct DefaultBudget {
    cgroups: Cgroups,
    ram: u64,
    shards: usize,
    /// The cgroup's limit when it could last be read.
    limit: Mutex<Option<u64>>,
}

impl DefaultBudget {
    pub(super) fn new(shards: usize) -> Self {
        Self {
            cgroups: Cgroups::of_this_process(),
            ram: nix::sys::sysinfo::sysinfo().map_or(4 << 30, |info| info.ram_total()),
            shards,
            limit: Mutex::default(),
        }
    }

    /// Computes the budget anew, since the limit and the process's cgroup can change. It reads
    /// files, so the event loops do not call it.
    pub(super) fn read(&self) -> usize {
        let mut limit = self.limit.lock();
        // The program may have run out of fds, or sandboxed itself.
        *limit = self.cgroups.memory_limit().unwrap_or(*limit);
        let budget = budget(self.ram, *limit, self.shards);
        budget.try_into().unwrap_or(usize::MAX)
    }
}

/// A quarter of the RAM, but no more than half of what the limit leaves after the overhead. The
/// other half is the program's. The overhead is reached only under load, so a low limit gets an
/// eighth.
fn budget(ram: u64, limit: Option<u64>, shards: usize) -> u64 {
    let overhead = SHARD_OVERHEAD * shards as u64;
    let within = |limit: u64| (limit.saturating_sub(overhead) / 2).max(limit / 8);
    limit.map_or(u64::MAX, within).min(ram / 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_leaves_the_program_half_of_the_limit() {
        let in_mib = |limit: Option<u64>, shards| {
            budget(4096 << 20, limit.map(|limit| limit << 20), shards) >> 20
        };
        assert_eq!(in_mib(None, 1), 1024);
        assert_eq!(in_mib(Some(1 << 40), 1), 1024);
        assert_eq!(in_mib(Some(256), 1), 116);
        assert_eq!(in_mib(Some(256), 4), 80);
        assert_eq!(in_mib(Some(16), 1), 2);
    }
}
