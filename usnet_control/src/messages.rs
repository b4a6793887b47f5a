//! The requests and replies on the control socket. Each is one JSON object in one packet.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use usnet_packet::Capabilities;
use usnet_packet::host::Interface;

use crate::{
    CaptureCounts, Channel, ChannelKind, Claim, EndpointStatus, Explanation, Filter, FlowStatus,
    PacketQuery, Port, Status, WantedClaim,
};

/// The version of the protocol that this crate speaks.
pub const VERSION: u32 = 1;

/// The most releases, and the most claims, in one [`Request::Update`].
pub const MAX_UPDATE: usize = 64;

/// A request with the protocol version, as it is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Versioned<T> {
    /// The version of the protocol that the client speaks.
    pub version: u32,
    /// The request.
    #[serde(flatten)]
    pub body: T,
}

/// A client's request. Each gets one [`Reply`], in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "a variant's text covers its fields")]
pub enum Request {
    /// Lists the interfaces that the switch has taken over.
    Interfaces,
    /// As `Interfaces`, but the daemon sends a new reply after each change. No request may follow.
    Watch,
    /// Makes this connection an endpoint on one interface.
    Attach {
        interface: String,
        /// How many ring pairs the endpoint would like.
        #[serde(default)]
        pairs: usize,
        /// Whether the endpoint accepts partial checksums and large TCP segments.
        #[serde(default)]
        offloads: bool,
        /// The kinds of channel that the endpoint can use, in order of preference. Empty means a
        /// ring.
        #[serde(default)]
        channels: Vec<ChannelKind>,
        /// A random number that names the stack, on all its interfaces and to every later daemon.
        /// A named stack connects without claims, keeps its connections over a restart, exchanges
        /// signals with the switch, and is detached when its process ends.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        stack: Option<u64>,
        /// The addresses of its own that the stack will send from. The request fails if it may not.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        addresses: Vec<IpAddr>,
        /// Whether a named stack takes [`Reply::Inspect`] between its replies.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        inspectable: bool,
    },
    /// Claims a port for this endpoint. The descriptor of its shadow socket may be attached; the
    /// daemon then makes that socket ignore the switch's interfaces.
    Claim {
        #[serde(flatten)]
        claim: Claim,
        /// Whether the same user's other endpoints may claim the port too and split its flows, as
        /// with `SO_REUSEPORT`.
        #[serde(default)]
        shared: bool,
    },
    /// Releases a claim.
    Release(Claim),
    /// Releases some claims, and then makes others, each of which may fail by itself.
    Update {
        #[serde(default)]
        release: Vec<Claim>,
        #[serde(default)]
        claim: Vec<WantedClaim>,
    },
    /// Reports on the daemon.
    Status,
    /// Lists one interface's claims, a page at a time. `after` is the last claim received.
    Ports {
        interface: String,
        after: Option<Claim>,
    },
    /// Lists the endpoints, a page at a time. `after` is the last endpoint number received.
    Endpoints { after: Option<u16> },
    /// Lists the flows that the client may see, a page at a time.
    Flows {
        /// The previous page's `next`.
        #[serde(default)]
        from: usize,
    },
    /// Asks what the switch would do with a packet.
    Explain(PacketQuery),
    /// Copies matching frames to the attached socket, for as long as this connection lasts. Only
    /// root may ask.
    Capture(Filter),
    /// Ends this connection's capture.
    EndCapture,
    /// Passes the attached socket to the service that has this endpoint and pid, which answers one
    /// [`Query`](crate::Query) on it. Only root and the service's user may ask.
    Inspect { endpoint: u16, process: Option<i32> },
    /// An inspectable stack's [counters](crate::COUNTERS). The reply is always [`Reply::Done`].
    Report {
        /// How many [`Reply::Inspect`] it has read since its last report.
        #[serde(default)]
        inspections_read: u8,
        #[serde(default)]
        counters: BTreeMap<String, u64>,
    },
}

/// The daemon's reply. Most variants answer the [`Request`] of the same name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "a variant's text covers its fields")]
pub enum Reply {
    /// The request succeeded.
    Done,
    /// The request failed, and changed nothing.
    Refused(Refusal),
    /// The interfaces, in the order in which they were configured.
    Interfaces { interfaces: Vec<Interface> },
    /// The answer to [`Request::Attach`]. The channel's descriptors are attached.
    Attached {
        /// The frames that the switch accepts from the endpoint.
        capabilities: Capabilities,
        channel: Channel,
        /// Whether the kernel answers ARP and neighbour discovery for the host's addresses.
        kernel: bool,
        /// Repeats the request's. A daemon that knows no named stacks leaves it out.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        stack: Option<u64>,
        /// How the switch picks a flow's pair of rings, if there are several.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rss: Option<usnet_packet::Rss>,
    },
    /// The answer to [`Request::Update`]: for each claim, why it failed, if it did.
    Updated { refusals: Vec<Option<Refusal>> },
    /// The answer to [`Request::Status`].
    Status(Status),
    /// A page of claims, in order. It is empty after the last page.
    Ports { ports: Vec<Port> },
    /// A page of endpoints, in order. It is empty after the last page.
    Endpoints { endpoints: Vec<EndpointStatus> },
    /// A page of flows, which may be empty although more follow. The next page starts at `next`.
    Flows {
        flows: Vec<FlowStatus>,
        next: Option<usize>,
    },
    /// The answer to [`Request::Explain`], for each interface.
    Explanations { explanations: Vec<Explanation> },
    /// The answer to [`Request::EndCapture`].
    Captured(CaptureCounts),
    /// Answers no request. It brings an inspectable stack the socket of a [`Request::Inspect`].
    Inspect,
}

/// Why a request was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// The kind of error, for programs to match on.
    pub code: Code,
    /// The explanation, for people to read.
    pub message: String,
}

impl Refusal {
    /// The message is cut to 400 characters, since it may quote a request of any length.
    pub fn new(code: Code, message: impl ToString) -> Self {
        let message = message.to_string().chars().take(400).collect();
        Self { code, message }
    }
}

impl From<Refusal> for io::Error {
    fn from(Refusal { code, message }: Refusal) -> Self {
        Self::new(code.into(), format!("usnetd refused: {message}"))
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        let full = error.kind() == ErrorKind::QuotaExceeded;
        Self::new(if full { Code::Limit } else { Code::Failed }, error)
    }
}

/// The kinds of refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// The request is malformed, or not allowed in the connection's current state.
    Invalid,
    /// The daemon does not speak the client's version.
    Version,
    /// There is no such interface or claim.
    NotFound,
    /// Someone else has the port.
    InUse,
    /// The client lacks permission.
    Denied,
    /// A table is full.
    Limit,
    /// Anything else, including codes that a later daemon adds.
    #[serde(other)]
    Failed,
}

impl From<Code> for ErrorKind {
    fn from(code: Code) -> Self {
        match code {
            Code::Invalid => Self::InvalidInput,
            Code::Version => Self::Unsupported,
            Code::NotFound => Self::NotFound,
            Code::InUse => Self::AddrInUse,
            Code::Denied => Self::PermissionDenied,
            Code::Limit => Self::QuotaExceeded,
            Code::Failed => Self::Other,
        }
    }
}
