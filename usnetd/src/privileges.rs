//! The privileges that the keeper needs, and how the forwarder gives them up.

use std::io;

use caps::{CapSet, Capability};
use nix::unistd::{self, Gid, Group, Uid, User};
use serde::{Deserialize, Serialize};
use usnet_devices::os::Context;

/// Fails, naming what is missing, unless this process can do the keeper's work.
pub(crate) fn require() -> io::Result<()> {
    let held = caps::read(None, CapSet::Effective).map_err(io::Error::other)?;
    let needed = [
        Capability::CAP_NET_ADMIN,
        Capability::CAP_NET_RAW,
        Capability::CAP_BPF,
        Capability::CAP_SETUID,
        Capability::CAP_SETGID,
    ];
    let missing: Vec<String> = needed
        .iter()
        .filter(|need| !held.contains(need))
        .map(|need| need.to_string())
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!(
        "missing privileges ({}); run it as root",
        missing.join(", ")
    );
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
}

/// Looks a group up by name or number.
pub(crate) fn group(name: &str) -> io::Result<Gid> {
    match (Group::from_name(name)?, name.parse()) {
        (Some(group), _) => Ok(group.gid),
        (None, Ok(number)) => Ok(Gid::from_raw(number)),
        (None, Err(_)) => Err(io::Error::new(io::ErrorKind::NotFound, "no such group")),
    }
}

/// Looks a user up by name or number.
pub(crate) fn user(name: &str) -> io::Result<u32> {
    match (User::from_name(name)?, name.parse()) {
        (Some(user), _) => Ok(user.uid.as_raw()),
        (None, Ok(number)) => Ok(number),
        (None, Err(_)) => Err(no_such_user()),
    }
}

fn no_such_user() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "no such user")
}

/// A user other than root, and that user's group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Account {
    user: u32,
    group: u32,
}

impl Account {
    /// Looks a user up by name or number.
    pub(crate) fn find(name: &str) -> io::Result<Self> {
        let user = User::from_uid(Uid::from_raw(user(name)?))?.ok_or_else(no_such_user)?;
        if user.uid.is_root() {
            return Err(io::Error::other("packets must not be parsed as root"));
        }
        Ok(Self {
            user: user.uid.as_raw(),
            group: user.gid.as_raw(),
        })
    }

    /// Becomes this user for good, with no capabilities. Those belong to each thread, so there
    /// must be only one.
    pub(crate) fn assume(self) -> io::Result<()> {
        let (user, group) = (Uid::from_raw(self.user), Gid::from_raw(self.group));
        unistd::setgroups(&[]).context("leaving root's groups")?;
        unistd::setresgid(group, group, group).context("changing group")?;
        unistd::setresuid(user, user, user).context("changing user")?;
        // Leaving root clears them, but leaving another user that was granted some does not.
        for set in [
            CapSet::Ambient,
            CapSet::Inheritable,
            CapSet::Effective,
            CapSet::Permitted,
        ] {
            caps::clear(None, set).map_err(io::Error::other)?;
        }
        Ok(nix::sys::prctl::set_no_new_privs()?)
    }
}
