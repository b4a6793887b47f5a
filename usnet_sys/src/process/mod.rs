//! How processes end: exit, fork, fatal signals and pidfds.

pub mod lifecycle;
mod pidfd;
pub mod termination;

pub use pidfd::PidFd;
