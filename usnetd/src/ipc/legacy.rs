//! Messages about the 2019 prototype's datagram socket, which the supervisor holds and whose
//! requests the forwarder parses.

use serde::{Deserialize, Serialize};

/// From the supervisor. Only `Datagram` gets a [`LegacyResponse`]; the others are for counting.
#[derive(Debug, Serialize, Deserialize)]
pub enum LegacyEvent {
    Datagram {
        /// The address of the client's socket.
        sender: String,
        process: i32,
        user: u32,
        text: String,
    },
    /// A datagram was too long, carried fds, or came from an unbound socket.
    Unreadable,
    /// A datagram or its reply was dropped, because the client does not read its replies.
    Unanswered,
}

/// The reply for the sender of the last datagram. Any attached fds are passed on with it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum LegacyResponse {
    Nothing,
    Text(String),
    Bytes(Vec<u8>),
}
