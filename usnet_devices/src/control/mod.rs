//! The messages on usnetd's control socket, and a client. `docs/protocol.md` describes them.

mod claim;
mod client;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use claim::{Claim, Protocol, Remote};
pub use client::Client;

use crate::packet::Mac;
use crate::queue::Capabilities;
use crate::{netmap, ring};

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
    pub queues: crate::queue::Queues,
    /// Whether the kernel answers ARP and neighbour discovery for the host's addresses.
    pub kernel: bool,
}

/// An interface that the switch holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    /// The kernel's name for it.
    pub name: String,
    /// The kernel's index for it.
    pub index: u32,
    /// Its Ethernet address.
    pub mac: Mac,
    /// The longest IP packet that it carries.
    pub mtu: usize,
}

/// The state of the daemon.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The daemon's release.
    pub release: String,
    /// Seconds since forwarding began.
    pub uptime: u64,
    /// The process id of the keeper.
    pub keeper: u32,
    /// The process id of the forwarder.
    pub forwarder: u32,
    /// The user id of the forwarder.
    pub user: u32,
    /// The flows in the table, which all interfaces share.
    pub flows: usize,
    /// One entry for each interface.
    pub interfaces: Vec<InterfaceStatus>,
    /// What came of the datagrams on the prototype's socket, if that is open.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prototype: BTreeMap<String, u64>,
    /// Frames `written` to the capture file and `lost` on the way, if there is one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capture: BTreeMap<String, u64>,
}

/// The state of one interface's switch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InterfaceStatus {
    /// Which interface.
    #[serde(flatten)]
    pub interface: Interface,
    /// The backend's name; `none` while the interface is gone.
    pub backend: String,
    /// The NIC link's queues.
    pub queues: usize,
    /// The attached endpoints.
    pub endpoints: usize,
    /// The claims in force.
    pub claims: usize,
    /// Frames to and from `nic`, `host` and `endpoints`.
    pub frames: BTreeMap<String, Traffic>,
    /// The pings, and the packets for closed ports, that the switch has answered itself.
    pub answered: u64,
    /// Dropped frames, by reason.
    pub dropped: BTreeMap<String, u64>,
}

/// Frames that the switch has moved on one kind of link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Taken from it.
    pub received: u64,
    /// Given to it.
    pub sent: u64,
}

/// A claim and who has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// The claim.
    #[serde(flatten)]
    pub claim: Claim,
    /// The number of the endpoint; none for the kernel.
    pub endpoint: Option<u32>,
    /// The kind of its channel.
    pub channel: Option<ChannelKind>,
    /// The process that attached it; none if the configuration did.
    pub process: Option<i32>,
    /// That process's user id.
    pub user: u32,
}
