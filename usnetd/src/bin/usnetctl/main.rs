//! `usnetctl`: shows what a running usnetd is doing, and changes its firewall.

#![forbid(unsafe_code)]

mod capture;
mod doctor;
mod firewall;
mod listings;
mod manuals;
mod metrics;
mod options;
mod table;

use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use serde::Serialize;
use usnet_control::Client;
use usnetd::log::printable;

use options::{Command, Options};

fn main() -> ExitCode {
    let options = Options::parse();
    let mut output = Output {
        stream: BufWriter::new(io::stdout()),
        is_json: options.json,
    };
    let outcome = run(options, &mut output);
    match output.stream.flush().and(outcome) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            tell(&error.to_string());
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Says something to the operator that is no part of the output.
fn tell(text: &str) {
    let _ = writeln!(io::stderr(), "usnetctl: {}", printable(text));
}

/// Standard output.
struct Output {
    stream: BufWriter<io::Stdout>,
    is_json: bool,
}

impl Output {
    fn show<T: Serialize + ?Sized>(&mut self, value: &T, text: fn(&T) -> String) -> io::Result<()> {
        if !self.is_json {
            return writeln!(self.stream, "{}", text(value));
        }
        // serde escapes only ASCII's control characters.
        for letter in serde_json::to_string_pretty(value)?.chars() {
            match letter {
                ..='~' => write!(self.stream, "{letter}")?,
                _ => (letter.encode_utf16(&mut [0; 2]).iter())
                    .try_for_each(|unit| write!(self.stream, "\\u{unit:04x}"))?,
            }
        }
        writeln!(self.stream)
    }
}

fn run(options: Options, output: &mut Output) -> io::Result<()> {
    let control = &options.control_socket;
    let daemon = || Client::connect(control);
    match options.command {
        Command::Status => {
            let status = daemon()?.status()?;
            output.show(&status, listings::status)?;
            let forwards = status.interfaces.iter().any(|it| it.backend != "none");
            forwards
                .then_some(())
                .ok_or(io::Error::other("the daemon holds no interface at present"))
        }
        Command::Endpoints => listings::endpoints(&mut daemon()?, output),
        Command::Ports => listings::ports(&mut daemon()?, output),
        Command::Flows => listings::flows(&mut daemon()?, output),
        Command::Metrics { file } => metrics::run(daemon(), file.as_deref(), output),
        Command::Reload => firewall::reload(control),
        Command::Doctor { interfaces } => doctor::run(control, interfaces, output),
        Command::Allow { ports, to } => firewall::allow(control, ports, to),
        Command::Revoke(ports) => firewall::revoke(control, ports),
        Command::Capture(wish) => capture::run(daemon()?, wish),
        Command::Explain {
            protocol,
            source,
            destination,
        } => firewall::explain(&mut daemon()?, protocol, [source, destination], output),
        Command::Manuals { directory } => manuals::write(&directory),
    }
}
