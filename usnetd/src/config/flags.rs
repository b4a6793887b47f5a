//! usnetd's command line: the settings, and the flags that choose what the process does.

use std::path::{Path, PathBuf};

use clap::{Parser, ValueEnum};

use super::settings::Settings;

/// Shares a NIC and its addresses between userspace network stacks and a firewalled kernel.
///
/// While usnetd runs, the kernel's listening ports cannot be reached through that NIC unless
/// --allow-kernel opens them. That includes SSH.
///
/// SIGHUP reloads CONFIG. SIGTERM and SIGINT stop the daemon and return the interfaces to the
/// kernel. SIGUSR2 stops it for a restart: the interfaces are left as --on-crash says, and rules
/// added with usnetctl are kept for the next daemon.
#[derive(Debug, Parser)]
#[command(name = "usnetd", version)]
pub struct Flags {
    /// A TOML file whose keys are the option names with underscores, or a KEY=value file of the
    /// 2019 prototype
    pub(super) config: Option<PathBuf>,

    /// Validates the settings and exits without changing anything
    #[arg(long, conflicts_with = "release")]
    pub(crate) check: bool,

    /// Cleans up after a killed usnetd: returns the given interfaces (by default, all) to the
    /// kernel, and exits
    #[arg(long)]
    pub(crate) release: bool,

    /// Installs the shield (see --on-crash) on the configured interfaces that exist, and exits
    #[arg(long, conflicts_with_all = ["check", "release"])]
    pub(crate) shield: bool,

    /// Runs as a child process of the supervisor, whose socket is standard input
    #[arg(long, hide = true, value_enum)]
    pub role: Option<Role>,

    #[command(flatten)]
    settings: Settings,
}

impl Flags {
    /// The control socket's path without regard to the file, for when the file cannot be read.
    pub(crate) fn control_socket(&self) -> &Path {
        &self.settings.control_socket
    }
}

/// The child processes of the supervisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Role {
    /// Parses and forwards frames.
    Forwarder,
    /// Writes the file of `--pcap`.
    Recorder,
}
