//! Moves Ethernet frames for `usnetd` and `usnet_sockets`.
//!
//! Every backend and channel stands behind the two traits in [`queue`].

#![forbid(unsafe_code)]

pub mod backend;
pub mod channel;
pub mod direct;
pub mod host;
pub mod queue;
pub mod takeover;

pub use usnet_packet::{Frame, MAX_FRAME_LEN, Offload, Pool, TransportChecksum};

/// Does in software what the next link cannot: checksums, segmentation and fragmentation.
pub mod offload {
    pub use usnet_packet::offload::{Unfit, fit, suits};
}
