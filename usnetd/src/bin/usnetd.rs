//! The daemon's entry point, for both of its processes.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use usnetd::config::{Config, Flags};

fn main() -> ExitCode {
    match run(Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "usnetd: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(flags: Flags) -> io::Result<()> {
    usnet_devices::os::interrupt_lingering()?;
    if flags.forwarder {
        start_log(std::env::var("RUST_LOG").ok().as_deref())?;
        return usnetd::forwarder::run();
    }
    let config = Config::load(flags)?;
    start_log(config.log.as_deref())?;
    config
        .warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    usnetd::keeper::run(&config)
}

fn start_log(filter: Option<&str>) -> io::Result<()> {
    let filter = match filter {
        Some(text) => text
            .parse()
            .map_err(|error| io::Error::other(format!("RUST_LOG: {error}")))?,
        None => Targets::new().with_default(Level::INFO),
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .with_ansi(false);
    // Reporting a failed write on standard error would panic.
    tracing_subscriber::registry()
        .with(lines.log_internal_errors(false))
        .with(filter)
        .init();
    Ok(())
}
