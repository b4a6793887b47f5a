//! What the end-to-end tests and the benchmark share.
//!
//! Every test host is a network namespace with no name and no uplink, which goes away with the
//! last process in it. Failures panic.

#![forbid(unsafe_code)]

pub mod flood;
pub mod harness;
pub mod in_memory;
pub mod pattern;
pub mod probe;
pub mod rig;
pub mod upheaval;
