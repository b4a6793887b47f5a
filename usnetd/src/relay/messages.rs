//! The messages between a relay and the daemon.
//!
//! A relay outlives its daemon, and listens on a socket of its own for the next one. That daemon may be of
//! a later release, so only [`Start`] can change freely. The supervisor connects, and shares the connection
//! with its forwarder.

use serde::{Deserialize, Serialize};
use usnet_devices::channel::ring::Layout;
use usnet_packet::Side;

use crate::host::privileges::Account;

/// The first message, on standard input, with the listening socket. The answer is a `Result<(), String>`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Start {
    pub(crate) account: Account,
    /// The budget for connections and their buffers, in bytes.
    pub(crate) memory: usize,
}

/// What a relay says of itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub(crate) process: i32,
    pub(crate) user: u32,
    /// A random number, under which the switch records its connections.
    pub(crate) stack: u64,
}

/// From a relay to the supervisor.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FromRelay {
    /// The first message on each connection.
    Hello(Identity),
}

/// To a relay. It ignores a message that it does not know.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ToRelay {
    /// You get new connections, so do not exit.
    Serve,
    /// Exit once your connections have ended. A daemon's hanging up means the same.
    Retire,
    /// Reset your connections, and exit.
    Stop,
    /// From the forwarder: your endpoint on one side of an interface. Attached are the ring's fds, and
    /// then a control connection, which takes only `report`. The endpoint ends with that connection.
    Attach {
        interface: String,
        side: Side,
        mtu: usize,
        ring: Layout,
    },
}
