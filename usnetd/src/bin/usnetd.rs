//! The entry point of the supervisor, the forwarder, the relay and the recorder, which are one executable.

#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use usnetd::config::{Flags, Role, shorten_error};
use usnetd::supervisor::Failure;
use usnetd::{capture, forwarder, log, relay, supervisor};

fn main() -> ExitCode {
    let flags = Flags::try_parse().unwrap_or_else(|error| shorten_error(error).exit());
    let Err(failure) = run(&flags) else {
        return ExitCode::SUCCESS;
    };
    let _ = io::stderr().write_all(log::fatal_line(&failure.error).as_bytes());
    failure.status
}

fn run(flags: &Flags) -> Result<(), Failure> {
    usnet_sys::interrupt_lingering().map_err(io::Error::from)?;
    log::init();
    match flags.role {
        Some(Role::Forwarder) => Ok(forwarder::run()?),
        Some(Role::Relay) => Ok(relay::run()?),
        Some(Role::Recorder) => Ok(capture::recorder::run()?),
        None => supervisor::run(flags),
    }
}
