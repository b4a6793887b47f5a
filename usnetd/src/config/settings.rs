//! usnetd's command line. Each setting is declared once, as a flag (clap) and as a TOML key (serde).
//!
//! The doc comments are the text of `usnetd --help` and usnetd(8).

use std::path::PathBuf;

use clap::{Args, Parser, ValueEnum};
use serde::Deserialize;
use usnet_control::{DEFAULT_SOCKET, SOCKET_VARIABLE};

use super::capture::CaptureOptions;
use super::static_endpoint::{StaticEndpoint, StaticSocket};
use super::values::{
    BackendChoice, InterfaceName, LogFilter, MacAddress, OnCrash, RelayRule, UserAddresses,
    WorkerCount, choice, defaults, list, one, trimmed,
};
use crate::permits::Permit;

/// Where the prototype's clients look for the daemon.
pub(super) const PROTOTYPE_SOCKET: &str = "/run/usnetd.socket";

#[derive(Args, Debug, Deserialize)]
#[group(skip)]
#[serde(default = "defaults", deny_unknown_fields)]
pub(crate) struct RawSettings {
    /// An interface to take over; may be given up to 16 times
    #[arg(long = "interface", value_name = "IF", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    pub(super) interfaces: Vec<InterfaceName>,

    /// How frames are exchanged with the NIC
    #[arg(long, ignore_case = true, default_value = "auto")]
    #[serde(deserialize_with = "choice")]
    pub(super) backend: BackendChoice,

    /// The Unix socket that services and usnetctl connect to
    #[arg(long, value_name = "PATH", env = SOCKET_VARIABLE, default_value = DEFAULT_SOCKET)]
    pub(crate) control_socket: PathBuf,

    /// A group (name or number) that may use the daemon's sockets, in addition to root
    #[arg(long, value_name = "GROUP")]
    pub(super) allow_group: Option<String>,

    /// Lets traffic reach the kernel. RULE is tcp:22, udp:60000-61000, icmp, or an IP protocol's
    /// name or number; append @198.51.100.0/24 to allow only those peers
    #[arg(long, value_name = "RULE[@CIDR]", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    pub(super) allow_kernel: Vec<Permit>,

    /// Lets peers reach the kernel's TCP ports through the relay, which ends their connections in safe
    /// Rust and passes on only the payload. RULE is tcp:443, tcp:8000-8999, or tcp for every port
    #[arg(long, value_name = "RULE[@CIDR]", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    pub(super) relay: Vec<RelayRule>,

    /// Also relays the TCP connections that the host and its containers make
    #[arg(long)]
    pub(super) relay_outgoing: bool,

    /// Lets a user's services use these IP addresses, although the host does not have them
    #[arg(long, value_name = "USER@CIDR", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    pub(super) allow_address: Vec<UserAddresses>,

    /// Does not answer pings, or packets sent to closed ports
    #[arg(long)]
    pub(super) silent: bool,

    /// The user (name or number) of the forwarder and the relay, the processes that parse packets
    #[arg(long, default_value = "nobody")]
    pub(super) user: String,

    /// What happens to the interfaces if the whole daemon is killed
    #[arg(long, ignore_case = true, default_value = "shield")]
    #[serde(deserialize_with = "choice")]
    pub(super) on_crash: OnCrash,

    /// The number of forwarding threads; auto starts one for each queue of the NIC
    #[arg(long, value_name = "COUNT|auto", default_value = "1")]
    #[serde(deserialize_with = "one")]
    pub(super) workers: WorkerCount,

    /// Pins the workers to these CPUs, round-robin
    #[arg(long = "pin-worker", value_name = "CPU", value_delimiter = ',', value_parser = trimmed::<usize>)]
    #[serde(deserialize_with = "list")]
    pub(super) processors: Vec<usize>,

    /// Makes the workers poll for frames instead of sleeping; each then uses a whole core
    #[arg(long)]
    pub(super) busy_poll: bool,

    /// Forwards ports to a netmap pipe: the first is netmap:IF{4094, the next netmap:IF{4093
    #[arg(long = "static-pipe", value_name = "IF:RULE,...")]
    #[serde(deserialize_with = "list")]
    pub(super) static_pipes: Vec<StaticEndpoint>,

    /// Forwards ports, as Ethernet frames, to the program that connects to the Unix socket PATH
    #[arg(long = "static-socket", value_name = "IF:RULE,...@PATH")]
    #[serde(deserialize_with = "list")]
    pub(super) static_sockets: Vec<StaticSocket>,

    /// On netmap: lets a user other than root have pipes. A pipe's holder can read and change
    /// everybody's frames
    #[arg(long, value_name = "USER", value_delimiter = ',', value_parser = trimmed::<String>)]
    pub(super) allow_pipe: Vec<String>,

    /// On netmap: gives every service a shared ring instead of a pipe, even root's
    #[arg(long)]
    pub(super) isolate: bool,

    /// On netmap: copies frames instead of swapping buffers
    #[arg(long)]
    pub(super) no_zero_copy: bool,

    /// With --backend xdp: uses AF_XDP's zero-copy mode
    #[arg(long)]
    pub(super) xdp_zero_copy: bool,

    /// Passes no traffic between the interfaces and the kernel
    #[arg(long)]
    pub(super) no_host_rings: bool,

    /// An additional Ethernet address to accept as this host's
    #[arg(long = "add-mac", value_name = "MAC", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    pub(super) macs: Vec<MacAddress>,

    /// Also serves the 2019 prototype's protocol, by default at /run/usnetd.socket
    #[arg(long, value_name = "PATH", num_args = 0..=1, default_missing_value = PROTOTYPE_SOCKET)]
    pub(super) prototype_socket: Option<PathBuf>,

    /// The log level: off, error, warn, info or debug. RUST_LOG sets it too
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    #[serde(deserialize_with = "one")]
    pub(super) log: LogFilter,

    /// Writes the frames that the switch receives to a file, each with its verdict
    #[arg(long, value_name = "FILE", help_heading = "Capture")]
    pub(super) pcap: Option<PathBuf>,

    // Deserialised separately: `serde(flatten)` would lose the line numbers of errors.
    #[command(flatten, next_help_heading = "Capture")]
    #[serde(skip)]
    pub(super) capture: CaptureOptions,
}

/// Shares a NIC and its addresses between userspace network stacks and a firewalled kernel.
///
/// While usnetd runs, the kernel's listening ports cannot be reached through that NIC unless
/// --relay or --allow-kernel opens them. That includes SSH.
///
/// SIGHUP reloads CONFIG. SIGTERM and SIGINT stop the daemon and return the interfaces to the
/// kernel. SIGUSR2 stops it for a restart: the interfaces are left as --on-crash says, and rules
/// added with usnetctl are kept for the next daemon.
#[derive(Debug, Parser)]
#[command(name = "usnetd", version)]
pub struct Flags {
    /// A TOML file whose keys are the option names with underscores, or a KEY=value file of the
    /// 2019 prototype
    pub(crate) config: Option<PathBuf>,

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
    pub(crate) settings: RawSettings,
}

/// The child processes of the supervisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Role {
    /// Parses and forwards frames.
    Forwarder,
    /// Ends peers' TCP connections, and makes new ones to the kernel.
    Relay,
    /// Writes the file of `--pcap`.
    Recorder,
}
