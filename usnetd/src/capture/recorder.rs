//! The recorder: the process that writes the file of `--pcap`.
//!
//! It is a separate process because the forwarder cannot open files, and the supervisor must
//! neither see packets nor block on the disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules,
};

use super::writer::{CaptureWriter, ExistingFile};
use crate::config::CaptureOutput;
use crate::host::{child, privileges};

/// Receives the path, the options and the capture's socket from the supervisor, and replies whether
/// the file could be opened. Then writes until the supervisor and the forwarder have both closed
/// their end of that socket.
pub fn run() -> io::Result<()> {
    let supervisor = child::init(c"usnetd-recorder")?;
    let ((path, output), mut descriptors): ((PathBuf, CaptureOutput), _) = supervisor.receive()?;
    let source = descriptors.pop().ok_or(io::ErrorKind::InvalidData)?;
    match confine(&path).and_then(|()| CaptureWriter::to_path(&path, output, ExistingFile::Rotate))
    {
        Ok(mut writer) => {
            supervisor.send(&Ok::<_, ()>(()))?;
            writer.copy(&source.into(), u64::MAX, &AtomicU64::new(0))
        }
        Err(error) => supervisor.send(&Err::<(), _>(error.to_string())),
    }
}

/// Drops all privileges, except to write in the file's directory regardless of its owner.
fn confine(path: &Path) -> io::Result<()> {
    privileges::keep_only(&[caps::Capability::CAP_DAC_OVERRIDE])?;
    let all = AccessFs::from_all(ABI::V3);
    let needed =
        AccessFs::WriteFile | AccessFs::Truncate | AccessFs::MakeReg | AccessFs::RemoveFile;
    let restrict = || {
        let rules = Ruleset::default().handle_access(all)?.create()?;
        (rules.add_rules(path_beneath_rules(path.parent(), needed))?).restrict_self()
    };
    restrict().map(drop).map_err(io::Error::other)
}
