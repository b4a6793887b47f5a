//! The flags that make `usnetd` do one job and exit: `--check`, `--shield` and `--release`.

use std::io::{self, ErrorKind, Write};

use nix::net::if_::if_nametoindex;
use usnet_devices::takeover::{NicReport, Takeover, guarded_interfaces};
use usnet_sys::{Context, Poller};

use super::nics::fallback;
use super::relays::Relays;
use super::settings::StateFile;
use super::sockets;
use crate::config::{Config, OnCrash};
use crate::host::{listeners, privileges};

/// Validates the settings against this host, and changes nothing. A mismatch is only a warning,
/// since the file may be meant for another host.
pub(super) fn check(config: &Config) -> io::Result<()> {
    let (mut warnings, mut present) = (config.warnings.clone(), Vec::new());
    let mut switched = config.forwarder.interfaces.clone();
    let place = config.location("interfaces");
    for name in &config.forwarder.interfaces {
        match NicReport::of(name) {
            Ok(report) => {
                present.push(name.clone());
                switched.extend(report.vlans);
            }
            Err(error) => warnings.push(format!("{place}: {name}: {error}")),
        }
    }
    warnings.extend(config.capture_warning(&switched));
    if let Some((file, _)) = &config.pcap
        && let Some(directory) = std::path::absolute(file)?.parent()
        && !directory.exists()
    {
        let (place, directory) = (config.location("pcap"), directory.display());
        warnings.push(format!("{place}: {directory} does not exist at present"));
    }
    let claims = listeners::claims_of_permits(&present, &config.permits());
    for warning in listeners::describe(&listeners::unreachable(&claims).unwrap_or_default()) {
        warnings.push(format!("with these settings, {warning}"));
    }
    warnings.iter().for_each(|it| tracing::warn!("{it}"));
    let _ = writeln!(io::stdout(), "the settings are valid");
    Ok(())
}

/// For the boot: attaches the shield to each configured NIC that exists and that no daemon holds.
pub(super) fn shield(config: &Config) -> io::Result<()> {
    privileges::require()?;
    if config.on_crash == OnCrash::Open {
        tracing::info!("on_crash is open, so nothing is shielded");
        return Ok(());
    }
    let permits = config.permits();
    let guard = |name: &str| {
        let mut takeover = Takeover::new(name)?;
        takeover.set_fallback(fallback(
            OnCrash::Shield,
            (&permits, config.relay_outgoing),
            name,
            &[],
        ))?;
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

/// Returns to the kernel the named NICs, or else all that a killed daemon has left guarded.
pub(super) fn release(names: &[String], state_file: &StateFile) -> io::Result<()> {
    privileges::require()?;
    let release = |name: &str| Takeover::new(name)?.release();
    let results = match names {
        [] => Takeover::release_all()?,
        names => names.iter().map(|it| (it.clone(), release(it))).collect(),
    };
    if results.is_empty() {
        tracing::info!("there is nothing to release");
    }
    for (name, result) in results {
        result.context(&name)?;
        tracing::info!("{name} is returned to the kernel");
    }
    // The state file is still needed while a NIC is guarded or a daemon runs.
    let control = state_file.control_socket();
    if guarded_interfaces()?.is_empty() && sockets::check_unused(&control).is_ok() {
        Relays::find(&control, &Poller::new()?)?.stop();
        state_file.remove();
    }
    Ok(())
}
