//! `usnetctl`: asks a running usnetd what it is doing.

#![forbid(unsafe_code)]

mod render;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use serde::Serialize;
use usnet_devices::control::{Client, DEFAULT_SOCKET, Port, SOCKET_VARIABLE};

/// Asks a running usnetd what it is doing.
#[derive(Parser)]
#[command(name = "usnetctl", version)]
struct Options {
    /// Where the daemon listens
    #[arg(long, global = true, value_name = "PATH", env = SOCKET_VARIABLE, default_value = DEFAULT_SOCKET)]
    control_socket: PathBuf,

    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show interfaces, counters and drops; succeeds once frames are being forwarded
    Status,
    /// List the ports that endpoints have claimed
    Ports,
}

/// A line of `usnetctl ports`.
#[derive(Serialize)]
struct Listed {
    interface: String,
    #[serde(flatten)]
    port: Port,
}

fn main() -> ExitCode {
    match run(&Options::parse()).and_then(|text| writeln!(io::stdout(), "{text}")) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            let _ = writeln!(io::stderr(), "usnetctl: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(options: &Options) -> io::Result<String> {
    fn show<T: Serialize + ?Sized>(
        value: &T,
        json: bool,
        text: fn(&T) -> String,
    ) -> io::Result<String> {
        Ok(if json {
            serde_json::to_string_pretty(value)?
        } else {
            text(value)
        })
    }

    let mut daemon = Client::connect(&options.control_socket)?;
    match options.command {
        Command::Status => show(&daemon.status()?, options.json, render::status),
        Command::Ports => {
            let mut all = Vec::new();
            for interface in daemon.interfaces()? {
                let ports = daemon.ports(&interface.name)?;
                all.extend(ports.into_iter().map(|port| Listed {
                    interface: interface.name.clone(),
                    port,
                }));
            }
            show(&all[..], options.json, render::ports)
        }
    }
}
