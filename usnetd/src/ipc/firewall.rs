//! Messages between a worker and the supervisor's firewall thread.
//!
//! There can be one for every connection, so they travel in batches, in postcard's binary format.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::socket::{MsgFlags, recv, send};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use usnet_packet::Tuple;
use usnet_packet::host::NextHop;
use usnet_packet::probe::Kind;

use crate::switch::{DeviceRoute, KernelConnection, Lookup};

/// The most messages in one batch.
pub(crate) const MAX_BATCH: usize = 256;
/// An upper bound on a batch's size in bytes.
const MAX_LEN: usize = 128 * MAX_BATCH;

/// Which kinds of rule the host has that could block a flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rules {
    /// Netfilter rules, or anything else whose effect only a probe can show.
    pub(crate) filters: bool,
    /// Reject routes or IPsec policies, which need a [`FlowCheck`].
    pub(crate) routes: bool,
    /// Counts the changes to those routes and policies. Open connections are rechecked after each.
    pub(crate) route_changes: u32,
}

impl Rules {
    /// The safe assumption while the supervisor has not reported.
    pub(crate) const UNKNOWN: Self = Self {
        filters: true,
        routes: true,
        route_changes: 0,
    };
}

/// A flow to be checked against the routes and the IPsec policies.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct FlowCheck {
    /// Identifies the worker's query about a new flow. `None` when an open connection is rechecked.
    pub(crate) token: Option<u64>,
    pub(crate) tuple: Tuple,
    /// The service's uid and gid.
    pub(crate) credentials: (u32, u32),
    /// The ifindex, which link-local and multicast addresses need as their scope.
    pub(crate) interface: u32,
    /// If the check passes, send a probe of this kind through netfilter's output hook.
    pub(crate) probe: Option<Kind>,
}

/// From a worker, which the supervisor does not trust.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Check(FlowCheck),
    /// Have the kernel resolve a service's next hop, or check that it is still there.
    Resolve(NextHop),
    LookUp(Lookup),
    /// Delete the conntrack entry for this tuple, given as it is on the wire.
    DeleteConntrack(Tuple),
    /// Restart the timeout of the conntrack entry for this tuple.
    RefreshConntrack(Tuple),
}

/// From the supervisor. A `u64` is the token of a [`FlowCheck`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Sent unasked, at the start and after each change.
    Rules(Rules),
    /// The flow passed the check, and its probe, if any, was sent.
    Passed(u64),
    /// An output rule dropped the probe.
    Dropped(u64),
    /// A route or an IPsec policy forbids the new flow.
    Forbidden(u64),
    /// A route or an IPsec policy forbids this open connection.
    Disconnect(Tuple),
    /// The answer to a [`Lookup::Socket`].
    Socket(Tuple, Option<KernelConnection>),
    /// The answer to a [`Lookup::Route`].
    Route(DeviceRoute, bool),
}

/// Sends at most [`MAX_BATCH`] messages without blocking.
pub(crate) fn send_batch(socket: impl AsFd, messages: &[impl Serialize]) -> io::Result<()> {
    let bytes = postcard::to_stdvec(messages).map_err(io::Error::other)?;
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    Ok(send(socket.as_fd().as_raw_fd(), &bytes, flags).map(drop)?)
}

/// Receives one batch without blocking. Fails with `BrokenPipe` once the other end is closed.
pub(crate) fn receive_batch<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Vec<T>> {
    let (fd, mut bytes) = (socket.as_fd().as_raw_fd(), [0; MAX_LEN]);
    match recv(fd, &mut bytes, MsgFlags::MSG_DONTWAIT)? {
        0 => Err(io::ErrorKind::BrokenPipe.into()),
        len => postcard::from_bytes(&bytes[..len]).map_err(io::Error::other),
    }
}
