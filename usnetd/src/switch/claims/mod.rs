//! Who has which port on one interface. The tables are ordered, so no peer can aim at a hash.

mod granting;
mod grants;
mod recent;
mod shape;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;

use usnet_control::Claim;
use usnet_packet::Tuple;

use super::Link;
use crate::permits::Origin;
use crate::port_map::PortRange;
pub use granting::ClaimError;
pub use grants::{Grant, Grants};
pub(super) use shape::Scope;
use shape::Shape;

/// Who has a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// An endpoint, or the kernel.
    pub link: Link,
    /// The user that the kernel vouched for when it attached; root for what the operator set up.
    pub user: u32,
    /// If others may have the claim too, the number that decides which flows are this one's.
    pub(super) share: Option<u32>,
    /// Whether the address is the holder's own. Otherwise the claim counts only while the host has it.
    pub(super) own_address: bool,
}

impl Holder {
    /// Whether its claim is on a port that there is only one of on the host.
    pub(super) fn is_on_the_hosts_port(&self, claim: &Claim) -> bool {
        !self.own_address && !claim.joins_group() && claim.port.is_some()
    }
}

/// A row of a listing. It has an origin if the operator has granted it.
pub type ClaimRow = (PortRange, Holder, Option<Origin>);

/// The claim that covers a tuple.
#[derive(Clone, Copy)]
pub(super) struct Found<'a> {
    pub(super) holders: &'a [Holder],
    pub(super) scope: Scope,
    shape: Shape,
}

impl Found<'_> {
    /// The holder with the highest hash. So one that comes or goes moves no flow between the others,
    /// and since the hash has no key, the next daemon picks the same. A peer can aim at a holder.
    #[inline]
    pub(super) fn pick(&self, tuple: &Tuple) -> Holder {
        let weight = |holder: &&Holder| {
            BuildHasherDefault::<DefaultHasher>::default().hash_one((holder.share, tuple))
        };
        match self.holders {
            [only] => *only,
            several => *several.iter().max_by_key(weight).unwrap_or(&several[0]),
        }
    }

    #[inline]
    pub(super) fn held_by(&self, link: Link) -> Option<Holder> {
        self.holders.iter().find(|held| held.link == link).copied()
    }
}

/// The claims on one interface.
#[derive(Debug, Default)]
pub struct Claims {
    /// What endpoints have asked for. No list is empty.
    table: BTreeMap<Claim, Vec<Holder>>,
    grants: Arc<Grants>,
    /// In order, each with the number of holdings that have it. The grants count as one.
    shapes: Vec<(Shape, usize)>,
    by_link: BTreeMap<Link, BTreeSet<Claim>>,
    by_user: BTreeMap<u32, usize>,
    own_addresses: BTreeMap<(IpAddr, Link), usize>,
    groups: BTreeMap<(IpAddr, u32), usize>,
    recent: recent::Recent,
}

/// Counts one more or one fewer, and keeps no zero.
fn tally<K: Ord + Copy>(counts: &mut BTreeMap<K, usize>, key: K, step: isize) {
    let count = counts.entry(key).or_default();
    *count = count.saturating_add_signed(step);
    if *count == 0 {
        counts.remove(&key);
    }
}

impl Claims {
    fn insert(&mut self, claim: Claim, holder: Holder) {
        let holders = self.table.entry(claim).or_default();
        holders.reserve_exact(1);
        holders.push(holder);
        self.by_link.entry(holder.link).or_default().insert(claim);
        self.account(&claim, holder, 1);
    }

    fn count_shape(&mut self, shape: Shape, step: isize) {
        self.recent.forget();
        match self
            .shapes
            .binary_search_by_key(&shape, |&(known, _)| known)
        {
            Ok(place) if self.shapes[place].1 == 1 && step < 0 => drop(self.shapes.remove(place)),
            Ok(place) => self.shapes[place].1 = self.shapes[place].1.saturating_add_signed(step),
            Err(place) => self.shapes.insert(place, (shape, 1)),
        }
    }

    fn account(&mut self, claim: &Claim, holder: Holder, step: isize) {
        self.count_shape(Shape::of(claim), step);
        tally(&mut self.by_user, holder.user, step);
        if holder.own_address {
            tally(&mut self.own_addresses, (claim.address, holder.link), step);
        }
        if claim.joins_group() {
            tally(&mut self.groups, (claim.address, holder.user), step);
        }
    }

    /// Replaces the grants. Returns whether that closes a port to the kernel.
    pub(super) fn set_grants(&mut self, grants: Arc<Grants>) -> bool {
        let old = std::mem::replace(&mut self.grants, Arc::clone(&grants));
        for (shapes, step) in [(&grants.shapes, 1), (&old.shapes, -1)] {
            (shapes.iter()).for_each(|&shape| self.count_shape(shape, step));
        }
        old.closes_kernel_port(&grants)
    }

    pub(super) fn remove(&mut self, claim: &Claim, link: Link) -> Option<Holder> {
        let holders = self.table.get_mut(claim)?;
        let holder = holders.extract_if(.., |held| held.link == link).next()?;
        if holders.is_empty() {
            self.table.remove(claim);
        }
        self.by_link.get_mut(&link).map(|own| own.remove(claim));
        self.account(claim, holder, -1);
        Some(holder)
    }

    pub(super) fn remove_all(&mut self, link: Link) {
        for claim in self.by_link.remove(&link).unwrap_or_default() {
            self.remove(&claim, link);
        }
        if let Some(others) = self.grants.without(link) {
            self.set_grants(Arc::new(others));
        }
    }

    /// The claims that cover `tuple`, the most specific first. Wildcards cover the addresses that
    /// are `the_hosts`, and not what the kernel routes.
    #[inline]
    pub(super) fn covering(
        &self,
        tuple: &Tuple,
        the_hosts: bool,
    ) -> impl Iterator<Item = Found<'_>> {
        self.shapes.iter().filter_map(move |&(shape, _)| {
            if shape.ipv4 != tuple.local.is_ipv4() || (shape.wildcard && !the_hosts) {
                return None;
            }
            let claim = shape.around(tuple);
            let holders = match self.table.get(&claim) {
                Some(holders) => holders,
                None => std::slice::from_ref(&self.grants.ports.get(claim)?.1.holder),
            };
            (the_hosts || holders[0].own_address).then_some(Found {
                holders,
                scope: shape.scope,
                shape,
            })
        })
    }

    /// The links that have asked for a packet to a group, some more than once.
    pub(super) fn members(&self, tuple: &Tuple) -> impl Iterator<Item = Link> {
        let mut taken = false;
        let wanted = self.covering(tuple, true).filter(move |found| {
            taken |= found.scope != Scope::Rest;
            found.scope != Scope::Rest || !taken
        });
        wanted.flat_map(|found| found.holders.iter().map(|holder| holder.link))
    }

    /// The claim or grant that was `found` for `tuple`.
    pub(super) fn describe(&self, tuple: &Tuple, found: Found<'_>) -> (PortRange, Option<Origin>) {
        let claim = found.shape.around(tuple);
        match self.grants.ports.get(claim) {
            Some((range, grant)) => (range, Some(grant.origin)),
            None => (claim.into(), None),
        }
    }

    /// Whether one of the first few claims of `link` on the port covers the address, or a grant does.
    pub(super) fn has_port(&self, link: Link, claim: &Claim, the_hosts: bool) -> bool {
        let first = Claim {
            remote: None,
            address: std::net::Ipv4Addr::UNSPECIFIED.into(),
            ..*claim
        };
        let own = self.by_link.get(&link).into_iter();
        let granted = self.grants.around(claim);
        let granted = granted.filter_map(|(held, holder)| (holder.link == link).then_some(held));
        let own = own.flat_map(|own| own.range(first..).take(8)).copied();
        own.chain(granted).any(|held| {
            (held.protocol, held.port) == (claim.protocol, claim.port)
                && (held.address == claim.address
                    || (the_hosts && held.address == shape::wildcard(claim.address)))
        })
    }

    /// The links that have claimed `address` as their own.
    pub(super) fn owners(&self, address: IpAddr) -> impl Iterator<Item = Link> {
        self.own_addresses
            .range((address, Link::Nic)..)
            .map_while(move |(&(owned, link), _)| (owned == address).then_some(link))
    }

    /// The addresses that `link` has claimed as its own.
    pub(super) fn addresses_of(&self, link: Link) -> impl Iterator<Item = IpAddr> {
        self.own_addresses
            .keys()
            .filter_map(move |&(address, owner)| (owner == link).then_some(address))
    }

    /// The ports that `link` has claimed, some more than once.
    pub(super) fn ports_of(&self, link: Link) -> impl Iterator<Item = u16> {
        let claims = self.by_link.get(&link).into_iter().flatten();
        claims.filter_map(|claim| claim.port)
    }

    /// The multicast groups that endpoints have joined, some more than once.
    pub fn groups(&self) -> impl Iterator<Item = IpAddr> {
        self.groups.keys().map(|&(group, _)| group)
    }

    /// The claims and grants in order, from the one after `after`. The rows of one claim come together.
    pub fn list_after(&self, after: Option<Claim>) -> impl Iterator<Item = Vec<ClaimRow>> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let mut claims = self.table.range((start, Bound::Unbounded)).peekable();
        let listed = &self.grants.listed;
        let skipped = listed.partition_point(|(range, _)| Some(range.first) <= after);
        let mut grants = listed[skipped..].iter().peekable();
        std::iter::from_fn(move || {
            let next = claims.peek().map(|(claim, _)| **claim).into_iter();
            let next = next.chain(grants.peek().map(|it| it.0.first)).min()?;
            let granted = grants.next_if(|(range, _)| range.first == next);
            let granted = granted.map(|&(range, grant)| (range, grant.holder, Some(grant.origin)));
            let claimed = claims.next_if(|(claim, _)| **claim == next);
            let claimed = claimed.into_iter().flat_map(|(_, holders)| holders);
            // An endpoint may claim what it was granted.
            let claimed = claimed.filter(|it| granted.is_none_or(|row| row.1.link != it.link));
            let claimed = claimed.map(|&holder| (next.into(), holder, None));
            Some(granted.into_iter().chain(claimed).collect())
        })
    }

    /// How many claims and grants one link has.
    pub fn count_of(&self, link: Link) -> usize {
        self.by_link.get(&link).map_or(0, BTreeSet::len) + self.grants.of(link).count()
    }

    /// How many claims and grants there are. A range counts as one.
    pub fn count(&self) -> usize {
        self.table.len() + self.grants.listed.len()
    }
}
