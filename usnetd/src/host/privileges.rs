//! Users, groups and capabilities: what the supervisor needs, and how its children drop privileges.

use std::io;

use caps::{CapSet, Capability};
use nix::unistd::{self, Gid, Group, Uid, User};
use serde::{Deserialize, Serialize};
use usnet_sys::Context;

/// The capabilities that the supervisor needs and this process lacks.
pub fn missing() -> io::Result<Vec<String>> {
    let held = caps::read(None, CapSet::Effective).map_err(io::Error::other)?;
    let needed = [
        Capability::CAP_NET_ADMIN,
        Capability::CAP_NET_RAW,
        Capability::CAP_BPF,
        Capability::CAP_SETUID,
        Capability::CAP_SETGID,
    ];
    let lacking = needed.iter().filter(|need| !held.contains(need));
    Ok(lacking.map(ToString::to_string).collect())
}

/// Fails, and names them, if this process lacks any of the capabilities that the supervisor needs.
pub(crate) fn require() -> io::Result<()> {
    let missing = missing()?.join(", ");
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("missing privileges ({missing}); run it as root");
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
}

/// Permanently drops all capabilities but `kept`. Call it before starting a thread: capabilities
/// are per thread.
pub(crate) fn keep_only(kept: &[Capability]) -> io::Result<()> {
    let limit = || {
        let mut held = caps::read(None, CapSet::Effective)?;
        held.retain(|capability| kept.contains(capability));
        caps::clear(None, CapSet::Ambient)?;
        caps::clear(None, CapSet::Inheritable)?;
        caps::set(None, CapSet::Effective, &held)?;
        caps::set(None, CapSet::Permitted, &held)
    };
    limit().map_err(io::Error::other)?;
    Ok(nix::sys::prctl::set_no_new_privs()?)
}

/// Looks a group up by name or number.
pub(crate) fn group(name: &str) -> io::Result<Gid> {
    let by_name = Group::from_name(name)?.map(|group| group.gid);
    (by_name.or(name.parse().ok().map(Gid::from_raw))).ok_or_else(|| no_such("group"))
}

/// Looks a user up by name or number.
pub(crate) fn user(name: &str) -> io::Result<u32> {
    let by_name = User::from_name(name)?.map(|user| user.uid.as_raw());
    by_name.or(name.parse().ok()).ok_or_else(|| no_such("user"))
}

fn no_such(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, format!("no such {what}"))
}

/// A user other than root, and that user's primary group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Account {
    user: u32,
    group: u32,
}

impl Account {
    /// Looks a user up by name or number.
    pub(crate) fn find(name: &str) -> io::Result<Self> {
        let user = User::from_uid(Uid::from_raw(user(name)?))?.ok_or_else(|| no_such("user"))?;
        if user.uid.is_root() {
            return Err(io::Error::other("packets must not be parsed as root"));
        }
        let (user, group) = (user.uid.as_raw(), user.gid.as_raw());
        Ok(Self { user, group })
    }

    /// Permanently becomes this user, with no capabilities.
    pub(crate) fn assume(self) -> io::Result<()> {
        let (user, group) = (Uid::from_raw(self.user), Gid::from_raw(self.group));
        unistd::setgroups(&[]).context("leaving root's groups")?;
        unistd::setresgid(group, group, group).context("changing group")?;
        unistd::setresuid(user, user, user).context("changing user")?;
        // setresuid clears the capabilities only if the old user was root.
        keep_only(&[])?;
        // Other processes of that user must not ptrace this one or read its memory.
        Ok(nix::sys::prctl::set_dumpable(false)?)
    }
}
