//! usnetd's command line.

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use usnet_devices::control::{DEFAULT_SOCKET, SOCKET_VARIABLE};

/// Shares a NIC and its addresses between userspace network stacks and a firewalled kernel.
///
/// While it runs, the kernel's listening ports, sshd's too, cannot be reached through that NIC.
#[derive(Debug, Parser)]
#[command(name = "usnetd", version)]
pub struct Options {
    /// An interface to take over; may be given up to 16 times
    #[arg(
        long = "interface",
        value_name = "IF",
        required_unless_present = "forwarder"
    )]
    pub interfaces: Vec<String>,

    /// How to reach the NIC
    #[arg(long, value_enum, default_value = "auto")]
    pub backend: Choice,

    /// With `--backend xdp`: have the NIC write straight into the switch's memory
    #[arg(long)]
    pub xdp_zero_copy: bool,

    /// Where services and usnetctl reach the daemon
    #[arg(long, value_name = "PATH", env = SOCKET_VARIABLE, default_value = DEFAULT_SOCKET)]
    pub control_socket: PathBuf,

    /// A group, by name or number, that may use the control socket beside root
    #[arg(long, value_name = "GROUP")]
    pub allow_group: Option<String>,

    /// The user, by name or number, that the process which parses packets runs as
    #[arg(long, default_value = "nobody")]
    pub user: String,

    /// Be the forwarder of the keeper that is on standard input
    #[arg(long, hide = true)]
    pub forwarder: bool,
}

/// The values of `--backend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Choice {
    /// xdp on a physical NIC whose driver supports it, and otherwise packet
    Auto,
    /// AF_XDP, on every queue
    Xdp,
    /// AF_PACKET, on any Ethernet interface
    Packet,
}
