//! usnetctl's command line.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::{Arg, Args, Parser, Subcommand};
use usnet_control::{DEFAULT_SOCKET, LinkName, Protocol, SOCKET_VARIABLE};
use usnet_packet::Cidr;
use usnetd::capture;
use usnetd::permits::Rule;

/// Shows what a running usnetd is doing, and changes its firewall
#[derive(Parser)]
#[command(name = "usnetctl", version)]
pub(crate) struct Options {
    /// Where the daemon listens
    #[arg(long, global = true, value_name = "PATH", env = SOCKET_VARIABLE, default_value = DEFAULT_SOCKET)]
    pub(crate) control_socket: PathBuf,

    /// Prints JSON, for scripts
    #[arg(long, global = true)]
    pub(crate) json: bool,

    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Shows confinement, interfaces, counters and drops; succeeds once frames are being forwarded
    Status,
    /// Lists the attached stacks, with their processes and counters
    Endpoints,
    /// Lists the ports that the kernel and endpoints have
    Ports,
    /// Lists the flows that outgoing packets have begun; all of them only for root
    Flows,
    /// Prints the counters in Prometheus's text format
    Metrics {
        /// Replaces this file with them in one step, as node_exporter's textfile collector needs
        #[arg(short = 'w', long = "write", value_name = "FILE")]
        file: Option<PathBuf>,
    },
    /// Has the daemon read its file again; a bad one leaves the old settings in force
    Reload,
    /// Checks the kernel, privileges, backends, interfaces and the host's firewall
    Doctor {
        /// An interface to check; by default the daemon's, or without one all that it could take
        #[arg(long = "interface", value_name = "IF", value_delimiter = ',')]
        interfaces: Vec<String>,
    },
    /// Gives ports to the kernel or an endpoint, until the daemon is stopped
    Allow {
        #[command(flatten)]
        ports: Ports,
        /// kernel, or the number that `usnetctl endpoints` shows
        #[arg(long, value_name = "kernel|ENDPOINT", default_value = "kernel")]
        to: LinkName,
    },
    /// Takes ports back that were allowed, here or by the configuration; open connections carry on
    Revoke(Ports),
    /// Captures frames with their verdicts until Ctrl-C, to a file or to standard output
    Capture(Capture),
    /// Says what would happen to a packet, and by which rule
    Explain {
        /// tcp, udp, icmp, or another protocol's name or number
        #[arg(value_name = "PROTO")]
        protocol: Protocol,
        /// ADDRESS:PORT, [ADDRESS]:PORT, or only an address
        #[arg(value_name = "SRC", value_parser = end)]
        source: End,
        /// The same; tcp and udp need the port
        #[arg(value_name = "DST", value_parser = end)]
        destination: End,
    },
    /// Writes the man pages and shell completions of both programs
    #[command(hide = true)]
    Manuals { directory: PathBuf },
}

#[derive(Args)]
pub(crate) struct Ports {
    /// tcp:22, udp:60000-61000, icmp, or a protocol's name or number
    #[arg(value_parser = Rule::with_source)]
    pub(crate) rule: Rule,
    /// For these peers only
    #[arg(long, value_name = "CIDR")]
    pub(crate) from: Option<Cidr>,
    /// On this interface only
    #[arg(long, value_name = "IF")]
    pub(crate) interface: Option<String>,
}

#[derive(Args)]
#[command(mut_args = without_prefix)]
pub(crate) struct Capture {
    /// The file, which gets mode 0600; - is standard output
    #[arg(short = 'w', long = "write", value_name = "FILE")]
    pub(crate) file: Option<PathBuf>,
    /// Ends after so many frames
    #[arg(short, long)]
    pub(crate) count: Option<u64>,
    #[command(flatten)]
    pub(crate) options: capture::Options,
}

fn without_prefix(option: Arg) -> Arg {
    let name = option
        .get_long()
        .and_then(|name| name.strip_prefix("pcap-"));
    match name.map(String::from) {
        Some(name) if name == "snaplen" => option.long(name).short('s'),
        Some(name) if name == "interface" => option.long(name).short('i'),
        Some(name) => option.long(name),
        None => option,
    }
}

/// One end of a packet's way.
pub(crate) type End = (IpAddr, Option<u16>);

fn end(text: &str) -> Result<End, String> {
    let with_port = text
        .parse()
        .map(|it: SocketAddr| (it.ip(), Some(it.port())));
    let bare = || text.trim_matches(['[', ']']).parse().map(|it| (it, None));
    (with_port.or_else(|_| bare()))
        .map_err(|_| "expected 198.51.100.1:22, [2001:db8::1]:22, or an address alone".into())
}
