//! usnetctl's command line. The doc comments are the text of `--help` and of the man pages.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Arg, Args, Parser, Subcommand};
use nix::unistd::User;
use usnet_control::{DEFAULT_SOCKET, LinkName, Protocol, SOCKET_VARIABLE, SocketState};
use usnet_packet::Cidr;
use usnetd::config::CaptureOptions;
use usnetd::permits::Rule;

/// Shows what a running usnetd is doing, and changes its firewall
#[derive(Parser)]
#[command(name = "usnetctl", version)]
pub(crate) struct Options {
    /// The daemon's control socket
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
    /// Shows the daemon's processes, interfaces, counters and drops; fails unless it is forwarding
    Status,
    /// Lists the attached userspace stacks, with their processes and counters
    Endpoints,
    /// Lists the ports that are open to the kernel or held by an endpoint
    Ports {
        /// Gives each port of a pool of ephemeral ports a row of its own
        #[arg(long)]
        all: bool,
    },
    /// Lists the connections, listeners and UDP sockets inside services and the relay; only root sees other users'
    Connections(SocketArgs),
    /// Resets the services' TCP connections that match, and lists them
    Kill {
        /// Allows it without any filter
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        sockets: SocketArgs,
    },
    /// Lists the flows learned from outgoing packets; only root sees other users' flows
    Flows,
    /// Prints the counters in Prometheus's text format
    Metrics {
        /// Replaces this file atomically instead, for node_exporter's textfile collector
        #[arg(short = 'w', long = "write", value_name = "FILE")]
        file: Option<PathBuf>,
    },
    /// Reloads the configuration file; if it is invalid, the old settings stay in force
    Reload,
    /// Checks the kernel, privileges, backends, interfaces and the host's firewall
    Doctor {
        /// An interface to check; by default the daemon's, or every usable one if no daemon runs
        #[arg(long = "interface", value_name = "IF", value_delimiter = ',')]
        interfaces: Vec<String>,
    },
    /// Opens ports to the kernel or to an endpoint; this survives a restart, but not a stop
    Allow {
        #[command(flatten)]
        ports: RuleArgs,
        /// Who gets the ports: kernel, or a number from `usnetctl endpoints`
        #[arg(long, value_name = "kernel|ENDPOINT", default_value = "kernel")]
        to: LinkName,
        /// Opens TCP ports to the kernel through the relay, which passes on only the payload. The rule
        /// tcp alone then means every port
        #[arg(long, conflicts_with = "to")]
        relay: bool,
    },
    /// Closes ports that `allow` or the configuration opened; established connections continue
    Revoke(RuleArgs),
    /// Captures frames with their verdicts until Ctrl-C, to a file or to standard output
    Capture(CaptureArgs),
    /// Shows what would happen to a packet, and which rule decides it
    Explain(Packet),
    /// Writes the man pages and shell completions of both programs
    #[command(hide = true)]
    Manuals { directory: PathBuf },
}

#[derive(Args)]
pub(crate) struct Packet {
    /// tcp, udp, icmp, or another protocol's name or number
    #[arg(value_name = "PROTO")]
    pub(crate) protocol: Protocol,
    /// The source: ADDRESS:PORT, [ADDRESS]:PORT, or just an address
    #[arg(value_name = "SRC")]
    pub(crate) source: AddressArg,
    /// The destination, in the same form; tcp and udp need the port
    #[arg(value_name = "DST")]
    pub(crate) destination: AddressArg,
}

// Each filter takes a list, and a socket must match one value of each filter that is given.
#[derive(Args)]
#[command(next_help_heading = "Filters", mut_args = as_list)]
pub(crate) struct SocketArgs {
    /// Only TCP or UDP sockets
    #[arg(long = "protocol", value_name = "tcp|udp", value_parser = tcp_or_udp)]
    pub(crate) protocols: Vec<Protocol>,
    /// Only sockets in this state: listen, syn-sent, syn-recv, established, fin-wait-1, fin-wait-2,
    /// close-wait, closing, last-ack, time-wait or unconnected
    #[arg(long = "state", value_name = "STATE")]
    pub(crate) states: Vec<SocketState>,
    /// Only sockets with this local address
    #[arg(long, value_name = "CIDR")]
    pub(crate) local: Vec<Cidr>,
    /// Only sockets with this peer
    #[arg(long, value_name = "CIDR")]
    pub(crate) remote: Vec<Cidr>,
    /// Only sockets with this port at either end
    #[arg(long = "port", value_name = "PORT")]
    pub(crate) ports: Vec<u16>,
    /// Only sockets with this local port
    #[arg(long = "local-port", value_name = "PORT")]
    pub(crate) local_ports: Vec<u16>,
    /// Only sockets whose peer has this port
    #[arg(long = "remote-port", value_name = "PORT")]
    pub(crate) remote_ports: Vec<u16>,
    /// Only the sockets of this process
    #[arg(long = "pid", value_name = "PID")]
    pub(crate) pids: Vec<i32>,
    /// Only the sockets of processes with this name, which the kernel cuts to 15 bytes
    #[arg(long = "program", value_name = "NAME", value_parser = process_name)]
    pub(crate) programs: Vec<String>,
    /// Only the sockets of this user, by name or number
    #[arg(long = "user", value_name = "USER", value_parser = uid)]
    pub(crate) users: Vec<u32>,
}

fn as_list(option: Arg) -> Arg {
    let delimiter = option.get_action().takes_values().then_some(',');
    option.value_delimiter(delimiter)
}

fn tcp_or_udp(text: &str) -> Result<Protocol, &'static str> {
    match text.parse() {
        Ok(protocol @ (Protocol::TCP | Protocol::UDP)) => Ok(protocol),
        _ => Err("expected tcp or udp"),
    }
}

/// Cuts a program's name as the kernel does.
fn process_name(text: &str) -> Result<String, Infallible> {
    Ok(String::from_utf8_lossy(&text.as_bytes()[..text.len().min(15)]).into())
}

fn uid(text: &str) -> Result<u32, &'static str> {
    let by_name = || Some(User::from_name(text).ok()??.uid.as_raw());
    text.parse()
        .ok()
        .or_else(by_name)
        .ok_or("there is no such user")
}

#[derive(Args)]
pub(crate) struct RuleArgs {
    /// A list of rules, as for usnetd's --allow-kernel: tcp:22, udp:60000-61000, icmp, or an IP
    /// protocol's name or number; append @198.51.100.0/24 to mean only those peers
    #[arg(value_name = "RULE[@CIDR]", value_delimiter = ',', required = true, value_parser = Rule::parse_with_optional_ports)]
    pub(crate) rules: Vec<Rule>,
    /// Applies the rules to these peers only
    #[arg(long, value_name = "CIDR")]
    pub(crate) from: Option<Cidr>,
    /// Applies the rules on this interface only
    #[arg(long, value_name = "IF")]
    pub(crate) interface: Option<String>,
}

#[derive(Args)]
#[command(mut_args = without_prefix)]
pub(crate) struct CaptureArgs {
    /// The file to write, with mode 0600; - is standard output
    #[arg(short = 'w', long = "write", value_name = "FILE")]
    pub(crate) file: Option<PathBuf>,
    /// Stops after this many frames
    #[arg(short, long)]
    pub(crate) count: Option<u64>,
    #[command(flatten)]
    pub(crate) options: CaptureOptions,
}

/// Turns usnetd's `--pcap-port` into `--port`, and adds tcpdump's short options.
fn without_prefix(option: Arg) -> Arg {
    let name = option.get_long().unwrap_or_default();
    match name.strip_prefix("pcap-").map(String::from) {
        Some(name) if name == "snaplen" => option.long(name).short('s'),
        Some(name) if name == "interface" => option.long(name).short('i'),
        Some(name) => option.long(name),
        None => option,
    }
}

/// The source or the destination of the packet to explain.
#[derive(Clone)]
pub(crate) struct AddressArg {
    pub(crate) ip: IpAddr,
    pub(crate) port: Option<u16>,
}

impl FromStr for AddressArg {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ip_alone = text.trim_matches(['[', ']']).parse();
        let (ip, port) = match (text.parse::<SocketAddr>(), ip_alone) {
            (Ok(both), _) => (both.ip(), Some(both.port())),
            (_, Ok(ip)) => (ip, None),
            _ => return Err("expected 198.51.100.1:22, [2001:db8::1]:22, or an address alone"),
        };
        Ok(Self { ip, port })
    }
}
