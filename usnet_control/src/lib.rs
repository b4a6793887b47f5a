//! The messages on usnetd's control socket, and a client. `docs/reference/protocol.md` describes them.

#![forbid(unsafe_code)]

mod capture;
mod claim;
mod client;
mod inspection;
mod status;

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use usnet_devices::backend::netmap;
use usnet_devices::channel::ring;
use usnet_packet::Capabilities;
use usnet_packet::host::Interface;

pub use capture::{CaptureCounts, Filter, LinkName};
pub use claim::{Claim, Protocol, Remote};
pub use client::Client;
pub use inspection::{EndpointStatus, Explanation, FlowStatus, PacketQuery};
pub use status::{Confinement, InterfaceStatus, Port, Status, Traffic};

/// The version of the protocol that this crate speaks.
pub const VERSION: u32 = 1;
/// The variable that names the control socket.
pub const SOCKET_VARIABLE: &str = "USNETD_SOCKET";
/// Where the control socket is otherwise.
pub const DEFAULT_SOCKET: &str = "/run/usnetd/control";

/// The path of the control socket, by the environment.
pub fn socket_path() -> PathBuf {
    let named = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    named.map_or_else(|| DEFAULT_SOCKET.into(), PathBuf::from)
}

/// A request as it travels.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Versioned<T> {
    /// The version of the protocol that the client speaks.
    pub version: u32,
    /// The request.
    #[serde(flatten)]
    pub body: T,
}

/// What a client asks. Each request gets one [`Reply`], in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Request {
    /// Names the interfaces that the switch holds.
    Interfaces,
    /// As `Interfaces`, and the reply comes again after each change. No request may follow.
    Watch,
    /// Makes this connection an endpoint on one interface.
    Attach {
        /// The interface's name.
        interface: String,
        /// How many ring pairs the endpoint would like.
        #[serde(default)]
        pairs: usize,
        /// Whether it takes partial checksums and large TCP segments.
        #[serde(default)]
        offloads: bool,
        /// The kinds of channel that it can use, the one that it prefers first. None means a ring.
        #[serde(default)]
        channels: Vec<ChannelKind>,
    },
    /// Gives a port to this endpoint. The kernel's socket on that port may come along, to be shielded.
    Claim {
        /// What is claimed.
        #[serde(flatten)]
        claim: Claim,
        /// Whether the user's other endpoints may have it too, each with its share of the flows.
        #[serde(default)]
        shared: bool,
    },
    /// Gives a port up.
    Release(Claim),
    /// Reports on the daemon.
    Status,
    /// Lists one interface's claims, a page at a time.
    Ports {
        /// The interface's name.
        interface: String,
        /// The last claim of the previous page.
        after: Option<Claim>,
    },
    /// Lists the endpoints, a page at a time.
    Endpoints {
        /// The number of the last one on the previous page.
        after: Option<u16>,
    },
    /// Lists the flows that the client may see, a page at a time.
    Flows {
        /// The previous page's `next`.
        #[serde(default)]
        from: usize,
    },
    /// Says what would become of a packet.
    Explain(PacketQuery),
    /// Copies frames to the socket that comes along, while this connection lasts. For root.
    Capture(Filter),
    /// Ends that.
    EndCapture,
}

/// What the daemon answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reply {
    /// It is done.
    Done,
    /// Nothing was done.
    Refused(Refusal),
    /// The answer to [`Request::Interfaces`].
    Interfaces {
        /// In the order in which they were configured.
        interfaces: Vec<Interface>,
    },
    /// The answer to [`Request::Attach`]. The channel's descriptors come along.
    Attached {
        /// What frames the switch takes.
        capabilities: Capabilities,
        /// What the channel is.
        channel: Channel,
        /// Whether the kernel answers ARP and neighbour discovery for the host's addresses.
        kernel: bool,
    },
    /// The answer to [`Request::Status`].
    Status(Status),
    /// The answer to [`Request::Ports`].
    Ports {
        /// In order. Empty after the last page.
        ports: Vec<Port>,
    },
    /// The answer to [`Request::Endpoints`].
    Endpoints {
        /// In order. Empty after the last page.
        endpoints: Vec<EndpointStatus>,
    },
    /// The answer to [`Request::Flows`].
    Flows {
        /// There may be none, although more follow.
        flows: Vec<FlowStatus>,
        /// Where the next page starts, if there is one.
        next: Option<usize>,
    },
    /// The answer to [`Request::Explain`].
    Explanations {
        /// One for each interface.
        explanations: Vec<Explanation>,
    },
    /// The answer to [`Request::EndCapture`].
    Captured(CaptureCounts),
}

/// Why a request was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// For programs.
    pub code: Code,
    /// For people.
    pub message: String,
}

impl Refusal {
    /// The message may quote a request, and is cut short enough to send.
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self {
            code,
            message: message.to_string().chars().take(400).collect(),
        }
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        let full = error.kind() == io::ErrorKind::QuotaExceeded;
        Self::new(if full { Code::Limit } else { Code::Failed }, error)
    }
}

/// The kinds of refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// The request makes no sense, or none at this point.
    Invalid,
    /// The daemon does not speak the client's version.
    Version,
    /// There is no such interface or claim.
    NotFound,
    /// Someone else has the port.
    InUse,
    /// The client lacks the right.
    Denied,
    /// A table is full.
    Limit,
    /// Anything else, including codes that a later daemon adds.
    #[serde(other)]
    Failed,
}

/// How an endpoint's frames travel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Channel {
    /// Rings in shared memory.
    Ring(ring::Layout),
    /// One end of a netmap pipe.
    Pipe {
        /// The kernel's answer to the request that opened it.
        nmreq: netmap::Registration,
    },
    /// One end of a pair of Unix datagram sockets.
    Socket,
}

/// The kinds of [`Channel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChannelKind {
    /// Rings in memory that only this endpoint shares with the switch.
    Ring,
    /// A netmap pipe, which gives access to all frames of the NIC.
    Pipe,
    /// A Unix socket.
    Socket,
    /// One that a later release adds.
    #[serde(other)]
    Unknown,
}

impl std::fmt::Display for ChannelKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Ring => "ring",
            Self::Pipe => "pipe",
            Self::Socket => "socket",
            Self::Unknown => "unknown channel",
        })
    }
}

/// An endpoint's end of its channel.
pub struct Attached {
    /// The channel's queues.
    pub queues: usnet_devices::queue::Queues,
    /// Whether the kernel answers ARP and neighbour discovery for the host's addresses.
    pub kernel: bool,
}
