//! `--check`: says what a start with these settings would meet, and changes nothing.

use std::io::{self, Write};

use usnet_devices::takeover::NicReport;

use crate::config::ResolvedConfig;
use crate::host::listeners;

/// What is amiss on this host is only a warning: the file may be meant for another.
pub(super) fn run(ResolvedConfig { config, .. }: ResolvedConfig) -> io::Result<()> {
    let (mut warnings, mut present) = (config.warnings.clone(), Vec::new());
    let mut switched = config.forwarder.interfaces.clone();
    for name in &config.forwarder.interfaces {
        match NicReport::of(name) {
            Ok(survey) => {
                present.push(name);
                switched.extend(survey.vlans);
            }
            Err(error) => warnings.push(format!(
                "{}: {name}: {error}",
                config.location("interfaces")
            )),
        }
    }
    warnings.extend(config.capture_warning(&switched));
    if let Some((file, _)) = &config.pcap
        && let Some(directory) = std::path::absolute(file)?
            .parent()
            .filter(|it| !it.exists())
    {
        let (place, directory) = (config.location("pcap"), directory.display());
        warnings.push(format!("{place}: {directory} does not exist at present"));
    }
    let claims = super::warnings::claims(present.into_iter(), &config.permits());
    let after_start = listeners::describe(&listeners::unreachable(&claims).unwrap_or_default());
    warnings.extend(
        after_start
            .iter()
            .map(|it| format!("with these settings, {it}")),
    );
    warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    let _ = writeln!(io::stdout(), "the settings are valid");
    Ok(())
}
