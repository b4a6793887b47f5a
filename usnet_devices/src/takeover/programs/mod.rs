//! The BPF programs that steer frames. They are assembled at run time, so building needs no clang.
//!
//! While the switch runs, the programs decide by the kernel's metadata, such as a frame's mark or
//! queue, and read at most a few bytes at fixed offsets. Only the [`shield`] parses packets.

mod assembler;
mod flow_key;
mod rules;
mod shield;
mod sinks;
mod skb;
mod steering;

pub use rules::{OpenPorts, RuleSet};
pub(super) use shield::Shield;
pub(super) use sinks::Sinks;
pub(super) use steering::{HookAction, reinject, take_probes, xdp};
