//! The default memory budget, which follows the RAM and the limit of this process's control group,
//! in cgroup v1 and v2. See `cgroups(7)`.

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

use parking_lot::Mutex;

/// The files that hold a group's limit: two in v2, and one in v1. Above `memory.high` a process is
/// not killed, but throttled until it is useless.
const LIMIT_FILES: [&str; 3] = ["memory.max", "memory.high", "memory.limit_in_bytes"];
/// The most processes of a cgroup that are examined.
const MAX_PROCESSES: usize = 256;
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
            cgroups: Cgroups::new(Path::new("/proc/self")),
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
/// other half is the program's. The budget is at least an eighth of the limit, since the overhead
/// is reached only under load.
fn budget(ram: u64, limit: Option<u64>, shards: usize) -> u64 {
    let overhead = SHARD_OVERHEAD * shards as u64;
    let within = |limit: u64| (limit.saturating_sub(overhead) / 2).max(limit / 8);
    limit.map_or(u64::MAX, within).min(ram / 4)
}

/// A mounted hierarchy that may have the memory controller.
struct Mount {
    is_v2: bool,
    /// The cgroup at the root of the mount.
    root: PathBuf,
    mount_point: PathBuf,
}

struct Cgroups {
    /// `/proc/self/cgroup`.
    membership: PathBuf,
    mounts: Vec<Mount>,
}

impl Cgroups {
    fn new(process: &Path) -> Self {
        let mountinfo = fs::read(process.join("mountinfo")).unwrap_or_default();
        let mountinfo = String::from_utf8_lossy(&mountinfo);
        Self {
            membership: process.join("cgroup"),
            mounts: mountinfo.lines().filter_map(Mount::parse).collect(),
        }
    }

    /// The lowest limit in bytes of the process's group and its ancestors, as they are now. The
    /// group's processes that run this same program each get an equal part.
    fn memory_limit(&self) -> io::Result<Option<u64>> {
        let membership = fs::read_to_string(&self.membership)?;
        let limits = (self.mounts.iter()).filter_map(|mount| mount.memory_limit(&membership));
        Ok(limits.min())
    }
}

impl Mount {
    /// Reads a line of `mountinfo`, which `proc_pid_mountinfo(5)` describes.
    fn parse(line: &str) -> Option<Self> {
        let (mount, file_system) = line.split_once(" - ")?;
        let is_v2 = match file_system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, options] if has_memory(options) => false,
            _ => return None,
        };
        let unescape = |path: &str| path.replace("\\040", " ").replace("\\134", "\\").into();
        let mut paths = mount.split(' ').skip(3).map(unescape);
        Some(Self {
            is_v2,
            root: paths.next()?,
            mount_point: paths.next()?,
        })
    }

    fn memory_limit(&self, membership: &str) -> Option<u64> {
        let group = membership.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let is_ours = match self.is_v2 {
                true => controllers.is_empty(),
                false => has_memory(controllers),
            };
            is_ours.then_some(Path::new(group))
        })?;
        // In a cgroup namespace, both paths are relative to its root, and `..` leads outside the
        // mount.
        let group = group.strip_prefix(&self.root).ok()?;
        if group.components().any(|it| it == Component::ParentDir) {
            return None;
        }
        let read = |group: &Path, file| fs::read_to_string(self.mount_point.join(group).join(file));
        let visible = (group.ancestors())
            .flat_map(|group| LIMIT_FILES.map(|file| read(group, file)))
            .filter_map(|text| text.ok()?.trim().parse().ok());
        // Only v1 reports the limits of ancestors that a container cannot see.
        let hidden = (!self.is_v2).then(|| {
            let statistics = read(group, "memory.stat").ok()?;
            let mut lines = statistics.lines();
            let limit = lines.find_map(|line| line.strip_prefix("hierarchical_memory_limit "));
            limit?.parse().ok()
        });
        let limit: u64 = visible.chain(hidden.flatten()).min()?;
        // v1 writes a huge number for "no limit".
        let processes = (limit < 1 << 62).then(|| read(group, "cgroup.procs").ok());
        let sharers = processes.flatten().map(|list| count_same_program(&list));
        Some(limit / sharers.unwrap_or(1))
    }
}

/// How many of the listed processes run this executable, but at least one.
fn count_same_program(list: &str) -> u64 {
    let program = |process: &str| fs::read_link(format!("/proc/{process}/exe")).ok();
    let own = program("self");
    let processes = list.lines().take(MAX_PROCESSES);
    let alike = processes.filter(|it| own.is_some() && program(it) == own);
    alike.count().max(1) as u64
}

fn has_memory(controllers: &str) -> bool {
    controllers.split(',').any(|name| name == "memory")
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

    /// The limit with `root` mounted as `kind`, for a member of `membership`.
    fn limit(kind: &str, root: &str, membership: &str, files: &[(&str, &str)]) -> Option<u64> {
        let process = tempfile::tempdir().unwrap();
        let mount_point = process.path().join("sys fs");
        let escaped = mount_point.to_str().unwrap().replace(' ', "\\040");
        let mountinfo = format!(
            "27 1 8:1 / / rw - ext4 /dev/sda1 rw\n46 27 0:42 {root} {escaped} rw shared:9 - {kind}\n"
        );
        fs::write(process.path().join("mountinfo"), mountinfo).unwrap();
        fs::write(process.path().join("cgroup"), membership).unwrap();
        for (name, text) in files {
            let path = mount_point.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        Cgroups::new(process.path()).memory_limit().unwrap()
    }

    #[test]
    fn in_v2_the_lowest_limit_of_the_group_and_its_ancestors_counts() {
        let files = [
            ("a/memory.max", "500"),
            ("a/b/memory.max", "max"),
            ("a/c/memory.max", "400"),
            ("a/c/memory.high", "300"),
            ("d/memory.max", "max"),
        ];
        let of = |group| limit("cgroup2 cgroup2 rw", "/", &format!("0::{group}\n"), &files);
        assert_eq!(
            ["/a/b", "/a/c", "/d", "/"].map(of),
            [Some(500), Some(300), None, None]
        );
    }

    #[test]
    fn the_processes_of_one_program_share_the_limit() {
        let list = format!("1\n{0}\n{0}\n{0}", std::process::id());
        let files = [("memory.max", "600"), ("cgroup.procs", &list)];
        assert_eq!(limit("cgroup2 none rw", "/", "0::/\n", &files), Some(200));
    }

    #[test]
    fn in_a_container_the_mounted_group_is_its_own() {
        let of = |root, membership| {
            limit(
                "cgroup2 none rw",
                root,
                membership,
                &[("memory.max", "200")],
            )
        };
        assert_eq!(of("/", "0::/\n"), Some(200));
        assert_eq!(of("/a\\134x2db", "0::/a\\x2db/c\n"), Some(200));
        assert_eq!(of("/a", "0::/b\n"), None);
        assert_eq!(of("/", "0::/../b\n"), None);
    }

    #[test]
    fn in_v1_hidden_ancestors_count_too() {
        let files = [
            ("memory.limit_in_bytes", "9223372036854771712"),
            ("memory.stat", "cache 0\nhierarchical_memory_limit 700"),
            ("a/memory.limit_in_bytes", "600"),
        ];
        let of = |kind, group| {
            let membership = format!("5:cpu:/a\n4:blkio,memory:{group}\n0::/a\n");
            limit(kind, "/box", &membership, &files)
        };
        assert_eq!(of("cgroup cgroup rw,blkio,memory", "/box"), Some(700));
        assert_eq!(of("cgroup cgroup rw,blkio,memory", "/box/a/b"), Some(600));
        assert_eq!(of("cgroup cgroup rw,cpu", "/box/a"), None);
    }
}
