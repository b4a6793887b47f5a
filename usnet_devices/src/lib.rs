//! Moves Ethernet frames for `usnetd` and `usnet_sockets`.
//!
//! Every backend and channel stands behind the two traits in [`queue`]. All of the project's
//! `unsafe` is in `os`, and none of it looks at what a peer sent: bytes are copied out of untrusted
//! memory first, and `packet` parses the copy.
//!
//! The modules that this documentation hides exist for the rest of usnet, and change with it.

#![deny(unsafe_code)]

#[doc(hidden)]
pub mod backend;
#[doc(hidden)]
pub mod checksum;
#[doc(hidden)]
pub mod control;
#[doc(hidden)]
pub mod direct;
mod frame;
#[doc(hidden)]
pub mod netmap;
pub mod offload;
#[allow(unsafe_code)]
#[doc(hidden)]
pub mod os;
#[doc(hidden)]
pub mod packet;
mod pool;
pub mod queue;
#[doc(hidden)]
pub mod ring;
#[cfg(any(test, feature = "testing"))]
#[doc(hidden)]
pub mod testing;
#[doc(hidden)]
pub mod unix;

pub use frame::{Frame, MAX_FRAME_LEN, Offload, TransportChecksum};
pub use pool::Pool;
