//! The requests and replies on the control socket. Each is one JSON object in one packet.

use serde::{Deserialize, Serialize};
use usnet_packet::Capabilities;
use usnet_packet::host::Interface;

use crate::{
    CaptureCounts, Channel, ChannelKind, Claim, EndpointStatus, Explanation, Filter, FlowStatus,
    PacketQuery, Port, Refusal, Status,
};

/// The version of the protocol that this crate speaks.
pub const VERSION: u32 = 1;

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
pub enum Request {
    /// Lists the interfaces that the switch has taken over.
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
        /// Whether the endpoint accepts partial checksums and large TCP segments.
        #[serde(default)]
        offloads: bool,
        /// The kinds of channel that the endpoint can use, in order of preference. Empty means a
        /// ring.
        #[serde(default)]
        channels: Vec<ChannelKind>,
    },
    /// Claims a port for this endpoint. The descriptor of its shadow socket may be attached; the
    /// daemon then makes that socket ignore the switch's interfaces.
    Claim {
        /// What is claimed.
        #[serde(flatten)]
        claim: Claim,
        /// Whether the same user's other endpoints may claim the port too and split its flows, as
        /// with `SO_REUSEPORT`.
        #[serde(default)]
        shared: bool,
    },
    /// Releases a claim.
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
        /// The number of the last endpoint on the previous page.
        after: Option<u16>,
    },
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
}

/// The daemon's reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reply {
    /// The request succeeded.
    Done,
    /// The request failed, and changed nothing.
    Refused(Refusal),
    /// The answer to [`Request::Interfaces`].
    Interfaces {
        /// In the order in which they were configured.
        interfaces: Vec<Interface>,
    },
    /// The answer to [`Request::Attach`]. The channel's descriptors are attached.
    Attached {
        /// The frames that the switch accepts from the endpoint.
        capabilities: Capabilities,
        /// How to open the channel.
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
        /// A page may be empty although more pages follow.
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
