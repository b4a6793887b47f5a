//! What a daemon leaves for the next, in a file beside the control socket. A clean stop removes it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use usnet_sys::Context;

use crate::config::ConfigFile;
use crate::permits::Permit;

const FORMAT: u32 = 1;
/// A configuration file and all amendments fit in this, however much of them must be escaped.
const MAX_LEN: u64 = 8 << 20;

/// A later release must still read it: fields may only be added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Entries {
    format: u32,
    /// It counts for nothing after a reboot, wherever the file lies.
    boot: String,
    /// What `usnetctl` has allowed and revoked.
    pub(super) amendments: Vec<Permit>,
    /// The indexes of the interfaces that are held.
    pub(super) interfaces: Vec<u32>,
    /// Whether those stay shut without a daemon.
    pub(super) closed: bool,
    /// The file whose settings are in force.
    pub(super) document: Option<ConfigFile>,
}

#[derive(Clone)]
pub(super) struct Ledger {
    path: PathBuf,
    pub(super) entries: Entries,
    /// Why the file that was there does not count.
    pub(super) fault: Option<String>,
}

impl Ledger {
    /// One that cannot be read counts as empty: refusing to start could keep the host shut.
    pub(super) fn read(control: &Path) -> Self {
        let path = control.with_added_extension("state");
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let empty = Entries {
            format: FORMAT,
            boot: boot.trim().into(),
            ..Entries::default()
        };
        let (entries, fault) = match load(&path) {
            Ok(entries) if entries.boot == empty.boot => (entries, None),
            Err(error) if !is_absent(&error) => {
                (empty, Some(format!("{}: {error}", path.display())))
            }
            _ => (empty, None),
        };
        Self {
            path,
            entries,
            fault,
        }
    }

    pub(super) fn document_of_guarding_daemon(&self) -> Option<&ConfigFile> {
        (self.entries.document.as_ref()).filter(|_| self.entries.closed)
    }

    pub(super) fn control_socket(&self) -> PathBuf {
        self.path.with_extension("")
    }

    pub(super) fn write(&self) -> io::Result<()> {
        let draft = self.path.with_added_extension("new");
        let _ = fs::remove_file(&draft);
        let mut options = File::options();
        let file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft);
        file.and_then(|mut file| file.write_all(&serde_json::to_vec(&self.entries)?))
            .and_then(|()| fs::rename(&draft, &self.path))
            .context(self.path.display())
    }

    pub(super) fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Whoever may not read it cannot start a daemon either, and is told that.
fn is_absent(error: &io::Error) -> bool {
    use ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    matches!(error.kind(), NotFound | NotADirectory | PermissionDenied)
}

fn load(path: &Path) -> io::Result<Entries> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let file = File::options()
        .read(true)
        .custom_flags(flags.bits())
        .open(path)?;
    let facts = file.metadata()?;
    // It can open the firewall, and the socket may be in a directory that all can write.
    if facts.uid() != nix::unistd::geteuid().as_raw() || facts.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user can have written it"));
    }
    let entries: Entries = serde_json::from_reader(io::BufReader::new(file.take(MAX_LEN)))?;
    match entries.format {
        FORMAT => Ok(entries),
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
