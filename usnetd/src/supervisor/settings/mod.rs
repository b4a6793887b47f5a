//! The settings in force: the configuration, and the permits that `usnetctl` has added or revoked.

mod state_file;

use std::io;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

pub(super) use state_file::{SavedState, StateFile};

use crate::config::{Config, ConfigFile, OnCrash, ResolvedConfig};
use crate::permits::{self, Grantee, Origin, Permit};

/// What to do when a part of the settings, such as one NIC, cannot be set up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnError {
    /// Fail. For new settings, whose author needs to hear that they do not work.
    Abort,
    /// Log the error and set up the rest. For settings that have worked before.
    Continue,
}

pub(super) struct ActiveSettings {
    pub(super) resolved: ResolvedConfig,
    pub(super) state_file: StateFile,
    /// The state file's content. Until the first [`Self::save`], it is from an earlier daemon.
    pub(super) state: SavedState,
}

impl ActiveSettings {
    pub(super) fn config(&self) -> &Config {
        &self.resolved.config
    }

    pub(super) fn nic_names(&self) -> &[String] {
        &self.config().forwarder.interfaces
    }

    /// Reads and validates the configuration file for a reload.
    pub(super) fn read_again(&self) -> io::Result<ResolvedConfig> {
        let file = self
            .config()
            .file
            .as_ref()
            .map(|file| ConfigFile::read(&file.path));
        let config = Config::load(file.transpose()?)?;
        let resolved = config.reject_bare_ports()?.resolve()?;
        if resolved.config.control_socket != self.config().control_socket {
            let why = "control_socket cannot change without a stop";
            return Err(io::Error::other(why));
        }
        Ok(resolved)
    }

    /// The configuration's permits, followed by `usnetctl`'s amendments.
    pub(super) fn permits(&self) -> Vec<Permit> {
        [self.config().permits(), self.state.amendments.clone()].concat()
    }

    /// Whether any rule in force leads to the relay.
    pub(super) fn needs_relay(&self) -> bool {
        let is_relayed = |it: &Permit| it.to == Some(Grantee::Relay);
        self.config().relay_outgoing
            || !self.config().relay.is_empty()
            || self.state.amendments.iter().any(is_relayed)
    }

    /// What the amendments would be after `usnetctl` has added the `new` ones.
    pub(super) fn amendments_with(&self, new: &[Permit]) -> Result<Vec<Permit>, String> {
        new.iter().try_for_each(Permit::validate)?;
        if new.iter().flat_map(|it| &it.to).any(Grantee::is_kernel)
            && !self.config().forwarder.kernel
        {
            return Err("with --no-host-rings, no port can be opened to the kernel".into());
        }
        let (configured, origin) = (self.config().permits(), Origin::Usnetctl);
        let mut amendments = self.state.amendments.clone();
        amendments.retain(|it| !is_for_exited_process(it));
        let add =
            |all: Vec<_>, permit| permits::amend(&configured, &all, Permit { origin, ..permit });
        (new.iter().cloned().try_fold(amendments, add)).map_err(|error| error.to_string())
    }

    /// Records the configuration and the ifindexes of the held NICs in the state file.
    pub(super) fn save(&mut self, ifindexes: Vec<u32>) -> io::Result<()> {
        let (config, state) = (&self.resolved.config, &mut self.state);
        state.interfaces = ifindexes;
        state.closed = config.on_crash != OnCrash::Open;
        state.document.clone_from(&config.file);
        state.amendments = permits::prune(&config.permits(), &state.amendments);
        self.state_file.write(state)
    }

    /// The configuration's own warnings, and one for each revocation that overrides it.
    pub(super) fn warnings(&self) -> Vec<String> {
        let revoked = self.state.amendments.iter().filter(|it| it.to.is_none());
        let revoked = revoked.map(|Permit { rule, .. }| {
            format!("{rule} stays revoked until `usnetctl allow {rule}`, or the daemon is stopped")
        });
        let own = self.config().warnings.iter().cloned();
        own.chain(revoked).collect()
    }
}

fn is_for_exited_process(permit: &Permit) -> bool {
    let has_exited = |id| kill(Pid::from_raw(id), None) == Err(Errno::ESRCH);
    matches!(permit.to, Some(Grantee::Process { id, .. }) if has_exited(id))
}
