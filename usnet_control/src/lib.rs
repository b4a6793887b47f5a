//! usnetd's control protocol (`docs/reference/protocol.md`): its messages, and a client.
//!
//! Start at [`Request`] and [`Client`]. serde derives the wire format from the names of fields and
//! variants, so renaming one needs a `#[serde(rename)]`.

#![forbid(unsafe_code)]

mod capture;
mod channel;
mod claim;
mod client;
mod inspection;
mod messages;
mod pipeline;
mod status;

pub use capture::{CaptureCounts, Filter, LinkName};
pub use channel::{Channel, ChannelKind};
pub use claim::{Claim, Protocol, Remote, WantedClaim};
pub use client::{Attached, Client, DEFAULT_SOCKET, SOCKET_VARIABLE, socket_path};
pub use inspection::{
    COUNTERS, MAX_REPORTED, Query, Report, SocketFilter, SocketState, SocketStatus, TcpFigures,
};
pub use messages::{Code, MAX_UPDATE, Refusal, Reply, Request, VERSION, Versioned};
pub use pipeline::Pipeline;
pub use status::{
    Confinement, EndpointStatus, Explanation, FlowStatus, InterfaceStatus, PacketQuery, Port,
    Status, Traffic,
};
