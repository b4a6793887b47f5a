//! The ways to reach a NIC, each behind the queue interface.
//!
//! This is the forwarder's side, which moves frames. [`takeover`](crate::takeover) is the
//! privileged side, which prepares the NIC and sends a [`Handover`].

mod handover;
pub(crate) mod macvtap;
pub mod netmap;
pub(crate) mod packet;
pub(crate) mod tap;
mod vnet;
pub(crate) mod xdp;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use handover::Details;
pub use handover::{Handover, Links};
pub use xdp::XdpQueues;

/// A way to reach a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Backend {
    /// `AF_PACKET`, on any Ethernet interface.
    Packet,
    /// `AF_XDP`, where the driver supports XDP.
    Xdp {
        /// Whether the NIC must write directly into our memory (`XDP_ZEROCOPY`).
        zero_copy: bool,
    },
    /// netmap, where its module is loaded.
    Netmap {
        /// Whether frames pass between netmap ports by swapping buffers instead of copying.
        zero_copy: bool,
    },
    /// A macvtap in passthru mode. The kernel's addresses and routes move to the TAP.
    Macvtap,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Packet => "packet",
            Self::Xdp { .. } => "xdp",
            Self::Netmap { .. } => "netmap",
            Self::Macvtap => "macvtap",
        })
    }
}
