//! The rules that turn a frame into a verdict.
//!
//! `fast_path` decides the common frames. `slow_path` takes all others through these steps:
//!
//! | Frame | Is decided in | And then goes to |
//! |---|---|---|
//! | A fragment | `fragments` | The rows below, once its datagram is complete |
//! | From the wire | `slow_path` (impossible addresses) | `deliver` or `flood` |
//! | From the kernel | `from_kernel` | The wire, `deliver` or `flood` |
//! | From an endpoint | `anti_spoof` (addresses), `from_endpoint` (ports) | The wire, `deliver` or `flood` |
//!
//! `deliver` finds the local stack that a unicast packet is for, and `closed_port` answers if there
//! is none. A packet on an endpoint's claim also passes `claimed_ports`, which tracks its connection
//! and consults the host's firewall.

mod anti_spoof;
mod claimed_ports;
mod closed_port;
mod context;
mod deliver;
mod fast_path;
mod flood;
mod fragments;
mod from_endpoint;
mod from_kernel;
mod slow_path;

pub(super) use fast_path::{FastPath, prefetch};
pub(super) use flood::Flooder;
pub(super) use fragments::Fragments;
pub(super) use slow_path::{SlowPath, translate, unparsable};
