//! Which endpoint has which port.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Bound;

use usnet_devices::control::{Claim, Code, Protocol, Refusal, Remote};
use usnet_devices::packet::Tuple;

use super::EndpointId;

/// The most claims on one interface, and for one endpoint.
const MAX_CLAIMS: usize = 262_144;
const MAX_CLAIMS_EACH: usize = 32_768;

/// Who has a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// The endpoint.
    pub endpoint: EndpointId,
    /// The user that the kernel vouched for when it attached.
    pub user: u32,
}

/// Why a claim was not granted.
#[derive(Debug, PartialEq, Eq)]
pub enum Denied {
    /// This endpoint has a claim that overlaps it.
    Held(EndpointId),
    /// Anything else.
    Refused(Refusal),
}

/// The claims on one interface. The table is ordered, so no peer can aim at a hash.
#[derive(Debug, Default)]
pub struct Claims {
    table: BTreeMap<Claim, Holder>,
    counts: BTreeMap<u16, usize>,
    narrowed: usize,
}

fn wildcard(like: IpAddr) -> IpAddr {
    match like {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

fn fault(claim: &Claim) -> Option<&'static str> {
    let address = claim.address;
    if claim.port == 0 {
        Some("port 0 cannot be claimed")
    } else if address.is_loopback() || address.is_multicast() || address.to_canonical() != address {
        Some("no packet from the wire is delivered to that address")
    } else if claim.remote.is_some_and(|remote| {
        address.is_unspecified() || remote.address.is_ipv4() != address.is_ipv4()
    }) {
        Some("a claim narrowed to a peer needs a local address of the same IP version")
    } else {
        None
    }
}

impl Claims {
    /// Grants a claim. Asking again for one that the endpoint has changes nothing.
    pub fn add(&mut self, claim: Claim, holder: Holder) -> Result<(), Denied> {
        let refuse = |code, why: &str| {
            Denied::Refused(Refusal {
                code,
                message: format!("{claim}: {why}"),
            })
        };
        if let Some(fault) = fault(&claim) {
            return Err(refuse(Code::Invalid, fault));
        }
        if let Some(rival) = self.rival(&claim, holder) {
            return Err(Denied::Held(rival));
        }
        if self.table.contains_key(&claim) {
            return Ok(());
        }
        let count = self.counts.entry(holder.endpoint.0).or_default();
        if *count >= MAX_CLAIMS_EACH || self.table.len() >= MAX_CLAIMS {
            let why =
                format!("at most {MAX_CLAIMS_EACH} claims for an endpoint and {MAX_CLAIMS} in all");
            return Err(refuse(Code::Limit, &why));
        }
        *count += 1;
        self.narrowed += usize::from(claim.remote.is_some());
        self.table.insert(claim, holder);
        Ok(())
    }

    /// Another endpoint whose claim stands in the way.
    fn rival(&self, claim: &Claim, holder: Holder) -> Option<EndpointId> {
        let other = |rival: &&Holder| rival.endpoint != holder.endpoint;
        let wide = |address| {
            self.table.get(&Claim {
                address,
                remote: None,
                ..*claim
            })
        };
        let mut covering = [claim.address, wildcard(claim.address)]
            .into_iter()
            .filter_map(wide)
            .filter(other);
        let rival = if claim.remote.is_some() {
            // One connection may be taken out of another endpoint's port by its user, or by root.
            let same = self.table.get(claim).filter(other);
            same.or_else(|| covering.find(|rival| rival.user != holder.user && holder.user != 0))
        } else if claim.address.is_unspecified() {
            let port = |held: &Claim| (held.protocol, held.port, held.address.is_ipv4());
            let same_port = self
                .table
                .range(claim..)
                .take_while(|(held, _)| port(held) == port(claim));
            same_port
                .filter(|(held, _)| held.remote.is_none())
                .map(|(_, rival)| rival)
                .find(other)
        } else {
            covering.next()
        };
        rival.map(|rival| rival.endpoint)
    }

    /// Ends a claim, and says whether the endpoint had it.
    pub fn remove(&mut self, claim: &Claim, endpoint: EndpointId) -> bool {
        let held = self
            .table
            .get(claim)
            .is_some_and(|holder| holder.endpoint == endpoint);
        if held {
            self.table.remove(claim);
            self.counts
                .entry(endpoint.0)
                .and_modify(|count| *count -= 1);
            self.narrowed -= usize::from(claim.remote.is_some());
        }
        held
    }

    /// Ends all of an endpoint's claims.
    pub fn remove_all(&mut self, endpoint: EndpointId) {
        if self.counts.remove(&endpoint.0).is_some() {
            self.table.retain(|_, holder| holder.endpoint != endpoint);
            self.narrowed = self
                .table
                .keys()
                .filter(|claim| claim.remote.is_some())
                .count();
        }
    }

    /// The endpoint with the most specific claim that covers `tuple`.
    #[inline]
    pub(super) fn holder(&self, tuple: &Tuple) -> Option<EndpointId> {
        let (protocol, port) = (Protocol::from_number(tuple.protocol)?, tuple.local_port);
        let find = |address, remote| {
            self.table.get(&Claim {
                protocol,
                port,
                address,
                remote,
            })
        };
        let remote = Remote {
            address: tuple.remote,
            port: tuple.remote_port,
        };
        let narrowed = if self.narrowed > 0 {
            find(tuple.local, Some(remote))
        } else {
            None
        };
        // These two are never held by different endpoints, so the more common comes first.
        let holder = narrowed
            .or_else(|| find(wildcard(tuple.local), None))
            .or_else(|| find(tuple.local, None));
        holder.map(|holder| holder.endpoint)
    }

    /// The claims in order, from the one after `after`.
    pub fn after(&self, after: Option<Claim>) -> impl Iterator<Item = (Claim, Holder)> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.table
            .range((start, Bound::Unbounded))
            .map(|(claim, holder)| (*claim, *holder))
    }

    /// How many claims there are.
    pub fn count(&self) -> usize {
        self.table.len()
    }
}
