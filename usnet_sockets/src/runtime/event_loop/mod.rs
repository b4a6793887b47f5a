//! The work that goes on beside the program's calls: receiving frames and running timers.

mod poll_policy;
mod shard_loop;
mod threads;

pub(super) use shard_loop::{EventLoop, KernelEvents};
pub(super) use threads::EventLoops;
