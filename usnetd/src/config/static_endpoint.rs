//! Static endpoints: ports that the configuration forwards to a program which exchanges raw frames
//! and does not speak the control protocol.

use std::path::PathBuf;
use std::str::FromStr;

use super::values::InterfaceName;
use crate::permits::Rule;

/// The number of the first static pipe. Later ones count down, as in the prototype.
const FIRST_PIPE: u16 = 4094;

/// `IF:RULE,...`: a value of `--static-pipe`, or the first part of one of `--static-socket`.
#[derive(Clone, Debug)]
pub(super) struct StaticPorts {
    pub(super) interface: String,
    pub(super) rules: Vec<Rule>,
}

impl FromStr for StaticPorts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (interface, rules) = text
            .split_once(':')
            .ok_or("expected an interface and rules, as in eth0:tcp:80,udp:53")?;
        let rules = rules.split(',').map(Rule::parse_for_any_peer);
        Ok(Self {
            rules: rules.collect::<Result<_, _>>()?,
            interface: interface.parse::<InterfaceName>()?.0,
        })
    }
}

/// `IF:RULE,...@PATH`: a value of `--static-socket`.
#[derive(Clone, Debug)]
pub(super) struct StaticSocket(StaticPorts, PathBuf);

impl FromStr for StaticSocket {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let split = text.split_once('@').filter(|(_, path)| !path.is_empty());
        let (ports, path) =
            split.ok_or("expected a path after the rules, as in eth0:udp:53@/run/dns.frames")?;
        Ok(Self(ports.parse()?, path.trim().into()))
    }
}

/// A static endpoint on a netmap pipe or a Unix socket.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StaticEndpoint {
    /// Identifies it in permits and listings: the socket's path, or netmap's name for the pipe.
    pub(crate) name: String,
    pub(crate) interface: String,
    /// `None` for a netmap pipe.
    pub(crate) socket: Option<PathBuf>,
    /// The netmap pipe's number. Unused for a socket.
    pub(crate) pipe: u16,
    pub(super) rules: Vec<Rule>,
}

impl StaticEndpoint {
    /// Numbers and names the endpoints of both options.
    pub(super) fn all(pipes: Vec<StaticPorts>, sockets: Vec<StaticSocket>) -> Vec<Self> {
        let pipes = pipes.into_iter().map(|ports| (ports, None));
        let sockets = (sockets.into_iter()).map(|StaticSocket(ports, path)| (ports, Some(path)));
        let numbered = pipes.chain(sockets).zip((0..=FIRST_PIPE).rev());
        Vec::from_iter(numbered.map(|((ports, socket), pipe)| Self {
            name: match &socket {
                Some(path) => path.display().to_string(),
                None => format!("netmap:{}{{{pipe}", ports.interface),
            },
            interface: ports.interface,
            socket,
            pipe,
            rules: ports.rules,
        }))
    }

    /// The setting that created this endpoint.
    pub(super) fn setting(&self) -> &'static str {
        match self.socket {
            Some(_) => "static_sockets",
            None => "static_pipes",
        }
    }
}
