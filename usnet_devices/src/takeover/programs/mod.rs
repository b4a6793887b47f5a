//! The BPF programs that steer frames. They are assembled at run time, so building needs no clang.
//!
//! While the switch runs, the programs decide by the kernel's metadata, such as a frame's mark or
//! queue, and read at most a few bytes of the wire's frames, at fixed offsets. Only the [`shield`] parses
//! those.

mod assembler;
mod classes;
mod flow_key;
mod rules;
mod shield;
mod sinks;
mod skb;
mod steering;

pub(super) use classes::Classes;
pub use rules::{OpenPorts, RuleSet};
pub(super) use shield::Shield;
pub(super) use sinks::Sinks;
pub(super) use steering::{HookAction, HookMaps, beside_addresses, reinject, route_only, xdp};
