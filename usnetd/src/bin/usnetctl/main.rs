//! `usnetctl`: shows what a running usnetd is doing, and changes its firewall.

#![forbid(unsafe_code)]

mod capture;
mod connections;
mod doctor;
mod explain;
mod firewall;
mod list;
mod manuals;
mod metrics;
mod options;
mod output;
mod ports;
mod services;
mod status;

use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use usnet_control::Client;
use usnetd::admin::AdminRequest;
use usnetd::config::shorten_error;

use crate::options::{Command, Options};
use crate::output::{Output, notice};

fn main() -> ExitCode {
    let options = Options::try_parse().unwrap_or_else(|error| shorten_error(error).exit());
    let mut output = Output {
        stream: BufWriter::new(io::stdout()),
        is_json: options.json,
    };
    let result = run(options, &mut output);
    match output.stream.flush().and(result) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            notice(&error.to_string());
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(options: Options, output: &mut Output) -> io::Result<()> {
    // A service could send us a socket whose `close` blocks.
    usnet_sys::interrupt_lingering()?;
    let control = &options.control_socket;
    let daemon = || Client::connect(control);
    match options.command {
        Command::Status => status::run(&mut daemon()?, output),
        Command::Endpoints => list::endpoints(&mut daemon()?, output),
        Command::Ports { all } => ports::run(&mut daemon()?, all, output),
        Command::Connections(sockets) => connections::list(&mut daemon()?, &sockets, output),
        Command::Kill { sockets, all } => connections::kill(&mut daemon()?, &sockets, all, output),
        Command::Flows => list::flows(&mut daemon()?, output),
        Command::Metrics { file } => metrics::run(daemon(), file.as_deref(), output),
        Command::Reload => firewall::change(control, AdminRequest::Reload),
        Command::Doctor { interfaces } => doctor::run(control, interfaces, output),
        Command::Allow { ports, to, relay } => firewall::allow(control, ports, to, relay),
        Command::Revoke(ports) => firewall::amend(control, ports, None),
        Command::Capture(arguments) => capture::run(daemon()?, arguments),
        Command::Explain(packet) => explain::run(&mut daemon()?, packet, output),
        Command::Manuals { directory } => manuals::write(&directory),
    }
}
