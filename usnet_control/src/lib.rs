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
mod path;
mod refusal;
mod status;

pub use capture::{CaptureCounts, Filter, LinkName};
pub use channel::{Channel, ChannelKind};
pub use claim::{Claim, Protocol, Remote};
pub use client::{Attached, Client};
pub use inspection::{EndpointStatus, Explanation, FlowStatus, PacketQuery};
pub use messages::{Reply, Request, VERSION, Versioned};
pub use path::{DEFAULT_SOCKET, SOCKET_VARIABLE, socket_path};
pub use refusal::{Code, Refusal};
pub use status::{Confinement, InterfaceStatus, Port, Status, Traffic};
