//! Who has which port on one interface: endpoints' claims, and the operator's grants.
//!
//! The tables are B-trees, so no peer can provoke hash collisions.

mod cache;
mod grants;
mod holder;
mod rules;
mod shape;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;

use usnet_control::{Claim, Protocol};
use usnet_packet::{Tuple, wildcard};

use super::Link;
use crate::permits::Origin;
use crate::port_map::PortRange;
use cache::SoleHolderCache;
pub use grants::{Grant, Grants};
pub(crate) use holder::Match;
pub use holder::{Holder, Terms};
pub use rules::ClaimError;
use rules::{Quota, adjust_count};
pub(crate) use shape::Scope;
use shape::{Shape, Shapes, first_on_port, is_same_port};

/// The fast path gives up on a port with more claims than this.
const MAX_CLAIMS_TO_SCAN: usize = 16;

/// A row of a listing. It has an origin if it is a grant.
pub type ClaimRow = (PortRange, Holder, Option<Origin>);

/// The claims and grants on one interface.
#[derive(Debug, Default)]
pub struct Claims {
    /// No list is empty. Only a shared claim has more than one holder.
    table: BTreeMap<Claim, Vec<Holder>>,
    grants: Arc<Grants>,
    shapes: Shapes,
    by_link: BTreeMap<Link, BTreeSet<Claim>>,
    /// The number of claims that each link has on each address of its own.
    own_addresses: BTreeMap<(IpAddr, Link), usize>,
    quota: Quota,
    cache: SoleHolderCache,
}

impl Claims {
    /// Adds a claim if the `rules` allow it. Adding it twice changes nothing.
    pub(super) fn add(&mut self, claim: Claim, mut holder: Holder) -> Result<(), ClaimError> {
        rules::check(&claim, holder.user)?;
        let sharers = self.table.get(&claim).map_or(&[][..], Vec::as_slice);
        if sharers.iter().any(|other| other.link == holder.link) {
            return Ok(());
        }
        if let Some(rival) = self.conflicts(&claim, &holder).next() {
            return Err(ClaimError::Conflict(rival.link));
        }
        (self.quota).check(&claim, holder.user, self.table.len(), sharers.len())?;
        holder.make_share_key_unique(sharers);

        let holders = self.table.entry(claim).or_default();
        holders.reserve_exact(1);
        holders.push(holder);
        self.by_link.entry(holder.link).or_default().insert(claim);
        self.update_counts(&claim, holder, 1);
        Ok(())
    }

    /// Returns `link` as the claim's holder, if it had the claim.
    pub(super) fn remove(&mut self, claim: &Claim, link: Link) -> Option<Holder> {
        let holders = self.table.get_mut(claim)?;
        let holder = holders
            .extract_if(.., |holder| holder.link == link)
            .next()?;
        if holders.is_empty() {
            self.table.remove(claim);
        }
        self.by_link.get_mut(&link).map(|own| own.remove(claim));
        self.update_counts(claim, holder, -1);
        Some(holder)
    }

    /// The claims of `link` whose kernel sockets outlive it.
    pub(super) fn kept_by(&self, link: Link) -> impl Iterator<Item = Claim> {
        let is_keeper = move |holder: &Holder| holder.link == link && holder.keeps_port;
        let claims = self.by_link.get(&link).into_iter().flatten().copied();
        claims.filter(move |claim| self.table[claim].iter().any(is_keeper))
    }

    /// Who has this very claim.
    pub(crate) fn holders(&self, claim: &Claim) -> &[Holder] {
        self.table.get(claim).map_or(&[], Vec::as_slice)
    }

    /// Whether the operator has opened the claim's port to the kernel.
    pub fn is_open_to_kernel(&self, claim: &Claim) -> bool {
        (self.grants.covering(claim)).any(|(_, holder)| holder.link == Link::Kernel)
    }

    /// Removes a link's claims and grants.
    pub(super) fn remove_all(&mut self, link: Link) {
        for claim in self.by_link.remove(&link).unwrap_or_default() {
            self.remove(&claim, link);
        }
        if let Some(rest) = self.grants.without(link) {
            self.set_grants(Arc::new(rest));
        }
    }

    fn update_counts(&mut self, claim: &Claim, holder: Holder, step: isize) {
        self.cache.invalidate();
        self.shapes.adjust(Shape::of(claim), step);
        self.quota.adjust(claim, holder.user, step);
        if holder.owns_address {
            adjust_count(&mut self.own_addresses, (claim.address, holder.link), step);
        }
    }

    /// Replaces the grants. Returns whether that closes a port to the kernel.
    pub(super) fn set_grants(&mut self, new: Arc<Grants>) -> bool {
        self.cache.invalidate();
        (new.shapes.iter()).for_each(|&shape| self.shapes.adjust(shape, 1));
        let old = std::mem::replace(&mut self.grants, new);
        (old.shapes.iter()).for_each(|&shape| self.shapes.adjust(shape, -1));
        old.has_kernel_port_missing_from(&self.grants)
    }

    /// The holders of the claims and grants that conflict with giving `claim` to `holder`.
    pub(super) fn conflicts(
        &self,
        claim: &Claim,
        holder: &Holder,
    ) -> impl Iterator<Item = &Holder> {
        let claimed = rules::nested_claims(&self.table, &self.shapes, claim);
        let all = claimed.chain(self.grants.covering(claim));
        all.filter(move |(held, rival)| rules::conflict((claim, holder), (held, rival)))
            .map(|(_, rival)| rival)
    }

    /// A claim that conflicts with one of `grants`, and its holder.
    pub fn conflict_with(&self, grants: &Grants) -> Option<(Claim, Link)> {
        self.table.iter().find_map(|(claim, holders)| {
            let holder = holders.iter().find(|&holder| {
                let mut granted = grants.covering(claim);
                granted.any(|(held, rival)| rules::conflict((claim, holder), (&held, rival)))
            })?;
            Some((*claim, holder.link))
        })
    }

    /// The claims that cover `tuple`, most specific first. `on_host` says that the host has the local
    /// address. A wildcard covers only the host's addresses, not those that the kernel forwards to.
    #[inline]
    pub(super) fn covering(&self, tuple: &Tuple, on_host: bool) -> impl Iterator<Item = Match<'_>> {
        self.shapes.iter().filter_map(move |shape| {
            if shape.ipv4 != tuple.local.is_ipv4() || (shape.wildcard && !on_host) {
                return None;
            }
            let claim = shape.claim_for(tuple);
            let holders = match self.table.get(&claim) {
                Some(holders) => holders,
                None => std::slice::from_ref(&self.grants.ports.get(claim)?.1.holder),
            };
            (on_host || holders[0].owns_address).then_some(Match { holders, shape })
        })
    }

    /// Whether a grant for the kernel names the tuple's port, even if a claim hides that grant.
    #[inline]
    pub(super) fn grants_kernel(&self, tuple: &Tuple) -> bool {
        let fits = |it: &&Shape| it.scope == Scope::Port && it.ipv4 == tuple.local.is_ipv4();
        let mut shapes = self.grants.shapes.iter().filter(fits);
        let found = shapes.find_map(|shape| self.grants.ports.get(shape.claim_for(tuple)));
        found.is_some_and(|(_, grant)| grant.holder.link == Link::Kernel)
    }

    /// The link that alone holds the tuple's port, for all peers. The local address must be the host's.
    #[inline(always)]
    pub(super) fn sole_holder(&self, tuple: &Tuple) -> Option<Link> {
        self.cache.get_or_find(tuple, |tuple| {
            let port = Claim::port(Protocol(tuple.protocol), tuple.local, tuple.local_port);
            let from_port = self.table.range(first_on_port(&port)..);
            let on_port = from_port.take_while(|(claim, _)| is_same_port(claim, &port));
            let is_for_all_peers = !self.grants.has_peer_specific(&port)
                && (on_port.enumerate()).all(|(count, (claim, _))| {
                    count < MAX_CLAIMS_TO_SCAN && claim.remote.is_none()
                });
            let claim = self.covering(tuple, true).next()?;
            let holder = &claim.holders[0];
            (is_for_all_peers && claim.shape.scope == Scope::Port && !holder.is_shared())
                .then_some(holder.link)
        })
    }

    /// The links that get a multicast or broadcast, possibly with duplicates. A claim on `any` protocol
    /// gets it only if no other claim does.
    pub(super) fn group_members(&self, tuple: &Tuple) -> impl Iterator<Item = Link> {
        let mut is_taken = false;
        let claims = self.covering(tuple, true).filter(move |claim| {
            is_taken |= claim.shape.scope != Scope::Any;
            claim.shape.scope != Scope::Any || !is_taken
        });
        claims.flat_map(|claim| claim.holders.iter().map(|holder| holder.link))
    }

    /// The claim or the grant that `found` stands for.
    pub(super) fn source(&self, tuple: &Tuple, found: Match<'_>) -> (PortRange, Option<Origin>) {
        let claim = found.shape.claim_for(tuple);
        match self.grants.ports.get(claim) {
            Some((range, grant)) if found.held_by(grant.holder.link).is_some() => {
                (range, Some(grant.origin))
            }
            _ => (claim.into(), None),
        }
    }

    /// Whether `link` holds the claim's address and port for any peer. To bound the work, only its
    /// grants and its first 8 claims on the port are checked.
    pub(super) fn has_port(&self, link: Link, claim: &Claim, is_host_address: bool) -> bool {
        let own = self.by_link.get(&link).into_iter();
        let own = own.flat_map(|own| own.range(first_on_port(claim)..).take(8));
        let granted = self.grants.covering(claim);
        let granted = granted.filter_map(|(held, holder)| (holder.link == link).then_some(held));
        own.copied().chain(granted).any(|held| {
            is_same_port(&held, claim)
                && (held.address == claim.address
                    || (is_host_address && held.address == wildcard(claim.address)))
        })
    }

    /// The links that have claimed `address` as their own.
    pub(super) fn owners(&self, address: IpAddr) -> impl Iterator<Item = Link> {
        let from_address = self.own_addresses.range((address, Link::Nic)..);
        from_address.map_while(move |(&(owned, link), _)| (owned == address).then_some(link))
    }

    /// The addresses that `link` has claimed as its own.
    pub(super) fn addresses_of(&self, link: Link) -> impl Iterator<Item = IpAddr> {
        let all = self.own_addresses.keys();
        all.filter_map(move |&(address, owner)| (owner == link).then_some(address))
    }

    /// The ports that `link` has claimed, possibly with duplicates.
    pub(super) fn ports_of(&self, link: Link) -> impl Iterator<Item = u16> {
        let claims = self.by_link.get(&link).into_iter().flatten();
        claims.filter_map(|claim| claim.port)
    }

    /// The multicast groups that endpoints have joined, possibly with duplicates.
    pub fn groups(&self) -> impl Iterator<Item = IpAddr> {
        self.quota.by_group.keys().map(|&(group, _)| group)
    }

    /// The claims and grants that follow `after`, in order. Each item has all rows of one claim.
    pub fn list_after(&self, after: Option<Claim>) -> impl Iterator<Item = Vec<ClaimRow>> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let mut claims = self.table.range((start, Bound::Unbounded)).peekable();
        let mut grants = self.grants.list_after(after).iter().peekable();
        std::iter::from_fn(move || {
            let next_claim = claims.peek().map(|(claim, _)| **claim);
            let next_grant = grants.peek().map(|(range, _)| range.first);
            let next = next_claim.into_iter().chain(next_grant).min()?;
            let granted = grants.next_if(|(range, _)| range.first == next);
            let granted = granted.map(|&(range, grant)| (range, grant.holder, Some(grant.origin)));
            let claimed = claims.next_if(|(claim, _)| **claim == next);
            let holders = claimed.into_iter().flat_map(|(_, holders)| holders);
            // An endpoint that claims what it was granted gets one row.
            let holders =
                holders.filter(|holder| granted.is_none_or(|row| row.1.link != holder.link));
            let claimed = holders.map(|&holder| (next.into(), holder, None));
            Some(granted.into_iter().chain(claimed).collect())
        })
    }

    /// How many claims and grants one link has.
    pub fn count_of(&self, link: Link) -> usize {
        self.by_link.get(&link).map_or(0, BTreeSet::len) + self.grants.of(link).count()
    }

    /// How many claims and grants there are. A range of ports counts as one.
    pub fn count(&self) -> usize {
        self.table.len() + self.grants.sorted.len()
    }
}
