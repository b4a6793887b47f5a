//! `--check`: says what a start with these settings would meet, and changes nothing.

use std::io::{self, Write};

use usnet_devices::backend::Survey;

use crate::config::Plan;
use crate::listeners::{self, Claims};
use crate::permits::Permit;

/// What is amiss on this host is only a warning: the file may be meant for another.
pub(super) fn run(Plan { config, .. }: Plan) -> io::Result<()> {
    let (mut warnings, mut claims) = (config.warnings.clone(), Claims::new());
    for name in &config.layout.interfaces {
        if let Err(error) = Survey::of(name) {
            warnings.push(format!("{}: {name}: {error}", config.place_of_interfaces()));
            continue;
        }
        let mut permits = config.permits();
        permits.retain(|permit| permit.is_for(&[name]));
        let given = permits.iter().flat_map(|Permit { rule, .. }| rule.claims());
        claims.insert(name.clone(), given.collect());
    }
    let mut shut = listeners::unreachable(&claims).unwrap_or_default();
    shut.retain(|listener| !listener.may_be_twin);
    let after_start = listeners::describe(&shut).into_iter();
    warnings.extend(after_start.map(|warning| format!("with these settings, {warning}")));
    warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    let _ = writeln!(io::stdout(), "the settings are valid");
    Ok(())
}
