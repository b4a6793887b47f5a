//! Moves Ethernet frames for `usnetd` and `usnet_sockets`.
//!
//! Every backend and channel stands behind the two traits in [`queue`]. All of the project's
//! `unsafe` is in [`os`], and none of it looks at what a peer sent: bytes are copied out of shared
//! memory first, and [`packet`] parses the copy.

#![deny(unsafe_code)]

pub mod backend;
pub mod checksum;
pub mod control;
mod frame;
pub mod offload;
#[allow(unsafe_code)]
pub mod os;
pub mod packet;
mod pool;
pub mod queue;
pub mod ring;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

pub use frame::{Frame, MAX_FRAME_LEN, Offload, TransportChecksum};
pub use pool::Pool;
