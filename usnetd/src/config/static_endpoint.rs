//! Static endpoints: ports that the configuration forwards to a program which exchanges raw frames
//! and does not speak the control protocol.

use std::path::PathBuf;
use std::str::FromStr;

use super::values::InterfaceName;
use crate::permits::Rule;

/// The number of the first static pipe. Later ones count down, as in the prototype.
const FIRST_PIPE: u16 = 4094;

/// A static endpoint on a netmap pipe or a Unix socket.
#[derive(Clone, Debug, Default, PartialEq)]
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
    /// Creates a pipe endpoint. [`Self::all`] assigns its number and name.
    pub(super) fn new(interface: String, rules: Vec<Rule>) -> Self {
        Self {
            interface,
            rules,
            ..Self::default()
        }
    }

    /// Numbers and names the endpoints of `--static-pipe` and `--static-socket`.
    pub(super) fn all(mut endpoints: Vec<Self>, sockets: Vec<StaticSocket>) -> Vec<Self> {
        endpoints.extend(sockets.into_iter().map(|socket| socket.0));
        for (endpoint, pipe) in endpoints.iter_mut().zip((0..=FIRST_PIPE).rev()) {
            endpoint.pipe = pipe;
            endpoint.name = match &endpoint.socket {
                Some(path) => path.display().to_string(),
                None => format!("netmap:{}{{{pipe}", endpoint.interface),
            };
        }
        endpoints
    }

    /// The setting that created this endpoint.
    pub(super) fn setting(&self) -> &'static str {
        match self.socket {
            Some(_) => "static_sockets",
            None => "static_pipes",
        }
    }
}

/// Parses `IF:RULE,...`, a value of `--static-pipe`.
impl FromStr for StaticEndpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "expected an interface and rules, as in eth0:tcp:80,udp:53";
        let (interface, rules) = text.split_once(':').ok_or(expected)?;
        let rules = Result::from_iter(rules.split(',').map(Rule::parse_for_any_peer))?;
        Ok(Self::new(interface.parse::<InterfaceName>()?.0, rules))
    }
}

/// `IF:RULE,...@PATH`: a value of `--static-socket`.
#[derive(Clone, Debug)]
pub(super) struct StaticSocket(StaticEndpoint);

impl FromStr for StaticSocket {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let split = text.split_once('@').filter(|(_, path)| !path.is_empty());
        let (ports, path) =
            split.ok_or("expected a path after the rules, as in eth0:udp:53@/run/dns.frames")?;
        let mut endpoint: StaticEndpoint = ports.parse()?;
        endpoint.socket = Some(path.trim().into());
        Ok(Self(endpoint))
    }
}
