//! What the keeper and the forwarder say to each other.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use usnet_devices::backend::Handover;
use usnet_devices::netmap::Registration;
use usnet_devices::packet::Mac;

use crate::config::Rule;
use crate::privileges::Account;

/// The most addresses that fit in one message.
pub(crate) const MAX_ADDRESSES: usize = 1024;

/// From the keeper. All kinds down to `Confine` set the forwarder up, and then comes `Serve`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Open these queues. Their descriptors come along.
    Interface {
        handover: Handover,
        /// Whether the kernel takes part.
        kernel: bool,
        /// Whether endpoints may have netmap pipes.
        pipes: bool,
        macs: Vec<Mac>,
        allow_kernel: Vec<Rule>,
    },
    /// Add an endpoint on the pipe, or else the listening socket, that comes along.
    Static {
        interface: usize,
        rules: Vec<Rule>,
        pipe: Option<Registration>,
    },
    /// Write frames to the file that comes along.
    Capture,
    /// The host's addresses are now these. It may come at any time.
    Addresses(Vec<IpAddr>),
    /// Give up all privileges, start forwarding, and report.
    Confine(Account),
    /// Traffic is diverted. The control socket comes along, and then the relay's if there is one.
    Serve,
    /// The outcome of the last [`Favour`].
    Granted(Result<Vec<Registration>, String>),
}

/// From the forwarder, which the keeper does not trust.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The outcome of the start.
    Started(Result<(), String>),
    Asks(Favour),
}

/// What the forwarder lacks the privileges for.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Favour {
    /// Keep the wire from the listening socket that comes along.
    Shield,
    /// Enlarge the buffers of the sockets that come along.
    Enlarge,
    /// Open a new pipe: the switch's end, then the endpoint's.
    Pipe { interface: usize, poll_sends: bool },
}

/// From the keeper's relay of the prototype's socket. Only a `Datagram` is answered.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Relayed {
    Datagram {
        sender: String,
        process: i32,
        user: u32,
        text: String,
    },
    /// One came that was too long, had descriptors, or had no sender to answer.
    Unreadable,
    /// One was dropped, or its reply was, because its sender does not read.
    Unanswered,
}

/// What to send back to the sender of the last datagram, with the descriptors that come along.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Response {
    Nothing,
    Text(String),
    Bytes(Vec<u8>),
}
