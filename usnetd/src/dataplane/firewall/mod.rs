//! Queries the host's firewall about new flows, without showing the kernel any packet from a peer.
//!
//! A new flow's frames are held, and a *probe* with the same tuple goes through the kernel instead.
//!
//! - Inbound, the worker injects the probe as if it came from the wire. If a raw socket receives it,
//!   it has passed the input rules.
//! - Outbound, the supervisor sends the probe as the service's user. If it reaches the switch, it has
//!   passed the output rules.
//!
//! The probe's tuple at that point shows what NAT does. If the host has reject routes or IPsec
//! policies, the supervisor also checks the flow against those. `docs/reference/host-firewall.md`
//! has the user's view.

mod host_firewall;
mod lookups;
mod query;
mod queue;
mod supervisor_client;

pub(crate) use host_firewall::{FIRST_TOKEN, HostFirewall};
pub(crate) use query::{Decision, Denial};
pub(super) use query::{PendingQuery, SeenAt};
