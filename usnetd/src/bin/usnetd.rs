//! The daemon's entry point, for both of its processes.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use usnetd::options::Options;

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = start_log().and_then(|()| match options.forwarder {
        true => usnetd::forwarder::run(),
        false => usnetd::keeper::run(&options),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "usnetd: {error}");
            ExitCode::FAILURE
        }
    }
}

fn start_log() -> io::Result<()> {
    let filter = match std::env::var("RUST_LOG") {
        Ok(text) if !text.is_empty() => text
            .parse()
            .map_err(|error| io::Error::other(format!("RUST_LOG: {error}")))?,
        _ => Targets::new().with_default(Level::INFO),
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false);
    // Reporting a failed write on standard error would panic.
    tracing_subscriber::registry()
        .with(lines.log_internal_errors(false))
        .with(filter)
        .init();
    Ok(())
}
