//! The state file, which outlasts a restart or a crash of the daemon. A clean stop removes it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use usnet_sys::Context;

use crate::config::ConfigFile;
use crate::host::private_file;
use crate::permits::Permit;

const FORMAT: u32 = 1;
/// Room for the largest configuration file and all amendments, even if JSON must escape every byte.
const MAX_LEN: u64 = 8 << 20;

/// The file's JSON. Later releases must be able to read it, so fields may be added but not renamed.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SavedState {
    format: u32,
    /// The kernel's boot id. A file from an earlier boot is ignored.
    boot: String,
    /// What `usnetctl` has allowed and revoked.
    pub(crate) amendments: Vec<Permit>,
    /// The ifindexes of the NICs that the daemon holds.
    pub(crate) interfaces: Vec<u32>,
    /// Whether those NICs stay shut or shielded when the daemon dies.
    pub(crate) closed: bool,
    /// The path and text of the configuration file in force.
    pub(crate) document: Option<ConfigFile>,
}

#[derive(Clone)]
pub(crate) struct StateFile(PathBuf);

impl StateFile {
    pub(crate) fn beside(control_socket: &Path) -> Self {
        Self(control_socket.with_added_extension("state"))
    }

    pub(crate) fn control_socket(&self) -> PathBuf {
        self.0.with_extension("")
    }

    /// Returns the empty state unless there is a valid file from this boot. Refusing to start
    /// because of a bad file could leave the host unreachable.
    pub(crate) fn read(&self) -> SavedState {
        use ErrorKind::{NotADirectory, NotFound, PermissionDenied};
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        match load(&self.0).context(self.0.display()) {
            Ok(state) if state.boot == boot.trim() => return state,
            // A user who may not read the file cannot start a daemon either, and gets that error.
            Err(error) if !matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => {
                tracing::warn!("{error}; what usnetctl had allowed is lost");
            }
            _ => {}
        }
        SavedState {
            format: FORMAT,
            boot: boot.trim().into(),
            ..SavedState::default()
        }
    }

    /// Replaces the file atomically.
    pub(crate) fn write(&self, state: &SavedState) -> io::Result<()> {
        let temporary = self.0.with_added_extension("new");
        let _ = fs::remove_file(&temporary);
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temporary)
            .and_then(|mut file| file.write_all(&serde_json::to_vec(state)?))
            .and_then(|()| fs::rename(&temporary, &self.0))
            .context(self.0.display())
    }

    pub(crate) fn remove(&self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn load(path: &Path) -> io::Result<SavedState> {
    let file = private_file::open(path)?;
    let state: SavedState = serde_json::from_reader(io::BufReader::new(file.take(MAX_LEN)))?;
    match state.format {
        FORMAT => Ok(state),
        other => Err(io::Error::other(format!("its format {other} is unknown"))),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// As the first release writes it.
    const FIRST: &str = r#"{"format":1,"boot":"b","amendments":[
        {"rule":"tcp:22@198.51.100.0/24","interface":null,"to":"kernel","origin":"usnetctl"},
        {"rule":"gre","interface":"eth0","to":{"process":{"id":9,"user":33}},"origin":"usnetctl"},
        {"rule":"udp:7-9","interface":"eth0","to":{"fixture":"/run/a"},"origin":"usnetctl"},
        {"rule":"icmp","interface":null,"to":null,"origin":"usnetctl"}],
        "interfaces":[2],"closed":true,"document":{"path":"/etc/a.toml","text":"silent=true"}}"#;

    #[test]
    fn format_1_is_read_whole_unless_another_could_have_written_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, FIRST).unwrap();
        let written = serde_json::to_string(&load(file.path()).unwrap()).unwrap();
        assert_eq!(written, String::from_iter(FIRST.split_whitespace()));
        fs::set_permissions(&file, PermissionsExt::from_mode(0o666)).unwrap();
        assert!(load(file.path()).is_err());
    }
}
