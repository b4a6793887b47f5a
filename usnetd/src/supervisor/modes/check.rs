//! `--check`: validates the settings against this host, and changes nothing.

use std::io::{self, Write};

use usnet_devices::takeover::NicReport;

use crate::config::ResolvedConfig;
use crate::host::listeners;

/// A mismatch with this host is only a warning, since the file may be meant for another.
pub(crate) fn check(ResolvedConfig { config, .. }: ResolvedConfig) -> io::Result<()> {
    let (mut warnings, mut present) = (config.warnings.clone(), Vec::new());
    let mut switched = config.forwarder.interfaces.clone();
    for name in &config.forwarder.interfaces {
        match NicReport::of(name) {
            Ok(survey) => {
                present.push(name.clone());
                switched.extend(survey.vlans);
            }
            Err(error) => {
                let place = config.location("interfaces");
                warnings.push(format!("{place}: {name}: {error}"));
            }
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
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    let _ = writeln!(io::stdout(), "the settings are valid");
    Ok(())
}
