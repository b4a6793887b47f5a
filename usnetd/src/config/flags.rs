//! usnetd's command line.

use std::path::{Path, PathBuf};

use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};
use usnet_control::{DEFAULT_SOCKET, SOCKET_VARIABLE};
use usnet_packet::{Cidr, Mac, parse_mac};

use super::capture;
use super::prototype;
use super::rule::{self, Rule, Static};
use crate::log;
use crate::switch::MAX_WORKERS;

/// Shares a NIC and its addresses between userspace network stacks and a firewalled kernel.
///
/// While it runs, the kernel's listening ports, sshd's too, cannot be reached through that NIC
/// unless --allow-kernel opens them.
///
/// SIGHUP reads CONFIG again. SIGTERM and SIGINT hand the interfaces back. SIGUSR2 ends the daemon
/// for a restart: it leaves the interfaces as --on-crash says, and what usnetctl has allowed in force.
#[derive(Debug, Parser)]
#[command(name = "usnetd", version)]
pub struct Flags {
    /// A TOML file whose keys follow the options, or one of the prototype's KEY=value settings
    pub(super) config: Option<PathBuf>,

    /// An interface to take over; may be given up to 16 times
    #[arg(long = "interface", value_name = "IF", value_delimiter = ',', value_parser = rule::interface)]
    pub(super) interfaces: Vec<String>,

    /// How to reach the NIC
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    pub(super) backend: BackendChoice,

    /// Where services and usnetctl reach the daemon
    #[arg(long, value_name = "PATH", env = SOCKET_VARIABLE, default_value = DEFAULT_SOCKET)]
    pub(super) control_socket: PathBuf,

    /// A group, by name or number, that may use the daemon's sockets beside root
    #[arg(long, value_name = "GROUP")]
    pub(super) allow_group: Option<String>,

    /// Opens the kernel to tcp:22, udp:60000-61000, icmp, or a protocol's name or number; with
    /// @198.51.100.0/24 at its end, for those peers only
    #[arg(long, value_name = "RULE[@CIDR]", value_delimiter = ',', value_parser = Rule::with_source)]
    pub(super) allow_kernel: Vec<Rule>,

    /// Lets a user's endpoints have these IP addresses as their own
    #[arg(long, value_name = "USER@CIDR", value_delimiter = ',', value_parser = rule::leave)]
    pub(super) allow_address: Vec<(String, Cidr)>,

    /// Answers no ping, and nothing that is sent to a closed port
    #[arg(long)]
    pub(super) silent: bool,

    /// The user, by name or number, that the process which parses packets runs as
    #[arg(long, default_value = "nobody")]
    pub(super) user: String,

    /// What becomes of the interfaces if the whole daemon is killed
    #[arg(long, value_enum, ignore_case = true, default_value = "shield")]
    pub(super) on_crash: OnCrash,

    /// How many threads forward, each from its own queues; auto is one for each queue of the NIC
    #[arg(long, value_name = "COUNT|auto", default_value = "1", value_parser = workers)]
    pub(super) workers: Workers,

    /// Pins the workers to these processors, in turn
    #[arg(long = "pin-worker", value_name = "CPU", value_delimiter = ',', value_parser = rule::trimmed::<usize>)]
    pub(super) processors: Vec<usize>,

    /// Has the workers poll for frames and never sleep, which takes a core for each
    #[arg(long)]
    pub(super) busy_poll: bool,

    /// Gives ports to a netmap pipe: the first is netmap:IF{4094, the next netmap:IF{4093
    #[arg(long = "static-pipe", value_name = "IF:RULE,...", value_parser = Static::pipe)]
    pub(super) static_pipes: Vec<Static>,

    /// Gives ports to whichever program connects to a Unix socket
    #[arg(long = "static-socket", value_name = "IF:RULE,...@PATH", value_parser = Static::socket)]
    pub(super) static_sockets: Vec<Static>,

    /// On netmap: lets a user beside root have pipes, and with them everybody's frames
    #[arg(long, value_name = "USER", value_delimiter = ',', value_parser = rule::trimmed::<String>)]
    pub(super) allow_pipe: Vec<String>,

    /// On netmap: hands out shared rings instead of pipes, even to root
    #[arg(long)]
    pub(super) isolate: bool,

    /// On netmap: copies frames instead of swapping buffers
    #[arg(long)]
    pub(super) no_zero_copy: bool,

    /// With --backend xdp: has the NIC write straight into the switch's memory
    #[arg(long)]
    pub(super) xdp_zero_copy: bool,

    /// Cuts the kernel off from the interfaces altogether
    #[arg(long)]
    pub(super) no_host_rings: bool,

    /// A further Ethernet address to treat as this host's
    #[arg(long = "add-mac", value_name = "MAC", value_delimiter = ',', value_parser = parse_mac)]
    pub(super) macs: Vec<Mac>,

    /// Also speaks the 2019 prototype's protocol, by default at /run/usnetd.socket
    #[arg(long, value_name = "PATH", num_args = 0..=1, default_missing_value = prototype::SOCKET)]
    pub(super) prototype_socket: Option<PathBuf>,

    /// How much is logged: off, error, warn, info (the default, unless RUST_LOG is set) or debug
    #[arg(long, value_name = "LEVEL", value_parser = log::parse_filter)]
    pub(super) log: Option<String>,

    /// Checks the settings, changes nothing, and exits
    #[arg(long, conflicts_with = "release")]
    pub(crate) check: bool,

    /// Undoes what a killed usnetd has left on the given interfaces, or on all, and exits
    #[arg(long)]
    pub(crate) release: bool,

    /// Puts the shield before those of the interfaces that exist, as after a crash, and exits
    #[arg(long, conflicts_with_all = ["check", "release"])]
    pub(crate) shield: bool,

    /// Be a helper of the supervisor that is on standard input
    #[arg(long, hide = true, value_enum)]
    pub role: Option<Role>,

    /// Writes the frames that the switch takes to a file, each with its verdict
    #[arg(long, value_name = "FILE", help_heading = "Capture")]
    pub(super) pcap: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Capture")]
    pub(super) capture: capture::Options,
}

impl Flags {
    /// The control socket, unless the file names another.
    pub(crate) fn control_socket(&self) -> &Path {
        &self.control_socket
    }
}

/// The value of `--workers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Workers {
    /// One for each queue, as far as there are processors.
    Auto,
    Count(usize),
}

fn workers(text: &str) -> Result<Workers, String> {
    match text.trim().parse() {
        Ok(count @ 1..=MAX_WORKERS) => Ok(Workers::Count(count)),
        _ if text.trim().eq_ignore_ascii_case("auto") => Ok(Workers::Auto),
        _ => Err(format!(
            "{text:?} is neither auto nor a number from 1 to {MAX_WORKERS}"
        )),
    }
}

/// The processes that the supervisor starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Role {
    /// Parses and forwards frames.
    Forwarder,
    /// Writes the file of `--pcap`.
    Recorder,
}

/// The values of `--on-crash`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum OnCrash {
    /// The kernel gets what --allow-kernel opens and its own connections; those of services wait
    #[default]
    Shield,
    /// The kernel has them back, unshielded
    Open,
    /// They stay shut until the next start or --release, and connections wait
    Closed,
}

/// The values of `--backend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum BackendChoice {
    /// netmap if its module is loaded, else xdp on a physical NIC that supports it, else packet
    Auto,
    /// netmap, with its host rings
    Netmap,
    /// AF_XDP, on every queue
    Xdp,
    /// AF_PACKET, on any Ethernet interface
    Packet,
    /// A macvtap in passthru mode; addresses and routes move to a TAP meanwhile
    Macvtap,
}
