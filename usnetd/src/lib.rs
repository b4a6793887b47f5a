//! The inside of `usnetd`, as a library so that the benchmark and the tests can reach it. It is not
//! an interface for other programs: they use the control socket.
//!
//! The `keeper` is privileged and never sees a packet. It starts the `forwarder`, which is not
//! privileged and runs one [`switch`] for each interface.

#![forbid(unsafe_code)]
#![doc(hidden)]

pub mod config;
pub mod forwarder;
pub mod keeper;
mod messages;
mod privileges;
pub mod switch;
