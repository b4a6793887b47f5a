//! Code shared by the end-to-end tests and the benchmark.
//!
//! Every test host is an anonymous network namespace without an uplink, which disappears with its
//! last process. Failures panic.

#![forbid(unsafe_code)]

pub mod deploys;
pub mod harness;
pub mod in_memory;
pub mod pattern;
pub mod port_scan;
pub mod quic;
pub mod restart_stress;
pub mod rig;
pub mod syn_flood;
