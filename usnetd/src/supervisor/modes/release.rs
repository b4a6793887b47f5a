//! `--release`: returns to the kernel the NICs that a killed daemon has left shut or shielded.

use std::io;

use usnet_devices::takeover::{Takeover, guarded_interfaces};
use usnet_sys::Context;

use crate::host::privileges;
use crate::supervisor::settings::StateFile;
use crate::supervisor::sockets;

/// Releases the named NICs, or all if `names` is empty.
pub(crate) fn release(names: &[String], state_file: &StateFile) -> io::Result<()> {
    privileges::require()?;
    let release_one = |name: &String| {
        let result = Takeover::new(name).and_then(Takeover::release);
        (name.clone(), result)
    };
    let results = match names {
        [] => Takeover::release_all()?,
        names => names.iter().map(release_one).collect(),
    };
    if results.is_empty() {
        tracing::info!("there is nothing to release");
    }
    for (name, result) in results {
        result.context(&name)?;
        tracing::info!("{name} is the kernel's");
    }
    // The state file is still needed while a NIC is guarded or a daemon runs.
    if guarded_interfaces()?.is_empty()
        && sockets::check_unused(&state_file.control_socket()).is_ok()
    {
        state_file.remove();
    }
    Ok(())
}
