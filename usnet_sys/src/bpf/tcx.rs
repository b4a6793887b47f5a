//! tcx (Linux 6.6): an ordered list of BPF programs on an interface's ingress or egress.
//!
//! The programs are attached without a BPF link, so they stay when the process ends.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use super::bpf;
use crate::netlink::tc::{Direction, Hook};

const PROG_ATTACH: i32 = 8;
const PROG_DETACH: i32 = 9;
const PROG_QUERY: i32 = 16;

/// `BPF_F_*`. Without a program to be relative to, `BEFORE` means the front of the list.
const REPLACE: u32 = 1 << 2;
const BEFORE: u32 = 1 << 3;
const AFTER: u32 = 1 << 4;
const BY_ID: u32 = 1 << 5;

/// `BPF_MPROG_MAX`.
const MAX_PROGRAMS: usize = 64;

/// `enum bpf_attach_type`.
fn attach_type(direction: Direction) -> u32 {
    match direction {
        Direction::Ingress => 46,
        Direction::Egress => 47,
    }
}

/// The programs' ids in the order in which they run, and the list's revision.
fn query(Hook(interface, direction): Hook) -> io::Result<Option<(Vec<u32>, u64)>> {
    #[derive(Default)]
    #[repr(C)]
    struct Query {
        target: [u32; 4],
        ids: u64,
        count: [u32; 2],
        other_lists: [u64; 3],
        revision: u64,
    }
    let mut ids = [0_u32; MAX_PROGRAMS];
    let mut query = Query {
        target: [interface, attach_type(direction), 0, 0],
        ids: ids.as_mut_ptr() as u64,
        count: [MAX_PROGRAMS as u32, 0],
        ..Query::default()
    };
    // SAFETY: The only address is that of `ids`, which has room for `count` numbers.
    match unsafe { bpf(PROG_QUERY, &mut query) } {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
        outcome => outcome.map(|_| Some((ids[..query.count[0] as usize].into(), query.revision))),
    }
}

/// The programs' ids in the order in which they run; `None` if the kernel has no tcx.
pub fn programs(hook: Hook) -> io::Result<Option<Vec<u32>>> {
    Ok(query(hook)?.map(|(ids, _)| ids))
}

/// The attributes of `BPF_PROG_ATTACH` and `BPF_PROG_DETACH`.
#[derive(Default)]
#[repr(C)]
struct ListChange {
    interface: u32,
    program: i32,
    attach_type: u32,
    flags: u32,
    replaced: i32,
    relative_to: u32,
    /// Unless this is zero, the call fails with `ESTALE` if the list has changed since that
    /// revision.
    revision: u64,
}

impl ListChange {
    fn apply(mut self, command: i32, Hook(interface, direction): Hook) -> io::Result<()> {
        (self.interface, self.attach_type) = (interface, attach_type(direction));
        // SAFETY: The attributes hold no pointers.
        unsafe { bpf(command, &mut self) }.map(drop)
    }
}

/// Attaches `program` in the place of `replaced`, or else before all others.
pub fn attach_first(hook: Hook, program: &OwnedFd, replaced: Option<&OwnedFd>) -> io::Result<()> {
    let change = ListChange {
        program: program.as_raw_fd(),
        replaced: replaced.map_or(0, |it| it.as_raw_fd()),
        flags: replaced.map_or(BEFORE, |_| REPLACE),
        ..ListChange::default()
    };
    change.apply(PROG_ATTACH, hook)
}

/// Detaches the programs with these ids, if they are attached.
///
/// Turning an id into a descriptor needs `CAP_SYS_ADMIN`, so each program is named by its position
/// in the list instead.
pub fn detach(hook: Hook, ids: &[u32]) -> io::Result<()> {
    while let Some((present, revision)) = query(hook)?
        && let Some(position) = present.iter().position(|id| ids.contains(id))
    {
        let before = present[..position].last();
        let change = ListChange {
            relative_to: before.copied().unwrap_or(0),
            revision,
            flags: before.map_or(BEFORE, |_| AFTER | BY_ID),
            ..ListChange::default()
        };
        match change.apply(PROG_DETACH, hook) {
            Err(error) if error.raw_os_error() == Some(libc::ESTALE) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}
