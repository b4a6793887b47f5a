//! The inside of `usnetd`, as a library so that `usnetctl`, the benchmark and the tests can reach
//! it. It is not an interface for other programs: they use the control socket.
//!
//! The `supervisor` is privileged and never sees a packet. It starts the `forwarder`, which is confined
//! and runs the [`switch`], and for `--pcap` a recorder.

#![forbid(unsafe_code)]
#![doc(hidden)]

pub mod admin;
pub mod capture;
pub mod config;
pub mod forwarder;
pub mod host;
mod ipc;
pub mod log;
pub mod permits;
pub mod port_map;
pub mod supervisor;
pub mod switch;
