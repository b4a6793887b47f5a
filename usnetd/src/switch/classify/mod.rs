//! The rules that turn a frame into a verdict.
//!
//! `fast_path` decides the common frames. `slow_path` takes all others through these steps:
//!
//! | Frame | Is decided in | And then goes to |
//! |---|---|---|
//! | A fragment | `fragments` | The rows below, once its datagram is complete |
//! | From the wire | `slow_path` (impossible addresses) | `deliver` or `flood` |
//! | Of a relayed connection | `relay` | The relay, or from it to the wire or the kernel |
//! | A signal, or a segment that a stack returns | `handover` | Another stack |
//! | From the kernel | `from_kernel` | The wire, `deliver` or `flood` |
//! | From an endpoint | `anti_spoof` (addresses), `from_endpoint` (ports) | The wire, `deliver` or `flood` |
//!
//! `deliver` finds the local stack that a unicast packet is for, and `closed_port` answers if there
//! is none. An endpoint's packet also passes `tracking`, which finds its connection and consults the
//! host's firewall.

mod anti_spoof;
mod closed_port;
mod context;
mod deliver;
mod fast_path;
mod flood;
mod fragments;
mod from_endpoint;
mod from_kernel;
mod handover;
mod relay;
mod slow_path;
mod tracking;

pub(super) use fast_path::{FastPath, prefetch};
pub(super) use flood::Flooder;
pub(super) use fragments::Fragments;
pub(super) use handover::Handover;
pub(super) use slow_path::{SlowPath, translate, unparsable};
