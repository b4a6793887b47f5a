//! The process that writes the file of `--pcap`. The forwarder can open no file, and the supervisor is
//! to see no packet and wait for no disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules,
};

use super::{Earlier, Options, Writer};
use crate::host::{child, privileges};

/// Takes its orders from the supervisor on standard input, says whether it can write the file, and
/// then does until the supervisor and the forwarder have both let go of the channel.
pub fn run() -> io::Result<()> {
    let supervisor = child::init(c"usnetd-recorder")?;
    let ((path, options), mut descriptors): ((PathBuf, Options), _) = supervisor.receive()?;
    let source = descriptors.pop().ok_or(io::ErrorKind::InvalidData)?;
    match confine(&path).and_then(|()| Writer::to_path(&path, options, Earlier::Kept)) {
        Ok(mut writer) => {
            supervisor.send(&Ok::<_, ()>(()))?;
            writer.copy(&source.into(), u64::MAX, &AtomicU64::new(0))
        }
        Err(error) => supervisor.send(&Err::<(), _>(error.to_string())),
    }
}

/// Leaves it the right to write in the file's directory, whoever owns that.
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
