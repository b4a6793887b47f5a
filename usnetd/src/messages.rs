//! What the keeper and the forwarder say to each other.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use usnet_devices::backend::Handover;

use crate::privileges::Account;

/// The most addresses that fit in one message.
pub(crate) const MAX_ADDRESSES: usize = 1024;

/// From the keeper. It starts with one `Interface` for each, then `Addresses`, `Confine`, `Serve`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Open these queues. Their descriptors come along.
    Interface(Handover),
    /// The host's addresses are now these.
    Addresses(Vec<IpAddr>),
    /// Give up all privileges, start forwarding, and report.
    Confine(Account),
    /// Traffic is diverted: take clients from the socket that comes along.
    Serve,
    /// The outcome of the last [`Report::Shield`].
    Shielded(Result<(), String>),
}

/// From the forwarder, which the keeper does not trust.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The outcome of the start.
    Started(Result<(), String>),
    /// Keep the wire from the listening socket that comes along.
    Shield,
}
