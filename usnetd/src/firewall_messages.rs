//! What a worker and the supervisor's firewall thread say to each other. They travel in lists, in
//! postcard's binary format, since there can be one for every connection.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::socket::{MsgFlags, recv, send};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use usnet_packet::Tuple;
use usnet_packet::probe::Kind;

/// The most items in one list, and the bytes that those take at most.
pub(crate) const MAX_ITEMS: usize = 256;
const MAX_LEN: usize = 96 * MAX_ITEMS;

/// What the host has that can keep a flow out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rules {
    /// Anything that only a probe can show: netfilter's rules above all.
    pub(crate) filters: bool,
    /// Routes that ban peers, or IPsec policies.
    pub(crate) routes: bool,
    /// Counts the changes to those, after which open connections are checked again.
    pub(crate) route_changes: u32,
}

impl Rules {
    /// What must be assumed while the supervisor says nothing.
    pub(crate) const UNKNOWN: Self = Self {
        filters: true,
        routes: true,
        route_changes: 0,
    };
}

/// A flow to be checked against the routes and the IPsec policies.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Check {
    /// That of the question. Without one it is about an open connection.
    pub(crate) token: Option<u64>,
    pub(crate) tuple: Tuple,
    /// The service's user and group.
    pub(crate) credentials: (u32, u32),
    /// The index of the interface, for addresses that need one.
    pub(crate) interface: u32,
    /// A probe of this kind is then to go through the output rules.
    pub(crate) probe: Option<Kind>,
}

/// From a worker, which the supervisor does not trust.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Check(Check),
    /// Delete conntrack's entry for this tuple of the wire's.
    Forget(Tuple),
    /// Keep that entry for a while longer.
    Refresh(Tuple),
}

/// From the supervisor.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Rules(Rules),
    /// The question with this token has passed the check, and any probe has been sent.
    Passed(u64),
    /// An output rule has dropped its probe.
    Dropped(u64),
    /// A route or an IPsec policy forbids it.
    Forbidden(u64),
    /// The same for an open connection.
    Cut(Tuple),
}

/// Sends at most [`MAX_ITEMS`], and never waits.
pub(crate) fn send_list(socket: impl AsFd, items: &[impl Serialize]) -> io::Result<()> {
    let bytes = postcard::to_stdvec(items).map_err(io::Error::other)?;
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    Ok(send(socket.as_fd().as_raw_fd(), &bytes, flags).map(drop)?)
}

/// Receives one list, and never waits. It also fails once the other end is closed.
pub(crate) fn receive_list<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Vec<T>> {
    let mut bytes = [0; MAX_LEN];
    let len = recv(
        socket.as_fd().as_raw_fd(),
        &mut bytes,
        MsgFlags::MSG_DONTWAIT,
    )?;
    match len {
        0 => Err(io::ErrorKind::BrokenPipe.into()),
        _ => postcard::from_bytes(&bytes[..len]).map_err(io::Error::other),
    }
}
