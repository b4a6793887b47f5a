//! The messages between the daemon's processes.
//!
//! Each module is one conversation between the supervisor and the forwarder, on a `SOCK_SEQPACKET`
//! socket pair of its own. Both processes run the same executable, so the formats need no version.

mod commands;
pub(crate) mod firewall;
mod legacy;

pub(crate) use commands::{
    BindRequest, MAX_ADDRESSES, MAX_CONNECTIONS, MAX_PERMITS, MAX_VLANS, PrivilegedRequest, Report,
    Start,
};
pub use commands::{Command, ForwarderConfig};
pub use legacy::{LegacyEvent, LegacyResponse};
