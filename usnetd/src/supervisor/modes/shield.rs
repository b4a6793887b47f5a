//! `--shield`: guards the NICs at boot, before the daemon starts.

use std::io::{self, ErrorKind};

use nix::net::if_::if_nametoindex;
use usnet_devices::takeover::Takeover;
use usnet_sys::Context;

use crate::config::{Config, OnCrash};
use crate::host::privileges;
use crate::supervisor::nics::fallback;

/// Attaches the shield to each configured NIC that exists and that no daemon holds.
pub(crate) fn shield(config: &Config) -> io::Result<()> {
    privileges::require()?;
    if config.on_crash == OnCrash::Open {
        tracing::info!("on_crash is open, so nothing is shielded");
        return Ok(());
    }
    let permits = config.permits();
    let guard = |name: &str| {
        let mut takeover = Takeover::new(name)?;
        takeover.set_fallback(fallback(OnCrash::Shield, &permits, name, &[]))?;
        takeover.apply_fallback()
    };
    let mut result = Ok(());
    for name in &config.forwarder.interfaces {
        let is_absent = || if_nametoindex(name.as_str()).is_err();
        match guard(name) {
            Ok(()) => tracing::info!("{name} is shielded"),
            Err(error) if error.kind() == ErrorKind::ResourceBusy || is_absent() => {
                tracing::info!("{name}: {error}");
            }
            // Carry on, so that the other NICs are not left open.
            failed => result = result.and(failed.context(name)),
        }
    }
    result
}
