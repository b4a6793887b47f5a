//! The kinds of channel that carry frames between the switch and an endpoint.

use derive_more::Display;
use serde::{Deserialize, Serialize};
use usnet_devices::backend::netmap;
use usnet_devices::channel::ring;

/// An endpoint's channel, with what is needed to open it besides its descriptors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Channel {
    /// Rings in shared memory.
    Ring(ring::Layout),
    /// One end of a netmap pipe.
    Pipe {
        /// The kernel's reply to the `NIOCREGIF` that opened the pipe.
        nmreq: netmap::Registration,
    },
    /// One end of a pair of Unix datagram sockets.
    Socket,
}

/// The kinds of [`Channel`].
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChannelKind {
    /// Rings in memory that only this endpoint shares with the switch.
    Ring,
    /// A netmap pipe, which gives access to all frames of the NIC.
    Pipe,
    /// A Unix socket.
    Socket,
    /// A kind that a later release adds.
    #[serde(other)]
    #[display("unknown channel")]
    Unknown,
}
