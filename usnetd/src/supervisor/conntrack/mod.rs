//! Keeps the switch and the kernel's connection state in step.
//!
//! `sync` tells the switch of the kernel's connections, from the socket table and from a `dump` of
//! conntrack. `update` goes the other way: it maintains conntrack's entries for services'
//! connections.

mod dump;
mod sync;
mod update;

pub(super) use sync::{SYNC_INTERVAL, list_connections};
pub(super) use update::ConntrackUpdates;

/// Check this before any request: a request to an unused conntrack would load its kernel modules.
fn has_entries() -> bool {
    std::fs::read("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count != b"0\n")
}
