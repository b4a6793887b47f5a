//! The supervisor's part in applying the host's firewall to services.
//!
//! A service's packets bypass the kernel, and with it netfilter, the routes and IPsec. So a worker
//! asks about each new flow, and a thread here does the steps that need privileges or could block.
//! The thread gets addresses and ports from the workers, never a packet.

mod filters;
mod ipsec;
mod prober;
mod reject_routes;
mod routing;
mod thread;

pub use filters::has_netfilter_rules;
pub(super) use thread::start;
