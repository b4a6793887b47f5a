//! The path MTUs that ICMP has reported, by destination.

use std::collections::BTreeMap;
use std::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use super::neighbours::evict_oldest;

/// How many are cached, and for how long (RFC 1191 §6.3).
const MAX_ENTRIES: usize = 1024;
const LIFETIME: Duration = Duration::from_secs(600);

/// Each MTU, and when it expires.
#[derive(Default)]
pub struct PathMtus(BTreeMap<IpAddr, (usize, Instant)>);

impl PathMtus {
    /// Notes the MTU from an ICMP error.
    pub fn set(&mut self, now: Instant, destination: IpAddr, mtu: usize) {
        // Linux's `min_pmtu`, and IPv6's minimum.
        let mtu = mtu.max(if destination.is_ipv4() { 552 } else { 1280 });
        // No error may raise it (RFC 1191 §3).
        if self.get(now, destination).is_some_and(|known| known < mtu) {
            return;
        }
        self.0.insert(destination, (mtu, now + LIFETIME));
        evict_oldest(&mut self.0, MAX_ENTRIES);
    }

    pub(crate) fn get(&self, now: Instant, destination: IpAddr) -> Option<usize> {
        let &(mtu, expiry) = self.0.get(&destination)?;
        (now < expiry).then_some(mtu)
    }
}
