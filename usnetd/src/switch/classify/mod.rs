//! The rules that turn a frame into a verdict.
//!
//! `fast_path` decides the common frames. `slow_path` takes all others through these steps:
//!
//! | Frame | Is decided in | And then goes to |
//! |---|---|---|
//! | A fragment | `fragments` | The rows below, once its datagram is complete |
//! | From the wire | `from_wire` | `deliver` or `flood` |
//! | From the kernel | `from_kernel` | The wire, `deliver` or `flood` |
//! | From an endpoint | `anti_spoof` (addresses), `from_endpoint` (ports) | The same |
//!
//! `deliver` finds the local stack that a unicast packet is for, and `closed_port` answers if there
//! is none. A packet on an endpoint's claim also passes `services`, which tracks its connection
//! and consults `host_firewall`. `orphans` sends for endpoints that have gone.

mod anti_spoof;
mod closed_port;
mod context;
mod deliver;
mod fast_path;
mod flood;
mod fragments;
mod from_endpoint;
mod from_kernel;
mod from_wire;
mod host_firewall;
mod orphans;
mod services;
mod slow_path;

pub(crate) use closed_port::Responder;
pub(crate) use context::Arrival;
pub(crate) use fast_path::{FastPath, prefetch};
pub(crate) use flood::Flooder;
pub(crate) use fragments::Fragments;
pub(crate) use from_kernel::unparsable;
pub(crate) use host_firewall::HostFirewall;
pub(crate) use orphans::{forward_held, next_resets};
pub(crate) use services::Services;
pub(crate) use slow_path::SlowPath;
